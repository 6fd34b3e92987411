//! A link whose stream of writes is cut into a plugin's messages.

use std::ffi::c_int;
use std::io::Write;
use std::sync::Arc;
use std::time::Instant;

use super::abi::MAX_REQUESTS;
use super::connection::{Connection, Handle, Listener};
use super::library::Plugin;
use super::slots::Slots;
use crate::net::buffers::{ConnBuffers, Decoder, Encoder, RemoteWrite};
use crate::net::traits::{ConnectInfo, LinkError, NetLink};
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
    listener: Option<Listener>,
    /// The peer's handle, which must stay at one address for all tries to connect.
    handle: Option<Box<Handle>>,
    sender: Option<Connection>,
    receiver: Option<Connection>,
    encoder: Encoder,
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
            listener: Some(listener),
            handle: None,
            sender: None,
            receiver: None,
            encoder: Encoder::new(buffers),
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
        while let Some(message) = receiver.receive()? {
            has_moved = true;
            if message.len() == FILLER_BYTES {
                self.fillers_received += 1;
            } else if self.decoder.feed(message).is_none() {
                return Err(INVALID_WRITE.into());
            }
        }
        receiver.post_receives(MAX_REQUESTS.saturating_sub(self.fillers_received))?;
        Ok(has_moved)
    }
}

impl NetLink for PluginLink {
    fn connect(&mut self, info: &[u8]) -> Result<bool, String> {
        let name = &self.plugin.name;
        let info = info.split_first_chunk();
        let (&handle, _) = (info.filter(|(_, theirs)| *theirs == name.as_bytes()))
            .ok_or_else(|| format!("the peer has another plugin than {name}"))?;
        if self.sender.is_none() {
            let handle = self.handle.get_or_insert_with(|| Box::new(Handle(handle)));
            self.sender = Connection::connect(&self.plugin, self.device, handle, &self.slots[0])?;
        }
        if let Some(listener) = &self.listener {
            self.receiver = listener.accept(&self.slots[1])?;
            self.listener.take_if(|_| self.receiver.is_some());
        }
        Ok(self.sender.is_some() && self.receiver.is_some())
    }

    fn post(&mut self, write: RemoteWrite) {
        self.encoder.push(write);
    }

    fn progress(&mut self, _revents: i16) -> Result<bool, LinkError> {
        let has_received = self.receive()?;
        let write = |mut slot: &mut [u8]| {
            if self.encoder.unsent == 0 && self.last_sent.elapsed() < PLUGIN_HEARTBEAT {
                return None;
            }
            self.last_sent = Instant::now();
            // No message may leave a rest that would pass for a filler.
            let limit = slot.len() - usize::from(self.encoder.unsent == slot.len() + FILLER_BYTES);
            Some(
                self.encoder
                    .send(limit, |it| slot.write_vectored(it).unwrap_or(0)),
            )
        };
        let has_sent = self.sender.as_mut().map(|sender| sender.send(write));
        Ok(has_sent.transpose()? == Some(true) || has_received)
    }

    fn is_drained(&self) -> bool {
        self.encoder.unsent == 0 && self.sender.as_ref().is_none_or(Connection::is_idle)
    }

    fn flags_stored(&self) -> u64 {
        self.decoder.flags_stored
    }

    fn close(&mut self) -> Result<bool, String> {
        self.receive()?;
        let Some(sender) = &mut self.sender else {
            return Ok(true);
        };
        sender.send(|_| {
            let is_due = self.fillers_sent < MAX_REQUESTS;
            self.fillers_sent += usize::from(is_due);
            is_due.then_some(FILLER_BYTES)
        })?;
        let fillers = self.fillers_sent.min(self.fillers_received);
        Ok(fillers == MAX_REQUESTS && sender.is_idle())
    }
}
