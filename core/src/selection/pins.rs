//! Protocols and block counts that a config file fixes, in place of the cost model.

use oxccl_algorithms::{Algorithm, Schedule};

use super::{Candidate, Selector};
use crate::settings::catalog::Pin;
use crate::{Call, Error, Protocol};

/// The most ranks for which the built-ins are written out. Their files then have about 100 MiB.
const TUNED_RANKS: usize = 512;

/// What a tuner can choose from for a collective.
#[derive(Default)]
pub struct SearchSpace {
    /// The allowed built-ins by name, laid out for these ranks.
    pub built_ins: Vec<(String, Schedule)>,
    /// The protocols that the links and the settings allow.
    pub protocols: Vec<Protocol>,
    /// The block counts that the cost model would compare.
    pub blocks: Vec<u32>,
}

impl Selector {
    /// A candidate's pin within the block limits, if its protocol is among `protocols`.
    pub(super) fn pin(&self, candidate: &Candidate, protocols: &[Protocol]) -> Option<Pin> {
        let (protocol, blocks) = candidate.pin.filter(|pin| protocols.contains(&pin.0))?;
        let fewest = self.settings.min_blocks.unwrap_or(1);
        Some((
            protocol,
            blocks.max(fewest).min(self.most_blocks(candidate)),
        ))
    }

    pub(super) fn warn_of_unusable_pins(&self) {
        for loaded in &self.schedules {
            if let Ok(candidate) = &loaded.candidate
                && let Some((protocol, blocks)) = candidate.pin
                && self.pin(candidate, &self.protocols(candidate, loaded.collective))
                    != candidate.pin
            {
                log::warn!(target: "oxccl::tuning", "MSCCL_CONFIG asks for {} with {protocol} on {blocks} blocks, which these links or settings rule out", loaded.name);
            }
        }
    }

    pub(crate) fn search_space(
        &self,
        call: &Call,
        named: &[Algorithm],
    ) -> Result<SearchSpace, Error> {
        if self.ranks > TUNED_RANKS {
            return Err(Error::Unsupported(format!(
                "tuning writes out whole schedules, and so takes at most {TUNED_RANKS} ranks, not {}",
                self.ranks
            )));
        }
        let mut space = SearchSpace::default();
        let mut algorithms = [&self.default_algorithms(call.collective), named].concat();
        algorithms.sort_unstable();
        algorithms.dedup();
        for algorithm in algorithms {
            let schedule = self.generate(algorithm, call)?.schedule().clone();
            space.built_ins.push((algorithm.name().into(), schedule));
            let candidate = self.built_in(algorithm, call)?;
            space
                .protocols
                .extend(self.protocols(&candidate, call.collective));
            space.blocks.extend(self.block_counts(&candidate));
        }
        let is_usable = |protocol: &Protocol| space.protocols.contains(protocol);
        space.protocols = Protocol::ALL.into_iter().filter(is_usable).collect();
        space.blocks.sort_unstable();
        space.blocks.dedup();
        Ok(space)
    }
}
