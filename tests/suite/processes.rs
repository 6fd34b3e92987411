//! One process for each rank, on the host backend.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;
use std::{fs, thread};

use fastrand::Rng;
use nix::sys::signal::{Signal, raise};
use oxccl::algorithms::{Algorithm, SizeRange};
use oxccl::{Allowed, Collective, Communicator, Error, Family, Protocol, ScheduleSource, Settings};
use oxccl_tests::{
    Case, Grouping, Routing, Setup, Source, Trial, built_in, in_processes, local_settings,
    pass_in_processes, run_own_part,
};

use crate::conformance::row;
use crate::transfers::random_messages;

const STAGED: [Protocol; 3] = [Protocol::Ll, Protocol::Ll128, Protocol::Simple];

/// What `work` gives for each item, each on a thread of its own.
pub fn on_threads<T: Send, R: Send>(
    items: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> R + Sync,
) -> Vec<R> {
    thread::scope(|scope| {
        let threads = Vec::from_iter(items.into_iter().map(|item| scope.spawn(|| work(item))));
        threads.into_iter().map(|it| it.join().unwrap()).collect()
    })
}

pub fn all_reduce(rank: &mut Communicator, seed: u64) -> Result<(), Error> {
    let setup = Setup::new(rank.ranks(), Source::Any, None);
    let trial = Case::new(Collective::AllReduce, 1000).trial(&setup, seed);
    run_own_part(rank, vec![trial])
}

#[track_caller]
pub fn assert_says<T>(outcome: Result<T, Error>, words: &str) {
    let message = outcome.err().expect("an error").to_string();
    assert!(message.contains(words), "{message}");
}

fn conform(ranks: usize) {
    conform_with(ranks, &STAGED, |_| local_settings());
}

/// A short form of the `jobs` suite, for any rank count and links.
pub fn conform_with(ranks: usize, protocols: &[Protocol], settings_of: fn(usize) -> Settings) {
    let modes = Algorithm::ALL.map(|algorithm| protocols.iter().map(move |&it| (algorithm, it)));
    let modes: Vec<_> = modes.into_iter().flatten().collect();
    pass_in_processes(ranks, modes.len(), |mut place| {
        let mut rng = Rng::with_seed(ranks as u64);
        for &(algorithm, protocol) in &modes {
            let mut settings = settings_of(place.rank);
            settings.algorithms = Allowed::only(&[Family::BuiltIn(algorithm)]);
            settings.protocols = Allowed::only(&[protocol]);
            // Short FIFOs wrap round many times.
            settings.buffer_bytes = Some(16 << 10);
            let mut rank = place.join(&settings).unwrap();
            let setup = Setup::forced(ranks, algorithm, protocol);
            let (setup, cases) = row(setup, &[0, 1, 57, 4099, 70_001], &mut rng);
            let mut trials = Vec::new();
            for case in cases {
                let choice = rank.explain(&case.call(place.rank)).unwrap();
                assert!(case.count == 0 || setup.agrees_with(&choice), "{choice:?}");
                trials.push(case.trial(&setup, rng.u64(..)));
            }
            for grouping in [Grouping::Together, Grouping::Split] {
                let mut messages = random_messages(ranks, 6, 0, &mut rng);
                for (message, bytes) in messages.iter_mut().zip([0, 1, 100, 5000, 70_000, 1 << 20])
                {
                    message.bytes = bytes;
                }
                trials.push(Trial::of_messages(ranks, &messages, grouping, rng.u64(..)));
            }
            trials.push(Routing::random(ranks, 30, 5001, &mut rng).trial(1));
            run_own_part(&mut rank, trials).unwrap();
        }
    });
}

#[test]
fn one_rank_conforms() {
    conform(1);
}

#[test]
fn two_ranks_conform() {
    conform(2);
}

#[test]
fn seven_ranks_conform() {
    conform(7);
}

#[test]
fn sixty_four_processes_start_and_all_reduce() {
    pass_in_processes(64, 1, |mut place| {
        all_reduce(&mut place.join(&local_settings()).unwrap(), 1).unwrap();
    });
}

#[test]
fn direct_is_neither_chosen_nor_claimed() {
    pass_in_processes(2, 2, |mut place| {
        let mut settings = local_settings();
        let call = Case::new(Collective::AllReduce, 1 << 26).call(0);
        let in_process = Communicator::on_host(2, &settings).unwrap();
        assert_eq!(
            in_process[0].explain(&call).unwrap().protocol,
            Protocol::Direct
        );
        let rank = place.join(&settings).unwrap();
        assert_eq!(rank.link_kinds(), ["host"]);
        assert_ne!(rank.explain(&call).unwrap().protocol, Protocol::Direct);
        settings.protocols = Allowed::only(&[Protocol::Direct]);
        assert_says(place.join(&settings).unwrap().explain(&call), "NCCL_PROTO");
    });
}

#[test]
fn a_split_orders_by_key_then_rank_and_outlives_its_parent() {
    pass_in_processes(6, 1, |mut place| {
        let colour = [Some(7), Some(0), Some(7), None, Some(7), Some(0)][place.rank];
        let key = [5, 0, -1, 0, 5, 0][place.rank];
        let expected = [
            Some((1, 3)),
            Some((0, 2)),
            Some((0, 3)),
            None,
            Some((2, 3)),
            Some((1, 2)),
        ];
        let mut parent = place.join(&local_settings()).unwrap();
        let part = parent.split(colour, key).unwrap();
        assert_eq!(
            part.as_ref().map(|part| (part.rank(), part.ranks())),
            expected[place.rank]
        );
        all_reduce(&mut parent, 1).unwrap();
        drop(parent);
        if let Some((mut part, colour)) = part.zip(colour) {
            all_reduce(&mut part, colour.into()).unwrap();
            let mut alone = part.split(Some(part.rank() as u32), 0).unwrap().unwrap();
            all_reduce(&mut alone, 2).unwrap();
        }
    });
}

#[test]
fn communicators_leave_no_descriptors_or_mappings_behind() {
    pass_in_processes(3, 1, |mut place| {
        let mut parent = place.join(&local_settings()).unwrap();
        let held = || {
            let maps = fs::read_to_string("/proc/self/maps").unwrap();
            (
                fs::read_dir("/proc/self/fd").unwrap().count(),
                maps.matches("memfd:oxccl").count(),
            )
        };
        let before = held();
        for seed in 0..20 {
            all_reduce(&mut parent.split(Some(0), 0).unwrap().unwrap(), seed).unwrap();
        }
        let after = held();
        // A rank that left sooner would close a connection that the others have counted.
        all_reduce(&mut parent, 0).unwrap();
        assert_eq!(after, before);
    });
}

/// Rank `victim` of 7 ends itself after a first call, while the others wait for it in the next.
fn lose(victim: usize, end: fn(), settings_of: fn(usize) -> Settings) -> ExitStatus {
    let failed = in_processes(7, 2, |mut place| {
        let mut rank = place.join(&settings_of(place.rank)).unwrap();
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        assert!(
            maps.contains("/memfd:oxccl (deleted)") && !maps.contains("/dev/shm"),
            "{maps}"
        );
        let first = all_reduce(&mut rank, 1);
        if place.rank == victim {
            end();
        }
        let error = first.and_then(|()| all_reduce(&mut rank, 2)).unwrap_err();
        assert!(
            matches!(error, Error::Lost { rank, .. } if rank == victim),
            "{error}"
        );
        assert_says(Err::<(), _>(error), &format!("rank {victim} is gone"));
        (place.rank, place.ranks) = (place.rank - usize::from(place.rank > victim), 6);
        all_reduce(&mut place.join(&settings_of(place.rank)).unwrap(), 3).unwrap();
    });
    assert!(
        matches!(failed[..], [(rank, _)] if rank == victim),
        "{failed:?}"
    );
    failed[0].1
}

/// As [`lose`], by a signal.
pub fn kill(victim: usize, settings_of: fn(usize) -> Settings) {
    let status = lose(victim, || raise(Signal::SIGKILL).unwrap(), settings_of);
    assert_eq!(status.signal(), Some(9));
}

#[test]
fn all_name_a_killed_rank_and_can_go_on_without_it() {
    kill(5, |_| local_settings());
}

#[test]
fn rank_0_can_be_the_one_killed() {
    kill(0, |_| local_settings());
}

#[test]
fn a_rank_that_panics_counts_as_killed() {
    let panic = || std::panic::resume_unwind(Box::new(()));
    assert_eq!(lose(2, panic, |_| local_settings()).code(), Some(101));
}

#[test]
fn an_abort_reaches_every_process() {
    pass_in_processes(3, 1, |mut place| {
        let mut rank = place.join(&local_settings()).unwrap();
        if place.rank == 1 {
            rank.abort_handle().abort();
        }
        assert!(matches!(all_reduce(&mut rank, 1), Err(Error::Aborted)));
    });
}

#[test]
fn a_rank_that_never_arrives_is_named() {
    pass_in_processes(4, 1, |mut place| {
        let mut settings = local_settings();
        settings.timeout = Duration::from_secs(5);
        if place.rank != 2 {
            assert_says(place.join(&settings), "for rank 2 to arrive");
        }
    });
}

fn schedule(name: &str, algorithm: Algorithm) -> Vec<ScheduleSource> {
    vec![ScheduleSource::Given {
        name: name.into(),
        schedule: built_in(algorithm, Collective::AllReduce, 3, 0),
        sizes: SizeRange::default(),
    }]
}

#[test]
fn one_ranks_fault_or_difference_fails_creation_on_all() {
    type Change = fn(&mut Settings);
    let cases: [(Change, &str); 4] = [
        (
            |it| it.schedules = vec![ScheduleSource::File("absent.xml".into())],
            "absent.xml is refused",
        ),
        (
            |it| it.schedules.clear(),
            "loaded schedules: rank 0 has 1, and rank 2 has 0",
        ),
        (
            |it| it.schedules = schedule("ours.xml", Algorithm::Tree),
            "rank 0 calls ours.xml",
        ),
        (|it| it.literal = true, "differ in OXCCL_LITERAL"),
    ];
    pass_in_processes(3, cases.len() + 1, |mut place| {
        let is_odd = place.rank == 2;
        let settings = |change: Change| {
            let mut settings = local_settings();
            settings.schedules = schedule("ours.xml", Algorithm::Ring);
            if is_odd {
                change(&mut settings);
            }
            settings
        };
        for (change, words) in cases {
            assert_says(place.join(&settings(change)), words);
        }
        let renamed = settings(|it| it.schedules = schedule("theirs.xml", Algorithm::Ring));
        all_reduce(&mut place.join(&renamed).unwrap(), 1).unwrap();
    });
}
