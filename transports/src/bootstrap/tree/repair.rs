//! Bridges the gaps that leaving ranks make in the tree, so that every rank always has a neighbour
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

use std::collections::BTreeSet;
use std::iter::successors;
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::message::Payload;
use super::router::{Neighbour, Router, State};
use crate::bootstrap::ranks::{RankInfo, parent};
use crate::bootstrap::socket::greeting::{Secret, dial};
use crate::bootstrap::socket::wire;
use crate::timeouts::{ANSWER_TIME, Deadline};
use crate::{Error, lock, refused};

/// Why a rank reconnects. The request follows the greeting.
#[derive(Serialize, Deserialize)]
pub(crate) enum ReconnectRequest {
    /// To be our child among these ranks.
    Shrink(Vec<usize>),
    /// To be our child in this tree, since its parent has left.
    Repair,
}

/// Where each rank listens for reconnections, and for which secret.
#[derive(Clone)]
pub(crate) struct Contacts {
    pub(crate) addresses: Vec<SocketAddr>,
    pub(crate) secret: Secret,
}

impl Contacts {
    pub(crate) fn call(
        &self,
        info: RankInfo,
        rank: usize,
        request: &ReconnectRequest,
    ) -> Result<TcpStream, Error> {
        let request = wire::encode(request).map_err(refused("encode a message"))?;
        dial(info, (rank, self.addresses[rank]), self.secret, &request)
    }
}

/// Accepts the ranks that seek a new parent.
pub(crate) struct Repairer(Arc<Router>);

impl Repairer {
    /// From now on this rank seeks a new parent when it needs one.
    pub(super) fn start(router: &Arc<Router>, contacts: Contacts) -> Result<Self, Error> {
        let (own, mut state) = (router.clone(), lock(&router.state));
        state.spawn(move || own.seek_parents(&contacts))?;
        state.is_repaired = true;
        Ok(Self(router.clone()))
    }

    pub(crate) fn adopt(&self, rank: usize, stream: TcpStream) {
        let (router, info) = (self.0.clone(), self.0.info);
        let mut state = lock(&self.0.state);
        if (info.rank + 1..info.ranks).contains(&rank) && !state.is_leaving {
            // Without a thread the connection closes, and the child tries the next rank.
            let _ = state.spawn(move || router.bridge(rank, stream));
        }
    }
}

impl State {
    fn is_connected(&self, is_meant: impl Fn(usize) -> bool) -> bool {
        self.neighbours.iter().any(|other| is_meant(other.rank))
    }

    /// Whether `rank` can no longer be this rank's parent.
    fn is_done_with(&self, rank: usize) -> bool {
        self.is_leaving || self.left.contains_key(&rank) || self.lost == Some(rank)
    }

    /// The root to name in our own release, once the children of rank `own` can all do without it.
    fn due_release(&self, own: usize) -> Option<Option<usize>> {
        let mut roots = BTreeSet::new();
        for child in self.neighbours.iter().filter(|other| other.rank > own) {
            roots.extend(*self.released.get(&child.rank)?);
        }
        (roots.len() < 2).then(|| roots.pop_first())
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
        if let Ok(stream) = contacts.call(info, rank, &ReconnectRequest::Repair) {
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
    fn bridge(self: &Arc<Self>, rank: usize, stream: TcpStream) {
        let Ok(neighbour) = Neighbour::new(rank, stream, true) else {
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

    /// After our `Left` event, waits until the neighbours can do without us, or the tree has failed.
    pub(super) fn hand_over(&self) {
        let (own, deadline) = (self.info.rank, Deadline::after(ANSWER_TIME));
        let is_broken = |state: &State| {
            state.lost.is_some() || state.abort_deadline.is_some() || !state.is_repaired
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
}
