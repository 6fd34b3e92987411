//! The functions with which a program probes for optional features.

use std::ffi::{c_char, c_int};

use crate::abi::error::{ApiError, Outcome};
use crate::abi::versioned::{self, Header};
use crate::state::comm::Comm;

/// `ncclCommProperties_t`, as far as NCCL 2.30 has it. Its initialiser leaves later features off.
#[repr(C)]
pub(crate) struct Properties {
    pub(crate) header: Header,
    pub(crate) rank: c_int,
    pub(crate) ranks: c_int,
    pub(crate) device: c_int,
    pub(crate) nvml_device: c_int,
    pub(crate) has_device_api: bool,
    pub(crate) has_multimem: bool,
    pub(crate) device_network: c_int,
    /// Groups of ranks whose kernels can touch each other's windows.
    pub(crate) teams: c_int,
    pub(crate) has_one_sided_calls: bool,
    pub(crate) railed_device_network: c_int,
}

/// `ncclEncryptionConfig_t`.
#[repr(C)]
pub(crate) struct Encryption {
    header: Header,
    mode: c_int,
    key: *const c_char,
}

export!(
    unsafe fn ncclCommQueryProperties(comm: Comm, result: *mut Properties) -> Outcome {
        let (rank, ranks) = comm.with(|rank| Ok((rank.rank() as c_int, rank.ranks() as c_int)))?;
        let properties = Properties {
            header: Header::of::<Properties>(),
            rank,
            ranks,
            device: comm.with_metadata(|it| it.device)?,
            nvml_device: -1,
            has_device_api: false,
            has_multimem: false,
            device_network: 0,
            teams: ranks,
            has_one_sided_calls: false,
            railed_device_network: 0,
        };
        // SAFETY: the crate's contract.
        unsafe { versioned::write(result, &properties, "NCCL_COMM_PROPERTIES_INITIALIZER") }
    }

    unsafe fn ncclSetEncryption(config: *const Encryption) -> Outcome {
        const PLAIN_TEXT: c_int = 0;
        let unset = Encryption {
            header: Header::of::<Encryption>(),
            mode: PLAIN_TEXT,
            key: std::ptr::null(),
        };
        // SAFETY: the crate's contract.
        let config =
            unsafe { versioned::read(config, unset, "NCCL_ENCRYPTION_CONFIG_INITIALIZER") }?;
        match config.mode {
            PLAIN_TEXT => Ok(()),
            _ => Err(ApiError::not_offered("encryption")),
        }
    }
);
