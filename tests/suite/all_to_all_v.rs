//! All-to-all-v whose counts are in the backend's memory.

use std::time::Duration;
use std::{slice, thread};

use fastrand::Rng;
use oxccl::cudarc::driver::CudaGraph;
use oxccl::{AllToAllV, Collective, DataType, Error, Protocol, Received};
use oxccl_tests::{
    Backend, Case, Grouping, Links, Routing, Scope, Setup, Source, Team, Trial, Work, await_failure,
};

use crate::gpu_failed_calls::is_blocked;
use crate::gpu_streams::capture;
use crate::transfers::random_messages;

on_both_backends!(
    any_counts_and_rows,
    between_other_calls,
    each_sender_stages_alone,
    bad_counts_fail_and_stay_in_bounds,
    ranks_that_differ_fail,
);

fn in_a_job(scope: Scope) {
    any_counts_and_rows(scope);
    match scope.backend {
        Backend::Host => {
            between_other_calls(scope);
            bad_counts_fail_and_stay_in_bounds(scope);
        }
        Backend::Gpu => graphs_replay_with_new_counts(scope),
    }
    if scope.links == Some(Links::Tcp) {
        a_send_that_is_on_its_way_is_not_taken_for_a_count(scope);
    }
}

in_jobs!(in_a_job, Host:
    on_host_links on Host,
    on_tcp_links on Tcp,
    on_mixed_links on Mixed,
);

mod gpu_mps {
    in_jobs!(super::in_a_job, Gpu:
        #[ignore = "needs a GPU and MPS"]
        on_shared_buffers on Shared,
        #[ignore = "needs a GPU and MPS"]
        on_host_links on Host,
        #[ignore = "needs a GPU and MPS"]
        on_mixed_links on Mixed,
    );
}

/// The collectives beside the call need no kernels of their own.
fn setup(scope: Scope, ranks: usize) -> Setup {
    let mut setup = scope.setup(ranks, Source::Any, None);
    setup.kernels = oxccl::Kernels::General;
    setup
}

#[track_caller]
fn run(team: &mut Team, trials: &[Trial]) {
    team.run(trials).unwrap_or_else(|fault| panic!("{fault}"));
}

fn call_in(trial: &Trial, rank: usize, address: u64) -> AllToAllV {
    match trial.work(rank, address)[..] {
        [Work::AllToAllV(call)] => call,
        _ => panic!("the trial is one all-to-all-v"),
    }
}

/// Routings with no rows, empty rows, ragged ones, and enough to go round the rings.
fn routings(ranks: usize, rng: &mut Rng) -> Vec<Routing> {
    let shapes = [
        (0, 16),
        (5, 0),
        (1, 1),
        (40, 6),
        (3000, 4),
        (37, 1001),
        (24, 14_336),
    ];
    let mut all = Vec::new();
    for (rows, row_bytes) in shapes {
        for shifted in [false, true] {
            let routing = Routing::random(ranks, rows, row_bytes, rng);
            all.push(Routing { shifted, ..routing });
        }
    }
    // The last rank's output is full, and all others get nothing.
    let mut to_one = Routing::random(ranks, 30, 14_336, rng);
    to_one.counts = vec![[vec![0; ranks - 1], vec![30]].concat(); ranks];
    // One message is all there is.
    let mut longest = Routing::random(ranks, 3, 1_000_016, rng);
    (longest.counts, longest.output_rows) = (vec![vec![0; ranks]; ranks], 3);
    longest.counts[ranks - 1][0] = 3;
    [all, vec![to_one, longest]].concat()
}

fn any_counts_and_rows(scope: Scope) {
    let mut rng = Rng::with_seed(1);
    let many = if scope.backend == Backend::Gpu { 8 } else { 5 };
    for ranks in scope.ranks(&[1, 2, many]) {
        let routings = routings(ranks, &mut rng);
        let trials: Vec<Trial> = routings.iter().map(|it| it.trial(rng.u64(..))).collect();
        // Processes on a GPU take long to connect.
        let is_slow = scope.backend == Backend::Gpu && scope.links.is_some();
        let single_block = (!is_slow).then_some((Some(1), Some(1)));
        for (blocks, shuffle) in [(None, None)].into_iter().chain(single_block) {
            let setup = Setup {
                blocks,
                shuffle,
                ..setup(scope, ranks)
            };
            let mut team = Team::new(scope.backend, &setup);
            run(&mut team, &trials);
            if scope.links.is_none() {
                (team.ranks.iter_mut()).for_each(|it| it.allow_direct_access(false));
                run(&mut team, &trials);
            }
        }
    }
}

/// It shares the handshakes and counters of collectives, and the rings of sends.
fn between_other_calls(scope: Scope) {
    let (setup, mut rng) = (setup(scope, 4), Rng::with_seed(2));
    let mut trials = Vec::new();
    for collective in [
        Collective::AllReduce,
        Collective::Broadcast,
        Collective::AllToAll,
    ] {
        for count in [10, 3000, 100_000] {
            let messages = random_messages(setup.ranks, 6, 19, &mut rng);
            let routings = [3, 50].map(|rows| Routing::random(setup.ranks, rows, 4000, &mut rng));
            trials.extend([
                Case::new(collective, count).trial(&setup, rng.u64(..)),
                routings[0].trial(rng.u64(..)),
                Trial::of_messages(setup.ranks, &messages, Grouping::Split, rng.u64(..)),
                routings[1].trial(rng.u64(..)),
            ]);
        }
    }
    let mut team = Team::new(scope.backend, &setup);
    run(&mut team, &trials);
    (team.ranks.iter_mut()).for_each(|it| it.allow_direct_access(it.rank() % 2 == 0));
    run(&mut team, &trials);
}

fn each_sender_stages_alone(scope: Scope) {
    let mut team = Team::new(scope.backend, &setup(scope, 3));
    let trial = Routing::random(3, 60, 14_336, &mut Rng::with_seed(3)).trial(1);
    for (denied, staged_calls) in [(None, 0), (Some(1), 1), (None, 1)] {
        (team.ranks.iter_mut()).for_each(|it| it.allow_direct_access(Some(it.rank()) != denied));
        run(&mut team, slice::from_ref(&trial));
        for rank in &team.ranks {
            let call = call_in(&trial, rank.rank(), team.arena.address(0, 0));
            let is_direct = rank.explain_all_to_all_v(&call).unwrap().protocol == Protocol::Direct;
            assert_eq!(is_direct, Some(rank.rank()) != denied);
            assert_eq!(rank.staged_calls(), staged_calls);
        }
    }
}

/// Starts a trial on each local rank. Gives the error that each then has, and whether its launch has
/// returned that, which releases the call.
fn failures(team: &mut Team, trials: &[Trial]) -> Vec<(Error, bool)> {
    let (addresses, local) = (team.load(trials), team.ranks.len());
    team.await_the_other_processes();
    let is_released = |index: usize| {
        let which = team.ranks[index].rank() % trials.len();
        // SAFETY: the trials are loaded, and the callers finish them.
        unsafe { team.issue(index, &trials[which], addresses[which]) }.is_err()
    };
    let released: Vec<bool> = (0..local).map(is_released).collect();
    team.ranks.iter().map(await_failure).zip(released).collect()
}

fn bad_counts_fail_and_stay_in_bounds(scope: Scope) {
    // Rank 2's counts, the rank at fault, its peer, and the end of the message.
    let faults = [
        ([1, -1, 1, 1], 2, 1, "negative count of -1 rows for rank 1"),
        (
            [0, 0, 0, 8],
            3,
            2,
            "8 rows from rank 2, which begin at row 2 of an output of 9 rows",
        ),
        (
            [5, 4, 2, 0],
            2,
            2,
            "2 rows for rank 2, which begin at row 9 of an input of 10 rows",
        ),
        // The sum wraps round to 0.
        (
            [1, i64::MAX, i64::MAX, 1],
            2,
            1,
            "row 1 of an input of 10 rows",
        ),
    ];
    // Each fault takes a new communicator, which takes a job long.
    let tried = scope.links.map_or(faults.len(), |_| 2);
    for (counts, culprit, other, words) in faults.into_iter().take(tried) {
        let mut routing = Routing {
            counts: vec![vec![1; 4]; 4],
            input_rows: 10,
            output_rows: 9,
            row_bytes: 512,
            shifted: false,
        };
        routing.counts[2] = counts.into();
        let (trial, mut team) = (routing.trial(1), Team::new(scope.backend, &setup(scope, 4)));
        let failures = failures(&mut team, slice::from_ref(&trial));
        for (error, _) in &failures {
            let Error::BadCount {
                rank, peer, count, ..
            } = *error
            else {
                panic!("{error}");
            };
            let receiver = if rank == 2 { peer } else { rank };
            assert_eq!((rank, peer, count), (culprit, other, counts[receiver]));
            assert!(error.to_string().ends_with(words), "{error}");
        }
        let own = team.ranks.iter().position(|it| it.rank() == culprit);
        if let Some(stream) = own.filter(|_| scope.backend == Backend::Gpu) {
            thread::sleep(Duration::from_millis(300));
            assert!(is_blocked(stream) || failures[stream].1);
        }
        assert!(team.finish().is_err());
        team.check_bounds(slice::from_ref(&trial)).unwrap();
        team.await_the_other_processes();
    }
}

fn ranks_that_differ_fail(scope: Scope) {
    let setup = setup(scope, 2);
    let of_rows = |bytes| Routing::random(2, 8, bytes, &mut Rng::with_seed(4)).trial(1);
    let others = [
        of_rows(32),
        Case::new(Collective::AllToAll, 64).trial(&setup, 1),
    ];
    for other in others {
        let mut team = Team::new(scope.backend, &setup);
        for (error, _) in failures(&mut team, &[of_rows(64), other]) {
            let text = error.to_string();
            assert!(matches!(error, Error::Mismatch { .. }), "{text}");
            assert!(
                text.contains("rank 0 calls all_to_all_v(rows of 64 x uint8)"),
                "{text}"
            );
        }
        assert!(team.finish().is_err());
    }
}

/// The send is as long as a count with its hash.
fn a_send_that_is_on_its_way_is_not_taken_for_a_count(scope: Scope) {
    let setup = setup(scope, 4);
    let mut team = Team::new(scope.backend, &setup);
    let trials = [
        Trial::of_message(setup.ranks, 0, 1, 16),
        Routing::random(setup.ranks, 8, 16, &mut Rng::with_seed(5)).trial(1),
    ];
    let addresses = team.load(&trials);
    team.await_the_other_processes();
    for index in usize::from(team.ranks[0].rank() != 0)..2 {
        // SAFETY: the trials are loaded, and are finished below. An error comes again there.
        let _ = unsafe { team.issue(0, &trials[index], addresses[index]) };
    }
    let error = await_failure(&team.ranks[0]).to_string();
    assert!(
        error.contains("the order of an all-to-all-v and a send"),
        "{error}"
    );
    assert!(team.finish().is_err());
    team.await_the_other_processes();
}

#[test]
fn arguments_that_the_host_can_check_are_refused_and_the_rank_goes_on() {
    let mut team = Team::new(Backend::Host, &setup(Backend::Host.into(), 1));
    let trial = Routing::random(1, 4, 8, &mut Rng::with_seed(6)).trial(1);
    let good = call_in(&trial, 0, team.load(slice::from_ref(&trial))[0]);
    type Change = fn(&mut AllToAllV);
    let changes: [(Change, &str); 8] = [
        (|it| it.output = it.input + 31, "input and output overlap"),
        (
            |it| it.recv_counts = it.send_counts,
            "counts to send and received counts overlap",
        ),
        (
            |it| it.recv_offsets = it.recv_counts,
            "received counts and received offsets overlap",
        ),
        (|it| it.send_counts += 4, "64-bit integers"),
        (|it| it.recv_offsets = 0, "cannot be at 0x0"),
        (|it| it.input = 0, "cannot be at 0x0"),
        (
            |it| it.output_rows = usize::MAX,
            "more than memory can hold",
        ),
        (
            |it| (it.row_elements, it.data_type) = (usize::MAX / 4, DataType::F64),
            "more than memory",
        ),
    ];
    for (change, words) in changes {
        let mut call = good;
        change(&mut call);
        // SAFETY: the call is refused.
        let error = unsafe { team.ranks[0].enqueue_all_to_all_v(&call, std::ptr::null_mut()) };
        assert!(
            matches!(&error, Err(Error::InvalidArgument(it)) if it.contains(words)),
            "{error:?}"
        );
    }
    run(&mut team, &[trial]);
}

fn graphs_replay_with_new_counts(scope: Scope) {
    let (setup, mut rng) = (setup(scope, 4), Rng::with_seed(7));
    let mut team = Team::new(Backend::Gpu, &setup);
    let mut round = || {
        let shapes = [(64, 14_336), (9, 100), (64, 14_336)];
        shapes.map(|(rows, bytes)| Routing::random(4, rows, bytes, &mut rng).trial(rng.u64(..)))
    };
    let first = round();
    let addresses = team.load(&first);
    let graphs = capture(&mut team, &first, &addresses).unwrap();
    for trials in [first, round(), round(), round()] {
        team.load(&trials);
        graphs.iter().try_for_each(CudaGraph::launch).unwrap();
        team.finish().unwrap();
        team.check(&trials).unwrap();
    }
    if scope.links.is_none() {
        assert_eq!(team.ranks[0].staged_calls(), 0);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_graphs_replay_with_new_counts() {
    graphs_replay_with_new_counts(Backend::Gpu.into());
}

/// The call log cannot see this, and the rows' lengths would take a rank beyond its peer's input.
#[test]
#[ignore = "needs a GPU"]
fn gpu_graphs_launched_in_different_orders_fail() {
    let mut team = Team::new(Backend::Gpu, &setup(Backend::Gpu.into(), 2));
    let trials =
        [16, 4096].map(|bytes| Routing::random(2, 8, bytes, &mut Rng::with_seed(8)).trial(1));
    let addresses = team.load(&trials);
    let graphs =
        [0, 1].map(|at| capture(&mut team, &trials[at..=at], &addresses[at..=at]).unwrap());
    let before = team.arena.read(0, team.arena.bytes());
    (0..2).for_each(|rank| graphs[rank][rank].launch().unwrap());
    assert!(matches!(team.finish(), Err(Error::Mismatch { .. })));
    assert!(team.arena.read(0, before.len()) == before);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_slices_give_the_lengths() {
    let mut team = Team::new(Backend::Gpu, &setup(Backend::Gpu.into(), 2));
    let streams = &Backend::Gpu.streams()[..2];
    let mut buffers = [([1, 2], 10), ([0, 1], 20)].map(|(counts, first): ([i64; 2], i32)| {
        let stream = &streams[usize::from(first == 20)];
        let input = stream
            .clone_htod(&Vec::from_iter(first..first + 6))
            .unwrap();
        let arrays = [counts; 3].map(|it| stream.clone_htod(&it).unwrap());
        (input, stream.clone_htod(&[-1; 8]).unwrap(), arrays)
    });
    for (row_elements, is_whole) in [(4, false), (2, true)] {
        for (rank, (input, output, [sent, counts, offsets])) in
            team.ranks.iter_mut().zip(&mut buffers)
        {
            let received = Received {
                rows: output.as_view_mut(),
                counts: counts.as_view_mut(),
                offsets: offsets.as_view_mut(),
            };
            let stream = &streams[rank.rank()];
            let outcome = rank.all_to_all_v(
                input.as_view(),
                sent.as_view(),
                received,
                row_elements,
                stream,
            );
            assert_eq!(outcome.is_ok(), is_whole);
        }
    }
    team.finish().unwrap();
    let (_, output, [_, counts, offsets]) = &buffers[1];
    assert_eq!(
        streams[1].clone_dtoh(output).unwrap(),
        [12, 13, 14, 15, 20, 21, -1, -1]
    );
    let arrays = [counts, offsets].map(|it| streams[1].clone_dtoh(it).unwrap());
    assert_eq!(arrays, [[2, 1], [0, 2]]);
}
