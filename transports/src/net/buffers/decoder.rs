//! Applies a peer's stream of writes to the inbox, however the stream is cut into pieces.

use std::ops::Range;

use super::conn_buffers::ConnBuffers;
use super::write::{Header, RemoteWrite};

pub struct Decoder {
    buffers: ConnBuffers,
    /// What has arrived of the next header.
    header: Vec<u8>,
    /// The part of the inbox that the current write has yet to fill.
    pending: Range<u64>,
    pub flags_stored: u64,
}

impl Decoder {
    pub fn new(buffers: &ConnBuffers) -> Self {
        Self {
            buffers: buffers.clone(),
            header: Vec::new(),
            pending: 0..0,
            flags_stored: 0,
        }
    }

    /// Where the stream's next bytes belong. It is empty if a header comes next.
    pub fn destination(&mut self) -> &mut [u8] {
        let places = self.buffers.fifo(&self.pending);
        // SAFETY: `apply` has checked that the range is in host memory, and the inbox's reader waits
        // for the flag that follows.
        places.map_or(&mut [], |[inbox, _]| unsafe { &mut *inbox })
    }

    /// Records that the caller has put so many `bytes` into [`Self::destination`].
    pub fn advance(&mut self, bytes: usize) {
        self.pending.start += bytes as u64;
    }

    /// Applies the stream's next `bytes`. Gives `None` at a write that a peer may not make.
    pub fn feed(&mut self, mut bytes: &[u8]) -> Option<()> {
        while !bytes.is_empty() {
            let destination = self.destination();
            let data = bytes.split_off(..destination.len().min(bytes.len()))?;
            destination[..data.len()].copy_from_slice(data);
            self.advance(data.len());
            let missing = size_of::<Header>() - self.header.len();
            (self.header).extend(bytes.split_off(..missing.min(bytes.len()))?);
            if let Ok(header) = bytemuck::try_pod_read_unaligned(&self.header) {
                self.header.clear();
                self.apply(RemoteWrite::from_header(header)?)?;
            }
        }
        Some(())
    }

    fn apply(&mut self, write: RemoteWrite) -> Option<()> {
        match write {
            RemoteWrite::Bytes(range) => {
                let is_on_host = self.buffers.gpu().is_none();
                self.pending =
                    (is_on_host && self.buffers.fifo(&range).is_some()).then_some(range)?;
            }
            RemoteWrite::Flag { offset, value } => {
                self.flags_stored += self.buffers.store(offset, value).then_some(1)?;
            }
        }
        Some(())
    }

    pub fn is_between_writes(&self) -> bool {
        self.header.is_empty() && self.pending.is_empty()
    }
}
