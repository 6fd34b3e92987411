//! What large jobs do: each rank plans for itself alone, and built-ins are proved by their symmetry.
//! Most of these tests make small jobs count as large.

use fastrand::Rng;
use oxccl::algorithms::Algorithm;
use oxccl::{Collective, Communicator, DataType, Error, Protocol, UniqueId};
use oxccl_tests::{
    Backend, Case, Links, Op, Placing, Setup, Source, Team, as_job, built_in, built_ins,
    local_settings, own_rank, run_matrix, run_own_part,
};

use crate::processes::{assert_says, on_threads};

fn as_large(setup: Setup) -> Setup {
    Setup {
        is_large: true,
        ..setup
    }
}

/// A short call apart and a longer one in place, as averages. Those of narrow floats must
/// scale each input once, and are exact in any order only for a power of two.
fn cases(collective: Collective, ranks: usize, rng: &mut Rng) -> [Case; 2] {
    let counts = [rng.usize(1..40), 60_001 / collective.shares(ranks)];
    let mut placings = [Placing::Apart, Placing::InPlace].into_iter();
    counts.map(|count| Case {
        op: [Op::Sum, Op::Avg][usize::from(collective.has_operator())],
        data_type: match ranks.is_power_of_two() {
            true => DataType::Bf16,
            false => DataType::I32,
        },
        placing: placings.next().unwrap(),
        ..Case::new(collective, count).with_root(rng.usize(..ranks))
    })
}

/// Runs `cases` on CPU ranks in threads. Rank r is on node `nodes[r]`.
fn run_on_nodes(nodes: &[usize], setup: &Setup, cases: &[Case]) {
    let trials = Vec::from_iter((0..).zip(cases).map(|(seed, case)| case.trial(setup, seed)));
    let id = UniqueId::new(&local_settings()).unwrap();
    on_threads(0..setup.ranks, |rank| {
        let mut settings = setup.settings();
        Links::Tcp.apply(nodes[rank], &mut settings);
        settings.timeout = 4 * local_settings().timeout;
        let mut rank = Communicator::join_host(&id, rank, setup.ranks, &settings).unwrap();
        for case in cases {
            let choice = rank.explain(&case.call(0)).unwrap();
            assert!(setup.agrees_with(&choice), "{setup}: {choice:?}");
        }
        run_own_part(&mut rank, trials.clone()).unwrap();
    });
}

fn cases_of(algorithm: Algorithm, ranks: usize, rng: &mut Rng) -> Vec<Case> {
    let served = built_ins().filter(|it| it.0 == algorithm);
    served.flat_map(|it| cases(it.1, ranks, rng)).collect()
}

#[test]
fn every_built_in_is_right_on_equal_and_unequal_nodes() {
    let mut rng = Rng::with_seed(1);
    for (nodes, protocol, literal) in [
        (&[0, 1, 2, 0, 1, 2, 0, 1, 2][..], Protocol::Simple, false),
        (&[0, 1, 2, 3, 0, 1, 2, 3], Protocol::Direct, false),
        (&[0, 0, 1, 1, 1, 1], Protocol::Ll, false),
        (&[0, 0, 1, 1, 1, 1], Protocol::Direct, false),
        (&[0, 1, 1, 2, 1], Protocol::Simple, true),
    ] {
        for algorithm in Algorithm::ALL {
            let mut setup = as_large(Setup::forced(nodes.len(), algorithm, protocol));
            setup.literal = literal;
            let cases = cases_of(algorithm, nodes.len(), &mut rng);
            run_on_nodes(nodes, &setup, &cases);
        }
    }
}

#[test]
fn a_loaded_schedule_is_right() {
    let schedule = built_in(Algorithm::Ring, Collective::AllReduce, 6, 0);
    let setup = as_large(Setup::of_schedule("ring", &schedule, None));
    let cases = cases(Collective::AllReduce, 6, &mut Rng::with_seed(2));
    run_on_nodes(&[0, 0, 1, 1, 2, 2], &setup, &cases);
}

#[test]
#[ignore = "takes hundreds of threads"]
fn a_job_of_132_ranks_is_right() {
    let nodes = Vec::from_iter((0..132).map(|rank| rank / 2));
    let setup = Setup::new(nodes.len(), Source::BuiltIn(Algorithm::Hierarchical), None);
    // Each rank has a copy of all ranks' buffers, so those are short.
    let served = built_ins().filter(|it| it.0 == Algorithm::Hierarchical);
    let case = |(_, it): (_, Collective)| Case::new(it, 600 / it.shares(nodes.len())).with_root(77);
    let cases = Vec::from_iter(served.map(case));
    run_on_nodes(&nodes, &setup, &cases);
}

#[test]
fn too_many_ranks_are_refused_before_any_peer_comes() {
    let settings = local_settings();
    let id = UniqueId::new(&settings).unwrap();
    let joined = Communicator::join_host(&id, 0, 8193, &settings);
    assert_says(joined, "1 to 8192 ranks, not 8193");
    let made = Communicator::on_host(513, &settings);
    assert_says(made, "at most 512 ranks on one node, not 513");
}

/// Two nodes of three ranks, with a process for each.
fn on_two_nodes(algorithm: Algorithm, protocol: Option<Protocol>) -> Setup {
    Setup {
        links: Some(Links::Mixed),
        ..as_large(Setup::new(6, Source::BuiltIn(algorithm), protocol))
    }
}

fn conform(backend: Backend) {
    let mut rng = Rng::with_seed(4);
    let mut row = |algorithm, protocol| {
        let cases = cases_of(algorithm, 6, &mut rng);
        (on_two_nodes(algorithm, Some(protocol)), cases)
    };
    let rows = [
        row(Algorithm::Ring, Protocol::Simple),
        row(Algorithm::Hierarchical, Protocol::Ll),
    ];
    run_matrix(backend, &rows);
}

/// Rank 5 has no link with ranks 0 and 2, so its tables know rank 3 by another number.
fn time_out(backend: Backend) {
    let mut setup = on_two_nodes(Algorithm::Ring, None);
    if own_rank() == Some(5) {
        setup = setup.with_timeout_ms(2000);
    }
    let mut team = Team::new(backend, &setup);
    if own_rank() == Some(5) {
        let case = Case::new(Collective::Broadcast, 1).with_root(3);
        team.start(&[case.trial(&setup, 1)], &[0]).unwrap();
        let error = team.finish().unwrap_err();
        let is_named = matches!(
            error,
            Error::Timeout {
                rank: 5,
                peer: 3,
                ..
            }
        );
        assert!(is_named, "{error}");
    }
    team.await_the_other_processes();
}

fn in_processes(backend: Backend) {
    as_job(6, || {
        conform(backend);
        time_out(backend);
    });
}

#[test]
fn processes_conform_and_name_a_late_peer() {
    in_processes(Backend::Host);
}

#[test]
#[ignore = "needs a GPU and MPS"]
fn gpu_mps_processes_conform_and_name_a_late_peer() {
    in_processes(Backend::Gpu);
}
