//! How bytes cross a link.

use std::fmt;

use oxccl_transports::link::LinkLayout;

/// How a receiver learns that data has arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Protocol {
    /// Staged, with a flag inside every 8 bytes: the lowest latency, at half the bandwidth.
    Ll,
    /// Staged, with a flag inside every 128 bytes. Needs 128-byte stores to be atomic.
    Ll128,
    /// Staged: data, then a fence, then a flag.
    Simple,
    /// Ranks read and write each other's buffers, and stage only partial sums.
    Direct,
}

impl Protocol {
    /// Every protocol.
    #[doc(hidden)]
    pub const ALL: [Self; 4] = [Self::Ll, Self::Ll128, Self::Simple, Self::Direct];

    /// Its word in `NCCL_PROTO`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Ll => "LL",
            Self::Ll128 => "LL128",
            Self::Simple => "Simple",
            Self::Direct => "Direct",
        }
    }

    pub(crate) fn is_flagged(self) -> bool {
        matches!(self, Self::Ll | Self::Ll128)
    }

    /// The data bytes, and the wire bytes, of the smallest piece that can be sent.
    pub(crate) fn packet(self) -> (u64, u64) {
        match self {
            Self::Ll => (16, 32),
            Self::Ll128 => (112, 128),
            Self::Simple | Self::Direct => (16, 16),
        }
    }

    /// The data in a *band*, which is what a warp moves with one instruction.
    pub(crate) fn band_bytes(self) -> u64 {
        let (data, wire) = self.packet();
        512 / wire * data
    }

    /// Where its FIFOs start in a link, and the length of each.
    pub(crate) fn fifos(self, layout: &LinkLayout) -> (u64, u64) {
        match self {
            Self::Ll => (layout.ll_fifos, layout.flagged_bytes),
            Self::Ll128 => (layout.ll128_fifos, layout.flagged_bytes),
            Self::Simple | Self::Direct => (layout.simple_fifos, layout.simple_bytes),
        }
    }
}

impl From<oxccl_algorithms::Protocol> for Protocol {
    fn from(named: oxccl_algorithms::Protocol) -> Self {
        match named {
            oxccl_algorithms::Protocol::Ll => Self::Ll,
            oxccl_algorithms::Protocol::Ll128 => Self::Ll128,
            oxccl_algorithms::Protocol::Simple => Self::Simple,
        }
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
