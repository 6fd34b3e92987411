//! A group's calls by communicator, and the order in which they are launched.

use std::collections::BTreeMap;
use std::time::Duration;

use oxccl::cudarc::driver::sys::{CUevent, CUstream};
use oxccl::tools::CallOptions;
use oxccl::{AllToAllV, Call, Collective, Communicator, DataType, Error, RmsNorm, Transfer};

use crate::abi::error::Outcome;
use crate::state::comm::Comm;
use crate::state::device;

/// The most collectives that a communicator makes before another has its turn. A stream holds only so
/// many launches, and its first may wait for a peer's.
const CALLS_PER_TURN: usize = 256;

/// # Safety
///
/// The crate's contract.
pub(super) unsafe fn enqueue(
    rank: &mut Communicator,
    call: &Call,
    options: CallOptions,
    stream: CUstream,
) -> Result<(), Error> {
    match call.count {
        0 => rank.skip_empty(call),
        // SAFETY: the caller's promise.
        _ => unsafe { rank.enqueue_with(call, options, stream) },
    }
}

/// One communicator's collectives as a group, then each all-to-all-v, and then all its transfers as one launch.
pub(super) struct RankCalls {
    comm: Comm,
    pub(super) calls: Vec<(Call, CallOptions, CUstream, Option<RmsNorm>)>,
    pub(super) all_to_all_vs: Vec<(AllToAllV, CUstream)>,
    transfers: Vec<Transfer>,
    /// The transfers' streams.
    streams: Vec<CUstream>,
}

impl RankCalls {
    fn check(&self, rank: &mut Communicator) -> Result<(), Error> {
        for (call, .., norm) in &self.calls {
            rank.check(call)?;
            norm.iter().try_for_each(|it| rank.check_norm(call, it))?;
        }
        (self.all_to_all_vs.iter())
            .try_for_each(|(call, _)| rank.check_all_to_all_v(call).map(drop))
    }

    fn turns(&self, calls_per_turn: usize) -> usize {
        self.calls.len().div_ceil(calls_per_turn)
            + self.all_to_all_vs.len()
            + usize::from(!self.transfers.is_empty())
    }

    fn all_streams(&self) -> impl Iterator<Item = CUstream> {
        (self.calls.iter().map(|call| call.2))
            .chain(self.all_to_all_vs.iter().map(|call| call.1))
            .chain(self.streams.iter().copied())
    }

    unsafe fn launch(&self, turn: usize, calls_per_turn: usize) -> Outcome {
        // SAFETY: the crate's contract.
        self.comm.with(|rank| unsafe {
            let Some(calls) = self.calls.chunks(calls_per_turn).nth(turn) else {
                let later = turn - self.calls.len().div_ceil(calls_per_turn);
                return match self.all_to_all_vs.get(later) {
                    Some((call, stream)) => rank.enqueue_all_to_all_v(call, *stream),
                    None => rank.enqueue_transfers_across(&self.transfers, &self.streams),
                };
            };
            // A call with a norm is a launch of its own.
            let mut runs = calls.chunk_by(|a, b| a.3.is_none() && b.3.is_none());
            runs.try_for_each(|run| match *run {
                [(call, _, stream, Some(norm))] => rank.enqueue_norm(&call, &norm, stream),
                [(call, options, stream, None)] => enqueue(rank, &call, options, stream),
                _ => rank.enqueue_group_with(run.iter().map(|it| (it.0, it.1, it.2))),
            })
        })
    }

    /// The cost model has no transfers, so they are priced as an all-to-all of the longest. An all-to-all-v
    /// is priced as an even one of its whole input.
    fn estimate(&self, rank: &Communicator) -> Result<Duration, Error> {
        let longest = self.transfers.iter().map(|transfer| transfer.bytes).max();
        let all_to_all = |count| Call::without_buffers(Collective::AllToAll, count, DataType::U8);
        let share = |(call, _): &(AllToAllV, _)| {
            let row_bytes = call.row_elements.saturating_mul(call.data_type.size());
            call.input_rows.saturating_mul(row_bytes) / rank.ranks()
        };
        let exchanges = self
            .all_to_all_vs
            .iter()
            .map(share)
            .chain(longest)
            .map(all_to_all);
        let mut calls = self.calls.iter().map(|(call, ..)| *call).chain(exchanges);
        calls.try_fold(Duration::ZERO, |sum, call| {
            Ok(sum.saturating_add(rank.estimate(&call)?))
        })
    }
}

/// A batch for each communicator of a group. The next group reuses their memory.
#[derive(Default)]
pub(crate) struct Batches {
    all: Vec<RankCalls>,
    used: usize,
    /// Events to record ahead of the launches.
    pub(super) events: Vec<(Comm, CUevent, CUstream)>,
}

impl Batches {
    fn used(&self) -> impl Iterator<Item = &RankCalls> {
        self.all.iter().take(self.used)
    }

    pub(super) fn of(&mut self, comm: Comm) -> &mut RankCalls {
        let known = self.used().position(|batch| batch.comm == comm);
        let index = known.unwrap_or(self.used);
        self.used = self.used.max(index + 1);
        if index == self.all.len() {
            self.all.push(RankCalls {
                comm,
                calls: Vec::new(),
                all_to_all_vs: Vec::new(),
                transfers: Vec::new(),
                streams: Vec::new(),
            });
        }
        self.all[index].comm = comm;
        &mut self.all[index]
    }

    pub(super) fn add_transfer(&mut self, comm: Comm, transfer: Transfer, stream: CUstream) {
        let batch = self.of(comm);
        batch.transfers.push(transfer);
        if !batch.streams.contains(&stream) {
            batch.streams.push(stream);
        }
    }

    pub(super) fn clear(&mut self) {
        self.events.clear();
        for batch in &mut self.all[..std::mem::take(&mut self.used)] {
            batch.calls.clear();
            batch.all_to_all_vs.clear();
            batch.transfers.clear();
            batch.streams.clear();
        }
    }

    /// # Safety
    ///
    /// The crate's contract.
    pub(crate) unsafe fn launch(&self) -> Outcome {
        // A group with a call that nothing serves launches none.
        for batch in self.used() {
            batch.comm.with(|rank| batch.check(rank))?;
        }
        for &(comm, event, stream) in &self.events {
            // SAFETY: the caller's promise.
            unsafe { device::record(comm, event, stream) }?;
        }
        let each = self.calls_per_turn()?;
        let turns = self.used().map(|batch| batch.turns(each)).max();
        (0..turns.unwrap_or(0)).try_for_each(|turn| {
            let mut due = self.used().filter(|batch| turn < batch.turns(each));
            // SAFETY: the caller's promise.
            due.try_for_each(|batch| unsafe { batch.launch(turn, each) })
        })
    }

    /// Communicators that share a stream alternate call by call. Their launches wait for each other
    /// there, so they must come in one order on all ranks, however each packs its calls.
    fn calls_per_turn(&self) -> Outcome<usize> {
        if self.used < 2 || self.used().all(|batch| batch.calls.len() < 2) {
            return Ok(usize::MAX);
        }
        let mut users = BTreeMap::new();
        for batch in self.used() {
            // A default stream has the same handle on each device.
            let device = batch.comm.with_metadata(|it| it.device)?;
            let mut streams = batch.all_streams();
            if streams.any(|it| *users.entry((device, it)).or_insert(batch.comm) != batch.comm) {
                return Ok(1);
            }
        }
        Ok(CALLS_PER_TURN)
    }

    /// How long the slowest communicator would take.
    pub(crate) fn estimate(&self) -> Outcome<Duration> {
        self.used().try_fold(Duration::ZERO, |longest, batch| {
            Ok(longest.max(batch.comm.with(|rank| batch.estimate(rank))?))
        })
    }
}
