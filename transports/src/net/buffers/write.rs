//! One write to a peer's inbox.

use std::ops::Range;

use crate::link::{DeviceSubset, ProxyOp};

/// One write to a peer's inbox. Offsets count from the start of a link.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RemoteWrite {
    /// These bytes of our outbox, for the same place in the peer's inbox, and the devices that may carry them.
    Bytes(Range<u64>, DeviceSubset),
    /// A word for the peer's inbox, which must not be seen before any earlier write.
    Flag { offset: u64, value: u64 },
}

impl RemoteWrite {
    /// The writes of `op`, in order.
    pub fn of(op: ProxyOp) -> impl Iterator<Item = Self> {
        let ((offset, subset), value) = (DeviceSubset::split(op.flag_offset), op.flag);
        let bytes = (op.bytes > 0).then(|| Self::Bytes(op.offset..op.offset + op.bytes, subset));
        let call_hash = (op.hash_offset > 0).then_some(Self::Flag {
            offset: op.hash_offset,
            value: op.call_hash,
        });
        (bytes.into_iter().chain(call_hash)).chain([Self::Flag { offset, value }])
    }
}
