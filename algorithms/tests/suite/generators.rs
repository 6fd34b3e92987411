//! The built-in algorithms.

use std::collections::BTreeSet;

use oxccl_algorithms::dataflow::{Dataflow, Origin};
use oxccl_algorithms::{
    Algorithm, Collective, GenerateError, Nodes, Rank, Request, Schedule, verify, xml,
};
use proptest::prelude::*;

use crate::fixture::{any_request, built_in, built_ins, seeded};
use crate::meaning::formulas;

/// Sender and receiver of each transferred chunk.
pub fn transfers(flow: &Dataflow) -> impl Iterator<Item = (u32, u32)> {
    flow.values.iter().filter_map(|value| match value.origin {
        Origin::Received(sent) => Some((flow.values[sent.index()].rank.0, value.rank.0)),
        _ => None,
    })
}

fn without_lines(mut schedule: Schedule) -> Schedule {
    for block in schedule.programs.iter_mut().flat_map(|p| &mut p.blocks) {
        block.line = 0;
        block.steps.iter_mut().for_each(|step| step.line = 0);
    }
    schedule
}

proptest! {
    #![proptest_config(seeded(400))]

    #[test]
    fn schedules_verify_and_survive_xml((algorithm, request) in any_request(20)) {
        let schedule = algorithm.generate(&request)?;
        prop_assert!(schedule.in_place && schedule.out_of_place);
        prop_assert_eq!(&without_lines(xml::read(&xml::write(&schedule))?), &schedule);
        let verified = verify(schedule)?;
        prop_assert_eq!(verified.root(), request.collective.has_root().then_some(request.root));
        prop_assert_eq!(verified.notes(), []);
    }

    #[test]
    fn schedules_verify_on_any_nodes(
        (algorithm, request) in any_request(12),
        order in Just((0..12u32).collect::<Vec<_>>()).prop_shuffle(),
        homes in prop::collection::vec(0..4usize, 12),
    ) {
        let mut members = vec![Vec::new(); 4];
        for rank in order.into_iter().filter(|&rank| rank < request.ranks) {
            members[homes[rank as usize]].push(rank);
        }
        members.retain(|ranks| !ranks.is_empty());
        let verified = verify(algorithm.generate_on(&request, &Nodes::new(members)?)?)?;
        prop_assert_eq!(verified.root(), request.collective.has_root().then_some(request.root));
        prop_assert_eq!(verified.notes(), []);
    }
}

#[test]
fn one_channel_takes_the_fewest_chunks_at_any_rank_count() {
    for (algorithm, collective) in built_ins() {
        for ranks in 1..=9 {
            let expected = match (algorithm, collective) {
                (Algorithm::Tree, Collective::AllReduce) => 2,
                (Algorithm::OneShot, _) => 1,
                (_, Collective::AllReduce) | (Algorithm::Hierarchical, Collective::Reduce) => ranks,
                _ => collective.shares(ranks as usize) as u32,
            };
            let verified = built_in(algorithm, collective, ranks);
            assert_eq!(verified.schedule().chunks, expected);
        }
    }
}

#[test]
fn a_ring_is_one_fused_block_that_sends_to_the_next_rank() {
    let verified = built_in(Algorithm::Ring, Collective::AllReduce, 4);
    let links: BTreeSet<_> = transfers(verified.dataflow()).collect();
    assert_eq!(links, [(0, 1), (1, 2), (2, 3), (3, 0)].into());
    for program in &verified.schedule().programs {
        assert_eq!((program.blocks.len(), program.scratch_chunks), (1, 0));
        let steps = program.blocks[0].steps.iter();
        let kinds: Vec<_> = steps.map(|step| step.kind.name()).collect();
        assert_eq!(kinds, ["s", "rrs", "rrs", "rrcs", "rcs", "rcs", "r"]);
    }
}

#[test]
fn the_double_tree_is_shallow_and_evens_out_the_traffic() {
    let verified = built_in(Algorithm::Tree, Collective::AllReduce, 32);
    let flow = verified.dataflow();
    for rank in 0..32 {
        assert!(transfers(flow).filter(|link| link.0 == rank).count() <= 4);
    }
    let mut hops: Vec<u32> = Vec::new();
    for value in &flow.values {
        let deepest = value.origin.operands().map(|id| hops[id.index()]).max();
        hops.push(deepest.unwrap_or(0) + u32::from(matches!(value.origin, Origin::Received(_))));
    }
    assert_eq!(hops.iter().max(), Some(&10));
}

#[test]
fn direct_algorithms_add_in_rank_order() {
    for algorithm in [Algorithm::AllPairs, Algorithm::OneShot] {
        for chunks in formulas(built_in(algorithm, Collective::AllReduce, 4).dataflow()) {
            for (c, formula) in chunks.iter().enumerate() {
                let expected = format!("(((r0i{c}+r1i{c})+r2i{c})+r3i{c})");
                assert_eq!(formula.replace('>', ""), expected);
            }
        }
    }
}

#[test]
fn nodes_must_hold_each_rank_once() {
    for members in [
        vec![],
        vec![vec![0], vec![]],
        vec![vec![0, 0]],
        vec![vec![1]],
    ] {
        assert_eq!(Nodes::new(members), Err(GenerateError::BadNodes));
    }
    assert_eq!(
        Nodes::consecutive(u32::MAX, 8),
        Err(GenerateError::BadNodes)
    );
    let nodes = Nodes::consecutive(5, 2).unwrap();
    assert_eq!(nodes.members(), [&[0, 1][..], &[2, 3], &[4]]);
    let other = Algorithm::Ring.generate_on(&Request::new(Collective::AllReduce, 4), &nodes);
    assert_eq!(other, Err(GenerateError::BadNodes));
}

#[test]
fn impossible_requests_are_errors() {
    let error = |request| Algorithm::Ring.generate(&request).unwrap_err();
    let reduce = Request::new(Collective::Reduce, 4);
    let unserved = error(Request::new(Collective::Gather, 4));
    assert_eq!(unserved.to_string(), "ring does not serve gather");
    assert_eq!(
        error(Request::new(Collective::Reduce, 0)),
        GenerateError::Empty
    );
    let root = Rank(4);
    assert_eq!(
        error(reduce.with_root(root)),
        GenerateError::NoSuchRoot(root, 4)
    );
    for (ranks, channels) in [(5000, 1), (u32::MAX, 1), (2, u32::MAX)] {
        let huge = Request::new(Collective::AllReduce, ranks).with_channels(channels);
        assert_eq!(error(huge), GenerateError::TooLarge(huge));
    }
}

#[test]
fn names_parse_in_any_case() {
    assert_eq!("AllPairs".parse(), Ok(Algorithm::AllPairs));
    let message = "star".parse::<Algorithm>().unwrap_err().to_string();
    assert_eq!(
        message,
        "\"star\" is not one of ring, tree, allpairs, oneshot, hierarchical"
    );
}

#[test]
fn one_tree_sums_every_chunk_in_one_order() {
    for (ranks, per_node) in [(3, 3), (8, 8), (7, 1), (12, 4), (10, 3)] {
        let orders = |one_tree| {
            let request = Request::new(Collective::AllReduce, ranks).with_channels(3);
            let nodes = Nodes::consecutive(ranks, per_node).unwrap();
            let schedule = Algorithm::Tree.generate_on(&request.with_one_tree(one_tree), &nodes);
            let sums = formulas(verify(schedule.unwrap()).unwrap().dataflow());
            let order = |(chunk, sum): (usize, &String)| sum.replace(&format!("i{chunk}"), "");
            let orders: BTreeSet<_> = sums[0].iter().enumerate().map(order).collect();
            orders.len()
        };
        let rails = if per_node < ranks { per_node } else { 1 };
        assert_eq!([true, false].map(orders), [1, 2 * rails as usize]);
    }
}
