//! [`Communicator`], the handle on one rank. Each file here holds one group of its methods.

mod all_to_all_v;
mod assignment;
mod create;
mod enqueue;
mod explain;
mod group;
mod hooks;
mod memory;
mod norm;
mod split;
mod stats;
mod suspend;
mod teardown;
mod transfers;
mod typed;

use std::mem::ManuallyDrop;
use std::ops::Range;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use oxccl_kernels::Queues;
use oxccl_transports::bootstrap::{Interrupt, ReconnectListener};
use oxccl_transports::{Mesh, Proxy};

use crate::backend::{Backend, GpuRank, LaunchCache};
use crate::health::{AbortHandle, CallRecorder, Monitor, Release, StatusHandle};
use crate::init::Resources;
use crate::selection::Selector;
use crate::{Error, Settings};

pub use all_to_all_v::Received;
pub use explain::Trace;
pub use memory::{Allocation, Registration};
pub use norm::{Norm, Quantized};
use stats::CallStats;
pub use typed::{Data, Element, Exchange};

/// One rank of a group that runs collectives together.
///
/// All ranks make the same collectives in the same order. A call only enqueues its work and
/// returns, so one thread can drive all ranks, or each can have its own. Ranks that share a GPU
/// need a non-blocking stream each.
///
/// A rank's calls and graphs run in the order they were launched, even on different streams.
///
/// A call that fails blocks its stream, so that nothing runs on its output. It is released by
/// [`Self::synchronize`], which gives the error, and by an abort, a shrink or a drop.
///
/// Nothing is freed until all ranks in this process have been dropped. That waits for their calls,
/// and their graphs must not be launched after it. While another communicator's call is running,
/// freeing is put off. Kernels stay loaded for as long as their context.
/// A process that ends without dropping its rank counts as killed, which aborts the calls that other
/// processes still run.
pub struct Communicator {
    rank: usize,
    /// Dropping the rank moves its backend to `resources`.
    backend: ManuallyDrop<Backend>,
    launches: LaunchCache,
    recorder: CallRecorder,
    /// The latest group of sends and receives. The next one reuses its memory.
    queues: Queues,
    allows_direct_access: bool,
    stats: CallStats,
    /// The local ranks whose failed calls are released with this one's.
    released_ranks: Range<usize>,
    /// Ends the split or shrink that the rank is in.
    interrupt: Arc<Mutex<Interrupt>>,
    pub(crate) selector: Arc<Selector>,
    /// Dropped before `resources`, which so holds the last reference and decides when it ends.
    monitor: Arc<Monitor>,
    resources: Arc<Resources>,
    /// Where other processes reconnect for a shrink. Dropped after the bootstrap in `resources`, since
    /// they take a closed listener for the end of this rank.
    listener: Option<ReconnectListener>,
}

impl Communicator {
    /// This rank's index.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// How many ranks there are.
    pub fn ranks(&self) -> usize {
        self.mesh().ranks()
    }

    fn mesh(&self) -> &Mesh {
        &self.resources.transport.mesh
    }

    fn proxy(&self) -> Option<&Proxy> {
        self.resources.transport.proxy.as_deref()
    }

    /// The settings that the communicator was made with.
    pub fn settings(&self) -> &Settings {
        &self.selector.settings
    }

    /// The kinds of link between the ranks, such as `p2p`.
    pub fn link_kinds(&self) -> Vec<&'static str> {
        self.mesh().kinds()
    }

    /// The devices, or the interface, of this rank's network links.
    #[doc(hidden)]
    pub fn network_devices(&self) -> &[String] {
        self.proxy().map_or(&[], |proxy| &proxy.devices[self.rank])
    }

    /// Waits until the rank's proxy, if it has one, leaves a core to another library's.
    #[doc(hidden)]
    pub fn await_idle_proxy(&self) {
        if let Some(proxy) = self.proxy() {
            proxy.await_idle();
        }
    }

    /// Why some GPUs have no `p2p` links although the settings allow them, and why nodes have no
    /// better network, if there is anything to say.
    #[doc(hidden)]
    pub fn link_notice(&self) -> Option<&str> {
        self.mesh().capabilities().fallback_reason.as_deref()
    }

    /// Waits for this rank's calls, also in launched graphs, and returns [`Self::status`].
    ///
    /// After a failure it releases the calls of all ranks in this process, and waits for them. Only
    /// then are the buffers safe to free.
    pub fn synchronize(&mut self) -> Result<(), Error> {
        let own = self.resources.release(self.rank);
        own.during(|| self.backend.synchronize(self.rank))?;
        self.status().inspect_err(|_| {
            self.release().permanently();
            // A peer that has not yet seen the failure could still be writing to this rank's buffers.
            if let Some(gpu) = self.backend.gpu() {
                (self.released_ranks.clone()).for_each(|rank| _ = gpu.synchronize(rank));
            }
        })
    }

    /// Lets failed calls end at once from now on. The caller must check the status after every wait.
    #[doc(hidden)]
    pub fn release_failed_calls(&self) {
        self.release().permanently();
    }

    /// For a program that ends each rank by itself, from any thread. The rank then releases only its
    /// own failed calls, and after an abort it lasts as long as its graphs.
    #[doc(hidden)]
    pub fn release_only_own_calls(&mut self) {
        self.released_ranks = self.rank..self.rank + 1;
        if let Backend::Gpu(gpu) = &mut *self.backend {
            gpu.track_graphs();
        }
    }

    fn release(&self) -> Release<'_> {
        let (health, ranks) = (
            &self.resources.transport.health,
            self.released_ranks.clone(),
        );
        Release { health, ranks }
    }

    /// Does nothing: a stream may be destroyed as soon as the call that took it has returned.
    pub fn release_streams(&mut self) -> Result<(), Error> {
        Ok(())
    }

    /// Whether a call of any rank has failed. It makes no CUDA call. Just after a failure it can
    /// take a second to find the rank at fault.
    ///
    /// A failed call does not end by itself, so ask this while waiting for a stream.
    pub fn status(&self) -> Result<(), Error> {
        self.monitor.status(self.rank)
    }

    /// A handle that can abort all ranks from another thread.
    pub fn abort_handle(&self) -> AbortHandle {
        let (status, interrupt) = (self.monitor.status.0.clone(), self.interrupt.clone());
        let ranks = self.released_ranks.clone();
        AbortHandle {
            status,
            ranks,
            interrupt,
        }
    }

    /// A handle that tells other threads of failures.
    pub fn status_handle(&self) -> StatusHandle {
        let (status, rank) = (self.monitor.status.0.clone(), self.rank);
        StatusHandle { status, rank }
    }

    /// How many direct calls so far ran staged, because some rank's buffers were out of its peers'
    /// reach, or were in place for a schedule that cannot be direct in place.
    pub fn staged_calls(&self) -> u64 {
        let vetoes = self.resources.transport.health.vetoes(self.rank);
        vetoes.iter().map(|it| it.load(Ordering::Relaxed)).sum()
    }

    /// How many collectives so far ran on the general kernel, which is slower than their own. A
    /// captured call counts once.
    pub fn general_calls(&self) -> u64 {
        self.backend.gpu().map_or(0, |gpu| gpu.general_calls)
    }

    /// The memory that this rank holds for links and tables. It does not grow with message size.
    #[doc(hidden)]
    pub fn memory_bytes(&self) -> usize {
        self.mesh().bytes() as usize + self.backend.gpu().map_or(0, GpuRank::bytes)
    }
}
