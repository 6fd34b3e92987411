//! Link graphs: their optima against published values and against all cuts, and their routing.

use oxccl_algorithms::graph::{Edge, Link, LinkGraph};
use oxccl_algorithms::{Algorithm, Collective, Rank, Request, Schedule};
use proptest::prelude::*;

use crate::fixture::seeded;

pub fn graph(gpus: u32, switches: u32, links: &[(u32, u32, f64)]) -> LinkGraph {
    checked(gpus, switches, links).unwrap()
}

pub fn share_of_optimum(graph: &LinkGraph, schedule: &Schedule) -> f64 {
    graph.route(schedule.traffic()).algbw().unwrap() / best(graph, schedule.collective)
}

fn checked(gpus: u32, switches: u32, links: &[(u32, u32, f64)]) -> Result<LinkGraph, String> {
    let links = links
        .iter()
        .map(|&(a, b, rate)| Link { ends: [a, b], rate });
    LinkGraph::new(gpus, switches, links.collect()).map_err(|error| error.to_string())
}

/// Nodes with a switch each, and a switch for all GPUs if there are several.
pub fn cluster(nodes: u32, each: u32, local: f64, global: f64) -> LinkGraph {
    let gpus = nodes * each;
    let mut links = Vec::from_iter((0..gpus).map(|gpu| (gpu, gpus + gpu / each, local)));
    if nodes > 1 {
        links.extend((0..gpus).map(|gpu| (gpu, gpus + nodes, global)));
    }
    graph(gpus, nodes + u32::from(nodes > 1), &links)
}

pub fn torus(side: u32) -> LinkGraph {
    let gpus = side * side;
    let right = (0..gpus).map(|gpu| (gpu, gpu - gpu % side + (gpu + 1) % side, 25.0));
    let down = (0..gpus).map(|gpu| (gpu, (gpu + side) % gpus, 25.0));
    graph(gpus, 0, &Vec::from_iter(right.chain(down)))
}

/// Well-known fabrics and their all-gather's optimum, from the bottleneck's rate and GPUs.
pub fn known() -> Vec<(LinkGraph, f64)> {
    let double = [
        (0, 3),
        (0, 4),
        (1, 2),
        (1, 5),
        (2, 3),
        (4, 7),
        (5, 6),
        (6, 7),
    ];
    let single = [
        (0, 1),
        (0, 2),
        (1, 3),
        (2, 6),
        (3, 7),
        (4, 5),
        (4, 6),
        (5, 7),
    ];
    let dgx_1 = [
        double.map(|(a, b)| (a, b, 50.0)),
        single.map(|(a, b)| (a, b, 25.0)),
    ]
    .concat();
    let pairs = (0..8).flat_map(|b| (0..b).map(move |a| (a, b, if b == 1 { 10.0 } else { 50.0 })));
    vec![
        (cluster(1, 8, 300.0, 0.0), 8.0 * 300.0 / 7.0),
        (cluster(2, 8, 300.0, 25.0), 16.0 * 325.0 / 15.0),
        (cluster(4, 8, 300.0, 25.0), 32.0 * 200.0 / 24.0),
        (cluster(2, 4, 10.0, 1.0), 8.0),
        (cluster(2, 8, 450.0, 50.0), 16.0 * 500.0 / 15.0),
        (graph(8, 0, &dgx_1), 8.0 * 150.0 / 7.0),
        (torus(4), 16.0 * 100.0 / 15.0),
        (graph(8, 0, &Vec::from_iter(pairs)), 8.0 * 310.0 / 7.0),
    ]
}

/// Connected graphs of up to 8 GPUs and 4 switches, with rates that differ a hundredfold.
pub fn irregular() -> impl Strategy<Value = LinkGraph> {
    let rate = prop_oneof![1.0..100.0, prop::sample::select(vec![10.0, 25.0, 50.0])];
    let link = (any::<u32>(), any::<u32>(), rate);
    let order = Just(Vec::from_iter(0..12)).prop_shuffle();
    let links = prop::collection::vec(link, 11..30);
    (2..=8u32, 0..=4u32, order, links).prop_map(|(gpus, switches, mut order, links)| {
        let vertices = gpus + switches;
        order.retain(|&vertex| vertex < vertices);
        // The first links are a spanning tree.
        let links = (1..)
            .zip(links)
            .map(|(index, (a, b, rate))| match index < vertices {
                true => (order[index as usize], order[(a % index) as usize], rate),
                false => (
                    a % vertices,
                    (a % vertices + 1 + b % (vertices - 1)) % vertices,
                    rate,
                ),
            });
        let kept = 11.max(2 * vertices as usize);
        graph(gpus, switches, &Vec::from_iter(links.take(kept)))
    })
}

fn best(graph: &LinkGraph, collective: Collective) -> f64 {
    graph.optimum(collective, Rank(0)).unwrap().algbw
}

fn is_close(a: f64, b: f64, tolerance: f64) -> bool {
    (a / b - 1.0).abs() < tolerance
}

#[test]
fn known_fabrics_have_their_optima() {
    for (graph, optimum) in known() {
        assert!(is_close(best(&graph, Collective::AllGather), optimum, 1e-9));
    }
    let four_nodes = cluster(4, 8, 300.0, 25.0);
    let cut = (four_nodes.optimum(Collective::AllGather, Rank(0))).and_then(|it| it.cut);
    let cut = cut.unwrap();
    assert_eq!(
        (cut.rate, cut.links.len(), cut.vertices.len()),
        (200.0, 8, 9)
    );
    assert!(is_close(
        best(&four_nodes, Collective::AllReduce),
        800.0 / 6.0,
        1e-9
    ));
    assert!(is_close(
        best(&four_nodes, Collective::AllToAll),
        200.0 / 6.0,
        1e-9
    ));
}

#[test]
fn half_an_all_gathers_optimum_is_no_bound_for_all_reduce() {
    let line = graph(3, 0, &[(0, 1, 1.0), (1, 2, 1.0)]);
    assert_eq!(best(&line, Collective::AllGather), 1.5);
    assert_eq!(best(&line, Collective::AllReduce), 1.0);
}

#[test]
fn absurd_graphs_are_refused_with_their_cause() {
    for (gpus, switches, links, cause) in [
        (0, 1, &[][..], "at least one GPU"),
        (u32::MAX, u32::MAX, &[], "above the limit"),
        (2, 0, &[(0, 2, 1.0)], "link 0 names vertex 2"),
        (
            2,
            0,
            &[(0, 1, 1.0), (1, 1, 1.0)],
            "link 1 joins vertex 1 to itself",
        ),
        (2, 0, &[(0, 1, 0.0)], "the rate 0.0"),
        (2, 0, &[(0, 1, f64::NAN)], "the rate NaN"),
        (2, 0, &[(0, 1, 5e10)], "a rate is GB/s"),
        (
            5,
            1,
            &[(0, 1, 1.0)],
            "from GPU 0 to GPUs 2 to 4 and switch 5",
        ),
    ] {
        let error = checked(gpus, switches, links).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_pairs_traffic_is_spread_over_its_routes() {
    let graph = graph(
        3,
        1,
        &[(0, 3, 300.0), (1, 3, 300.0), (2, 3, 300.0), (0, 1, 50.0)],
    );
    let transfers = || [(0, 1, 1.0)].into_iter();
    assert_eq!(graph.route_directly(transfers()).algbw(), Some(300.0));
    let routing = graph.route(transfers());
    assert!(is_close(routing.algbw().unwrap(), 350.0, 1e-3));
    assert!(is_close(routing.load(Edge::along(3)), 1.0 / 7.0, 1e-2));
    assert_eq!(routing.load(Edge::along(3).reversed()), 0.0);
}

#[test]
fn parallel_links_are_one_route() {
    let links = Vec::from_iter((1..=200).map(|rate| (rate % 2, 1 - rate % 2, f64::from(rate))));
    let graph = graph(2, 0, &links);
    let routing = graph.route_directly([(0, 1, 20100.0)].into_iter());
    assert!(is_close(routing.algbw().unwrap(), 1.0, 1e-9));
    assert!(is_close(routing.load(Edge::along(1)), 2.0, 1e-9));
    assert!(is_close(routing.load(Edge::along(2).reversed()), 3.0, 1e-9));
    assert_eq!(routing.load(Edge::along(2)), 0.0);
}

#[test]
fn gpus_forward_only_where_switches_cannot() {
    let triangle = graph(3, 0, &[(0, 1, 1.0), (1, 2, 100.0), (2, 0, 100.0)]);
    assert_eq!(triangle.route([(0, 1, 1.0)].into_iter()).algbw(), Some(1.0));
    let line = graph(3, 0, &[(0, 1, 1.0), (1, 2, 1.0)]);
    let pairs = Algorithm::AllPairs.generate(&Request::new(Collective::AllGather, 3));
    // The middle GPU's links carry its own share and one end's.
    assert_eq!(line.route(pairs.unwrap().traffic()).algbw(), Some(1.5));
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn the_optimum_is_that_of_the_narrowest_of_all_cuts(graph in irregular()) {
        let all = f64::from(graph.gpus());
        let [mut all_gather, mut broadcast, mut gather] = [f64::INFINITY; 3];
        for side in 0..1u32 << graph.vertices() {
            let is_inside = |vertex: u32| side >> vertex & 1 == 1;
            let gpus = (0..graph.gpus()).filter(|&gpu| is_inside(gpu)).count() as f64;
            let crossing = graph.links().iter().filter(|it| is_inside(it.ends[0]) != is_inside(it.ends[1]));
            let rate: f64 = crossing.map(|link| link.rate).sum();
            if gpus > 0.0 && gpus < all {
                all_gather = all_gather.min(all * rate / gpus);
                broadcast = broadcast.min(rate);
                if !is_inside(0) {
                    gather = gather.min(all * rate / gpus);
                }
            }
        }
        prop_assert!(is_close(best(&graph, Collective::AllGather), all_gather, 1e-6));
        prop_assert!(is_close(best(&graph, Collective::Broadcast), broadcast, 1e-6));
        prop_assert!(is_close(best(&graph, Collective::Gather), gather, 1e-6));
    }

    #[test]
    fn no_built_in_beats_the_optimum(graph in irregular()) {
        for (algorithm, collective) in Algorithm::ALL.into_iter().flat_map(|it| Collective::ALL.map(|of| (it, of))) {
            if let Ok(schedule) = algorithm.generate(&Request::new(collective, graph.gpus())) {
                let share = share_of_optimum(&graph, &schedule);
                prop_assert!(share > 0.0 && share < 1.0 + 1e-6, "{algorithm} {collective}: {share}");
            }
        }
    }

    /// With all other vertices as switches, one pair's best routing is a maximum flow.
    #[test]
    fn one_pair_gets_the_rate_of_its_narrowest_cut(graph in irregular()) {
        let pair = LinkGraph::new(2, graph.vertices() as u32 - 2, graph.links().to_vec()).unwrap();
        let routed = pair.route([(0, 1, 1.0)].into_iter()).algbw().unwrap();
        prop_assert!(is_close(routed, best(&pair, Collective::Broadcast), 1e-3), "{routed}");
    }
}
