//! The ranks' tree of connections, and the threads that forward messages along it.

mod connect;
mod message;
mod repair;
mod router;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;

use serde_json::Value;

use self::message::Payload;
pub(crate) use self::message::RankEvent;
use self::repair::Repairer;
pub(super) use self::repair::{Contacts, ReconnectRequest};
use self::router::{End, Listener, Neighbour, Router, State};
use super::interrupt::aborted;
use super::ranks::{RankInfo, tree_neighbours};
use crate::timeouts::{ABORT_PAUSE, ANSWER_TIME, Deadline, TREE_CLOSE, TREE_DELAY};
use crate::{Error, lock};

/// The most of a failure's text that the other ranks get.
const REASON_CHARACTERS: usize = 4096;

pub(super) struct Tree {
    router: Arc<Router>,
}

impl Tree {
    /// Starts to read `streams`, which lead to neighbours.
    fn new(info: RankInfo, streams: BTreeMap<usize, TcpStream>) -> Result<Self, Error> {
        let neighbour = |(rank, stream)| Neighbour::new(rank, stream, false);
        let neighbours: Vec<_> = (streams.into_iter().map(neighbour)).collect::<Result<_, _>>()?;
        let tree = Self {
            router: Arc::new(Router::new(info)),
        };
        lock(&tree.router.state).neighbours.clone_from(&neighbours);
        for neighbour in neighbours {
            let router = tree.router.clone();
            let started = lock(&tree.router.state).spawn(move || router.read(&neighbour));
            started.inspect_err(|error| tree.fail(&error.to_string()))?;
        }
        Ok(tree)
    }

    /// Sends `value` to all ranks, and waits for each rank's.
    pub(super) fn gather(
        &self,
        awaited: &str,
        value: Value,
        is_aborted: &dyn Fn() -> bool,
    ) -> Result<BTreeMap<usize, Value>, Error> {
        let (ranks, round) = (self.router.info.ranks, lock(&self.router.state).round);
        let was_healthy = lock(&self.router.state).failure.is_none();
        self.router.broadcast(Payload::Part { round, value })?;
        let (parity, mut deadline) = (
            round as usize % 2,
            Deadline::after(self.router.info.timeout),
        );
        let is_complete = |state: &State| state.parts[parity].len() == ranks;
        let left_early = |state: &State| {
            // Across a bridge, a rank's `Left` can overtake its part.
            let early = state.left.iter().filter(|&(_, &rounds)| rounds <= round);
            (early.map(|(&rank, _)| rank)).find(|rank| !state.parts[parity].contains_key(rank))
        };
        let is_over = |state: &State| {
            is_complete(state) || state.failure.is_some() || left_early(state).is_some()
        };
        let missing = |state: &State| -> Vec<_> {
            let is_missing = |rank: &usize| !state.parts[parity].contains_key(rank);
            (0..ranks).filter(is_missing).collect()
        };
        let mut state = loop {
            let pause = deadline.left().unwrap_or_default().min(ABORT_PAUSE);
            let state = self.router.wait(pause, is_over);
            if is_over(&state) || deadline.has_passed() || is_aborted() {
                break state;
            }
            deadline.remind(missing(&state), awaited);
        };
        // A loss or an abort may come from a rank that has finished this gather.
        if was_healthy && (state.lost.is_some() || state.abort_deadline.is_some()) && !is_aborted()
        {
            drop(state);
            state = self.router.wait(TREE_DELAY, is_complete);
        }
        if is_complete(&state) {
            state.round += 1;
            return Ok(std::mem::take(&mut state.parts[parity]));
        }
        if let Some(failure) = &state.failure {
            return Err(failure.clone());
        }
        let (left_early, missing) = (left_early(&state), missing(&state));
        drop(state);
        let error = match left_early {
            Some(rank) => {
                let text = format!("rank {rank} has left, and was expected {awaited}");
                self.cause_of(Error::Bootstrap(text))
            }
            None if !deadline.has_passed() => aborted(),
            None => self.blame(deadline.missed(missing, awaited)),
        };
        self.fail(&error.to_string());
        Err(error)
    }

    /// Says who is at fault for a gather that has `missed` its deadline. A stopped rank
    /// forwards nothing, so the parts of the ranks behind it are missing too.
    fn blame(&self, missed: Error) -> Error {
        let _ = self.router.broadcast(Payload::Ping);
        let is_over = |state: &State| state.failure.is_some() || self.have_all_answered(state);
        let state = self.router.wait(ANSWER_TIME, is_over);
        let near = |&rank: &usize| tree_neighbours(rank, self.router.info.ranks);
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
        (0..self.router.info.ranks).all(|rank| !state.is_silent(rank))
    }

    /// The failure of another rank that has led to `error`, or else `error` itself.
    pub(super) fn cause_of(&self, error: Error) -> Error {
        let state = self
            .router
            .wait(TREE_DELAY, |state| state.failure.is_some());
        state.failure.clone().unwrap_or(error)
    }

    pub(super) fn fail(&self, reason: &str) {
        fail(&self.router, reason);
    }

    /// [`Self::fail`], for another thread.
    pub(super) fn on_error(&self) -> impl Fn(Error) + Send + use<> {
        let router = self.router.clone();
        move |error| fail(&router, &error.to_string())
    }

    /// From now on this rank seeks a new parent when it needs one. All ranks must call this.
    pub(super) fn repair_through(&self, contacts: Contacts) -> Result<Repairer, Error> {
        Repairer::start(&self.router, contacts)
    }

    pub(super) fn notify(&self, event: RankEvent) {
        let _ = self.router.broadcast(Payload::Event(event));
    }

    /// The first listener gets every event from now on, and any earlier loss.
    pub(super) fn listen(&self, listener: Listener) {
        let state = &mut *lock(&self.router.state);
        let listen = state.listener.get_or_insert(listener);
        state.lost.inspect(|&rank| listen(rank, &RankEvent::Lost));
    }

    /// Tells the others that this rank has left, once.
    pub(super) fn leave(&self) {
        // Others may need this rank to forward their reports of an abort.
        let abort_deadline = lock(&self.router.state).abort_deadline;
        if let Some(left) = abort_deadline.and_then(Deadline::left) {
            let is_over = |state: &State| state.lost.is_some() || self.have_all_answered(state);
            drop(self.router.wait(left, is_over));
        }
        if std::mem::replace(&mut lock(&self.router.state).is_leaving, true) {
            return;
        }
        let rounds = lock(&self.router.state).round;
        // A rank that panics has not made the calls that the others expect.
        self.notify(match std::thread::panicking() {
            true => RankEvent::Lost,
            false => RankEvent::Left(rounds),
        });
        self.router.hand_over();
        self.close(Shutdown::Write);
        let all_ended = |state: &State| state.neighbours.is_empty();
        drop(self.router.wait(TREE_CLOSE, all_ended));
    }

    fn close(&self, how: Shutdown) {
        let mut state = lock(&self.router.state);
        state.has_closed = true;
        for neighbour in &state.neighbours {
            let _ = neighbour.stream.shutdown(how);
        }
        self.router.changed.notify_all();
    }
}

fn fail(router: &Router, reason: &str) {
    if lock(&router.state).failure.is_none() {
        let reason = reason.chars().take(REASON_CHARACTERS).collect();
        let _ = router.broadcast(Payload::Failed(reason));
    }
}

impl Drop for Tree {
    fn drop(&mut self) {
        self.leave();
        self.close(Shutdown::Both);
        let threads = std::mem::take(&mut lock(&self.router.state).threads);
        for thread in threads {
            let _ = thread.join();
        }
        // A repairer may outlast the tree, and its thread must not free what the listener holds.
        lock(&self.router.state).listener = None;
    }
}

/// For fuzzing: has a rank with no connections act on `bytes`. Returns whether they were well formed.
pub(super) fn receive_as_from_a_parent(info: RankInfo, bytes: &[u8]) -> bool {
    !matches!(
        Router::new(info).receive_all(0, bytes, false),
        End::Malformed
    )
}
