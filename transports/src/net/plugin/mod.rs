//! NCCL's network plugins as a [`Network`].
//!
//! A plugin has sends and receives that match in order, in registered memory. A link has a
//! connection each way, and packs its writes into their messages.

mod abi;
mod connection;
mod library;
mod link;
mod logger;
mod slots;

use std::cmp::Reverse;
use std::sync::Arc;

use cudarc::driver::CudaContext;

use super::buffers::ConnBuffers;
use super::traits::{ConnectInfo, NetLink, Network, OpenArgs};
use crate::topology::PciPlace;
use library::{Device, LoadError, Plugin};
use link::PluginLink;
use slots::Slots;

const DEFAULT_LIBRARY: &str = "libnccl-net.so";
/// Google's TCPXO declares host memory too, but fails every transfer that names some.
const GPU_MEMORY_ONLY: &str = "FasTrak";

struct PluginNetwork {
    plugin: Plugin,
    device: Device,
    /// The GPU that holds the slots, if the plugin cannot reach host memory.
    gpu: Option<Arc<CudaContext>>,
    /// Slots outlive their link: freeing GPU memory waits for kernels that may need the proxy.
    slots: Vec<Arc<Slots>>,
}

fn libraries(list: Option<&str>) -> impl Iterator<Item = &str> {
    let is_none = list.is_some_and(|list| list.eq_ignore_ascii_case("none"));
    let names = list.unwrap_or(DEFAULT_LIBRARY).split(',').map(str::trim);
    names.filter(move |name| !is_none && !name.is_empty())
}

/// Whether a plugin of `list` goes by the name `network` only in versions of the ABI that oxccl lacks.
pub(super) fn is_only_for_nccl(list: Option<&str>, network: &str) -> bool {
    libraries(list).any(|name| library::has_only_for_nccl(name, network))
}

/// Opens the first plugin of `NCCL_NET_PLUGIN` that works, or else the default one if it exists.
pub(super) fn open(args: &OpenArgs) -> Result<Option<Box<dyn Network>>, String> {
    let list = args.settings.plugins.as_deref();
    let mut errors = Vec::new();
    for name in libraries(list) {
        let plugin = Plugin::load(name, args.context);
        match plugin.and_then(|it| PluginNetwork::new(it, args).map_err(LoadError::Unusable)) {
            Ok(network) => {
                for error in errors {
                    log::warn!(target: "oxccl::net", "using plugin {name}, since {error}");
                }
                return Ok(Some(Box::new(network)));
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
        let device = nearest(plugin.devices()?, args).ok_or("it has no device")?;
        if device.needs_nccl_kernels {
            return Err("what it receives must be unpacked by NCCL's own kernels".into());
        }
        let has = |memory| device.memories & memory != 0;
        let gpu = match args.context {
            _ if has(abi::HOST_MEMORY) && &*plugin.name != GPU_MEMORY_ONLY => None,
            Some(context) if has(abi::GPU_MEMORY) => Some(context.clone()),
            _ => return Err("it reaches neither host memory nor a GPU of this rank".into()),
        };
        Ok(Self {
            plugin,
            device,
            gpu,
            slots: Vec::new(),
        })
    }
}

/// The fastest of the devices that are closest to the rank's GPU. Ranks take turns among equals.
fn nearest(mut devices: Vec<Device>, args: &OpenArgs) -> Option<Device> {
    let gpu = args.context.and_then(|it| PciPlace::of_gpu(it.cu_device()));
    let score = |device: &Device| {
        let places = gpu.as_ref().zip(PciPlace::at(&device.pci_path));
        let distance = places.map(|(gpu, card)| gpu.distance(&card));
        (distance.map(Reverse), device.megabits)
    };
    let best = devices.iter().map(score).max()?;
    devices.retain(|device| score(device) == best);
    let turn = args.info.rank.checked_rem(devices.len())?;
    devices.into_iter().nth(turn)
}

impl Network for PluginNetwork {
    fn devices(&self) -> Vec<String> {
        vec![format!("{} of {}", self.device.name, self.plugin.name)]
    }

    fn link(
        &mut self,
        _peer: usize,
        buffers: &ConnBuffers,
    ) -> Result<(Box<dyn NetLink>, ConnectInfo), String> {
        let make = || Slots::new(self.gpu.as_ref()).map_err(|error| error.to_string());
        let slots = [make()?, make()?].map(Arc::new);
        self.slots.extend(slots.clone());
        let (link, info) = PluginLink::new(&self.plugin, self.device.index, buffers, slots)?;
        Ok((Box::new(link), info))
    }
}
