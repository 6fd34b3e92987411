//! The ranks' tree of connections, and the threads that forward messages along it.

mod connect;
mod contacts;
mod message;
mod probe;
mod repair;
mod router;
#[cfg(test)]
mod tests;

use std::net::{IpAddr, Shutdown};
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::value::{RawValue, to_raw_value};

pub(super) use self::contacts::{Contacts, ReconnectRequest};
use self::message::Payload;
pub(crate) use self::message::RankEvent;
pub use self::probe::Probes;
use self::router::{Hangup, Router, State};
use super::interrupt::{Interrupt, aborted};
use super::ranks::{RankInfo, tree_neighbours};
use crate::timeouts::{ABORT_PAUSE, ANSWER_TIME, Deadline, TREE_CLOSE, TREE_DELAY};
use crate::{Error, lock, refused};

/// One rank's connection to all others. Dropping it tells them that the rank has left.
pub struct Bootstrap {
    router: Arc<Router>,
    /// Our address, as the others reach it.
    pub(super) ip: IpAddr,
    interrupt: Interrupt,
}

impl Bootstrap {
    /// This rank's index.
    pub fn rank(&self) -> usize {
        self.router.info.rank
    }

    /// How many ranks there are.
    pub fn ranks(&self) -> usize {
        self.router.info.ranks
    }

    /// Whether the join, split or shrink that is making this bootstrap has been aborted.
    pub fn is_interrupted(&self) -> bool {
        self.interrupt.is_raised()
    }

    pub(crate) fn info(&self) -> RankInfo {
        self.router.info
    }

    /// Gives every rank each rank's `value`, in order. All ranks must gather in the same order.
    ///
    /// `awaited` completes "waited for rank 2 ...".
    pub fn gather<T: Serialize + DeserializeOwned>(
        &self,
        awaited: &str,
        value: &T,
    ) -> Result<Vec<T>, Error> {
        self.gather_unless(&|| self.is_interrupted(), awaited, value)
    }

    /// As [`Self::gather`], but the wait ends once it `is_aborted`.
    pub(crate) fn gather_unless<T: Serialize + DeserializeOwned>(
        &self,
        is_aborted: &dyn Fn() -> bool,
        awaited: &str,
        value: &T,
    ) -> Result<Vec<T>, Error> {
        let value = to_raw_value(value).map_err(refused("encode a message"))?;
        let decode = |(rank, value): (usize, Box<RawValue>)| {
            serde_json::from_str(value.get()).map_err(refused(format!("understand rank {rank}")))
        };
        let (ranks, round) = (self.ranks(), lock(&self.router.state).round);
        let was_healthy = lock(&self.router.state).failure.is_none();
        self.router
            .broadcast(Payload::Contribution { round, value })?;
        let (parity, mut deadline) = (
            round as usize % 2,
            Deadline::after(self.router.info.timeout),
        );
        let is_complete = |state: &State| state.contributions[parity].len() == ranks;
        let left_early = |state: &State| {
            // Across a bridge, a rank's `Left` can overtake its contribution.
            let early = state.left.iter().filter(|&(_, &rounds)| rounds <= round);
            (early.map(|(&rank, _)| rank))
                .find(|rank| !state.contributions[parity].contains_key(rank))
        };
        let is_over = |state: &State| {
            is_complete(state) || state.failure.is_some() || left_early(state).is_some()
        };
        let missing = |state: &State| -> Vec<_> {
            let is_missing = |rank: &usize| !state.contributions[parity].contains_key(rank);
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
            let values = std::mem::take(&mut state.contributions[parity]);
            drop(state);
            return values.into_iter().map(decode).collect();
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
    /// forwards nothing, so the contributions of the ranks behind it are missing too.
    fn blame(&self, missed: Error) -> Error {
        let _ = self.router.broadcast(Payload::Ping);
        let is_over = |state: &State| state.failure.is_some() || self.have_all_answered(state);
        let state = self.router.wait(ANSWER_TIME, is_over);
        let near = |&rank: &usize| tree_neighbours(rank, self.ranks());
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
        (0..self.ranks()).all(|rank| !state.is_silent(rank))
    }

    /// The failure of another rank that has led to `error`, or else `error` itself.
    pub(super) fn cause_of(&self, error: Error) -> Error {
        let state = self
            .router
            .wait(TREE_DELAY, |state| state.failure.is_some());
        state.failure.clone().unwrap_or(error)
    }

    /// Makes the others' gathers fail with `reason`, unless a failure is already known.
    pub fn fail(&self, reason: &str) {
        self.router.fail(reason);
    }

    /// [`Self::fail`], for another thread.
    pub(super) fn on_error(&self) -> impl Fn(Error) + Send + use<> {
        let router = self.router.clone();
        move |error| router.fail(&error.to_string())
    }

    /// Tells all ranks that `rank` has ended without leaving.
    pub fn lose(&self, rank: usize) {
        self.router.lose(rank);
    }

    pub(crate) fn notify(&self, event: RankEvent) {
        let _ = self.router.broadcast(Payload::Event(event));
    }

    /// Has `listener` called, on any thread, with any earlier loss and every later event, and the rank
    /// that it is about. Only the first listener is kept.
    pub(crate) fn listen(&self, listener: impl Fn(usize, &RankEvent) + Send + Sync + 'static) {
        let state = &mut *lock(&self.router.state);
        let listen = state.listener.get_or_insert(Box::new(listener));
        state.lost.inspect(|&rank| listen(rank, &RankEvent::Lost));
    }

    /// Tells the others that this rank has left, once. A process that exits cannot wait for the drop.
    pub fn leave(&self) {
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

impl Drop for Bootstrap {
    fn drop(&mut self) {
        self.leave();
        self.close(Shutdown::Both);
        let threads = std::mem::take(&mut lock(&self.router.state).threads);
        for thread in threads {
            let _ = thread.join();
        }
        // The reconnect listener may outlast the tree, and its thread must not free what the listener holds.
        lock(&self.router.state).listener = None;
    }
}

/// For fuzzing: has a rank with no connections act on `bytes`. Returns whether they were well formed.
pub(super) fn receive_as_from_a_parent(info: RankInfo, bytes: &[u8]) -> bool {
    !matches!(
        Router::new(info).receive_all(0, bytes, false),
        Hangup::Malformed
    )
}
