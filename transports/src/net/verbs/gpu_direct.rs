//! GPUDirect RDMA: whether a device may reach FIFOs in GPU memory, and by which mapping.

use std::ops::Range;
use std::os::fd::{AsFd, FromRawFd, OwnedFd};
use std::sync::Arc;

use cudarc::driver::{CudaContext, sys};
use ibverbs_sys::ibv_access_flags as Access;

use super::device::{Device, MemoryRegion, ProtectionDomain};
use super::endpoint::Endpoint;
use super::path::Reach;
use crate::Error;
use crate::memory::cuda::{Attempt, DeviceMemory, SetUp};
use crate::memory::ipc::EXPORTED_BLOCK;
use crate::net::settings::VerbsSettings;

/// A dma-buf of one allocation. Registrations keep the dma-buf alive.
pub fn export(context: &CudaContext, memory: &Range<u64>) -> Result<OwnedFd, Error> {
    let _entered = SetUp::enter(context)?;
    let kind = sys::CUmemRangeHandleType::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD;
    let (mut file, bytes) = (-1, (memory.end - memory.start) as usize);
    // SAFETY: a handle of this kind is one int, and a descriptor that is then ours.
    unsafe {
        sys::cuMemGetHandleForAddressRange((&raw mut file).cast(), memory.start, bytes, kind, 0)
            .to("export GPU memory as a dma-buf")?;
        Ok(OwnedFd::from_raw_fd(file))
    }
}

/// How the kernel maps GPU memory for a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Mapping {
    DmaBuf,
    /// The module `nvidia-peermem` lets GPU memory be registered as host memory is.
    PeerMemory,
}

impl Mapping {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::DmaBuf => "dma-buf",
            Self::PeerMemory => "nvidia-peermem",
        }
    }
}

/// Registers some GPU memory with `device`, to see whether that works.
pub(super) fn try_registering(
    context: &Arc<CudaContext>,
    device: &Arc<Device>,
    mapping: Mapping,
) -> Result<(), String> {
    // A GPU that shares the CPU's memory, as in a DGX Spark, must not be reached in this way.
    let support = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED;
    if context.attribute(support) == Ok(0) {
        return Err("the GPU does not support GPUDirect RDMA".to_owned());
    }
    let memory =
        DeviceMemory::uninitialised(context, EXPORTED_BLOCK).map_err(|it| it.to_string())?;
    let start = memory.address();
    let file = (mapping == Mapping::DmaBuf)
        .then(|| export(context, &(start..start + EXPORTED_BLOCK as u64)))
        .transpose()
        .map_err(|it| it.to_string())?;
    let dma_buf = file.as_ref().map(|file| (file.as_fd(), start));
    let bytes = std::ptr::slice_from_raw_parts_mut(start as *mut u8, EXPORTED_BLOCK);
    let (domain, access) = (
        ProtectionDomain::new(device)?,
        Access::IBV_ACCESS_REMOTE_WRITE,
    );
    // SAFETY: the region goes before the memory, and no queue pair can reach it.
    unsafe { MemoryRegion::new(&domain, bytes, dma_buf, access) }.map(drop)
}

/// How `port` will reach GPU memory, or why it will not. `trial` is left out for a rank without a GPU.
pub(super) fn decide(
    port: &Endpoint,
    settings: &VerbsSettings,
    trial: Option<impl Fn(Mapping) -> Result<(), String>>,
) -> Result<Mapping, String> {
    let trial = trial.ok_or("the rank has no GPU")?;
    let (name, distance, farthest) = (port.name(), port.distance, settings.gpu_direct);
    if distance > farthest {
        return Err(format!(
            "the path from the GPU to {name} is {distance}, beyond NCCL_NET_GDR_LEVEL={farthest}"
        ));
    }
    if Reach::between(port, port).is_none() {
        return Err(format!(
            "{name} is a full member of no partition, so it cannot read from itself"
        ));
    }
    let by_dma_buf = match settings.dma_buf {
        true => trial(Mapping::DmaBuf),
        false => Err("NCCL_DMABUF_ENABLE=0".to_owned()),
    };
    let Err(first) = by_dma_buf else {
        return Ok(Mapping::DmaBuf);
    };
    match trial(Mapping::PeerMemory) {
        Ok(()) => Ok(Mapping::PeerMemory),
        Err(second) if second == first => Err(first),
        Err(second) => Err(format!(
            "dma-buf fails ({first}), and so does nvidia-peermem ({second})"
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::super::endpoint::{select, tests::port};
    use super::super::ports::GidKind;
    use super::*;
    use crate::topology::Level;

    #[test]
    fn gpu_memory_needs_a_gpu_a_short_path_and_one_kind_of_registration() {
        use Mapping::{DmaBuf, PeerMemory};
        type Change = fn(&mut Endpoint, &mut VerbsSettings);
        let ports = [port("mlx5_0", &[(0, "fe80::1", GidKind::InfiniBand)])];
        let outcome = |change: Change, working: Option<&[Mapping]>| {
            let mut settings = VerbsSettings::default();
            let mut end = select(&ports, &[], None, &settings).unwrap().remove(0);
            end.distance = Level::Pxb;
            change(&mut end, &mut settings);
            let trial = working.map(|working| {
                move |it: Mapping| match working.contains(&it) {
                    true => Ok(()),
                    false => Err(format!("no {}", it.name())),
                }
            });
            decide(&end, &settings, trial)
        };
        let (usual, both): (Change, _) = (|_, _| {}, Some(&[DmaBuf, PeerMemory][..]));
        assert_eq!(outcome(usual, both), Ok(DmaBuf));
        assert_eq!(outcome(usual, Some(&[PeerMemory])), Ok(PeerMemory));
        assert_eq!(outcome(|_, it| it.dma_buf = false, both), Ok(PeerMemory));
        for (refusal, words) in [
            (outcome(usual, None), "no GPU"),
            (
                outcome(|it, _| it.distance = Level::Phb, both),
                "mlx5_0 is PHB",
            ),
            (
                outcome(|_, it| it.gpu_direct = Level::Loc, both),
                "GDR_LEVEL=LOC",
            ),
            (
                outcome(|it, _| it.partitions[0].key = 1, both),
                "full member",
            ),
            (
                outcome(usual, Some(&[])),
                "(no dma-buf), and so does nvidia-peermem (no nv",
            ),
        ] {
            assert!(refusal.unwrap_err().contains(words), "{words}");
        }
    }
}
