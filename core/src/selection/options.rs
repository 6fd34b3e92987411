//! Options that a program gives one call, as with NCCL's `ncclCollConfig_t`.

use oxccl_algorithms::Algorithm;

use crate::Protocol;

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
