//! The ranks' tree of connections, and the threads that pass messages along it.

mod mend;

use std::collections::{BTreeMap, BTreeSet};
use std::io::{ErrorKind, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;

pub(super) use self::mend::Mender;
use super::interrupt::aborted;
use super::standby::Contacts;
use super::{ABORT_PAUSE, ANSWER_TIME, Deadline, LONG_WAIT, Seat, tree_neighbours, wire};
use crate::{Entry, Error, lock, refused, spawn};

/// How long a rank that leaves waits for its neighbours to hang up. Closing first could reset the
/// connection under its last messages.
const FAREWELL: Duration = Duration::from_millis(500);
/// The most of a failure's text that the other ranks get.
const REASON_CHARACTERS: usize = 4096;

/// Something about one rank.
#[derive(Serialize, Deserialize)]
pub(super) struct Message(usize, News);

#[derive(Serialize, Deserialize)]
enum News {
    /// Its part of a gather.
    Part {
        round: u64,
        value: Value,
    },
    Failed(String),
    /// It runs, and asks who else does.
    RollCall,
    /// It has taken up a connection that mends the tree. This goes no further.
    Here,
    Notice(Notice),
}

/// News for a working communicator.
#[derive(Serialize, Deserialize)]
pub(crate) enum Notice {
    /// It has bidden farewell, after this many gathers.
    Left(u64),
    /// It has ended without a farewell.
    Lost,
    /// It has seen an abort, and this is its report.
    Testimony(Vec<u64>),
    /// Its latest collectives. These alone go no further than to its neighbours.
    Calls(Vec<Entry>),
}

type Listener = Box<dyn Fn(usize, &Notice) + Send + Sync>;

#[derive(Default)]
struct State {
    /// Gathers that this rank has finished. Others can be one ahead.
    round: u64,
    /// By the parity of the round, then by rank.
    parts: [BTreeMap<usize, Value>; 2],
    failure: Option<Error>,
    /// With how many gathers each had finished.
    left: BTreeMap<usize, u64>,
    lost: Option<usize>,
    /// The ranks that have been heard from since something went wrong.
    answered: BTreeSet<usize>,
    /// Until when ranks that have seen an abort wait for each other's testimony.
    inquiry: Option<Deadline>,
    is_leaving: bool,
    /// Those whose connections are open.
    neighbours: Vec<Arc<Neighbour>>,
    readers: Vec<JoinHandle<()>>,
    contacts: Option<Contacts>,
    listener: Option<Listener>,
    /// The messages that a new neighbour must not miss.
    history: Vec<Vec<u8>>,
}

struct Neighbour {
    rank: usize,
    stream: TcpStream,
    writing: Mutex<()>,
    /// Whether the connection bridges a gap in the tree.
    is_bridge: bool,
}

impl Neighbour {
    fn new(
        seat: Seat,
        rank: usize,
        stream: TcpStream,
        is_bridge: bool,
    ) -> Result<Arc<Self>, Error> {
        (stream.set_nodelay(true))
            .and_then(|()| stream.set_write_timeout(Some(seat.timeout)))
            .map_err(refused("set up a socket"))?;
        let writing = Mutex::new(());
        Ok(Arc::new(Self {
            rank,
            stream,
            writing,
            is_bridge,
        }))
    }
}

struct Node {
    seat: Seat,
    state: Mutex<State>,
    changed: Condvar,
}

impl Node {
    /// Passes `message` on before taking note of it, so that nothing it causes can overtake it.
    fn spread(&self, message: Message, from: usize) -> Result<(), Error> {
        let bytes = wire::encode(&message).map_err(refused("encode a message"))?;
        let (Message(rank, news), own) = (message, self.seat.rank);
        let is_for = |other: &Neighbour| match news {
            News::Here => false,
            News::Notice(Notice::Calls(_)) => from == own,
            // A gather that can still end well has passed the rank that left the gap.
            News::Part { .. } => !other.is_bridge,
            _ => true,
        };
        let mut state = lock(&self.state);
        if let News::Failed(_)
        | News::Notice(Notice::Left(_) | Notice::Lost | Notice::Testimony(_)) = news
        {
            if state.history.contains(&bytes) {
                return Ok(());
            }
            state.history.push(bytes.clone());
        }
        let neighbours = state.neighbours.clone();
        drop(state);
        for neighbour in (neighbours.iter()).filter(|other| other.rank != from && is_for(other)) {
            let _writing = lock(&neighbour.writing);
            // Its reader finds out whether it has left or is lost.
            let _ = (&neighbour.stream).write_all(&bytes);
        }
        let mut state = lock(&self.state);
        match news {
            News::Part { round, value } => {
                let parts = &mut state.parts[round as usize % 2];
                parts.insert(rank, value);
                if parts.len() < self.seat.ranks && state.left.is_empty() {
                    return Ok(());
                }
            }
            News::Failed(reason) => {
                let failure = Error::Meeting(format!("rank {rank} failed: {reason}"));
                state.failure.get_or_insert(failure);
            }
            News::Here => {}
            News::RollCall => {
                state.answered.insert(rank);
                if state.answered.insert(own) {
                    drop(state);
                    return self.tell(News::RollCall);
                }
            }
            News::Notice(notice) => {
                state.note(rank, &notice);
                (state.listener.as_ref()).inspect(|listen| listen(rank, &notice));
            }
        }
        self.changed.notify_all();
        Ok(())
    }

    fn tell(&self, news: News) -> Result<(), Error> {
        self.spread(Message(self.seat.rank, news), self.seat.rank)
    }

    fn is_sound(&self, Message(rank, news): &Message) -> bool {
        let ours = lock(&self.state).round;
        let is_timely = |round| round == ours || round == ours + 1;
        *rank < self.seat.ranks && !matches!(news, News::Part { round, .. } if !is_timely(*round))
    }

    /// Reads one neighbour until it leaves, ends or talks nonsense.
    fn read(&self, neighbour: &Neighbour) {
        let peer = neighbour.rank;
        // Until a rank has taken a bridge up, it owes no farewell there.
        let mut is_bound = !neighbour.is_bridge;
        let is_nonsense = loop {
            match wire::receive(&neighbour.stream) {
                Ok(message) if self.is_sound(&message) => {
                    is_bound = true;
                    let is_last =
                        matches!(message.1, News::Notice(Notice::Left(_))) && message.0 == peer;
                    let _ = self.spread(message, peer);
                    if is_last {
                        break None;
                    }
                }
                Ok(_) => break Some(true),
                Err(error) => break Some(error.kind() == ErrorKind::InvalidData),
            }
        };
        let _ = neighbour.stream.shutdown(Shutdown::Both);
        let is_nonsense = is_nonsense.filter(|_| is_bound);
        if is_nonsense == Some(true) {
            let reason = "it sent a message that this build of oxccl cannot read".into();
            let _ = self.spread(Message(peer, News::Failed(reason)), peer);
        }
        if is_nonsense.is_some() && !lock(&self.state).is_leaving {
            let _ = self.spread(Message(peer, News::Notice(Notice::Lost)), peer);
        }
        (lock(&self.state).neighbours).retain(|other| !std::ptr::eq(&**other, neighbour));
        self.changed.notify_all();
    }

    /// Waits until `is_over` or the deadline.
    fn wait(&self, deadline: Deadline, is_over: impl Fn(&State) -> bool) -> MutexGuard<'_, State> {
        let left = deadline.left().unwrap_or_default();
        let waited =
            (self.changed).wait_timeout_while(lock(&self.state), left, |state| !is_over(state));
        waited.unwrap_or_else(PoisonError::into_inner).0
    }

    fn have_all_answered(&self, state: &State) -> bool {
        (0..self.seat.ranks).all(|rank| !state.is_silent(rank))
    }

    /// Says who is at fault for a gather that has `missed` its deadline. A stopped rank passes
    /// nothing on, so the parts of the ranks behind it are missing too.
    fn blame(&self, missed: Error) -> Error {
        let _ = self.tell(News::RollCall);
        let is_over = |state: &State| state.failure.is_some() || self.have_all_answered(state);
        let state = self.wait(Deadline::after(ANSWER_TIME), is_over);
        let near = |&rank: &usize| tree_neighbours(rank, self.seat.ranks);
        let is_silent = |&rank: &usize| state.is_silent(rank);
        match (
            &state.failure,
            state.answered.iter().flat_map(near).find(is_silent),
        ) {
            (Some(failure), _) => failure.clone(),
            (None, Some(rank)) => Error::Meeting(format!(
                "rank {rank} does not answer, so it is stopped or cut off; {missed}"
            )),
            (None, None) => missed,
        }
    }
}

impl State {
    fn is_silent(&self, rank: usize) -> bool {
        !self.answered.contains(&rank) && !self.left.contains_key(&rank)
    }

    fn note(&mut self, rank: usize, notice: &Notice) {
        match notice {
            Notice::Left(rounds) => drop(self.left.insert(rank, *rounds)),
            Notice::Lost => {
                self.failure.get_or_insert(Error::Lost(rank));
                self.lost.get_or_insert(rank);
            }
            Notice::Testimony(_) => {
                self.failure.get_or_insert_with(aborted);
                self.inquiry.get_or_insert(Deadline::after(ANSWER_TIME));
                self.answered.insert(rank);
            }
            Notice::Calls(_) => {}
        }
    }
}

pub(super) struct Tree {
    node: Arc<Node>,
}

impl Tree {
    /// Starts to read `streams`, which lead to neighbours.
    pub(super) fn new(seat: Seat, streams: BTreeMap<usize, TcpStream>) -> Result<Self, Error> {
        let neighbour = |(rank, stream)| Neighbour::new(seat, rank, stream, false);
        let neighbours: Vec<_> = (streams.into_iter().map(neighbour)).collect::<Result<_, _>>()?;
        let tree = Self {
            node: Arc::new(Node {
                seat,
                state: Mutex::default(),
                changed: Condvar::new(),
            }),
        };
        lock(&tree.node.state).neighbours.clone_from(&neighbours);
        for neighbour in neighbours {
            let node = tree.node.clone();
            let reader = spawn("bootstrap", move || {
                node.read(&neighbour);
                if neighbour.rank < seat.rank {
                    node.seek_parents();
                }
            });
            let reader = reader.inspect_err(|error| tree.fail(&error.to_string()))?;
            lock(&tree.node.state).readers.push(reader);
        }
        Ok(tree)
    }

    /// Each rank's value.
    pub(super) fn gather(
        &self,
        awaited: &str,
        value: Value,
        is_aborted: &dyn Fn() -> bool,
    ) -> Result<BTreeMap<usize, Value>, Error> {
        let (ranks, round) = (self.node.seat.ranks, lock(&self.node.state).round);
        self.node.tell(News::Part { round, value })?;
        let (parity, deadline) = (round as usize % 2, Deadline::after(self.node.seat.timeout));
        let is_whole = |state: &State| state.parts[parity].len() == ranks;
        let deserter = |state: &State| {
            // Across a bridge, a farewell can overtake its rank's part.
            let early = state.left.iter().filter(|&(_, &rounds)| rounds <= round);
            (early.map(|(&rank, _)| rank)).find(|rank| !state.parts[parity].contains_key(rank))
        };
        let is_over =
            |state: &State| is_whole(state) || state.failure.is_some() || deserter(state).is_some();
        let missing = |state: &State| -> Vec<_> {
            let is_missing = |rank: &usize| !state.parts[parity].contains_key(rank);
            (0..ranks).filter(is_missing).collect()
        };
        let mut warning = Deadline::after(LONG_WAIT);
        let mut state = loop {
            let pause = deadline.left().unwrap_or_default().min(ABORT_PAUSE);
            let state = self.node.wait(Deadline::after(pause), is_over);
            if is_over(&state) || deadline.left().is_none() || is_aborted() {
                break state;
            }
            if warning.left().is_none() {
                deadline.warn(missing(&state), awaited);
                warning = Deadline::after(LONG_WAIT);
            }
        };
        if is_whole(&state) {
            state.round += 1;
            return Ok(std::mem::take(&mut state.parts[parity]));
        }
        if let Some(failure) = &state.failure {
            return Err(failure.clone());
        }
        let (deserter, missing) = (deserter(&state), missing(&state));
        drop(state);
        let error = match deserter {
            Some(rank) => {
                Error::Meeting(format!("rank {rank} has left, and was expected {awaited}"))
            }
            None if deadline.left().is_some() => aborted(),
            None => self.node.blame(deadline.missed(missing, awaited)),
        };
        self.fail(&error.to_string());
        Err(error)
    }

    pub(super) fn fail(&self, reason: &str) {
        if lock(&self.node.state).failure.is_none() {
            let _ = (self.node).tell(News::Failed(
                reason.chars().take(REASON_CHARACTERS).collect(),
            ));
        }
    }

    /// Tells all ranks that `rank` has ended.
    pub(super) fn lose(&self, rank: usize) {
        let _ = (self.node).spread(Message(rank, News::Notice(Notice::Lost)), rank);
    }

    pub(super) fn notify(&self, notice: Notice) {
        let _ = self.node.tell(News::Notice(notice));
    }

    /// The first listener gets every notice from now on, and any earlier loss.
    pub(super) fn listen(&self, listener: Listener) {
        let state = &mut *lock(&self.node.state);
        let listen = state.listener.get_or_insert(listener);
        state.lost.inspect(|&rank| listen(rank, &Notice::Lost));
    }

    /// Bids the others farewell, once.
    pub(super) fn leave(&self) {
        // Others may need this rank to pass their testimonies on.
        let inquiry = lock(&self.node.state).inquiry;
        if let Some(deadline) = inquiry {
            let is_over =
                |state: &State| state.lost.is_some() || self.node.have_all_answered(state);
            drop(self.node.wait(deadline, is_over));
        }
        if std::mem::replace(&mut lock(&self.node.state).is_leaving, true) {
            return;
        }
        let rounds = lock(&self.node.state).round;
        // A rank that panics has not made the calls that the others expect.
        self.notify(match std::thread::panicking() {
            true => Notice::Lost,
            false => Notice::Left(rounds),
        });
        self.close(Shutdown::Write);
        let all_ended = |state: &State| state.neighbours.is_empty();
        drop(self.node.wait(Deadline::after(FAREWELL), all_ended));
    }

    fn close(&self, how: Shutdown) {
        for neighbour in &lock(&self.node.state).neighbours {
            let _ = neighbour.stream.shutdown(how);
        }
    }
}

impl Drop for Tree {
    fn drop(&mut self) {
        self.leave();
        self.close(Shutdown::Both);
        let readers = std::mem::take(&mut lock(&self.node.state).readers);
        for reader in readers {
            let _ = reader.join();
        }
        // A mender may outlast the tree, and its thread must not free what the listener holds.
        lock(&self.node.state).listener = None;
    }
}
