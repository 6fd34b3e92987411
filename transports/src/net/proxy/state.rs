//! What a rank's own threads share with its progress thread.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};

use cudarc::driver::CudaContext;
use nix::sys::eventfd::EventFd;

use crate::link::LinkLayout;
use crate::memory::cuda::SetUp;
use crate::net::buffers::{CallLogReceiver, ConnBuffers};
use crate::{Error, Health, LinkKind, lock};

pub struct ProxyState {
    pub rank: usize,
    pub kind: LinkKind,
    pub health: Health,
    /// The layout of the links with each peer.
    pub layout: Box<dyn Fn(usize) -> LinkLayout + Send + Sync>,
    pub context: Option<Arc<CudaContext>>,
    /// For each peer, the GPU that holds the Simple FIFOs, if one does.
    pub fifo_contexts: Vec<Option<Arc<CudaContext>>>,
    pub buffers: Mutex<BTreeMap<usize, ConnBuffers>>,
    pub requests: Requests,
    /// A write to this descriptor ends the thread's sleep.
    pub wakeup: EventFd,
    pub is_asleep: AtomicBool,
}

/// What the rank asks of the thread.
#[derive(Default)]
pub struct Requests {
    /// The peers that calls have first used since the thread last looked.
    pub new_peers: Mutex<Vec<(usize, ConnBuffers)>>,
    /// How many [`Demand`](super::Demand)s there are.
    pub demands: Arc<AtomicUsize>,
    pub must_leave: AtomicBool,
    /// Whether the process is exiting, and cannot wait long for its peers.
    pub is_exiting: AtomicBool,
}

impl ProxyState {
    /// Makes the rank's GPU the calling thread's, which is how a plugin finds it.
    pub fn enter_gpu(&self) -> Option<SetUp> {
        SetUp::enter(self.context.as_ref()?).ok()
    }

    /// The buffers for `peer`, which are allocated when a call first uses it or when it connects.
    pub fn buffers(&self, peer: usize) -> Result<ConnBuffers, Error> {
        let mut all = lock(&self.buffers);
        if let Some(buffers) = all.get(&peer) {
            return Ok(buffers.clone());
        }
        let mut buffers = ConnBuffers::new((self.layout)(peer), self.fifo_contexts[peer].as_ref())?;
        buffers.memory.keep_from_children()?;
        let call_log = CallLogReceiver::new(&self.health, self.rank, peer);
        buffers.call_log = Some(Arc::new(call_log));
        all.insert(peer, buffers.clone());
        Ok(buffers)
    }
}
