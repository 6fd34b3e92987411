//! The TCP channel between two ranks.
//!
//! A frame is a header of three little-endian words, its kind and two numbers, and then any body.
//! A parcel's bytes go from the outbox straight to the socket, and from there to the inbox.

use std::collections::VecDeque;
use std::io::{self, IoSlice, IoSliceMut, Read};
use std::net::{Shutdown, TcpStream};
use std::ops::Range;
use std::os::fd::AsRawFd;

use nix::errno::Errno;
use nix::libc::{POLLIN, POLLOUT, pollfd};
use nix::sys::socket::{MsgFlags, sendmsg};

use super::{Images, Parcel};

type Header = [[u8; 8]; 3];

const HEADER_BYTES: usize = size_of::<Header>();
/// The most frames in one write.
const BATCH: usize = 64;
/// The most reads before sends and other peers get their turn.
const READS: usize = 4;
/// What a read takes beyond the body that it awaits, so that headers need no reads of their own.
const LOOKAHEAD_BYTES: usize = 4096;
const MAX_OFFER_BYTES: u64 = 64 << 10;

/// What two proxies tell each other, besides parcels.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Notice {
    /// What the other end needs to connect its link. It comes first.
    Offer(Vec<u8>),
    /// Our end is connected.
    Ready,
    /// The communicator is aborted. The bootstrap tells why.
    Alarm,
    /// Nothing follows this many flags. The peer hangs up once it has them all.
    Farewell(u64),
}

impl Notice {
    /// A header of its kind, a number and the body's length, and then the body.
    fn encode(self) -> Vec<u8> {
        let (kind, number, body) = match self {
            Self::Offer(offer) => (2, 0, offer),
            Self::Ready => (3, 0, Vec::new()),
            Self::Alarm => (4, 0, Vec::new()),
            Self::Farewell(flags) => (5, flags, Vec::new()),
        };
        let header = [kind, number, body.len() as u64].map(u64::to_le_bytes);
        [header.as_flattened(), &body].concat()
    }

    fn decode(kind: u64, number: u64, body: &[u8]) -> Option<Self> {
        Some(match kind {
            2 => Self::Offer(body.to_vec()),
            3 => Self::Ready,
            4 => Self::Alarm,
            5 => Self::Farewell(number),
            _ => return None,
        })
    }
}

/// Something that has yet to leave in full.
enum Queued {
    /// With the range of the outbox that follows, which is empty for a flag.
    Parcel(Header, Range<u64>),
    Encoded(Vec<u8>),
}

impl Queued {
    fn length(&self) -> usize {
        match self {
            Self::Parcel(_, range) => HEADER_BYTES + (range.end - range.start) as usize,
            Self::Encoded(bytes) => bytes.len(),
        }
    }
}

fn nonsense() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "it carried nonsense")
}

/// A connection that never blocks, and that may still be being made.
pub(super) struct Channel {
    pub(super) stream: TcpStream,
    images: Images,
    queue: VecDeque<Queued>,
    /// How much of the queue's first has left.
    sent: usize,
    /// Why sending failed. The peer's last words may be waiting, so only reading reports it.
    send_error: Option<Errno>,
    /// What has arrived of the next frame, unless that is a parcel's body.
    unread: Vec<u8>,
    /// What has yet to arrive of the last parcel's body.
    awaited: Range<u64>,
}

impl Channel {
    /// `greeting` goes first, as it is.
    pub(super) fn new(stream: TcpStream, greeting: Vec<u8>, images: &Images) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_nonblocking(true)?;
        Ok(Self {
            stream,
            images: images.clone(),
            queue: [Queued::Encoded(greeting)].into(),
            sent: 0,
            send_error: None,
            unread: Vec::new(),
            awaited: 0..0,
        })
    }

    pub(super) fn post(&mut self, parcel: Parcel) {
        let header = parcel.words().map(u64::to_le_bytes);
        self.queue.push_back(match parcel {
            Parcel::Bytes(range) => Queued::Parcel(header, range),
            Parcel::Flag { .. } => Queued::Parcel(header, 0..0),
        });
    }

    pub(super) fn tell(&mut self, notice: Notice) {
        self.queue.push_back(Queued::Encoded(notice.encode()));
    }

    /// Forgets the parcels that have not begun to leave.
    pub(super) fn cancel(&mut self) {
        let mut has_begun = self.sent > 0;
        (self.queue).retain(|queued| {
            std::mem::take(&mut has_begun) || matches!(queued, Queued::Encoded(_))
        });
    }

    /// What `poll` should wait for.
    pub(super) fn interest(&self) -> pollfd {
        pollfd {
            fd: self.stream.as_raw_fd(),
            events: POLLIN | if self.queue.is_empty() { 0 } else { POLLOUT },
            revents: 0,
        }
    }

    /// Returns whether anything left.
    pub(super) fn send(&mut self) -> io::Result<bool> {
        if self.queue.is_empty() {
            return Ok(false);
        }
        let (mut slices, mut count) = ([IoSlice::new(&[]); 2 * BATCH], 0);
        for queued in self.queue.iter().take(BATCH) {
            let parts: [&[u8]; 2] = match queued {
                Queued::Encoded(bytes) => [bytes, &[]],
                Queued::Parcel(header, range) if range.is_empty() => [header.as_flattened(), &[]],
                Queued::Parcel(header, range) => {
                    let [_, outbox] = self.images.fifo(range).ok_or_else(nonsense)?;
                    // SAFETY: the outbox's writer leaves the range alone until it has been read.
                    [header.as_flattened(), unsafe { &*outbox }]
                }
            };
            slices[count..][..2].copy_from_slice(&parts.map(IoSlice::new));
            count += 2;
        }
        let mut slices = &mut slices[..count];
        IoSlice::advance_slices(&mut slices, self.sent);
        match sendmsg::<()>(
            self.stream.as_raw_fd(),
            slices,
            &[],
            MsgFlags::MSG_NOSIGNAL,
            None,
        ) {
            Ok(bytes) => self.sent += bytes,
            Err(Errno::EAGAIN | Errno::EINTR) => return Ok(false),
            Err(error) => {
                let _ = self.stream.shutdown(Shutdown::Both);
                self.send_error.get_or_insert(error);
                self.queue.clear();
                self.sent = 0;
            }
        }
        while let Some(rest) =
            (self.queue.front()).and_then(|first| self.sent.checked_sub(first.length()))
        {
            self.sent = rest;
            self.queue.pop_front();
        }
        Ok(true)
    }

    /// Stores the parcels that have come, and adds the notices to `notices`, even if it then fails.
    pub(super) fn receive(&mut self, notices: &mut Vec<Notice>) -> io::Result<()> {
        let mut lookahead = [0; LOOKAHEAD_BYTES];
        for _ in 0..READS {
            let body = self.room(usize::MAX)?;
            let wanted = body.len();
            let mut slices = [IoSliceMut::new(body), IoSliceMut::new(&mut lookahead)];
            let bytes = match ((&self.stream).read_vectored(&mut slices), self.send_error) {
                (Ok(bytes @ 1..), _) => bytes,
                (_, Some(error)) => return Err(error.into()),
                (Ok(0), _) => {
                    return Err(io::Error::new(
                        io::ErrorKind::UnexpectedEof,
                        "the other end closed it",
                    ));
                }
                (Err(error), _) if error.kind() == io::ErrorKind::WouldBlock => break,
                (Err(error), _) if error.kind() == io::ErrorKind::Interrupted => continue,
                (Err(error), _) => return Err(error),
            };
            self.awaited.start += bytes.min(wanted) as u64;
            let mut unread = std::mem::take(&mut self.unread);
            unread.extend_from_slice(&lookahead[..bytes.saturating_sub(wanted)]);
            let rest = self.obey(&unread, notices)?;
            unread.drain(..unread.len() - rest);
            self.unread = unread;
            if bytes < wanted + LOOKAHEAD_BYTES {
                break;
            }
        }
        Ok(())
    }

    /// The inbox's place for at most `most` of the awaited bytes.
    #[expect(clippy::mut_from_ref, reason = "the inbox is shared memory")]
    fn room(&self, most: usize) -> io::Result<&mut [u8]> {
        if self.awaited.is_empty() {
            return Ok(&mut []);
        }
        let [inbox, _] = self.images.fifo(&self.awaited).ok_or_else(nonsense)?;
        // SAFETY: the inbox's reader waits for the flag that follows, and callers keep no two places.
        Ok(unsafe { &mut (&mut *inbox)[..most.min(inbox.len())] })
    }

    /// Acts on the frames in `bytes`. Returns how many of them must wait for more.
    fn obey(&mut self, mut bytes: &[u8], notices: &mut Vec<Notice>) -> io::Result<usize> {
        loop {
            let room = self.room(bytes.len())?;
            let (body, rest) = bytes.split_at(room.len());
            room.copy_from_slice(body);
            self.awaited.start += body.len() as u64;
            let Some((header, tail)) = rest.split_first_chunk::<HEADER_BYTES>() else {
                return Ok(rest.len());
            };
            let (words, _) = header.as_chunks();
            bytes = tail;
            let words = std::array::from_fn(|index| u64::from_le_bytes(words[index]));
            match (Parcel::from_words(words), words) {
                (Some(Parcel::Bytes(range)), _) => self.awaited = range,
                (Some(Parcel::Flag { offset, value }), _) => {
                    self.images
                        .store(offset, value)
                        .then_some(())
                        .ok_or_else(nonsense)?;
                }
                (None, [kind, number, length @ 0..=MAX_OFFER_BYTES]) => {
                    let Some((body, tail)) = tail.split_at_checked(length as usize) else {
                        return Ok(rest.len());
                    };
                    notices.push(Notice::decode(kind, number, body).ok_or_else(nonsense)?);
                    bytes = tail;
                }
                _ => return Err(nonsense()),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::mem::offset_of;
    use std::net::TcpListener;

    use super::*;
    use crate::link::{LinkLayout, Signals};

    /// What comes of a peer that sends `bytes` one by one and hangs up: its notices, how the
    /// channel ends, and the memory afterwards.
    fn hear(layout: LinkLayout, bytes: &[u8]) -> (Vec<Notice>, io::ErrorKind, Vec<u8>) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut peer = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let images = Images::new(layout, None).unwrap();
        let mut channel = Channel::new(listener.accept().unwrap().0, Vec::new(), &images).unwrap();
        peer.set_nodelay(true).unwrap();
        let (mut notices, mut bytes) = (Vec::new(), bytes.iter());
        let end = loop {
            match bytes.next() {
                Some(&byte) => peer.write_all(&[byte]).unwrap(),
                None => drop(peer.shutdown(Shutdown::Write)),
            }
            if let Err(error) = channel.receive(&mut notices) {
                break error.kind();
            }
        };
        let host = images.host();
        // SAFETY: this is the images' memory, which nothing writes any more.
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
            Notice::Offer(vec![7; 99]),
            Notice::Alarm,
            Notice::Farewell(3),
        ];
        let mut bytes = frame(Parcel::Bytes(end - 8..end).words(), &ones);
        bytes.extend(frame(
            Parcel::Flag {
                offset: 0,
                value: 5,
            }
            .words(),
            &[],
        ));
        bytes.extend(told.clone().into_iter().flat_map(Notice::encode));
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
        let bytes = |start, end| frame(Parcel::Bytes(start..end).words(), &[1; 8]);
        let flag = |offset| frame(Parcel::Flag { offset, value: 1 }.words(), &[]);
        for frame in [
            bytes(layout.bytes - 7, layout.bytes + 1),
            bytes(0, 8),
            bytes(layout.lane_fifos, u64::MAX),
            bytes(layout.bytes, layout.simple_fifos),
            flag(1),
            flag(offset_of!(Signals, mailbox) as u64),
            flag(layout.states),
            flag(u64::MAX - 255),
            frame([2, 0, MAX_OFFER_BYTES + 1], &[]),
            vec![0xff; 100],
        ] {
            let (_, how, memory) = hear(layout, &frame);
            assert_eq!(how, io::ErrorKind::InvalidData, "{frame:?}");
            assert!(memory.iter().all(|&byte| byte == 0), "{frame:?}");
        }
    }
}
