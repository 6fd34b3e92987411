//! NCCL's plugins: network plugins as a [`Network`], and tuners.
//!
//! A network plugin has sends and receives that match in order, in registered memory. A link has a
//! *stream* for its flags, and a *rail* for its data on each of the rank's devices.

mod abi;
mod connection;
mod devices;
mod functions;
mod library;
mod link;
mod logger;
mod messages;
mod rail;
mod tuner;

use std::ffi::c_int;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use cudarc::driver::CudaContext;

use self::abi::{DMA_BUF, GPU_MEMORY, HOST_MEMORY};
use self::connection::{Duplex, Memory};
use self::devices::RankDevices;
use self::functions::{Device, Plugin};
use self::library::LoadError;
use self::link::{LinkInfo, PluginLink};
use self::messages::MessageLink;
use self::rail::Rail;
pub use self::tuner::{TunedCollective, Tuner, TunerAdvice};
use super::buffers::{ConnBuffers, Decoder, Encoder};
use super::loads::Loads;
use super::socket::SocketLink;
use super::traits::{Addresses, ConnectInfo, NetLink, Network, OpenArgs, first_rail};
use super::verbs::export_dma_buf;
use crate::bootstrap::DataPort;
use crate::memory::cuda::SetUp;
use crate::topology::PciPlace;

const DEFAULT_LIBRARY: &str = "libnccl-net.so";
/// Google's TCPXO declares host memory too, but fails every transfer that names some. And it chooses
/// one device for each GPU itself.
const TCPXO: &str = "FasTrak";

struct PluginNetwork {
    plugin: Arc<Plugin>,
    devices: Vec<Device>,
    /// How many devices the plugin has, if links must keep to their rails.
    rails: Option<c_int>,
    /// Each rank's devices.
    all: Vec<RankDevices>,
    /// The GPU that holds the FIFOs, if one does, and the kind of memory that they are registered as.
    gpu: Option<(Arc<CudaContext>, c_int)>,
    /// If the plugin does not reach host memory, a link's stream goes over TCP.
    reaches_host: bool,
    port: Arc<DataPort>,
    /// Whether `verbs` links could use the same devices, and `NCCL_NET` does not choose.
    wraps_verbs: bool,
}

/// Opens the first plugin of `NCCL_NET_PLUGIN` that works, or else the default one if it exists and
/// does more than wrap verbs. Many images have one that nobody has chosen.
pub(super) fn open(args: &OpenArgs) -> Result<Option<Box<dyn Network>>, String> {
    let found = find(args)?.filter(|it| {
        let gives_way = it.wraps_verbs && args.settings.plugins.is_none();
        if gives_way {
            let name = &it.plugin.name;
            log::info!(target: "oxccl::net", "plugin {name} wraps verbs, so verbs links come first; NCCL_NET={name} chooses it");
        }
        !gives_way
    });
    Ok(found.map(|it| Box::new(it) as _))
}

/// Opens the default plugin if [`open`] has passed it over for `verbs` links.
pub(super) fn open_wrapper(args: &OpenArgs) -> Result<Option<Box<dyn Network>>, String> {
    let found = args.settings.plugins.is_none().then(|| find(args).ok()?);
    Ok((found.flatten().filter(|it| it.wraps_verbs)).map(|it| Box::new(it) as _))
}

fn find(args: &OpenArgs) -> Result<Option<PluginNetwork>, String> {
    let list = args.settings.plugins.as_deref();
    if list.is_some_and(|list| list.eq_ignore_ascii_case("none")) {
        return Ok(None);
    }
    let set_up = args.context.map(|it| SetUp::enter(it)).transpose();
    let _set_up = set_up.map_err(|error| error.to_string())?;
    let id = BuildHasherDefault::<DefaultHasher>::new().hash_one(args.port.address(0));
    let names = list.unwrap_or(DEFAULT_LIBRARY).split(',').map(str::trim);
    let mut errors = Vec::new();
    for name in names.filter(|name| !name.is_empty()) {
        let plugin = Plugin::load(name, id);
        match plugin.and_then(|it| PluginNetwork::new(it, args).map_err(LoadError::Unusable)) {
            Ok(network) => {
                for error in errors {
                    log::warn!(target: "oxccl::net", "using plugin {name}, since {error}");
                }
                return Ok(Some(network));
            }
            Err(LoadError::Absent(_)) if list.is_none() => {}
            Err(LoadError::Absent(why) | LoadError::Unusable(why)) => {
                errors.push(format!("{name} cannot be used: {why}"));
            }
        }
    }
    match errors.is_empty() {
        true => Ok(None),
        false => Err(errors.join(", and ")),
    }
}

impl PluginNetwork {
    fn new(plugin: Plugin, args: &OpenArgs) -> Result<Self, String> {
        args.check_name(&plugin.name)?;
        let (settings, is_tcpxo) = (args.settings, plugin.name == TCPXO);
        let place = args.context.and_then(|it| PciPlace::of_gpu(it.cu_device()));
        let listed = plugin.devices()?;
        let rails = (settings.keeps_rails && !is_tcpxo).then_some(listed.len() as c_int);
        let (mut devices, distance) = devices::nearest(listed, place.as_ref());
        let own = (args.info.rank.checked_rem(devices.len())).ok_or("it has no device")?;
        if is_tcpxo {
            devices = vec![devices.swap_remove(own)];
        }
        if devices.iter().any(|device| device.needs_nccl_kernels) {
            return Err("what it receives must be unpacked by NCCL's own kernels".into());
        }
        let memories = devices.iter().fold(!0, |all, it| all & it.memories);
        let reaches_host = memories & HOST_MEMORY != 0 && !is_tcpxo;
        let near =
            (args.context).filter(|_| !reaches_host || distance <= settings.verbs.gpu_direct);
        let gpu = near.and_then(|context| {
            let exports = || devices::exports_dma_buf(context);
            let kind = devices::gpu_access(memories, &settings.verbs, exports)?;
            Some((context.clone(), kind))
        });
        if gpu.is_none() && !reaches_host {
            return Err("it reaches neither host memory nor a GPU of this rank".into());
        }
        let is_open_choice = settings.name.is_none() && settings.verbs.enabled;
        Ok(Self {
            plugin: Arc::new(plugin),
            wraps_verbs: is_open_choice && devices::are_rdma_ports(&devices),
            devices,
            rails,
            all: Vec::new(),
            gpu,
            reaches_host,
            port: args.port.clone(),
        })
    }

    fn own_devices(&self) -> RankDevices {
        RankDevices {
            nearest: self.devices.iter().map(|device| device.index).collect(),
            rails: self.rails,
        }
    }

    /// Our device for each rail of the link to `peer`.
    fn devices_for(&self, peer: usize) -> Vec<c_int> {
        (self.own_devices()).towards(&self.all[peer], self.port.info.rank < peer)
    }

    /// What the rails register of a link's `buffers`.
    fn memories(&self, buffers: &ConnBuffers) -> Result<Arc<[Memory]>, String> {
        let memory = |addresses, kind, dma_buf| Memory {
            addresses,
            kind,
            dma_buf,
        };
        let mut all = Vec::new();
        all.extend((self.reaches_host).then(|| memory(buffers.host(), HOST_MEMORY, None)));
        if let (Some((context, kind)), Some(addresses)) = (&self.gpu, buffers.gpu()) {
            let dma_buf = (*kind == DMA_BUF).then(|| export_dma_buf(context, &addresses));
            let dma_buf = dma_buf.transpose().map_err(|error| error.to_string())?;
            all.push(memory(addresses, GPU_MEMORY, dma_buf));
        }
        Ok(all.into())
    }
}

impl Network for PluginNetwork {
    fn addresses(&self) -> Addresses {
        serde_json::value::to_raw_value(&(&self.plugin.name, self.own_devices()))
            .unwrap_or_default()
    }

    fn set_addresses(&mut self, all: Vec<Addresses>) -> Result<(), String> {
        let own = &self.plugin.name;
        for (rank, addresses) in all.into_iter().enumerate() {
            match serde_json::from_str::<(String, RankDevices)>(addresses.get()) {
                Ok((name, devices)) if name == *own && devices.is_valid() => self.all.push(devices),
                _ => return Err(format!("rank {rank} has another plugin than {own}")),
            }
        }
        Ok(())
    }

    fn devices(&self) -> Vec<String> {
        let describe = |device: &Device| format!("{} of {}", device.name, self.plugin.name);
        self.devices.iter().map(describe).collect()
    }

    fn notice(&self) -> Option<String> {
        let name = &self.plugin.name;
        (self.wraps_verbs).then(|| {
            format!("plugin {name} drives RDMA devices in place of verbs links: NCCL_NET=IB or NCCL_NET={name} chooses")
        })
    }

    fn wants_gpu_memory(&self, peer: usize) -> bool {
        let is_near = |index: &c_int| self.devices.iter().any(|it| it.index == *index);
        self.gpu.is_some() && (!self.reaches_host || self.devices_for(peer).iter().all(is_near))
    }

    fn link(
        &mut self,
        peer: usize,
        buffers: &ConnBuffers,
    ) -> Result<(Box<dyn NetLink>, ConnectInfo), String> {
        let (devices, first) = (
            self.devices_for(peer),
            first_rail(self.port.info.rank, peer),
        );
        let count = devices.len();
        let device = |rail: usize| devices[(first + rail) % count];
        let (decoder, flags) = Decoder::handing_on_flags(buffers);
        let ends = (Encoder::new(buffers), decoder);
        let (stream, stream_info): (Box<dyn NetLink>, _) = match self.reaches_host {
            true => MessageLink::new(&self.plugin, device(0), ends)
                .map(|(link, info)| (Box::new(link) as _, info))?,
            false => (
                Box::new(SocketLink::new(&self.port, peer, ends)),
                Vec::new(),
            ),
        };
        let memories = self.memories(buffers)?;
        let listen = |rail| {
            let (duplex, info) = Duplex::listen(&self.plugin, device(rail), memories.clone())?;
            Ok((Rail::new(duplex, buffers.gpu()), info))
        };
        let (rails, rail_infos) = (0..count).map(listen).collect::<Result<_, String>>()?;
        let info = LinkInfo {
            has_gpu_memory: buffers.gpu().is_some(),
            stream: stream_info,
            rails: rail_infos,
        };
        let info = postcard::to_allocvec(&info).map_err(|error| error.to_string())?;
        let indices = Vec::from_iter((0..count).map(|rail| device(rail) as usize));
        let link = PluginLink::new(
            (stream, flags),
            rails,
            Loads::new(&indices),
            buffers,
            self.reaches_host,
        );
        Ok((Box::new(link), info))
    }
}
