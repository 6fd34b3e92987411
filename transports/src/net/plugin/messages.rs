//! A stream of flags and short writes, cut into a plugin's messages.
//!
//! Each end has a slot of host memory for each request. The receiver posts every free slot.

use std::ffi::c_int;
use std::io::Write;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use super::abi::{HOST_MEMORY, MAX_REQUESTS};
use super::connection::{Duplex, Memory};
use super::functions::Plugin;
use crate::memory::host::HostMemory;
use crate::net::buffers::{Decoder, Encoder, RemoteWrite};
use crate::net::traits::{ConnectInfo, LinkError, NetLink};
use crate::timeouts::PLUGIN_HEARTBEAT;

/// The longest message.
const SLOT_BYTES: usize = 32 << 10;
/// Plugins take a close with receives posted for a failure. So the last messages, one for each
/// slot, have this length, and their slots are not posted again.
const FILLER_BYTES: usize = 1;
pub(super) const INVALID_WRITE: &str = "the peer has sent a write that is outside its link";

pub(super) struct MessageLink {
    duplex: Duplex,
    /// The slots for sending, then those for receiving. They outlive the connections.
    slots: HostMemory,
    /// How many sends have been posted, and how many receives.
    posted: [usize; 2],
    /// The length of a message in the next slot that the plugin has yet to take.
    written: Option<usize>,
    encoder: Encoder,
    last_sent: Instant,
    decoder: Decoder,
    fillers_sent: usize,
    fillers_received: usize,
}

/// The first `bytes` of the slot of the message with this `number`, for direction 0 or 1.
fn slot(slots: &HostMemory, direction: usize, number: usize, bytes: usize) -> Range<u64> {
    let index = direction * MAX_REQUESTS + number % MAX_REQUESTS;
    let start = slots.address + (index * SLOT_BYTES) as u64;
    start..start + bytes as u64
}

impl MessageLink {
    pub fn new(
        plugin: &Arc<Plugin>,
        device: c_int,
        (encoder, decoder): (Encoder, Decoder),
    ) -> Result<(Self, ConnectInfo), String> {
        let slots = HostMemory::zeroed(2 * MAX_REQUESTS * SLOT_BYTES)
            .and_then(|slots| slots.keep_from_children().map(|()| slots))
            .map_err(|error| error.to_string())?;
        let memory = Memory {
            addresses: slots.address..slots.address + slots.bytes as u64,
            kind: HOST_MEMORY,
            dma_buf: None,
        };
        let (duplex, info) = Duplex::listen(plugin, device, [memory].into())?;
        let link = Self {
            duplex,
            slots,
            posted: [0; 2],
            written: None,
            encoder,
            last_sent: Instant::now(),
            decoder,
            fillers_sent: 0,
            fillers_received: 0,
        };
        Ok((link, info))
    }

    fn receive(&mut self) -> Result<bool, String> {
        let (Some([_, receiver]), mut has_moved) = (self.duplex.ends(), false) else {
            return Ok(false);
        };
        while let Some((slot, reported)) = receiver.pop()? {
            has_moved = true;
            let Ok(length @ ..=SLOT_BYTES) = usize::try_from(reported) else {
                return Err(format!(
                    "the plugin claims to have received {reported} bytes"
                ));
            };
            // SAFETY: the length is within the slot, whose receive has finished.
            let message = unsafe { std::slice::from_raw_parts(slot.start as *const u8, length) };
            match length {
                FILLER_BYTES => self.fillers_received += 1,
                _ => self.decoder.feed(message).ok_or(INVALID_WRITE)?,
            }
        }
        while receiver.unfinished() + self.fillers_received < MAX_REQUESTS
            // SAFETY: no request uses this slot, and it is read only once this one has finished.
            && unsafe { receiver.post(&slot(&self.slots, 1, self.posted[1], SLOT_BYTES)) }?
        {
            self.posted[1] += 1;
        }
        Ok(has_moved)
    }

    /// Sends the stream, and behind it the fillers if the link `is_closing`.
    fn send(&mut self, is_closing: bool) -> Result<bool, String> {
        let (Some([sender, _]), mut has_moved) = (self.duplex.ends(), false) else {
            return Ok(false);
        };
        while sender.pop()?.is_some() {
            has_moved = true;
        }
        while sender.unfinished() < MAX_REQUESTS {
            let next = |bytes| slot(&self.slots, 0, self.posted[0], bytes);
            let length = match (self.written, self.encoder.unsent) {
                (Some(length), _) => length,
                (_, 0) if is_closing && self.fillers_sent < MAX_REQUESTS => {
                    self.fillers_sent += 1;
                    FILLER_BYTES
                }
                (_, 0) if is_closing || self.last_sent.elapsed() < PLUGIN_HEARTBEAT => break,
                (_, unsent) => {
                    let start = next(0).start as *mut u8;
                    // SAFETY: no request uses this slot.
                    let mut room = unsafe { std::slice::from_raw_parts_mut(start, SLOT_BYTES) };
                    // No message may leave a rest that would pass for a filler.
                    let limit = SLOT_BYTES - usize::from(unsent == SLOT_BYTES + FILLER_BYTES);
                    (self.encoder).send(limit, |it| room.write_vectored(it).unwrap_or(0))
                }
            };
            // SAFETY: the slot is written again only once this request has finished.
            self.written = (!unsafe { sender.post(&next(length)) }?).then_some(length);
            if self.written.is_some() {
                break;
            }
            (self.last_sent, has_moved) = (Instant::now(), true);
            self.posted[0] += 1;
        }
        Ok(has_moved)
    }
}

impl NetLink for MessageLink {
    fn connect(&mut self, info: &[u8]) -> Result<bool, String> {
        self.duplex.connect(info)
    }

    fn post(&mut self, write: RemoteWrite) {
        self.encoder.push(write);
    }

    fn progress(&mut self, _revents: i16) -> Result<bool, LinkError> {
        Ok(self.send(false)? | self.receive()?)
    }

    fn has_backlog(&self) -> bool {
        self.encoder.unsent > 0 || self.written.is_some()
    }

    fn is_drained(&self) -> bool {
        !self.has_backlog() && !self.duplex.is_sending()
    }

    fn flags_stored(&self) -> u64 {
        self.decoder.flags_stored
    }

    fn close(&mut self) -> Result<bool, String> {
        self.send(true)?;
        self.receive()?;
        Ok(self.fillers_sent.min(self.fillers_received) == MAX_REQUESTS && self.is_drained())
    }
}
