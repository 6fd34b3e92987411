//! What the ranks' GPUs have in common. Every rank works it out alike.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use crate::Error;
use crate::fabric::Fabric;

/// One rank's GPU.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Card {
    pub(super) uuid: [u8; 16],
    /// Its architecture, such as 90.
    pub(super) sm: u32,
    pub(super) multiprocessors: u32,
    pub(super) cache_bytes: u32,
}

impl Card {
    /// Ranks that share a GPU split its SMs, and all make do with the smallest share, or `most`.
    pub(super) fn fabric(cards: &[Self], most: u32) -> Result<Fabric, Error> {
        let mut sharers: HashMap<_, u32> = HashMap::new();
        for card in cards {
            *sharers.entry(card.uuid).or_default() += 1;
        }
        let mut multiprocessors = most.max(1);
        for (rank, card) in cards.iter().enumerate() {
            let (ranks, all) = (sharers[&card.uuid], card.multiprocessors);
            if ranks > all {
                return Err(Error::Unsupported(format!(
                    "{ranks} ranks cannot run at once on the {all} SMs of rank {rank}'s GPU"
                )));
            }
            multiprocessors = multiprocessors.min(all / ranks);
        }
        Ok(Fabric::Gpus {
            devices: sharers.len() as u32,
            multiprocessors,
            cache_bytes: cards
                .iter()
                .map(|card| card.cache_bytes)
                .fold(u32::MAX, u32::min),
            // Until the links are made.
            lines_are_atomic: true,
            network: false,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_get_the_smallest_share_of_a_gpu() {
        let budget = |gpus: &[(u8, u32)], most| {
            let card = |&(gpu, multiprocessors): &(u8, u32)| Card {
                uuid: [gpu; 16],
                sm: 90,
                multiprocessors,
                cache_bytes: 1 << 20,
            };
            let cards: Vec<_> = gpus.iter().map(card).collect();
            Card::fabric(&cards, most).map(Fabric::multiprocessors).ok()
        };
        assert_eq!(budget(&[(0, 132), (1, 108)], u32::MAX), Some(108));
        assert_eq!(budget(&[(0, 132), (1, 108), (0, 132)], u32::MAX), Some(66));
        assert_eq!(budget(&[(0, 132), (0, 132)], 33), Some(33));
        assert_eq!(budget(&[(0, 2); 3], u32::MAX), None);
    }
}
