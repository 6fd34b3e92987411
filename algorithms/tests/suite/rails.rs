//! What the built-ins send between nodes.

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
    Request::new(collective, nodes.ranks()).with_root(Rank(ROOT))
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
    for count in 2..20 {
        for algorithm in [Algorithm::Ring, Algorithm::Hierarchical] {
            let nodes = Nodes::consecutive(8 * count, 8).unwrap();
            let flow = algorithm.dataflow(&request(Collective::Broadcast, &nodes), &nodes);
            let (flow, mut sent) = (flow.unwrap(), vec![[0, 0]; 8 * count as usize]);
            for (from, to) in transfers(&flow) {
                sent[from as usize][usize::from(from / 8 != to / 8)] += 1;
            }
            let is_fair = |&[near, far]: &[u32; 2]| near <= flow.chunks && 8 * far <= flow.chunks;
            assert!(sent.iter().all(is_fair), "{algorithm} on {count}: {sent:?}");
        }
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
fn two_nodes_that_swap_sums_add_them_in_one_order() {
    let nodes = dealt(2);
    let request = request(Collective::AllReduce, &nodes);
    let sums = formulas(&Algorithm::Hierarchical.dataflow(&request, &nodes).unwrap());
    let terms = |sums: &Vec<String>| sums.concat().replace('>', "");
    assert!(sums.iter().all(|of_rank| terms(of_rank) == terms(&sums[0])));
}
