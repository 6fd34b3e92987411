//! The CPU executor: the kernel's protocol, over the same tables and links, on CPU memory.
//!
//! One thread steps all blocks of a rank in turn, so no step may block.

mod all_to_all_v;
mod arithmetic;
mod block;
mod network;
mod norm;
mod task;
mod transfers;
mod turn;
mod wire;

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use oxccl_transports::{Transport, access};

use crate::launch::group::channels_used;
use crate::launch::trace::{Track, nanoseconds};
use crate::timeouts::{LONGEST_SLEEP, PEER_ACCESS, SHORTEST_SLEEP};
use crate::{Buffers, Operator, Plan, Prepared, Protocol, Queues};
use block::{BlockRunner, CallState};
use transfers::Subqueue;
use turn::Turn;

/// One block of the links, and the calls that it has yet to finish.
struct CallQueue<'a> {
    link_block: u32,
    calls: VecDeque<&'a CallState<'a>>,
    /// The first call's logical block. It reads the counters that the one before it has left.
    running: Option<BlockRunner<'a>>,
}

impl CallQueue<'_> {
    /// # Safety
    ///
    /// As for [`BlockRunner::turn`].
    unsafe fn turn(&mut self, registers: &mut task::Registers) -> Turn {
        let Some(call) = self.calls.front() else {
            return Turn::Finished;
        };
        let block = (self.running).get_or_insert_with(|| BlockRunner::new(call, self.link_block));
        // SAFETY: the caller's promise.
        match unsafe { block.turn(registers) } {
            Turn::Finished if self.calls.len() > 1 => {
                self.calls.pop_front();
                self.running = None;
                Turn::Moved
            }
            turn => turn,
        }
    }
}

/// Runs one rank's calls.
pub struct Executor {
    transport: Arc<Transport>,
    rank: usize,
    timeout: Duration,
    shuffle: Option<fastrand::Rng>,
    registers: task::Registers,
    /// What the latest collective logged, if its plan is traced.
    pub tracks: Vec<Track>,
}

impl Executor {
    /// An executor for `rank` of a mesh in CPU memory.
    pub fn new(transport: Arc<Transport>, rank: usize, timeout: Duration) -> Self {
        Self {
            transport,
            rank,
            timeout,
            shuffle: None,
            registers: task::Registers::default(),
            tracks: Vec::new(),
        }
    }

    /// From now on, steps the blocks in random order and with random pauses.
    pub fn shuffle(&mut self, seed: u64) {
        self.shuffle = Some(fastrand::Rng::with_seed(seed));
    }

    /// Runs calls to their end, side by side. A failure goes to the transport's health.
    ///
    /// # Safety
    ///
    /// Each launch must be prepared from its plan for this rank, and its buffers must be as long as
    /// it was prepared for. No call may write what another touches. The other ranks must make the same calls.
    pub unsafe fn run(&mut self, calls: &[(&Plan, &Prepared, &Buffers)]) {
        let (transport, mut registers) =
            (self.transport.clone(), std::mem::take(&mut self.registers));
        // SAFETY: the caller's promise.
        let begin = |&call| unsafe { begin(&transport, call) };
        let (given, mut calls) = (calls, Vec::from_iter(calls.iter().map(begin)));
        let queue = |link_block| {
            let uses_block = |call: &&CallState| call.launch.block_range().contains(&link_block);
            CallQueue {
                link_block,
                calls: calls.iter().filter(uses_block).collect(),
                running: None,
            }
        };
        let queues = (0..transport.mesh.layout().block_count).map(queue);
        let mut queues = Vec::from_iter(queues.filter(|it| !it.calls.is_empty()));
        self.take_turns(
            &mut queues,
            |queue| queue.calls[0].launch.wait.call,
            // SAFETY: the caller's promises are those that a block needs.
            |queue| unsafe { queue.turn(&mut registers) },
        );
        for (.., buffers) in given.iter().filter(|_| queues.is_empty()) {
            if let Some(epilogue) = &buffers.epilogue {
                // SAFETY: the caller's promises, and all blocks have finished.
                unsafe { norm::run(epilogue, buffers) };
            }
        }
        // Ranks that have joined one by one also leave so, while a peer may still touch their buffers.
        if transport.mesh.has_network()
            && queues
                .iter()
                .any(|it| it.calls[0].protocol == Protocol::Direct)
        {
            std::thread::sleep(PEER_ACCESS);
        }
        self.registers = registers;
        self.tracks = calls.pop().map(|it| it.tracks.take()).unwrap_or_default();
    }

    /// Runs one group of sends and receives to its end. A failure goes to the transport's health.
    ///
    /// # Safety
    ///
    /// `queues` must have been filled for this rank, with valid buffers.
    pub unsafe fn run_transfers(&mut self, queues: &Queues) {
        let (transport, rank) = (self.transport.clone(), self.rank);
        let mut subqueues = Vec::new();
        for queue in queues.iter() {
            // SAFETY: the caller's promise, and the subqueues end with this call.
            let subqueue = |channel| unsafe { Subqueue::new(&transport, queue, channel) };
            subqueues.extend((0..channels_used(queue)).map(subqueue));
        }
        let turn = |it: &mut Subqueue| it.turn(rank, queues.first_ring);
        self.take_turns(&mut subqueues, |_| [0; 3], turn);
        // A sender may be copying into a buffer whose address it has already taken.
        if subqueues.iter().filter(|it| it.withdraw()).count() > 0 {
            std::thread::sleep(PEER_ACCESS);
        }
    }

    /// Gives the `workers` turns until all have finished or the call fails, and leaves the unfinished.
    /// `call_of` gives what a wait's report says of a worker's collective.
    fn take_turns<T>(
        &mut self,
        workers: &mut Vec<T>,
        call_of: impl Fn(&T) -> [u64; 3],
        mut turn: impl FnMut(&mut T) -> Turn,
    ) {
        const YIELDS_BEFORE_SLEEP: usize = 2000;
        let health = &self.transport.health;
        let (mut next, mut idle_turns, mut idle_since) = (0, 0, None);
        let mut latest_wait = None;
        while !workers.is_empty() && !health.is_aborted() {
            next = (next + 1) % workers.len();
            if let Some(random) = &mut self.shuffle {
                next = random.usize(..workers.len());
                if random.u8(..8) == 0 {
                    access::yield_now();
                }
            }
            match turn(&mut workers[next]) {
                Turn::Moved => (idle_turns, idle_since) = (0, None),
                Turn::Finished => {
                    workers.swap_remove(next);
                    (idle_turns, idle_since) = (0, None);
                }
                Turn::Waiting(failure) => {
                    let call = call_of(&workers[next]);
                    latest_wait = Some((failure, call));
                    idle_turns += 1;
                    if idle_turns % workers.len() != 0 {
                        continue;
                    }
                    let waited = idle_since.get_or_insert_with(Instant::now).elapsed();
                    if waited > oxccl_transports::timeouts::NOTED_WAIT.min(self.timeout) {
                        health.note_wait(self.rank, failure, call, waited);
                    }
                    if waited > self.timeout {
                        health.stall(self.rank);
                        health.fail(self.rank, failure);
                    } else if idle_turns / workers.len() < YIELDS_BEFORE_SLEEP {
                        access::yield_now();
                    } else {
                        std::thread::sleep((waited / 64).clamp(SHORTEST_SLEEP, LONGEST_SLEEP));
                    }
                }
            }
        }
        if workers.is_empty() {
            return;
        }
        if let Some((failure, call)) = latest_wait {
            health.note_wait(self.rank, failure, call, Duration::ZERO);
            health.stall(self.rank);
        }
        health.gave_up(self.rank).store(1, Ordering::Release);
    }
}

/// # Safety
///
/// The scalar that `buffers` may point to must be readable.
unsafe fn begin<'a>(
    transport: &'a Transport,
    (plan, prepared, buffers): (&'a Plan, &Prepared, &Buffers),
) -> CallState<'a> {
    let (mut launch, mut scalar) = (prepared.with(buffers), [0; 8]);
    if launch.scalar_at != 0 {
        let (from, bytes) = (launch.scalar_at as *const u8, launch.scalar_bytes as usize);
        // SAFETY: the caller's promise, and no type is longer than a word.
        unsafe { scalar.as_mut_ptr().copy_from(from, bytes) };
        launch.scalar *= u64::from_le_bytes(scalar);
    }
    let start = plan.traced.as_ref().map(|_| nanoseconds());
    let track = |block| Track {
        block,
        ..Track::default()
    };
    let tracks = (0..start.map_or(0, |_| launch.blocks)).map(track);
    CallState {
        transport,
        plan,
        protocol: prepared.protocol,
        operator: plan.operator(Operator::new(buffers.data_type, buffers.op)),
        launch,
        tracks: RefCell::new(tracks.collect()),
        start,
    }
}
