//! A rank's sends and receives.

use cudarc::driver::sys::CUstream;
use oxccl_kernels::Queues;

use super::Communicator;
use crate::backend::Backend;
use crate::{Choice, Direction, Error, Protocol, Transfer, call};

impl Communicator {
    /// Enqueues sends and receives that all make progress together, in whatever order they come.
    ///
    /// Only the peers that it names take part. A send may wait until its receive has begun. Each
    /// transfer, even an empty one, needs its equally long counterpart, or all ranks fail.
    ///
    /// # Safety
    ///
    /// As for [`Self::enqueue`].
    pub unsafe fn enqueue_transfers(
        &mut self,
        group: &[Transfer],
        stream: CUstream,
    ) -> Result<(), Error> {
        // SAFETY: the caller's promises.
        unsafe { self.enqueue_transfers_across(group, &[stream]) }
    }

    /// As [`Self::enqueue_transfers`], behind what is on each of `streams` and ahead of what follows.
    ///
    /// # Safety
    ///
    /// As for [`Self::enqueue`], for each stream.
    #[doc(hidden)]
    pub unsafe fn enqueue_transfers_across(
        &mut self,
        group: &[Transfer],
        streams: &[CUstream],
    ) -> Result<(), Error> {
        let Some((&stream, others)) = streams.split_last() else {
            return Err(Error::InvalidArgument("transfers need a stream".into()));
        };
        self.accepts_calls()?;
        self.check_transfers(group)?;
        if let Some(gpu) = self.backend.gpu() {
            // SAFETY: the caller's promise.
            unsafe { gpu.await_streams((stream, others)) }?;
        }
        self.recorder
            .record_group(&self.resources.transport.health, group);
        self.status()?;
        // SAFETY: the caller's promises.
        unsafe { self.launch_transfers(group, (stream, others)) }
            .inspect_err(|error| self.monitor.fail_all(self.rank, error))
    }

    /// # Safety
    ///
    /// As for [`Self::enqueue`].
    unsafe fn launch_transfers(
        &mut self,
        group: &[Transfer],
        streams: (CUstream, &[CUstream]),
    ) -> Result<(), Error> {
        self.mesh()
            .open(group.iter().map(|transfer| transfer.peer))?;
        let mut queues = std::mem::take(&mut self.queues);
        self.fill(&mut queues, group);
        self.queues = queues;
        (group.iter()).for_each(|transfer| self.stats.count_transfer(transfer.bytes));
        self.monitor.count_transfers(self.rank, group);
        match &mut *self.backend {
            _ if self.queues.is_empty() => Ok(()),
            Backend::Gpu(gpu) => self.monitor.guard_launch(self.rank, || {
                // SAFETY: the caller's promise.
                unsafe { gpu.launch_transfers(&mut self.queues, streams) }
            }),
            Backend::Cpu(cpu) => {
                let queues = self.queues.clone();
                // SAFETY: the caller's promise.
                cpu.enqueue(move |executor| unsafe { executor.run_transfers(&queues) })
            }
        }
    }

    /// What serves this rank's side of a group of transfers.
    pub fn explain_transfers(&self, group: &[Transfer]) -> Choice {
        let mut queues = Queues::default();
        if self.check_transfers(group).is_ok() {
            self.fill(&mut queues, group);
            self.ask_peers(|peers, access| peers.open_receives(access, &mut queues, self.rank));
        }
        if queues.is_empty() {
            return Choice::plain("none", Protocol::Simple, 0);
        }
        let protocol = queues.protocol(self.selector.allows_direct_transfers());
        Choice::plain("sendrecv", protocol, queues.blocks())
    }

    fn fill(&self, queues: &mut Queues, group: &[Transfer]) {
        let is_direct = self.allows_direct_access && self.selector.allows_direct_transfers();
        queues.fill(group, self.mesh(), self.rank, is_direct);
    }

    fn check_transfers(&self, group: &[Transfer]) -> Result<(), Error> {
        let (rank, ranks) = (self.rank, self.ranks());
        for transfer in group {
            call::check_rank("peer", transfer.peer, ranks)?;
            call::span("transfer", transfer.address, transfer.bytes as u64)?;
        }
        let own = |direction| {
            let own = group
                .iter()
                .filter(move |transfer| transfer.peer == rank && transfer.direction == direction);
            own.map(|transfer| transfer.bytes)
                .filter(|&bytes| bytes > 0)
        };
        match own(Direction::Send).eq(own(Direction::Recv)) {
            true => Ok(()),
            false => Err(Error::InvalidArgument(format!(
                "rank {rank}'s sends to itself need equally long receives in the same group"
            ))),
        }
    }
}
