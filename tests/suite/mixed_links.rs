//! Calls that cross a network, with each protocol within the nodes.

use std::sync::{Arc, Barrier};

use fastrand::Rng;
use oxccl::algorithms::{Algorithm, Builder, Chunk, verify};
use oxccl::{Allowed, Collective, Communicator, Family, Kernels, Protocol, UniqueId};
use oxccl_tests::{
    Backend, Case, Failures, Links, Scope, Setup, Source, Team, Trial, local_settings, own_rank,
    random, run_matrix, run_own_part,
};

use crate::conformance::row;
use crate::corpus::case_for;
use crate::processes::on_threads;

in_jobs!(each_protocol_conforms, Host: each_protocol_conforms_in_processes on Mixed);
in_jobs!(each_protocol_conforms, Gpu:
    #[ignore = "needs a GPU and MPS"]
    gpu_mps_each_protocol_conforms on Mixed,
);

in_jobs!(short_kernels_conform_beside_general_ones, Gpu:
    #[ignore = "needs a GPU and MPS"]
    gpu_mps_short_kernels_conform_beside_general_ones on Mixed,
);

/// The counts are aligned and fit a short kernel, with one block or with several, of which some have no data.
fn short_kernels_conform_beside_general_ones(scope: Scope) {
    let mut rng = Rng::with_seed(4);
    let rows = [
        Algorithm::Ring,
        Algorithm::AllPairs,
        Algorithm::Hierarchical,
    ]
    .map(|algorithm| {
        let setup = scope.setup(4, Source::BuiltIn(algorithm), Some(Protocol::Ll));
        let (setup, mut cases) = row(setup, &[32, 1056, 12_320], &mut rng);
        cases.iter_mut().for_each(|case| case.shifted = false);
        (setup, cases)
    });
    run_matrix(scope.backend, &rows);
}

/// Short and long calls alternate, so they take slots in every way. The counters start where LL wipes
/// its flags, and in a second round one node vetoes direct access.
fn each_protocol_conforms(scope: Scope) {
    let (mut rng, mut failures) = (Rng::with_seed(1), Failures::default());
    let protocols = match scope.backend {
        Backend::Gpu => &[Protocol::Ll, Protocol::Ll128, Protocol::Direct][..],
        Backend::Host => &[Protocol::Ll, Protocol::Ll128],
    };
    for &protocol in protocols {
        for (algorithm, kernels, buffer_bytes) in [
            (Algorithm::Ring, Kernels::General, Some(8192)),
            (Algorithm::Hierarchical, Kernels::Specialised, None),
        ] {
            let setup = Setup {
                kernels,
                buffer_bytes,
                ..scope.setup(4, Source::BuiltIn(algorithm), Some(protocol))
            };
            let row = row(setup, &[1, 70_001, 57, 4099, 3], &mut rng);
            if kernels == Kernels::Specialised {
                scope.backend.compile_ahead(std::slice::from_ref(&row));
            }
            let (setup, cases) = row;
            let mut team = Team::new(scope.backend, &setup);
            let choice = team.ranks[0].explain(&cases[0].call(0)).unwrap();
            assert_eq!(choice.protocol, protocol);
            team.ranks[0].advance_counters((1 << 19) - 3).unwrap();
            team.await_the_other_processes();
            for denied in [None, Some(1)] {
                team.ranks[0].allow_direct_access(own_rank() != denied);
                let trials = cases.iter().map(|case| case.trial(&setup, rng.u64(..)));
                failures.note(team.run(&trials.collect::<Vec<_>>()));
            }
        }
    }
    failures.finish();
}

/// Runs `part` for each rank of `setup` on a thread of its own. Odd and even ranks are a node each.
fn on_two_nodes(setup: &Setup, part: impl Fn(Communicator) + Sync) {
    let id = UniqueId::new(&local_settings()).unwrap();
    on_threads(0..setup.ranks, |rank| {
        let mut settings = setup.settings();
        settings.timeout = local_settings().timeout;
        Links::Mixed.apply(rank, &mut settings);
        part(Communicator::join_host(&id, rank, setup.ranks, &settings).unwrap());
    });
}

#[test]
fn a_node_that_vetoes_direct_access_leaves_it_to_the_others() {
    let mut rng = Rng::with_seed(2);
    for algorithm in Algorithm::ALL {
        let mut setup = Setup::forced(5, algorithm, Protocol::Direct);
        (setup.links, setup.buffer_bytes) = (Some(Links::Mixed), Some(8192));
        let collective = [Collective::AllReduce, Collective::AllGather][rng.usize(..2)];
        let collective = Some(collective).filter(|&it| algorithm.serves(it));
        let cases =
            [3, 50_001].map(|count| Case::new(collective.unwrap_or(Collective::AllReduce), count));
        let trials = cases.map(|case| case.trial(&setup, rng.u64(..)));
        on_two_nodes(&setup, |mut rank| {
            let choice = rank.explain(&cases[0].call(rank.rank())).unwrap();
            assert_eq!(choice.protocol, Protocol::Direct);
            for denied in [None, Some(1), Some(4)] {
                rank.allow_direct_access(Some(rank.rank()) != denied);
                let before = rank.staged_calls();
                run_own_part(&mut rank, trials.to_vec()).unwrap();
                let is_vetoed = denied.is_some_and(|it| it % 2 == rank.rank() % 2);
                assert_eq!(rank.staged_calls() - before, 2 * u64::from(is_vetoed));
            }
        });
    }
}

/// The blocks of all nodes must count the same ticks, whichever node would veto.
#[test]
fn a_schedule_that_stays_within_the_nodes_leaves_them_in_step() {
    let mut builder = Builder::new(4);
    (0..4).for_each(|rank| builder.copy(Chunk::input(rank, 0), Chunk::output(rank ^ 2, 0)));
    let schedule = Arc::new(builder.build("swap", Collective::Custom, 1).unwrap());
    let setup = Setup::of_schedule("swap", &schedule, Some(Protocol::Direct));
    let built_in = Setup::forced(4, Algorithm::Ring, Protocol::Direct);
    // A drift of a tick or two can pass unnoticed.
    let mut trials = vec![case_for(&schedule, 1000).trial(&setup, 1); 8];
    trials.push(Case::new(Collective::AllReduce, 1000).trial(&built_in, 2));
    let id = UniqueId::new(&local_settings()).unwrap();
    on_threads(0..4, |rank| {
        let mut settings = setup.settings();
        settings.algorithms = Allowed::only(&[Family::Msccl, Family::BuiltIn(Algorithm::Ring)]);
        settings.timeout = local_settings().timeout;
        Links::Mixed.apply(rank, &mut settings);
        let mut rank = Communicator::join_host(&id, rank, 4, &settings).unwrap();
        rank.allow_direct_access(rank.rank() != 1);
        run_own_part(&mut rank, trials.clone()).unwrap();
    });
}

#[test]
fn random_schedules_are_right_with_any_protocol_placement_and_veto() {
    let mut rng = Rng::with_seed(3);
    for seed in 0..48 {
        let (collective, ranks) = (rng.choice(Collective::ALL).unwrap(), rng.u32(3..=5));
        let schedule = random::schedule(collective, ranks, rng.u32(1..=4), seed);
        let schedule = Arc::new(verify(schedule).unwrap());
        let setup = Setup {
            buffer_bytes: rng.bool().then_some(1),
            blocks: Some(rng.u32(1..=3)),
            ..Setup::of_schedule("random", &schedule, Some(Protocol::ALL[seed as usize % 4]))
        };
        let trials = [1..20, 400..6000, 20..400].map(|counts| {
            let case = case_for(&schedule, rng.usize(counts)).varied(&mut rng);
            case.trial(&setup, seed)
        });
        let denied = rng.usize(..2 * setup.ranks);
        on_two_nodes(&setup, |mut rank| {
            rank.shuffle_blocks(seed + rank.rank() as u64);
            rank.allow_direct_access(rank.rank() != denied);
            run_own_part(&mut rank, trials.to_vec()).unwrap();
        });
    }
}

#[test]
fn eight_short_calls_leave_before_their_receiver_has_made_one() {
    let setup = Setup::new(2, Source::Any, None);
    let trial = |seed| Case::new(Collective::Broadcast, 100).trial(&setup, seed);
    let [early, late] = [0..8, 8..30].map(|seeds| seeds.map(trial).collect::<Vec<Trial>>());
    let sent = Barrier::new(2);
    on_two_nodes(&setup, |mut rank| {
        if rank.rank() == 1 {
            sent.wait();
        }
        let outcome = run_own_part(&mut rank, early.clone());
        if rank.rank() == 0 {
            sent.wait();
        }
        outcome.and(run_own_part(&mut rank, late.clone())).unwrap();
    });
}

#[test]
fn a_presets_buffer_size_is_shared_among_a_links_blocks() {
    let bytes = [None, Some(8 << 20)].map(|buffer_bytes| {
        let setup = Setup {
            buffer_bytes,
            ..Setup::new(2, Source::Any, None)
        };
        let trial = Case::new(Collective::AllReduce, 100).trial(&setup, 1);
        let held = std::sync::OnceLock::new();
        on_two_nodes(&setup, |mut rank| {
            run_own_part(&mut rank, vec![trial.clone()]).unwrap();
            held.get_or_init(|| rank.memory_bytes());
        });
        held.into_inner().unwrap()
    });
    // Three links have 8 MiB of Simple FIFOs each: the rank's own, and the two with its peer. Those
    // two also have 4 MiB of rings each.
    assert!(bytes[0] < bytes[1] && bytes[1] < 36 << 20, "{bytes:?}");
}
