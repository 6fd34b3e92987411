//! Waits that only a message or an abort can end.

use std::sync::{Arc, Barrier};

use super::*;
use crate::timeouts::ANSWER_TIME;

const FOR_EVER: Duration = Duration::MAX;

fn new_id() -> Id {
    Id::serve(Some("lo"), FOR_EVER).unwrap()
}

#[test]
fn ranks_join_split_shrink_and_share_memory() {
    let (ids, job) = ([new_id(), agreed_id()], Secret::random().unwrap().0);
    run_ranks(all(4), FOR_EVER, |info| {
        ids.iter().for_each(|id| join_and_gather(id, info));
        let whole = Bootstrap::join_job(&job, info).unwrap();
        assert_eq!(
            whole.share_memory(0, 64).unwrap().metadata().unwrap().len(),
            64
        );
        let part = whole.split(
            Some(info.rank as u32 % 2),
            0,
            &|| false,
            Interrupt::default(),
        );
        assert_eq!(part.unwrap().unwrap().ranks(), 2);
        let shrunk = ReconnectListener::open(&whole)
            .unwrap()
            .shrink(&[0, 1, 2, 3], Interrupt::default());
        assert_eq!(
            shrunk.unwrap().gather("to count", &info.rank).unwrap(),
            [0, 1, 2, 3]
        );
    });
}

#[test]
fn an_abort_ends_a_join_and_frees_its_address() {
    let agreed = agreed_id();
    for (id, rank) in [(new_id(), 1), (agreed, 1), (agreed, 0)] {
        let flag = Arc::default();
        thread::scope(|scope| {
            scope.spawn(|| (thread::sleep(2 * ABORT_PAUSE), Interrupt::of(&flag).raise()));
            run_ranks([(rank, 2)], FOR_EVER, |info| {
                assert_says(
                    Bootstrap::join_unless(&id, info, Interrupt::of(&flag)),
                    "aborted",
                );
            });
        });
    }
    run_ranks(all(2), FOR_EVER, |info| join_and_gather(&agreed, info));
}

#[test]
fn a_neighbour_that_reads_nothing_does_not_keep_a_rank_from_leaving() {
    let (id, done) = (new_id(), Barrier::new(2));
    run_ranks(all(2), FOR_EVER, |info| {
        if info.rank == 1 {
            let (_listener, neighbours) = rendezvous(&id, info);
            let _unread = dial(
                info,
                (0, neighbours[&0]),
                id.secret,
                &[],
                &Interrupt::default(),
            )
            .unwrap();
            done.wait();
            return;
        }
        let bootstrap = Bootstrap::join(&id, info).unwrap();
        thread::scope(|scope| {
            let flood = scope.spawn(|| {
                for word in 0..24 {
                    bootstrap.notify(RankEvent::Aborted(vec![u64::MAX - word; 40_000]));
                }
            });
            thread::sleep(2 * ANSWER_TIME);
            assert!(!flood.is_finished());
            bootstrap.leave();
        });
        done.wait();
    });
}

/// Rank 2 arrives and ends. Rank 3 comes only once rank 1 has heard of that, and has come back.
#[test]
fn a_latecomer_at_an_agreed_address_hears_the_cause_and_all_can_join_again() {
    let (id, heard) = (agreed_id(), Barrier::new(3));
    run_ranks(all(4), FOR_EVER, |info| {
        let fail = || assert_says(Bootstrap::join(&id, info), "rank 2 is gone");
        match info.rank {
            0 => fail(),
            1 => {
                fail();
                heard.wait();
            }
            2 => {
                drop(Client::begin(&id, info, Interrupt::default()).unwrap());
                // A rank that came back before its end was noticed would have come twice.
                heard.wait();
            }
            _ => {
                heard.wait();
                thread::sleep(ANSWER_TIME);
                fail();
            }
        }
        join_and_gather(&id, info);
    });
}
