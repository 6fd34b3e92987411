//! Lets some of a bootstrap's ranks meet again, without the others and without its tree, and lets
//! them mend that tree.

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::mpsc::{self, Sender, TryRecvError};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::door::{Door, Greeting, knock_with};
use super::tree::Mender;
use super::{ANSWER_TIME, Bootstrap, Interrupt, Seat, Secret, grow, listen, tree_neighbours, wire};
use crate::{Error, lock, refused, spawn};

/// How often a shrink looks for its children, and a door that has failed is tried again.
const PAUSE: Duration = Duration::from_millis(10);

/// Why a rank calls. It follows the greeting.
#[derive(Serialize, Deserialize)]
pub(super) enum Errand {
    /// To be our child among these ranks.
    Shrink(Vec<usize>),
    /// To be our child in this tree, since its parent has left.
    Mend,
}

/// Where each rank's standby listens, and for which secret.
#[derive(Clone)]
pub(super) struct Contacts {
    pub(super) addresses: Vec<SocketAddr>,
    secret: Secret,
}

impl Contacts {
    pub(super) fn call(
        &self,
        seat: Seat,
        rank: usize,
        errand: &Errand,
    ) -> Result<TcpStream, Error> {
        let errand = wire::encode(errand).map_err(refused("encode a message"))?;
        knock_with(seat, rank, self.addresses[rank], self.secret, &errand)
    }
}

/// The ranks that have called for a shrink, each with its list of members.
type Lobby = Arc<Mutex<Vec<(Vec<usize>, TcpStream, Greeting)>>>;

/// A listener that each rank keeps open, and whose address all others know. A thread serves it, so
/// that strangers cannot fill its backlog.
pub struct Standby {
    pub(super) contacts: Contacts,
    seat: Seat,
    lobby: Lobby,
    /// Closing the channel ends the thread.
    porter: Option<(Sender<()>, JoinHandle<()>)>,
}

impl Standby {
    /// All ranks of `bootstrap` must call it.
    pub fn open(bootstrap: &Bootstrap) -> Result<Self, Error> {
        let (listener, address) = listen((bootstrap.ip, 0).into())?;
        let all = bootstrap.gather("to finish starting", &(address, Secret::random()?))?;
        let contacts = Contacts {
            secret: all[0].1,
            addresses: all.into_iter().map(|(address, _)| address).collect(),
        };
        let (mut door, lobby) = (Door::new(listener, contacts.secret)?, Lobby::default());
        let ((open, closed), waiting) = (mpsc::channel(), lobby.clone());
        let mender: Mender = bootstrap.tree.mend_through(contacts.clone());
        let serve = move || {
            while closed.try_recv() == Err(TryRecvError::Empty) {
                for (errand, stream, greeting) in callers(&mut door) {
                    match errand {
                        Errand::Mend => mender.adopt(greeting.seat.rank, stream),
                        Errand::Shrink(members) => lock(&waiting).push((members, stream, greeting)),
                    }
                }
            }
        };
        let porter = Some((open, spawn("standby", serve)?));
        Ok(Self {
            contacts,
            seat: bootstrap.seat,
            lobby,
            porter,
        })
    }

    /// Joins `members`, which are ranks in ascending order and include this one. Each of them must
    /// call it with the same list, and no other rank need be alive.
    pub fn reunite(&self, members: &[usize], interrupt: Interrupt) -> Result<Bootstrap, Error> {
        let seat = Seat {
            rank: members.partition_point(|&rank| rank < self.seat.rank),
            ranks: members.len(),
            ..self.seat
        };
        let (contacts, errand) = (&self.contacts, Errand::Shrink(members.into()));
        let call = |rank: usize, _| contacts.call(seat, members[rank], &errand);
        let arrivals = || {
            std::thread::sleep(PAUSE);
            let mut lobby = lock(&self.lobby);
            let ours = lobby.extract_if(.., |(list, ..)| list == members);
            Ok(ours
                .map(|(_, stream, greeting)| (stream, greeting))
                .collect())
        };
        let neighbours = tree_neighbours(seat.rank, seat.ranks);
        let neighbours = neighbours.map(|rank| (rank, contacts.addresses[members[rank]]));
        let tree = grow::grow_by(seat, call, arrivals, neighbours.collect(), &interrupt)?;
        let ip = contacts.addresses[self.seat.rank].ip();
        Ok(Bootstrap {
            tree,
            seat,
            ip,
            interrupt,
        })
    }
}

/// The ranks that come within a moment.
fn callers(door: &mut Door<TcpListener>) -> Vec<(Errand, TcpStream, Greeting)> {
    // Descriptors that have run out may come back.
    let admitted = (door.admit_within(u8::MAX)).inspect_err(|_| std::thread::sleep(PAUSE));
    let hear = |(stream, greeting): (TcpStream, Greeting)| {
        stream.set_read_timeout(Some(ANSWER_TIME)).ok()?;
        let errand = wire::receive(&stream).ok()?;
        stream.set_read_timeout(None).ok()?;
        Some((errand, stream, greeting))
    };
    admitted.into_iter().flatten().filter_map(hear).collect()
}

impl Drop for Standby {
    fn drop(&mut self) {
        if let Some((open, thread)) = self.porter.take() {
            // This cuts the door's pause short. It comes first, while the port is still ours.
            let caller =
                TcpStream::connect_timeout(&self.contacts.addresses[self.seat.rank], PAUSE);
            drop((open, caller));
            let _ = thread.join();
        }
    }
}
