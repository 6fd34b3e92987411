//! Synthesized schedules, against each graph's optimum.

use std::num::NonZeroU32;
use std::ops::ControlFlow::{Break, Continue};

use oxccl_algorithms::graph::LinkGraph;
use oxccl_algorithms::{
    Collective, Progress, Rank, SynthesisError, Synthesized, synthesize, verify, xml,
};
use proptest::prelude::*;

use crate::fixture::seeded;
use crate::graphs::{cluster, graph, irregular, known, share_of_optimum, torus};

fn make(graph: &LinkGraph, collective: Collective, most_chunks: u32) -> Synthesized {
    let most_chunks = NonZeroU32::new(most_chunks);
    synthesize(graph, collective, most_chunks, |_| Continue(())).unwrap()
}

fn algbw(graph: &LinkGraph, made: &Synthesized) -> f64 {
    graph
        .route(made.schedule.schedule().traffic())
        .algbw()
        .unwrap()
}

/// The share of the optimum that a reader of the XML finds.
fn share(graph: &LinkGraph, made: &Synthesized) -> f64 {
    let read = verify(xml::read(&xml::write(made.schedule.schedule())).unwrap()).unwrap();
    assert!(read.schedule().in_place && read.schedule().out_of_place);
    share_of_optimum(graph, read.schedule())
}

/// Routing may end this far from the best.
const CLOSE: f64 = 0.99 - 5e-4;

#[test]
fn known_fabrics_get_their_optimum_on_one_route_for_each_pair() {
    for (graph, optimum) in known() {
        for collective in [Collective::AllGather, Collective::ReduceScatter] {
            let made = make(&graph, collective, 0);
            let routing = graph.route_directly(made.schedule.schedule().traffic());
            let share = routing.algbw().unwrap() / optimum;
            assert!((0.99..1.0 + 1e-9).contains(&share), "{optimum}: {share}");
        }
    }
}

#[test]
fn the_chunks_are_the_fewest_that_come_close() {
    // A GPU of the torus takes 15 k chunks over 4 links, and one of two nodes 15 k over 300 and 25 GB/s.
    for (graph, chunks) in [
        (torus(4), 4),
        (cluster(2, 8, 300.0, 25.0), 7),
        (cluster(4, 8, 300.0, 25.0), 1),
    ] {
        assert_eq!(make(&graph, Collective::AllGather, 0).chunks, chunks);
    }
    let one = make(&torus(4), Collective::AllGather, 3);
    assert_eq!(one.chunks, 1);
    assert!((share(&torus(4), &one) - 15.0 / 16.0).abs() < 1e-9);
}

#[test]
fn chunks_need_not_be_whole_on_each_of_several_routes() {
    let spines = [(2, 7.0), (3, 11.0), (4, 13.0)];
    let links = spines.map(|(switch, rate)| [(0, switch, rate), (1, switch, rate)]);
    let graph = graph(2, 3, links.as_flattened());
    let made = make(&graph, Collective::AllGather, 0);
    assert_eq!(made.chunks, 1);
    assert!(share(&graph, &made) > CLOSE);
}

#[test]
fn gpus_on_one_switch_send_straight_to_each_other() {
    assert_eq!(
        make(&cluster(1, 8, 300.0, 0.0), Collective::AllGather, 0).hops,
        1
    );
    assert_eq!(
        make(&cluster(4, 8, 300.0, 25.0), Collective::AllGather, 0).hops,
        2
    );
}

#[test]
fn an_all_reduce_spares_the_links_that_an_all_gather_need_not() {
    let links = (1..).zip(torus(4).links().to_vec());
    let links = links.map(|(index, link)| {
        (
            link.ends[0],
            link.ends[1],
            f64::from(5 + index * index * 37 % 96),
        )
    });
    let graph = graph(16, 0, &Vec::from_iter(links));
    let all_gather = graph.optimum(Collective::AllGather, Rank(0)).unwrap();
    let made = make(&graph, Collective::AllReduce, 0);
    assert!(algbw(&graph, &made) > 0.75 * all_gather.algbw);
    assert!(share(&graph, &made) > 0.95);
}

#[test]
fn a_gain_by_spreading_costs_nothing_on_single_routes() {
    let graph = graph(
        3,
        1,
        &[(0, 3, 300.0), (1, 3, 300.0), (2, 3, 300.0), (0, 1, 50.0)],
    );
    let made = make(&graph, Collective::AllReduce, 0);
    let routing = graph.route_directly(made.schedule.schedule().traffic());
    assert!(routing.algbw().unwrap() > 224.9);
}

#[test]
fn what_cannot_be_made_is_refused() {
    let refusal = |graph: &LinkGraph, collective| {
        let outcome = synthesize(graph, collective, None, |_| Continue(()));
        outcome.unwrap_err().to_string()
    };
    assert!(refusal(&torus(4), Collective::AllToAll).contains("but not alltoall"));
    assert!(refusal(&graph(1, 0, &[]), Collective::AllGather).contains("the graph has 1"));
    assert!(refusal(&torus(23), Collective::AllGather).contains("the graph has 529"));
}

#[test]
fn the_caller_can_stop_it() {
    let stop = |progress| match progress {
        Progress::Packing { done: 1.., .. } => Break(()),
        _ => Continue(()),
    };
    let outcome = synthesize(&torus(4), Collective::AllGather, None, stop);
    assert!(matches!(outcome, Err(SynthesisError::Stopped)));
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn any_graph_gets_within_a_percent_of_its_optimum(graph in irregular()) {
        for collective in [Collective::AllGather, Collective::ReduceScatter] {
            let share = share(&graph, &make(&graph, collective, 0));
            prop_assert!((CLOSE..1.0 + 1e-6).contains(&share), "{collective}: {share}");
        }
    }

    #[test]
    fn the_figures_for_one_chunk_are_those_of_its_schedule(graph in irregular()) {
        for collective in [Collective::AllGather, Collective::ReduceScatter, Collective::AllReduce] {
            let made = make(&graph, collective, 0);
            prop_assert_eq!(made.with_one_chunk.is_some(), made.chunks > 1);
            if let Some(told) = made.with_one_chunk {
                let short = make(&graph, collective, 1);
                let algbw = graph.route_directly(short.schedule.schedule().traffic()).algbw().unwrap();
                prop_assert_eq!(told.hops, short.hops);
                prop_assert!((told.algbw / algbw - 1.0).abs() < 1e-9, "{collective}: {told:?}, {algbw}");
            }
        }
    }

    #[test]
    fn an_all_reduce_gets_half_of_an_all_gather_and_keeps_its_bound(graph in irregular(), most in 1..8u32) {
        let [all_gather, all_reduce] = [Collective::AllGather, Collective::AllReduce].map(|it| make(&graph, it, most));
        prop_assert!(all_gather.chunks.max(all_reduce.chunks) <= most);
        prop_assert!(algbw(&graph, &all_reduce) > 0.499 * algbw(&graph, &all_gather));
        prop_assert!(share(&graph, &all_reduce) < 1.0 + 1e-6);
    }
}
