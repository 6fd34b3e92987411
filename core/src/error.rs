//! What can go wrong, in words.

use std::time::Duration;

use oxccl_transports::Failure;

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
    Unserved {
        /// The call's collective.
        collective: Collective,
        /// The call's size.
        bytes: u64,
        /// Why each candidate may not.
        reasons: String,
    },
    /// A schedule could not be loaded.
    #[error(transparent)]
    Schedule(#[from] Box<CatalogError>),
    /// A wait passed its deadline. The communicator is of no further use.
    #[error(
        "rank {rank} waited {timeout:?} (OXCCL_TIMEOUT) for rank {peer} {awaited}, at step {step}"
    )]
    Timeout {
        /// The rank that gave up.
        rank: usize,
        /// The rank it waited for.
        peer: usize,
        /// What the peer should have done.
        awaited: &'static str,
        /// The tick of a collective, or the position of a transfer in its group.
        step: u32,
        /// The deadline.
        timeout: Duration,
    },
    /// Two ranks disagree about what they are doing. The communicator is of no further use.
    #[error("rank {rank} and rank {peer} differ in {what}")]
    Mismatch {
        /// The rank that noticed.
        rank: usize,
        /// The other rank.
        peer: usize,
        /// What they disagree about.
        what: String,
    },
    /// A rank's process ended, or panicked, while it held its communicator. The communicator is
    /// of no further use.
    #[error("{}", oxccl_transports::Error::Lost(*rank))]
    Lost {
        /// That rank.
        rank: usize,
    },
    /// A network connection ended, or carried nonsense. The communicator is of no further use.
    #[error("rank {rank}'s network connection to rank {peer} has broken")]
    Disconnected {
        /// The rank that noticed.
        rank: usize,
        /// The rank at the other end.
        peer: usize,
    },
    /// The communicator was aborted, and is of no further use.
    #[error("the communicator was aborted")]
    Aborted,
    /// The driver, NVRTC or the operating system is missing or refused something.
    #[error("{0}")]
    System(String),
}

impl Error {
    pub(crate) fn from_failure(rank: usize, failure: Failure, timeout: Duration) -> Self {
        let (peer, step) = (failure.peer as usize, failure.step);
        let mismatch = |what: String| Self::Mismatch { rank, peer, what };
        let awaited = match failure.cause {
            Failure::WRONG_LENGTH => {
                return mismatch(format!(
                    "the length of transfer {step} of the former's group"
                ));
            }
            Failure::WRONG_CALL => {
                return mismatch("a call's collective, count, type, operator or root".into());
            }
            Failure::LOST => return Self::Lost { rank: peer },
            Failure::BROKEN => return Self::Disconnected { rank, peer },
            Failure::NO_DATA => "to send",
            Failure::NO_ROOM => "to receive",
            Failure::NO_ENTRY => "to enter the call",
            _ => "to finish the call",
        };
        Self::Timeout {
            rank,
            peer,
            awaited,
            step,
            timeout,
        }
    }
}

impl From<oxccl_transports::Error> for Error {
    fn from(error: oxccl_transports::Error) -> Self {
        match error {
            oxccl_transports::Error::Lost(rank) => Self::Lost { rank },
            oxccl_transports::Error::NeedsNetwork(_) => Self::Unsupported(error.to_string()),
            _ => Self::System(error.to_string()),
        }
    }
}

impl From<oxccl_kernels::Error> for Error {
    fn from(error: oxccl_kernels::Error) -> Self {
        Self::System(error.to_string())
    }
}
