//! The kernels and tables on a communicator's GPUs. None is freed early: a graph may refer to it.

use std::collections::HashMap;
use std::ffi::CStr;
use std::sync::{Arc, Mutex, MutexGuard, TryLockError};
use std::time::{Duration, Instant};

use cudarc::driver::CudaContext;
use oxccl_kernels::cuda::{Compiler, Kernel, Module, Tables};

use super::stream_order::StreamOrder;
use crate::selection::Candidate;
use crate::world::World;
use crate::{Error, Settings, lock};

pub(crate) fn compiler(settings: &Settings) -> Compiler {
    Compiler {
        library: settings.nvrtc.clone(),
        toolkits: vec!["/usr/local/cuda".into()],
        cache: settings.cache_dir.clone(),
    }
}

/// One rank's GPU.
pub(super) struct Device {
    pub(super) context: Arc<CudaContext>,
    /// Its architecture, such as 90.
    pub(super) sm: u32,
    /// Held while the rank launches.
    pub(super) order: Mutex<StreamOrder>,
}

/// For each rank in this process.
type PerRank<T> = Vec<Arc<T>>;

pub(super) struct Library {
    pub(super) devices: Vec<Device>,
    /// The rank that the first device belongs to.
    first_rank: usize,
    compiler: Compiler,
    /// By source, and empty until loaded.
    modules: Mutex<HashMap<String, Arc<Mutex<PerRank<Module>>>>>,
    tables: Mutex<Vec<(Arc<Candidate>, PerRank<Tables>)>>,
}

impl Library {
    pub(super) fn new(devices: Vec<Device>, first_rank: usize, settings: &Settings) -> Self {
        Self {
            devices,
            first_rank,
            compiler: compiler(settings),
            modules: Mutex::default(),
            tables: Mutex::default(),
        }
    }

    pub(super) fn device(&self, rank: usize) -> &Device {
        &self.devices[rank - self.first_rank]
    }

    /// Waits until a load is safe, and holds off all launches for as long as the result lives.
    ///
    /// The driver's load waits for running kernels, and blocks other threads' launches meanwhile.
    /// If a kernel is waiting for one of those, neither ends. So this waits outside the driver.
    fn await_quiet(
        &self,
        world: &World,
        rank: usize,
    ) -> Result<Vec<MutexGuard<'_, StreamOrder>>, Error> {
        let mut warn_at = Some(Instant::now() + Duration::from_secs(10));
        loop {
            let mut quiet = Vec::new();
            for (other, device) in (self.first_rank..).zip(&self.devices) {
                let order = match device.order.try_lock() {
                    Ok(order) => order,
                    Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
                    Err(TryLockError::WouldBlock) => break,
                };
                // Another thread may start a capture at any time, so its stream is a last resort.
                if (other == rank || world.lacks_a_call()) && order.is_busy(&device.context)? {
                    break;
                }
                quiet.push(order);
            }
            if quiet.len() == self.devices.len() {
                return Ok(quiet);
            }
            drop(quiet);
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
            let mut cubins: HashMap<u32, Vec<u8>> = HashMap::new();
            for Device { sm, .. } in &self.devices {
                if !cubins.contains_key(sm) {
                    cubins.insert(*sm, self.compiler.cubin_to_run(source, *sm)?);
                }
            }
            let _quiet = self.await_quiet(world, rank)?;
            let mut loaded: Vec<Arc<Module>> = Vec::new();
            for Device { context, sm, .. } in &self.devices {
                let same_context = |other: &Device| other.context.cu_ctx() == context.cu_ctx();
                loaded.push(
                    match self.devices[..loaded.len()].iter().position(same_context) {
                        Some(earlier) => loaded[earlier].clone(),
                        None => Arc::new(Module::load(context, &cubins[sm], &names)?),
                    },
                );
            }
            *modules = loaded;
        }
        Ok(std::array::from_fn(|index| {
            modules[rank - self.first_rank].kernels()[index]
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
        let upload = |(rank, device): (usize, &Device)| {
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
