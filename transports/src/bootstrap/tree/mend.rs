//! Bridges the gaps that ranks leave in the tree, so that every rank always has a neighbour that
//! would notice its end.
//!
//! A rank whose parent is leaving calls its nearest ancestor that stays, or else the lowest rank
//! that does, and then *releases* the old parent. A rank that leaves goes on watching its neighbours
//! and passing news on. Once its children have released it, it releases its parent. A parent that
//! stays answers in kind, and one that is leaving too hangs up when its own turn has come.
//!
//! The rank that finds none lower is the *heir*, and its release says so. It may leave in its turn,
//! and a second heir arise. The ranks between the two then hold on until the first one's children
//! have found the second, since nothing else connects them.

use std::collections::BTreeSet;
use std::iter::successors;
use std::net::TcpStream;
use std::sync::Arc;
use std::time::Duration;

use super::Tree;
use super::news::{Message, News};
use super::node::{Neighbour, Node, State};
use crate::bootstrap::grow::parent;
use crate::bootstrap::standby::{Contacts, Errand};
use crate::bootstrap::{ANSWER_TIME, Deadline, RankInfo, wire};
use crate::{Error, lock};

/// Takes in the ranks that seek a new parent.
pub(in crate::bootstrap) struct Mender(Arc<Node>);

impl Tree {
    /// From now on this rank seeks a new parent when it needs one. All ranks must call this.
    pub(in crate::bootstrap) fn mend_through(&self, contacts: Contacts) -> Result<Mender, Error> {
        let (node, mut state) = (self.node.clone(), lock(&self.node.state));
        state.spawn(move || node.seek_parents(&contacts))?;
        state.is_mended = true;
        Ok(Mender(self.node.clone()))
    }
}

impl Mender {
    pub(in crate::bootstrap) fn adopt(&self, rank: usize, stream: TcpStream) {
        let (node, info) = (self.0.clone(), self.0.info);
        let mut state = lock(&self.0.state);
        if (info.rank + 1..info.ranks).contains(&rank) && !state.is_leaving {
            // Without a thread the connection closes, and the caller tries the next rank.
            let _ = state.spawn(move || node.bridge(rank, stream));
        }
    }
}

impl State {
    fn is_connected(&self, is_meant: impl Fn(usize) -> bool) -> bool {
        self.neighbours.iter().any(|other| is_meant(other.rank))
    }

    /// Whether this rank is to have no more to do with `rank`.
    fn is_done_with(&self, rank: usize) -> bool {
        self.is_leaving || self.left.contains_key(&rank) || self.lost == Some(rank)
    }

    /// The heir to name in our own release, once the children of rank `own` can all do without it.
    fn due_release(&self, own: usize) -> Option<Option<usize>> {
        let mut heirs = BTreeSet::new();
        for child in self.neighbours.iter().filter(|other| other.rank > own) {
            heirs.extend(*self.released.get(&child.rank)?);
        }
        (heirs.len() < 2).then(|| heirs.pop_first())
    }
}

impl Node {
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
        if let Ok(stream) = contacts.call(info, rank, &Errand::Mend) {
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
            // It has left or ended. The news must reach us before we let go of the way it comes.
            let has_heard = |state: &State| {
                state.is_done_with(rank)
                    || state.lost.is_some()
                    || !state.is_connected(|other| other < own)
            };
            drop(self.wait(ANSWER_TIME, has_heard));
        }
        is_taken
    }

    /// Starts to read a new neighbour, and tells it what it may have missed.
    fn bridge(self: &Arc<Self>, rank: usize, stream: TcpStream) {
        let Ok(neighbour) = Neighbour::new(rank, stream, true) else {
            return;
        };
        let writing = lock(&neighbour.writing);
        let (node, read, mut state) = (self.clone(), neighbour.clone(), lock(&self.state));
        // The reader comes first: both ends write at once, and a long history may not fit the buffers.
        if state.is_leaving || state.spawn(move || node.read(&read)).is_err() {
            return;
        }
        state.neighbours.push(neighbour.clone());
        let opening = [self.word(News::Here), state.history.concat()].concat();
        drop(state);
        self.write(&neighbour, writing, &opening);
    }

    /// News for one neighbour alone, which is too short to fail.
    fn word(&self, news: News) -> Vec<u8> {
        wire::encode(&Message(self.info.rank, news)).unwrap_or_default()
    }

    pub(super) fn release(&self, heir: Option<usize>, is_meant: impl Fn(usize) -> bool) {
        let neighbours = lock(&self.state).neighbours.clone();
        for neighbour in neighbours.iter().filter(|other| is_meant(other.rank)) {
            self.write(
                neighbour,
                lock(&neighbour.writing),
                &self.word(News::Release(heir)),
            );
        }
    }

    /// After our farewell, waits until the neighbours can do without us, or are of no more use.
    pub(super) fn hand_over(&self) {
        let (own, deadline) = (self.info.rank, Deadline::after(ANSWER_TIME));
        let is_broken =
            |state: &State| state.lost.is_some() || state.inquiry.is_some() || !state.is_mended;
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
            let Some(heir) = due.filter(|_| due != sent && !is_broken(&state)) else {
                return;
            };
            drop(state);
            self.release(heir, |other| other < own);
            sent = due;
        }
    }
}
