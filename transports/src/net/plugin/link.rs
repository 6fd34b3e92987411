//! Writes as a plugin's messages.
//!
//! A message is a run of whole writes, each a header and then its bytes. Long ones are cut to fit.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::sync::Arc;
use std::time::Instant;

use super::abi::MAX_REQUESTS;
use super::connection::{Handle, Listener, Receiver, Sender};
use super::library::Plugin;
use super::slots::Slots;
use crate::net::buffers::{ConnBuffers, Decoder, Header, RemoteWrite};
use crate::net::traits::{ConnectInfo, Link, LinkError, OUTSIDE_FIFOS};
use crate::timeouts::PLUGIN_HEARTBEAT;

/// Plugins take a close with receives posted for a failure. So the last messages, one for each
/// slot, have this length, and their slots are not posted again.
const FILLER_BYTES: usize = 1;
const INVALID_WRITE: &str = "the peer has sent a write that is outside its link";

pub(super) struct PluginLink {
    plugin: Plugin,
    device: c_int,
    /// The slots for sending, and those for receiving.
    slots: [Arc<Slots>; 2],
    buffers: ConnBuffers,
    listener: Option<Listener>,
    /// The peer's handle, which must stay at one address for all tries to connect.
    handle: Option<Box<Handle>>,
    sender: Option<Sender>,
    receiver: Option<Receiver>,
    queue: VecDeque<RemoteWrite>,
    last_sent: Instant,
    decoder: Decoder,
    fillers_sent: usize,
    fillers_received: usize,
}

impl PluginLink {
    /// The connect info is a listener's handle, and then the plugin's name.
    pub fn new(
        plugin: &Plugin,
        device: c_int,
        buffers: &ConnBuffers,
        slots: [Arc<Slots>; 2],
    ) -> Result<(Self, ConnectInfo), String> {
        let (listener, Handle(handle)) = Listener::new(plugin, device)?;
        let link = Self {
            plugin: plugin.clone(),
            device,
            slots,
            buffers: buffers.clone(),
            listener: Some(listener),
            handle: None,
            sender: None,
            receiver: None,
            queue: VecDeque::new(),
            last_sent: Instant::now(),
            decoder: Decoder::new(buffers),
            fillers_sent: 0,
            fillers_received: 0,
        };
        Ok((link, [&handle, plugin.name.as_bytes()].concat()))
    }

    fn receive(&mut self) -> Result<bool, String> {
        let (Some(receiver), mut has_moved) = (&mut self.receiver, false) else {
            return Ok(false);
        };
        while let Some(message) = receiver.take()? {
            has_moved = true;
            if message.len() == FILLER_BYTES {
                self.fillers_received += 1;
            } else if self.decoder.feed(message).is_none() || !self.decoder.is_between_writes() {
                return Err(INVALID_WRITE.into());
            }
        }
        receiver.post(MAX_REQUESTS.saturating_sub(self.fillers_received))?;
        Ok(has_moved)
    }
}

impl Link for PluginLink {
    fn connect(&mut self, info: &[u8]) -> Result<bool, String> {
        let name = &self.plugin.name;
        let info = info.split_first_chunk();
        let (&handle, _) = (info.filter(|(_, theirs)| *theirs == name.as_bytes()))
            .ok_or_else(|| format!("the peer has another plugin than {name}"))?;
        if self.sender.is_none() {
            let handle = self.handle.get_or_insert_with(|| Box::new(Handle(handle)));
            self.sender = Sender::connect(&self.plugin, self.device, handle, &self.slots[0])?;
        }
        if let Some(listener) = &self.listener {
            self.receiver = listener.accept(&self.slots[1])?;
            self.listener.take_if(|_| self.receiver.is_some());
        }
        Ok(self.sender.is_some() && self.receiver.is_some())
    }

    fn post(&mut self, write: RemoteWrite) {
        self.queue.push_back(write);
    }

    fn progress(&mut self, _revents: i16) -> Result<bool, LinkError> {
        let has_received = self.receive()?;
        let write = |slot: &mut [u8]| {
            if self.queue.is_empty() && self.last_sent.elapsed() < PLUGIN_HEARTBEAT {
                return Ok(None);
            }
            self.last_sent = Instant::now();
            let length = pack(&mut self.queue, &self.buffers, slot);
            Ok(Some(length.ok_or(OUTSIDE_FIFOS)?))
        };
        let has_sent = self.sender.as_mut().map(|sender| sender.progress(write));
        Ok(has_sent.transpose()? == Some(true) || has_received)
    }

    fn is_drained(&self) -> bool {
        self.queue.is_empty() && self.sender.as_ref().is_none_or(Sender::is_idle)
    }

    fn flags_stored(&self) -> u64 {
        self.decoder.flags_stored
    }

    fn close(&mut self) -> Result<bool, String> {
        self.receive()?;
        let Some(sender) = &mut self.sender else {
            return Ok(true);
        };
        sender.progress(|_| {
            let is_due = self.fillers_sent < MAX_REQUESTS;
            self.fillers_sent += usize::from(is_due);
            Ok(is_due.then_some(FILLER_BYTES))
        })?;
        let fillers = self.fillers_sent.min(self.fillers_received);
        Ok(fillers == MAX_REQUESTS && sender.is_idle())
    }
}

/// Moves writes from `queue` to `slot` while they fit, and gives the message's length.
fn pack(
    queue: &mut VecDeque<RemoteWrite>,
    buffers: &ConnBuffers,
    slot: &mut [u8],
) -> Option<usize> {
    let mut length = 0;
    while let Some((header, room @ [_, ..])) =
        slot[length..].split_at_mut_checked(size_of::<Header>())
        && let Some(mut write) = queue.pop_front()
    {
        length += header.len();
        if let RemoteWrite::Bytes(range) = &mut write {
            let fitting = range.start.saturating_add(room.len() as u64);
            if fitting < range.end {
                queue.push_front(RemoteWrite::Bytes(fitting..range.end));
                range.end = fitting;
            }
            // SAFETY: the range is in the outbox, whose writer leaves it alone until it has been read.
            let bytes = unsafe { &*buffers.fifo(range)?[1] };
            room[..bytes.len()].copy_from_slice(bytes);
            length += bytes.len();
        }
        header.copy_from_slice(bytemuck::bytes_of(&write.header()));
    }
    Some(length)
}
