//! Links over RoCE and InfiniBand.
//!
//! Bytes go by RDMA WRITE from the outbox's FIFOs to the same place in the peer's inbox. The link's
//! own credits say that the place is free. Flags go as small messages, which the peer's proxy checks
//! and stores. A link has a *rail* for each pair of ports that it uses, and *stripes* its bytes over
//! the reliable connections of all rails.

mod device;
mod endpoint;
mod events;
mod gpu_direct;
mod link;
mod pairing;
mod path;
mod ports;
mod queue_pair;
mod rail;
#[cfg(test)]
mod softroce;
mod stripes;

use std::collections::BTreeSet;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use cudarc::driver::CudaContext;
use serde::{Deserialize, Serialize};

use self::device::Device;
use self::endpoint::Endpoint;
use self::gpu_direct::Mapping;
pub(super) use self::gpu_direct::export as export_dma_buf;
use self::link::StripedLink;
pub use self::ports::{Gid, GidKind, RdmaPort, rdma_ports};
use self::rail::Rail;
use super::buffers::ConnBuffers;
use super::settings::VerbsSettings;
use super::traits::{Addresses, ConnectInfo, NetLink, Network, OpenArgs, first_rail};
use crate::refused;
use crate::topology::PciPlace;

/// This network's name in `NCCL_NET`.
pub const NAME: &str = "IB";

/// A rank's ports, as all other ranks know them.
#[derive(Serialize, Deserialize)]
struct RankPorts {
    ports: Vec<Endpoint>,
    queue_pairs: u8,
}

/// One of the rank's ports.
struct Port {
    device: Arc<Device>,
    /// How the port reaches GPU memory, or why it cannot.
    gpu_direct: Result<Mapping, String>,
}

struct Verbs {
    rank: usize,
    settings: VerbsSettings,
    keeps_rails: bool,
    context: Option<Arc<CudaContext>>,
    /// The open ports, in the order of `own.ports`.
    ports: Vec<Port>,
    own: RankPorts,
    /// Every rank's ports.
    all: Vec<RankPorts>,
}

/// Opens the ports that the settings select.
pub(super) fn open(args: &OpenArgs) -> Result<Option<Box<dyn Network>>, String> {
    let mut verbs = Verbs::open(args.info.rank, &args.settings.verbs, args.context)?;
    verbs.keeps_rails = args.settings.keeps_rails;
    args.check_name(NAME)?;
    Ok(Some(Box::new(verbs)))
}

impl Verbs {
    fn open(
        rank: usize,
        settings: &VerbsSettings,
        context: Option<&Arc<CudaContext>>,
    ) -> Result<Self, String> {
        if !settings.enabled {
            return Err("NCCL_IB_DISABLE=1".to_owned());
        }
        let gpu = context.and_then(|context| PciPlace::of_gpu(context.cu_device()));
        let ends = endpoint::select(&rdma_ports()?, &endpoint::subnets(), gpu.as_ref(), settings)?;
        // Before Linux 5.12 a fork would separate registered pages from their process. The call fails
        // if another library has registered memory already, and then there is nothing we can do.
        // SAFETY: it only sets up the library's own bookkeeping.
        unsafe { ibverbs_sys::ibv_fork_init() };
        let port = |end: &Endpoint| {
            let device = Device::open(&end.device).map_err(refused(format!("open {}", end.device)));
            let device = Arc::new(device.map_err(|error| error.to_string())?);
            let trial =
                context.map(|context| |it| gpu_direct::try_registering(context, &device, it));
            let gpu_direct = gpu_direct::decide(end, settings, trial);
            Ok(Port { device, gpu_direct })
        };
        Ok(Self {
            rank,
            settings: settings.clone(),
            keeps_rails: false,
            context: context.cloned(),
            ports: ends.iter().map(port).collect::<Result<_, String>>()?,
            own: RankPorts {
                ports: ends,
                queue_pairs: settings.queue_pairs,
            },
            all: Vec::new(),
        })
    }

    /// The pairs of ports for `peer`, as indices of ours and of the peer's.
    fn pairs(&self, peer: usize) -> Vec<[usize; 2]> {
        let (ours, theirs) = (&self.own.ports, &self.all[peer].ports);
        pairing::pair(ours, theirs, self.rank < peer, self.keeps_rails)
    }

    /// How each rail to `peer` reaches FIFOs in GPU memory, or why the link has none there.
    fn gpu_direct(&self, peer: usize) -> Result<Vec<Mapping>, String> {
        let pairs = self.pairs(peer).into_iter();
        pairs
            .map(|[ours, _]| self.ports[ours].gpu_direct.clone())
            .collect()
    }
}

impl Network for Verbs {
    fn addresses(&self) -> Addresses {
        serde_json::value::to_raw_value(&self.own).unwrap_or_default()
    }

    fn set_addresses(&mut self, all: Vec<Addresses>) -> Result<(), String> {
        let all = all.into_iter().map(|it| serde_json::from_str(it.get()));
        self.all = (all.collect::<Result<_, _>>())
            .map_err(|error| format!("a peer's list of ports makes no sense: {error}"))?;
        let is_unreachable = |&peer: &usize| peer != self.rank && self.pairs(peer).is_empty();
        let Some(peer) = (0..self.all.len()).find(is_unreachable) else {
            return Ok(());
        };
        let [ours, theirs] = [&self.own, &self.all[peer]].map(|rank| {
            let ports: Vec<_> = rank.ports.iter().map(Endpoint::to_string).collect();
            ports.join(", ")
        });
        Err(format!("{ours} cannot talk to rank {peer}'s {theirs}"))
    }

    /// The nearest of the ports that lead to ranks with other ports than ours, if there are such ranks.
    fn devices(&self) -> Vec<String> {
        let is_ours = |end: &Endpoint| self.own.ports.iter().any(|own| own.gid == end.gid);
        let far = (0..self.all.len()).filter(|&peer| !self.all[peer].ports.iter().all(is_ours));
        let mut pairs: Vec<_> = far.flat_map(|peer| self.pairs(peer)).collect();
        if pairs.is_empty() {
            pairs = self.pairs(self.rank);
        }
        let mut used: BTreeSet<_> = pairs.into_iter().map(|[ours, _]| ours).collect();
        let nearest = used.iter().map(|&it| self.own.ports[it].distance).min();
        used.retain(|&it| Some(self.own.ports[it].distance) == nearest);
        used.iter().map(|&it| self.own.ports[it].name()).collect()
    }

    fn wants_gpu_memory(&self, peer: usize) -> bool {
        self.gpu_direct(peer).is_ok()
    }

    fn wakers(&self) -> Vec<BorrowedFd<'_>> {
        self.ports.iter().map(|port| port.device.waker()).collect()
    }

    fn link(
        &mut self,
        peer: usize,
        buffers: &ConnBuffers,
    ) -> Result<(Box<dyn NetLink>, ConnectInfo), String> {
        let theirs = &self.all[peer];
        let queue_pairs = u16::from(self.own.queue_pairs.min(theirs.queue_pairs).max(1));
        let mappings = self.gpu_direct(peer);
        let needs_dma_buf = mappings.iter().flatten().any(|&it| it == Mapping::DmaBuf);
        let dma_buf = (self.context.as_ref().zip(buffers.gpu()))
            .filter(|_| needs_dma_buf)
            .map(|(context, memory)| gpu_direct::export(context, &memory))
            .transpose()
            .map_err(|error| error.to_string())?;
        let (mut rails, mut routes) = (Vec::new(), Vec::new());
        for [here, there] in self.pairs(peer) {
            let ends = [self.own.ports[here].clone(), theirs.ports[there].clone()];
            routes.push(format!("{} to {}", ends[0], ends[1]));
            let Port { device, gpu_direct } = &self.ports[here];
            let dma_buf = dma_buf
                .as_ref()
                .filter(|_| *gpu_direct == Ok(Mapping::DmaBuf));
            let dma_buf = dma_buf.map(AsFd::as_fd);
            let mut rail = Rail::new(device, ends, queue_pairs, buffers, dma_buf)?;
            if buffers.gpu().is_some() {
                rail.flush_before_flags()?;
            }
            rails.push((here, rail));
        }
        let memory = match mappings {
            Ok(mut mappings) => {
                mappings.dedup();
                let names = Vec::from_iter(mappings.into_iter().map(Mapping::name));
                format!("GPUDirect RDMA by {}", names.join(", "))
            }
            Err(why) => format!("through host memory, since {why}"),
        };
        log::info!(
            target: "oxccl::init",
            "rank {}'s verbs link to rank {peer}: {}; queue pairs on each: {queue_pairs}; {memory}",
            self.rank,
            routes.join(", "),
        );
        let first = first_rail(self.rank, peer).checked_rem(rails.len());
        rails.rotate_left(first.unwrap_or(0));
        let link = StripedLink::new(rails, queue_pairs, buffers, &self.settings);
        let info = link.connect_info()?;
        Ok((Box::new(link), info))
    }
}
