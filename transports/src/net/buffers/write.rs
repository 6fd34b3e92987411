//! One write to a peer's inbox.

use std::ops::Range;

use crate::link::ProxyOp;

/// One write to a peer's inbox. Offsets count from the start of a link.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RemoteWrite {
    /// These bytes of our outbox, for the same place in the peer's inbox.
    Bytes(Range<u64>),
    /// A word for the peer's inbox, which must not be seen before any earlier write.
    Flag { offset: u64, value: u64 },
}

impl From<ProxyOp> for RemoteWrite {
    fn from(op: ProxyOp) -> Self {
        let (offset, value) = (op.offset, op.flag);
        match op.bytes {
            0 => Self::Flag { offset, value },
            bytes => Self::Bytes(offset..offset + bytes),
        }
    }
}
