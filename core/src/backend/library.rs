//! The kernels and tables on a communicator's GPUs. None is freed early: a graph may refer to it.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::CStr;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use oxccl_kernels::cuda::{Compiler, Kernel, Tables};
use oxccl_transports::Mesh;

use super::device::Device;
use super::stream_order::StreamOrder;
use crate::selection::Candidate;
use crate::world::World;
use crate::{Error, Settings, lock};

pub(crate) fn compiler(settings: &Settings) -> Compiler {
    Compiler {
        library: settings.nvrtc.clone(),
        toolkits: settings.toolkits.clone(),
        cache: settings.cache_dir.clone(),
    }
}

/// For each rank in this process.
type PerRank<T> = Vec<Arc<T>>;
/// Each of those ranks' kernels from one source.
type Loaded = Vec<Vec<Kernel>>;

pub(super) struct Library {
    pub(super) devices: PerRank<Device>,
    /// The rank that the first device belongs to.
    first_rank: usize,
    compiler: Compiler,
    /// By source, and empty until loaded.
    modules: Mutex<HashMap<String, Arc<Mutex<Loaded>>>>,
    tables: Mutex<Vec<(Arc<Candidate>, PerRank<Tables>)>>,
    /// Kernels use it, so it may have to outlast its world.
    mesh: Arc<Mesh>,
}

impl Library {
    pub(super) fn new(devices: PerRank<Device>, world: &World) -> Self {
        Self {
            devices,
            first_rank: world.mesh.local_ranks().start,
            compiler: compiler(&world.selector.settings),
            modules: Mutex::default(),
            tables: Mutex::default(),
            mesh: world.mesh.clone(),
        }
    }

    pub(super) fn device(&self, rank: usize) -> &Arc<Device> {
        &self.devices[rank - self.first_rank]
    }

    pub(super) fn is_aborted(&self) -> bool {
        self.mesh.health().is_aborted()
    }

    /// Waits until a load is safe, and holds off the launches of `devices` for as long as the result
    /// lives.
    ///
    /// The driver's load waits for running kernels, and blocks other threads' launches meanwhile.
    /// If a kernel is waiting for one of those, neither ends. So this waits outside the driver.
    fn await_quiet<'a>(
        &self,
        devices: &'a [Arc<Device>],
        world: &World,
        rank: usize,
    ) -> Result<Vec<MutexGuard<'a, StreamOrder>>, Error> {
        let hold = |device: &'a Arc<Device>| {
            let order = device.try_hold()?;
            // Another thread may start a capture at any time, so its stream is a last resort.
            let is_peer = !Arc::ptr_eq(device, self.device(rank)) && self.owns(device);
            ((is_peer && !world.lacks_a_call()) || !order.is_busy(&device.context)).then_some(order)
        };
        let mut warn_at = Some(Instant::now() + Duration::from_secs(10));
        loop {
            if let Some(quiet) = devices.iter().map(hold).collect() {
                return Ok(quiet);
            }
            world.status(rank)?;
            if warn_at.take_if(|at| Instant::now() > *at).is_some() {
                log::warn!(
                    target: "oxccl::init",
                    "rank {rank} must load a kernel, and waits for earlier calls to end. A thread \
                     that drives several ranks must make each call on all of them before the next, \
                     or prepare the calls first"
                );
            }
            std::thread::sleep(Duration::from_micros(100));
        }
    }

    fn owns(&self, device: &Arc<Device>) -> bool {
        self.devices.iter().any(|own| Arc::ptr_eq(own, device))
    }

    /// Loads `source` into each context that lacks it.
    fn load(
        &self,
        source: &str,
        names: &[&CStr],
        world: &World,
        rank: usize,
    ) -> Result<Loaded, Error> {
        let known = |device: &Arc<Device>| device.modules.get(source);
        if let Some(modules) = self.devices.iter().map(known).collect() {
            return Ok(modules);
        }
        let mut cubins: HashMap<u32, Vec<u8>> = HashMap::new();
        for sm in self.devices.iter().map(|device| device.sm) {
            if let Entry::Vacant(entry) = cubins.entry(sm) {
                entry.insert(self.compiler.cubin_to_run(source, sm)?);
            }
        }
        let mut around = Device::around(&self.devices);
        around.retain(|device| device.has_local_peers || self.owns(device));
        let _quiet = self.await_quiet(&around, world, rank)?;
        let load = |device: &Arc<Device>| match known(device) {
            Some(kernels) => Ok(kernels),
            None => {
                let code = (source, &cubins[&device.sm][..]);
                Ok(device.modules.load(&device.context, code, names)?)
            }
        };
        self.devices.iter().map(load).collect()
    }

    /// `rank`'s kernels from `source`. The first rank to ask loads them for all, since its own
    /// kernel would soon be waiting for the others.
    pub(super) fn kernels<const N: usize>(
        &self,
        source: &str,
        names: [&CStr; N],
        world: &World,
        rank: usize,
    ) -> Result<[Kernel; N], Error> {
        // Ranks that are still at earlier calls must get their kernels while this one loads.
        let slot = lock(&self.modules)
            .entry(source.into())
            .or_default()
            .clone();
        let mut modules = lock(&slot);
        if modules.is_empty() {
            *modules = self.load(source, &names, world, rank)?;
        }
        Ok(std::array::from_fn(|index| {
            modules[rank - self.first_rank][index]
        }))
    }

    /// `rank`'s tables for `candidate`. The first rank to ask uploads them for all.
    pub(super) fn tables(
        &self,
        candidate: &Arc<Candidate>,
        rank: usize,
    ) -> Result<Arc<Tables>, Error> {
        let mut tables = lock(&self.tables);
        if let Some((_, uploaded)) = tables
            .iter()
            .find(|(known, _)| Arc::ptr_eq(known, candidate))
        {
            return Ok(uploaded[rank - self.first_rank].clone());
        }
        let upload = |(rank, device): (usize, &Arc<Device>)| {
            Tables::upload(&device.context, &candidate.plan, rank).map(Arc::new)
        };
        let uploaded: PerRank<Tables> = (self.first_rank..)
            .zip(&self.devices)
            .map(upload)
            .collect::<Result<_, _>>()?;
        tables.push((candidate.clone(), uploaded.clone()));
        Ok(uploaded[rank - self.first_rank].clone())
    }

    pub(super) fn table_bytes(&self, rank: usize) -> usize {
        lock(&self.tables)
            .iter()
            .map(|(_, tables)| tables[rank - self.first_rank].bytes())
            .sum()
    }
}
