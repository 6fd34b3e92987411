//! Result codes, and the boundary that turns errors and panics into them.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int, c_void};
use std::fmt::Display;
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;

use oxccl::{Error, SettingsError};
use oxccl_transports::lock;

/// `ncclResult_t`.
pub(crate) type Code = c_int;

pub(crate) const SUCCESS: Code = 0;
pub(crate) const CUDA_ERROR: Code = 1;
pub(crate) const SYSTEM_ERROR: Code = 2;
pub(crate) const INTERNAL_ERROR: Code = 3;
pub(crate) const INVALID_ARGUMENT: Code = 4;
pub(crate) const INVALID_USAGE: Code = 5;
pub(crate) const REMOTE_ERROR: Code = 6;

pub(crate) struct Failure {
    pub(crate) code: Code,
    text: String,
}

pub(crate) type Outcome<T = ()> = Result<T, Failure>;

/// Of any thread, as in NCCL: a watchdog finds a failure, and another thread asks for its words.
static LAST_ERROR: Mutex<String> = Mutex::new(String::new());

impl Failure {
    pub(crate) fn new(code: Code, text: impl Display) -> Self {
        let text = text.to_string();
        Self { code, text }
    }

    pub(crate) fn argument(text: impl Display) -> Self {
        Self::new(INVALID_ARGUMENT, text)
    }

    pub(crate) fn usage(text: impl Display) -> Self {
        Self::new(INVALID_USAGE, text)
    }

    /// Keeps the words for `ncclGetLastError`, and prints them, since few programs ask.
    pub(crate) fn report(&self, function: &str) {
        let text = format!("{function}: {}", self.text);
        let line = format!("oxccl [{}] {text}\n", std::process::id());
        let _ = std::io::stderr().write_all(line.as_bytes());
        *lock(&LAST_ERROR) = text;
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let code = match error {
            Error::InvalidArgument(text) => return Self::argument(text),
            Error::Unsupported(_)
            | Error::Unserved { .. }
            | Error::Schedule(_)
            | Error::Mismatch { .. } => INVALID_USAGE,
            Error::System(_) => SYSTEM_ERROR,
            _ => REMOTE_ERROR,
        };
        Self::new(code, error)
    }
}

impl From<SettingsError> for Failure {
    fn from(error: SettingsError) -> Self {
        Self::usage(error)
    }
}

/// Runs the body of an exported `function`.
pub(crate) fn answer(function: &str, body: impl FnOnce() -> Outcome) -> Code {
    let outcome = catch_unwind(AssertUnwindSafe(body));
    match outcome.unwrap_or_else(|_| Err(Failure::new(INTERNAL_ERROR, "oxccl has panicked"))) {
        Ok(()) => SUCCESS,
        Err(failure) => {
            failure.report(function);
            failure.code
        }
    }
}

/// The caller's place for a result.
///
/// # Safety
///
/// `pointer` must be null or valid for writing, for as long as the result lives.
pub(crate) unsafe fn place<'a, T>(pointer: *mut T) -> Outcome<&'a mut std::mem::MaybeUninit<T>> {
    // SAFETY: the caller's promise.
    unsafe { pointer.cast::<std::mem::MaybeUninit<T>>().as_mut() }
        .ok_or_else(|| Failure::argument("the pointer for the result is null"))
}

/// Gives the caller a result.
///
/// # Safety
///
/// As for [`place`].
pub(crate) unsafe fn put<T>(pointer: *mut T, value: T) -> Outcome {
    // SAFETY: the caller's promise.
    unsafe { place(pointer) }?.write(value);
    Ok(())
}

/// An argument that counts or numbers something.
pub(crate) fn natural(name: &str, value: c_int) -> Outcome<usize> {
    usize::try_from(value).map_err(|_| Failure::argument(format!("the {name} cannot be {value}")))
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString(code: Code) -> *const c_char {
    let texts = [
        c"no error",
        c"unhandled CUDA error",
        c"unhandled system error",
        c"internal error",
        c"invalid argument",
        c"invalid usage",
        c"a peer has failed, has ended or did not answer",
        c"operation in progress",
        c"timeout",
    ];
    let text = usize::try_from(code).ok().and_then(|code| texts.get(code));
    text.unwrap_or(&c"unknown result code").as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetLastError(_comm: *const c_void) -> *const c_char {
    thread_local! {
        static COPY: RefCell<CString> = RefCell::default();
    }
    let copied = COPY.try_with(|copy| {
        copy.replace(CString::new(lock(&LAST_ERROR).as_str()).unwrap_or_default());
        copy.borrow().as_ptr()
    });
    copied.unwrap_or(c"".as_ptr())
}
