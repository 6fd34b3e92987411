//! Finds the waits that can never end, since the awaited rank has left or was killed unnoticed.
//!
//! Counts of calls cannot show that, because graphs launch calls unseen. But a rank that has ended
//! does nothing more, so a wait for it that outlasts its last data is a wait for a call it never made.

use std::time::{Duration, Instant};

use oxccl_transports::bootstrap::Probes;
use oxccl_transports::timeouts::PEER_PROBE;
use oxccl_transports::{Failure, Presence, Wait};

use super::diagnosis::FaultDiagnosis;
use crate::timeouts::DEPARTED_PEER_WAIT;

#[derive(Default)]
pub(super) struct Departures {
    /// The waits for ended ranks so far, each with that rank's heartbeats and its first sighting.
    sightings: Vec<((Wait, u64), Instant)>,
    probes: Probes,
}

impl Departures {
    /// Fails all ranks if the `wait` that `rank` has just noted can never end. Returns whether it has.
    pub(super) fn fail_if_endless(
        &mut self,
        diagnosis: &FaultDiagnosis,
        rank: usize,
        (wait, waited): (Wait, Duration),
    ) -> bool {
        let (health, peer) = (&diagnosis.transport.health, wait.awaited.peer as usize);
        let has_left = || health.presence(peer) == Presence::Left;
        let tree = diagnosis.bootstrap.as_ref();
        let has_ended = has_left()
            || waited >= PEER_PROBE && tree.is_some_and(|it| self.probes.is_refused(it, peer));
        // An exiting process can still make calls on this node, from its other exit handlers.
        if !has_ended || !self.has_outlasted_data(wait, health.heartbeats(peer)) {
            return false;
        }
        match tree.filter(|_| !has_left()) {
            Some(tree) => tree.lose(peer),
            None => {
                let failure = Failure::of(Failure::DEPARTED, peer);
                health.fail_because(rank, failure, &diagnosis.describe(rank, wait));
            }
        }
        true
    }

    fn has_outlasted_data(&mut self, wait: Wait, heartbeats: u64) -> bool {
        (self.sightings).retain(|((seen, then), _)| *seen != wait || *then == heartbeats);
        let sighting = self.sightings.iter().find(|((seen, _), _)| *seen == wait);
        if let Some((_, since)) = sighting {
            return since.elapsed() > DEPARTED_PEER_WAIT;
        }
        self.sightings.push(((wait, heartbeats), Instant::now()));
        false
    }
}
