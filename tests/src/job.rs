//! Runs a suite's teams with a process for each rank, over links of a chosen kind.

use std::sync::Mutex;

use oxccl::algorithms::Nodes;
use oxccl::{
    Call, Collective, Communicator, DataType, Error, Protocol, ReduceOp, Settings, UniqueId,
};

use crate::{Backend, local_settings, pass_in_processes};

/// The links between a team's processes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Links {
    /// `p2p`, with buffers that stay unmapped.
    P2p,
    /// `p2p`, with buffers from oxccl's allocator.
    Shared,
    /// `host`.
    Host,
    /// `tcp`.
    Tcp,
    /// `tcp` between odd and even ranks, and otherwise the backend's best.
    Mixed,
}

impl Links {
    /// The protocols that the suites try on them. `mixed_links` has the others.
    pub fn protocols(self, backend: Backend) -> &'static [Protocol] {
        match (self, backend) {
            (Self::Shared, _) => &Protocol::ALL,
            (Self::P2p, _) | (Self::Host, Backend::Host) => {
                &[Protocol::Ll, Protocol::Ll128, Protocol::Simple]
            }
            (Self::Host, Backend::Gpu) => &[Protocol::Ll, Protocol::Simple],
            (Self::Tcp | Self::Mixed, _) => &[Protocol::Simple],
        }
    }

    /// What a communicator of 3 or more ranks calls them.
    pub(crate) fn kinds(self, backend: Backend) -> &'static [&'static str] {
        match (self, backend) {
            (Self::P2p | Self::Shared, _) => &["p2p"],
            (Self::Host, _) => &["host"],
            (Self::Tcp, _) => &["tcp"],
            (Self::Mixed, Backend::Host) => &["host", "tcp"],
            (Self::Mixed, Backend::Gpu) => &["p2p", "tcp"],
        }
    }

    /// The ranks of each pretend node.
    pub(crate) fn nodes(links: Option<Self>, ranks: usize) -> Nodes {
        let nodes = match links {
            Some(Self::Tcp) => ranks,
            Some(Self::Mixed) => 2,
            _ => 1,
        };
        let node = |first| (first as u32..ranks as u32).step_by(nodes).collect();
        Nodes::new((0..nodes).map(node).collect()).unwrap()
    }

    /// Makes `settings` give `rank` these links.
    pub fn apply(self, rank: usize, settings: &mut Settings) {
        settings.interfaces = local_settings().interfaces;
        settings.verbs.enabled = false;
        match self {
            Self::P2p => (settings.local_register, settings.graph_register) = (false, false),
            Self::Shared => {}
            Self::Host => settings.p2p_links = false,
            Self::Tcp => settings.host_id = Some(rank.to_string()),
            Self::Mixed => settings.host_id = Some((rank % 2).to_string()),
        }
    }
}

/// The CPU communicator over which the running job shares ids and waits.
static JOB: Mutex<Option<Communicator>> = Mutex::new(None);

/// Runs `part` in each of `ranks` processes, and fails if any does.
pub fn as_job(ranks: usize, part: impl FnOnce()) {
    pass_in_processes(ranks, 1, |mut place| {
        *JOB.lock().unwrap() = Some(place.join(&local_settings()).unwrap());
        part();
        JOB.lock().unwrap().take();
    });
}

/// This process's rank in the running job, or nothing outside one.
pub fn own_rank() -> Option<usize> {
    JOB.lock().unwrap().as_ref().map(Communicator::rank)
}

/// The largest of each of the CPU ranks' bytes. The ranks wait for each other here.
pub fn largest_of_all<const N: usize>(
    rank: &mut Communicator,
    mut bytes: [u8; N],
) -> Result<[u8; N], Error> {
    let address = bytes.as_mut_ptr() as u64;
    let call = Call {
        input: address,
        output: address,
        op: ReduceOp::Max,
        ..Call::without_buffers(Collective::AllReduce, N, DataType::U8)
    };
    // SAFETY: the bytes outlive the wait.
    let outcome = unsafe { rank.enqueue(&call, std::ptr::null_mut()) };
    outcome.and(rank.synchronize()).map(|()| bytes)
}

/// Waits for all processes of the running job, if there is one.
pub(crate) fn await_all() {
    if let Some(rank) = JOB.lock().unwrap().as_mut() {
        largest_of_all(rank, [0]).unwrap();
    }
}

/// The same new id in all processes of the running job, which wait for each other here.
pub(crate) fn next_id() -> UniqueId {
    let mut job = JOB.lock().unwrap();
    let rank = job.as_mut().expect("a team of processes needs `as_job`");
    let bytes = match rank.rank() {
        0 => UniqueId::new(&local_settings()).unwrap().to_bytes(),
        _ => [0; 128],
    };
    UniqueId::from_bytes(&largest_of_all(rank, bytes).unwrap()).unwrap()
}
