//! One write to a peer's inbox, and its header on a wire.

use std::ops::Range;

use crate::link::ProxyOp;

/// A write's kind and its two numbers. The data of a [`RemoteWrite::Bytes`] follows its header.
pub type Header = [u64; 3];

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

impl RemoteWrite {
    pub fn header(&self) -> Header {
        match *self {
            Self::Bytes(ref range) => [0, range.start, range.end],
            Self::Flag { offset, value } => [1, offset, value],
        }
    }

    /// Reads a peer's header. The caller must check the offsets.
    pub fn from_header(header: Header) -> Option<Self> {
        match header {
            [0, start, end] if start < end => Some(Self::Bytes(start..end)),
            [1, offset, value] => Some(Self::Flag { offset, value }),
            _ => None,
        }
    }
}
