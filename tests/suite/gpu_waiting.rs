//! While one call waits for its peer, the process can do everything else.

use std::time::{Duration, Instant};
use std::{slice, thread};

use oxccl::cudarc::driver::sys;
use oxccl::{Allocation, Collective, Communicator, Kernels};
use oxccl_tests::{Arena, Backend, Capture, Case, ForeignKernel, Op, Setup, Source, Team, Trial};
use tempfile::TempDir;

/// A team with the default kernels, of which only the general ones have been compiled.
pub fn team_with_empty_cache(ranks: usize) -> (Team, Setup, TempDir) {
    let mut setup = Setup::new(ranks, Source::Any, None);
    setup.kernels = Kernels::Auto;
    let (mut team, cache) = (Team::new(Backend::Gpu, &setup), TempDir::new().unwrap());
    let mut settings = setup.settings();
    settings.cache_dir = Some(cache.path().into());
    team.ranks = Communicator::on_gpus(&contexts(ranks), &settings).unwrap();
    (team, setup, cache)
}

fn contexts(ranks: usize) -> Vec<std::sync::Arc<oxccl::cudarc::driver::CudaContext>> {
    vec![Backend::Gpu.streams()[0].context().clone(); ranks]
}

/// A communicator of its own on which rank 0 has begun a call that rank 1 has not.
struct HalfMade {
    ranks: Vec<Communicator>,
    trial: Trial,
    arena: Arena,
}

impl HalfMade {
    fn new(trial: &Trial) -> Self {
        let mut settings = Setup::new(2, Source::Any, None).settings();
        (settings.kernels, settings.timeout) = (Kernels::Auto, Duration::from_secs(20));
        Self {
            ranks: Communicator::on_gpus(&contexts(2), &settings).unwrap(),
            trial: trial.clone(),
            arena: Arena::holding(Backend::Gpu, trial),
        }
    }

    fn issue(&mut self, rank: usize, stream: usize) {
        let loaded = (&self.trial, self.arena.address(0, 0));
        // SAFETY: the trial is loaded, and the ranks are dropped before its memory.
        unsafe { Team::issue_on(Backend::Gpu, &mut self.ranks[rank], stream, loaded) }.unwrap();
    }

    fn complete(&mut self, stream: usize) {
        self.issue(1, stream);
        (self.ranks.iter_mut()).for_each(|rank| rank.synchronize().unwrap());
        self.arena.check(&self.trial).unwrap();
    }
}

fn transfer(from: usize, bytes: usize) -> Trial {
    Trial::of_message(2, from, 1 - from, bytes)
}

/// How many kernels have been compiled into `cache`.
fn cubins(cache: &TempDir) -> usize {
    let files = cache.path().read_dir().unwrap().flatten();
    files
        .filter(|file| file.path().extension().is_some_and(|it| it == "cubin"))
        .count()
}

/// Makes first calls until their kernels are compiled. They must be loaded only after `release`, which
/// ends the wait that `begin` has begun.
fn check_first_calls<T>(begin: impl FnOnce() -> T, release: impl FnOnce(T)) {
    Backend::Gpu.in_new_process(|| {
        let (mut team, setup, cache) = team_with_empty_cache(2);
        let sum = Case::new(Collective::AllReduce, 5000);
        let trials = [sum, Case { op: Op::Max, ..sum }].map(|case| case.trial(&setup, 1));
        let (waiting, start) = (begin(), Instant::now());
        let mut run_until = |is_done: &dyn Fn(u64) -> bool| loop {
            let before = team.ranks[0].general_calls();
            team.run(&trials).unwrap();
            if is_done(team.ranks[0].general_calls() - before) {
                return;
            }
            assert!(start.elapsed() < Duration::from_secs(60));
            thread::sleep(Duration::from_millis(20));
        };
        run_until(&|_| cubins(&cache) == trials.len());
        run_until(&|general| {
            assert_eq!(general, 2, "a kernel was loaded while another waited");
            true
        });
        release(waiting);
        run_until(&|general| general == 0);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn first_calls_run_while_a_receive_waits_and_get_their_kernels_afterwards() {
    let post = || {
        let mut receive = HalfMade::new(&transfer(1, 4 << 20));
        receive.issue(0, 2);
        receive
    };
    check_first_calls(post, |mut receive| receive.complete(3));
}

#[test]
#[ignore = "needs a GPU"]
fn first_calls_run_while_another_librarys_kernel_waits_for_a_later_launch() {
    let start = || {
        let kernel = ForeignKernel::load();
        kernel.start();
        kernel
    };
    check_first_calls(start, |kernel| assert!(kernel.was_still_waiting()));
}

#[test]
#[ignore = "needs a GPU"]
fn a_capture_loads_no_kernel_while_another_librarys_waits() {
    Backend::Gpu.in_new_process(|| {
        let (mut team, setup, _cache) = team_with_empty_cache(1);
        let trial = Case::new(Collective::AllReduce, 5000).trial(&setup, 1);
        let (arena, kernel) = (Arena::holding(Backend::Gpu, &trial), ForeignKernel::load());
        kernel.start();
        let (own, loaded) = (&mut team.ranks[0], (&trial, arena.address(0, 0)));
        let issue = || {
            // SAFETY: the trial is loaded, and the graph's launch is waited for.
            let issued = unsafe { Team::issue_on(Backend::Gpu, own, 1, loaded) };
            assert!(kernel.was_still_waiting());
            issued
        };
        let graph = Capture::Relaxed.graph(1, issue).unwrap();
        graph.launch().unwrap();
        own.synchronize().unwrap();
        arena.check(&trial).unwrap();
    });
}

#[test]
#[ignore = "needs a GPU"]
fn plain_calls_leave_a_capture_on_another_stream_whole() {
    Backend::Gpu.in_new_process(|| {
        let (mut team, setup, cache) = team_with_empty_cache(2);
        let trial = Case::new(Collective::AllReduce, 5000).trial(&setup, 1);
        let (stream, start) = (&Backend::Gpu.streams()[5], Instant::now());
        (stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)).unwrap();
        let mut calls_with_a_kernel = 0;
        while calls_with_a_kernel < 5 {
            team.run(slice::from_ref(&trial)).unwrap();
            calls_with_a_kernel += u32::from(cubins(&cache) > 0);
            assert!(start.elapsed() < Duration::from_secs(60));
            thread::sleep(Duration::from_millis(20));
        }
        let flags = sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
        stream.end_capture(flags).unwrap();
    });
}

#[test]
#[ignore = "needs a GPU"]
fn communicators_and_memory_come_and_go_while_a_receive_waits() {
    let setup = Setup::new(2, Source::Any, None);
    let trial = Case::new(Collective::AllReduce, 100).trial(&setup, 1);
    let mut team = Team::new(Backend::Gpu, &setup);
    team.run(slice::from_ref(&trial)).unwrap();
    let mut receive = HalfMade::new(&transfer(1, 8));
    receive.issue(0, 2);
    for _ in 0..3 {
        drop(Allocation::new(&contexts(1)[0], 1 << 20).unwrap());
        team.reconnect();
        team.run(slice::from_ref(&trial)).unwrap();
    }
    receive.complete(3);
}

/// The other ends come one at a time and last to first, so all these must be on the GPU at once.
#[test]
#[ignore = "needs a GPU"]
fn waiting_calls_leave_room_for_other_communicators() {
    let setup = Setup::new(2, Source::Any, None);
    let _team = Team::new(Backend::Gpu, &setup);
    let all_reduce = Case::new(Collective::AllReduce, 1 << 22).trial(&setup, 1);
    let long = Case::new(Collective::AllReduce, (1 << 24) + 5).trial(&setup, 1);
    for (trial, waiting) in [
        (transfer(1, 4 << 20), 24),
        (transfer(0, 4 << 20), 24),
        (transfer(1, 40 << 20), 10),
        (transfer(1, 256 << 10), 12),
        (all_reduce, 3),
        (long, 3),
    ] {
        let mut calls: Vec<_> = (0..waiting).map(|_| HalfMade::new(&trial)).collect();
        for (index, call) in calls.iter_mut().enumerate() {
            call.issue(0, 2 + index);
        }
        thread::sleep(Duration::from_millis(20));
        calls.iter_mut().rev().for_each(|call| call.complete(1));
    }
}
