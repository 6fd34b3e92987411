//! What a kind of network implements. Errors are in words for the user, and no method may wait for
//! a peer. [`Network::link`] and [`NetLink::connect`] run on the set-up thread, and only they may call
//! CUDA. The progress thread serves other links meanwhile.

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use cudarc::driver::CudaContext;
use nix::libc::pollfd;

use super::buffers::{ConnBuffers, RemoteWrite};
use super::settings::NetworkSettings;
use crate::bootstrap::{DataPort, RankInfo};

/// What a rank opens a [`Network`] with.
pub struct OpenArgs<'a> {
    pub settings: &'a NetworkSettings,
    pub info: RankInfo,
    pub port: &'a Arc<DataPort>,
    /// The rank's GPU, if it has one.
    pub context: Option<&'a Arc<CudaContext>>,
}

impl OpenArgs<'_> {
    /// Fails if `NCCL_NET` asks for another network than the one called `name`.
    pub fn check_name(&self, name: &str) -> Result<(), String> {
        match &self.settings.name {
            Some(wanted) if !wanted.eq_ignore_ascii_case(name) => {
                Err(format!("it is called {name}"))
            }
            _ => Ok(()),
        }
    }
}

/// The rail that both ends of a link begin with, modulo their number. The ranks of a node often
/// make equal writes at once, and those should not all meet at one device.
pub fn first_rail(rank: usize, peer: usize) -> usize {
    rank.max(peer)
}

/// What the peer's [`NetLink::connect`] needs to reach our end, such as queue pair numbers.
pub type ConnectInfo = Vec<u8>;

/// What ranks tell each other of their devices. It stays JSON text until it is needed, since a tree
/// of values for thousands of ranks would take ten times the memory.
pub type Addresses = Box<serde_json::value::RawValue>;

/// One rank's devices of one network. It outlives its links.
pub trait Network: Send {
    /// What every other rank must know of this one before any link is made.
    fn addresses(&self) -> Addresses {
        Addresses::default()
    }

    /// Takes every rank's addresses, before any of the calls below. Fails if a rank is out of reach.
    fn set_addresses(&mut self, _all: Vec<Addresses>) -> Result<(), String> {
        Ok(())
    }

    /// The devices in use, for headers and logs.
    fn devices(&self) -> Vec<String>;

    /// What the user should be told of this network's being chosen.
    fn notice(&self) -> Option<String> {
        None
    }

    /// Whether the link to a peer can have its FIFOs in GPU memory.
    fn wants_gpu_memory(&self, _peer: usize) -> bool {
        false
    }

    /// Descriptors that become readable when a link next has work. The proxy asks before it sleeps.
    fn wakers(&self) -> Vec<BorrowedFd<'_>> {
        Vec::new()
    }

    /// Makes our end of a link to `peer`.
    fn link(
        &mut self,
        peer: usize,
        buffers: &ConnBuffers,
    ) -> Result<(Box<dyn NetLink>, ConnectInfo), String>;
}

/// Ordered writes between two ranks' [`ConnBuffers`], both ways. It may be dropped at any time.
pub trait NetLink: Send {
    /// Goes on connecting to the end that made `info`. The proxy calls this until it returns true.
    fn connect(&mut self, info: &[u8]) -> Result<bool, String>;

    /// Queues a write within the FIFOs, once both ends are connected. The link's own credits bound
    /// the queue, and keep an outbox's bytes unchanged until they have arrived.
    fn post(&mut self, write: RemoteWrite);

    /// The socket that the proxy should poll before each [`Self::progress`], if there is one.
    fn socket(&self) -> Option<pollfd> {
        None
    }

    /// Sends and receives what it can, given the socket's `revents`. Returns whether anything moved.
    fn progress(&mut self, revents: i16) -> Result<bool, LinkError>;

    /// Whether the socket, the device or the plugin has yet to take a posted write.
    fn has_backlog(&self) -> bool;

    /// Whether a device has all the requests that it takes. The proxy then keeps further writes, and may join them.
    fn is_full(&self) -> bool {
        false
    }

    /// Whether all posted writes have left.
    fn is_drained(&self) -> bool;

    /// How many of the peer's flags are in our inbox.
    fn flags_stored(&self) -> u64;

    /// Replaces [`Self::progress`] at both ends once either disconnects. Returns whether the link
    /// can be dropped without disturbing the other end.
    fn close(&mut self) -> Result<bool, String> {
        Ok(true)
    }
}

/// Why a link has stopped.
#[derive(Debug)]
pub struct LinkError {
    pub reason: String,
    /// Whether the peer's death is ruled out as the cause, so that the error is reported at once.
    pub is_conclusive: bool,
}

impl From<String> for LinkError {
    fn from(reason: String) -> Self {
        let is_conclusive = false;
        Self {
            reason,
            is_conclusive,
        }
    }
}
