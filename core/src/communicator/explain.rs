//! Queries about a call: what would serve it, how long it would take, and what it did.

use std::sync::Arc;
use std::time::Duration;

use oxccl_kernels::{Buffers, Event, SourceStep, Track};

use super::Communicator;
use crate::backend::{Backend, LaunchKey};
use crate::selection::{CallOptions, Candidate, Selection};
use crate::{Call, Choice, Error, Protocol};

impl Communicator {
    /// What serves `call`, and why each loaded schedule that does not was passed over.
    pub fn explain(&self, call: &Call) -> Result<Choice, Error> {
        self.explain_with(call, CallOptions::default())
    }

    /// As [`Self::explain`], with `options` for this call.
    #[doc(hidden)]
    pub fn explain_with(&self, call: &Call, options: CallOptions) -> Result<Choice, Error> {
        let call = call.checked(self.rank, self.ranks())?;
        if call.count == 0 {
            return Ok(Choice::plain("none", Protocol::Simple, 0));
        }
        Ok(self.choice_of(&call, &self.selector.select(&call, options)?))
    }

    /// How a checked `call` runs with `selection`.
    pub(super) fn choice_of(&self, call: &Call, selection: &Selection) -> Choice {
        let plan = selection.candidate.plan();
        // A call may be explained before it has buffers.
        let buffers = call.buffers(self.rank, self.ranks()).ok();
        let vetoes = |mut buffers: Buffers| {
            buffers.views = self.allows_direct_access.then_some([0; 2]);
            self.ask_peers(|peers, access| peers.open_buffers(access, &mut buffers));
            buffers.veto(plan.is_direct_in_place())
        };
        let is_direct = selection.cut.protocol == Protocol::Direct;
        let cut = match is_direct && buffers.is_some_and(vetoes) {
            true => selection.fallback,
            false => selection.cut,
        };
        Choice {
            passed_over: self.selector.passed_over(call),
            ..Choice::plain(&selection.candidate.name, cut.protocol, cut.blocks)
        }
    }

    /// How long the cost model expects `call` to take.
    #[doc(hidden)]
    pub fn estimate(&self, call: &Call) -> Result<Duration, Error> {
        let call = call.checked(self.rank, self.ranks())?;
        if call.count == 0 {
            return Ok(Duration::ZERO);
        }
        let selection = self.selector.select(&call, CallOptions::default())?;
        Ok(Duration::try_from_secs_f64(selection.microseconds / 1e6).unwrap_or(Duration::MAX))
    }

    /// The trace of the rank's latest collective, which was `call` and has ended. It needs
    /// [`Settings::traces`](crate::Settings::traces).
    #[doc(hidden)]
    pub fn last_trace(&mut self, call: &Call) -> Result<Trace, Error> {
        let call = call.checked(self.rank, self.ranks())?;
        let key = LaunchKey::new(&call, CallOptions::default());
        let launch = self.launches.get(&key);
        let launch = launch.ok_or(Error::InvalidArgument("no such call has been made".into()))?;
        Ok(Trace {
            tracks: match &*self.backend {
                Backend::Gpu(gpu) => gpu.tracks(launch)?,
                Backend::Cpu(cpu) => cpu.tracks()?,
            },
            candidate: launch.candidate.clone(),
            launched: launch.prepared.protocol(),
            rank: self.rank,
        })
    }
}

/// One rank's record of a call.
pub struct Trace {
    /// What each warp did.
    pub tracks: Vec<Track>,
    candidate: Arc<Candidate>,
    launched: Protocol,
    rank: usize,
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
        let plan = self.candidate.plan();
        plan.steps_of(self.protocol(event), self.rank, event.task)
    }
}
