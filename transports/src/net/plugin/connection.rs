//! A plugin's one-way connections, each as a queue of messages.
//!
//! The n-th send matches the n-th receive, which must have been posted and be long enough. So the
//! receiver posts every free slot, and both ends finish their requests in order.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::Arc;

use super::abi::{Close, GPU_MEMORY, HANDLE_BYTES, MAX_REQUESTS, Object};
use super::library::Plugin;
use super::slots::{ALL_BYTES, SLOT_BYTES, Slots};

/// What a listener tells a connector. Plugins cast it to a struct, and keep state in it.
#[repr(C, align(16))]
pub(super) struct Handle(pub [u8; HANDLE_BYTES]);

/// A listener or a connection, which closes when dropped.
struct OwnedObject {
    plugin: Plugin,
    object: Object,
    close: (&'static str, Option<Close>),
}

impl Drop for OwnedObject {
    fn drop(&mut self) {
        let (name, close) = self.close;
        // SAFETY: the object is ours, and this is its last use.
        let _ = (self.plugin).call(name, close, |close| unsafe { close(self.object) });
    }
}

pub(super) struct Listener(OwnedObject);

impl Listener {
    pub fn new(plugin: &Plugin, device: c_int) -> Result<(Self, Handle), String> {
        let (mut handle, mut object) = (Handle([0; HANDLE_BYTES]), null_mut());
        // SAFETY: both pointers are to locals of the ABI's lengths.
        plugin.call("listen", plugin.table.listen, |listen| unsafe {
            listen(device, handle.0.as_mut_ptr(), &mut object)
        })?;
        let owned = OwnedObject {
            plugin: plugin.clone(),
            object,
            close: ("closeListen", plugin.table.close_listen),
        };
        Ok((Self(owned), handle))
    }

    /// Gives `None` until the peer has connected.
    pub fn accept(&self, slots: &Arc<Slots>) -> Result<Option<Receiver>, String> {
        let (plugin, mut object) = (&self.0.plugin, null_mut());
        // SAFETY: the listener is open, and a pointer to null asks for no offload.
        plugin.call("accept", plugin.table.accept, |accept| unsafe {
            accept(self.0.object, &mut object, &mut null_mut())
        })?;
        let close = ("closeRecv", plugin.table.close_receive);
        Ok(
            Queue::new(plugin, object, close, slots)?.map(|queue| Receiver {
                queue,
                flushing: None,
            }),
        )
    }
}

/// A connection with its registered slots and its unfinished requests.
struct Queue {
    connection: OwnedObject,
    slots: Arc<Slots>,
    registration: Object,
    requests: VecDeque<Object>,
    /// The number of the oldest request's message.
    oldest: usize,
}

impl Queue {
    /// A null `object` is a connection that is not there yet.
    fn new(
        plugin: &Plugin,
        object: Object,
        close: (&'static str, Option<Close>),
        slots: &Arc<Slots>,
    ) -> Result<Option<Self>, String> {
        if object.is_null() {
            return Ok(None);
        }
        let connection = OwnedObject {
            plugin: plugin.clone(),
            object,
            close,
        };
        let (start, mut registration) = (slots.for_plugin(0), null_mut());
        // SAFETY: the memory is this long, and is held until the connection has closed.
        let outcome = plugin.call("regMr", plugin.table.register, |register| unsafe {
            register(
                object,
                start,
                ALL_BYTES as c_int,
                slots.kind(),
                &mut registration,
            )
        });
        outcome.map_err(|why| match slots.kind() {
            GPU_MEMORY => why,
            _ => format!("{why}; if locked memory has run out, raise `ulimit -l`"),
        })?;
        Ok(Some(Self {
            connection,
            slots: slots.clone(),
            registration,
            requests: VecDeque::new(),
            oldest: 0,
        }))
    }

    fn next(&self) -> usize {
        self.oldest + self.requests.len()
    }

    /// Returns whether the plugin has taken the request. A null one means "try later".
    fn push(&mut self, request: Object) -> bool {
        self.requests
            .extend((!request.is_null()).then_some(request));
        !request.is_null()
    }

    /// Removes the oldest request if it has finished, and gives the length that the plugin reports.
    fn pop(&mut self) -> Result<Option<c_int>, String> {
        let Some(&request) = self.requests.front() else {
            return Ok(None);
        };
        // NCCL has room for the lengths of a whole group of receives.
        let (plugin, mut is_done, mut lengths) = (&self.connection.plugin, 0, [0; 8]);
        // SAFETY: the request has not finished before, and the pointers are to locals.
        plugin.call("test", plugin.table.test, |test| unsafe {
            test(request, &mut is_done, lengths.as_mut_ptr())
        })?;
        let finished = (is_done != 0).then(|| self.requests.pop_front());
        Ok(finished.map(|_| lengths[0]))
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        let OwnedObject { plugin, object, .. } = &self.connection;
        // SAFETY: the registration is ours, and its connection is still open.
        let _ = plugin.call("deregMr", plugin.table.deregister, |deregister| unsafe {
            deregister(*object, self.registration)
        });
    }
}

pub(super) struct Sender {
    queue: Queue,
    /// The length of a message in the next slot that the plugin has yet to take.
    written: Option<usize>,
}

impl Sender {
    /// Gives `None` until the peer has accepted. Each try needs the same `handle`.
    pub fn connect(
        plugin: &Plugin,
        device: c_int,
        handle: &mut Handle,
        slots: &Arc<Slots>,
    ) -> Result<Option<Self>, String> {
        let mut object = null_mut();
        // SAFETY: the handle is one of this plugin's, and a pointer to null asks for no offload.
        plugin.call("connect", plugin.table.connect, |connect| unsafe {
            connect(device, handle.0.as_mut_ptr(), &mut object, &mut null_mut())
        })?;
        let close = ("closeSend", plugin.table.close_send);
        Ok(Queue::new(plugin, object, close, slots)?.map(|queue| Self {
            queue,
            written: None,
        }))
    }

    pub fn is_idle(&self) -> bool {
        self.queue.requests.is_empty() && self.written.is_none()
    }

    /// Sends what `write` puts into free slots, until it gives no length. Returns whether anything
    /// moved.
    pub fn progress(
        &mut self,
        mut write: impl FnMut(&mut [u8]) -> Result<Option<usize>, String>,
    ) -> Result<bool, String> {
        let (queue, mut has_moved) = (&mut self.queue, false);
        while queue.pop()?.is_some() {
            (queue.oldest, has_moved) = (queue.oldest + 1, true);
        }
        while queue.requests.len() < MAX_REQUESTS {
            let (slots, number) = (&queue.slots, queue.next());
            let (ours, theirs) = (slots.for_host(number), slots.for_plugin(number));
            if self.written.is_none() {
                // SAFETY: no request uses this slot.
                let slot = unsafe { std::slice::from_raw_parts_mut(ours, SLOT_BYTES) };
                self.written = write(slot)?.map(|length| slot[..length].len());
                // SAFETY: as above, and the length is within the slot.
                unsafe { slots.update(theirs, ours, self.written.unwrap_or(0)) }
                    .map_err(|error| error.to_string())?;
            }
            let Some(length) = self.written else { break };
            let (OwnedObject { plugin, object, .. }, mut request) = (&queue.connection, null_mut());
            // SAFETY: the slot is registered, and is left alone until the request has finished.
            plugin.call("isend", plugin.table.send, |send| unsafe {
                send(
                    *object,
                    theirs,
                    length as c_int,
                    0,
                    queue.registration,
                    &mut request,
                )
            })?;
            if !queue.push(request) {
                break;
            }
            (self.written, has_moved) = (None, true);
        }
        Ok(has_moved)
    }
}

pub(super) struct Receiver {
    queue: Queue,
    /// The oldest message's length, while a flush stands in for its request.
    flushing: Option<usize>,
}

impl Receiver {
    /// Posts receives until `most` are waiting.
    pub fn post(&mut self, most: usize) -> Result<(), String> {
        let queue = &mut self.queue;
        while queue.requests.len() < most.min(MAX_REQUESTS) {
            let (OwnedObject { plugin, object, .. }, mut request) = (&queue.connection, null_mut());
            let (mut slot, mut room) = (queue.slots.for_plugin(queue.next()), SLOT_BYTES as c_int);
            let mut registration = queue.registration;
            // SAFETY: the slot is registered, and is left alone until the request has finished.
            plugin.call("irecv", plugin.table.receive, |receive| unsafe {
                receive(
                    *object,
                    1,
                    &mut slot,
                    &mut room,
                    &mut 0,
                    &mut registration,
                    &mut request,
                )
            })?;
            if !queue.push(request) {
                break;
            }
        }
        Ok(())
    }

    /// The next message, if it has arrived.
    pub fn take(&mut self) -> Result<Option<&[u8]>, String> {
        let Some(reported) = self.queue.pop()? else {
            return Ok(None);
        };
        let length = match self.flushing.take() {
            Some(length) => length,
            None => {
                let length = usize::try_from(reported).ok();
                let length = (length.filter(|&length| length <= SLOT_BYTES)).ok_or_else(|| {
                    format!("the plugin claims to have received {reported} bytes")
                })?;
                if self.begin_flush(length)? {
                    return Ok(None);
                }
                length
            }
        };
        let (slots, number) = (&self.queue.slots, self.queue.oldest);
        self.queue.oldest += 1;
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
        let queue = &mut self.queue;
        if queue.slots.kind() != GPU_MEMORY || length == 0 {
            return Ok(false);
        }
        let (OwnedObject { plugin, object, .. }, mut request) = (&queue.connection, null_mut());
        let (mut slot, mut bytes) = (queue.slots.for_plugin(queue.oldest), length as c_int);
        let mut registration = queue.registration;
        // SAFETY: these are the buffer and the registration of the receive that has just finished.
        plugin.call("iflush", plugin.table.flush, |flush| unsafe {
            flush(
                *object,
                1,
                &mut slot,
                &mut bytes,
                &mut registration,
                &mut request,
            )
        })?;
        if !request.is_null() {
            queue.requests.push_front(request);
            self.flushing = Some(length);
        }
        Ok(self.flushing.is_some())
    }
}
