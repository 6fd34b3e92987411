//! The outcome of a step that may not block.

use oxccl_transports::Failure;

/// What one turn of a block, or of a subqueue of transfers, came to.
pub(super) enum Turn {
    Moved,
    Finished,
    /// Nothing can move yet. This failure is reported if the wait times out.
    Waiting(Failure),
}

pub(super) fn waiting(cause: u8, peer: usize, tick: u32) -> Failure {
    let peer = peer as u32;
    Failure { cause, peer, tick }
}
