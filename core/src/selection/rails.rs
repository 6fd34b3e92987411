//! Keeps the defaults to the built-ins that spare the network between nodes, plans to the blocks
//! that their links serve, and ranks to their subset of the devices.

use oxccl_algorithms::Algorithm;
use oxccl_transports::link::DeviceSubset;

use super::{Candidate, Selection, Selector};
use crate::Call;

impl Selector {
    /// The default algorithms for `call`, without those that cross rails against `NCCL_CROSS_NIC=0`
    /// and those that send more than they need. Neither rule takes away the last one.
    ///
    /// The cost model gives each device its full rate, but nodes often share a network. So bytes
    /// may be traded for fewer hops only while a node sends its surplus within one hop's latency.
    pub(super) fn algorithms_for_network(&self, call: &Call) -> Vec<Algorithm> {
        let (nodes, request) = (&self.topology.nodes, self.request(call));
        let bytes = call.bytes(self.ranks) as f64;
        let allowance = self.topology.wiring.bytes_in_flight() * nodes.members().len() as f64;
        let is_on_rails = |it: &Algorithm| !self.settings.keeps_rails || it.keeps_rails(nodes);
        let is_sparing = |it: &Algorithm| it.network_surplus(&request, nodes) * bytes <= allowance;
        let mut algorithms = self.default_algorithms(call.collective);
        for rule in [&is_on_rails as &dyn Fn(&Algorithm) -> bool, &is_sparing] {
            if algorithms.iter().any(rule) {
                algorithms.retain(rule);
            }
        }
        algorithms
    }

    /// The devices that `rank` sends through. It takes all unless the others who have them send as much.
    pub(crate) fn device_subset(&self, selection: &Selection, rank: usize) -> DeviceSubset {
        let Selection { candidate, cut, .. } = selection;
        let (plan, nodes) = (candidate.summary(), self.topology.nodes.members());
        // A symmetric plan lists only some of its hops. Its rows are whole nodes if those are equal.
        let is_even_by_symmetry =
            plan.is_symmetric() && nodes.iter().all(|it| it.len() == nodes[0].len());
        if !plan.has_network()
            || !(is_even_by_symmetry || self.load(candidate, cut.protocol).sends_evenly)
        {
            return DeviceSubset::ALL;
        }
        let sharers = || self.topology.wiring.device_sharers(rank);
        DeviceSubset::new(
            sharers().take_while(|&it| it < rank).count(),
            sharers().count(),
        )
    }

    /// The most blocks for which all links of `candidate` have a FIFO.
    pub(super) fn most_blocks(&self, candidate: &Candidate) -> u32 {
        *candidate.most_blocks.get_or_init(|| {
            let mut transfers = candidate.summary().transfers();
            match transfers.any(|(from, to)| self.rails.are_crossed_by(from, to)) {
                true => self.layout.cross_rail_blocks(),
                false => self.layout.block_count,
            }
        })
    }
}
