//! A link's writes as a stream of bytes, which a network may cut into pieces anywhere.
//!
//! Each write is a header, and then any data.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::ops::Range;
use std::sync::mpsc;

use super::conn_buffers::ConnBuffers;
use super::write::RemoteWrite;

/// `[BYTES + start, end]`, or a flag's `[offset, value]`.
type WriteHeader = [u64; 2];
/// No flag's offset has this bit.
const BYTES: u64 = 1 << 62;
/// The most writes in one piece.
const BATCH: usize = 64;

/// Queues writes, and lends their bytes straight from the outbox.
pub struct Encoder {
    buffers: ConnBuffers,
    /// Each write's header, and its range of the outbox, which is empty for a flag.
    queue: VecDeque<(WriteHeader, Range<u64>)>,
    /// How much of the first write has been sent.
    sent: usize,
    pub unsent: usize,
}

fn length((header, data): &(WriteHeader, Range<u64>)) -> usize {
    size_of_val(header) + (data.end - data.start) as usize
}

impl Encoder {
    pub fn new(buffers: &ConnBuffers) -> Self {
        Self {
            buffers: buffers.clone(),
            queue: VecDeque::new(),
            sent: 0,
            unsent: 0,
        }
    }

    pub fn push(&mut self, write: RemoteWrite) {
        let frame = match write {
            RemoteWrite::Bytes(range, _) => ([BYTES + range.start, range.end], range),
            RemoteWrite::Flag { offset, value } => ([offset, value], 0..0),
        };
        self.unsent += length(&frame);
        self.queue.push_back(frame);
    }

    /// Shows up to `limit` of the next bytes to `take`, and returns how many it says that it took.
    pub fn send(&mut self, limit: usize, take: impl FnOnce(&[IoSlice]) -> usize) -> usize {
        let mut slices = [[IoSlice::new(&[]); 2]; BATCH];
        let mut room = self.sent + limit;
        for (slices, (header, range)) in slices.iter_mut().zip(&self.queue) {
            let places = self.buffers.host_fifo(range);
            // SAFETY: the outbox's writer leaves the range alone until it has been read.
            let data = places.map_or(&[][..], |[_, outbox]| unsafe { &*outbox });
            *slices = [bytemuck::bytes_of(header), data].map(|part| {
                let part = &part[..part.len().min(room)];
                room -= part.len();
                IoSlice::new(part)
            });
        }
        let mut slices = slices[..self.queue.len().min(BATCH)].as_flattened_mut();
        IoSlice::advance_slices(&mut slices, self.sent);
        let bytes = take(slices);
        (self.sent, self.unsent) = (self.sent + bytes, self.unsent - bytes);
        while let Some(length) = self.queue.front().map(length).filter(|&it| it <= self.sent) {
            self.sent -= length;
            self.queue.pop_front();
        }
        bytes
    }
}

/// Applies a peer's stream to the inbox.
pub struct Decoder {
    buffers: ConnBuffers,
    /// What has arrived of the next header.
    header: Vec<u8>,
    /// The part of the inbox that the current write has yet to fill.
    pending: Range<u64>,
    pub flags_stored: u64,
    /// Takes each flag in place of the inbox, if present.
    flags: Option<mpsc::Sender<[u64; 2]>>,
}

impl Decoder {
    pub fn new(buffers: &ConnBuffers) -> Self {
        Self {
            buffers: buffers.clone(),
            header: Vec::new(),
            pending: 0..0,
            flags_stored: 0,
            flags: None,
        }
    }

    /// A decoder that stores no flag, and the offset and value of each that comes.
    pub fn handing_on_flags(buffers: &ConnBuffers) -> (Self, mpsc::Receiver<[u64; 2]>) {
        let ((sender, flags), mut decoder) = (mpsc::channel(), Self::new(buffers));
        decoder.flags = Some(sender);
        (decoder, flags)
    }

    /// Where the stream's next bytes belong. It is empty if a header comes next.
    pub fn destination(&mut self) -> &mut [u8] {
        let places = self.buffers.fifo(&self.pending);
        // SAFETY: `feed` has checked that the range is in host memory, and the inbox's reader waits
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
            let missing = size_of::<WriteHeader>() - self.header.len();
            (self.header).extend(bytes.split_off(..missing.min(bytes.len()))?);
            let Ok(header) = bytemuck::try_pod_read_unaligned::<WriteHeader>(&self.header) else {
                break;
            };
            self.header.clear();
            match header {
                [word, end] if word & BYTES != 0 => {
                    let start = word - BYTES;
                    self.pending = self.buffers.host_fifo(&(start..end)).map(|_| start..end)?;
                }
                [offset, value] => {
                    match &self.flags {
                        Some(flags) => flags.send([offset, value]).ok(),
                        None => self.buffers.store(offset, value).then_some(()),
                    }?;
                    self.flags_stored += 1;
                }
            }
        }
        Some(())
    }
}
