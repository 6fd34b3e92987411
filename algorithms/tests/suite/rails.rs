//! What the built-ins send between nodes.

use std::collections::{BTreeMap, BTreeSet};

use oxccl_algorithms::tools::fifo_slots;
use oxccl_algorithms::{Algorithm, Collective, Nodes, Rank, Request, verify};

use crate::fixture::built_ins;
use crate::generators::transfers;
use crate::meaning::formulas;

const ROOT: u32 = 4;

/// Nodes with 4 ranks each, dealt out in turn, so rank r is in place r / `count` of node r % `count`.
fn dealt(count: u32) -> Nodes {
    let node = |node| (node..4 * count).step_by(count as usize).collect();
    Nodes::new((0..count).map(node).collect()).unwrap()
}

fn request(collective: Collective, nodes: &Nodes) -> Request {
    Request::new(collective, nodes.ranks()).with_root(Rank(ROOT % nodes.ranks()))
}

/// The transfers between nodes, and the chunks of the larger buffer.
fn crossings(
    algorithm: Algorithm,
    collective: Collective,
    nodes: &Nodes,
) -> (Vec<(u32, u32)>, u32) {
    let schedule = algorithm.generate_on(&request(collective, nodes), nodes);
    let verified = verify(schedule.unwrap()).unwrap();
    let node = |rank| nodes.members().iter().position(|it| it.contains(&rank));
    let all = transfers(verified.dataflow());
    let crossings = all.filter(|&(from, to)| node(from) != node(to));
    (crossings.collect(), verified.schedule().chunks)
}

#[test]
fn only_all_pairs_and_one_shot_send_more_than_the_least_and_by_what_they_say() {
    let uneven = Nodes::new(vec![vec![5], vec![0, 4, 2], vec![3, 1]]).unwrap();
    for nodes in [
        dealt(2),
        dealt(5),
        uneven,
        Nodes::consecutive(6, 1).unwrap(),
    ] {
        let (ranks, further) = (f64::from(nodes.ranks()), nodes.members().len() as f64 - 1.0);
        let outside = |own: &Vec<u32>| 1.0 - own.len() as f64 / ranks;
        let mut each = nodes.members().iter();
        let to_others: f64 = each.clone().map(|it| it.len() as f64 * outside(it)).sum();
        let of_root = outside(each.find(|it| it.contains(&ROOT)).unwrap());
        for (algorithm, collective) in built_ins() {
            let least = match collective {
                Collective::AllReduce => 2.0 * further,
                Collective::AllToAll => to_others,
                Collective::Gather | Collective::Scatter => of_root,
                _ => further,
            };
            let (crossings, chunks) = crossings(algorithm, collective, &nodes);
            let surplus = crossings.len() as f64 / f64::from(chunks) - least;
            let said = algorithm.network_surplus(&request(collective, &nodes), &nodes);
            assert!((surplus - said).abs() < 1e-9, "{algorithm} {collective}");
            assert!(said == 0.0 || matches!(algorithm, Algorithm::AllPairs | Algorithm::OneShot));
        }
    }
}

#[test]
fn all_rails_carry_the_same_and_nothing_leaves_its_rail() {
    for count in [2, 3, 4, 5] {
        let nodes = dealt(count);
        for (algorithm, collective) in built_ins() {
            let (crossings, _) = crossings(algorithm, collective, &nodes);
            let stays = crossings
                .iter()
                .all(|(from, to)| from / count == to / count);
            assert_eq!(
                stays,
                algorithm.keeps_rails(&nodes),
                "{algorithm} {collective}"
            );
            let on = |rail| crossings.iter().filter(|it| it.0 / count == rail).count();
            let is_even = (0..4).all(|rail| 4 * on(rail) == crossings.len());
            assert!(is_even || !stays, "{algorithm} {collective} on {count}");
        }
    }
}

#[test]
fn no_rank_of_a_broadcast_sends_more_than_its_share() {
    for (count, rails) in (2..20).flat_map(|count| [4, 8].map(|rails| (count, rails))) {
        for algorithm in [Algorithm::Ring, Algorithm::Hierarchical] {
            let nodes = Nodes::consecutive(rails * count, rails).unwrap();
            let flow = algorithm.dataflow(&request(Collective::Broadcast, &nodes), &nodes);
            let (flow, mut sent) = (flow.unwrap(), vec![[0, 0]; nodes.ranks() as usize]);
            for (from, to) in transfers(&flow) {
                sent[from as usize][usize::from(from / rails != to / rails)] += 1;
            }
            let is_fair = |&[near, far]: &[u32; 2]| near.max(rails * far) <= flow.chunks;
            assert!(sent.iter().all(is_fair), "{algorithm} on {count}: {sent:?}");
        }
    }
}

/// The link with the most parts sets the length of all slices.
#[test]
fn no_link_of_a_broadcast_carries_more_than_three_parts() {
    for count in 3..=16 {
        let nodes = Nodes::consecutive(8 * count, 8).unwrap();
        let request = request(Collective::Broadcast, &nodes);
        let mut parts = BTreeMap::<_, u32>::new();
        for link in transfers(&Algorithm::Hierarchical.dataflow(&request, &nodes).unwrap()) {
            *parts.entry(link).or_default() += 1;
        }
        assert!(parts.values().all(|&it| it <= 3), "{count}: {parts:?}");
    }
}

/// The most crossings in a chain, and the most peers that a rank has on other nodes.
fn depth_and_peers(algorithm: Algorithm, collective: Collective, nodes: &Nodes) -> (u32, usize) {
    let schedule = algorithm.generate_on(&request(collective, nodes), nodes);
    let verified = verify(schedule.unwrap()).unwrap();
    let (values, per_node) = (&verified.dataflow().values, nodes.members()[0].len() as u32);
    let mut peers = vec![BTreeSet::new(); nodes.ranks() as usize];
    let mut depths: Vec<u32> = Vec::new();
    for value in values {
        let through = value.origin.operands().map(|id| {
            let (from, to) = (values[id.index()].rank.0, value.rank.0);
            let crosses = from / per_node != to / per_node;
            if crosses {
                peers[from as usize].insert(to);
                peers[to as usize].insert(from);
            }
            depths[id.index()] + u32::from(crosses)
        });
        depths.push(through.fold(0, u32::max));
    }
    let most_peers = peers.iter().map(BTreeSet::len).max();
    (depths.into_iter().max().unwrap(), most_peers.unwrap())
}

#[test]
fn chains_across_the_network_are_short() {
    use {Algorithm::*, Collective::*};
    for count in 3..=16 {
        let nodes = Nodes::consecutive(8 * count, 8).unwrap();
        let of = |algorithm, collective| depth_and_peers(algorithm, collective, &nodes);
        for collective in [Broadcast, Reduce] {
            let (depth, peers) = of(Hierarchical, collective);
            assert!(depth <= 3 && peers == 2, "{count}: {depth}, {peers}");
        }
        assert_eq!(of(Ring, ReduceScatter), (count / 2, 2));
        assert_eq!(of(OneShot, AllReduce), (1, count as usize - 1));
    }
}

/// A hop within a node takes one tick, and one across the network two.
#[test]
fn the_parts_of_a_broadcast_cross_in_step() {
    for count in 3..=16 {
        let nodes = Nodes::consecutive(8 * count, 8).unwrap();
        let flow =
            Algorithm::Hierarchical.dataflow(&request(Collective::Broadcast, &nodes), &nodes);
        let (values, mut ticks) = (flow.unwrap().values, Vec::new());
        for value in &values {
            let arrival = value.origin.operands().map(|id| {
                let (from, tick) = (values[id.index()].rank.0, ticks[id.index()]);
                let crosses = from / 8 != value.rank.0 / 8;
                assert!(!crosses || from == ROOT || tick % 3 == 1, "{count}: {tick}");
                tick + 1 + u32::from(crosses)
            });
            ticks.push(arrival.fold(0, u32::max));
        }
    }
}

#[test]
fn strides_reach_every_node_on_any_number_of_rails() {
    for (count, rails) in (2..=16).flat_map(|count| (2..=9).map(move |rails| (count, rails))) {
        let nodes = Nodes::consecutive(rails * count - 1, rails).unwrap();
        let request = request(Collective::Broadcast, &nodes);
        let schedule = Algorithm::Hierarchical.generate_on(&request, &nodes);
        verify(schedule.unwrap()).unwrap();
    }
}

#[test]
fn as_written_they_need_no_more_slots_than_msccl_has() {
    let nodes = dealt(5);
    for (algorithm, collective) in built_ins() {
        let schedule = algorithm.generate_on(&request(collective, &nodes), &nodes);
        let slots = fifo_slots(&verify(schedule.unwrap()).unwrap(), 1);
        assert!(slots <= 2, "{algorithm} {collective}: {slots}");
    }
}

#[test]
fn nodes_that_swap_sums_add_them_in_one_order() {
    for (algorithm, count) in [(Algorithm::Hierarchical, 2), (Algorithm::OneShot, 5)] {
        let nodes = dealt(count);
        let request = request(Collective::AllReduce, &nodes);
        let sums = formulas(&algorithm.dataflow(&request, &nodes).unwrap());
        let terms = |sums: &Vec<String>| sums.concat().replace('>', "");
        assert!(sums.iter().all(|of_rank| terms(of_rank) == terms(&sums[0])));
    }
}
