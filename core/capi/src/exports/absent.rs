//! What oxccl does not offer. Programs that import these must load, and must not reach stock NCCL
//! with our communicators. None reads an argument, and C's callers clear their own away.

use std::ffi::c_int;

use crate::abi::failure::{Code, Failure, answer};
use crate::exports::profiling::profiled;

const DEVICE_API: &str = "NCCL's device API";
const PARAMETERS: &str = "NCCL's table of parameters; `oxccl doctor` lists the settings";
const NEW_LOG: &str = "changing the log's settings after the first communicator";

pub(crate) fn not_offered(feature: &str) -> Failure {
    Failure::usage(format!("oxccl does not offer {feature}"))
}

/// `ncclTeam_t`: a rank count, a rank and a stride.
#[repr(C)]
struct Team([c_int; 3]);

/// Exports functions that print an error, and give what `$result` makes of its code.
macro_rules! absent {
    ($type:ty = $result:expr; $($feature:expr => $($name:ident),*;)*) => {$($(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> $type {
            let result: fn(Code) -> $type = $result;
            result(answer(stringify!($name), || Err(not_offered($feature))))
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
    "suspending a communicator" => ncclCommSuspend, ncclCommResume;
    "growing a communicator" => ncclCommGetUniqueId, ncclCommGrow;
    PARAMETERS => ncclParamBind, ncclParamGet, ncclParamGetAllParameterKeys, ncclParamGetParameter,
        ncclParamGetStr, ncclParamGetI8, ncclParamGetI16, ncclParamGetI32, ncclParamGetI64,
        ncclParamGetU8, ncclParamGetU16, ncclParamGetU32, ncclParamGetU64;
}

// The rest have no result code. They give an empty team, a number that nothing has, or nothing.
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
