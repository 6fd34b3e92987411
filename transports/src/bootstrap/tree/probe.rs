//! Finds the end of a rank that may have no neighbour, because its last one left while it was stopped.
//!
//! A rank's reconnect listener is open until it has left the tree, and the system completes
//! connections to it even while the rank is stopped. So only a rank that has ended refuses them.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::net::{Shutdown, TcpStream};

use super::Bootstrap;
use crate::lock;
use crate::timeouts::{Deadline, PEER_PROBE, PROBE_ATTEMPT};

/// The latest probe of each rank, and when the next one is due.
#[derive(Default)]
pub struct Probes(BTreeMap<usize, (Option<TcpStream>, Deadline)>);

impl Probes {
    /// Whether `rank` refuses a probe. It has then been killed, or has left with its news still on
    /// the way. Until some rank has left, every rank has a neighbour and none is probed.
    pub fn is_refused(&mut self, bootstrap: &Bootstrap, rank: usize) -> bool {
        let state = lock(&bootstrap.router.state);
        let contacts = state.contacts.as_ref().filter(|_| !state.left.is_empty());
        let Some(&address) = contacts.and_then(|it| it.addresses.get(rank)) else {
            return false;
        };
        drop(state);
        // A running rank closes a probe at once. More than one would fill a stopped rank's backlog.
        if let Some((probe, next)) = self.0.get(&rank)
            && (!next.has_passed() || probe.as_ref().is_some_and(is_open))
        {
            return false;
        }
        let probe = TcpStream::connect_timeout(&address, PROBE_ATTEMPT).and_then(|stream| {
            stream.set_nonblocking(true)?;
            stream.shutdown(Shutdown::Write).map(|()| stream)
        });
        if (probe.as_ref()).is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused) {
            return true;
        }
        (self.0).insert(rank, (probe.ok(), Deadline::after(PEER_PROBE)));
        false
    }
}

fn is_open(probe: &TcpStream) -> bool {
    (probe.peek(&mut [0])).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
}
