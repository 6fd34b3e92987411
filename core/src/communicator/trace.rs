//! What a rank's latest call did, and when.

use std::sync::Arc;

use oxccl_kernels::{Event, SourceStep, Track};

use crate::Protocol;
use crate::selection::Candidate;

/// One rank's record of a call.
pub struct Trace {
    /// What each warp did.
    pub tracks: Vec<Track>,
    pub(crate) candidate: Arc<Candidate>,
    pub(crate) launched: Protocol,
    pub(crate) rank: usize,
}

impl Trace {
    /// The protocol that an event ran with.
    pub fn protocol(&self, event: &Event) -> Protocol {
        match event.is_vetoed {
            0 => self.launched,
            _ => Protocol::Simple,
        }
    }

    /// The schedule's steps that an event did a slice of.
    pub fn steps(&self, event: &Event) -> Vec<SourceStep> {
        self.candidate
            .plan()
            .steps_of(self.protocol(event), self.rank, event.task)
    }
}
