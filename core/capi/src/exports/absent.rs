//! The functions that oxccl does not offer. Programs that import them must load, and must not reach
//! stock NCCL with our communicators. They declare no arguments, since in C the caller removes them.

use std::ffi::c_int;

use crate::abi::error::{ApiError, Code, guard};

const DEVICE_API: &str = "NCCL's device API";
const PARAMETERS: &str = "NCCL's table of parameters; `oxccl doctor` lists the settings";
const NEW_LOG: &str = "changing the log's settings after the first communicator";

/// `ncclTeam_t`: a rank count, a rank and a stride.
#[repr(C)]
struct Team([c_int; 3]);

/// Exports functions that print an error, and return what `$result` makes of its code.
macro_rules! absent {
    ($type:ty = $result:expr; $($feature:expr => $($name:ident),*;)*) => {$($(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> $type {
            let result: fn(Code) -> $type = $result;
            result(guard(stringify!($name), || Err(ApiError::not_offered($feature))))
        }
        profiled!($name);
    )*)*};
}

absent! {
    Code = |code| code;
    DEVICE_API => ncclDevCommCreate, ncclDevCommDestroy, ncclWinGetUserPtr, ncclGetLsaDevicePointer,
        ncclGetLsaMultimemDevicePointer, ncclGetMultimemDevicePointer, ncclGetPeerDevicePointer,
        ncclGetCftDeviceLeInfo, ncclGetMultimemDeviceLeInfo, ncclGetPeerDeviceLeInfo,
        ncclLsaBarrierCreateRequirement, ncclGinBarrierCreateRequirement,
        ncclGinInboxA2ACreateRequirement, ncclGinOutboxCreateRequirement, ncclLLA2ACreateRequirement;
    "one-sided calls" => ncclPutSignal, ncclSignal, ncclWaitSignal;
    "growing a communicator" => ncclCommGetUniqueId, ncclCommGrow;
    PARAMETERS => ncclParamBind, ncclParamGet, ncclParamGetAllParameterKeys, ncclParamGetParameter,
        ncclParamGetStr, ncclParamGetI8, ncclParamGetI16, ncclParamGetI32, ncclParamGetI64,
        ncclParamGetU8, ncclParamGetU16, ncclParamGetU32, ncclParamGetU64;
}

// The rest have no result code. They return an empty team, -1 or nothing.
absent! {
    Team = |_| Team([0; 3]);
    DEVICE_API => ncclTeamWorld, ncclTeamLsa, ncclTeamRail, ncclTeamCft, ncclTeamCftMultimem;
}

absent! {
    c_int = |_| -1;
    DEVICE_API => ncclTeamRankToWorld, ncclTeamRankToLsa, ncclLLA2ACalcSlots;
}

absent! {
    () = drop;
    PARAMETERS => ncclParamDumpAll;
    NEW_LOG => ncclResetDebugInit, ncclResetDebugInitInternal;
}
