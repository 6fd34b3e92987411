//! Options that a program gives one call, as with NCCL's `ncclCollConfig_t`.

use oxccl_algorithms::Algorithm;

use super::{Selection, Selector};
use crate::{Call, Error, Protocol};

/// Preferences for one call, on which all ranks must agree. The default has none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct CallOptions {
    /// A bit for each selected pair of algorithm and protocol.
    selected: u64,
    /// The fewest blocks.
    pub min_blocks: Option<u32>,
    /// The most blocks. It overrides `min_blocks`.
    pub max_blocks: Option<u32>,
}

/// Direct counts as Simple, since NCCL has no name for it.
fn bit(algorithm: Algorithm, protocol: Protocol) -> u64 {
    let staged = match protocol {
        Protocol::Direct => Protocol::Simple,
        other => other,
    };
    1 << (algorithm as usize * Protocol::ALL.len() + staged as usize)
}

impl CallOptions {
    /// Adds a pair to the selection. If any selected pair can serve the call, the fastest does.
    pub fn select(&mut self, algorithm: Algorithm, protocol: Protocol) {
        self.selected |= bit(algorithm, protocol);
    }

    /// Whether any pair is selected.
    pub fn has_selection(&self) -> bool {
        self.selected != 0
    }

    /// Whether the algorithm of this `name` is selected with `protocol`.
    pub fn selects(&self, name: &str, protocol: Protocol) -> bool {
        let named = Algorithm::ALL.into_iter().find(|it| it.name() == name);
        named.is_some_and(|algorithm| self.selected & bit(algorithm, protocol) != 0)
    }
}

impl Selector {
    /// Changes the `usual` selection to follow `options`, as far as settings and links allow.
    pub(super) fn apply_options(
        &self,
        options: CallOptions,
        usual: Selection,
        call: &Call,
    ) -> Result<Selection, Error> {
        let fewest = options.min_blocks.unwrap_or(1);
        let most = (options.max_blocks.unwrap_or(u32::MAX)).min(self.layout.block_count);
        let blocks = usual.cut.blocks.max(fewest).min(most);
        let mut pairs = Vec::new();
        if options.has_selection() {
            for candidate in self.built_ins(call)? {
                let protocols = self.protocols(&candidate, call.collective).into_iter();
                let selected =
                    protocols.filter(|&protocol| options.selects(&candidate.name, protocol));
                pairs.extend(selected.map(|protocol| (candidate.clone(), protocol)));
            }
        }
        if pairs.is_empty() {
            pairs.push((usual.candidate.clone(), usual.cut.protocol));
        }
        let selections = (pairs.iter()).filter_map(|(candidate, protocol)| {
            self.fastest_with(candidate, call, *protocol, blocks)
        });
        let fastest = selections.min_by(|a, b| a.microseconds.total_cmp(&b.microseconds));
        Ok(fastest.unwrap_or(usual))
    }
}
