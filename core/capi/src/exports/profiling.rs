//! The second name of each of NCCL's functions. A profiler defines `ncclSend` and calls `pncclSend`.

/// Exports `pNAME` as a jump to `NAME`, which the linker binds to this library's own.
macro_rules! profiled {
    ($($name:ident),*) => {$(
        const _: () = {
            // SAFETY: a jump leaves the arguments and the return address as they are.
            #[unsafe(naked)]
            #[unsafe(export_name = concat!("p", stringify!($name)))]
            extern "C" fn alias() {
                #[cfg(target_arch = "x86_64")]
                std::arch::naked_asm!(concat!("jmp ", stringify!($name)));
                #[cfg(not(target_arch = "x86_64"))]
                std::arch::naked_asm!(concat!("b ", stringify!($name)));
            }
        };
    )*};
}
pub(crate) use profiled;

// Functions that a macro exports get their second name from that macro.
profiled! {
    ncclGetVersion, ncclGetErrorString, ncclGetLastError, ncclGetUniqueId, ncclSetEncryption,
    ncclCommInitRank, ncclCommInitRankConfig, ncclCommInitRankScalable, ncclCommInitAll,
    ncclCommSplit, ncclCommShrink, ncclCommCount, ncclCommUserRank, ncclCommCuDevice,
    ncclCommGetAsyncError, ncclCommMemStats, ncclCommQueryProperties, ncclCommFinalize,
    ncclCommDestroy, ncclCommAbort, ncclCommRevoke, ncclMemAlloc, ncclMemFree, ncclCommRegister,
    ncclCommDeregister, ncclCommWindowRegister, ncclCommWindowDeregister, ncclRedOpCreatePreMulSum,
    ncclRedOpDestroy, ncclGroupStart, ncclGroupEnd, ncclGroupSimulateEnd
}
