//! What the driver says of a GPU, and the hardware model that all ranks derive from that.

use std::collections::HashMap;

use cudarc::driver::sys::CUdevice_attribute as Attribute;
use cudarc::driver::{CudaContext, result};
use oxccl_transports::cuda::{Attempt, driver_version, uuid};
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::selection::HardwareModel;

/// How many GPUs the driver shows.
pub fn gpu_count() -> Result<usize, Error> {
    driver_version()?;
    Ok(result::device::get_count().to("count the GPUs")? as usize)
}

/// One rank's GPU.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct GpuInfo {
    pub(crate) uuid: [u8; 16],
    /// The architecture, such as 90.
    pub(super) sm: u32,
    multiprocessors: u32,
    cache_bytes: u32,
}

impl GpuInfo {
    pub(crate) fn of(context: &CudaContext) -> Result<Self, Error> {
        let ask = |attribute| context.attribute(attribute).to("ask about a GPU");
        let major = ask(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)? as u32;
        let minor = ask(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)? as u32;
        let sm = 10 * major + minor;
        if sm < 70 {
            let gpu = context.ordinal();
            return Err(Error::Unsupported(format!(
                "GPU {gpu} is sm_{sm}, and oxccl needs sm_70 or later"
            )));
        }
        Ok(Self {
            uuid: uuid(context.cu_device())?,
            sm,
            multiprocessors: ask(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as u32,
            cache_bytes: ask(Attribute::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)? as u32,
        })
    }

    /// The model of all ranks' `gpus`. Ranks on one GPU split its SMs, and every rank gets the
    /// smallest resulting budget, or `sm_budget` if that is less.
    pub(crate) fn model(
        gpus: &[Self],
        sm_budget: u32,
        network: bool,
    ) -> Result<HardwareModel, Error> {
        let mut sharers: HashMap<_, u32> = HashMap::new();
        for gpu in gpus {
            *sharers.entry(gpu.uuid).or_default() += 1;
        }
        let mut sm_budget = sm_budget.max(1);
        for (rank, gpu) in gpus.iter().enumerate() {
            let (ranks, all) = (sharers[&gpu.uuid], gpu.multiprocessors);
            if ranks > all {
                return Err(Error::Unsupported(format!(
                    "{ranks} ranks cannot run at once on the {all} SMs of rank {rank}'s GPU"
                )));
            }
            sm_budget = sm_budget.min(all / ranks);
        }
        Ok(HardwareModel {
            gpus: sharers.len() as u32,
            sm_budget,
            sharing_processes: 0,
            cache_bytes: gpus.iter().map(|gpu| gpu.cache_bytes).min().unwrap_or(0),
            // `Selector::fit_to` corrects this once the links are made.
            lines_are_atomic: true,
            has_network: network,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_ranks_get_the_smallest_sm_budget() {
        let budget = |gpus: &[(u8, u32)], most| {
            let gpu = |&(gpu, multiprocessors): &(u8, u32)| GpuInfo {
                uuid: [gpu; 16],
                sm: 90,
                multiprocessors,
                cache_bytes: 1 << 20,
            };
            let gpus: Vec<_> = gpus.iter().map(gpu).collect();
            Some(GpuInfo::model(&gpus, most, false).ok()?.sm_budget)
        };
        assert_eq!(budget(&[(0, 132), (1, 108)], u32::MAX), Some(108));
        assert_eq!(budget(&[(0, 132), (1, 108), (0, 132)], u32::MAX), Some(66));
        assert_eq!(budget(&[(0, 132), (0, 132)], 33), Some(33));
        assert_eq!(budget(&[(0, 2); 3], u32::MAX), None);
    }
}
