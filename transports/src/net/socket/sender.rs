//! The sending half of a `tcp` link.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use super::worker::{IoTask, SocketWorker, WORKER_BYTES, dispatch};
use crate::lock;
use crate::net::buffers::{ConnBuffers, Header, RemoteWrite};
use crate::net::tcp::Connection;

/// The most frames in one system call.
const BATCH: usize = 64;
/// The most bytes in one system call. A longer call keeps the socket from its reader for too long.
const BATCH_BYTES: usize = 256 << 10;
/// A worker's most system calls for one link, before others get their turn.
const WORKER_BATCHES: usize = 8;

/// A header, and the range of the outbox that follows it, which is empty for a flag.
struct Frame(Header, Range<u64>);

impl Frame {
    fn length(&self) -> usize {
        size_of::<Header>() + (self.1.end - self.1.start) as usize
    }
}

pub struct Sender {
    buffers: ConnBuffers,
    /// The frames behind those in `sending`. They have their own lock so that posting never waits.
    posted: Mutex<VecDeque<Frame>>,
    /// Frames that have yet to leave in full, and how much of the first has left.
    sending: Mutex<(VecDeque<Frame>, usize)>,
    /// The length of the frames in both queues.
    bytes: AtomicUsize,
    is_with_worker: AtomicBool,
}

impl Sender {
    pub fn new(buffers: &ConnBuffers) -> Arc<Self> {
        Arc::new(Self {
            buffers: buffers.clone(),
            posted: Mutex::default(),
            sending: Mutex::default(),
            bytes: AtomicUsize::new(0),
            is_with_worker: AtomicBool::new(false),
        })
    }

    pub fn post(&self, write: RemoteWrite) {
        let data = match &write {
            RemoteWrite::Bytes(range) if self.buffers.fifo(range).is_some() => range.clone(),
            // A range outside the FIFOs goes without data, and the peer refuses its header.
            _ => 0..0,
        };
        let frame = Frame(write.header(), data);
        self.bytes.fetch_add(frame.length(), Ordering::Relaxed);
        lock(&self.posted).push_back(frame);
    }

    pub fn unsent_bytes(&self) -> usize {
        self.bytes.load(Ordering::Relaxed)
    }

    /// Sends what the socket takes, or has a worker do so. Returns whether anything is moving.
    pub fn send(self: &Arc<Self>, connection: &Arc<Connection>, workers: &[SocketWorker]) -> bool {
        let is_long = self.unsent_bytes() >= WORKER_BYTES;
        (is_long && dispatch(workers, self, connection)) || self.send_batch(connection)
    }

    fn send_batch(&self, connection: &Connection) -> bool {
        let (queue, sent) = &mut *lock(&self.sending);
        queue.append(&mut lock(&self.posted));
        if queue.is_empty() {
            return false;
        }
        let mut slices = [[IoSlice::new(&[]); 2]; BATCH];
        let mut room = *sent + BATCH_BYTES;
        for (slices, Frame(header, range)) in slices.iter_mut().zip(&*queue) {
            // SAFETY: the outbox's writer leaves the range alone until it has been read.
            let data =
                (self.buffers.fifo(range)).map_or(&[][..], |[_, outbox]| unsafe { &*outbox });
            *slices = [bytemuck::bytes_of(header), data].map(|part| {
                let part = &part[..part.len().min(room)];
                room -= part.len();
                IoSlice::new(part)
            });
        }
        let mut slices = slices[..queue.len().min(BATCH)].as_flattened_mut();
        IoSlice::advance_slices(&mut slices, *sent);
        let bytes = connection.write(slices);
        *sent += bytes;
        while let Some(length) = (queue.front().map(Frame::length)).filter(|&it| it <= *sent) {
            *sent -= length;
            queue.pop_front();
            self.bytes.fetch_sub(length, Ordering::Relaxed);
        }
        bytes > 0
    }
}

impl IoTask for Sender {
    fn run(&self, connection: &Connection) {
        (0..WORKER_BATCHES).all(|_| self.send_batch(connection));
    }

    fn claim(&self) -> &AtomicBool {
        &self.is_with_worker
    }
}
