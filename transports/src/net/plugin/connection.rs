//! A plugin's one-way connections, each as a queue of messages.
//!
//! The n-th send matches the n-th receive, which must have been posted and be long enough. So the
//! receiver posts every free slot, and both ends finish their requests in order.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::Arc;

use super::abi::{Close, GPU_MEMORY, HANDLE_BYTES, MAX_REQUESTS, Object};
use super::library::{Plugin, call};
use super::slots::{ALL_BYTES, SLOT_BYTES, Slots};

/// What a listener tells a connector. Plugins cast it to a struct, and keep state in it.
#[repr(C, align(16))]
pub(super) struct Handle(pub [u8; HANDLE_BYTES]);

/// A listener or a connection, and the function that closes it when it is dropped.
struct OwnedObject(Plugin, Object, (&'static str, Option<Close>));

impl Drop for OwnedObject {
    fn drop(&mut self) {
        let Self(plugin, object, (name, close)) = self;
        // SAFETY: the object is ours, and this is its last use.
        let _ = plugin.call(name, *close, |close| unsafe { close(*object) });
    }
}

pub(super) struct Listener(OwnedObject);

impl Listener {
    pub fn new(plugin: &Plugin, device: c_int) -> Result<(Self, Handle), String> {
        let (mut handle, mut object) = (Handle([0; HANDLE_BYTES]), null_mut());
        // SAFETY: both pointers are to locals of the ABI's lengths.
        unsafe { call!(plugin, listen(device, handle.0.as_mut_ptr(), &mut object)) }?;
        let close = ("closeListen", plugin.table.closeListen);
        Ok((Self(OwnedObject(plugin.clone(), object, close)), handle))
    }

    /// A connection that receives, once the peer has connected.
    pub fn accept(&self, slots: &Arc<Slots>) -> Result<Option<Connection>, String> {
        let (OwnedObject(plugin, listener, _), mut object) = (&self.0, null_mut());
        // SAFETY: the listener is open, and a pointer to null asks for no offload.
        unsafe { call!(plugin, accept(*listener, &mut object, &mut null_mut())) }?;
        Connection::new(plugin, object, ("closeRecv", plugin.table.closeRecv), slots)
    }
}

/// A connection that either sends or receives, with its registered slots and unfinished requests.
pub(super) struct Connection {
    object: OwnedObject,
    slots: Arc<Slots>,
    registration: Object,
    requests: VecDeque<Object>,
    /// The number of the oldest request's message.
    oldest: usize,
    /// The length of a message in the next slot that the plugin has yet to take.
    written: Option<usize>,
    /// The oldest received message's length, while a flush stands in for its request.
    flushing: Option<usize>,
}

impl Connection {
    /// A connection that sends, once the peer has accepted. Each try needs the same `handle`.
    pub fn connect(
        plugin: &Plugin,
        device: c_int,
        handle: &mut Handle,
        slots: &Arc<Slots>,
    ) -> Result<Option<Self>, String> {
        let (handle, mut object, offload) = (handle.0.as_mut_ptr(), null_mut(), &mut null_mut());
        // SAFETY: the handle is one of this plugin's, and a pointer to null asks for no offload.
        unsafe { call!(plugin, connect(device, handle, &mut object, offload)) }?;
        Self::new(plugin, object, ("closeSend", plugin.table.closeSend), slots)
    }

    /// A null `raw` is a connection that is not there yet.
    fn new(
        plugin: &Plugin,
        raw: Object,
        close: (&'static str, Option<Close>),
        slots: &Arc<Slots>,
    ) -> Result<Option<Self>, String> {
        if raw.is_null() {
            return Ok(None);
        }
        let (object, mut registration) = (OwnedObject(plugin.clone(), raw, close), null_mut());
        let (start, bytes, kind) = (slots.for_plugin(0), ALL_BYTES as c_int, slots.kind());
        // SAFETY: the memory is this long, and is held until the connection has closed.
        let outcome = unsafe { call!(plugin, regMr(raw, start, bytes, kind, &mut registration)) };
        outcome.map_err(|why| match kind {
            GPU_MEMORY => why,
            _ => format!("{why}; if locked memory has run out, raise `ulimit -l`"),
        })?;
        Ok(Some(Self {
            object,
            slots: slots.clone(),
            registration,
            requests: VecDeque::new(),
            oldest: 0,
            written: None,
            flushing: None,
        }))
    }

    /// Removes the oldest request if it has finished, and gives the length that the plugin reports.
    fn pop(&mut self) -> Result<Option<c_int>, String> {
        let Some(&request) = self.requests.front() else {
            return Ok(None);
        };
        // NCCL has room for the lengths of a whole group of receives.
        let (plugin, mut is_done, mut lengths) = (&self.object.0, 0, [0; 8]);
        // SAFETY: the request has not finished before, and the pointers are to locals.
        unsafe { call!(plugin, test(request, &mut is_done, lengths.as_mut_ptr())) }?;
        let finished = (is_done != 0).then(|| self.requests.pop_front());
        Ok(finished.map(|_| lengths[0]))
    }

    pub fn is_idle(&self) -> bool {
        self.requests.is_empty() && self.written.is_none()
    }

    /// Sends what `write` puts into free slots, until it gives no length. Returns whether anything
    /// moved.
    pub fn send(
        &mut self,
        mut write: impl FnMut(&mut [u8]) -> Option<usize>,
    ) -> Result<bool, String> {
        let mut has_moved = false;
        while self.pop()?.is_some() {
            (self.oldest, has_moved) = (self.oldest + 1, true);
        }
        let (OwnedObject(plugin, raw, _), mr) = (&self.object, self.registration);
        while self.requests.len() < MAX_REQUESTS {
            let (slots, number) = (&self.slots, self.oldest + self.requests.len());
            let (ours, theirs) = (slots.for_host(number), slots.for_plugin(number));
            if self.written.is_none() {
                // SAFETY: no request uses this slot.
                let slot = unsafe { std::slice::from_raw_parts_mut(ours, SLOT_BYTES) };
                self.written = write(slot).map(|length| slot[..length].len());
                // SAFETY: as above, and the length is within the slot.
                unsafe { slots.update(theirs, ours, self.written.unwrap_or(0)) }
                    .map_err(|error| error.to_string())?;
            }
            let Some(length) = self.written else { break };
            let (length, mut request) = (length as c_int, null_mut());
            // SAFETY: the slot is registered, and is left alone until the request has finished.
            unsafe { call!(plugin, isend(*raw, theirs, length, 0, mr, &mut request)) }?;
            // A null request means "try later".
            if request.is_null() {
                break;
            }
            self.requests.push_back(request);
            (self.written, has_moved) = (None, true);
        }
        Ok(has_moved)
    }

    /// Posts receives until `count` are waiting, or the plugin takes no more.
    pub fn post_receives(&mut self, count: usize) -> Result<(), String> {
        let OwnedObject(plugin, raw, _) = &self.object;
        while self.requests.len() < count.min(MAX_REQUESTS) {
            let slot = &mut self.slots.for_plugin(self.oldest + self.requests.len());
            let (room, tag) = (&mut (SLOT_BYTES as c_int), &mut 0);
            let (mut mr, mut request) = (self.registration, null_mut());
            // SAFETY: the slot is registered, and is left alone until the request has finished.
            unsafe {
                call!(
                    plugin,
                    irecv(*raw, 1, slot, room, tag, &mut mr, &mut request)
                )
            }?;
            if request.is_null() {
                break;
            }
            self.requests.push_back(request);
        }
        Ok(())
    }

    /// The next message, if it has arrived.
    pub fn receive(&mut self) -> Result<Option<&[u8]>, String> {
        let Some(reported) = self.pop()? else {
            return Ok(None);
        };
        let length = match (self.flushing.take(), usize::try_from(reported)) {
            (Some(length), _) => length,
            (None, Ok(length @ ..=SLOT_BYTES)) if self.begin_flush(length)? => return Ok(None),
            (None, Ok(length @ ..=SLOT_BYTES)) => length,
            _ => {
                return Err(format!(
                    "the plugin claims to have received {reported} bytes"
                ));
            }
        };
        let (slots, number) = (&self.slots, self.oldest);
        self.oldest += 1;
        let ours = slots.for_host(number);
        // SAFETY: the length is within the slot, which is not posted again while it is borrowed.
        unsafe {
            (slots.update(ours, slots.for_plugin(number), length))
                .map_err(|error| error.to_string())?;
            Ok(Some(std::slice::from_raw_parts(ours, length)))
        }
    }

    /// Starts a flush, since a GPU may not yet see what a network card has written. Returns whether
    /// the message must wait for it.
    fn begin_flush(&mut self, length: usize) -> Result<bool, String> {
        if self.slots.kind() != GPU_MEMORY || length == 0 {
            return Ok(false);
        }
        let OwnedObject(plugin, raw, _) = &self.object;
        let (slot, bytes) = (
            &mut self.slots.for_plugin(self.oldest),
            &mut (length as c_int),
        );
        let (mut mr, mut request) = (self.registration, null_mut());
        // SAFETY: these are the buffer and the registration of the receive that has just finished.
        unsafe { call!(plugin, iflush(*raw, 1, slot, bytes, &mut mr, &mut request)) }?;
        if !request.is_null() {
            self.requests.push_front(request);
            self.flushing = Some(length);
        }
        Ok(self.flushing.is_some())
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let OwnedObject(plugin, raw, _) = &self.object;
        // SAFETY: the registration is ours, and its connection is still open.
        let _ = unsafe { call!(plugin, deregMr(*raw, self.registration)) };
    }
}
