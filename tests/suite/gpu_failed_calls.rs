//! A failed call does not end until the program has released it, and nothing takes its output.

use std::time::Duration;
use std::{slice, thread};

use oxccl::algorithms::Algorithm;
use oxccl::cudarc::driver::sys;
use oxccl::{Collective, Direction, Protocol, Transfer};
use oxccl_tests::{Arena, Backend, Case, Setup, Source, Team, await_failure};

use crate::faults::{MISSING, PRESENT, stalling_trials};
use crate::gpu_streams::capture;
use crate::processes::on_threads;

const TIMEOUT: Option<Duration> = Some(Duration::from_millis(100));
/// Longer than a released call takes to end.
const WHILE: Duration = Duration::from_millis(400);

pub fn is_blocked(stream: usize) -> bool {
    // SAFETY: the backend's streams last.
    let state = unsafe { sys::cuStreamQuery(Backend::Gpu.stream(stream)) };
    state == sys::CUresult::CUDA_ERROR_NOT_READY
}

fn shrink(team: &mut Team) {
    let present = team.ranks.iter_mut().filter(|it| it.rank() != MISSING);
    on_threads(present, |rank| {
        let settings = rank.settings().clone();
        rank.shrink(&[MISSING], &settings).unwrap();
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_failed_call_blocks_its_stream_until_it_is_released() {
    let releases: [fn(&mut Team); 4] = [
        |team| team.ranks[0].abort_handle().abort(),
        |team| assert!(team.finish().is_err()),
        |team| team.ranks.clear(),
        shrink,
    ];
    let rounds = stalling_trials(Backend::Gpu).into_iter();
    for ((mut setup, trial), release) in rounds.zip(releases.iter().cycle()) {
        setup.timeout = TIMEOUT;
        let mut team = Team::new(Backend::Gpu, &setup);
        team.start(slice::from_ref(&trial), &PRESENT).unwrap();
        await_failure(&team.ranks[0]);
        thread::sleep(WHILE);
        assert!(
            PRESENT.into_iter().any(is_blocked),
            "{setup}: {}",
            trial.name
        );
        release(&mut team);
        for rank in PRESENT {
            Backend::Gpu.streams()[rank].synchronize().unwrap();
        }
    }
}

/// Rank 0 lacks a part of its sum, and then broadcasts. Rank 2 has sent its part, and so has not failed.
#[test]
#[ignore = "needs a GPU"]
fn a_call_behind_a_released_one_gives_its_peers_nothing() {
    let cases = [Collective::Reduce, Collective::Broadcast].map(|it| Case::new(it, 4));
    for protocol in [Protocol::Ll, Protocol::Ll128, Protocol::Simple] {
        let mut setup = Setup::forced(3, Algorithm::AllPairs, protocol);
        (setup.timeout, setup.blocks) = (TIMEOUT, Some(1));
        let trials = cases.map(|case| case.trial(&setup, 1));
        let mut team = Team::new(Backend::Gpu, &setup);
        let addresses = team.load(&trials);
        let [reduce, broadcast] =
            [0, 1].map(|at| capture(&mut team, &trials[at..=at], &addresses[at..=at]).unwrap());
        PRESENT
            .iter()
            .for_each(|&rank| reduce[rank].launch().unwrap());
        assert!(team.finish().is_err());
        broadcast[0].launch().unwrap();
        assert!(team.finish().is_err());
        let before = team.arena.read(0, team.arena.bytes());
        broadcast[2].launch().unwrap();
        assert!(team.finish().is_err());
        assert!(team.arena.read(0, before.len()) == before, "{setup}");
    }
}

/// One block copies between odd and even addresses a byte at a time, so the send is slow.
#[test]
#[ignore = "needs a GPU"]
fn a_long_send_stops_writing_once_its_receiver_has_aborted() {
    const BYTES: usize = 2 << 30;
    let mut setup = Setup::new(2, Source::Any, None);
    setup.blocks = Some(1);
    let mut team = Team::new(Backend::Gpu, &setup);
    let [mut source, mut sink] = [0; 2].map(|_| Arena::new(Backend::Gpu, BYTES + 1));
    for offset in [0, BYTES - 1] {
        source.write(offset, &[1]);
        sink.write(offset + 1, &[0]);
    }
    let ends = [
        (Direction::Send, source.address(0, BYTES)),
        (Direction::Recv, sink.address(1, BYTES)),
    ];
    for (rank, (direction, address)) in ends.into_iter().enumerate() {
        let transfer = Transfer {
            direction,
            peer: 1 - rank,
            address,
            bytes: BYTES,
        };
        // Arenas are read on stream 0.
        // SAFETY: the arenas hold the message, and the team finishes before they go.
        unsafe { team.ranks[rank].enqueue_transfers(&[transfer], Backend::Gpu.stream(rank + 1)) }
            .unwrap();
    }
    while sink.read(1, 1) == [0] {
        team.ranks[1].status().unwrap();
    }
    team.ranks[1].abort_handle().abort();
    assert!(team.ranks[0].synchronize().is_err() && team.finish().is_err());
    assert_eq!(sink.read(BYTES, 1), [0]);
}
