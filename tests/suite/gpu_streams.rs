//! What only CUDA has: graphs, and calls of one rank on several streams.

use std::error::Error;

use fastrand::Rng;
use oxccl::algorithms::Algorithm;
use oxccl::cudarc::driver::{CudaGraph, result};
use oxccl::{Collective, Protocol};
use oxccl_tests::{
    Backend, Capture, Case, Failures, Grouping, Op, PROCESSES, Scope, Setup, Source, Team, Trial,
};

use crate::gpu_waiting::team_with_empty_cache;
use crate::mismatches::tells_of_a_difference;
use crate::transfers::{random_messages, ring};

const RANKS: usize = 4;

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

/// Gives `test` a new team for each of several setups, and cases that those serve.
fn for_each_setup(test: impl Fn(&mut Team, &Setup, &[Case]) -> Outcome) {
    let mut rng = Rng::with_seed(1);
    let calls = [
        (Collective::AllReduce, 300_001),
        (Collective::Broadcast, 5),
        (Collective::AllGather, 1000),
        (Collective::ReduceScatter, 40_000),
        (Collective::AllReduce, 64),
    ];
    let cases = calls.map(|(collective, count)| Case::new(collective, count).varied(&mut rng));
    let mut setups = vec![Setup::new(RANKS, Source::Any, None)];
    for algorithm in [Algorithm::Ring, Algorithm::AllPairs] {
        let source = Source::BuiltIn(algorithm);
        setups.extend(Protocol::ALL.map(|each| Setup::new(RANKS, source.clone(), Some(each))));
    }
    let rows: Vec<_> = setups
        .into_iter()
        .map(|setup| (setup, cases.to_vec()))
        .collect();
    Backend::Gpu.compile_ahead(&rows);
    let mut failures = Failures::default();
    for (setup, cases) in &rows {
        let outcome = test(&mut Team::new(Backend::Gpu, setup), setup, cases);
        failures.note(outcome.map_err(|error| format!("{setup}: {error}")));
    }
    failures.finish();
}

/// The cases and three groups of transfers. Only the data depends on `round`.
fn trials(setup: &Setup, cases: &[Case], round: u64) -> Vec<Trial> {
    let lists = [
        ring(RANKS, 100, false),
        ring(RANKS, 1 << 20, false),
        random_messages(RANKS, 80, 12, &mut Rng::with_seed(2)),
    ];
    let mut seeds = Rng::with_seed(round);
    let mut trials: Vec<Trial> = cases
        .iter()
        .map(|case| case.trial(setup, seeds.u64(..)))
        .collect();
    let group = |list: Vec<_>| Trial::of_messages(RANKS, &list, Grouping::Together, seeds.u64(..));
    trials.extend(lists.map(group));
    trials
}

/// Enqueues loaded trials on all ranks. `stream` maps a trial's index and a rank to a stream.
fn issue(
    team: &mut Team,
    trials: &[Trial],
    addresses: &[u64],
    stream: fn(usize, usize) -> usize,
) -> Outcome {
    for (index, loaded) in trials.iter().zip(addresses.iter().copied()).enumerate() {
        for rank in &mut team.ranks {
            // SAFETY: the callers load the trials, and finish them before they load others.
            unsafe { Team::issue_on(Backend::Gpu, rank, stream(index, rank.rank()), loaded) }?;
        }
    }
    Ok(())
}

/// One graph for each rank. Global mode forbids the most while the capture lasts.
pub fn capture(team: &mut Team, trials: &[Trial], addresses: &[u64]) -> Outcome<Vec<CudaGraph>> {
    let mut graphs = Vec::new();
    for (index, rank) in team.ranks.iter_mut().enumerate() {
        let mut loaded = trials.iter().zip(addresses.iter().copied());
        // SAFETY: as in `issue`.
        let issue = |loaded| unsafe { Team::issue_on(Backend::Gpu, rank, index, loaded) };
        graphs.push(Capture::Strict.graph(index, || loaded.try_for_each(issue))?);
    }
    Ok(graphs)
}

#[test]
#[ignore = "needs a GPU"]
fn graphs_captured_on_first_use_replay_between_direct_calls() {
    Backend::Gpu.in_new_process(capture_and_replay);
}

fn capture_and_replay() {
    for_each_setup(|team, setup, cases| {
        let both = |round: u64| {
            let mut all = trials(setup, cases, 2 * round);
            all.extend(trials(setup, cases, 2 * round + 1));
            all
        };
        let first = both(0);
        let (half, addresses) = (first.len() / 2, team.load(&first));
        let graphs = capture(team, &first[..half], &addresses)?;
        for round in 1..=3 {
            let all = both(round);
            team.load(&all);
            // The first replay comes before any direct call, and the later ones between them.
            let middle = half + 3 * (round as usize - 1);
            issue(team, &all[half..middle], &addresses[half..], |_, rank| rank)?;
            graphs.iter().try_for_each(CudaGraph::launch)?;
            issue(team, &all[middle..], &addresses[middle..], |_, rank| rank)?;
            team.finish()?;
            team.check(&all)?;
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_graph_gets_specialised_kernels_from_an_empty_cache() {
    Backend::Gpu.in_new_process(|| {
        let (mut team, setup, _cache) = team_with_empty_cache(RANKS);
        let trials = [Case::new(Collective::AllReduce, 1000).trial(&setup, 1)];
        let addresses = team.load(&trials);
        for graph in capture(&mut team, &trials, &addresses).unwrap() {
            graph.launch().unwrap();
        }
        team.finish().unwrap();
        team.check(&trials).unwrap();
        assert!(team.ranks.iter().all(|rank| rank.general_calls() == 0));
    });
}

#[test]
#[ignore = "needs a GPU"]
fn graphs_and_plain_calls_on_different_streams_keep_their_order() {
    for_each_setup(|team, setup, cases| {
        let first = trials(setup, cases, 0);
        let addresses = team.load(&first);
        let parts = [0..2, 2..4, 4..6, 6..first.len()];
        // The second part is not captured.
        let mut graphs = Vec::new();
        for part in parts.clone() {
            let captured = || capture(team, &first[part.clone()], &addresses[part.clone()]);
            graphs.push((part.start != 2).then(captured).transpose()?);
        }
        for round in 1..=5 {
            let all = trials(setup, cases, round);
            team.load(&all);
            // Rank 0 stays on one stream, so calls that overtook each other would not match its own.
            for (index, (part, graphs)) in parts.clone().into_iter().zip(&graphs).enumerate() {
                let Some(graphs) = graphs else {
                    let stream = |_, rank| rank + RANKS * usize::from(rank > 0);
                    issue(team, &all[part.clone()], &addresses[part], stream)?;
                    continue;
                };
                for (rank, graph) in graphs.iter().enumerate() {
                    let stream = Backend::Gpu.stream(rank + RANKS * index * usize::from(rank > 0));
                    // SAFETY: the graph's trials are loaded, and the team finishes them next.
                    unsafe { result::graph::launch(graph.cu_graph_exec(), stream) }?;
                }
            }
            team.finish()?;
            team.check(&all)?;
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn calls_on_two_streams_of_one_graph_keep_their_order() {
    for_each_setup(|team, setup, cases| {
        let all = trials(setup, cases, 0);
        let addresses = team.load(&all);
        let mut graphs = Vec::new();
        for (own, rank) in team.ranks.iter_mut().enumerate() {
            let [origin, side] = [own, own + RANKS].map(|at| &Backend::Gpu.streams()[at]);
            let mut loaded = all.iter().zip(addresses.iter().copied()).enumerate();
            let issue = |(index, loaded): (usize, _)| {
                let stream = own + RANKS * usize::from(own > 0 && index % 2 == 1);
                // SAFETY: as in `issue`.
                unsafe { Team::issue_on(Backend::Gpu, rank, stream, loaded) }
            };
            graphs.push(Capture::Strict.graph(own, || {
                side.join(origin).unwrap();
                let issued = loaded.try_for_each(issue);
                origin.join(side).unwrap();
                issued
            })?);
        }
        graphs.iter().try_for_each(CudaGraph::launch)?;
        team.finish()?;
        Ok(team.check(&all)?)
    });
}

#[test]
#[ignore = "needs a GPU"]
fn calls_of_one_rank_on_two_streams_keep_their_order() {
    for_each_setup(|team, setup, cases| {
        for round in 0..2 {
            let all = trials(setup, cases, round);
            let addresses = team.load(&all);
            // Rank 0 stays on one stream, so calls that overtook each other would not match its own.
            let stream = |index, rank| rank + RANKS * usize::from(rank > 0 && index % 2 == 1);
            issue(team, &all, &addresses, stream)?;
            team.finish()?;
            team.check(&all)?;
        }
        Ok(())
    });
}

/// All ranks capture alike, so only their kernels can see the difference.
fn launch_graphs_in_different_orders(scope: Scope) {
    let check = |setup: &Setup, trials: [Trial; 2], protocol: Protocol| {
        let mut team = Team::new(Backend::Gpu, setup);
        let addresses = team.load(&trials);
        let graphs =
            [0, 1].map(|at| capture(&mut team, &trials[at..=at], &addresses[at..=at]).unwrap());
        let before = team.arena.read(0, team.arena.bytes());
        team.await_the_other_processes();
        for (index, rank) in team.ranks.iter().enumerate() {
            graphs[rank.rank() % 2][index].launch().unwrap();
        }
        for rank in &mut team.ranks {
            let error = rank.synchronize().unwrap_err();
            assert!(tells_of_a_difference(&error, protocol), "{setup}: {error}");
        }
        assert!(protocol != Protocol::Direct || team.arena.read(0, before.len()) == before);
        team.check_bounds(&trials).unwrap();
        team.await_the_other_processes();
    };
    let on_ring = |protocol| scope.setup(PROCESSES, Source::BuiltIn(Algorithm::Ring), protocol);
    let setup = |&protocol| on_ring(Some(protocol)).with_timeout_ms(500);
    let setups: Vec<_> = scope.protocols().iter().map(setup).collect();
    let sum = Case::new(Collective::AllReduce, 1000);
    let cases = [sum, Case { op: Op::Max, ..sum }];
    let rows: Vec<_> = (setups.iter())
        .map(|it| (it.clone(), cases.to_vec()))
        .collect();
    Backend::Gpu.compile_ahead(&rows);
    for (setup, &protocol) in setups.iter().zip(scope.protocols()) {
        for other in [cases[1], Case { count: 2000, ..sum }] {
            check(
                setup,
                [sum, other].map(|case| case.trial(setup, 1)),
                protocol,
            );
        }
    }
    let any = on_ring(None).with_timeout_ms(500);
    for (lengths, protocol) in [
        ([8, 4], Protocol::Ll),
        ([2 << 20, 1 << 20], Protocol::Direct),
    ] {
        let protocol = scope.links.map_or(protocol, |_| Protocol::Simple);
        let messages = lengths.map(|bytes| ring(PROCESSES, bytes, false));
        let trial = |ring: Vec<_>| Trial::of_messages(PROCESSES, &ring, Grouping::Together, 1);
        check(&any, messages.map(trial), protocol);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn graphs_launched_in_different_orders_fail() {
    launch_graphs_in_different_orders(Backend::Gpu.into());
}

in_jobs!(launch_graphs_in_different_orders, Gpu:
    #[ignore = "needs a GPU and MPS"]
    gpu_mps_graphs_launched_in_different_orders_fail_on_mixed_links on Mixed,
);
