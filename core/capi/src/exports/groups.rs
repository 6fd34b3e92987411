//! The functions that open and close a group.

use std::time::Duration;

use crate::abi::failure::{Code, Failure, SUCCESS, guard};
use crate::abi::versioned::Header;
use crate::group::{close, open};
use crate::state::background;

const SIM_INFO_MAGIC: u32 = 0x7468_5283;

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ncclGroupStart() -> Code {
    open();
    SUCCESS
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ncclGroupEnd() -> Code {
    background::result(guard("ncclGroupEnd", || {
        // SAFETY: the crate's contract.
        close(|batches| unsafe { batches.launch() })
    }))
}

/// `ncclSimInfo_t`.
#[repr(C)]
pub(crate) struct SimInfo {
    header: Header,
    pub(crate) microseconds: f32,
}

#[cfg(test)]
impl Default for SimInfo {
    fn default() -> Self {
        let (size, magic, version) = (size_of::<Self>(), SIM_INFO_MAGIC, 0);
        Self {
            header: Header {
                size,
                magic,
                version,
            },
            microseconds: -1.0,
        }
    }
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ncclGroupSimulateEnd(info: *mut SimInfo) -> Code {
    background::result(guard("ncclGroupSimulateEnd", || {
        close(|batches| {
            // SAFETY: the crate's contract.
            let info = unsafe { info.as_mut() }.filter(|info| info.header.magic == SIM_INFO_MAGIC);
            let info = info.ok_or_else(|| {
                Failure::argument("the result was not initialised with NCCL_SIM_INFO_INITIALIZER")
            })?;
            info.microseconds = batches
                .estimate()?
                .div_duration_f32(Duration::from_micros(1));
            Ok(())
        })
    }))
}
