//! The CPU executor: the kernel's protocol, over the same tables and links, on CPU memory.
//!
//! One thread steps all blocks of a rank in turn, so no step may block.

mod arithmetic;
mod block;
mod task;
mod transfers;
mod wire;

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use oxccl_transports::{Failure, Mesh, access};

use crate::launch::group::channels_used;
use crate::launch::trace::{Track, nanoseconds};
use crate::timeouts::{LONGEST_SLEEP, PEER_ACCESS, SHORTEST_SLEEP};
use crate::{Buffers, Operator, Plan, Prepared, Queues};
use block::{Block, Call};
use transfers::Subqueue;

/// What one turn of a block, or of a subqueue of transfers, came to.
enum Turn {
    Moved,
    Finished,
    /// Nothing can move yet. This failure is reported if the wait times out.
    Waiting(Failure),
}

/// Runs one rank's calls.
pub struct Executor {
    mesh: Arc<Mesh>,
    rank: usize,
    timeout: Duration,
    shuffle: Option<fastrand::Rng>,
    registers: task::Registers,
    /// What the latest collective logged, if its plan is traced.
    pub tracks: Vec<Track>,
}

impl Executor {
    /// An executor for `rank` of a mesh in CPU memory.
    pub fn new(mesh: Arc<Mesh>, rank: usize, timeout: Duration) -> Self {
        Self {
            mesh,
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

    /// Runs one call to its end. A failure goes to the mesh's health.
    ///
    /// # Safety
    ///
    /// `prepared` must come from `plan` and this rank, the buffers must be as long as it was
    /// prepared for, and the other ranks must make the same call.
    pub unsafe fn run(&mut self, plan: &Plan, prepared: &Prepared, buffers: &Buffers) {
        let (mesh, mut registers) = (self.mesh.clone(), std::mem::take(&mut self.registers));
        let (mut launch, mut scalar) = (prepared.with(buffers), [0; 8]);
        if launch.scalar_at != 0 {
            let (from, bytes) = (launch.scalar_at as *const u8, launch.scalar_bytes as usize);
            // SAFETY: the scalar is one of the caller's buffers, and no type is longer than a word.
            unsafe { scalar.as_mut_ptr().copy_from(from, bytes) };
            launch.scalar *= u64::from_le_bytes(scalar);
        }
        let start = plan.traced.as_ref().map(|_| nanoseconds());
        let track = |block| Track {
            block,
            ..Track::default()
        };
        let tracks = (0..start.map_or(0, |_| prepared.blocks)).map(track);
        let call = Call {
            mesh: &mesh,
            plan,
            protocol: prepared.protocol,
            blocks: prepared.blocks,
            operator: plan
                .reduces
                .then(|| Operator::new(buffers.data_type, buffers.op)),
            launch,
            tracks: RefCell::new(tracks.collect()),
            start,
        };
        let blocks = (0..prepared.blocks).map(|index| Block::new(&call, index));
        // SAFETY: the caller's promises are those that a block needs.
        self.take_turns(
            &mut blocks.collect::<Vec<_>>(),
            call.launch.wait.call,
            |block| unsafe { block.turn(&mut registers) },
        );
        (self.registers, self.tracks) = (registers, call.tracks.into_inner());
    }

    /// Runs one group of sends and receives to its end. A failure goes to the mesh's health.
    ///
    /// # Safety
    ///
    /// `queues` must have been filled for this rank, with valid buffers.
    pub unsafe fn run_transfers(&mut self, queues: &Queues) {
        let (mesh, rank) = (self.mesh.clone(), self.rank);
        let mut subqueues = Vec::new();
        for queue in queues.iter() {
            // SAFETY: the caller's promise, and the subqueues end with this call.
            let subqueue = |channel| unsafe { Subqueue::new(&mesh, queue, channel) };
            subqueues.extend((0..channels_used(queue)).map(subqueue));
        }
        self.take_turns(&mut subqueues, [0; 3], |it| {
            it.turn(rank, queues.uses_rings)
        });
        // A sender may be copying into a buffer whose address it has already taken.
        if subqueues.iter().filter(|it| it.withdraw()).count() > 0 {
            std::thread::sleep(PEER_ACCESS);
        }
    }

    /// Gives the `workers` turns until all have finished or the call fails, and leaves the unfinished.
    /// `call` is what a wait's report says of the collective.
    fn take_turns<T>(
        &mut self,
        workers: &mut Vec<T>,
        call: [u64; 3],
        mut turn: impl FnMut(&mut T) -> Turn,
    ) {
        const YIELDS_BEFORE_SLEEP: usize = 2000;
        let health = self.mesh.health();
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
                    latest_wait = Some(failure);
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
        if let Some(failure) = latest_wait {
            health.note_wait(self.rank, failure, call, Duration::ZERO);
            health.stall(self.rank);
        }
        health.gave_up(self.rank).store(1, Ordering::Release);
    }
}
