//! Finds the waits that can never end, since the awaited rank has left.
//!
//! Counts of calls cannot show that, because graphs launch calls unseen. But a rank that has left
//! does nothing more, so a wait for it that outlasts its last data is a wait for a call it never made.

use std::time::Instant;

use oxccl_transports::{Health, Presence, Wait};

use crate::timeouts::DEPARTED_PEER_WAIT;

/// The waits for departed ranks so far, each with that rank's heartbeats and its first sighting.
#[derive(Default)]
pub(super) struct Departures(Vec<((Wait, u64), Instant)>);

impl Departures {
    /// Whether `wait`, which has just been noted, can never end.
    pub(super) fn is_endless(&mut self, health: &Health, wait: Wait) -> bool {
        let peer = wait.awaited.peer as usize;
        if health.presence(peer) != Presence::Left {
            return false;
        }
        // An exiting process can still make calls on this node, from its other exit handlers.
        let heartbeats = health.heartbeats(peer);
        (self.0).retain(|((seen, then), _)| *seen != wait || *then == heartbeats);
        let sighting = self.0.iter().find(|((seen, _), _)| *seen == wait);
        if let Some((_, since)) = sighting {
            return since.elapsed() > DEPARTED_PEER_WAIT;
        }
        self.0.push(((wait, heartbeats), Instant::now()));
        false
    }
}
