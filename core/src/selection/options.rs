//! What one call asks for, within what the settings and the links allow.

use oxccl_algorithms::Algorithm;

use super::{Selection, Selector};
use crate::{Call, Error, Protocol};

/// All ranks must give a call the same. The default asks for nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Wishes {
    /// If any of these can serve the call, the fastest does. Direct counts as Simple.
    pub ways: Vec<(Algorithm, Protocol)>,
    /// The fewest blocks.
    pub min_blocks: Option<u32>,
    /// The most, which wins.
    pub max_blocks: Option<u32>,
}

impl Wishes {
    /// Whether `ways` includes the algorithm of this `name` with `protocol`.
    pub fn include(&self, name: &str, protocol: Protocol) -> bool {
        let staged = match protocol {
            Protocol::Direct => Protocol::Simple,
            other => other,
        };
        (self.ways.iter()).any(|&(algorithm, wished)| algorithm.name() == name && wished == staged)
    }
}

impl Selector {
    /// The `usual` selection for a call, changed as far as its `wishes` can be met.
    pub(crate) fn grant(
        &self,
        wishes: &Wishes,
        usual: Selection,
        call: &Call,
        may_be_direct: bool,
    ) -> Result<Selection, Error> {
        if *wishes == Wishes::default() {
            return Ok(usual);
        }
        let most = wishes
            .max_blocks
            .unwrap_or(u32::MAX)
            .min(self.layout.block_count);
        let blocks = usual
            .cut
            .blocks
            .max(wishes.min_blocks.unwrap_or(1))
            .min(most);
        let mut ways = Vec::new();
        if !wishes.ways.is_empty() {
            for candidate in self.built_ins(call)? {
                let protocols = self.protocols(&candidate, call.collective).into_iter();
                let wished = protocols.filter(|&protocol| {
                    wishes.include(&candidate.name, protocol)
                        && (may_be_direct || protocol != Protocol::Direct)
                });
                ways.extend(wished.map(|protocol| (candidate.clone(), protocol)));
            }
        }
        if ways.is_empty() {
            ways.push((usual.candidate.clone(), usual.cut.protocol));
        }
        let selections = ways.into_iter().filter_map(|(candidate, protocol)| {
            let extent = candidate.summary().extent(call.count, call.data_type)?;
            let (microseconds, cut) = self.best_cut(&candidate, &extent, protocol, blocks)?;
            let fallback = match protocol {
                Protocol::Direct => {
                    self.best_cut(&candidate, &extent, Protocol::Simple, cut.blocks)?
                        .1
                }
                _ => cut,
            };
            Some(Selection {
                candidate,
                extent,
                cut,
                fallback,
                microseconds,
            })
        });
        Ok(selections
            .min_by(|a, b| a.microseconds.total_cmp(&b.microseconds))
            .unwrap_or(usual))
    }
}
