//! The kinds of link.

/// What a link is made of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum LinkKind {
    /// GPU memory, on the same GPU or through peer access.
    P2p,
    /// CPU memory.
    Host,
    /// CPU memory at both ends, with a TCP connection between.
    Tcp,
    /// Memory at both ends, with RoCE or InfiniBand between.
    Verbs,
    /// Memory at both ends, with the network of an NCCL plugin between.
    Plugin,
}

impl LinkKind {
    /// The kind's name in headers and logs.
    pub fn name(self) -> &'static str {
        match self {
            Self::P2p => "p2p",
            Self::Host => "host",
            Self::Tcp => "tcp",
            Self::Verbs => "verbs",
            Self::Plugin => "plugin",
        }
    }

    /// Whether a proxy carries the link's writes.
    pub(crate) fn is_network(self) -> bool {
        !matches!(self, Self::P2p | Self::Host)
    }
}

/// The kinds of link that the user allows.
#[derive(Clone, Copy, Debug)]
pub struct Paths {
    /// GPU memory, unless `NCCL_P2P_DISABLE` is set.
    pub p2p: bool,
    /// Host memory, unless `NCCL_SHM_DISABLE` is set.
    pub host: bool,
}
