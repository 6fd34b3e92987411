//! All-reduce with a residual and RMSNorm, against the definition in float64.

use std::slice;
use std::sync::Arc;

use fastrand::Rng;
use oxccl::algorithms::{Algorithm, Verified, verify};
use oxccl::tools::{self, Variant};
use oxccl::{
    Call, Collective, DataType, Error, Fusion, Kernels, Protocol, RmsNorm, Scaling, Unfused,
};
use oxccl_tests::{
    Backend, NormCase, Scope, Setup, Source, Team, await_failure, base_settings, built_in,
    parallel_map, random,
};

on_both_backends!(
    the_rows_of_models,
    other_types_and_odd_rows_run_behind,
    every_protocol_and_a_users_schedule,
    tiles_of_each_length_and_a_peers_veto,
    a_rows_bits_depend_on_neither_batch_nor_kernel,
    explain_says_why_a_norm_runs_behind,
    wrong_arguments_are_refused,
    ranks_that_disagree_on_the_norm_fail,
);

in_jobs!(between_processes, Host: mixed_links_normalise on Mixed);
in_jobs!(between_processes, Gpu:
    #[ignore = "needs a GPU and MPS"]
    gpu_mps_mixed_links_normalise on Mixed,
);

/// A fused kernel: its schedule, protocol, type and row length.
pub type Fused<'a> = (&'a Verified, Protocol, DataType, usize);

/// Fills the cache with `kernels` side by side, so that a test does not hold the GPU while they compile.
pub fn compile_ahead(backend: Backend, kernels: &[Fused], has_stages: bool) {
    let Some(stream) = backend.streams().first() else {
        return;
    };
    let (major, minor) = stream.context().compute_capability().unwrap();
    parallel_map(kernels, |_, &(schedule, protocol, data_type, length)| {
        let variant = Variant {
            protocol: Some(protocol),
            data_type,
            norm: Some(length),
            has_stages,
            ..Variant::default()
        };
        let source = tools::emit(schedule, variant);
        base_settings()
            .compiler()
            .cubin(&source, (10 * major + minor) as u32)
            .unwrap();
    });
}

/// As [`compile_ahead`], for what four ranks choose by themselves.
pub fn compile_usual(backend: Backend, data_type: DataType, lengths: &[usize]) {
    let schedule = built_in(Algorithm::AllPairs, Collective::AllReduce, 4, 0);
    let both =
        |&length| [Protocol::Ll, Protocol::Direct].map(|it| (&*schedule, it, data_type, length));
    compile_ahead(
        backend,
        &Vec::from_iter(lengths.iter().flat_map(both)),
        false,
    );
}

/// Runs the cases back to back, and gives the first rank's results of each.
pub fn run(backend: Backend, team: &mut Team, cases: &[NormCase]) -> Vec<Vec<f64>> {
    let memory = Vec::from_iter(cases.iter().map(|case| case.load(backend, team)));
    for (case, arenas) in cases.iter().zip(&memory) {
        for (rank, arena) in team.ranks.iter_mut().zip(arenas) {
            let (call, norm) = case.arguments(rank.rank(), arena);
            rank.prepare_norm(&call, &norm).unwrap();
        }
    }
    for (case, arenas) in cases.iter().zip(&memory) {
        for index in 0..team.ranks.len() {
            // SAFETY: the memory is loaded, and outlives the wait below.
            unsafe { case.issue(backend, team, index, arenas) }.unwrap();
        }
    }
    team.finish().unwrap();
    team.await_the_other_processes();
    let check = |(case, arenas): (&NormCase, &Vec<_>)| {
        let (call, norm) = case.arguments(team.ranks[0].rank(), &arenas[0]);
        let choice = team.ranks[0].explain_norm(&call, &norm).unwrap();
        (case.check(team, arenas)).unwrap_or_else(|fault| panic!("{fault}: {choice:?}"))
    };
    cases.iter().zip(&memory).map(check).collect()
}

/// A case for each number of rows and each length.
pub fn varied(rows: &[u64], lengths: &[usize]) -> Vec<NormCase> {
    let mut random = Rng::with_seed(1);
    let shapes = (lengths.iter()).flat_map(|&length| rows.iter().map(move |&it| (it, length)));
    Vec::from_iter(shapes.map(|(rows, length)| NormCase::new(rows, length).varied(&mut random)))
}

fn the_rows_of_models(scope: Scope) {
    compile_usual(scope.backend, DataType::Bf16, &[8192, 18432]);
    let mut team = Team::new(scope.backend, &scope.setup(4, Source::Any, None));
    let mut cases = varied(&[2, 17], &[2880, 4096, 5120, 7168, 8192, 16384, 18432]);
    cases.extend(varied(&[3, 150], &[128, 896, 1536]));
    run(scope.backend, &mut team, &cases);
    assert!(team.ranks.iter().all(|rank| rank.general_calls() == 0));
}

fn other_types_and_odd_rows_run_behind(scope: Scope) {
    let setup = Setup {
        kernels: Kernels::General,
        ..Setup::new(2, Source::Any, None)
    };
    let mut cases = Vec::new();
    for data_type in [DataType::F16, DataType::Bf16, DataType::F32] {
        for case in varied(&[3], &[1, 8, 100, 1001, 2880, 32768]) {
            cases.extend([false, true].map(|is_unaligned| NormCase {
                data_type,
                is_unaligned,
                ..case.clone()
            }));
        }
    }
    run(scope.backend, &mut Team::new(scope.backend, &setup), &cases);
}

fn every_protocol_and_a_users_schedule(scope: Scope) {
    let own = Arc::new(verify(random::schedule(Collective::AllReduce, 3, 6, 5)).unwrap());
    let mut cases = varied(&[1, 3, 41], &[2880]);
    cases.push(NormCase {
        is_unaligned: true,
        ..cases[2].clone()
    });
    cases.push(NormCase {
        has_unaligned_weights: true,
        ..cases[1].clone()
    });
    let setups = Protocol::ALL.map(|it| Setup::of_schedule("own", &own, Some(it)));
    let others = [
        Setup::forced(2, Algorithm::OneShot, Protocol::Direct),
        Setup::new(1, Source::Any, Some(Protocol::Ll)),
    ];
    let [pair, alone] = [2, 1].map(|it| built_in(Algorithm::OneShot, Collective::AllReduce, it, 0));
    let kernels = Protocol::ALL
        .map(|it| (&*own, it))
        .into_iter()
        .chain([(&*pair, Protocol::Direct), (&*alone, Protocol::Ll)]);
    compile_ahead(
        scope.backend,
        &Vec::from_iter(kernels.map(|it| (it.0, it.1, DataType::Bf16, 2880))),
        false,
    );
    for setup in setups.iter().chain(&others) {
        run(scope.backend, &mut Team::new(scope.backend, setup), &cases);
    }
}

/// On two blocks these calls have tiles of 1, 2 and 4 packs for each thread, then whole rows, then neither.
/// Each must vacate the partials of the one before, whose segments are longer or shorter.
fn tiles_of_each_length_and_a_peers_veto(scope: Scope) {
    let schedule = built_in(Algorithm::AllPairs, Collective::AllReduce, 8, 0);
    let protocols = [Protocol::Ll, Protocol::Direct];
    let kernels = protocols.map(|it| (&*schedule, it, DataType::Bf16, 8192));
    compile_ahead(scope.backend, &kernels, false);
    let mut cases = varied(&[1, 2, 4, 3, 16, 9], &[8192, 2888]);
    cases.extend(varied(&[1, 90, 230], &[136]));
    for protocol in protocols {
        let setup = Setup {
            blocks: Some(2),
            ..Setup::forced(8, Algorithm::AllPairs, protocol)
        };
        let mut team = Team::new(scope.backend, &setup);
        for denied in [Some(2), None] {
            (team.ranks.iter_mut())
                .for_each(|it| it.allow_direct_access(Some(it.rank()) != denied));
            run(scope.backend, &mut team, &cases);
        }
    }
}

fn between_processes(scope: Scope) {
    let setup = scope.setup(4, Source::Any, Some(Protocol::Simple));
    let mut team = Team::new(scope.backend, &setup);
    run(scope.backend, &mut team, &varied(&[1, 19], &[5120]));
}

/// Float32 shows any change in the order of additions. The CPU has the same bits too.
fn a_rows_bits_depend_on_neither_batch_nor_kernel(scope: Scope) {
    const ROWS: [u64; 4] = [1000, 1002, 1003, 1004];
    compile_usual(scope.backend, DataType::F32, &[2880]);
    let batch = |length, rows: &[u64]| NormCase {
        data_type: DataType::F32,
        rows: rows.to_vec(),
        is_exact: false,
        ..NormCase::new(0, length)
    };
    let general = Setup {
        kernels: Kernels::General,
        ..Setup::new(4, Source::Any, None)
    };
    let setups = [Protocol::Ll, Protocol::Direct].map(|it| Setup::new(4, Source::Any, Some(it)));
    for length in [360, 2880] {
        let alone = ROWS.map(|row| batch(length, &[row]));
        let expected = run(
            Backend::Host,
            &mut Team::new(Backend::Host, &general),
            &alone,
        )
        .concat();
        let others = [0, 1, 13, 70];
        let batches = others.map(|it| {
            batch(
                length,
                &Vec::from_iter((0..it).chain(ROWS).chain(0..it / 2)),
            )
        });
        for setup in setups.iter().chain([&general]) {
            let results = run(
                scope.backend,
                &mut Team::new(scope.backend, setup),
                &batches,
            );
            for (results, others) in results.iter().zip(others) {
                let same = &results[others as usize * length..][..expected.len()];
                assert!(
                    same == expected,
                    "{setup}: rows of {length} behind {others}"
                );
            }
        }
    }
}

fn explain_says_why_a_norm_runs_behind(scope: Scope) {
    let fusion = |setup: &Setup, rows: usize, length: usize, weight| {
        let call = Call::without_buffers(Collective::AllReduce, rows * length, DataType::Bf16);
        let rank = &Team::new(scope.backend, setup).ranks[0];
        let (plain, mut choice) = (
            rank.explain(&call),
            rank.explain_norm(&call, &RmsNorm::new(length, weight, 0.0))
                .unwrap(),
        );
        let fusion = choice.norm.take();
        assert_eq!(choice, plain.unwrap());
        fusion
    };
    let usual = Setup::new(2, Source::Any, None);
    let general = Setup {
        kernels: Kernels::General,
        ..usual.clone()
    };
    assert_eq!(fusion(&usual, 3, 20480, 16), Some(Fusion::Fused));
    assert_eq!(fusion(&usual, 0, 8192, 16), None);
    for (setup, rows, length, weight, reason) in [
        (&usual, 3, 20488, 16, Unfused::LongRows),
        (&usual, 3, 4100, 16, Unfused::RaggedRows),
        (&usual, 4096, 8192, 16, Unfused::LongCall),
        (&usual, 3, 8192, 18, Unfused::Unaligned),
        (&general, 3, 8192, 16, Unfused::Settings),
    ] {
        assert_eq!(
            fusion(setup, rows, length, weight),
            Some(Fusion::Behind(reason))
        );
    }
}

/// Refusals do not count as calls.
fn wrong_arguments_are_refused(scope: Scope) {
    let case = NormCase {
        scaling: Some(Scaling::Dynamic),
        ..NormCase::new(4, 64)
    };
    let setup = Setup {
        kernels: Kernels::General,
        ..Setup::new(2, Source::Any, None)
    };
    let mut team = Team::new(scope.backend, &setup);
    let arenas = case.load(scope.backend, &team);
    type Damage = fn(&mut Call, &mut RmsNorm);
    let damages: [(Damage, &str); 12] = [
        (
            |call, _| call.collective = Collective::AllGather,
            "only all_reduce",
        ),
        (
            |call, _| call.data_type = DataType::I32,
            "not of 64 x int32",
        ),
        (|_, norm| norm.row_length = 0, "not of 0 x"),
        (
            |_, norm| norm.row_length = usize::MAX,
            "rows of 1 to 1048575",
        ),
        (|_, norm| norm.row_length = 60, "not whole rows of 60"),
        (|_, norm| norm.epsilon = f32::NAN, "finite epsilon"),
        (
            |_, norm| norm.weight = 0,
            "weight of 128 bytes cannot be at 0x0",
        ),
        (
            |call, norm| norm.weight = call.output + 384,
            "and the weight",
        ),
        (
            |call, norm| norm.residual = Some(call.output),
            "and the residual",
        ),
        (
            |_, norm| norm.residual_out = norm.residual.map(|it| it + 16),
            "and the new residual",
        ),
        (
            |call, norm| (call.output, norm.residual_out) = (call.input, Some(call.input)),
            "and the new residual",
        ),
        (
            |_, norm| norm.fp8.as_mut().unwrap().scales += 2,
            "scale cannot be at",
        ),
    ];
    for (damage, words) in damages {
        let (mut call, mut norm) = case.arguments(0, &arenas[0]);
        damage(&mut call, &mut norm);
        // SAFETY: the call is refused.
        let outcome = unsafe { team.ranks[0].enqueue_norm(&call, &norm, scope.backend.stream(0)) };
        let says = matches!(&outcome, Err(Error::InvalidArgument(text)) if text.contains(words));
        assert!(says, "{words}: {outcome:?}");
    }
    run(scope.backend, &mut team, slice::from_ref(&case));
}

fn ranks_that_disagree_on_the_norm_fail(scope: Scope) {
    let (backend, case) = (scope.backend, NormCase::new(2, 70000));
    let setup = Setup {
        kernels: Kernels::General,
        ..Setup::new(2, Source::Any, None)
    };
    for (length, words) in [(Some(4000), "rows of 4000)"), (None, "bfloat16, sum)")] {
        let mut team = Team::new(backend, &setup);
        let arenas = case.load(backend, &team);
        let (call, norm) = case.arguments(1, &arenas[1]);
        // SAFETY: the memory is loaded, and outlives the wait below.
        let _ = unsafe {
            case.issue(backend, &mut team, 0, &arenas).unwrap();
            let (rank, stream) = (&mut team.ranks[1], backend.stream(1));
            match length {
                Some(row_length) => {
                    rank.enqueue_norm(&call, &RmsNorm { row_length, ..norm }, stream)
                }
                None => rank.enqueue(&call, stream),
            }
        };
        assert!(team.finish().is_err());
        for error in team.ranks.iter().map(await_failure) {
            let (is_mismatch, text) = (matches!(error, Error::Mismatch { .. }), error.to_string());
            assert!(
                is_mismatch && text.contains(words) && text.contains("normalising rows of 70000"),
                "{text}"
            );
        }
    }
}
