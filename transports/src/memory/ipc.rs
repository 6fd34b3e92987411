//! Maps GPU memory into other processes, through CUDA IPC.

use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, LazyLock};

use cudarc::driver::{CudaContext, sys};
use serde::{Deserialize, Serialize};

use super::cuda::{self, Attempt, SetUp};
use super::p2p;
use crate::Error;

/// The driver exports whole blocks of this size to processes and devices, so ours must hold nothing else.
pub(crate) const EXPORTED_BLOCK: usize = 2 << 20;

/// What lets another rank map an allocation: the owner's process, its address there, and the
/// driver's handle.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Handle(pub(crate) [u64; Handle::WORDS]);

/// Tells this process from all others. A pid alone can repeat from one container to the next, and
/// a random number after a fork.
#[doc(hidden)]
pub fn this_process() -> u64 {
    static SEED: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    SEED.hash_one(std::process::id())
}

impl Handle {
    pub(crate) const WORDS: usize = 10;

    /// Exports the allocation that starts at `address`.
    pub(crate) fn export(context: &CudaContext, address: u64) -> Result<Self, Error> {
        let _set_up = SetUp::enter(context)?;
        let mut words = [0; Self::WORDS];
        [words[0], words[1]] = [this_process(), address];
        // SAFETY: the other words are as long as a handle, and the driver checks the address.
        unsafe { sys::cuIpcGetMemHandle(words[2..].as_mut_ptr().cast(), address) }
            .to("export GPU memory")?;
        Ok(Self(words))
    }
}

/// Another rank's GPU memory.
pub(crate) struct Import {
    /// The context that maps the memory, unless the memory is this process's own.
    context: Option<Arc<CudaContext>>,
    pub(crate) address: u64,
}

impl Import {
    pub(crate) fn open(context: &Arc<CudaContext>, handle: Handle) -> Result<Self, Error> {
        let _set_up = SetUp::enter(context)?;
        let [process, mut address, handle @ ..] = handle.0;
        if process == this_process() {
            p2p::open_owner_of(context, address)?;
            let context = None;
            return Ok(Self { context, address });
        }
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        // SAFETY: any 64 bytes are a handle, which the driver checks. The pointer is to a local.
        unsafe {
            let handle = std::mem::transmute::<[u64; 8], sys::CUipcMemHandle>(handle);
            sys::cuIpcOpenMemHandle_v2(&mut address, handle, flags)
        }
        .to("map the peer's GPU memory")?;
        let context = Some(context.clone());
        Ok(Self { context, address })
    }
}

impl Drop for Import {
    fn drop(&mut self) {
        let address = self.address;
        if let Some(context) = &self.context {
            cuda::free_when_idle(context, move || {
                // SAFETY: the mapping is ours, and by then no call is left to use it.
                unsafe { sys::cuIpcCloseMemHandle(address) };
            });
        }
    }
}
