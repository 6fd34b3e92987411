//! Where ranks first meet. It tells each where its neighbours listen, or why the meeting has
//! failed, and closes.

use std::collections::BTreeMap;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::thread::JoinHandle;
use std::time::Duration;

use nix::libc::linger;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::socket::{setsockopt, sockopt::Linger};

use super::door::{Door, readable};
use super::greeting::{Greeting, VERSION};
use super::grow::Neighbours;
use super::{ABORT_PAUSE, Deadline, Id, RankInfo, tree_neighbours, wire};
use crate::timeouts::names;
use crate::{Error, spawn};

/// How long [`Host::Rank0`] stays after a failure, for the ranks that have yet to arrive.
const STAY: Duration = Duration::from_secs(60);
/// How long [`Host::Maker`] does, for those that are calling just then.
const SHORT_STAY: Duration = Duration::from_millis(200);

/// Or why the meeting failed. The form of a failure must never change, like that of a greeting.
pub(super) type Answer = Result<Neighbours, String>;

/// Whose process serves a rendezvous.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Host {
    /// It has opened it before any rank had the id. A rank that finds it closed fails at once.
    Maker,
    /// It opens it when it joins. A rank cannot tell a closed one from one that has yet to open.
    Rank0,
}

/// Serves the one meeting of `id`, on a thread of its own.
pub(super) fn serve(
    listener: TcpListener,
    id: Id,
    host: Host,
    timeout: Duration,
) -> Result<JoinHandle<()>, Error> {
    let mut door = Door::new(listener, id.secret)?;
    spawn("rendezvous", move || {
        let mut meeting = Meeting {
            id,
            deadline: Deadline::after(timeout),
            first: None,
            still_expected: 1,
            guests: Vec::new(),
            addresses: BTreeMap::new(),
            difference: None,
        };
        let outcome = meeting.hold(&mut door);
        if let Err(error) = &outcome {
            meeting.tell_latecomers(&mut door, host, error);
        }
        // It closes first, so that rank 0 can open an agreed address again for its next meeting.
        drop(door);
        meeting.answer(&outcome, |_| true);
    })
}

/// A meeting holds a descriptor for each rank. NCCL raises the soft limit too.
fn allow_descriptors(ranks: usize) {
    if let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE)
        && soft < 2 * ranks as u64 + 256
    {
        // If they run out after all, the meeting says so.
        let _ = setrlimit(Resource::RLIMIT_NOFILE, hard, hard);
    }
}

struct Meeting {
    id: Id,
    /// The earliest of the guests' own.
    deadline: Deadline,
    first: Option<RankInfo>,
    /// How many more callers there are, by the lowest count of ranks that any has given.
    still_expected: usize,
    /// The ranks that wait for an answer.
    guests: Vec<(usize, TcpStream)>,
    /// Where each rank that has come listens.
    addresses: BTreeMap<usize, SocketAddr>,
    /// In version. It is kept until all have come, so that all hear of it.
    difference: Option<Error>,
}

impl Meeting {
    fn ranks(&self) -> usize {
        self.first.map_or(1, |info| info.ranks)
    }

    fn missing(&self) -> impl Iterator<Item = usize> + use<'_> {
        (0..self.ranks()).filter(|rank| !self.addresses.contains_key(rank))
    }

    /// A guest has nothing more to say, so one that is readable has hung up.
    fn deserter(&self) -> Result<Option<usize>, Error> {
        let ended = readable(self.guests.iter().map(|(_, stream)| stream.as_fd()), 0)?;
        let index = ended.iter().position(|&has_ended| has_ended);
        Ok(index.map(|index| self.guests[index].0))
    }

    /// Waits for all ranks.
    fn hold(&mut self, door: &mut Door<TcpListener>) -> Result<(), Error> {
        loop {
            // An id may never be used.
            let admitted = match self.first {
                None => door.admit_within(u8::MAX),
                Some(_) => door.admit(),
            };
            let admitted = admitted.map_err(|error| {
                Error::Bootstrap(format!(
                    "the process that made the id, as a rule rank 0, needs a descriptor for each rank, and {error}"
                ))
            })?;
            let is_quiet = admitted.is_empty();
            // All are seated before any is refused, so that all get an answer.
            let seated: Vec<_> = admitted.into_iter().map(|it| self.info(it)).collect();
            seated.into_iter().collect::<Result<(), _>>()?;
            if self.still_expected == 0 {
                return self.difference.take().map_or(Ok(()), Err);
            }
            if self.deadline.left().is_none() {
                return Err(self.deadline.missed(self.missing(), "to arrive"));
            }
            if self.first.is_some() {
                let mut deadline = self.deadline;
                deadline.remind(self.missing(), "to arrive");
                self.deadline = deadline;
            }
            if is_quiet && let Some(rank) = self.deserter()? {
                return Err(Error::Lost(rank));
            }
        }
    }

    /// Gives `error` to all that come, until the deadline. Rank 0 is likely to be in this process,
    /// which may end once it has heard, so its answer is held back for a while.
    fn tell_latecomers(&mut self, door: &mut Door<TcpListener>, host: Host, error: &Error) {
        let (outcome, mut has_warned) = (Err(error.clone()), false);
        let (short_stay, stay) = (Deadline::after(SHORT_STAY), Deadline::after(STAY));
        while self.still_expected > 0 && self.deadline.left().is_some() {
            let is_brief = short_stay.left().is_some();
            self.answer(&outcome, |rank| {
                rank != 0 || (host == Host::Maker && !is_brief)
            });
            if host == Host::Rank0 {
                if stay.left().is_none() || !matches!(self.deserter(), Ok(None)) {
                    return;
                }
                if !is_brief && !std::mem::replace(&mut has_warned, true) {
                    let late = names(self.missing());
                    log::warn!(target: "oxccl::init", "the start has failed: {error}. Rank 0 stays for at most {STAY:?}, to tell {late}");
                }
            }
            let Ok(admitted) = door.admit() else {
                std::thread::sleep(ABORT_PAUSE);
                continue;
            };
            for (stream, greeting) in admitted {
                if self.id.is_agreed && self.addresses.contains_key(&greeting.info.rank) {
                    // It has come back for its next meeting, and calls again after a reset.
                    let reset = linger {
                        l_onoff: 1,
                        l_linger: 0,
                    };
                    let _ = setsockopt(&stream, Linger, &reset);
                } else {
                    let _ = self.info((stream, greeting));
                }
            }
        }
    }

    /// Takes a guest in, and fails if it contradicts an earlier one.
    fn info(&mut self, (stream, greeting): (TcpStream, Greeting)) -> Result<(), Error> {
        let (info, peer) = (greeting.info, stream.peer_addr());
        self.guests.push((info.rank, stream));
        let own_deadline = Deadline::after(info.timeout);
        if self.first.is_none() || own_deadline.left() < self.deadline.left() {
            self.deadline = own_deadline;
        }
        if greeting.version != VERSION {
            self.difference.get_or_insert(Error::Bootstrap(format!(
                "ranks differ in oxccl's version: the id's maker has {VERSION}, and rank {} has {}",
                info.rank,
                greeting.version.escape_debug()
            )));
        }
        if self.first.is_none() {
            allow_descriptors(info.ranks);
            self.still_expected = info.ranks;
        }
        let first = *self.first.get_or_insert(info);
        let by_its_count = info.ranks.saturating_sub(self.addresses.len());
        self.still_expected = self.still_expected.min(by_its_count).saturating_sub(1);
        let ip = peer.map_err(|_| Error::Lost(info.rank))?.ip();
        let earlier = self.addresses.insert(info.rank, (ip, greeting.port).into());
        if info.ranks != first.ranks {
            return Err(Error::Bootstrap(format!(
                "rank {} expects {} ranks, but rank {} expects {}",
                first.rank, first.ranks, info.rank, info.ranks
            )));
        }
        match earlier {
            Some(_) => Err(Error::Bootstrap(format!(
                "rank {} has come twice",
                info.rank
            ))),
            None => Ok(()),
        }
    }

    /// Sends off the guests whose turn it is, and rank 0 last.
    fn answer(&mut self, outcome: &Result<(), Error>, is_due: impl Fn(usize) -> bool) {
        let due = self.guests.extract_if(.., |(rank, _)| is_due(*rank));
        let mut due: Vec<_> = due.collect();
        due.sort_by_key(|&(rank, _)| rank);
        while let Some((rank, stream)) = due.pop() {
            let answer: Answer = match outcome {
                Ok(()) => Ok(tree_neighbours(rank, self.ranks())
                    .map(|other| (other, self.addresses[&other]))
                    .collect()),
                Err(error) => Err(error.to_string()),
            };
            // The neighbours of a rank that has gone will say so.
            let _ = wire::send(&stream, &answer);
        }
    }
}
