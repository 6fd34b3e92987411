//! The CPU's side of the link protocol, in every order that a weak memory model allows. loom fails
//! a run in which data is read before its flag, or overwritten before its credit.

use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use oxccl_algorithms::{Algorithm, Collective, Request, verify};
use oxccl_kernels::cpu::Executor;
use oxccl_kernels::{
    Buffers, DataType, Direction, Plan, Prepared, Protocol, Queues, ReduceOp, Transfer,
};
use oxccl_transports::access::{explore, word, yield_now};
use oxccl_transports::link::{CHANNEL_BYTES, Channel, LinkLayout, MAILBOX_SLOTS, Mailbox, ProxyOp};
use oxccl_transports::{MailboxView, Transport};

const NEVER: Duration = Duration::MAX;

fn transport() -> Arc<Transport> {
    Arc::new(Transport::on_cpus(2, LinkLayout::new(1, 1, 512, 512)).unwrap())
}

/// Runs `body` for both ranks at once. A thread's registers could take a freed address of the
/// other's, which loom would see as a race, so both executors outlive both threads.
fn on_both(
    transport: &Arc<Transport>,
    body: impl Fn(usize, &mut Executor) + Clone + Send + 'static,
) {
    let start = |rank| {
        let (mut executor, body) = (Executor::new(transport.clone(), rank, NEVER), body.clone());
        let thread = loom::thread::Builder::new().stack_size(1 << 16);
        let run = move || {
            body(rank, &mut executor);
            executor
        };
        thread.spawn(run).unwrap()
    };
    let _executors = [0, 1].map(start).map(|thread| thread.join().unwrap());
}

/// One or two `calls` of `count` bytes. Rank 0's are 1 and then 2, and rank 1's ten times that.
fn check(collective: Collective, protocol: Protocol, calls: usize, (count, slices): (usize, u32)) {
    let request = Request::new(collective, 2);
    let schedule = verify(Algorithm::Ring.generate(&request).unwrap()).unwrap();
    let plan = Arc::new(Plan::new(&schedule, false));
    // Each tick multiplies the orders.
    explore(if slices > 1 { 1 } else { 2 }, move || {
        let (transport, plan) = (transport(), plan.clone());
        let extent = plan.summary().extent(count, DataType::U8).unwrap();
        let cut = (plan
            .summary()
            .cut(&extent, protocol, transport.mesh.layout(), 1, slices))
        .unwrap();
        assert_eq!(cut.slices, slices, "{cut:?}");
        let prepare = |rank| Prepared::new(&plan, &extent, (&cut, &cut), &transport, rank, NEVER);
        let prepared = [0, 1].map(prepare);
        let inputs = [[1, 2], [10, 20]].map(|rank| rank.map(|value: u8| vec![value; count]));
        let mut outputs = [[0; 2]; 2].map(|rank| rank.map(|value: u8| vec![value; count]));
        let from = (inputs.each_ref()).map(|rank| rank.each_ref().map(|it| it.as_ptr() as u64));
        let to = (outputs.each_mut()).map(|rank| rank.each_mut().map(|it| it.as_mut_ptr() as u64));
        on_both(&transport, move |rank, executor| {
            for (input, output) in from[rank].into_iter().zip(to[rank]).take(calls) {
                let buffers = Buffers {
                    input,
                    output,
                    in_place: false,
                    bytes: [0; 2],
                    views: None,
                    stale_word: 0,
                    data_type: DataType::U8,
                    op: ReduceOp::Sum,
                    epilogue: None,
                };
                // SAFETY: the buffers have `count` bytes, and outlive the threads.
                unsafe { executor.run(&[(&plan, &prepared[rank], &buffers)]) };
            }
        });
        let results = if collective.has_operator() {
            [11, 22]
        } else {
            [1, 2]
        };
        let expected = results.map(|value| vec![value; count]);
        assert!(
            outputs
                .iter()
                .all(|output| output[..calls] == expected[..calls])
        );
    });
}

/// The root gets only credits from its receiver.
#[test]
fn simple_refills_a_frame_only_after_its_credit() {
    check(Collective::Broadcast, Protocol::Simple, 1, (768, 3));
}

#[test]
fn simple_begins_a_call_only_once_the_fifo_is_empty() {
    check(Collective::Broadcast, Protocol::Simple, 2, (16, 1));
}

#[test]
fn simple_reads_a_cell_only_after_its_progress() {
    check(Collective::AllReduce, Protocol::Simple, 1, (32, 1));
}

#[test]
fn flagged_words_are_never_those_of_another_call() {
    check(Collective::Broadcast, Protocol::Ll, 2, (8, 1));
    check(Collective::Broadcast, Protocol::Ll128, 2, (8, 1));
}

/// How long messages go.
#[derive(Clone, Copy, PartialEq)]
enum Path {
    Direct,
    Vetoed,
}

/// Rank 0 sends messages of these `lengths` to rank 1, in one group.
fn check_transfers(path: Path, lengths: &'static [usize]) {
    // Each lap of a ring multiplies the orders.
    let wraps = lengths[0] > CHANNEL_BYTES as usize;
    explore(if wraps { 1 } else { 2 }, move || {
        let (transport, bytes) = (transport(), lengths.iter().sum());
        // The first use of a slot would write all its words, which are too many for the model.
        let channel = transport.mesh.route(0, 1).inbox + transport.mesh.layout().channels;
        for at in [0, 8].map(|slot| channel + slot + offset_of!(Channel, wipes_due) as u64) {
            // SAFETY: the word is used at once.
            unsafe { word(at) }.store(u64::MAX, Ordering::Relaxed);
        }
        let mut buffers = [
            (0..bytes).map(|at| (at % 251) as u8 + 1).collect(),
            vec![0; bytes],
        ];
        let addresses = buffers.each_mut().map(|buffer| buffer.as_mut_ptr() as u64);
        let own = transport.clone();
        on_both(&transport, move |rank, executor| {
            let transfer = |index: usize| Transfer {
                direction: [Direction::Send, Direction::Recv][rank],
                peer: 1 - rank,
                address: addresses[rank] + lengths[..index].iter().sum::<usize>() as u64,
                bytes: lengths[index],
            };
            let group: Vec<_> = (0..lengths.len()).map(transfer).collect();
            let mut queues = Queues::default();
            queues.fill(&group, &own.mesh, rank, path == Path::Direct);
            // SAFETY: the buffers are that long, and outlive the threads.
            unsafe { executor.run_transfers(&queues) };
        });
        assert!(buffers[0] == buffers[1]);
    });
}

#[test]
fn the_ring_of_a_transfer_wraps_without_a_race() {
    check_transfers(Path::Vetoed, &[CHANNEL_BYTES as usize + 8]);
}

#[test]
fn a_vetoed_message_leaves_its_ring_without_a_race() {
    check_transfers(Path::Vetoed, &[5000]);
}

#[test]
fn a_slot_is_refilled_only_once_it_is_emptied() {
    check_transfers(Path::Direct, &[8, 8, 8]);
}

#[test]
fn a_long_message_fills_only_the_buffer_whose_address_it_was_sent() {
    check_transfers(Path::Direct, &[5000, 5000]);
}

#[test]
fn a_full_mailbox_holds_its_writer_back_and_loses_nothing() {
    explore(1, || {
        let (transport, mut memory) = (transport(), Box::<Mailbox>::default());
        // SAFETY: the memory outlives the writer, and only one thread at a time posts.
        let mailbox = unsafe { MailboxView::at(&raw mut *memory as u64) }.unwrap();
        let (early, all) = (MAILBOX_SLOTS as u64 - 1, MAILBOX_SLOTS as u64 + 1);
        let mut heard = Vec::new();
        let post = move |count| {
            let op = ProxyOp {
                offset: count,
                bytes: count,
                flag_offset: count,
                flag: count,
                hash_offset: count,
                call_hash: count,
            };
            mailbox.post(count, op, &transport.health);
        };
        (0..early).for_each(&post);
        let writer = loom::thread::spawn(move || (early..all).for_each(post));
        while heard.len() < all as usize {
            match mailbox.take() {
                Some(op) => heard.push([
                    op.offset,
                    op.bytes,
                    op.flag_offset,
                    op.flag,
                    op.hash_offset,
                    op.call_hash,
                ]),
                None => yield_now(),
            }
        }
        writer.join().unwrap();
        assert!(heard.into_iter().eq((0..all).map(|count| [count; 6])));
    });
}
