//! The time that no schedule can beat, given what must enter or leave each set of a cluster's ranks.

use std::collections::{BTreeMap, BTreeSet};

use oxccl_algorithms::cost::{PathKind, Place};

use super::equal_nodes::EqualLayout;
use crate::Collective;

/// A set of ranks whose traffic with all other ranks passes a border of limited rate.
struct RankSet {
    ranks: f64,
    has_root: bool,
    /// The border's rate each way, in bytes per microsecond.
    rate: f64,
}

/// The microseconds for each byte of a call that the `sets`' borders demand.
fn across(sets: &[RankSet], collective: Collective) -> f64 {
    let all: f64 = sets.iter().map(|set| set.ranks).sum();
    let of_set = |set: &RankSet| {
        let (inside, outside) = (set.ranks / all, 1.0 - set.ranks / all);
        let bytes = match collective {
            Collective::AllGather | Collective::ReduceScatter => outside,
            Collective::AllToAll => set.ranks * outside,
            Collective::Gather | Collective::Scatter if set.has_root => outside,
            Collective::Gather | Collective::Scatter => inside,
            _ => 1.0,
        };
        bytes / set.rate
    };
    // Telling each of m sets what all others know takes 2 (m - 1) messages.
    let gossip = match collective {
        Collective::AllReduce => {
            2.0 * (sets.len() - 1) as f64 / sets.iter().map(|set| set.rate).sum::<f64>()
        }
        _ => 0.0,
    };
    match sets.len() {
        1 => 0.0,
        _ => sets.iter().map(of_set).fold(gossip, f64::max),
    }
}

impl EqualLayout {
    /// Makes a set of the ranks that share a node and a `number`. `rate` gives its border's rate.
    fn sets(
        &self,
        root: usize,
        number: fn(&Place) -> u32,
        rate: impl Fn(&[Place]) -> f64,
    ) -> Vec<RankSet> {
        let key = |place: &Place| (place.node, number(place));
        let mut members = BTreeMap::<_, Vec<Place>>::new();
        for place in &self.places {
            members.entry(key(place)).or_default().push(*place);
        }
        let set = |(each, places): (_, Vec<_>)| RankSet {
            ranks: places.len() as f64,
            has_root: each == key(&self.places[root]),
            rate: rate(&places),
        };
        members.into_iter().map(set).collect()
    }

    /// The rate at which these ranks of one node can send to other nodes.
    fn network_rate(&self, places: &[Place]) -> f64 {
        let count = |number: fn(&Place) -> u32| {
            places.iter().map(number).collect::<BTreeSet<_>>().len() as f64
        };
        match self.hardware.has_network {
            true => (count(|place| place.device) * self.speeds.network)
                .min(count(|place| place.gpu) * self.speeds.pcie),
            false => 0.0,
        }
    }

    /// The least microseconds for each byte, on the borders of nodes, islands and GPUs.
    pub(crate) fn wire_bound(&self, collective: Collective, root: usize) -> f64 {
        let (speeds, outward) = (&self.speeds, |places: &[Place]| self.network_rate(places));
        let [node, island, gpu]: [fn(&Place) -> u32; 3] = [|_| 0, |it| it.island, |it| it.gpu];
        let mut borders = vec![self.sets(root, node, outward)];
        match self.local_route {
            PathKind::Memory => {}
            PathKind::NvSwitch(_) => {
                borders.push(self.sets(root, gpu, |places| speeds.nvlink + outward(places)));
            }
            _ => borders.extend([
                self.sets(root, gpu, |_| speeds.pcie),
                self.sets(root, island, |places| speeds.pcie + outward(places)),
            ]),
        }
        let times = borders.iter().map(|sets| across(sets, collective));
        times.fold(0.0, f64::max)
    }
}
