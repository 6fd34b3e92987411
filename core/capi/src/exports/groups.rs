//! The functions that open and close a group.

use std::time::Duration;

use crate::abi::error::{ApiError, Outcome};
use crate::abi::versioned::Header;
use crate::group::{close, open};

const SIM_INFO_MAGIC: u32 = 0x7468_5283;

/// `ncclSimInfo_t`.
#[repr(C)]
pub(crate) struct SimInfo {
    header: Header,
    pub(crate) microseconds: f32,
}

#[cfg(test)]
impl Default for SimInfo {
    fn default() -> Self {
        let mut header = Header::of::<Self>();
        header.magic = SIM_INFO_MAGIC;
        Self {
            header,
            microseconds: -1.0,
        }
    }
}

export!(
    fn ncclGroupStart() -> Outcome {
        open();
        Ok(())
    }

    unsafe fn ncclGroupEnd() -> Outcome {
        // SAFETY: the crate's contract.
        close(|batches| unsafe { batches.launch() })
    }

    unsafe fn ncclGroupSimulateEnd(info: *mut SimInfo) -> Outcome {
        close(|batches| {
            // SAFETY: the crate's contract.
            let info = unsafe { info.as_mut() }.filter(|info| info.header.magic == SIM_INFO_MAGIC);
            let info = info.ok_or_else(|| {
                ApiError::argument("the result was not initialised with NCCL_SIM_INFO_INITIALIZER")
            })?;
            info.microseconds = batches
                .estimate()?
                .div_duration_f32(Duration::from_micros(1));
            Ok(())
        })
    }
);
