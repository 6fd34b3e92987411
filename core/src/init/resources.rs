//! What a communicator's ranks in this process share. It lasts until the last of them is dropped.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use oxccl_transports::bootstrap::Bootstrap;
use oxccl_transports::link::LinkLayout;
use oxccl_transports::topology::Topology;
use oxccl_transports::{Failure, Mesh};

use crate::fabric::Fabric;
use crate::inquiry::Inquiry;
use crate::leave::Lender;
use crate::selection::{Purpose, Selector};
use crate::watchdog::Watchdog;
use crate::{
    Direction, Error, Protocol, Settings, Transfer, agreement, catalog, lock, logging, release,
};

/// The most ranks. Each block keeps a record of every rank in shared memory.
const MAX_RANKS: usize = 512;

/// Link memory that a user would want to hear of.
const LARGE_LINKS_BYTES: u64 = 512 << 20;

pub(crate) struct World {
    pub(crate) selector: Selector,
    pub(crate) timeout: Duration,
    /// Whether grouped receives may offer their buffers.
    pub(crate) direct_transfers: bool,
    /// Collectives that each local rank has enqueued.
    calls: Vec<AtomicU64>,
    /// The sum, over all transfers, of a hash of their two ranks: plus for sends, minus for receives.
    unmatched: AtomicU64,
    /// What dropped ranks leave behind. Dropping it waits for their calls, and so for all peers.
    remains: Mutex<Vec<Box<dyn Send>>>,
    /// After the remains, since their kernels may still fail.
    pub(crate) watchdog: Watchdog,
    /// After the remains too, so that an abort can end the wait for them.
    pub(crate) lender: Lender,
    inquiry: Arc<Inquiry>,
    /// After the remains, which wait for the kernels that use it.
    pub(crate) mesh: Arc<Mesh>,
    /// The way to ranks in other processes. Late, so that their loss is noticed during that wait.
    pub(crate) bootstrap: Option<Arc<Bootstrap>>,
}

impl World {
    pub(crate) fn check_size(ranks: usize) -> Result<(), Error> {
        match (1..=MAX_RANKS).contains(&ranks) {
            true => Ok(()),
            false => Err(Error::InvalidArgument(format!(
                "a communicator has 1 to {MAX_RANKS} ranks, not {ranks}"
            ))),
        }
    }

    pub(crate) fn new(
        topology: &Topology,
        fabric: Fabric,
        settings: &Settings,
        bootstrap: Option<&Arc<Bootstrap>>,
        connect: impl FnOnce(LinkLayout) -> Result<Mesh, oxccl_transports::Error>,
    ) -> Result<Arc<Self>, Error> {
        logging::init(&settings.log);
        for (name, value) in settings.variables() {
            log::info!(target: "oxccl::env", "{name} is set to {value}");
        }
        if let ignored @ [_, ..] = settings.ignored_variables() {
            log::info!(target: "oxccl::env", "these have no effect, unless a network plugin reads them: {}", ignored.join(", "));
        }
        let loaded = catalog::load(&settings.schedules).map_err(Box::new)?;
        if let Some(bootstrap) = bootstrap {
            agreement::on_schedules(bootstrap, &loaded)?;
        }
        let ranks = topology.gpus().len();
        let mut selector = Selector::new(loaded, ranks, fabric, settings, Purpose::Running);
        let layout = selector.layout;
        if settings
            .min_blocks
            .is_some_and(|blocks| blocks > layout.block_count)
        {
            logging::warn_once(&format!(
                "the least block count asked for is more than a rank can have: using {}",
                layout.block_count
            ));
        }
        let bytes = ranks as u64 * layout.bytes;
        if bytes > LARGE_LINKS_BYTES {
            let mebibytes = bytes >> 20;
            log::warn!(target: "oxccl::init", "links take {mebibytes} MiB on each rank, for NCCL_BUFFSIZE or a loaded schedule");
        }
        let mesh = connect(layout)?;
        selector.fit_to(&mesh, topology);
        if let Some(detour) = mesh
            .fallback_reason()
            .filter(|_| mesh.local_ranks().contains(&0))
        {
            log::warn!(target: "oxccl::init", "{detour}");
        }
        log::info!(
            target: "oxccl::init",
            "{ranks} ranks on {} links, with up to {} blocks each and FIFOs of {} bytes",
            mesh.kinds().join(" and "), layout.block_count, layout.simple_bytes
        );
        let allows_direct =
            |&collective: &_| settings.protocols.allows(collective, Protocol::Direct);
        let mesh = Arc::new(mesh);
        let inquiry = Arc::new(Inquiry::new(&mesh, bootstrap, settings.timeout));
        Ok(Arc::new(Self {
            selector,
            timeout: settings.timeout,
            direct_transfers: mesh.allows_direct()
                && !settings.literal
                && crate::Collective::ALL.iter().any(allows_direct),
            calls: mesh.local_ranks().map(|_| AtomicU64::new(0)).collect(),
            unmatched: AtomicU64::new(0),
            remains: Mutex::default(),
            watchdog: Watchdog::start(inquiry.clone())?,
            lender: Lender::of(&inquiry),
            inquiry,
            mesh,
            bootstrap: bootstrap.cloned(),
        }))
    }

    pub(crate) fn count_call(&self, rank: usize) {
        self.calls[rank - self.mesh.local_ranks().start].fetch_add(1, Ordering::Relaxed);
    }

    pub(crate) fn count_transfers(&self, rank: usize, group: &[Transfer]) {
        let hash = |from: usize, to: usize| {
            BuildHasherDefault::<DefaultHasher>::new().hash_one((from, to))
        };
        let weight = |transfer: &Transfer| match transfer.direction {
            Direction::Send => hash(rank, transfer.peer),
            Direction::Recv => hash(transfer.peer, rank).wrapping_neg(),
        };
        let weights = group
            .iter()
            .filter(|transfer| transfer.bytes > 0)
            .map(weight);
        self.unmatched
            .fetch_add(weights.fold(0, u64::wrapping_add), Ordering::Relaxed);
    }

    /// Whether some rank has yet to make its side of a call that another has made.
    fn lacks_a_call(&self) -> bool {
        let calls = || self.calls.iter().map(|calls| calls.load(Ordering::Relaxed));
        calls().min() != calls().max() || self.unmatched.load(Ordering::Relaxed) != 0
    }

    pub(crate) fn keep(&self, remains: Box<dyn Send>) {
        lock(&self.remains).push(remains);
    }

    /// Waits for the calls of the ranks, which have all been dropped.
    pub(crate) fn drain(&self) {
        // No rank is left to make a missing call, so those that wait for one can stop. Ranks in
        // other processes are not counted here, and may yet make theirs.
        if self.bootstrap.is_none() && self.lacks_a_call() {
            abort(&self.mesh);
        }
        release::for_good(&self.mesh);
        lock(&self.remains).clear();
    }

    /// The first failure, as `rank` should hear of it.
    pub(crate) fn status(&self, rank: usize) -> Result<(), Error> {
        self.inquiry.status(rank)
    }

    /// Runs `launch`, which waits if the GPU's queue is full. A failed call ahead of it would make that
    /// last for ever, so such a call is released, and its error given.
    pub(crate) fn launching(
        &self,
        rank: usize,
        launch: impl FnOnce() -> Result<(), Error>,
    ) -> Result<(), Error> {
        release::during(&self.mesh, rank, launch).and_then(|()| self.status(rank))
    }

    /// Fails all ranks, since `rank` cannot run a call that it has entered in the ledger.
    pub(crate) fn give_up(&self, rank: usize, error: &Error) {
        let failure = Failure::of(Failure::UNABLE, rank);
        (self.mesh.health()).fail_because(rank, failure, &error.to_string());
    }
}

/// Aborts at the program's wish.
pub(crate) fn abort(mesh: &Mesh) {
    let rank = mesh.local_ranks().start;
    (mesh.health()).fail_because(rank, Failure::of(Failure::ABORTED, rank), "");
    release::for_good(mesh);
}

impl Drop for World {
    fn drop(&mut self) {
        self.drain();
    }
}
