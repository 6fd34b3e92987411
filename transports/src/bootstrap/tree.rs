//! The ranks' tree of connections, and the threads that pass messages along it.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::door::{Door, knock};
use super::{Deadline, Seat, Secret, wire};
use crate::{Error, lock, refused};

/// How long a rank that leaves waits for its neighbours to hang up. Closing first could reset the
/// connection under its last messages.
const FAREWELL: Duration = Duration::from_secs(1);
/// The most of a failure's text that the other ranks get.
const REASON_CHARACTERS: usize = 4096;

pub(super) fn parent(rank: usize) -> Option<usize> {
    Some(rank.checked_sub(1)? / 2)
}

/// Something about one rank, which all ranks get to hear.
#[derive(Serialize, Deserialize)]
struct Message(usize, News);

#[derive(Serialize, Deserialize)]
enum News {
    /// Its part of a gather.
    Part {
        round: u64,
        value: Value,
    },
    Failed(String),
    Left,
    Lost,
}

type Alarm = Box<dyn FnOnce(usize) + Send>;

#[derive(Default)]
struct State {
    /// Gathers that this rank has finished. Others can be one ahead.
    round: u64,
    /// By the parity of the round, then by rank.
    parts: [BTreeMap<usize, Value>; 2],
    failure: Option<Error>,
    left: BTreeSet<usize>,
    lost: Option<usize>,
    alarm: Option<Alarm>,
    is_leaving: bool,
    ended_readers: usize,
}

impl State {
    fn sound_alarm(&mut self) {
        if let Some(rank) = self.lost
            && let Some(alarm) = self.alarm.take()
        {
            alarm(rank);
        }
    }
}

struct Neighbour {
    rank: usize,
    stream: TcpStream,
    writing: Mutex<()>,
}

struct Node {
    seat: Seat,
    neighbours: Vec<Neighbour>,
    state: Mutex<State>,
    changed: Condvar,
}

impl Node {
    /// Passes `message` on before taking note of it, so that nothing it causes can overtake it.
    fn spread(&self, message: Message, from: usize) -> Result<(), Error> {
        let bytes = wire::encode(&message).map_err(refused("encode a message"))?;
        for neighbour in self.neighbours.iter().filter(|other| other.rank != from) {
            let _writing = lock(&neighbour.writing);
            // Its reader finds out whether it has left or is lost.
            let _ = (&neighbour.stream).write_all(&bytes);
        }
        let (Message(rank, news), mut state) = (message, lock(&self.state));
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
            News::Left => drop(state.left.insert(rank)),
            News::Lost => {
                state.failure.get_or_insert(Error::Lost(rank));
                state.lost.get_or_insert(rank);
                state.sound_alarm();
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
        let mut has_left = false;
        while !has_left
            && let Ok(message) = wire::receive(&neighbour.stream)
            && self.is_sound(&message)
        {
            has_left = matches!(message, Message(rank, News::Left) if rank == neighbour.rank);
            let _ = self.spread(message, neighbour.rank);
        }
        let _ = neighbour.stream.shutdown(Shutdown::Both);
        if !has_left && !lock(&self.state).is_leaving {
            let _ = self.spread(Message(neighbour.rank, News::Lost), neighbour.rank);
        }
        lock(&self.state).ended_readers += 1;
        self.changed.notify_all();
    }

    /// Waits until `is_over` or the deadline.
    fn wait(&self, deadline: Deadline, is_over: impl Fn(&State) -> bool) -> MutexGuard<'_, State> {
        let left = deadline.left().unwrap_or_default();
        let waited =
            (self.changed).wait_timeout_while(lock(&self.state), left, |state| !is_over(state));
        waited.unwrap_or_else(PoisonError::into_inner).0
    }
}

pub(super) struct Tree {
    node: Arc<Node>,
    readers: Vec<JoinHandle<()>>,
}

impl Tree {
    /// Connects to our parent at `address`, and waits at `listener` for our children.
    pub(super) fn grow(
        seat: Seat,
        secret: Secret,
        listener: TcpListener,
        address: Option<SocketAddr>,
    ) -> Result<Self, Error> {
        let mut streams = BTreeMap::new();
        if let Some((rank, address)) = parent(seat.rank).zip(address) {
            streams.insert(rank, knock(seat, rank, address, secret)?);
        }
        let children = 2 * seat.rank + 1..seat.ranks.min(2 * seat.rank + 3);
        let (door, deadline) = (Door::new(listener, secret)?, Deadline::after(seat.timeout));
        streams.extend(door.admit_all(children.collect(), deadline, || Ok(()))?);

        let neighbour = |(rank, stream): (usize, TcpStream)| {
            stream.set_nodelay(true)?;
            stream.set_write_timeout(Some(seat.timeout))?;
            let writing = Mutex::new(());
            std::io::Result::Ok(Neighbour {
                rank,
                stream,
                writing,
            })
        };
        let neighbours = streams.into_iter().map(neighbour).collect::<Result<_, _>>();
        let mut tree = Self {
            node: Arc::new(Node {
                seat,
                neighbours: neighbours.map_err(refused("set up a socket"))?,
                state: Mutex::default(),
                changed: Condvar::new(),
            }),
            readers: Vec::new(),
        };
        for index in 0..tree.node.neighbours.len() {
            let node = tree.node.clone();
            let thread = std::thread::Builder::new().name("oxccl bootstrap".into());
            let reader = thread.spawn(move || node.read(&node.neighbours[index]));
            tree.readers
                .push(reader.map_err(refused("start a thread"))?);
        }
        Ok(tree)
    }

    /// Each rank's value.
    pub(super) fn gather(
        &self,
        awaited: &str,
        value: Value,
        timeout: Duration,
    ) -> Result<BTreeMap<usize, Value>, Error> {
        let (ranks, round) = (self.node.seat.ranks, lock(&self.node.state).round);
        self.node.tell(News::Part { round, value })?;
        let (parity, deadline) = (round as usize % 2, Deadline::after(timeout));
        let is_whole = |state: &State| state.parts[parity].len() == ranks;
        let deserter = |state: &State| {
            let mut left = state.left.iter().copied();
            left.find(|rank| !state.parts[parity].contains_key(rank))
        };
        let mut state = self.node.wait(deadline, |state| {
            is_whole(state) || state.failure.is_some() || deserter(state).is_some()
        });
        if is_whole(&state) {
            state.round += 1;
            return Ok(std::mem::take(&mut state.parts[parity]));
        }
        if let Some(failure) = &state.failure {
            return Err(failure.clone());
        }
        let missing = (0..ranks).filter(|rank| !state.parts[parity].contains_key(rank));
        let error = match deserter(&state) {
            Some(rank) => {
                Error::Meeting(format!("rank {rank} has left, and was expected {awaited}"))
            }
            None => deadline.missed(missing, awaited),
        };
        drop(state);
        self.fail(&error.to_string());
        Err(error)
    }

    /// The first failure that any rank has told of.
    pub(super) fn status(&self) -> Result<(), Error> {
        lock(&self.node.state).failure.clone().map_or(Ok(()), Err)
    }

    pub(super) fn fail(&self, reason: &str) {
        if lock(&self.node.state).failure.is_none() {
            let _ = (self.node).tell(News::Failed(
                reason.chars().take(REASON_CHARACTERS).collect(),
            ));
        }
    }

    pub(super) fn on_loss(&self, alarm: Alarm) {
        let mut state = lock(&self.node.state);
        state.alarm = Some(alarm);
        state.sound_alarm();
    }
}

impl Drop for Tree {
    fn drop(&mut self) {
        lock(&self.node.state).is_leaving = true;
        // A rank that panics has not made the calls that the others expect.
        let _ = self.node.tell(match std::thread::panicking() {
            true => News::Lost,
            false => News::Left,
        });
        let close = |how| {
            for neighbour in &self.node.neighbours {
                let _ = neighbour.stream.shutdown(how);
            }
        };
        close(Shutdown::Write);
        let all_ended = |state: &State| state.ended_readers == self.readers.len();
        drop(self.node.wait(Deadline::after(FAREWELL), all_ended));
        close(Shutdown::Both);
        for reader in self.readers.drain(..) {
            let _ = reader.join();
        }
    }
}
