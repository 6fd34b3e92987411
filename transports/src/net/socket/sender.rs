//! The sending half of a channel.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::net::{Shutdown, TcpStream};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, sendmsg};

use crate::lock;
use crate::net::socket::worker::{ERRAND_BYTES, IoTask, SocketWorker, dispatch};
use crate::net::{ConnBuffers, Header};

/// The most frames in one write.
const BATCH: usize = 64;
/// A courier's most writes for one channel, before others get their turn.
const WRITES: usize = 8;
/// The most bytes in one write. A longer one keeps the socket from its reader for too long.
const WRITE_BYTES: usize = 256 << 10;

/// Something that has yet to leave in full.
pub(in crate::net) enum Queued {
    /// With the range of the outbox that follows, which is empty for a flag.
    RemoteWrite(Header, Range<u64>),
    Encoded(Vec<u8>),
}

impl Queued {
    fn length(&self) -> usize {
        match self {
            Self::RemoteWrite(_, range) => size_of::<Header>() + (range.end - range.start) as usize,
            Self::Encoded(bytes) => bytes.len(),
        }
    }
}

/// What a thread holds while it writes.
#[derive(Default)]
struct Writer {
    queue: VecDeque<Queued>,
    /// How much of the queue's first has left.
    sent: usize,
    error: Option<Errno>,
}

pub(in crate::net) struct Outgoing {
    pub(in crate::net) stream: TcpStream,
    buffers: ConnBuffers,
    /// What follows the writer's queue. It is apart so that posting never waits for a write.
    posted: Mutex<VecDeque<Queued>>,
    writer: Mutex<Writer>,
    /// The length of the frames in both queues.
    bytes: AtomicUsize,
    is_with_courier: AtomicBool,
}

impl Outgoing {
    pub(in crate::net) fn new(stream: TcpStream, buffers: &ConnBuffers) -> Arc<Self> {
        Arc::new(Self {
            stream,
            buffers: buffers.clone(),
            posted: Mutex::default(),
            writer: Mutex::default(),
            bytes: AtomicUsize::new(0),
            is_with_courier: AtomicBool::new(false),
        })
    }

    pub(in crate::net) fn push(&self, queued: Queued) {
        self.bytes.fetch_add(queued.length(), Ordering::Relaxed);
        lock(&self.posted).push_back(queued);
    }

    /// Forgets the writes that have not begun to leave.
    pub(in crate::net) fn cancel(&self) {
        let mut writer = lock(&self.writer);
        let mut has_begun = writer.sent > 0;
        writer.queue.append(&mut lock(&self.posted));
        (writer.queue).retain(|queued| {
            std::mem::take(&mut has_begun) || matches!(queued, Queued::Encoded(_))
        });
        let bytes = writer.queue.iter().map(Queued::length).sum();
        self.bytes.store(bytes, Ordering::Relaxed);
    }

    /// Whether it has something to write, and no one at work on that.
    pub(in crate::net) fn is_waiting(&self) -> bool {
        !self.is_with_courier() && self.bytes.load(Ordering::Relaxed) > 0
    }

    /// Why writing failed. That also ends reading, once the peer's last words have been read.
    pub(in crate::net) fn error(&self) -> Option<Errno> {
        lock(&self.writer).error
    }

    /// Writes what the socket takes, or has a courier do so. Returns whether anything happened.
    pub(in crate::net) fn send(self: &Arc<Self>, couriers: &[SocketWorker]) -> bool {
        let is_long = self.bytes.load(Ordering::Relaxed) >= ERRAND_BYTES;
        (is_long && dispatch(couriers, self)) || self.write()
    }

    fn write(&self) -> bool {
        let writer = &mut *lock(&self.writer);
        writer.queue.append(&mut lock(&self.posted));
        if writer.queue.is_empty() {
            return false;
        }
        match self.write_batch(writer) {
            Ok(bytes) => writer.sent += bytes,
            Err(Errno::EAGAIN | Errno::EINTR) => return false,
            Err(error) => {
                let _ = self.stream.shutdown(Shutdown::Both);
                writer.error.get_or_insert(error);
                writer.sent = writer.queue.iter().map(Queued::length).sum();
            }
        }
        while let Some(length) =
            (writer.queue.front().map(Queued::length)).filter(|&it| it <= writer.sent)
        {
            writer.sent -= length;
            writer.queue.pop_front();
            self.bytes.fetch_sub(length, Ordering::Relaxed);
        }
        true
    }

    fn write_batch(&self, writer: &Writer) -> nix::Result<usize> {
        let mut slices = [[IoSlice::new(&[]); 2]; BATCH];
        let mut room = writer.sent + WRITE_BYTES;
        for (slices, queued) in slices.iter_mut().zip(&writer.queue) {
            let parts: [&[u8]; 2] = match queued {
                Queued::Encoded(bytes) => [bytes, &[]],
                Queued::RemoteWrite(header, range) if range.is_empty() => {
                    [header.as_flattened(), &[]]
                }
                Queued::RemoteWrite(header, range) => {
                    let [_, outbox] = self.buffers.fifo(range).ok_or(Errno::EFAULT)?;
                    // SAFETY: the outbox's writer leaves the range alone until it has been read.
                    [header.as_flattened(), unsafe { &*outbox }]
                }
            };
            *slices = parts.map(|part| {
                let part = &part[..part.len().min(room)];
                room -= part.len();
                IoSlice::new(part)
            });
        }
        let mut slices = slices[..writer.queue.len().min(BATCH)].as_flattened_mut();
        IoSlice::advance_slices(&mut slices, writer.sent);
        let socket = self.stream.as_raw_fd();
        sendmsg::<()>(socket, slices, &[], MsgFlags::MSG_NOSIGNAL, None)
    }
}

impl IoTask for Outgoing {
    fn run(&self) {
        (0..WRITES).all(|_| self.write());
    }

    fn claim(&self) -> &AtomicBool {
        &self.is_with_courier
    }
}
