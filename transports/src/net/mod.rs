//! Links between hosts.
//!
//! A network link is two *buffers* of an ordinary link: the writer's outbox and the reader's inbox.
//! The writer fills its outbox, and leaves notes of what it wrote in a mailbox. A *proxy* thread
//! turns them into [`RemoteWrite`]s, which repeat the writes in the reader's inbox.
//!
//! Two ranks that talk have a TCP *channel*. It sets up their [`Link`], and tells of its end. If
//! the ranks have no [`Network`], the channel carries the writes too.

mod buffers;
mod call_log;
mod mailbox;
mod plugin;
mod proxy;
mod select;
mod settings;
mod socket;
mod tcp;
mod verbs;

use std::ops::Range;
use std::os::fd::BorrowedFd;

pub(crate) use buffers::ConnBuffers;
pub use mailbox::MailboxView;
pub(crate) use proxy::Proxy;
pub use select::NetworkSettings;
pub use settings::{PortList, VerbsSettings};
pub use verbs::{Gid, GidKind, RdmaPort, rdma_ports};

use crate::link::ProxyOp;

/// The [words](RemoteWrite::words) that precede a write's bytes on a wire, each little-endian.
type Header = [[u8; 8]; 3];

/// One write to a peer's inbox. Offsets count from the start of a link.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum RemoteWrite {
    /// These bytes of our outbox, for the same place in the peer's inbox.
    Bytes(Range<u64>),
    /// A word for the peer's inbox, which must not be seen before any earlier write.
    Flag { offset: u64, value: u64 },
}

impl From<ProxyOp> for RemoteWrite {
    fn from(
        ProxyOp {
            offset,
            bytes,
            flag,
        }: ProxyOp,
    ) -> Self {
        match bytes {
            0 => Self::Flag {
                offset,
                value: flag,
            },
            _ => Self::Bytes(offset..offset + bytes),
        }
    }
}

impl RemoteWrite {
    /// Its form on a wire. The first word is 0 or 1.
    fn words(&self) -> [u64; 3] {
        match *self {
            Self::Bytes(ref range) => [0, range.start, range.end],
            Self::Flag { offset, value } => [1, offset, value],
        }
    }

    /// Reads what [`Self::words`] gave. It is for [`ConnBuffers`] to check the offsets.
    fn from_words(words: [u64; 3]) -> Option<Self> {
        match words {
            [0, start, end] if start < end => Some(Self::Bytes(start..end)),
            [1, offset, value] => Some(Self::Flag { offset, value }),
            _ => None,
        }
    }
}

/// One rank's devices of a network other than TCP. It outlives its links.
///
/// Errors are in words for the user, here and in [`Link`]. No method may wait for a peer.
pub(crate) trait Network: Send {
    /// What `NCCL_NET` calls it.
    fn name(&self) -> &str;

    /// What every other rank must know of this one before any link is made.
    fn card(&self) -> serde_json::Value {
        serde_json::Value::Null
    }

    /// Learns every rank's card, before any of the calls below. Fails if a rank is out of reach.
    fn meet(&mut self, _cards: Vec<serde_json::Value>) -> Result<(), String> {
        Ok(())
    }

    /// The devices that it uses, for headers and logs.
    fn devices(&self) -> Vec<String>;

    /// Whether the link to a peer can have FIFOs in GPU memory, which spares the trip through the host's.
    fn wants_gpu_memory(&self, _peer: usize) -> bool {
        false
    }

    /// Descriptors that become readable when a link next has something to do.
    fn wakers(&self) -> Vec<BorrowedFd<'_>> {
        Vec::new()
    }

    /// Begins a link to `peer`, and gives the *offer* that the peer's [`Link::connect`] will get.
    fn link(
        &mut self,
        peer: usize,
        buffers: &ConnBuffers,
    ) -> Result<(Box<dyn Link>, Vec<u8>), String>;
}

/// Ordered writes between two ranks' [`ConnBuffers`], both ways. It may be dropped at any time.
pub(crate) trait Link {
    /// Takes a step towards the peer that made `offer`. It is called until it returns true.
    fn connect(&mut self, offer: &[u8]) -> Result<bool, String>;

    /// Queues a write, once both ends are connected. The links' own credits bound the queue, and
    /// keep an outbox's bytes unchanged until they have arrived.
    fn post(&mut self, write: RemoteWrite);

    /// Sends and receives what it can. Returns whether anything moved.
    fn progress(&mut self) -> Result<bool, String>;

    /// Whether all that was posted has left.
    fn is_drained(&self) -> bool;

    /// Whether our inbox has the first `flags` flags of a peer whose link is drained.
    fn has_stored(&self, flags: u64) -> bool;

    /// After a farewell, both ends call this in place of [`Self::progress`] until it returns true,
    /// or for a second.
    fn close(&mut self) -> Result<bool, String> {
        Ok(true)
    }
}
