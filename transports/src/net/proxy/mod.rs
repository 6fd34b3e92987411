//! One rank's network links, as its own threads see them.

pub(super) mod control;
mod peer;
pub(super) mod progress;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use cudarc::driver::CudaContext;
use nix::sys::eventfd::{EfdFlags, EventFd};

use crate::bootstrap::{Bootstrap, DataPort};
use crate::link::LinkLayout;
use crate::net::call_log::CallLogReceiver;
use crate::net::proxy::progress::ProgressThread;
use crate::net::select::{OpenArgs, choose, waiver};
use crate::net::socket::worker::SocketWorker;
use crate::net::{ConnBuffers, NetworkSettings};
use crate::{Error, Health, LinkKind, lock, refused, spawn};

/// Unless the user says otherwise, a rank gets a courier for each so many cores, up to two.
const CORES_FOR_COURIER: usize = 4;
const USUAL_COURIERS: usize = 2;
const MAX_COURIERS: usize = 16;

/// What a rank shares with its proxy.
pub(in crate::net) struct ProxyState {
    pub(in crate::net) kind: LinkKind,
    pub(in crate::net) shared: Health,
    rank: usize,
    layout: LinkLayout,
    /// For each peer, the GPU that holds the Simple FIFOs, if one does.
    fifo_contexts: Vec<Option<Arc<CudaContext>>>,
    buffers: Mutex<BTreeMap<usize, ConnBuffers>>,
    /// Peers that the rank has named since the proxy last looked.
    pub(in crate::net) wanted: Mutex<Vec<usize>>,
    pub(in crate::net) must_leave: AtomicBool,
    pub(in crate::net) is_in_haste: AtomicBool,
    was_called: AtomicBool,
    pub(in crate::net) is_asleep: AtomicBool,
    pub(in crate::net) bell: EventFd,
}

impl ProxyState {
    /// The memory for `peer`, which is allocated when the rank names it or when it connects.
    pub(in crate::net) fn buffers(&self, peer: usize) -> Result<ConnBuffers, Error> {
        let mut all = lock(&self.buffers);
        if let Some(buffers) = all.get(&peer) {
            return Ok(buffers.clone());
        }
        let mut buffers = ConnBuffers::new(self.layout, self.fifo_contexts[peer].as_ref())?;
        buffers.memory.keep_from_children()?;
        buffers.clerk = Some(Arc::new(CallLogReceiver::new(
            &self.shared,
            self.rank,
            peer,
        )));
        all.insert(peer, buffers.clone());
        Ok(buffers)
    }

    /// Whether the rank has made a call since the last time.
    pub(in crate::net) fn was_called(&self) -> bool {
        self.was_called.swap(false, Ordering::Relaxed)
    }
}

/// Dropping it waits until the peers have everything that was posted, or for the timeout.
pub(crate) struct Proxy {
    desk: Arc<ProxyState>,
    thread: Mutex<Option<JoinHandle<()>>>,
    /// The devices, or the interface, that carry each rank's data.
    pub(crate) devices: Vec<Vec<String>>,
    /// Why a better network is not used, unless the user has chosen this one.
    pub(crate) notice: Option<String>,
}

impl Proxy {
    /// Agrees on a network and starts the proxy, with no link yet. All ranks must call this.
    pub(crate) fn start(
        bootstrap: &Bootstrap,
        settings: &NetworkSettings,
        context: Option<&Arc<CudaContext>>,
        layout: LinkLayout,
        shared: Health,
    ) -> Result<Self, Error> {
        let port = DataPort::open(bootstrap, settings.interfaces.as_deref())?;
        let seat = bootstrap.info();
        let (waiver, mut settings) = (waiver(bootstrap, settings)?, settings.clone());
        settings.name.take_if(|_| waiver.is_some());
        let settings = &settings;
        let mut choice = choose(
            bootstrap,
            &OpenArgs {
                settings,
                seat,
                context,
            },
        )?;
        choice.passed_over.extend(waiver);
        let is_detour =
            settings.name.is_none() && (choice.network.is_none() || !choice.passed_over.is_empty());
        let notice = is_detour.then(|| {
            let over = format!("hosts talk over {} links", choice.kind.name());
            [&[over], &choice.passed_over[..]].concat().join("; ")
        });
        let network = choice.network;
        let devices = (network.as_ref()).map_or_else(|| vec![port.interface()], |it| it.devices());
        let devices = bootstrap.gather("to name its network devices", &devices)?;
        let wants_gpu_memory = |peer| network.as_ref().is_some_and(|it| it.wants_gpu_memory(peer));
        let fifo_context = |peer| context.filter(|_| wants_gpu_memory(peer)).cloned();
        let bell = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK);
        let desk = Arc::new(ProxyState {
            kind: choice.kind,
            shared,
            rank: bootstrap.rank(),
            layout,
            fifo_contexts: (0..seat.ranks).map(fifo_context).collect(),
            buffers: Mutex::default(),
            wanted: Mutex::default(),
            must_leave: AtomicBool::new(false),
            is_in_haste: AtomicBool::new(false),
            was_called: AtomicBool::new(false),
            is_asleep: AtomicBool::new(false),
            bell: bell.map_err(refused("make an event descriptor"))?,
        });
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let couriers = settings
            .socket_threads
            .unwrap_or(USUAL_COURIERS.min(cores / CORES_FOR_COURIER));
        let couriers = (0..couriers.min(MAX_COURIERS)).filter(|_| network.is_none());
        let couriers = couriers
            .map(|_| SocketWorker::start())
            .collect::<Result<_, _>>()?;
        let own = desk.clone();
        let serve = move || ProgressThread::new(&own, &own.shared, port, network, couriers).run();
        Ok(Self {
            desk,
            thread: Mutex::new(Some(spawn("proxy", serve)?)),
            devices,
            notice,
        })
    }

    pub(crate) fn kind(&self) -> LinkKind {
        self.desk.kind
    }

    /// Gives the memory for `peer`, which can be used at once. The proxy connects meanwhile.
    pub(crate) fn open(&self, peer: usize) -> Result<ConnBuffers, Error> {
        let buffers = self.desk.buffers(peer)?;
        lock(&self.desk.wanted).push(peer);
        self.wake();
        Ok(buffers)
    }

    /// Has the proxy watch the mailboxes closely for a while.
    pub(crate) fn wake(&self) {
        self.desk.was_called.store(true, Ordering::Relaxed);
        if self.desk.is_asleep.swap(false, Ordering::SeqCst) {
            // It looks again soon in any case.
            let _ = self.desk.bell.write(1);
        }
    }

    /// Ends all links and the proxy. In haste, the peers get a second to fetch what was posted.
    pub(crate) fn leave(&self, is_in_haste: bool) {
        self.desk
            .is_in_haste
            .fetch_or(is_in_haste, Ordering::Relaxed);
        self.desk.must_leave.store(true, Ordering::Release);
        self.wake();
        if let Some(thread) = lock(&self.thread).take() {
            let _ = thread.join();
        }
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.leave(false);
    }
}
