//! What only a GPU shows of a norm: graphs, first uses, failed calls and cudarc's slices.

use std::time::Duration;
use std::{slice, thread};

use half::bf16;
use oxccl::algorithms::Algorithm;
use oxccl::cudarc::driver::sys;
use oxccl::{Collective, Communicator, Data, DataType, Kernels, Norm, Protocol, Quantized};
use oxccl_tests::{
    Backend, Capture, ForeignKernel, NormCase, Setup, Sharing, Source, Team, await_failure,
    built_in,
};

use crate::norm::{compile_ahead, compile_usual, run, varied};
use crate::processes::assert_says;

const GPU: Backend = Backend::Gpu;
/// So many rows of 8,192 are normalised in tiles, and so many by teams.
const ROWS: [u64; 2] = [2, 70];

#[test]
#[ignore = "needs a GPU"]
fn graphs_replay_on_new_data() {
    compile_usual(GPU, DataType::Bf16, &[8192]);
    let mut team = Team::new(GPU, &Setup::new(4, Source::Any, None));
    let mut cases = Vec::from_iter(ROWS.repeat(2).into_iter().map(|rows| NormCase {
        sharing: Sharing::InPlace,
        ..NormCase::new(rows, 8192)
    }));
    let mut memory = Vec::from_iter(cases.iter().map(|case| case.load(GPU, &team)));
    let capture = |rank| {
        let mut all = cases.iter().zip(&memory);
        // SAFETY: the memory is loaded, and outlives the graphs.
        let issue =
            || all.try_for_each(|(case, it)| unsafe { case.issue(GPU, &mut team, rank, it) });
        Capture::Strict.graph(rank, issue).unwrap()
    };
    let graphs = Vec::from_iter((0..4).map(capture));
    for _ in 0..2 {
        graphs.iter().for_each(|graph| graph.launch().unwrap());
        team.finish().unwrap();
        for (case, arenas) in cases.iter_mut().zip(&mut memory) {
            case.check(&team, arenas).unwrap();
            case.rows.iter_mut().for_each(|seed| *seed += 100);
            (arenas.iter_mut().enumerate()).for_each(|(rank, it)| case.reload(rank, it));
        }
    }
}

/// Rows cross the ends of the slices, but for the last call's. In the second, only the even ranks fuse.
/// Stages begin above half of a rank's part of the cache: 3 MiB for 8 ranks on an H100.
#[test]
#[ignore = "needs a GPU"]
fn calls_that_overflow_the_cache_go_in_stages() {
    let schedule = built_in(Algorithm::AllPairs, Collective::AllReduce, 8, 0);
    compile_ahead(
        GPU,
        &[(&*schedule, Protocol::Direct, DataType::Bf16, 2880)],
        true,
    );
    let mut cases = varied(&[997, 997], &[2880]);
    cases[1].has_unaligned_weights = true;
    cases.extend(varied(&[384], &[8192]));
    let setup = Setup {
        blocks: Some(4),
        ..Setup::new(8, Source::Any, Some(Protocol::Direct))
    };
    run(GPU, &mut Team::new(GPU, &setup), &cases);
}

/// Another library's kernel leaves two SMs, and waits for the call.
#[test]
#[ignore = "needs a GPU"]
fn a_call_that_gets_too_few_sms_says_so() {
    GPU.in_new_process(|| {
        let setup = Setup::new(1, Source::Any, Some(Protocol::Ll));
        let (mut team, mut settings) = (Team::new(GPU, &setup), setup.settings());
        (settings.min_blocks, settings.timeout) = (Some(16), Duration::from_secs(2));
        let context = GPU.streams()[0].context();
        team.ranks = Communicator::on_gpus(slice::from_ref(context), &settings).unwrap();
        let (case, foreign) = (NormCase::new(ROWS[1], 8192), ForeignKernel::load());
        run(GPU, &mut team, slice::from_ref(&case));
        let memory = case.load(GPU, &team);
        let sms =
            context.attribute(sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
        foreign.start_blocks(sms.unwrap() as u32 - 2, 1024);
        thread::sleep(Duration::from_millis(100));
        // SAFETY: the memory is loaded, and outlives the wait below.
        unsafe { case.issue(GPU, &mut team, 0, &memory) }.unwrap();
        assert_says(team.ranks[0].synchronize(), "for free SMs");
        assert!(foreign.was_still_waiting());
    });
}

/// No other test has the later calls' kernels, which rank 0 needs while its first call waits.
#[test]
#[ignore = "needs a GPU"]
fn a_first_use_waits_for_no_kernel() {
    let setup = Setup {
        kernels: Kernels::Auto,
        ..Setup::new(4, Source::Any, None)
    };
    let mut team = Team::new(GPU, &setup);
    let mut cases = [(1, 8192), (2, 18432), (30, 18432)].map(|it| NormCase::new(it.0, it.1));
    (cases[1].data_type, cases[2].data_type) = (DataType::F16, DataType::F16);
    let memory = cases.each_ref().map(|case| case.load(GPU, &team));
    for rank in 0..4 {
        for (case, arenas) in cases.iter().zip(&memory) {
            // SAFETY: the memory is loaded, and outlives the wait below.
            unsafe { case.issue(GPU, &mut team, rank, arenas) }.unwrap();
        }
    }
    team.finish().unwrap();
    assert!(team.ranks[0].general_calls() >= 2);
    for (case, arenas) in cases.iter().zip(&memory) {
        case.check(&team, arenas).unwrap();
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_failed_call_blocks_its_stream_until_it_is_released() {
    compile_usual(GPU, DataType::Bf16, &[8192]);
    for (rows, kernels) in [
        (ROWS[0], Kernels::Specialised),
        (ROWS[1], Kernels::Specialised),
        (ROWS[0], Kernels::General),
    ] {
        let setup = Setup {
            kernels,
            ..Setup::new(4, Source::Any, None).with_timeout_ms(500)
        };
        let (mut team, case) = (Team::new(GPU, &setup), NormCase::new(rows, 8192));
        run(GPU, &mut team, slice::from_ref(&case));
        let arenas = case.load(GPU, &team);
        for rank in [0, 1, 2, 0] {
            // SAFETY: the memory is loaded, and outlives the wait below.
            unsafe { case.issue(GPU, &mut team, rank, &arenas) }.unwrap();
        }
        let error = await_failure(&team.ranks[0]).to_string();
        assert!(error.contains("rank 3"), "{error}");
        thread::sleep(Duration::from_millis(200));
        // SAFETY: the backend's streams last.
        let states = [0, 1, 2].map(|it| unsafe { sys::cuStreamQuery(GPU.stream(it)) });
        assert_eq!(states, [sys::CUresult::CUDA_ERROR_NOT_READY; 3]);
        assert!(team.finish().is_err());
    }
}

#[test]
#[ignore = "needs a GPU"]
fn slices_give_the_lengths() {
    let setup = Setup {
        kernels: Kernels::General,
        ..Setup::new(1, Source::Any, None)
    };
    let (mut team, stream) = (Team::new(GPU, &setup), &GPU.streams()[0]);
    let filled = |value: f32, count| {
        stream
            .clone_htod(&vec![bf16::from_f32(value); count])
            .unwrap()
    };
    let (mut hidden, mut residual, weight) = (filled(1.0, 64), filled(3.0, 64), filled(0.5, 32));
    let mut fp8 = stream.clone_htod(&[Default::default(); 64]).unwrap();
    let mut scales = stream.clone_htod(&[0f32; 2]).unwrap();
    for rows in [1, 2] {
        let norm = Norm {
            weight: weight.as_view(),
            weight_bias: 3.0,
            epsilon: 0.0,
            residual: Some(Data::InPlace(residual.as_view_mut())),
            fp8: Some(Quantized::Dynamic(
                fp8.as_view_mut(),
                scales.slice_mut(..rows),
            )),
        };
        let outcome =
            team.ranks[0].all_reduce_norm(Data::InPlace(hidden.as_view_mut()), norm, stream);
        assert_eq!(outcome.is_ok(), rows == 2, "{outcome:?}");
    }
    team.finish().unwrap();
    assert_eq!(
        stream.clone_dtoh(&residual).unwrap(),
        [bf16::from_f32(4.0); 64]
    );
    assert_eq!(
        stream.clone_dtoh(&hidden).unwrap(),
        [bf16::from_f32(3.5); 64]
    );
    assert_eq!(stream.clone_dtoh(&scales).unwrap(), [1.0 / 128.0; 2]);
    assert!(
        stream
            .clone_dtoh(&fp8)
            .unwrap()
            .iter()
            .all(|it| it.to_f32() == 448.0)
    );
}
