//! Bridges the gaps that ranks leave in the tree, so that news still reaches all others.
//!
//! A rank whose parent has gone calls its nearest ancestor that is still there, or else the lowest
//! rank that is. Each rank has one connection to a lower one, so they never form a ring.

use std::io::Write;
use std::iter::successors;
use std::net::TcpStream;
use std::sync::Arc;
use std::time::Duration;

use super::{Message, Neighbour, News, Node, State, Tree};
use crate::bootstrap::standby::{Contacts, Errand};
use crate::bootstrap::{ANSWER_TIME, Deadline, Seat, wire};
use crate::{lock, spawn};

/// Takes in the ranks that seek a new parent.
pub(in crate::bootstrap) struct Mender(Arc<Node>);

impl Tree {
    /// From now on this rank seeks a new parent when it needs one.
    pub(in crate::bootstrap) fn mend_through(&self, contacts: Contacts) -> Mender {
        lock(&self.node.state).contacts = Some(contacts);
        self.node.changed.notify_all();
        Mender(self.node.clone())
    }
}

impl Mender {
    pub(in crate::bootstrap) fn adopt(&self, rank: usize, stream: TcpStream) {
        let (node, seat) = (self.0.clone(), self.0.seat);
        let mut state = lock(&self.0.state);
        if (seat.rank + 1..seat.ranks).contains(&rank) && !state.is_leaving {
            // Without a thread the connection closes, and the caller tries the next rank.
            let reader = spawn("bootstrap", move || node.bridge(rank, stream));
            state.readers.extend(reader);
        }
    }
}

impl Node {
    /// Reads one new parent after another, until none is left or this rank leaves.
    pub(super) fn seek_parents(&self) {
        let is_settled = |state: &State| state.contacts.is_some() || state.is_leaving;
        let contacts = (self
            .wait(Deadline::after(Duration::MAX), is_settled)
            .contacts)
            .clone();
        let Some(contacts) = contacts else { return };
        let parent = |rank: &usize| rank.checked_sub(1).map(|previous| previous / 2);
        let ancestors: Vec<_> = successors(parent(&self.seat.rank), parent).collect();
        let others = (0..self.seat.rank).filter(|rank| !ancestors.contains(rank));
        let seat = Seat {
            timeout: ANSWER_TIME,
            ..self.seat
        };
        for rank in ancestors.iter().copied().skip(1).chain(others) {
            let state = lock(&self.state);
            if state.is_leaving {
                return;
            }
            let has_left = state.left.contains_key(&rank);
            drop(state);
            // One that refuses may have left while no news could reach us.
            if !has_left && let Ok(stream) = contacts.call(seat, rank, &Errand::Mend) {
                self.bridge(rank, stream);
            }
        }
    }

    /// Tells a new neighbour what it may have missed, and reads it.
    fn bridge(&self, rank: usize, stream: TcpStream) {
        let (Ok(neighbour), Ok(here)) = (
            Neighbour::new(self.seat, rank, stream, true),
            wire::encode(&Message(self.seat.rank, News::Here)),
        ) else {
            return;
        };
        let writing = lock(&neighbour.writing);
        let mut state = lock(&self.state);
        if state.is_leaving {
            return;
        }
        state.neighbours.push(neighbour.clone());
        let opening = [here, state.history.concat()].concat();
        drop(state);
        std::thread::scope(|scope| {
            // Both ends write first, and a long history may not fit the buffers.
            let reader = std::thread::Builder::new().spawn_scoped(scope, || self.read(&neighbour));
            let _ = (&neighbour.stream).write_all(&opening);
            drop(writing);
            if reader.is_err() {
                self.read(&neighbour);
            }
        });
    }
}
