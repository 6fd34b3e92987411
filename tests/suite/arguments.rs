//! Bad arguments are errors that name the cause, and leave the communicator fit for use.

use std::ptr::null_mut;

use oxccl::{Call, Collective, Communicator, DataType, Direction, Error, Settings, Transfer};
use oxccl_tests::{Backend, Case, Op, Setup, Source, Team};

#[track_caller]
fn assert_invalid<T>(outcome: Result<T, Error>, cause: &str) {
    match outcome.err() {
        Some(Error::InvalidArgument(message)) => assert!(message.contains(cause), "{message}"),
        other => panic!("expected an invalid argument about {cause:?}, got {other:?}"),
    }
}

/// Gives `misuse` rank 0 of two, and the address of some memory.
fn with_a_rank(misuse: impl FnOnce(&mut Communicator, u64)) {
    let setup = Setup::new(2, Source::Any, None);
    let mut team = Team::new(Backend::Host, &setup);
    misuse(&mut team.ranks[0], team.arena.address(0, 4096));
    let trial = Case::new(Collective::AllReduce, 100).trial(&setup, 1);
    team.run(&[trial]).unwrap();
}

#[test]
fn a_communicator_needs_a_sensible_rank_count() {
    for ranks in [0, usize::MAX] {
        assert_invalid(Communicator::on_host(ranks, &Settings::default()), "ranks");
    }
    assert_invalid(Communicator::on_gpus(&[], &Settings::default()), "ranks");
}

#[test]
fn bad_collectives_are_refused() {
    use Collective::{AllGather, AllReduce, Broadcast, Gather, Reduce};
    with_a_rank(|rank, memory| {
        type Spoil = fn(&mut Call);
        let wrong_scalar: Spoil = |it| it.op = Op::PreMulSum.of_rank(DataType::F64, 0);
        let cases: [(Collective, Spoil, &str); 9] = [
            (Broadcast, |it| it.root = 2, "root 2"),
            (Gather, |it| (it.root, it.count) = (usize::MAX, 0), "root"),
            (Reduce, |it| it.output = 0, "output"),
            (AllReduce, |it| it.input = 0, "input"),
            (AllReduce, |it| it.output = u64::MAX - 3, "output"),
            (AllGather, |it| it.count = usize::MAX, "count"),
            (AllReduce, wrong_scalar, "scalar"),
            (AllReduce, |it| it.output = it.input + 4, "overlap"),
            (AllGather, |it| it.input = it.output + 64, "overlap"),
        ];
        for (collective, spoil, cause) in cases {
            let mut call = Case::new(collective, 16).call(0);
            (call.input, call.output) = (memory, memory + 2048);
            spoil(&mut call);
            // SAFETY: a refused call enqueues nothing.
            assert_invalid(unsafe { rank.enqueue(&call, null_mut()) }, cause);
        }
    });
}

#[test]
fn bad_transfers_are_refused() {
    with_a_rank(|rank, address| {
        let send = |peer, bytes| Transfer {
            direction: Direction::Send,
            peer,
            address,
            bytes,
        };
        let own_receive = Transfer {
            direction: Direction::Recv,
            address: address + 64,
            ..send(0, 16)
        };
        for (group, cause) in [
            (vec![send(1, 8), send(2, 8)], "peer 2"),
            (
                vec![Transfer {
                    address: 0,
                    ..send(1, 8)
                }],
                "0x0",
            ),
            (vec![send(1, usize::MAX)], "bytes"),
            (vec![send(0, 8)], "itself"),
            (vec![send(0, 8), own_receive], "itself"),
        ] {
            // SAFETY: a refused group enqueues nothing.
            assert_invalid(unsafe { rank.enqueue_transfers(&group, null_mut()) }, cause);
        }
    });
}

#[test]
fn an_empty_call_needs_no_buffers_and_waits_for_no_peer() {
    let mut team = Team::new(Backend::Host, &Setup::new(2, Source::Any, None));
    for rank in &mut team.ranks {
        for collective in Collective::ALL {
            // SAFETY: an empty call touches no memory.
            unsafe { rank.enqueue(&Case::new(collective, 0).call(0), null_mut()) }.unwrap();
        }
        rank.synchronize().unwrap();
    }
}
