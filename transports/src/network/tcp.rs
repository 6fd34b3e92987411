//! Network links over one TCP connection for each peer.
//!
//! A parcel is a header of three little-endian words: its kind and two numbers. Bytes follow their
//! header, and go from the outbox to the socket, and from there to the inbox, with no copy between.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, IoSlice, Read};
use std::net::TcpStream;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::Ordering;
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{MsgFlags, sendmsg};

use super::Images;
use super::carrier::{Event, Network, Parcel};
use crate::{Error, Failure, refused};

type Header = [[u8; 8]; 3];

const HEADER_BYTES: usize = size_of::<Header>();
/// The most parcels in one write, and the most reads before other peers get their turn.
const BATCH: usize = 64;

fn encode(parcel: &Parcel) -> Header {
    let words = match *parcel {
        Parcel::Bytes(ref range) => [0, range.start, range.end],
        Parcel::Flag { offset, value } => [1, offset, value],
        Parcel::Alarm(Some((rank, failure))) => [2, rank as u64, failure.encode()],
        Parcel::Alarm(None) => [2, 0, 0],
        Parcel::Farewell => [3, 0, 0],
    };
    words.map(u64::to_le_bytes)
}

fn decode(header: Header) -> Option<Parcel> {
    Some(match header.map(u64::from_le_bytes) {
        [0, start, end] => Parcel::Bytes(start..end),
        [1, offset, value] => Parcel::Flag { offset, value },
        [2, rank, word] => Parcel::Alarm(Failure::decode(word).map(|it| (rank as usize, it))),
        [3, ..] => Parcel::Farewell,
        _ => return None,
    })
}

/// Why a connection is over.
enum End {
    Farewell,
    Broken,
}

struct Connection {
    stream: TcpStream,
    images: Images,
    queue: VecDeque<(Header, Parcel)>,
    /// How much of the first queued parcel has left.
    sent: usize,
    /// The header that is arriving, and how much of it has.
    header: (Header, usize),
    /// What has yet to arrive of the bytes that the last header announced.
    awaited: Range<u64>,
}

impl Connection {
    /// Returns whether anything left.
    fn send(&mut self) -> Result<bool, End> {
        let (mut slices, mut lengths, mut skipped) = (Vec::new(), Vec::new(), self.sent);
        for (header, parcel) in self.queue.iter().take(BATCH) {
            let body = match parcel {
                // SAFETY: the range is in the outbox, whose writer leaves it alone until it has been read.
                Parcel::Bytes(range) => unsafe { &*self.images.fifo(range).ok_or(End::Broken)?[1] },
                _ => &[],
            };
            lengths.push(HEADER_BYTES + body.len());
            for part in [header.as_flattened(), body] {
                let skip = skipped.min(part.len());
                skipped -= skip;
                slices.push(IoSlice::new(&part[skip..]));
            }
        }
        if slices.is_empty() {
            return Ok(false);
        }
        let socket = self.stream.as_raw_fd();
        match sendmsg::<()>(socket, &slices, &[], MsgFlags::MSG_NOSIGNAL, None) {
            Ok(bytes) => self.sent += bytes,
            Err(Errno::EAGAIN | Errno::EINTR) => return Ok(false),
            // The peer's last words may be waiting, so it is reading that finds out what happened.
            Err(_) => {
                let _ = self.stream.shutdown(std::net::Shutdown::Both);
                self.sent = lengths.iter().sum();
            }
        }
        for length in lengths {
            let Some(rest) = self.sent.checked_sub(length) else {
                break;
            };
            self.sent = rest;
            self.queue.pop_front();
        }
        Ok(true)
    }

    fn receive(&mut self, events: &mut Vec<Event>) -> Result<(), End> {
        for _ in 0..BATCH {
            let is_header = self.awaited.is_empty();
            let room = match is_header {
                true => &mut self.header.0.as_flattened_mut()[self.header.1..],
                // SAFETY: the range is in the inbox, whose reader waits for the flag that follows.
                false => unsafe { &mut *self.images.fifo(&self.awaited).ok_or(End::Broken)?[0] },
            };
            let bytes = match self.stream.read(room) {
                Ok(bytes @ 1..) => bytes,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                _ => return Err(End::Broken),
            };
            match is_header {
                true => self.header.1 += bytes,
                false => self.awaited.start += bytes as u64,
            }
            if self.header.1 == HEADER_BYTES {
                self.header.1 = 0;
                self.obey(decode(self.header.0).ok_or(End::Broken)?, events)?;
            }
        }
        Ok(())
    }

    fn obey(&mut self, parcel: Parcel, events: &mut Vec<Event>) -> Result<(), End> {
        match parcel {
            Parcel::Bytes(range) => {
                self.images.fifo(&range).ok_or(End::Broken)?;
                self.awaited = range;
            }
            Parcel::Flag { offset, value } => {
                let flag = self.images.flag(offset).ok_or(End::Broken)?;
                flag.store(value, Ordering::Release);
            }
            Parcel::Alarm(failure) => events.push(Event::Alarm(failure)),
            Parcel::Farewell => return Err(End::Farewell),
        }
        Ok(())
    }
}

/// The connections that are still open, by peer.
pub(crate) struct Tcp(BTreeMap<usize, Connection>);

impl Tcp {
    /// `images` must have every peer of `streams`.
    pub(crate) fn new(
        streams: BTreeMap<usize, TcpStream>,
        images: &BTreeMap<usize, Images>,
    ) -> Result<Self, Error> {
        let connection = |(peer, stream): (usize, TcpStream)| {
            stream.set_nodelay(true)?;
            stream.set_nonblocking(true)?;
            let connection = Connection {
                stream,
                images: images[&peer].clone(),
                queue: VecDeque::new(),
                sent: 0,
                header: Default::default(),
                awaited: 0..0,
            };
            io::Result::Ok((peer, connection))
        };
        let connections = streams
            .into_iter()
            .map(connection)
            .collect::<Result<_, _>>();
        connections.map(Self).map_err(refused("set up a socket"))
    }

    /// For each connection, whether it has data or has ended.
    fn wait(&self, patience: Duration) -> Vec<bool> {
        let mut sockets = Vec::new();
        for connection in self.0.values() {
            let mut flags = PollFlags::POLLIN;
            flags.set(PollFlags::POLLOUT, !connection.queue.is_empty());
            sockets.push(PollFd::new(connection.stream.as_fd(), flags));
        }
        // If this fails nothing counts as ready, and the next round tries again.
        let _ = poll(
            &mut sockets,
            patience.try_into().unwrap_or(PollTimeout::MAX),
        );
        let has_news = |socket: &PollFd| {
            (socket.revents()).is_none_or(|flags| !(flags - PollFlags::POLLOUT).is_empty())
        };
        sockets.iter().map(has_news).collect()
    }
}

impl Network for Tcp {
    fn post(&mut self, peer: usize, parcel: Parcel) {
        if let Some(connection) = self.0.get_mut(&peer) {
            connection.queue.push_back((encode(&parcel), parcel));
        }
    }

    fn cancel(&mut self) {
        for connection in self.0.values_mut() {
            connection.queue.truncate(usize::from(connection.sent > 0));
        }
    }

    fn progress(&mut self, patience: Duration, events: &mut Vec<Event>) -> bool {
        let (mut news, mut has_moved) = (self.wait(patience).into_iter(), false);
        self.0.retain(|&peer, connection| {
            let has_news = news.next() == Some(true);
            let outcome = connection.send().and_then(|has_sent| {
                has_moved |= has_sent || has_news;
                if has_news {
                    connection.receive(events)
                } else {
                    Ok(())
                }
            });
            if let Err(End::Broken) = outcome {
                events.push(Event::Broken(peer));
            }
            outcome.is_ok()
        });
        has_moved
    }

    fn is_closed(&self) -> bool {
        self.0.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::mem::offset_of;
    use std::net::TcpListener;

    use super::*;
    use crate::link::{LinkLayout, Signals};

    /// What comes of a peer that sends `bytes` and hangs up, and the inbox afterwards.
    fn hear(layout: LinkLayout, bytes: &[u8]) -> (Vec<Event>, Vec<u8>) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut peer = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let images = BTreeMap::from([(1, Images::new(layout, None).unwrap())]);
        let mut tcp = Tcp::new([(1, listener.accept().unwrap().0)].into(), &images).unwrap();
        peer.write_all(bytes).unwrap();
        drop(peer);
        let mut events = Vec::new();
        while !tcp.is_closed() {
            tcp.progress(Duration::from_millis(10), &mut events);
        }
        let (start, length) = (images[&1].memory.address, images[&1].host().count());
        // SAFETY: this is the images' memory, which nothing writes any more.
        let memory = unsafe { std::slice::from_raw_parts(start as *const u8, length) };
        (events, memory.to_vec())
    }

    fn message(parcel: &Parcel, body: &[u8]) -> Vec<u8> {
        let (header, farewell) = (encode(parcel), encode(&Parcel::Farewell));
        [header.as_flattened(), body, farewell.as_flattened()].concat()
    }

    #[test]
    fn a_peer_writes_only_fifos_and_its_own_flags() {
        let layout = LinkLayout::new(2, 2, 512, 512);
        let (end, ones) = (layout.bytes, [1; 8]);
        let (events, memory) = hear(layout, &message(&Parcel::Bytes(end - 8..end), &ones));
        assert_eq!(
            (&events[..], &memory[end as usize - 8..][..8]),
            (&[][..], &ones[..])
        );

        let flag = |offset| Parcel::Flag { offset, value: 1 };
        for parcel in [
            Parcel::Bytes(end - 7..end + 1),
            Parcel::Bytes(0..8),
            Parcel::Bytes(layout.lane_fifos..u64::MAX),
            Parcel::Bytes(end..layout.simple_fifos),
            flag(1),
            flag(offset_of!(Signals, mailbox) as u64),
            flag(layout.states),
            flag(u64::MAX - 255),
        ] {
            let body = if matches!(parcel, Parcel::Bytes(_)) {
                &ones[..]
            } else {
                &[]
            };
            let (events, memory) = hear(layout, &message(&parcel, body));
            assert_eq!(events, [Event::Broken(1)], "{parcel:?}");
            assert!(memory.iter().all(|&byte| byte == 0), "{parcel:?}");
        }
        for garbage in [&[0xff; 100][..], &[0; 5], &[]] {
            assert_eq!(hear(layout, garbage).0, [Event::Broken(1)]);
        }
    }
}
