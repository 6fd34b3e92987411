//! The limits and costs of the ranks' hardware: block counts, link sizes and the model's constants.

use oxccl_algorithms::cost::{CostModel, ProtocolCosts};
use oxccl_algorithms::tools::Grid;
use oxccl_algorithms::{Algorithm, Nodes, Rank};
use oxccl_kernels::{PlanSummary, Protocol, Queues, WAITING_BLOCKS};
use oxccl_transports::link::LinkLayout;

use super::large::{SMALL_RANKS, is_large};
use crate::{Collective, Family, Settings};

/// Blocks per rank when no setting asks for more. Only long calls take all, and only while they run.
const DEFAULT_BLOCKS: u32 = 2 * WAITING_BLOCKS;
/// The size of all of a rank's Simple FIFOs, unless a setting or a schedule needs more.
const ALL_FIFOS_BYTES: u64 = 32 << 20;
/// The default size of one Simple FIFO.
const FIFO_BYTES: u64 = 256 << 10;
/// How far a schedule can raise an LL or LL128 FIFO, unless its Simple FIFO is longer still.
const FLAGGED_NEED_BYTES: u64 = 512 << 10;
/// What the built-in algorithms need of a FIFO for each rank: two LL128 lines in four frames.
const FIFO_BYTES_PER_RANK: u64 = 1024;
/// What they need for each cell in a large job: two Simple packets in four frames.
const LARGE_JOB_CELL_BYTES: u64 = 128;

/// With network links, the default blocks for each rank of a node, which adds to every rank's work.
const BLOCKS_PER_NODE_RANK: u32 = 8;
/// The longest default FIFO with network links, whose round trips make ticks dear.
const NETWORK_FIFO_BYTES: u64 = 1 << 20;
/// With network links, a rank's Simple FIFOs within its node: for each rank, whose classes shorten the
/// cells, and the least and the most in all.
const NODE_FIFOS_BYTES_PER_RANK: u64 = 2304 << 10;
const NODE_FIFOS_BYTES: [u64; 2] = [64 << 20, 256 << 20];
/// What each of those links needs for a broadcast's slices to be as long as a network link allows. It
/// holds two frames of three slices, and that link four frames of one.
const NODE_LINK_BYTES: u64 = NETWORK_LINK_BYTES[1] / 4 * 6;
/// With network links, the longest default LL or LL128 FIFO. Those then serve only short calls.
const NETWORK_FLAGGED_BYTES: u64 = 64 << 10;
/// The FIFOs of a rank's network links to all peers, were all open, and the least and the most of one link.
const ALL_NETWORK_LINKS_BYTES: u64 = 512 << 20;
const NETWORK_LINK_BYTES: [u64; 2] = [2 << 20, 8 << 20];
/// A job that is not large keeps its FIFOs this long, since shorter ones cost ticks and the proxy's messages.
/// Links across rails then serve fewer blocks. Those along a rail exceed their share instead, since a
/// broadcast's root needs all blocks to copy the whole buffer.
const SHORTEST_NETWORK_FIFO_BYTES: u64 = 256 << 10;
/// With more ranks, the links within a node get the least, so that all open links stay below 200 MiB.
const MOST_RANKS_WITH_LONG_FIFOS: u64 = 2048;

/// With network links, the length of a rank's Simple FIFOs on the `links` within its node.
fn node_fifos_bytes(ranks: u64, links: u64, settings: &Settings) -> u64 {
    let allows = |it| (settings.algorithms).allows(Collective::AllGather, Family::BuiltIn(it));
    let [least, most] = NODE_FIFOS_BYTES;
    if ranks > MOST_RANKS_WITH_LONG_FIFOS {
        least
    } else if allows(Algorithm::Ring) && !allows(Algorithm::Hierarchical) {
        // A ring puts all its classes on two of the links.
        most
    } else {
        let wanted = (NODE_FIFOS_BYTES_PER_RANK * ranks).max(NODE_LINK_BYTES * links);
        wanted.clamp(least, most)
    }
}

/// What the built-ins need of a Simple FIFO, a flagged one and a network link's. A large job gives
/// up the flagged protocols where they need more than a small one has.
fn built_in_needs(nodes: &Nodes, settings: &Settings) -> [u64; 3] {
    let ranks = u64::from(nodes.ranks());
    let Some(grid) = Grid::new(nodes.members()).filter(|_| is_large(nodes, settings)) else {
        return [FIFO_BYTES_PER_RANK * ranks; 3];
    };
    // A rail carries a cell for each row, unless links within a node may be a network's too.
    let crossing = match settings.host_links {
        true => grid.rows_from(Rank(0)).len() as u64,
        false => ranks,
    };
    let small = FIFO_BYTES_PER_RANK * ranks.min(SMALL_RANKS as u64);
    let [simple, network] = [ranks, crossing].map(|cells| small.max(LARGE_JOB_CELL_BYTES * cells));
    match ranks > MOST_RANKS_WITH_LONG_FIFOS {
        true => [simple, NETWORK_FLAGGED_BYTES, network],
        false => [simple, small, network],
    }
}

/// What the ranks run on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct HardwareModel {
    /// How many GPUs the ranks use. It is 0 for ranks on the CPU.
    pub(crate) gpus: u32,
    /// The fewest SMs that any rank has to itself. All of a call's blocks must be resident at once,
    /// so this is also the most blocks.
    pub(crate) sm_budget: u32,
    /// How many processes share a GPU, or 0 if each GPU has one.
    pub(crate) sharing_processes: u32,
    pub(crate) cache_bytes: u32,
    /// Whether a 128-byte store arrives whole: within a GPU and over NVLink, but not over PCIe.
    pub(crate) lines_are_atomic: bool,
    /// Whether any two ranks have a network link.
    pub(crate) has_network: bool,
}

impl HardwareModel {
    pub(crate) fn cpu(has_network: bool) -> Self {
        Self {
            gpus: 0,
            // The CPU executor runs blocks in turn, so more of them gain nothing.
            sm_budget: 4,
            sharing_processes: 0,
            cache_bytes: 8_000_000,
            lines_are_atomic: true,
            has_network,
        }
    }

    pub(crate) fn is_cpu(self) -> bool {
        self.gpus == 0
    }

    /// Whether `protocol` is safe within the nodes. Network links carry plain bytes with any.
    pub(crate) fn supports(self, protocol: Protocol) -> bool {
        protocol != Protocol::Ll128 || self.lines_are_atomic
    }

    /// A link layout that serves the built-in algorithms and the `loaded` plans at every size.
    pub(crate) fn layout<'a>(
        self,
        nodes: &Nodes,
        settings: &Settings,
        loaded: impl Iterator<Item = &'a PlanSummary> + Clone,
    ) -> LinkLayout {
        let ranks = nodes.ranks() as usize;
        let links = nodes.members().iter().map(Vec::len).fold(1, usize::max) as u64;
        let [for_simple, for_flagged, for_network] = built_in_needs(nodes, settings);
        let need = |least: u64, of: &dyn Fn(&PlanSummary) -> u64| {
            (loaded.clone().map(of)).fold(least, u64::max)
        };
        let need_of = |least, [a, b]: [Protocol; 2]| {
            need(least, &|plan| plan.fifo_need(a).max(plan.fifo_need(b)))
        };
        // A schedule that needs long FIFOs gets fewer blocks, and gives up the flagged protocols.
        let simple_need = need_of(for_simple, [Protocol::Simple, Protocol::Direct]);
        let flagged_need = need_of(for_flagged, [Protocol::Ll, Protocol::Ll128])
            .min(simple_need.max(FLAGGED_NEED_BYTES));
        let network_need = need(for_network, &|plan| match settings.host_links {
            true => plan.network_fifo_need(),
            // Any link may turn out to be a network's, which holds its cells twice as long.
            false => plan
                .network_fifo_need()
                .max(2 * plan.fifo_need(Protocol::Ll128)),
        });

        let (all_fifos, default_blocks, longest, longest_flagged) = match self.has_network {
            true => (
                node_fifos_bytes(ranks as u64, links, settings),
                WAITING_BLOCKS.min(BLOCKS_PER_NODE_RANK * links as u32),
                NETWORK_FIFO_BYTES,
                NETWORK_FLAGGED_BYTES,
            ),
            false if self.sm_budget < DEFAULT_BLOCKS => {
                (ALL_FIFOS_BYTES, WAITING_BLOCKS, FIFO_BYTES, FIFO_BYTES)
            }
            false => (ALL_FIFOS_BYTES, DEFAULT_BLOCKS, FIFO_BYTES, FIFO_BYTES),
        };
        let default_blocks = default_blocks.max(settings.min_blocks.unwrap_or(0));
        let blocks = settings.max_blocks.unwrap_or(default_blocks);
        let mut affordable = all_fifos / (links * simple_need);
        if self.has_network {
            affordable = affordable.min(NETWORK_LINK_BYTES[1] / network_need);
        }
        let blocks =
            (blocks.clamp(1, self.sm_budget)).min(affordable.clamp(1, u32::MAX.into()) as u32);
        // NCCL's buffer serves one of a peer's few channels, and presets raise it to megabytes. So it
        // lengthens FIFOs only until those of a link together hold as much.
        let fifo_of = |link: u64| {
            let default = longest.min(link / u64::from(blocks));
            let wanted = settings
                .buffer_bytes
                .map_or(default, |bytes| (bytes as u64).min(1 << 32));
            (wanted.min(default.max(wanted / u64::from(blocks))), default)
        };
        let (wanted, default) = fifo_of(all_fifos / links);
        let flagged = flagged_need.max((wanted.min(default) / 2).min(longest_flagged));
        let [least, most] = NETWORK_LINK_BYTES;
        let for_blocks = match is_large(nodes, settings) {
            true => 0,
            false => SHORTEST_NETWORK_FIFO_BYTES * u64::from(blocks),
        };
        let share = ALL_NETWORK_LINKS_BYTES / ranks as u64;
        let [usual, long] = [share, share.max(for_blocks)]
            .map(|link| network_need.max(fifo_of(link.clamp(least, most)).0));
        let channels = Queues::channels(ranks, links, blocks);
        let mut layout = LinkLayout::new(blocks, channels, flagged, simple_need.max(wanted));
        if usual < long {
            layout.cross_rail_bytes = usual * u64::from(blocks);
        }
        layout.with_network_fifos(long)
    }

    /// The limits that all protocols share. Those of a GPU are fitted to an H100.
    pub(crate) fn machine(self) -> CostModel {
        let network = self.has_network;
        match self.is_cpu() {
            false => CostModel {
                memory_rate: 2.7e6,
                cache_rate: 5.5e6,
                cache_bytes: f64::from(self.cache_bytes) / 2.0,
                devices: self.gpus,
                block: 0.012,
                access: 0.05,
                overlapping_blocks: self.sm_budget / 2,
                cold_start: 1.6,
            },
            true => CostModel {
                // Beside a network, memory is never the limit.
                memory_rate: if network { f64::INFINITY } else { 10e3 },
                cache_rate: if network { f64::INFINITY } else { 20e3 },
                cache_bytes: f64::from(self.cache_bytes),
                devices: 1,
                block: 1.0,
                access: 0.0,
                overlapping_blocks: 0,
                cold_start: 0.0,
            },
        }
    }

    /// What one protocol costs, before the wires add theirs. `is_short` says that the call's cut suits the
    /// short kernel. Only the figures for ranks on one GPU, with no link that `stages_on_host`, are
    /// fitted to measurements.
    pub(crate) fn costs(
        self,
        protocol: Protocol,
        is_short: bool,
        stages_on_host: bool,
    ) -> ProtocolCosts {
        let is_short = is_short && protocol == Protocol::Ll && !self.is_cpu();
        // Each process has its own copy of the code, and together they overflow the instruction cache.
        // The larger figure is fitted to graphs of 100 direct calls, so it includes a graph's check.
        let fetching = f64::from(self.sharing_processes) * if is_short { 0.05 } else { 0.3 };
        let [start, hop, tick, paced_tick, inflation, block_rate] = match protocol {
            Protocol::Ll if is_short => [1.05, 0.65, 1.3, 2.1, 2.0, 135e3],
            Protocol::Ll => [1.35, 0.52, 1.3, 2.1, 2.0, 70e3],
            Protocol::Ll128 => [1.45, 0.51, 1.7, 2.2, 8.0 / 7.0, 54e3],
            Protocol::Direct => [3.5, 1.95, 1.2, 2.6, 1.0, 90e3],
            _ => [2.15, 1.95, 1.2, 2.6, 1.0, 90e3],
        };
        // How much longer a signal takes than within one GPU, and how much slower a block is.
        let (distance, slowness) = match self.gpus {
            0 => (5.0, 100.0),
            _ if stages_on_host => (1.0, 6.0),
            1 => (1.0, 1.0),
            _ => (1.6, 2.0),
        };
        // These are from calls on the test wire and from a kernel's clock, in a virtual machine where a trip
        // across PCIe took 2 us.
        let [network_start, network_hop, network_tick] = match (self.is_cpu(), is_short) {
            (true, _) => [0.0; 3],
            (_, true) => [3.0, 12.0, 0.0],
            _ => [10.0, 16.0, 5.0],
        };
        ProtocolCosts {
            network_start,
            network_hop,
            network_tick,
            start: start * distance + fetching,
            hop: hop * distance,
            tick: tick * distance,
            paced_tick: paced_tick * distance,
            idle_tick: match (protocol, self.gpus) {
                (Protocol::Simple, 1) if !stages_on_host && !self.has_network => paced_tick,
                _ => 0.0,
            },
            inflation,
            block_rate: block_rate / slowness,
            // LL's stores fill an SM's path to the cache, and LL128 waits for its loads. These are fitted to
            // rooted collectives of 4 KiB to 1 MiB on 2, 4 and 8 ranks.
            read_bias: match protocol {
                _ if self.is_cpu() => 0.0,
                Protocol::Ll if is_short => -0.8,
                Protocol::Ll => -0.5,
                Protocol::Ll128 => 0.75,
                _ => 0.0,
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gpu_layout(ranks: u32, per_node: u32) -> LinkLayout {
        let hardware = HardwareModel {
            gpus: ranks,
            sm_budget: 132,
            ..HardwareModel::cpu(true)
        };
        let nodes = Nodes::consecutive(ranks, per_node).unwrap();
        hardware.layout(&nodes, &Settings::default(), std::iter::empty())
    }

    /// A rank of 512 nodes has 17 network links, each with an inbox and an outbox.
    #[test]
    fn the_links_of_a_gpu_rank_among_4096_stay_below_200_mib() {
        let layout = gpu_layout(4096, 8);
        let bytes = 8 * layout.bytes + 2 * 17 * layout.of_network().bytes;
        assert!(bytes < 200 << 20 && layout.block_count >= 16, "{layout:?}");
    }

    #[test]
    fn all_network_links_of_a_gpu_rank_on_up_to_16_nodes_stay_below_1600_mib() {
        for nodes in 2..=16 {
            let along = gpu_layout(8 * nodes, 8).of_network();
            let both_ways = 2 * (along.bytes + 7 * along.across_rails().bytes);
            assert!(u64::from(nodes - 1) * both_ways < 1600 << 20, "{along:?}");
        }
    }

    #[test]
    fn links_across_rails_are_whole_up_to_64_ranks_and_in_large_jobs() {
        for ranks in (2..=64).chain([129, 256, 4096]) {
            for per_node in [1, 3, 4, 8, 32] {
                assert_eq!(gpu_layout(ranks, per_node).cross_rail_bytes, u64::MAX);
            }
        }
    }
}
