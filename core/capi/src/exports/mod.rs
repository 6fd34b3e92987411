//! The exported functions, and the macros that export them.

/// Exports `pNAME` as a jump to `NAME`, which the linker binds to this library's own. A profiler
/// defines `ncclSend` and calls `pncclSend`.
macro_rules! profiled {
    ($name:ident) => {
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
    };
}

/// Exports each function under both of its names, with its outcome or panic as a result code.
/// An error in a function marked `#[member]` also fails the group around it.
macro_rules! export {
    ($(
        // `$never` matches nothing. It only lets the expansion repeat `unsafe`.
        $(#[$member:ident])? $(unsafe $(@$never:tt)?)?
        fn $name:ident($($argument:ident: $type:ty),* $(,)?) -> $outcome:ty $body:block
    )*) => {$(
        #[unsafe(no_mangle)]
        pub(crate) $(unsafe $($never)?)? extern "C" fn $name(
            $($argument: $type),*
        ) -> crate::abi::error::Code {
            let code = crate::abi::error::guard(stringify!($name), || -> $outcome { $body });
            $(crate::group::$member(code);)?
            crate::state::background::result(code)
        }
        profiled!($name);
    )*};
}

pub(crate) mod absent;
pub(crate) mod all_to_all_v;
pub(crate) mod calls;
pub(crate) mod create;
pub(crate) mod end;
pub(crate) mod features;
pub(crate) mod groups;
pub(crate) mod memory;
pub(crate) mod norm;
pub(crate) mod operators;
pub(crate) mod queries;
