//! The two halves of a `tcp` link, which the proxy or a worker runs.

use std::io::{self, IoSliceMut};
use std::sync::mpsc;

use super::worker::IoTask;
use crate::net::buffers::{Decoder, Encoder, RemoteWrite};
use crate::net::tcp::{Connection, invalid_data};

/// The most reads or writes in one run, before other tasks get their turn.
const CALLS: usize = 8;
/// The most bytes in one write. A longer write keeps the socket from its reader for too long.
const WRITE_BYTES: usize = 256 << 10;
/// What a read takes beyond the current write's data, so that headers need no reads of their own.
const LOOKAHEAD_BYTES: usize = 4096;
/// The same between writes, so that all of a short call's take one read.
const IDLE_LOOKAHEAD_BYTES: usize = 16 << 10;

pub struct Sender {
    /// The writes behind the encoder's. They come by a channel so that posting never waits.
    pub posted: mpsc::Receiver<RemoteWrite>,
    pub encoder: Encoder,
}

impl Sender {
    /// Encodes what has been posted, and counts the bytes that have yet to leave.
    pub fn unsent(&mut self) -> usize {
        self.posted.try_iter().for_each(|it| self.encoder.push(it));
        self.encoder.unsent
    }

    /// Returns whether anything left. The link's credits keep the outbox as it is until the peer has read it.
    pub fn write(&mut self, connection: &Connection) -> bool {
        self.unsent() > 0
            && self
                .encoder
                .send(WRITE_BYTES, |it| connection.send_zero_copy(it))
                > 0
    }
}

impl IoTask for Sender {
    fn run(&mut self, connection: &Connection) {
        (0..CALLS).all(|_| self.write(connection));
    }
}

pub struct Receiver {
    pub decoder: Decoder,
    /// What the latest run brought, as a forecast for the next.
    pub recent_bytes: usize,
    /// Why reading has ended, until the proxy takes the error.
    pub error: Option<io::Error>,
}

impl IoTask for Receiver {
    fn run(&mut self, connection: &Connection) {
        self.error = self.read(connection).err();
    }
}

impl Receiver {
    pub fn new(decoder: Decoder) -> Self {
        Self {
            decoder,
            recent_bytes: 0,
            error: None,
        }
    }

    fn read(&mut self, connection: &Connection) -> io::Result<()> {
        self.recent_bytes = 0;
        let mut room = [0; IDLE_LOOKAHEAD_BYTES];
        for _ in 0..CALLS {
            let destination = self.decoder.destination();
            let wanted = destination.len();
            let lookahead = match wanted {
                0 => &mut room[..],
                _ => &mut room[..LOOKAHEAD_BYTES],
            };
            let bytes = connection.read(&mut [destination, lookahead].map(IoSliceMut::new))?;
            self.recent_bytes += bytes;
            self.decoder.advance(bytes.min(wanted));
            let rest = &lookahead[..bytes.saturating_sub(wanted)];
            self.decoder.feed(rest).ok_or_else(invalid_data)?;
            if bytes < wanted + lookahead.len() {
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
    use crate::net::buffers::ConnBuffers;
    use crate::net::tcp::tests::{stream_pair, trickle};

    /// How the connection ends if a peer sends `bytes` and hangs up, and the memory afterwards.
    fn receive(layout: LinkLayout, bytes: &[u8]) -> (io::ErrorKind, Vec<u8>) {
        let ([ours, peer], buffers) = (stream_pair(), ConnBuffers::new(layout, None).unwrap());
        let connection = Connection::new(ours, Duration::MAX).unwrap();
        let mut receiver = Receiver::new(Decoder::new(&buffers));
        let end = trickle(peer, bytes, || receiver.read(&connection));
        let host = buffers.host();
        // SAFETY: this is the buffers' memory, which nothing writes any more.
        let memory = unsafe { std::slice::from_raw_parts(host.start as *const u8, host.count()) };
        (end, memory.to_vec())
    }

    fn bytes(start: u64, end: u64) -> Vec<u8> {
        bytemuck::bytes_of(&[1 << 62 | start, end, u64::MAX]).to_vec()
    }

    fn flag(offset: u64) -> Vec<u8> {
        bytemuck::bytes_of(&[offset, 5]).to_vec()
    }

    #[test]
    fn writes_arrive_however_they_are_cut() {
        let layout = LinkLayout::new(2, 2, 512, 512);
        let end = layout.bytes;
        let (how, memory) = receive(layout, &[bytes(end - 8, end), flag(0)].concat());
        assert_eq!((how, memory[0]), (io::ErrorKind::UnexpectedEof, 5));
        assert_eq!(memory[end as usize - 8..][..8], [0xff; 8]);
    }

    #[test]
    fn a_link_across_rails_has_only_its_first_blocks_fifos() {
        let mut layout = LinkLayout::new(2, 2, 512, 512);
        layout.cross_rail_bytes = layout.network_bytes;
        let layout = layout.of_network().across_rails();
        let second = layout.simple_fifos + layout.simple_bytes;
        let end = |frame: Vec<u8>| receive(layout, &frame).0;
        assert_eq!(end(bytes(second - 8, second)), io::ErrorKind::UnexpectedEof);
        assert_eq!(end(bytes(second, second + 8)), io::ErrorKind::InvalidData);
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
            flag(offset_of!(Signals, relayed_rows) as u64),
            flag(offset_of!(Signals, slot_hashes) as u64 - 8),
            flag(offset_of!(Signals, slot_hashes) as u64 + 4),
            flag(offset_of!(Signals, unused) as u64),
            flag(layout.states + offset_of!(Signals, slot_hashes) as u64),
            flag(layout.states),
            flag((1 << 62) - 256),
            flag(u64::MAX - 255),
            vec![0xff; 100],
        ] {
            let (how, memory) = receive(layout, &frame);
            assert_eq!(how, io::ErrorKind::InvalidData, "{frame:?}");
            assert!(memory.iter().all(|&byte| byte == 0), "{frame:?}");
        }
    }
}
