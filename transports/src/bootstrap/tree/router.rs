//! One rank's connections in the tree, and the messages that it has received and forwards.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufReader, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use serde_json::value::RawValue;

use super::contacts::Contacts;
use super::message::{Envelope, Payload, RankEvent};
use crate::bootstrap::interrupt::aborted;
use crate::bootstrap::ranks::RankInfo;
use crate::bootstrap::socket::{Uninherited, wire};
use crate::timeouts::{ANSWER_TIME, Deadline};
use crate::{Error, lock, refused, spawn};

/// The most of a failure's text that the other ranks get.
const REASON_CHARACTERS: usize = 4096;

type EventHandler = Box<dyn Fn(usize, &RankEvent) + Send + Sync>;

#[derive(Default)]
pub(super) struct State {
    /// Gathers that this rank has finished. Others can be one ahead.
    pub(super) round: u64,
    /// The values of gathers, by the parity of the round, then by rank.
    pub(super) contributions: [BTreeMap<usize, Box<RawValue>>; 2],
    pub(super) failure: Option<Error>,
    /// The ranks that have left, each with how many gathers it had finished.
    pub(super) left: BTreeMap<usize, u64>,
    pub(super) lost: Option<usize>,
    /// The ranks that have been heard from since something went wrong.
    pub(super) answered: BTreeSet<usize>,
    /// Until when ranks that have seen an abort wait for each other's reports.
    pub(super) abort_deadline: Option<Deadline>,
    /// Where the ranks listen, once they seek new parents when theirs leave.
    pub(super) contacts: Option<Arc<Contacts>>,
    pub(super) is_leaving: bool,
    /// Whether this rank has closed its connections. Its neighbours then close with no `Left`.
    pub(super) has_closed: bool,
    /// The neighbours whose connections are open.
    pub(super) neighbours: Vec<Arc<TreeEdge>>,
    /// The neighbours that have sent [`Payload::Attached`].
    pub(super) bridged: BTreeSet<usize>,
    /// The neighbours that have sent [`Payload::Release`], each with the root that it named last.
    pub(super) released: BTreeMap<usize, Option<usize>>,
    pub(super) threads: Vec<JoinHandle<()>>,
    pub(super) listener: Option<EventHandler>,
    /// The messages that are [replayed](Payload::is_replayed) to a new neighbour.
    pub(super) history: Vec<Vec<u8>>,
}

impl State {
    pub(super) fn is_silent(&self, rank: usize) -> bool {
        !self.answered.contains(&rank) && !self.left.contains_key(&rank)
    }

    fn apply(&mut self, rank: usize, event: &RankEvent) {
        match event {
            RankEvent::Left(rounds) => drop(self.left.insert(rank, *rounds)),
            RankEvent::Lost => {
                self.failure.get_or_insert(Error::Lost(rank));
                self.lost.get_or_insert(rank);
            }
            RankEvent::Aborted(_) => {
                self.failure.get_or_insert_with(aborted);
                self.abort_deadline
                    .get_or_insert(Deadline::after(ANSWER_TIME));
                self.answered.insert(rank);
            }
            RankEvent::Status(_) => {}
        }
    }

    pub(super) fn is_connected(&self, is_meant: impl Fn(usize) -> bool) -> bool {
        self.neighbours.iter().any(|other| is_meant(other.rank))
    }

    /// The root to name in our own release, once the children of rank `own` can all do without it.
    fn due_release(&self, own: usize) -> Option<Option<usize>> {
        let mut roots = BTreeSet::new();
        for child in self.neighbours.iter().filter(|other| other.rank > own) {
            roots.extend(*self.released.get(&child.rank)?);
        }
        (roots.len() < 2).then(|| roots.pop_first())
    }

    /// Starts a thread that the tree joins when it ends.
    pub(super) fn spawn(&mut self, work: impl FnOnce() + Send + 'static) -> Result<(), Error> {
        self.threads.retain(|thread| !thread.is_finished());
        self.threads.push(spawn("bootstrap", work)?);
        Ok(())
    }
}

pub(super) struct TreeEdge {
    pub(super) rank: usize,
    pub(super) stream: Uninherited,
    pub(super) writing: Mutex<()>,
    /// Whether the connection bridges a gap in the tree.
    is_bridge: bool,
}

impl TreeEdge {
    pub(super) fn new(
        rank: usize,
        stream: Uninherited,
        is_bridge: bool,
    ) -> Result<Arc<Self>, Error> {
        (stream.set_nodelay(true))
            .and_then(|()| stream.set_write_timeout(Some(ANSWER_TIME)))
            .map_err(refused("set up a socket"))?;
        Ok(Arc::new(Self {
            rank,
            stream,
            writing: Mutex::new(()),
            is_bridge,
        }))
    }
}

/// How a neighbour's messages have ended.
pub(super) enum Hangup {
    /// After the neighbour's `Left`, or before it had accepted a bridge.
    Orderly,
    Abrupt,
    Malformed,
}

pub(super) struct Router {
    pub(super) info: RankInfo,
    pub(super) state: Mutex<State>,
    pub(super) changed: Condvar,
}

impl Router {
    pub(super) fn new(info: RankInfo) -> Self {
        Self {
            info,
            state: Mutex::default(),
            changed: Condvar::new(),
        }
    }

    /// Writes to a `neighbour` whose lock is held. One that does not read is waited for until the
    /// deadline, or until this rank leaves.
    pub(super) fn write(&self, neighbour: &TreeEdge, _writing: MutexGuard<()>, mut bytes: &[u8]) {
        let mut deadline = Deadline::after(self.info.timeout);
        while !bytes.is_empty() {
            match (&*neighbour.stream)
                .write(bytes)
                .map_err(|error| error.kind())
            {
                Ok(written) => bytes = &bytes[written..],
                Err(ErrorKind::Interrupted) => {}
                Err(ErrorKind::WouldBlock) if deadline.has_passed() => return,
                Err(ErrorKind::WouldBlock) if lock(&self.state).is_leaving => {
                    let _ = neighbour.stream.shutdown(Shutdown::Write);
                }
                Err(ErrorKind::WouldBlock) => {
                    deadline.remind([neighbour.rank], "to read its messages")
                }
                // The reader finds out whether the neighbour has left or is lost.
                Err(_) => return,
            }
        }
    }

    /// Forwards `message` before applying it, so that nothing it causes can overtake it.
    pub(super) fn forward(&self, message: Envelope, from: usize) -> Result<(), Error> {
        let bytes = wire::encode(&message).map_err(refused("encode a message"))?;
        let Envelope(rank, payload) = message;
        let is_for = |other: &TreeEdge| match payload {
            Payload::Attached | Payload::Release(_) => false,
            Payload::Event(RankEvent::Status(_)) => from == self.info.rank,
            // A gather that can still succeed has gone through the rank that left the gap.
            Payload::Contribution { .. } => !other.is_bridge,
            _ => true,
        };
        let mut state = lock(&self.state);
        if payload.is_replayed() {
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
        self.apply(rank, payload)
    }

    fn apply(&self, rank: usize, payload: Payload) -> Result<(), Error> {
        let (own, mut state) = (self.info.rank, lock(&self.state));
        match payload {
            Payload::Contribution { round, value } => {
                let contributions = &mut state.contributions[round as usize % 2];
                contributions.insert(rank, value);
                if contributions.len() < self.info.ranks && state.left.is_empty() {
                    return Ok(());
                }
            }
            Payload::Failed(reason) => {
                let failure = Error::Bootstrap(format!("rank {rank} failed: {reason}"));
                state.failure.get_or_insert(failure);
            }
            Payload::Ping => {
                state.answered.insert(rank);
                if state.answered.insert(own) {
                    drop(state);
                    return self.broadcast(Payload::Ping);
                }
            }
            Payload::Attached => drop(state.bridged.insert(rank)),
            // The rank has left since it became the root, and another release follows.
            Payload::Release(Some(root)) if root == rank && state.left.contains_key(&rank) => {}
            Payload::Release(root) => {
                state.released.insert(rank, root);
                if rank > own && !state.is_leaving {
                    drop(state);
                    self.release(None, |other| other == rank);
                }
            }
            Payload::Event(event) => {
                state.apply(rank, &event);
                (state.listener.as_ref()).inspect(|listen| listen(rank, &event));
            }
        }
        self.changed.notify_all();
        Ok(())
    }

    pub(super) fn broadcast(&self, payload: Payload) -> Result<(), Error> {
        self.forward(Envelope(self.info.rank, payload), self.info.rank)
    }

    /// Encodes a message for one neighbour, which is too short to fail.
    pub(super) fn encode(&self, payload: Payload) -> Vec<u8> {
        wire::encode(&Envelope(self.info.rank, payload)).unwrap_or_default()
    }

    /// Sends [`Payload::Release`] to the neighbours that are meant.
    pub(super) fn release(&self, root: Option<usize>, is_meant: impl Fn(usize) -> bool) {
        let neighbours = lock(&self.state).neighbours.clone();
        for neighbour in neighbours.iter().filter(|other| is_meant(other.rank)) {
            self.write(
                neighbour,
                lock(&neighbour.writing),
                &self.encode(Payload::Release(root)),
            );
        }
    }

    /// After our `Left` event, waits until the neighbours can do without us, or the tree has failed.
    pub(super) fn hand_over(&self) {
        let (own, deadline) = (self.info.rank, Deadline::after(ANSWER_TIME));
        let is_broken = |state: &State| {
            state.lost.is_some() || state.abort_deadline.is_some() || state.contacts.is_none()
        };
        let mut sent = None;
        while let Some(left) = deadline.left() {
            let can_go_on = |state: &State| {
                let needs_us = |other| other < own && !state.released.contains_key(&other);
                let due = state.due_release(own);
                is_broken(state)
                    || (due.is_some() && (due != sent || !state.is_connected(needs_us)))
            };
            let state = self.wait(left, can_go_on);
            let due = state.due_release(own);
            let Some(root) = due.filter(|_| due != sent && !is_broken(&state)) else {
                return;
            };
            drop(state);
            self.release(root, |other| other < own);
            sent = due;
        }
    }

    fn is_valid(&self, Envelope(rank, payload): &Envelope) -> bool {
        let ours = lock(&self.state).round;
        let is_timely = |round| round == ours || round == ours + 1;
        *rank < self.info.ranks
            && !matches!(payload, Payload::Contribution { round, .. } if !is_timely(*round))
    }

    /// Forwards the messages of `peer` in `stream`, until that ends or is malformed.
    pub(super) fn receive_all(
        &self,
        peer: usize,
        mut stream: impl Read,
        is_bridge: bool,
    ) -> Hangup {
        let (mut has_spoken, mut has_left) = (false, false);
        let end = loop {
            match wire::receive(&mut stream) {
                Ok(message) if self.is_valid(&message) => {
                    has_spoken = true;
                    has_left |= matches!(message, Envelope(rank, Payload::Event(RankEvent::Left(_))) if rank == peer);
                    let _ = self.forward(message, peer);
                }
                Err(error) if error.kind() != ErrorKind::InvalidData => break Hangup::Abrupt,
                _ => break Hangup::Malformed,
            }
        };
        match has_left || (is_bridge && !has_spoken) {
            true => Hangup::Orderly,
            false => end,
        }
    }

    /// Reads one neighbour to its end, and tells all ranks if that is a loss.
    pub(super) fn read(&self, neighbour: &TreeEdge) {
        let peer = neighbour.rank;
        let stream = BufReader::new(&*neighbour.stream);
        let end = self.receive_all(peer, stream, neighbour.is_bridge);
        let _ = neighbour.stream.shutdown(Shutdown::Both);
        if matches!(end, Hangup::Malformed) {
            let reason = "it sent a message that this build of oxccl cannot read".into();
            let _ = self.forward(Envelope(peer, Payload::Failed(reason)), peer);
        }
        if !matches!(end, Hangup::Orderly) && !lock(&self.state).has_closed {
            self.lose(peer);
        }
        (lock(&self.state).neighbours).retain(|other| !std::ptr::eq(&**other, neighbour));
        self.changed.notify_all();
    }

    /// Tells all ranks why this one has failed, unless a failure is already known.
    pub(super) fn fail(&self, reason: &str) {
        if lock(&self.state).failure.is_none() {
            let reason = reason.chars().take(REASON_CHARACTERS).collect();
            let _ = self.broadcast(Payload::Failed(reason));
        }
    }

    /// Tells all ranks that `rank` has ended.
    pub(super) fn lose(&self, rank: usize) {
        let _ = self.forward(Envelope(rank, Payload::Event(RankEvent::Lost)), rank);
    }

    /// Waits until `is_over`, but no longer than `timeout`.
    pub(super) fn wait(
        &self,
        timeout: Duration,
        is_over: impl Fn(&State) -> bool,
    ) -> MutexGuard<'_, State> {
        let waited =
            (self.changed).wait_timeout_while(lock(&self.state), timeout, |state| !is_over(state));
        waited.unwrap_or_else(PoisonError::into_inner).0
    }
}
