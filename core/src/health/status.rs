//! Watching a rank from other threads.

use crate::leave::Loan;
use crate::{Communicator, Error};

/// Gives a rank's [`Communicator::status`] on any thread, whatever the rank is doing.
#[derive(Clone)]
pub struct StatusHandle {
    inquiry: Loan,
    rank: usize,
}

impl StatusHandle {
    /// As [`Communicator::status`]. A communicator that has ended counts as aborted.
    pub fn status(&self) -> Result<(), Error> {
        (self.inquiry.with(|it| it.status(self.rank))).unwrap_or(Err(Error::Aborted))
    }
}

impl Communicator {
    /// A handle that tells other threads of failures.
    pub fn status_handle(&self) -> StatusHandle {
        StatusHandle {
            inquiry: self.world.lender.0.clone(),
            rank: self.rank(),
        }
    }
}
