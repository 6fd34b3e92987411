//! A rank's proxy: the threads that open its network links and forward its kernels' writes.

mod control;
mod credits;
mod demand;
mod link_state;
mod migration;
mod op_queue;
mod peer;
mod progress;
mod select;
mod setup;
mod state;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use cudarc::driver::CudaContext;
use nix::sys::eventfd::{EfdFlags, EventFd};

pub use self::demand::Demand;
use self::progress::ProgressThread;
use self::setup::SetupThread;
use self::state::{ProxyState, Requests};
use super::buffers::ConnBuffers;
use super::settings::NetworkSettings;
use crate::bootstrap::{Bootstrap, DataPort, own_cores};
use crate::link::LinkLayout;
use crate::timeouts::{NEEDED_PROXY_SPIN, PROXY_SPIN};
use crate::{Error, Health, Joined, LinkKind, lock, refused};

/// The rank's handle of its progress thread. Dropping it waits until the peers have everything that
/// was posted, or for the timeout.
pub struct Proxy {
    state: Arc<ProxyState>,
    thread: Mutex<Option<Joined>>,
    /// The devices, or the interface, that carry each rank's data.
    pub devices: Vec<Vec<String>>,
    /// Whether every rank has a network link whose FIFOs can lie in GPU memory.
    pub has_gpu_direct: bool,
    /// Whether the rank has a core besides the program's and the proxy's.
    pub has_spare_core: bool,
    /// Why a better network is not used, unless the user has chosen this one.
    pub(crate) notice: Option<String>,
}

impl Proxy {
    /// Agrees on a network and starts the thread, with no link yet. All ranks must call this.
    pub(crate) fn start(
        bootstrap: &Bootstrap,
        settings: &NetworkSettings,
        context: Option<&Arc<CudaContext>>,
        layout: impl Fn(usize) -> LinkLayout + Send + Sync + 'static,
        health: Health,
    ) -> Result<Self, Error> {
        let port = Arc::new(DataPort::open(bootstrap, settings.interfaces.as_deref())?);
        let cores = own_cores(bootstrap)?;
        let (kind, network, notice) = select::network(bootstrap, settings, context, &port, cores)?;
        let fifo_context = |peer| context.filter(|_| network.wants_gpu_memory(peer)).cloned();
        let fifo_contexts: Vec<_> = (0..bootstrap.ranks()).map(fifo_context).collect();
        let own = (network.devices(), fifo_contexts.iter().any(Option::is_some));
        let all = bootstrap.gather("to name its network devices", &own)?;
        let has_gpu_direct = all.iter().all(|it| it.1);
        let wakeup = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK);
        let state = Arc::new(ProxyState {
            rank: bootstrap.rank(),
            kind,
            health,
            layout: Box::new(layout),
            context: context.cloned(),
            fifo_contexts,
            buffers: Mutex::default(),
            requests: Requests::default(),
            wakeup: wakeup.map_err(refused("make an event descriptor"))?,
            is_asleep: AtomicBool::new(false),
        });
        let (own, network) = (state.clone(), Arc::new(Mutex::new(network)));
        let setup = SetupThread::start(state.clone(), network.clone())?;
        let serve = move || {
            let _set_up = own.enter_gpu();
            ProgressThread::new(&own, port, setup, network, cores).run();
        };
        Ok(Self {
            state,
            thread: Mutex::new(Some(Joined::spawn("proxy", serve)?)),
            devices: all.into_iter().map(|it| it.0).collect(),
            has_gpu_direct,
            has_spare_core: cores > 2,
            notice,
        })
    }

    pub(crate) fn kind(&self) -> LinkKind {
        self.state.kind
    }

    /// Gives the buffers for `peer`, which kernels can use at once. The thread connects meanwhile.
    pub(crate) fn open(&self, peer: usize) -> Result<ConnBuffers, Error> {
        let buffers = self.state.buffers(peer)?;
        if lock(&self.thread).is_none() {
            buffers.abandon();
        }
        lock(&self.state.requests.new_peers).push((peer, buffers.clone()));
        self.wake();
        Ok(buffers)
    }

    /// Wakes the thread, and keeps it polling while the result exists.
    pub fn demand(&self) -> Demand {
        let demand = Demand::new(&self.state.requests.demands);
        self.wake();
        demand
    }

    /// Once the rank's calls have ended, waits until the thread spins no more, unless it has a core to spare.
    pub fn await_idle(&self) {
        if self.has_spare_core {
            return;
        }
        std::thread::sleep(PROXY_SPIN);
        // A demand that is left by now is a graph's.
        if self.state.requests.demands.load(Ordering::SeqCst) > 0 {
            std::thread::sleep(NEEDED_PROXY_SPIN);
        }
    }

    fn wake(&self) {
        if self.state.is_asleep.swap(false, Ordering::SeqCst) {
            // If the write fails, the thread's sleep still ends within a millisecond.
            let _ = self.state.wakeup.write(1);
        }
    }

    /// Ends all links and the thread. If the process `is_exiting`, peers get only a second to take
    /// what was posted.
    pub fn leave(&self, is_exiting: bool) {
        let requests = &self.state.requests;
        requests.is_exiting.fetch_or(is_exiting, Ordering::Relaxed);
        requests.must_leave.store(true, Ordering::Release);
        self.wake();
        *lock(&self.thread) = None;
        // An exiting process may have calls left, and a later exit handler may wait for them.
        (lock(&self.state.buffers).values()).for_each(ConnBuffers::abandon);
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.leave(false);
    }
}
