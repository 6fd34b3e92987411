//! The receiving half of a `tcp` link.

use std::io::{self, IoSliceMut};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use super::worker::{IoTask, SocketWorker, WORKER_BYTES, dispatch};
use crate::lock;
use crate::net::buffers::{ConnBuffers, Decoder};
use crate::net::tcp::{Connection, invalid_data};

/// The most reads before sends and other peers get their turn.
const READS: usize = 8;
/// What a read takes beyond the current write's data, so that headers need no reads of their own.
const LOOKAHEAD_BYTES: usize = 4096;

pub struct Receiver {
    reader: Mutex<Reader>,
    is_with_worker: AtomicBool,
}

/// What a thread holds while it reads.
struct Reader {
    decoder: Decoder,
    /// What the latest reads brought, as a forecast for the next.
    recent_bytes: usize,
    /// Why reading has ended, until the proxy takes the error.
    error: Option<io::Error>,
}

impl Receiver {
    pub fn new(buffers: &ConnBuffers) -> Arc<Self> {
        let reader = Reader {
            decoder: Decoder::new(buffers),
            recent_bytes: 0,
            error: None,
        };
        Arc::new(Self {
            reader: Mutex::new(reader),
            is_with_worker: AtomicBool::new(false),
        })
    }

    /// Stores the writes that have come, or has a worker do so. Returns whether anything is moving.
    pub fn receive(
        self: &Arc<Self>,
        connection: &Arc<Connection>,
        is_readable: bool,
        workers: &[SocketWorker],
    ) -> io::Result<bool> {
        if self.is_with_worker() {
            return Ok(true);
        }
        let reader = &mut *lock(&self.reader);
        if is_readable && reader.error.is_none() {
            let is_long = reader.recent_bytes >= WORKER_BYTES;
            if !(is_long && dispatch(workers, self, connection)) {
                reader.read(connection)?;
            }
        }
        reader.error.take().map_or(Ok(is_readable), Err)
    }

    pub fn flags_stored(&self) -> u64 {
        lock(&self.reader).decoder.flags_stored
    }
}

impl IoTask for Receiver {
    fn run(&self, connection: &Connection) {
        let reader = &mut *lock(&self.reader);
        reader.error = reader.read(connection).err();
    }

    fn claim(&self) -> &AtomicBool {
        &self.is_with_worker
    }
}

impl Reader {
    fn read(&mut self, connection: &Connection) -> io::Result<()> {
        self.recent_bytes = 0;
        let mut lookahead = [0; LOOKAHEAD_BYTES];
        for _ in 0..READS {
            let destination = self.decoder.destination();
            let wanted = destination.len();
            let bytes = connection.read(&mut [destination, &mut lookahead].map(IoSliceMut::new))?;
            self.recent_bytes += bytes;
            self.decoder.advance(bytes.min(wanted));
            let rest = &lookahead[..bytes.saturating_sub(wanted)];
            self.decoder.feed(rest).ok_or_else(invalid_data)?;
            if bytes < wanted + LOOKAHEAD_BYTES {
                break;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;
    use std::time::Duration;

    use super::*;
    use crate::link::{LinkLayout, Signals};
    use crate::net::buffers::RemoteWrite;
    use crate::net::tcp::tests::{stream_pair, trickle};

    /// How the connection ends if a peer sends `bytes` and hangs up, and the memory afterwards.
    fn receive(layout: LinkLayout, bytes: &[u8]) -> (io::ErrorKind, Vec<u8>) {
        let ([ours, peer], buffers) = (stream_pair(), ConnBuffers::new(layout, None).unwrap());
        let connection = Arc::new(Connection::new(ours, Duration::MAX).unwrap());
        let receiver = Receiver::new(&buffers);
        let end = trickle(peer, bytes, || receiver.receive(&connection, true, &[]));
        let host = buffers.host();
        // SAFETY: this is the buffers' memory, which nothing writes any more.
        let memory = unsafe { std::slice::from_raw_parts(host.start as *const u8, host.count()) };
        (end, memory.to_vec())
    }

    fn bytes(start: u64, end: u64) -> Vec<u8> {
        let header = RemoteWrite::Bytes(start..end).header();
        [bytemuck::bytes_of(&header), &[1; 8]].concat()
    }

    fn flag(offset: u64) -> Vec<u8> {
        bytemuck::bytes_of(&RemoteWrite::Flag { offset, value: 5 }.header()).to_vec()
    }

    #[test]
    fn writes_arrive_however_they_are_cut() {
        let layout = LinkLayout::new(2, 2, 512, 512);
        let end = layout.bytes;
        let (how, memory) = receive(layout, &[bytes(end - 8, end), flag(0)].concat());
        assert_eq!((how, memory[0]), (io::ErrorKind::UnexpectedEof, 5));
        assert_eq!(memory[end as usize - 8..][..8], [1; 8]);
    }

    #[test]
    fn a_peer_writes_only_fifos_and_its_own_flags() {
        let layout = LinkLayout::new(2, 2, 512, 512);
        for frame in [
            bytes(layout.bytes - 7, layout.bytes + 1),
            bytes(0, 8),
            bytes(layout.channel_fifos, u64::MAX),
            bytes(layout.bytes, layout.simple_fifos),
            flag(1),
            flag(offset_of!(Signals, mailbox) as u64),
            flag(layout.states),
            flag(u64::MAX - 255),
            vec![0xff; 100],
        ] {
            let (how, memory) = receive(layout, &frame);
            assert_eq!(how, io::ErrorKind::InvalidData, "{frame:?}");
            assert!(memory.iter().all(|&byte| byte == 0), "{frame:?}");
        }
    }
}
