//! GPUDirect RDMA: whether a device may reach FIFOs in GPU memory, and the dma-buf that lets it.

use std::ops::Range;
use std::os::fd::{AsFd, FromRawFd, OwnedFd};
use std::sync::Arc;

use cudarc::driver::{CudaContext, sys};
use ibverbs_sys::ibv_access_flags as Access;

use super::device::{Device, MemoryRegion, ProtectionDomain};
use super::endpoint::Endpoint;
use crate::Error;
use crate::memory::cuda::{Attempt, DeviceMemory, SetUp};
use crate::memory::ipc::EXPORTED_BLOCK;
use crate::topology::Level;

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

/// Registers some GPU memory with `device`, to see whether that works.
pub(super) fn try_registering(
    context: &Arc<CudaContext>,
    device: &Arc<Device>,
) -> Result<(), String> {
    let memory =
        DeviceMemory::uninitialised(context, EXPORTED_BLOCK).map_err(|it| it.to_string())?;
    let start = memory.address();
    let file =
        export(context, &(start..start + EXPORTED_BLOCK as u64)).map_err(|it| it.to_string())?;
    let bytes = std::ptr::slice_from_raw_parts_mut(start as *mut u8, EXPORTED_BLOCK);
    let (domain, access) = (
        ProtectionDomain::new(device)?,
        Access::IBV_ACCESS_REMOTE_WRITE,
    );
    // SAFETY: the region goes before the memory, and no queue pair can reach it.
    unsafe { MemoryRegion::new(&domain, bytes, Some((file.as_fd(), start)), access) }.map(drop)
}

/// Whether `port` will reach GPU memory, or why not. `trial` is left out for a rank without a GPU.
pub(super) fn decide(
    port: &Endpoint,
    farthest: Level,
    trial: Option<impl FnOnce() -> Result<(), String>>,
) -> Result<(), String> {
    let trial = trial.ok_or("the rank has no GPU")?;
    if port.distance > farthest {
        let (name, distance) = (port.name(), port.distance);
        return Err(format!(
            "the path from the GPU to {name} is {distance}, beyond NCCL_NET_GDR_LEVEL={farthest}"
        ));
    }
    trial()
}

#[cfg(test)]
mod tests {
    use super::super::endpoint::{select, tests::port};
    use super::super::ports::GidKind;
    use super::*;
    use crate::net::settings::VerbsSettings;

    #[test]
    fn gpu_memory_needs_a_gpu_a_short_path_and_a_registration() {
        let settings = VerbsSettings::default();
        let ports = [port("mlx5_0", &[(0, "fe80::1", GidKind::InfiniBand)])];
        let end = select(&ports, &[], None, &settings).unwrap().remove(0);
        let outcome = |distance, farthest, trial: Option<Result<(), &str>>| {
            let trial = trial.map(|outcome| move || outcome.map_err(String::from));
            decide(
                &Endpoint {
                    distance,
                    ..end.clone()
                },
                farthest,
                trial,
            )
        };
        let (usual, works) = (settings.gpu_direct, Some(Ok(())));
        assert_eq!(outcome(Level::Pxb, usual, works), Ok(()));
        assert_eq!(outcome(Level::Sys, Level::Sys, works), Ok(()));
        for (refusal, words) in [
            (outcome(Level::Pix, usual, None), "no GPU"),
            (outcome(Level::Phb, usual, works), "mlx5_0 is PHB"),
            (outcome(Level::Pix, Level::Loc, works), "GDR_LEVEL=LOC"),
            (outcome(Level::Pix, usual, Some(Err("refused"))), "refused"),
        ] {
            assert!(refusal.unwrap_err().contains(words), "{words}");
        }
    }
}
