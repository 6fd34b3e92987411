use oxccl_algorithms::{Algorithm, Nodes, Request, verify};
use oxccl_transports::LinkKind;
use oxccl_transports::link::DeviceSubset;
use oxccl_transports::topology::Topology;

use super::*;
use crate::selection::{CallOptions, HardwareModel, Purpose, TopologyModel};
use crate::settings::catalog::CatalogEntry;
use crate::{DataType, Settings};

/// Ranks that share a GPU, ranks with one each, and ranks with network links.
fn selectors() -> impl Iterator<Item = Selector> {
    let machines = [(2, 1, false), (7, 1, false), (8, 8, false), (4, 4, true)];
    machines.into_iter().map(selector)
}

fn selector((ranks, gpus, has_network): (u32, u32, bool)) -> Selector {
    let hardware = HardwareModel {
        sharing_processes: 0,
        gpus,
        sm_budget: 132 * gpus / ranks,
        cache_bytes: 50 << 20,
        lines_are_atomic: true,
        has_network,
    };
    let nodes = Vec::from_iter((0..ranks).map(|rank| has_network && rank % 2 == 0));
    let topology = Topology::of_nodes(&nodes);
    let kind = |a: usize, b: usize| {
        if nodes[a] == nodes[b] {
            LinkKind::P2p
        } else {
            LinkKind::Verbs
        }
    };
    let topology = TopologyModel::new(&topology, hardware, kind, &vec![&[][..]; nodes.len()]);
    let (settings, purpose) = (Settings::default(), Purpose::Predicting);
    let selector = Selector::new(&[], &topology.nodes, hardware, &settings, purpose);
    Selector {
        topology,
        ..selector
    }
}

/// Powers of two, and counts beside and between them.
fn calls() -> impl DoubleEndedIterator<Item = Call> {
    let counts = (1..30).flat_map(|shift| {
        let power: usize = 1 << shift;
        [power - 1, power, power + 1, power + power / 3]
    });
    counts.flat_map(|count| {
        [
            Collective::AllReduce,
            Collective::AllGather,
            Collective::Broadcast,
        ]
        .map(|collective| Call::without_buffers(collective, count, DataType::F16))
    })
}

fn select(selector: &Selector, call: &Call) -> Selection {
    selector.select(call, CallOptions::default()).unwrap()
}

fn terms(selection: Selection) -> (String, Cut, Cut) {
    (
        selection.candidate.name.clone(),
        selection.cut,
        selection.fallback,
    )
}

#[test]
fn no_cut_is_faster_than_its_lower_bound() {
    for selector in selectors() {
        for call in calls() {
            for candidate in selector.built_ins(&call).unwrap() {
                let extent = (candidate.summary().extent(call.count, call.data_type)).unwrap();
                for protocol in selector.protocols(&candidate, call.collective) {
                    for blocks in selector.block_counts(&candidate) {
                        let bound = selector.lower_bound(&candidate, &extent, protocol, blocks);
                        let best = selector.best_cut(&candidate, &extent, protocol, blocks);
                        let (time, cut) = best.unwrap();
                        assert!(bound <= time * (1.0 + 1e-12), "{call:?}, {cut:?}");
                    }
                }
            }
        }
    }
}

#[test]
fn a_class_is_exact_at_powers_of_two_and_close_between_them() {
    for selector in selectors() {
        for call in calls() {
            let (chosen, best) = (select(&selector, &call), selector.search(None, &call));
            let best = best.unwrap();
            assert!(chosen.microseconds < 1.1 * best.microseconds, "{call:?}");
            assert!(chosen.cut.blocks <= WAITING_BLOCKS || chosen.extent.is_long());
            if call.count.is_power_of_two() {
                assert_eq!(terms(chosen), terms(best));
            }
        }
    }
}

/// One shot adds all ranks' inputs in one task, which from nine on has too many sources for a round.
#[test]
fn only_a_plan_with_rounds_is_priced_as_a_short_call() {
    for (ranks, has_rounds) in [(8, true), (9, false)] {
        let hardware = HardwareModel {
            gpus: ranks,
            ..HardwareModel::cpu(true)
        };
        let nodes = Nodes::consecutive(ranks, 1).unwrap();
        let selector = Selector::new(
            &[],
            &nodes,
            hardware,
            &Settings::default(),
            Purpose::Predicting,
        );
        let call = Call::without_buffers(Collective::AllReduce, 4, DataType::F32);
        let candidate = selector.built_in(Algorithm::OneShot, &call).unwrap();
        let cut = (selector.fastest_with(&candidate, &call, Protocol::Ll, 1))
            .unwrap()
            .cut;
        let start = selector.costs(candidate.summary(), &cut).start;
        assert_eq!(start, hardware.costs(Protocol::Ll, has_rounds, false).start);
    }
}

#[test]
fn nothing_gives_a_plan_more_blocks_than_its_links_serve() {
    let hardware = HardwareModel {
        gpus: 72,
        sm_budget: 132,
        ..HardwareModel::cpu(true)
    };
    let topology = Topology::of_nodes(&Vec::from_iter((0..72).map(|rank| rank % 9)));
    let kind = |a: usize, b: usize| [LinkKind::Verbs, LinkKind::P2p][usize::from(a % 9 == b % 9)];
    let call = Call::without_buffers(Collective::Broadcast, 1 << 28, DataType::F32);
    let mut options = CallOptions::default();
    options.min_blocks = Some(32);
    for (algorithm, most) in [(Algorithm::AllPairs, 28), (Algorithm::Hierarchical, 32)] {
        let blocks = |variable: Option<(&str, &str)>, pin: Option<_>, options| {
            let topology = TopologyModel::new(&topology, hardware, kind, &[&[][..]; 72]);
            let request = Request::new(call.collective, 72);
            let verified = verify(algorithm.generate_on(&request, &topology.nodes).unwrap());
            let mut entry = CatalogEntry::new("file", verified.unwrap().into(), Default::default());
            entry.pin = pin;
            let (settings, purpose) = (Settings::from_pairs(variable).unwrap(), Purpose::Running);
            let mut selector =
                Selector::new(&[entry], &topology.nodes, hardware, &settings, purpose);
            selector.topology = topology;
            let selection = selector.select(&call, options).unwrap();
            [selection.cut.blocks, selection.fallback.blocks]
        };
        let usual = CallOptions::default();
        assert_eq!(
            blocks(Some(("NCCL_MIN_CTAS", "32")), None, usual),
            [most; 2]
        );
        assert_eq!(blocks(None, Some((Protocol::Direct, 32)), usual), [most; 2]);
        // A tuner's advice becomes options too.
        assert_eq!(blocks(None, None, options), [most; 2]);
        assert_eq!(
            blocks(Some(("OXCCL_LITERAL", "1")), None, options),
            [most; 2]
        );
    }
}

#[test]
fn ranks_keep_to_a_subset_of_their_devices_only_if_their_nodes_send_evenly() {
    let subset = |ranks: usize| {
        let hardware = HardwareModel {
            gpus: ranks as u32,
            sm_budget: 132,
            ..HardwareModel::cpu(true)
        };
        let topology = Topology::of_nodes(&Vec::from_iter((0..ranks).map(|rank| rank / 8)));
        let kind =
            |a: usize, b: usize| [LinkKind::Verbs, LinkKind::P2p][usize::from(a / 8 == b / 8)];
        let topology = TopologyModel::new(&topology, hardware, kind, &vec![&[][..]; ranks]);
        let (settings, purpose) = (Settings::default(), Purpose::Running);
        let mut selector = Selector::new(&[], &topology.nodes, hardware, &settings, purpose);
        selector.topology = topology;
        let call = Call::without_buffers(Collective::AllReduce, 1 << 26, DataType::F32);
        selector.device_subset(&select(&selector, &call), 11)
    };
    assert_eq!(subset(16), DeviceSubset::new(3, 8));
    // These jobs are large, and the second has a short node.
    assert_eq!(subset(264), DeviceSubset::new(3, 8));
    assert_eq!(subset(263), DeviceSubset::ALL);
}

#[test]
fn earlier_calls_change_no_choice() {
    for (one, other) in selectors().zip(selectors()) {
        let rising: Vec<_> = calls().map(|call| terms(select(&one, &call))).collect();
        let falling = calls().rev().map(|call| terms(select(&other, &call)));
        assert!(falling.eq(rising.into_iter().rev()));
    }
}

/// On an H100 these take 18 to 49% longer with any other protocol.
#[test]
fn a_root_that_writes_takes_ll128_and_one_that_reads_takes_ll() {
    let selector = selector((8, 1, false));
    for (collective, kibibytes, protocol) in [
        (Collective::Broadcast, 48, Protocol::Ll128),
        (Collective::Reduce, 64, Protocol::Ll),
    ] {
        let call = Call::without_buffers(collective, kibibytes << 10, DataType::U8);
        assert_eq!(select(&selector, &call).cut.protocol, protocol);
    }
}
