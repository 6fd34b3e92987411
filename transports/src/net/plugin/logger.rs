//! The `printf`-like function through which a plugin logs.
//!
//! Stable Rust can call a C-variadic function but cannot define one. So a few instructions do what
//! C's `va_start` does, and hand the resulting `va_list` to `vsnprintf`.

use std::arch::naked_asm;
use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_int, c_ulong, c_void};

use log::Level;

use super::abi::Logger;

thread_local! {
    static LAST_WARNING: RefCell<Option<String>> = const { RefCell::new(None) };
}

unsafe extern "C" {
    /// On both architectures a `va_list` is passed as its address.
    fn vsnprintf(to: *mut u8, room: usize, format: *const c_char, values: *mut c_void) -> c_int;
}

pub(super) fn logger() -> Logger {
    // SAFETY: the function's instructions follow the calling convention of a `Logger`.
    unsafe { std::mem::transmute::<unsafe extern "C" fn(), Logger>(collect_values) }
}

/// What a plugin has warned of on this thread since the last call. A failed call gives no other text.
pub(super) fn take_warning() -> Option<String> {
    LAST_WARNING.take()
}

/// The frame is the System V register save area of 176 bytes, and then the `va_list`.
#[cfg(target_arch = "x86_64")]
#[unsafe(naked)]
unsafe extern "C" fn collect_values() {
    naked_asm!(
        "sub rsp, 216",
        "mov [rsp + 40], r9",
        ".irp n, 0, 1, 2, 3, 4, 5, 6, 7",
        r"movaps [rsp + 48 + 16 * \n], xmm\n",
        ".endr",
        "mov dword ptr [rsp + 176], 40",
        "mov dword ptr [rsp + 180], 48",
        "lea rax, [rsp + 224]",
        "mov [rsp + 184], rax",
        "mov [rsp + 192], rsp",
        "lea r9, [rsp + 176]",
        "call {write}",
        "add rsp, 216",
        "ret",
        write = sym write,
    )
}

/// The frame is its record, AAPCS64's `va_list` at 16, the vector registers at 48, and the three
/// free integer registers at 184.
#[cfg(target_arch = "aarch64")]
#[unsafe(naked)]
unsafe extern "C" fn collect_values() {
    naked_asm!(
        "stp x29, x30, [sp, #-208]!",
        "mov x29, sp",
        "stp q0, q1, [sp, #48]",
        "stp q2, q3, [sp, #80]",
        "stp q4, q5, [sp, #112]",
        "stp q6, q7, [sp, #144]",
        "str x5, [sp, #184]",
        "stp x6, x7, [sp, #192]",
        "add x9, sp, #208",
        "stp x9, x9, [sp, #16]",
        "add x9, sp, #176",
        "str x9, [sp, #32]",
        "mov w9, #-24",
        "mov w10, #-128",
        "stp w9, w10, [sp, #40]",
        "add x5, sp, #16",
        "bl {write}",
        "ldp x29, x30, [sp], #208",
        "ret",
        write = sym write,
    )
}

unsafe extern "C" fn write(
    level: c_int,
    _subsystems: c_ulong,
    _file: *const c_char,
    _line: c_int,
    format: *const c_char,
    values: *mut c_void,
) {
    let level = match level {
        2 | 4 => Level::Warn,
        1 | 3 => Level::Info,
        _ => Level::Trace,
    };
    if format.is_null() || level > log::max_level().max(log::LevelFilter::Warn) {
        return;
    }
    let mut line = [0; 2048];
    // SAFETY: the plugin vouches for its format and values, and a longer line is cut off.
    unsafe { vsnprintf(line.as_mut_ptr(), line.len(), format, values) };
    let line = CStr::from_bytes_until_nul(&line).unwrap_or_default();
    let line = line.to_string_lossy().trim().to_owned();
    log::log!(target: "oxccl::net", level, "{line}");
    if level == Level::Warn {
        // A plugin may log from a destructor, when the thread's variables are gone.
        let _ = LAST_WARNING.try_with(|last| last.replace(Some(line)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_in_registers_and_on_the_stack_are_formatted() {
        let format = c"%s %d %g %ld %d %g %g %g %g %g %g %g %g %s\n".as_ptr();
        let (first, last, file) = (c"first".as_ptr(), c"last".as_ptr(), c"".as_ptr());
        // SAFETY: the values are those that the format names.
        unsafe {
            logger()(
                2,
                0,
                file,
                0,
                format,
                first,
                -1,
                0.5,
                i64::MAX,
                4,
                1.,
                2.,
                3.,
                4.,
                5.,
                6.,
                7.,
                8.5,
                last,
            )
        };
        let expected = format!("first -1 0.5 {} 4 1 2 3 4 5 6 7 8.5 last", i64::MAX);
        assert_eq!(take_warning(), Some(expected));
    }
}
