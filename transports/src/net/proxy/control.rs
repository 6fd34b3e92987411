//! The TCP channel between two ranks.
//!
//! A frame is a header of three little-endian words, its kind and two numbers, and then any body.
//! A write's bytes go from the outbox straight to the socket, and from there to the inbox.

use std::io;
use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use nix::libc::{POLLIN, POLLOUT, pollfd};

use crate::net::socket::receiver::Incoming;
use crate::net::socket::sender::{Outgoing, Queued};
use crate::net::socket::worker::{IoTask, SocketWorker};
use crate::net::{ConnBuffers, RemoteWrite};

pub(in crate::net) const MAX_NOTICE_BYTES: u64 = 64 << 10;

/// What two proxies tell each other, besides writes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(in crate::net) enum ControlMessage {
    /// What the other end needs to connect its link. It comes first.
    Offer(Vec<u8>),
    /// Our end is connected.
    Ready,
    /// Our end of the link has failed for this reason, which may be why the peer's end then fails.
    Fault(String),
    /// The communicator is aborted. The bootstrap tells why.
    Alarm,
    /// The same, because a link of this rank has broken. The bootstrap may have been cut with it.
    Breakage {
        rank: u32,
        peer: u32,
        reason: String,
    },
    /// Nothing follows this many flags. The peer hangs up once it has them all.
    Farewell(u64),
}

impl ControlMessage {
    /// A header of its kind, a number and the body's length, and then the body.
    fn encode(self) -> Vec<u8> {
        let (kind, number, body) = match self {
            Self::Offer(offer) => (2, 0, offer),
            Self::Ready => (3, 0, Vec::new()),
            Self::Alarm => (4, 0, Vec::new()),
            Self::Farewell(flags) => (5, flags, Vec::new()),
            Self::Breakage { rank, peer, reason } => (
                6,
                u64::from(rank) << 32 | u64::from(peer),
                reason.into_bytes(),
            ),
            Self::Fault(reason) => (7, 0, reason.into_bytes()),
        };
        let header = [kind, number, body.len() as u64].map(u64::to_le_bytes);
        [header.as_flattened(), &body].concat()
    }

    pub(in crate::net) fn decode(kind: u64, number: u64, body: &[u8]) -> Option<Self> {
        Some(match kind {
            2 => Self::Offer(body.to_vec()),
            3 => Self::Ready,
            4 => Self::Alarm,
            5 => Self::Farewell(number),
            6 => Self::Breakage {
                rank: (number >> 32) as u32,
                peer: number as u32,
                reason: String::from_utf8_lossy(body).into(),
            },
            7 => Self::Fault(String::from_utf8_lossy(body).into()),
            _ => return None,
        })
    }
}

/// A connection that never blocks, and that may still be being made.
pub(in crate::net) struct Channel {
    pub(in crate::net) outgoing: Arc<Outgoing>,
    incoming: Arc<Incoming>,
}

impl Channel {
    /// `greeting` goes first, as it is.
    pub(in crate::net) fn new(
        stream: TcpStream,
        greeting: Vec<u8>,
        buffers: &ConnBuffers,
    ) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_nonblocking(true)?;
        let outgoing = Outgoing::new(stream, buffers);
        outgoing.push(Queued::Encoded(greeting));
        Ok(Self {
            incoming: Incoming::new(&outgoing, buffers),
            outgoing,
        })
    }

    pub(in crate::net) fn post(&mut self, write: RemoteWrite) {
        let header = write.words().map(u64::to_le_bytes);
        self.outgoing.push(match write {
            RemoteWrite::Bytes(range) => Queued::RemoteWrite(header, range),
            RemoteWrite::Flag { .. } => Queued::RemoteWrite(header, 0..0),
        });
    }

    pub(in crate::net) fn tell(&mut self, notice: ControlMessage) {
        self.outgoing.push(Queued::Encoded(notice.encode()));
    }

    /// What `poll` should wait for.
    pub(in crate::net) fn interest(&self) -> pollfd {
        pollfd {
            fd: self.outgoing.stream.as_raw_fd(),
            events: POLLIN
                | if self.outgoing.is_waiting() {
                    POLLOUT
                } else {
                    0
                },
            revents: 0,
        }
    }

    /// Sends and receives as far as `poll`'s answer allows, or has `couriers` do so. Adds the notices
    /// that have come to `notices`, even if it then fails. Returns whether anything is moving.
    pub(in crate::net) fn progress(
        &self,
        revents: i16,
        couriers: &[SocketWorker],
        notices: &mut Vec<ControlMessage>,
    ) -> io::Result<bool> {
        let outgoing = &self.outgoing;
        let sends =
            outgoing.is_with_courier() || (revents & POLLOUT != 0 && outgoing.send(couriers));
        Ok(self
            .incoming
            .receive(revents & !POLLOUT != 0, couriers, notices)?
            || sends)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::mem::offset_of;
    use std::net::{Shutdown, TcpListener};

    use super::*;
    use crate::link::{LinkLayout, Signals};

    /// What comes of a peer that sends `bytes` one by one and hangs up: its notices, how the
    /// channel ends, and the memory afterwards.
    fn hear(layout: LinkLayout, bytes: &[u8]) -> (Vec<ControlMessage>, io::ErrorKind, Vec<u8>) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut peer = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let buffers = ConnBuffers::new(layout, None).unwrap();
        let couriers = [SocketWorker::start().unwrap()];
        let channel = Channel::new(listener.accept().unwrap().0, Vec::new(), &buffers).unwrap();
        peer.set_nodelay(true).unwrap();
        let (mut notices, mut bytes) = (Vec::new(), bytes.iter());
        let end = loop {
            match bytes.next() {
                Some(&byte) => peer.write_all(&[byte]).unwrap(),
                None => drop(peer.shutdown(Shutdown::Write)),
            }
            if let Err(error) = channel.progress(POLLIN, &couriers, &mut notices) {
                break error.kind();
            }
        };
        let host = buffers.host();
        // SAFETY: this is the buffers' memory, which nothing writes any more.
        let memory = unsafe { std::slice::from_raw_parts(host.start as *const u8, host.count()) };
        (notices, end, memory.to_vec())
    }

    fn frame(words: [u64; 3], body: &[u8]) -> Vec<u8> {
        [words.map(u64::to_le_bytes).as_flattened(), body].concat()
    }

    #[test]
    fn frames_arrive_however_they_are_cut() {
        let layout = LinkLayout::new(2, 2, 512, 512);
        let (end, ones) = (layout.bytes, [1; 8]);
        let told = [
            ControlMessage::Offer(vec![7; 99]),
            ControlMessage::Fault("no memory".into()),
            ControlMessage::Alarm,
            ControlMessage::Breakage {
                rank: 1,
                peer: 2,
                reason: "why".into(),
            },
            ControlMessage::Farewell(3),
        ];
        let mut bytes = frame(RemoteWrite::Bytes(end - 8..end).words(), &ones);
        bytes.extend(frame(
            RemoteWrite::Flag {
                offset: 0,
                value: 5,
            }
            .words(),
            &[],
        ));
        bytes.extend(told.clone().into_iter().flat_map(ControlMessage::encode));
        let (notices, how, memory) = hear(layout, &bytes);
        assert_eq!(
            (&notices[..], how),
            (&told[..], io::ErrorKind::UnexpectedEof)
        );
        assert_eq!(
            (memory[0], &memory[end as usize - 8..][..8]),
            (5, &ones[..])
        );
    }

    #[test]
    fn a_peer_writes_only_fifos_and_its_own_flags() {
        let layout = LinkLayout::new(2, 2, 512, 512);
        let bytes = |start, end| frame(RemoteWrite::Bytes(start..end).words(), &[1; 8]);
        let flag = |offset| frame(RemoteWrite::Flag { offset, value: 1 }.words(), &[]);
        for frame in [
            bytes(layout.bytes - 7, layout.bytes + 1),
            bytes(0, 8),
            bytes(layout.channel_fifos, u64::MAX),
            bytes(layout.bytes, layout.simple_fifos),
            flag(1),
            flag(offset_of!(Signals, mailbox) as u64),
            flag(layout.states),
            flag(u64::MAX - 255),
            frame([2, 0, MAX_NOTICE_BYTES + 1], &[]),
            vec![0xff; 100],
        ] {
            let (_, how, memory) = hear(layout, &frame);
            assert_eq!(how, io::ErrorKind::InvalidData, "{frame:?}");
            assert!(memory.iter().all(|&byte| byte == 0), "{frame:?}");
        }
    }
}
