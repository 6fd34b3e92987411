//! Bridges the gaps that leaving ranks make in the tree, so that every running rank has a neighbour
//! that would notice its loss.
//!
//! A rank whose parent is leaving connects to its nearest ancestor that stays, or else to the lowest
//! rank that does, and then *releases* the old parent. A rank that leaves goes on watching its
//! neighbours and forwarding messages. Once its children have released it, it releases its parent. A
//! parent that stays releases it in turn, and one that is leaving too closes when it is done.
//!
//! A rank that finds none lower is the new *root*, and its release says so. It may leave too, and a
//! second root arise. The ranks between the two then stay connected until the first one's children
//! have found the second, since nothing else connects them.

use std::iter::successors;
use std::sync::Arc;
use std::time::Duration;

use super::Bootstrap;
use super::contacts::{Contacts, ReconnectRequest};
use super::message::Payload;
use super::router::{Router, State, TreeEdge};
use crate::bootstrap::Uninherited;
use crate::bootstrap::interrupt::Interrupt;
use crate::bootstrap::ranks::{RankInfo, parent};
use crate::timeouts::ANSWER_TIME;
use crate::{Error, lock};

impl Bootstrap {
    /// From now on this rank seeks a new parent when it needs one. The result takes the connection of
    /// a rank that seeks one. All ranks must call this.
    pub(crate) fn repair_through(
        &self,
        contacts: Contacts,
    ) -> Result<impl Fn(usize, Uninherited) + Send + use<>, Error> {
        let (router, mut state) = (self.router.clone(), lock(&self.router.state));
        let contacts = Arc::new(contacts);
        let own = contacts.clone();
        state.spawn(move || router.seek_parents(&own))?;
        state.contacts = Some(contacts);
        let (router, info) = (self.router.clone(), self.info());
        Ok(move |rank, stream| {
            let (own, mut state) = (router.clone(), lock(&router.state));
            if (info.rank + 1..info.ranks).contains(&rank) && !state.is_leaving {
                // Without a thread the connection closes, and the child tries the next rank.
                let _ = state.spawn(move || own.bridge(rank, stream));
            }
        })
    }
}

impl State {
    /// Whether `rank` can no longer be this rank's parent.
    fn is_done_with(&self, rank: usize) -> bool {
        self.is_leaving || self.left.contains_key(&rank) || self.lost == Some(rank)
    }
}

impl Router {
    /// Follows one parent after another, until none is left or this rank leaves.
    fn seek_parents(self: &Arc<Self>, contacts: &Contacts) {
        let own = self.info.rank;
        let ancestors: Vec<_> = successors(parent(own), |&rank| parent(rank)).collect();
        let others = (0..own).filter(|rank| !ancestors.contains(rank));
        for rank in ancestors.iter().copied().chain(others) {
            if Some(rank) == parent(own) || self.call(contacts, rank) {
                let is_over = |state: &State| {
                    state.is_done_with(rank) || !state.is_connected(|other| other == rank)
                };
                drop(self.wait(Duration::MAX, is_over));
            }
        }
        if !lock(&self.state).is_leaving {
            self.release(Some(own), |other| other < own);
        }
    }

    /// Asks `rank` to be our parent. Returns whether it is.
    fn call(self: &Arc<Self>, contacts: &Contacts, rank: usize) -> bool {
        let own = self.info.rank;
        if lock(&self.state).is_done_with(rank) {
            return false;
        }
        let info = RankInfo {
            timeout: ANSWER_TIME,
            ..self.info
        };
        if let Ok(stream) =
            contacts.call(info, rank, &ReconnectRequest::Repair, &Interrupt::default())
        {
            self.bridge(rank, stream);
        }
        let has_answered = |state: &State| {
            state.bridged.contains(&rank)
                || state.is_done_with(rank)
                || !state.is_connected(|other| other == rank)
        };
        let is_taken = (self.wait(Duration::MAX, has_answered).bridged).contains(&rank);
        if is_taken {
            self.release(None, |other| other < own && other != rank);
        } else {
            // The rank has left or is lost. That event must arrive before we release its route.
            let has_heard = |state: &State| {
                state.is_done_with(rank)
                    || state.lost.is_some()
                    || !state.is_connected(|other| other < own)
            };
            drop(self.wait(ANSWER_TIME, has_heard));
        }
        is_taken
    }

    /// Starts to read a new neighbour, and replays the messages that it may have missed.
    fn bridge(self: &Arc<Self>, rank: usize, stream: Uninherited) {
        let Ok(neighbour) = TreeEdge::new(rank, stream, true) else {
            return;
        };
        let writing = lock(&neighbour.writing);
        let (router, read, mut state) = (self.clone(), neighbour.clone(), lock(&self.state));
        // The reader comes first: both ends write at once, and a long history may not fit the buffers.
        if state.is_leaving || state.spawn(move || router.read(&read)).is_err() {
            return;
        }
        state.neighbours.push(neighbour.clone());
        let opening = [self.encode(Payload::Attached), state.history.concat()].concat();
        drop(state);
        self.write(&neighbour, writing, &opening);
    }
}
