//! Groups of collectives: mixed, dependent, grouped differently by each rank, and failing.

use std::time::Duration;

use fastrand::Rng;
use oxccl::algorithms::Algorithm;
use oxccl::cudarc::driver::{CudaGraph, sys};
use oxccl::{Call, Collective, Communicator, DataType, Error, Protocol, ReduceOp};
use oxccl_tests::{
    Arena, Backend, Capture, Case, Op, Placing, Scope, Setup, Source, Team, Trial, Work,
};

const RANKS: usize = 4;

on_both_backends!(
    mixed_calls_make_one_launch,
    ranks_may_group_the_same_calls_differently,
    calls_that_overlap_on_any_rank_keep_their_order,
    each_vetoed_call_is_counted,
    a_refused_call_leaves_its_group_unmade,
    a_call_that_differs_or_is_missing_fails_its_group,
);

/// Enqueues a rank's calls in groups of `size`.
fn issue(
    backend: Backend,
    rank: &mut Communicator,
    calls: &[Call],
    size: usize,
) -> Result<(), Error> {
    let stream = backend.stream(rank.rank());
    // SAFETY: each test waits for its calls before it touches or frees their buffers.
    (calls.chunks(size)).try_for_each(|group| unsafe { rank.enqueue_group(group, stream) })
}

/// As [`issue`], into a graph. It also gives how many kernels that has.
fn capture(rank: &mut Communicator, calls: &[Call], size: usize) -> (CudaGraph, usize) {
    const EVENT_NODES: usize = 2;
    let graph = Capture::Strict.graph(rank.rank(), || issue(Backend::Gpu, rank, calls, size));
    let (graph, mut nodes) = (graph.unwrap(), 0);
    // SAFETY: the graph is alive, and only the count is asked for.
    unsafe { sys::cuGraphGetNodes(graph.cu_graph(), std::ptr::null_mut(), &mut nodes) }
        .result()
        .unwrap();
    (graph, nodes - EVENT_NODES)
}

/// Each local rank's calls for the trials, which are loaded.
fn load(team: &mut Team, trials: &[Trial]) -> Vec<Vec<Call>> {
    let addresses = team.load(trials);
    let calls_of = |rank: &Communicator| {
        let work = (trials.iter().zip(&addresses)).flat_map(|(it, &at)| it.work(rank.rank(), at));
        let call = |work| match work {
            Work::Call(call) => call,
            _ => panic!("the trials are collectives"),
        };
        work.map(call).collect()
    };
    team.ranks.iter().map(calls_of).collect()
}

/// Runs the cases in groups of `sizes[rank]`, with each rank once as the first to make them. On a GPU
/// a graph comes before that, whose kernels on each local rank are counted.
fn check(
    backend: Backend,
    team: &mut Team,
    setup: &Setup,
    cases: &[Case],
    sizes: [usize; RANKS],
) -> Vec<usize> {
    let trials = |round: u64| -> Vec<Trial> {
        let seeds = (round << 32..).zip(cases);
        seeds.map(|(seed, case)| case.trial(setup, seed)).collect()
    };
    let mut graphs = Vec::new();
    if backend == Backend::Gpu {
        let calls = load(team, &trials(0));
        for (rank, calls) in team.ranks.iter_mut().zip(&calls) {
            graphs.push(capture(rank, calls, sizes[rank.rank()]));
        }
    }
    for round in 0..RANKS {
        let trials = trials(round as u64);
        let calls = load(team, &trials);
        for turn in 0..calls.len() {
            let local = (round + turn) % calls.len();
            let rank = &mut team.ranks[local];
            issue(backend, rank, &calls[local], sizes[rank.rank()]).unwrap();
        }
        team.finish().unwrap();
        team.check(&trials).unwrap();
        if !graphs.is_empty() {
            team.load(&trials);
            graphs.iter().for_each(|(graph, _)| graph.launch().unwrap());
            team.finish().unwrap();
            team.check(&trials).unwrap();
        }
    }
    graphs.into_iter().map(|(_, kernels)| kernels).collect()
}

fn shuffled(scope: Scope, source: Source, protocol: Option<Protocol>) -> Setup {
    Setup {
        shuffle: Some(1),
        ..scope.setup(RANKS, source, protocol)
    }
}

fn mixed_calls_make_one_launch(scope: Scope) {
    let (setup, mut rng) = (shuffled(scope, Source::Any, None), Rng::with_seed(1));
    let largest = Case {
        data_type: DataType::I32,
        op: Op::Max,
        ..Case::new(Collective::Reduce, 700)
    };
    let kinds = [
        Case::new(Collective::AllReduce, 100),
        Case::new(Collective::AllGather, 1000),
        Case::new(Collective::AllReduce, 0),
        largest,
    ];
    // So many sizes do not fit into a short argument.
    let vary = |(number, case): (usize, &Case)| {
        let (count, root) = (
            case.count + number * usize::from(case.count > 0),
            number % RANKS,
        );
        Case {
            count,
            root,
            ..*case
        }
        .varied(&mut rng)
    };
    let mut cases: Vec<_> = kinds
        .iter()
        .cycle()
        .take(90)
        .enumerate()
        .map(vary)
        .collect();
    cases.insert(40, Case::new(Collective::AllReduce, 150_001));
    let mut team = Team::new(scope.backend, &setup);
    let kernels = check(
        scope.backend,
        &mut team,
        &setup,
        &cases,
        [usize::MAX; RANKS],
    );
    assert!(kernels.iter().all(|&count| count == 1), "{kernels:?}");
}

fn sums(count: usize) -> Vec<Case> {
    let mut rng = Rng::with_seed(2);
    let sum = |_| Case::new(Collective::AllReduce, rng.usize(1..6000)).varied(&mut rng);
    (0..count).map(sum).collect()
}

fn ranks_may_group_the_same_calls_differently(scope: Scope) {
    for &protocol in scope.protocols() {
        let mut setup = shuffled(scope, Source::BuiltIn(Algorithm::AllPairs), Some(protocol));
        // Narrowed calls then go round their FIFOs.
        setup.buffer_bytes = Some(4096);
        let mut team = Team::new(scope.backend, &setup);
        check(scope.backend, &mut team, &setup, &sums(70), [70, 1, 2, 9]);
    }
}

in_jobs!(ranks_may_group_the_same_calls_differently, Host:
    processes_may_group_differently_on_host_links on Host,
    processes_may_group_differently_on_mixed_links on Mixed,
);

in_jobs!(ranks_may_group_the_same_calls_differently, Gpu:
    #[ignore = "needs a GPU and MPS"]
    gpu_mps_processes_may_group_differently on Shared,
);

/// Each rank picks its own slots for the calls' inputs, outputs and scalars, so it alone sees its overlaps.
fn calls_that_overlap_on_any_rank_keep_their_order(scope: Scope) {
    const SLOTS: usize = 24;
    const COUNT: usize = 500;
    let (backend, mut rng) = (scope.backend, Rng::with_seed(3));
    let mut team = Team::new(backend, &shuffled(scope, Source::Any, None));
    let mut memory: Vec<u32> = (0..RANKS * SLOTS * COUNT).map(|_| rng.u32(..)).collect();
    let bytes_of = |words: &[u32]| {
        words
            .iter()
            .flat_map(|it| it.to_ne_bytes())
            .collect::<Vec<_>>()
    };
    let mut arena = Arena::new(backend, size_of_val(&memory[..]));
    arena.write(0, &bytes_of(&memory));
    let mut calls = vec![Vec::new(); RANKS];
    for _ in 0..100 {
        let mut sum = [0u32; COUNT];
        let picks = std::array::from_fn::<_, RANKS, _>(|rank| {
            let mut slots: Vec<_> = (0..SLOTS).map(|it| (rank * SLOTS + it) * COUNT).collect();
            rng.shuffle(&mut slots);
            [slots[0], slots[rng.usize(..2)], slots[2]]
        });
        for (calls, [input, output, scalar]) in calls.iter_mut().zip(picks) {
            for (sum, value) in sum.iter_mut().zip(&memory[input..]) {
                *sum = sum.wrapping_add(value.wrapping_mul(memory[scalar]));
            }
            calls.push(Call {
                input: arena.address(4 * input, 4 * COUNT),
                output: arena.address(4 * output, 4 * COUNT),
                op: ReduceOp::PreMulSumAt(arena.address(4 * scalar, 4)),
                ..Call::without_buffers(Collective::AllReduce, COUNT, DataType::U32)
            });
        }
        (picks.iter()).for_each(|it| memory[it[1]..][..COUNT].copy_from_slice(&sum));
    }
    // Products must not have decayed to zeros, which any order would give.
    assert!(memory.iter().filter(|&&word| word == 0).count() < memory.len() / 100);
    let (ranks, mut graphs) = (team.ranks.iter_mut().zip(&calls), Vec::new());
    for (rank, calls) in ranks {
        match backend {
            Backend::Host => issue(backend, rank, calls, usize::MAX).unwrap(),
            Backend::Gpu => graphs.push(capture(rank, calls, usize::MAX).0),
        }
    }
    graphs.iter().for_each(|graph| graph.launch().unwrap());
    team.finish().unwrap();
    assert!(arena.read(0, arena.bytes()) == bytes_of(&memory));
}

fn each_vetoed_call_is_counted(scope: Scope) {
    let setup = shuffled(
        scope,
        Source::BuiltIn(Algorithm::AllPairs),
        Some(Protocol::Direct),
    );
    let mut team = Team::new(scope.backend, &setup);
    team.ranks[2].allow_direct_access(false);
    let cases = sums(40);
    let graphs = check(scope.backend, &mut team, &setup, &cases, [40, 40, 3, 1]);
    let runs = RANKS * (1 + usize::from(!graphs.is_empty()));
    for rank in &team.ranks {
        assert_eq!(rank.staged_calls(), (runs * cases.len()) as u64);
    }
}

/// A team with loaded trials, and each rank's calls for them.
fn team_with_sums(scope: Scope, timeout: Option<Duration>) -> (Team, Vec<Trial>, Vec<Vec<Call>>) {
    let mut setup = shuffled(
        scope,
        Source::BuiltIn(Algorithm::AllPairs),
        Some(Protocol::Ll),
    );
    setup.timeout = timeout;
    let case = Case {
        placing: Placing::InPlace,
        ..Case::new(Collective::AllReduce, 1000)
    };
    let trials: Vec<_> = (0..64).map(|seed| case.trial(&setup, seed)).collect();
    let mut team = Team::new(scope.backend, &setup);
    let calls = load(&mut team, &trials);
    (team, trials, calls)
}

fn a_refused_call_leaves_its_group_unmade(scope: Scope) {
    let (mut team, trials, calls) = team_with_sums(scope, None);
    let mut invalid = calls[0].clone();
    invalid[5].output = 0;
    let refusal = issue(scope.backend, &mut team.ranks[0], &invalid, usize::MAX);
    assert!(
        matches!(refusal, Err(Error::InvalidArgument(_))),
        "{refusal:?}"
    );
    for (rank, calls) in team.ranks.iter_mut().zip(&calls) {
        issue(scope.backend, rank, calls, usize::MAX).unwrap();
    }
    team.finish().unwrap();
    team.check(&trials).unwrap();
}

fn a_call_that_differs_or_is_missing_fails_its_group(scope: Scope) {
    for (is_missing, words) in [(false, "collective 4"), (true, "rank 3 is at fault")] {
        let (mut team, trials, mut calls) = team_with_sums(scope, Some(Duration::from_millis(500)));
        match is_missing {
            true => calls[3].truncate(3),
            false => calls[3][3].count -= 1,
        }
        for (rank, calls) in team.ranks.iter_mut().zip(&calls) {
            let _ = issue(scope.backend, rank, calls, usize::MAX);
        }
        for rank in &mut team.ranks {
            let error = rank.synchronize().unwrap_err().to_string();
            assert!(
                error.contains(words) && error.contains("collective 4"),
                "{error}"
            );
        }
        team.check_bounds(&trials).unwrap();
    }
}
