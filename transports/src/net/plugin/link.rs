//! Parcels as a plugin's messages.
//!
//! A message is a run of whole writes, each a header and then its bytes. Long ones are cut to fit.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::abi::MOST_REQUESTS;
use super::connection::{Handle, Listener, Receiver, Sender};
use super::library::Plugin;
use super::slots::Slots;
use crate::net::{ConnBuffers, Header, Link, RemoteWrite};

/// Plugins give up on a receive that has waited long, so an idle link sends empty messages.
const HEARTBEAT: Duration = Duration::from_secs(5);
/// Plugins take a close with receives posted for a failure. So the last messages, one for each
/// slot, have this length, and their slots are not posted again.
const FILLER_BYTES: usize = 1;
const NONSENSE: &str = "the peer has sent a write that is outside its link";

pub(super) struct PluginLink {
    plugin: Plugin,
    device: c_int,
    /// For sending, and for receiving.
    slots: [Arc<Slots>; 2],
    buffers: ConnBuffers,
    listener: Option<Listener>,
    /// The peer's, which has one address for all tries.
    handle: Option<Box<Handle>>,
    sender: Option<Sender>,
    receiver: Option<Receiver>,
    queue: VecDeque<RemoteWrite>,
    last_sent: Instant,
    flags_stored: u64,
    fillers_sent: usize,
    fillers_received: usize,
}

impl PluginLink {
    /// Also gives the offer: a listener's handle, and then the plugin's name.
    pub fn new(
        plugin: &Plugin,
        device: c_int,
        buffers: &ConnBuffers,
        slots: [Arc<Slots>; 2],
    ) -> Result<(Self, Vec<u8>), String> {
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
            flags_stored: 0,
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
            match message.len() {
                FILLER_BYTES => self.fillers_received += 1,
                _ => self.flags_stored += unpack(message, &self.buffers).ok_or(NONSENSE)?,
            }
        }
        receiver.post(MOST_REQUESTS.saturating_sub(self.fillers_received))?;
        Ok(has_moved)
    }
}

impl Link for PluginLink {
    fn connect(&mut self, offer: &[u8]) -> Result<bool, String> {
        let name = &self.plugin.name;
        let offer = offer.split_first_chunk();
        let (&handle, _) = (offer.filter(|(_, theirs)| *theirs == name.as_bytes()))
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

    fn progress(&mut self) -> Result<bool, String> {
        let has_received = self.receive()?;
        let write = |slot: &mut [u8]| {
            if self.queue.is_empty() && self.last_sent.elapsed() < HEARTBEAT {
                return Ok(None);
            }
            self.last_sent = Instant::now();
            let length = pack(&mut self.queue, &self.buffers, slot);
            length
                .map(Some)
                .ok_or("a kernel has posted nonsense".into())
        };
        let has_sent = self.sender.as_mut().map(|sender| sender.progress(write));
        Ok(has_sent.transpose()? == Some(true) || has_received)
    }

    fn is_drained(&self) -> bool {
        self.queue.is_empty() && self.sender.as_ref().is_none_or(Sender::is_idle)
    }

    fn has_stored(&self, flags: u64) -> bool {
        self.flags_stored >= flags
    }

    fn close(&mut self) -> Result<bool, String> {
        self.receive()?;
        let Some(sender) = &mut self.sender else {
            return Ok(true);
        };
        sender.progress(|_| {
            let is_due = self.fillers_sent < MOST_REQUESTS;
            self.fillers_sent += usize::from(is_due);
            Ok(is_due.then_some(FILLER_BYTES))
        })?;
        let fillers = self.fillers_sent.min(self.fillers_received);
        Ok(fillers == MOST_REQUESTS && sender.is_idle())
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
        header.copy_from_slice(write.words().map(u64::to_le_bytes).as_flattened());
    }
    Some(length)
}

/// Repeats a message's writes in the inbox, and counts its flags. Gives nothing for nonsense.
fn unpack(mut message: &[u8], buffers: &ConnBuffers) -> Option<u64> {
    let mut flags = 0;
    while !message.is_empty() {
        let (header, _) = message.split_off(..size_of::<Header>())?.as_chunks();
        match RemoteWrite::from_words(Header::try_from(header).ok()?.map(u64::from_le_bytes))? {
            RemoteWrite::Bytes(range) => {
                // SAFETY: the range is in the inbox, whose reader waits for the flag that follows.
                let place = unsafe { &mut *buffers.fifo(&range)?[0] };
                place.copy_from_slice(message.split_off(..place.len())?);
            }
            RemoteWrite::Flag { offset, value } => {
                flags += buffers.store(offset, value).then_some(1)?
            }
        }
    }
    Some(flags)
}
