//! The library's error type.

use crate::{CatalogError, Collective};

/// Why a communicator could not be made, or a call could not be served.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument makes no sense. Nothing was enqueued.
    #[error("invalid argument: {0}")]
    InvalidArgument(String),
    /// The hardware cannot do this.
    #[error("unsupported: {0}")]
    Unsupported(String),
    /// The settings leave nothing that may serve the call.
    #[error("nothing may serve {collective} of {bytes} bytes: {reasons}")]
    #[non_exhaustive]
    Unserved {
        /// The call's collective.
        collective: Collective,
        /// The call's size.
        bytes: u64,
        /// Why each candidate was rejected.
        reasons: String,
    },
    /// A schedule could not be loaded.
    #[error(transparent)]
    Schedule(#[from] Box<CatalogError>),
    /// A wait passed its deadline, or is for a rank that has left. The communicator is of no further use.
    #[error("rank {culprit} is at fault: {details}")]
    #[non_exhaustive]
    Timeout {
        /// The rank that gave up.
        rank: usize,
        /// The rank it waited for, which may have been waiting too.
        peer: usize,
        /// The rank at fault.
        culprit: usize,
        /// What the culprit has not done, and the collective, link and tick of the wait.
        details: String,
    },
    /// Two ranks disagree about what they are doing. The communicator is of no further use.
    #[error("rank {rank} and rank {peer} differ in {what}")]
    #[non_exhaustive]
    Mismatch {
        /// The rank whose call came later.
        rank: usize,
        /// The other rank.
        peer: usize,
        /// What they disagree about, with both calls.
        what: String,
    },
    /// A count of an all-to-all-v is negative, or reaches beyond a buffer. The communicator is of no
    /// further use.
    #[error("rank {rank}'s all-to-all-v {details}")]
    #[non_exhaustive]
    BadCount {
        /// The rank whose input or output the rows do not fit.
        rank: usize,
        /// The rank that they are for, or come from.
        peer: usize,
        /// The count.
        count: i64,
        /// The end of the message, with the count and the buffer's length.
        details: String,
    },
    /// A rank's process ended, or panicked, while it held its communicator. The communicator is
    /// of no further use.
    #[error("{}{details}", oxccl_transports::Error::Lost(*rank))]
    #[non_exhaustive]
    Lost {
        /// The rank that was lost.
        rank: usize,
        /// The end of the message: what this rank was waiting for, if anything.
        details: String,
    },
    /// A network connection ended, or carried invalid data. The communicator is of no further use.
    #[error("rank {rank}'s {link} link to rank {peer} has broken: {reason}")]
    #[non_exhaustive]
    Disconnected {
        /// The rank that noticed.
        rank: usize,
        /// The rank at the other end.
        peer: usize,
        /// The kind of link.
        link: &'static str,
        /// What went wrong, and what this rank was waiting for.
        reason: String,
    },
    /// The communicator was aborted, and is of no further use.
    #[error("the communicator was aborted")]
    Aborted,
    /// A suspended rank was asked for a call, or to suspend again. Nothing was done.
    #[error("the communicator is suspended")]
    Suspended,
    /// A rank that is not suspended was asked to resume. Nothing was done.
    #[error("the communicator is not suspended")]
    NotSuspended,
    /// The driver, NVRTC or the operating system is missing or refused something.
    #[error("{0}")]
    System(String),
}

#[doc(hidden)]
impl From<oxccl_transports::Error> for Error {
    fn from(error: oxccl_transports::Error) -> Self {
        match error {
            oxccl_transports::Error::Lost(rank) => Self::Lost {
                rank,
                details: String::new(),
            },
            oxccl_transports::Error::NeedsNetwork(_) => Self::Unsupported(error.to_string()),
            _ => Self::System(error.to_string()),
        }
    }
}

#[doc(hidden)]
impl From<oxccl_kernels::Error> for Error {
    fn from(error: oxccl_kernels::Error) -> Self {
        Self::System(error.to_string())
    }
}
