//! A rank's proxy: the thread that opens its network links and forwards its kernels' writes.

mod control;
mod link_state;
mod peer;
mod progress;
mod select;
mod state;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use cudarc::driver::CudaContext;
use nix::sys::eventfd::{EfdFlags, EventFd};

use self::progress::ProgressThread;
use self::state::{ProxyState, Requests};
use super::buffers::ConnBuffers;
use super::settings::NetworkSettings;
use crate::bootstrap::{Bootstrap, DataPort};
use crate::link::LinkLayout;
use crate::{Error, Health, Joined, LinkKind, lock, refused};

/// The rank's handle of its progress thread. Dropping it waits until the peers have everything that
/// was posted, or for the timeout.
pub struct Proxy {
    state: Arc<ProxyState>,
    thread: Mutex<Option<Joined>>,
    pub(crate) kind: LinkKind,
    /// The devices, or the interface, that carry each rank's data.
    pub devices: Vec<Vec<String>>,
    /// Why a better network is not used, unless the user has chosen this one.
    pub(crate) notice: Option<String>,
}

impl Proxy {
    /// Agrees on a network and starts the thread, with no link yet. All ranks must call this.
    pub(crate) fn start(
        bootstrap: &Bootstrap,
        settings: &NetworkSettings,
        context: Option<&Arc<CudaContext>>,
        layout: LinkLayout,
        health: Health,
    ) -> Result<Self, Error> {
        let port = Arc::new(DataPort::open(bootstrap, settings.interfaces.as_deref())?);
        let (kind, network, notice) = select::network(bootstrap, settings, context, &port)?;
        let devices = bootstrap.gather("to name its network devices", &network.devices())?;
        let fifo_context = |peer| context.filter(|_| network.wants_gpu_memory(peer)).cloned();
        let wakeup = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK);
        let state = Arc::new(ProxyState {
            rank: bootstrap.rank(),
            health,
            layout,
            fifo_contexts: (0..bootstrap.ranks()).map(fifo_context).collect(),
            buffers: Mutex::default(),
            requests: Requests::default(),
            wakeup: wakeup.map_err(refused("make an event descriptor"))?,
            is_asleep: AtomicBool::new(false),
        });
        let own = state.clone();
        let serve = move || ProgressThread::new(&own, port, network).run();
        Ok(Self {
            state,
            thread: Mutex::new(Some(Joined::spawn("proxy", serve)?)),
            kind,
            devices,
            notice,
        })
    }

    /// Gives the buffers for `peer`, which kernels can use at once. The thread connects meanwhile.
    pub(crate) fn open(&self, peer: usize) -> Result<ConnBuffers, Error> {
        let buffers = self.state.buffers(peer)?;
        lock(&self.state.requests.new_peers).push(peer);
        self.wake();
        Ok(buffers)
    }

    /// Makes the thread poll without sleeping for a while, so that its sleep does not delay a call.
    pub fn wake(&self) {
        (self.state.requests.was_called).store(true, Ordering::Relaxed);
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
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.leave(false);
    }
}
