//! Ranks that end while others leave or gather.

use std::collections::BTreeMap;
use std::sync::{Barrier, OnceLock};
use std::thread;
use std::time::Duration;

use super::*;
use crate::bootstrap::socket::listen;
use crate::bootstrap::tests::{LONG, all, new_id, run_joined, run_ranks};
use crate::bootstrap::{ReconnectListener, Secret};

impl Bootstrap {
    /// Ends the connections as the system does for a killed process.
    fn kill(&self) {
        let mut state = lock(&self.router.state);
        (state.is_leaving, state.has_closed) = (true, true);
        for neighbour in &state.neighbours {
            let _ = neighbour.stream.shutdown(Shutdown::Both);
        }
    }
}

fn await_state(bootstrap: &Bootstrap, has_come: impl Fn(&State) -> bool) -> Option<usize> {
    let state = bootstrap.router.wait(LONG, &has_come);
    assert!(has_come(&state), "rank {}", bootstrap.rank());
    state.lost
}

/// Takes part in the opening of the reconnect listeners, but never reconnects.
fn fake_a_listener(bootstrap: &Bootstrap) {
    let (_, address) = listen((bootstrap.ip, 0).into()).unwrap();
    let contact = (address, Secret::random().unwrap());
    bootstrap.gather("to start", &contact).unwrap();
}

#[test]
fn a_rank_that_is_killed_before_it_has_a_new_parent_is_named() {
    run_joined(4, |bootstrap, info| {
        if info.rank == 3 {
            fake_a_listener(&bootstrap);
            await_state(&bootstrap, |state| state.left.contains_key(&1));
            return bootstrap.kill();
        }
        let _listener = ReconnectListener::open(&bootstrap).unwrap();
        match info.rank {
            1 => bootstrap.leave(),
            _ => assert_eq!(await_state(&bootstrap, |it| it.lost.is_some()), Some(3)),
        }
    });
}

/// Every other round has a victim. Those who stay must hear of it, of no other, and of all who left.
#[test]
fn a_loss_is_never_missed_or_imagined_however_ranks_leave() {
    const RANKS: usize = 10;
    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..40 {
        let victim = (round % 2 == 1).then(|| random.usize(..RANKS));
        let stays = [(); RANKS].map(|()| random.u8(..4) == 0);
        let pauses = [(); RANKS].map(|()| Duration::from_micros(random.u64(..2000)));
        let leavers = (0..RANKS).filter(|&rank| !stays[rank] && Some(rank) != victim);
        let (id, start, end) = (new_id(), Barrier::new(RANKS), Barrier::new(RANKS));
        let heard = run_ranks(all(RANKS), LONG, |info| {
            let bootstrap = Bootstrap::join(&id, info).unwrap();
            let listener = ReconnectListener::open(&bootstrap).unwrap();
            start.wait();
            thread::sleep(pauses[info.rank]);
            let mut heard = None;
            if victim == Some(info.rank) {
                bootstrap.kill();
                drop(listener);
            } else if stays[info.rank] {
                let has_all = |state: &State| match victim {
                    Some(_) => state.lost.is_some(),
                    None => state.left.keys().copied().eq(leavers.clone()),
                };
                let state = bootstrap.router.wait(LONG, has_all);
                heard = Some((has_all(&state), state.lost));
            } else {
                bootstrap.leave();
            }
            end.wait();
            heard
        });
        for heard in heard.into_iter().flatten() {
            assert_eq!(heard, (true, victim), "round {round}: {stays:?} stay");
        }
    }
}

/// Rank 1 takes over from rank 0 and leaves. Rank 2 takes over from both, and ends before rank 3 has
/// called it.
#[test]
fn the_tree_holds_together_when_two_ranks_in_turn_become_the_lowest() {
    let (id, contacts, pause) = (new_id(), OnceLock::new(), Duration::from_millis(50));
    run_ranks(all(4), LONG, |info| {
        let bootstrap = Bootstrap::join(&id, info).unwrap();
        let await_left = |rank| await_state(&bootstrap, |it| it.left.contains_key(&rank));
        if info.rank < 2 {
            let listener = ReconnectListener::open(&bootstrap).unwrap();
            contacts.get_or_init(|| listener.contacts.clone());
            if info.rank == 1 {
                await_left(0);
                thread::sleep(pause);
            }
            return bootstrap.leave();
        }
        fake_a_listener(&bootstrap);
        await_left(1);
        if info.rank == 3 {
            return assert_eq!(await_state(&bootstrap, |it| it.lost.is_some()), Some(2));
        }
        let _repairer = bootstrap.repair_through(contacts.wait().clone());
        thread::sleep(pause);
        bootstrap.kill();
    });
}

/// How long a rank that has forwarded a message to one neighbour takes to go on with it.
const LAG: Duration = Duration::from_millis(20);

#[test]
fn a_ranks_leaving_does_not_hide_the_failure_that_it_has_overtaken() {
    run_joined(2, |bootstrap, info| {
        if info.rank == 1 {
            let failure = message::Envelope(0, Payload::Failed("the cause".into()));
            return bootstrap.router.forward(failure, 0).unwrap();
        }
        await_state(&bootstrap, |state| state.left.contains_key(&1));
        thread::scope(|scope| {
            scope.spawn(|| {
                thread::sleep(LAG);
                bootstrap.fail("the cause");
            });
            let error = bootstrap.gather("to start", &()).unwrap_err();
            assert_eq!(error.to_string(), "rank 0 failed: the cause");
        });
    });
}

#[test]
fn an_abort_or_a_loss_does_not_spoil_the_gather_that_it_has_overtaken() {
    for event in [|| RankEvent::Aborted(Vec::new()), || RankEvent::Lost] {
        run_joined(2, |bootstrap, info| {
            if info.rank == 1 {
                let state = &bootstrap.router.state;
                while lock(state).contributions.iter().all(BTreeMap::is_empty) {
                    thread::yield_now();
                }
                bootstrap.notify(event());
                thread::sleep(LAG);
            }
            assert_eq!(bootstrap.gather("to start", &info.rank).unwrap(), [0, 1]);
        });
    }
}
