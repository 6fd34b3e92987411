//! The ranks' tree of connections, and the threads that pass messages along it.

mod mend;
mod news;
mod node;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;

use self::news::News;
pub(crate) use self::news::RankEvent;
use self::node::{End, Listener, Neighbour, Node, State};
use super::interrupt::aborted;
use super::{ABORT_PAUSE, ANSWER_TIME, Deadline, RankInfo, tree_neighbours};
use crate::{Error, lock};

/// How long a rank that leaves waits for its neighbours to hang up. Closing first could reset the
/// connection under its last messages.
const FAREWELL: Duration = Duration::from_millis(500);
/// How long news takes that is already on its way. A rank passes it to one neighbour after another,
/// so the first one's reaction can overtake it.
const NEWS_TIME: Duration = Duration::from_millis(500);
/// The most of a failure's text that the other ranks get.
const REASON_CHARACTERS: usize = 4096;

pub(super) struct Tree {
    node: Arc<Node>,
}

impl Tree {
    /// Starts to read `streams`, which lead to neighbours.
    pub(super) fn new(info: RankInfo, streams: BTreeMap<usize, TcpStream>) -> Result<Self, Error> {
        let neighbour = |(rank, stream)| Neighbour::new(rank, stream, false);
        let neighbours: Vec<_> = (streams.into_iter().map(neighbour)).collect::<Result<_, _>>()?;
        let tree = Self {
            node: Arc::new(Node::new(info)),
        };
        lock(&tree.node.state).neighbours.clone_from(&neighbours);
        for neighbour in neighbours {
            let node = tree.node.clone();
            let started = lock(&tree.node.state).spawn(move || node.read(&neighbour));
            started.inspect_err(|error| tree.fail(&error.to_string()))?;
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
        let (ranks, round) = (self.node.info.ranks, lock(&self.node.state).round);
        let was_sound = lock(&self.node.state).failure.is_none();
        self.node.tell(News::Part { round, value })?;
        let (parity, mut deadline) = (round as usize % 2, Deadline::after(self.node.info.timeout));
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
        let mut state = loop {
            let pause = deadline.left().unwrap_or_default().min(ABORT_PAUSE);
            let state = self.node.wait(pause, is_over);
            if is_over(&state) || deadline.left().is_none() || is_aborted() {
                break state;
            }
            deadline.remind(missing(&state), awaited);
        };
        // A loss or an abort may come from a rank that has finished this gather.
        if was_sound && (state.lost.is_some() || state.inquiry.is_some()) && !is_aborted() {
            drop(state);
            state = self.node.wait(NEWS_TIME, is_whole);
        }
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
                let text = format!("rank {rank} has left, and was expected {awaited}");
                self.cause_of(Error::Bootstrap(text))
            }
            None if deadline.left().is_some() => aborted(),
            None => self.blame(deadline.missed(missing, awaited)),
        };
        self.fail(&error.to_string());
        Err(error)
    }

    /// Says who is at fault for a gather that has `missed` its deadline. A stopped rank passes
    /// nothing on, so the parts of the ranks behind it are missing too.
    fn blame(&self, missed: Error) -> Error {
        let _ = self.node.tell(News::RollCall);
        let is_over = |state: &State| state.failure.is_some() || self.have_all_answered(state);
        let state = self.node.wait(ANSWER_TIME, is_over);
        let near = |&rank: &usize| tree_neighbours(rank, self.node.info.ranks);
        let is_silent = |&rank: &usize| state.is_silent(rank);
        match (
            &state.failure,
            state.answered.iter().flat_map(near).find(is_silent),
        ) {
            (Some(failure), _) => failure.clone(),
            (None, Some(rank)) => Error::Bootstrap(format!(
                "rank {rank} does not answer, so it is stopped or cut off; {missed}"
            )),
            (None, None) => missed,
        }
    }

    fn have_all_answered(&self, state: &State) -> bool {
        (0..self.node.info.ranks).all(|rank| !state.is_silent(rank))
    }

    /// The failure of another rank that has led to `error`, or else `error` itself.
    pub(super) fn cause_of(&self, error: Error) -> Error {
        let state = self.node.wait(NEWS_TIME, |state| state.failure.is_some());
        state.failure.clone().unwrap_or(error)
    }

    pub(super) fn fail(&self, reason: &str) {
        fail(&self.node, reason);
    }

    /// [`Self::fail`], for another thread.
    pub(super) fn alarm(&self) -> impl Fn(Error) + Send + use<> {
        let node = self.node.clone();
        move |error| fail(&node, &error.to_string())
    }

    /// Tells all ranks that `rank` has ended.
    pub(super) fn lose(&self, rank: usize) {
        self.node.lose(rank);
    }

    pub(super) fn notify(&self, notice: RankEvent) {
        let _ = self.node.tell(News::Event(notice));
    }

    /// The first listener gets every notice from now on, and any earlier loss.
    pub(super) fn listen(&self, listener: Listener) {
        let state = &mut *lock(&self.node.state);
        let listen = state.listener.get_or_insert(listener);
        state.lost.inspect(|&rank| listen(rank, &RankEvent::Lost));
    }

    /// Bids the others farewell, once.
    pub(super) fn leave(&self) {
        // Others may need this rank to pass their testimonies on.
        let inquiry = lock(&self.node.state).inquiry;
        if let Some(left) = inquiry.and_then(Deadline::left) {
            let is_over = |state: &State| state.lost.is_some() || self.have_all_answered(state);
            drop(self.node.wait(left, is_over));
        }
        if std::mem::replace(&mut lock(&self.node.state).is_leaving, true) {
            return;
        }
        let rounds = lock(&self.node.state).round;
        // A rank that panics has not made the calls that the others expect.
        self.notify(match std::thread::panicking() {
            true => RankEvent::Lost,
            false => RankEvent::Left(rounds),
        });
        self.node.hand_over();
        self.hang_up(Shutdown::Write);
        let all_ended = |state: &State| state.neighbours.is_empty();
        drop(self.node.wait(FAREWELL, all_ended));
    }

    fn hang_up(&self, how: Shutdown) {
        let mut state = lock(&self.node.state);
        state.has_hung_up = true;
        for neighbour in &state.neighbours {
            let _ = neighbour.stream.shutdown(how);
        }
        self.node.changed.notify_all();
    }
}

fn fail(node: &Node, reason: &str) {
    if lock(&node.state).failure.is_none() {
        let reason = reason.chars().take(REASON_CHARACTERS).collect();
        let _ = node.tell(News::Failed(reason));
    }
}

impl Drop for Tree {
    fn drop(&mut self) {
        self.leave();
        self.hang_up(Shutdown::Both);
        let threads = std::mem::take(&mut lock(&self.node.state).threads);
        for thread in threads {
            let _ = thread.join();
        }
        // A mender may outlast the tree, and its thread must not free what the listener holds.
        lock(&self.node.state).listener = None;
    }
}

/// For fuzzing: has a rank with no connections act on `bytes`. Returns whether they made sense.
pub(super) fn hear_as_from_a_parent(info: RankInfo, bytes: &[u8]) -> bool {
    !matches!(Node::new(info).hear(0, bytes, false), End::Nonsense)
}
