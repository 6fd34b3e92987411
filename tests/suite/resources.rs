//! Limits that run out, and communicators that leave nothing behind. Each test has its own process.

use std::fs;
use std::os::fd::AsRawFd;

use nix::libc;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::{Uid, geteuid, setuid};
use oxccl::{Communicator, UniqueId};
use oxccl_tests::{check_cycles, local_settings, pass_in_processes, process_bytes};

use crate::processes::{all_reduce, assert_says, on_threads};

fn limited<T>(resource: Resource, limit: u64, work: impl FnOnce() -> T) -> T {
    let (soft, hard) = getrlimit(resource).unwrap();
    setrlimit(resource, limit, hard).unwrap();
    let outcome = work();
    setrlimit(resource, soft, hard).unwrap();
    outcome
}

/// The limits on locked pages and on threads do not bind root.
fn leave_root() {
    if geteuid().is_root() {
        setuid(Uid::from_raw(65534)).unwrap();
    }
}

/// The limit on descriptors under which `spare` more can be opened.
fn limit_leaving(spare: u64) -> u64 {
    let files: Vec<_> = (0..spare)
        .map(|_| fs::File::open("/dev/null").unwrap())
        .collect();
    files.last().unwrap().as_raw_fd() as u64 + 1
}

#[test]
fn too_few_descriptors_name_the_limit_wherever_they_run_out() {
    const MOST: u64 = 10;
    pass_in_processes(2, 2 * MOST as usize, |mut place| {
        for nodes in [1, 2] {
            let mut settings = local_settings();
            settings.host_id = Some((place.rank % nodes).to_string());
            // With fewer, rank 1 would never arrive.
            let outcomes = (2..MOST + 2).map(|spare| match place.rank {
                1 => limited(Resource::RLIMIT_NOFILE, limit_leaving(spare), || {
                    place.join(&settings).err()
                }),
                _ => place.join(&settings).err(),
            });
            let errors: Vec<_> = outcomes.flatten().collect();
            assert!((1..MOST as usize).contains(&errors.len()), "{errors:?}");
            let words = ["rank 1", "raise `ulimit -n`"][place.rank];
            for error in errors {
                assert_says(Err::<(), _>(error), words);
            }
        }
    });
}

/// The first rank of a node also sends the others its shared memory, and a proxy opens links at a call.
#[test]
fn too_few_descriptors_for_shared_memory_or_a_late_link_name_the_limit() {
    const MOST: u64 = 6;
    pass_in_processes(2, MOST as usize + 1, |mut place| {
        let is_limited = place.rank == 0;
        let limit = |spare| match is_limited {
            true => limit_leaving(spare + 1) - 1,
            false => getrlimit(Resource::RLIMIT_NOFILE).unwrap().0,
        };
        let mut settings = local_settings();
        for spare in 2..MOST + 2 {
            let join = || place.join(&settings).map(drop);
            if let error @ Err(_) = limited(Resource::RLIMIT_NOFILE, limit(spare), join) {
                assert_says(
                    error,
                    ["rank 0", "raise `ulimit -n`"][usize::from(is_limited)],
                );
            }
        }
        settings.host_id = Some(place.rank.to_string());
        let mut rank = place.join(&settings).unwrap();
        let outcome = match is_limited {
            true => limited(Resource::RLIMIT_NOFILE, limit(0), || {
                all_reduce(&mut rank, 1)
            }),
            false => Err(oxccl_tests::await_failure(&rank)),
        };
        assert_says(outcome, "raise `ulimit -n`");
    });
}

#[test]
fn a_program_that_locks_all_its_pages_is_told_of_that_limit() {
    pass_in_processes(1, 0, |_| {
        leave_root();
        let mut large = local_settings();
        large.buffer_bytes = Some(1 << 30);
        let limit = getrlimit(Resource::RLIMIT_MEMLOCK).unwrap().1.min(8 << 20);
        let outcome = limited(Resource::RLIMIT_MEMLOCK, limit, || {
            // SAFETY: it only changes how later mappings are paged.
            let status = unsafe { libc::mlockall(libc::MCL_FUTURE | libc::MCL_ONFAULT) };
            assert_eq!(status, 0);
            Communicator::on_host(2, &large)
        });
        assert_says(outcome, "raise `ulimit -l`");
    });
}

#[test]
fn too_little_memory_or_too_few_threads_name_the_limit() {
    pass_in_processes(1, 4, |mut place| {
        let mut large = local_settings();
        large.buffer_bytes = Some(1 << 30);
        let room = process_bytes("VmSize:") + (512 << 20);
        let outcomes = limited(Resource::RLIMIT_AS, room, || {
            [
                place.join(&large).err(),
                Communicator::on_host(2, &large).err(),
            ]
        });
        for error in outcomes {
            assert_says(error.map_or(Ok(()), Err), "raise `ulimit -v`");
        }

        let settings = local_settings();
        let outcome = limited(Resource::RLIMIT_FSIZE, 4096, || place.join(&settings));
        assert_says(outcome, "raise `ulimit -f`");

        leave_root();
        let outcome = limited(Resource::RLIMIT_NPROC, 1, || place.join(&settings));
        assert_says(outcome, "raise `ulimit -u`");
        all_reduce(&mut place.join(&settings).unwrap(), 1).unwrap();
    });
}

#[test]
fn a_thousand_communicators_in_one_process_leave_nothing_behind() {
    check_cycles(|seed| {
        let ranks = Communicator::on_host(2, &local_settings()).unwrap();
        on_threads(ranks, |mut rank| all_reduce(&mut rank, seed).unwrap());
    });
}

#[test]
fn a_thousand_joined_communicators_leave_nothing_behind() {
    check_cycles(|seed| {
        let id = UniqueId::new(&local_settings()).unwrap();
        on_threads(0..2, |rank| {
            let mut settings = local_settings();
            // Every other one has tcp links.
            settings.network = Some("Socket".into());
            settings.host_id = Some((rank as u64 & seed).to_string());
            let mut rank = Communicator::join_host(&id, rank, 2, &settings).unwrap();
            all_reduce(&mut rank, seed).unwrap();
        });
    });
}

mod gpu {
    use std::slice;

    use oxccl::cudarc::driver::CudaContext;
    use oxccl::cudarc::driver::result::mem_get_info;
    use oxccl::{Collective, Data, Protocol, ReduceOp};
    use oxccl_tests::{Arena, Backend, Case, Setup, Source, Team, base_settings};

    use super::*;

    #[test]
    #[ignore = "needs a GPU"]
    fn too_little_gpu_memory_names_the_settings_and_leaves_the_gpu_usable() {
        let setup = Setup::new(2, Source::Any, Some(Protocol::Ll));
        let mut team = Team::new(Backend::Gpu, &setup);
        let contexts = [0, 1].map(|index| Backend::Gpu.streams()[index].context().clone());
        let mut large = setup.settings();
        large.buffer_bytes = Some(1 << 30);
        let ballast = Arena::new(Backend::Gpu, mem_get_info().unwrap().0 - (1 << 30));
        assert_says(
            Communicator::on_gpus(&contexts, &large),
            "lower NCCL_BUFFSIZE",
        );
        drop(ballast);
        team.reconnect();
        (team.run(&[Case::new(Collective::AllReduce, 100).trial(&setup, 1)])).unwrap();
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn a_thousand_communicators_leave_no_gpu_memory_behind() {
        let setup = Setup::new(2, Source::Any, Some(Protocol::Ll));
        let trial = Case::new(Collective::AllReduce, 100).trial(&setup, 1);
        let mut team = Team::new(Backend::Gpu, &setup);
        let mut free_after = |cycles| {
            for _ in 0..cycles {
                team.reconnect();
                team.run(slice::from_ref(&trial)).unwrap();
            }
            mem_get_info().unwrap().0
        };
        // The driver's own pools may grow at first.
        let (before, after) = (free_after(100), free_after(900));
        assert!(after >= before, "{before} bytes were free, and {after} are");
    }

    /// The primary context ends with its last user, and comes back with the same handle.
    #[test]
    #[ignore = "needs a GPU"]
    fn a_new_context_gets_kernels_of_its_own() {
        Backend::Gpu.in_new_process(|| {
            for value in [1, 2] {
                let context = CudaContext::new(0).unwrap();
                let stream = context.new_stream().unwrap();
                let mut ranks = Communicator::on_gpus(&[context], &base_settings()).unwrap();
                let input = stream.clone_htod(&[value; 3]).unwrap();
                let mut output = stream.alloc_zeros::<i32>(3).unwrap();
                let data = Data::Apart(input.as_view(), output.as_view_mut());
                ranks[0].all_reduce(data, ReduceOp::Sum, &stream).unwrap();
                ranks[0].synchronize().unwrap();
                assert_eq!(stream.clone_dtoh(&output).unwrap(), [value; 3]);
            }
        });
    }
}
