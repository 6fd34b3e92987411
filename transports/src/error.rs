//! The errors of this crate.

/// Why links could not be made or used.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// `libcuda.so.1` cannot be loaded.
    #[error("no NVIDIA driver: libcuda.so.1 is not on the loader's path")]
    NoDriver,
    /// The driver predates the calls we make.
    #[error("the NVIDIA driver offers CUDA {}.{}, and oxccl needs 12.0 or later", .0 / 1000, .0 % 1000 / 10)]
    OldDriver(i32),
    /// Two ranks have no kind of link in common.
    #[error("{0}, and ranks of one process have no network links")]
    NeedsNetwork(String),
    /// The operating system or the NVIDIA driver refused a call.
    #[error("could not {action}: {reason}")]
    System {
        /// What we tried.
        action: String,
        /// The reason that it gave.
        reason: String,
    },
    /// The ranks could not find each other, or one of them failed during set-up.
    #[error("{0}")]
    Bootstrap(String),
    /// A rank's connection ended before the rank had left.
    #[error("rank {0} is gone: its process ended without dropping its communicator")]
    Lost(usize),
}

/// Puts what was being tried into a system error. `action` completes "could not ...".
pub(crate) fn refused<E: Into<std::io::Error>>(
    action: impl Into<String>,
) -> impl FnOnce(E) -> Error {
    |error| {
        let error = error.into();
        let advice = match error.raw_os_error() {
            Some(nix::libc::EMFILE) => "; raise `ulimit -n`",
            Some(nix::libc::ENFILE) => "; raise the sysctl fs.file-max",
            Some(nix::libc::ENOMEM) => "; raise `ulimit -v` or the memory limit",
            Some(nix::libc::EFBIG) => "; raise `ulimit -f`",
            _ => "",
        };
        Error::System {
            action: action.into(),
            reason: format!("{error}{advice}"),
        }
    }
}
