//! One rank's connections in the tree, and what it has heard through them.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use serde_json::Value;

use super::news::{Message, News, RankEvent};
use crate::bootstrap::forks::Uninherited;
use crate::bootstrap::interrupt::aborted;
use crate::bootstrap::{ANSWER_TIME, Deadline, RankInfo, wire};
use crate::{Error, lock, refused, spawn};

pub(super) type Listener = Box<dyn Fn(usize, &RankEvent) + Send + Sync>;

#[derive(Default)]
pub(super) struct State {
    /// Gathers that this rank has finished. Others can be one ahead.
    pub(super) round: u64,
    /// By the parity of the round, then by rank.
    pub(super) parts: [BTreeMap<usize, Value>; 2],
    pub(super) failure: Option<Error>,
    /// With how many gathers each had finished.
    pub(super) left: BTreeMap<usize, u64>,
    pub(super) lost: Option<usize>,
    /// The ranks that have been heard from since something went wrong.
    pub(super) answered: BTreeSet<usize>,
    /// Until when ranks that have seen an abort wait for each other's testimony.
    pub(super) inquiry: Option<Deadline>,
    /// Whether the ranks seek new parents when theirs leave.
    pub(super) is_mended: bool,
    pub(super) is_leaving: bool,
    /// Once it has, its neighbours hang up too, and owe it no farewell.
    pub(super) has_hung_up: bool,
    /// Those whose connections are open.
    pub(super) neighbours: Vec<Arc<Neighbour>>,
    /// The neighbours that have said [`News::Here`].
    pub(super) bridged: BTreeSet<usize>,
    /// The neighbours that have said [`News::Release`], each with the heir that it named last.
    pub(super) released: BTreeMap<usize, Option<usize>>,
    pub(super) threads: Vec<JoinHandle<()>>,
    pub(super) listener: Option<Listener>,
    /// The messages whose news [lasts](News::is_lasting).
    pub(super) history: Vec<Vec<u8>>,
}

impl State {
    pub(super) fn is_silent(&self, rank: usize) -> bool {
        !self.answered.contains(&rank) && !self.left.contains_key(&rank)
    }

    fn note(&mut self, rank: usize, notice: &RankEvent) {
        match notice {
            RankEvent::Left(rounds) => drop(self.left.insert(rank, *rounds)),
            RankEvent::Lost => {
                self.failure.get_or_insert(Error::Lost(rank));
                self.lost.get_or_insert(rank);
            }
            RankEvent::Aborted(_) => {
                self.failure.get_or_insert_with(aborted);
                self.inquiry.get_or_insert(Deadline::after(ANSWER_TIME));
                self.answered.insert(rank);
            }
            RankEvent::Status(_) => {}
        }
    }

    /// Starts a thread that the tree joins when it ends.
    pub(super) fn spawn(&mut self, work: impl FnOnce() + Send + 'static) -> Result<(), Error> {
        self.threads.retain(|thread| !thread.is_finished());
        self.threads.push(spawn("bootstrap", work)?);
        Ok(())
    }
}

pub(super) struct Neighbour {
    pub(super) rank: usize,
    pub(super) stream: Uninherited,
    pub(super) writing: Mutex<()>,
    /// Whether the connection bridges a gap in the tree.
    is_bridge: bool,
}

impl Neighbour {
    pub(super) fn new(rank: usize, stream: TcpStream, is_bridge: bool) -> Result<Arc<Self>, Error> {
        (stream.set_nodelay(true))
            .and_then(|()| stream.set_write_timeout(Some(ANSWER_TIME)))
            .map_err(refused("set up a socket"))?;
        Ok(Arc::new(Self {
            rank,
            stream: Uninherited::new(stream),
            writing: Mutex::new(()),
            is_bridge,
        }))
    }
}

/// How a neighbour's messages have ended.
pub(super) enum End {
    /// After its farewell, or before it had taken a bridge up.
    Excused,
    Abrupt,
    Nonsense,
}

pub(super) struct Node {
    pub(super) info: RankInfo,
    pub(super) state: Mutex<State>,
    pub(super) changed: Condvar,
}

impl Node {
    pub(super) fn new(info: RankInfo) -> Self {
        Self {
            info,
            state: Mutex::default(),
            changed: Condvar::new(),
        }
    }

    /// Writes to a `neighbour` whose lock is held. One that does not read is waited for until the
    /// deadline, or until this rank leaves.
    pub(super) fn write(&self, neighbour: &Neighbour, _writing: MutexGuard<()>, mut bytes: &[u8]) {
        let mut deadline = Deadline::after(self.info.timeout);
        while !bytes.is_empty() {
            match (&*neighbour.stream)
                .write(bytes)
                .map_err(|error| error.kind())
            {
                Ok(written) => bytes = &bytes[written..],
                Err(ErrorKind::Interrupted) => {}
                Err(ErrorKind::WouldBlock) if deadline.left().is_none() => return,
                Err(ErrorKind::WouldBlock) if lock(&self.state).is_leaving => {
                    let _ = neighbour.stream.shutdown(Shutdown::Write);
                }
                Err(ErrorKind::WouldBlock) => {
                    deadline.remind([neighbour.rank], "to read its messages")
                }
                // Its reader finds out whether it has left or is lost.
                Err(_) => return,
            }
        }
    }

    /// Passes `message` on before taking note of it, so that nothing it causes can overtake it.
    pub(super) fn spread(&self, message: Message, from: usize) -> Result<(), Error> {
        let bytes = wire::encode(&message).map_err(refused("encode a message"))?;
        let Message(rank, news) = message;
        let is_for = |other: &Neighbour| match news {
            News::Here | News::Release(_) => false,
            News::Event(RankEvent::Status(_)) => from == self.info.rank,
            // A gather that can still end well has passed the rank that left the gap.
            News::Part { .. } => !other.is_bridge,
            _ => true,
        };
        let mut state = lock(&self.state);
        if news.is_lasting() {
            if state.history.contains(&bytes) {
                return Ok(());
            }
            state.history.push(bytes.clone());
        }
        let neighbours = state.neighbours.clone();
        drop(state);
        for neighbour in (neighbours.iter()).filter(|other| other.rank != from && is_for(other)) {
            self.write(neighbour, lock(&neighbour.writing), &bytes);
        }
        self.note(rank, news)
    }

    fn note(&self, rank: usize, news: News) -> Result<(), Error> {
        let (own, mut state) = (self.info.rank, lock(&self.state));
        match news {
            News::Part { round, value } => {
                let parts = &mut state.parts[round as usize % 2];
                parts.insert(rank, value);
                if parts.len() < self.info.ranks && state.left.is_empty() {
                    return Ok(());
                }
            }
            News::Failed(reason) => {
                let failure = Error::Bootstrap(format!("rank {rank} failed: {reason}"));
                state.failure.get_or_insert(failure);
            }
            News::RollCall => {
                state.answered.insert(rank);
                if state.answered.insert(own) {
                    drop(state);
                    return self.tell(News::RollCall);
                }
            }
            News::Here => drop(state.bridged.insert(rank)),
            // Its farewell has overtaken its claim, and another release comes with that.
            News::Release(Some(heir)) if heir == rank && state.left.contains_key(&rank) => {}
            News::Release(heir) => {
                state.released.insert(rank, heir);
                if rank > own && !state.is_leaving {
                    drop(state);
                    self.release(None, |other| other == rank);
                }
            }
            News::Event(notice) => {
                state.note(rank, &notice);
                (state.listener.as_ref()).inspect(|listen| listen(rank, &notice));
            }
        }
        self.changed.notify_all();
        Ok(())
    }

    pub(super) fn tell(&self, news: News) -> Result<(), Error> {
        self.spread(Message(self.info.rank, news), self.info.rank)
    }

    fn is_sound(&self, Message(rank, news): &Message) -> bool {
        let ours = lock(&self.state).round;
        let is_timely = |round| round == ours || round == ours + 1;
        *rank < self.info.ranks && !matches!(news, News::Part { round, .. } if !is_timely(*round))
    }

    /// Spreads what `peer` says in `stream`, until that ends or makes no sense.
    pub(super) fn hear(&self, peer: usize, mut stream: impl Read, is_bridge: bool) -> End {
        let (mut has_spoken, mut has_left) = (false, false);
        let end = loop {
            match wire::receive(&mut stream) {
                Ok(message) if self.is_sound(&message) => {
                    has_spoken = true;
                    has_left |= matches!(message, Message(rank, News::Event(RankEvent::Left(_))) if rank == peer);
                    let _ = self.spread(message, peer);
                }
                Err(error) if error.kind() != ErrorKind::InvalidData => break End::Abrupt,
                _ => break End::Nonsense,
            }
        };
        match has_left || (is_bridge && !has_spoken) {
            true => End::Excused,
            false => end,
        }
    }

    /// Reads one neighbour to its end, and tells all ranks if that is a loss.
    pub(super) fn read(&self, neighbour: &Neighbour) {
        let peer = neighbour.rank;
        let end = self.hear(peer, &*neighbour.stream, neighbour.is_bridge);
        let _ = neighbour.stream.shutdown(Shutdown::Both);
        if matches!(end, End::Nonsense) {
            let reason = "it sent a message that this build of oxccl cannot read".into();
            let _ = self.spread(Message(peer, News::Failed(reason)), peer);
        }
        if !matches!(end, End::Excused) && !lock(&self.state).has_hung_up {
            self.lose(peer);
        }
        (lock(&self.state).neighbours).retain(|other| !std::ptr::eq(&**other, neighbour));
        self.changed.notify_all();
    }

    /// Tells all ranks that `rank` has ended.
    pub(super) fn lose(&self, rank: usize) {
        let _ = self.spread(Message(rank, News::Event(RankEvent::Lost)), rank);
    }

    /// Waits until `is_over`, but no longer than `patience`.
    pub(super) fn wait(
        &self,
        patience: Duration,
        is_over: impl Fn(&State) -> bool,
    ) -> MutexGuard<'_, State> {
        let waited =
            (self.changed).wait_timeout_while(lock(&self.state), patience, |state| !is_over(state));
        waited.unwrap_or_else(PoisonError::into_inner).0
    }
}
