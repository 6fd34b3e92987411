//! What oxccl does not offer. Programs that import these must load, and must not reach stock NCCL
//! with our communicators. None reads an argument, and C's callers clear their own away.

use std::ffi::c_int;

use crate::failure::{Code, Failure, answer};

const DEVICE_API: &str = "NCCL's device API";

fn refuse(function: &str, feature: &str) -> Code {
    answer(function, || {
        Err(Failure::usage(format!("oxccl does not offer {feature}")))
    })
}

macro_rules! absent {
    ($($feature:expr => $($name:ident),*;)*) => {$($(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> Code {
            refuse(stringify!($name), $feature)
        }
    )*)*};
}

absent! {
    DEVICE_API => ncclDevCommCreate, ncclDevCommDestroy, ncclCommQueryProperties, ncclWinGetUserPtr,
        ncclGetLsaDevicePointer, ncclGetLsaMultimemDevicePointer, ncclGetPeerDevicePointer;
    "one-sided calls" => ncclPutSignal, ncclSignal, ncclWaitSignal;
    "suspending a communicator" => ncclCommSuspend, ncclCommResume;
    "growing a communicator" => ncclCommGetUniqueId, ncclCommGrow;
}

/// `ncclTeam_t`: a rank count, a rank and a stride.
#[repr(C)]
struct Team([c_int; 3]);

/// It has no result code, so it gives an empty team.
#[unsafe(no_mangle)]
extern "C" fn ncclTeamLsa() -> Team {
    refuse("ncclTeamLsa", DEVICE_API);
    Team([0; 3])
}
