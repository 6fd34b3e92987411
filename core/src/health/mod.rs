//! Detects failures and finds their cause.
//!
//! `recorder` compares each call with the peers' before its launch. A mismatch, a timeout, a lost
//! or departed peer or the program then raises the abort flag. `diagnosis` turns that into an error,
//! `blame` finds the rank at fault for a timeout, and `release` decides when the failed kernels may end.

mod blame;
mod departures;
mod descriptor;
mod diagnosis;
mod recorder;
mod release;
mod sm_waits;
mod status;
mod watchdog;

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use oxccl_transports::bootstrap::Bootstrap;
use oxccl_transports::{Failure, Transport};

use crate::{Direction, Error, Transfer};

use diagnosis::FaultDiagnosis;
pub(crate) use recorder::CallRecorder;
pub(crate) use release::Release;
use status::StatusOwner;
pub use status::{AbortHandle, StatusHandle};
use watchdog::Watchdog;

/// Watches over a communicator's ranks in this process. The fields' order is their drop order.
pub(crate) struct Monitor {
    /// How many collectives each local rank has launched.
    calls: Vec<AtomicU64>,
    /// The sum, over all transfers, of a hash of their two ranks: plus for sends, minus for receives.
    unmatched: AtomicU64,
    pub(crate) watchdog: Watchdog,
    pub(crate) status: StatusOwner,
    diagnosis: Arc<FaultDiagnosis>,
}

impl Monitor {
    pub(crate) fn start(
        transport: &Arc<Transport>,
        bootstrap: Option<&Arc<Bootstrap>>,
        timeout: Duration,
    ) -> Result<Self, Error> {
        let diagnosis = Arc::new(FaultDiagnosis::new(transport, bootstrap, timeout));
        Ok(Self {
            calls: transport
                .mesh
                .local_ranks()
                .map(|_| AtomicU64::new(0))
                .collect(),
            unmatched: AtomicU64::new(0),
            watchdog: Watchdog::start(diagnosis.clone())?,
            status: StatusOwner::new(&diagnosis),
            diagnosis,
        })
    }

    /// The first failure, as an error for `rank`.
    pub(crate) fn status(&self, rank: usize) -> Result<(), Error> {
        self.diagnosis.status(rank)
    }

    /// Runs `launch`, which blocks while the GPU's queue is full. A failed call in that queue would
    /// block it for ever, so such a call is released and its error returned.
    pub(crate) fn guard_launch(
        &self,
        rank: usize,
        launch: impl FnOnce() -> Result<(), Error>,
    ) -> Result<(), Error> {
        Release::of_rank(&self.diagnosis.transport.health, rank)
            .during(launch)
            .and_then(|()| self.status(rank))
    }

    /// Fails all ranks, because `rank` cannot run a call for which its peers would wait.
    pub(crate) fn fail_all(&self, rank: usize, error: &Error) {
        let failure = Failure::of(Failure::UNABLE, rank);
        (self.diagnosis.transport.health).fail_because(rank, failure, &error.to_string());
    }

    pub(crate) fn count_call(&self, rank: usize) {
        self.calls[rank - self.diagnosis.transport.mesh.local_ranks().start]
            .fetch_add(1, Ordering::Relaxed);
    }

    pub(crate) fn count_transfers(&self, rank: usize, group: &[Transfer]) {
        let hasher = BuildHasherDefault::<DefaultHasher>::new();
        let weight = |transfer: &Transfer| match transfer.direction {
            Direction::Send => hasher.hash_one((rank, transfer.peer)),
            Direction::Recv => hasher.hash_one((transfer.peer, rank)).wrapping_neg(),
        };
        let weights = group.iter().filter(|it| it.bytes > 0).map(weight);
        let sum = weights.fold(0, u64::wrapping_add);
        self.unmatched.fetch_add(sum, Ordering::Relaxed);
    }

    /// Whether a local rank has yet to launch its side of a call that another has launched.
    pub(crate) fn lacks_a_call(&self) -> bool {
        let calls = || self.calls.iter().map(|calls| calls.load(Ordering::Relaxed));
        calls().min() != calls().max() || self.unmatched.load(Ordering::Relaxed) != 0
    }
}
