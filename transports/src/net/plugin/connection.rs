//! A plugin's one-way connections, and the pair of them that joins two devices.
//!
//! The n-th send matches the n-th receive, which must be long enough. Both ends finish their requests
//! in order.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use super::abi::{Function, GPU_MEMORY, HANDLE_BYTES, Handle, Object};
use super::functions::{Buffer, Plugin};
use crate::net::traits::ConnectInfo;

/// Memory that a pair of connections may use. Its owner must outlive them.
pub(super) struct Memory {
    pub addresses: Range<u64>,
    pub kind: c_int,
    pub dma_buf: Option<OwnedFd>,
}

/// A listener or a connection, and the function that closes it when it is dropped.
struct OwnedObject(Arc<Plugin>, Object, Function);

// SAFETY: NCCL also connects on one thread, and goes on with the connection on another.
unsafe impl Send for OwnedObject {}

impl Drop for OwnedObject {
    fn drop(&mut self) {
        // SAFETY: the object is ours, and this is its last use.
        unsafe { self.0.close(self.2, self.1) };
    }
}

/// A connection each way between one of our devices and one of the peer's.
pub(super) struct Duplex {
    plugin: Arc<Plugin>,
    device: c_int,
    memories: Arc<[Memory]>,
    listener: Option<OwnedObject>,
    /// The peer's handle, which must stay at one address for all tries to connect.
    handle: Option<Box<Handle>>,
    sender: Option<Connection>,
    receiver: Option<Connection>,
}

impl Duplex {
    /// The connect info is a listener's handle.
    pub fn listen(
        plugin: &Arc<Plugin>,
        device: c_int,
        memories: Arc<[Memory]>,
    ) -> Result<(Self, ConnectInfo), String> {
        let mut handle = Handle([0; HANDLE_BYTES]);
        let listener = plugin.listen(device, &mut handle)?;
        let duplex = Self {
            plugin: plugin.clone(),
            device,
            memories,
            listener: Some(OwnedObject(plugin.clone(), listener, Function::closeListen)),
            handle: None,
            sender: None,
            receiver: None,
        };
        Ok((duplex, handle.0.into()))
    }

    /// Goes on connecting to the same plugin's end that made `info`. Returns whether it is done.
    pub fn connect(&mut self, info: &[u8]) -> Result<bool, String> {
        let theirs = (info.try_into()).map_err(|_| "the peer's handle makes no sense")?;
        let handle = self.handle.get_or_insert_with(|| Box::new(Handle(theirs)));
        let own = |raw, close| {
            Connection::new(OwnedObject(self.plugin.clone(), raw, close), &self.memories)
        };
        if self.sender.is_none() {
            // SAFETY: the handle is this plugin's, and is boxed.
            let raw = unsafe { self.plugin.connect(self.device, handle) }?;
            self.sender = raw.map(|it| own(it, Function::closeSend)).transpose()?;
        }
        if let Some(listener) = &self.listener {
            // SAFETY: the listener is open.
            let raw = unsafe { self.plugin.accept(listener.1) }?;
            self.receiver = raw.map(|it| own(it, Function::closeRecv)).transpose()?;
            self.listener.take_if(|_| self.receiver.is_some());
        }
        Ok(self.ends().is_some())
    }

    /// The connection that sends and the one that receives, once there are both.
    pub fn ends(&mut self) -> Option<[&mut Connection; 2]> {
        Some([self.sender.as_mut()?, self.receiver.as_mut()?])
    }

    pub fn is_sending(&self) -> bool {
        self.sender.as_ref().is_some_and(|it| it.unfinished() > 0)
    }

    /// Whether the plugin has all the sends that it takes.
    pub fn is_full(&self) -> bool {
        self.sender.as_ref().is_some_and(Connection::is_full)
    }
}

/// A connection that either sends or receives, with its registrations and unfinished requests.
pub(super) struct Connection {
    object: OwnedObject,
    registrations: Vec<Buffer>,
    /// Each request, and its addresses.
    requests: VecDeque<(Object, Range<u64>)>,
    flush: Option<Object>,
}

// SAFETY: as for its object.
unsafe impl Send for Connection {}

impl Connection {
    fn new(object: OwnedObject, memories: &[Memory]) -> Result<Self, String> {
        let mut connection = Self {
            object,
            registrations: Vec::new(),
            requests: VecDeque::new(),
            flush: None,
        };
        for memory in memories {
            let OwnedObject(plugin, raw, _) = &connection.object;
            let file = memory.dma_buf.as_ref().map(AsFd::as_fd);
            // SAFETY: the connection is open, and the memory outlives it.
            let outcome = unsafe { plugin.register(*raw, (&memory.addresses, memory.kind), file) };
            let registration = outcome.map_err(|why| match memory.kind {
                GPU_MEMORY => format!("{why}; NCCL_NET_GDR_LEVEL=LOC asks for host memory"),
                _ => format!("{why}; if locked memory has run out, raise `ulimit -l`"),
            })?;
            (connection.registrations).push((memory.addresses.clone(), registration));
        }
        Ok(connection)
    }

    fn buffer(&self, range: &Range<u64>) -> Result<Buffer, String> {
        let holds = |(memory, _): &&Buffer| memory.start <= range.start && range.end <= memory.end;
        let found = self.registrations.iter().find(holds);
        let (_, registration) = found.ok_or("a transfer lies outside the registered memory")?;
        Ok((range.clone(), *registration))
    }

    pub fn unfinished(&self) -> usize {
        self.requests.len()
    }

    fn is_full(&self) -> bool {
        self.requests.len() == self.object.0.max_requests()
    }

    /// Sends from these addresses, or receives into them. Returns false if it must be tried later.
    ///
    /// # Safety
    ///
    /// Until the request has finished nothing else may write them, nor read those of a receive.
    pub unsafe fn post(&mut self, range: &Range<u64>) -> Result<bool, String> {
        let (OwnedObject(plugin, raw, close), buffer) = (&self.object, self.buffer(range)?);
        // SAFETY: the caller's promise, and the buffer is this connection's.
        let request = unsafe {
            match close {
                _ if self.is_full() => None,
                Function::closeSend => plugin.send(*raw, buffer)?,
                _ => plugin.receive(*raw, buffer)?,
            }
        };
        (self.requests).extend(request.map(|it| (it, range.clone())));
        Ok(request.is_some())
    }

    /// Removes the oldest request if it has finished. Gives its addresses, and the length that the
    /// plugin reports.
    pub fn pop(&mut self) -> Result<Option<(Range<u64>, c_int)>, String> {
        let Some(&(request, _)) = self.requests.front() else {
            return Ok(None);
        };
        // SAFETY: the request has not finished before.
        let length = unsafe { self.object.0.test(request) }?;
        Ok(length.and_then(|length| Some((self.requests.pop_front()?.1, length))))
    }

    /// Begins to make the GPU see what has been received, of which `latest` was in its memory. No
    /// other flush may be unfinished.
    pub fn flush(&mut self, latest: &Range<u64>) -> Result<(), String> {
        let OwnedObject(plugin, raw, _) = &self.object;
        // SAFETY: the buffer is this connection's.
        self.flush = unsafe { plugin.flush(*raw, self.buffer(latest)?) }?;
        Ok(())
    }

    /// Whether no flush is unfinished.
    pub fn is_flushed(&mut self) -> Result<bool, String> {
        if let Some(request) = self.flush {
            // SAFETY: the request has not finished before.
            let length = unsafe { self.object.0.test(request) }?;
            self.flush.take_if(|_| length.is_some());
        }
        Ok(self.flush.is_none())
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        for (_, registration) in &self.registrations {
            // SAFETY: the registration is ours, and its connection is still open.
            unsafe { self.object.0.deregister(self.object.1, *registration) };
        }
    }
}
