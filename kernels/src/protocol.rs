//! How bytes cross a link.

use std::fmt;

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
