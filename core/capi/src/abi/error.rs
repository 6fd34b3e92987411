//! Result codes, and the boundary that turns errors and panics into them.

use std::ffi::c_int;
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
pub(crate) const IN_PROGRESS: Code = 7;

pub(crate) struct ApiError {
    pub(crate) code: Code,
    text: String,
}

pub(crate) type Outcome<T = ()> = Result<T, ApiError>;

/// The latest error of any thread, as in NCCL: one thread may find a failure and another ask for it.
pub(crate) static LAST_ERROR: Mutex<String> = Mutex::new(String::new());

impl ApiError {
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

    pub(crate) fn not_offered(feature: &str) -> Self {
        Self::usage(format!("oxccl does not offer {feature}"))
    }

    /// Keeps the text for `ncclGetLastError`, and prints it, since few programs ask.
    pub(crate) fn report(&self, function: &str) {
        let text = format!("{function}: {}", self.text);
        let line = format!("oxccl [{}] {text}\n", std::process::id());
        let _ = std::io::stderr().write_all(line.as_bytes());
        *lock(&LAST_ERROR) = text;
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let code = match error {
            Error::InvalidArgument(text) => return Self::argument(text),
            Error::Unsupported(_)
            | Error::Unserved { .. }
            | Error::Schedule(_)
            | Error::Suspended
            | Error::NotSuspended
            | Error::BadCount { .. }
            | Error::Mismatch { .. } => INVALID_USAGE,
            Error::System(_) => SYSTEM_ERROR,
            _ => REMOTE_ERROR,
        };
        Self::new(code, error)
    }
}

impl From<SettingsError> for ApiError {
    fn from(error: SettingsError) -> Self {
        Self::usage(error)
    }
}

/// Runs the body of an exported `function`, and turns its error or panic into a code.
pub(crate) fn guard(function: &str, body: impl FnOnce() -> Outcome) -> Code {
    let outcome = catch_unwind(AssertUnwindSafe(body));
    match outcome.unwrap_or_else(|_| Err(ApiError::new(INTERNAL_ERROR, "oxccl has panicked"))) {
        Ok(()) => SUCCESS,
        Err(failure) => {
            failure.report(function);
            failure.code
        }
    }
}

/// Writes `value` to an out-parameter, which must not be null, and returns it for later changes.
///
/// # Safety
///
/// `pointer` must be null or valid for writing, for as long as the result lives.
pub(crate) unsafe fn out_param<'a, T>(pointer: *mut T, value: T) -> Outcome<&'a mut T> {
    // SAFETY: the caller's promise.
    let place = unsafe { pointer.cast::<std::mem::MaybeUninit<T>>().as_mut() };
    let place = place.ok_or_else(|| ApiError::argument("the pointer for the result is null"))?;
    Ok(place.write(value))
}

/// Checks an argument that is a count or an index.
pub(crate) fn non_negative(name: &str, value: c_int) -> Outcome<usize> {
    usize::try_from(value).map_err(|_| ApiError::argument(format!("the {name} cannot be {value}")))
}
