//! The receiving half of a channel.

use std::io::{self, IoSliceMut, Read};
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use crate::lock;
use crate::net::proxy::control::{ControlMessage, MAX_NOTICE_BYTES};
use crate::net::socket::sender::Outgoing;
use crate::net::socket::worker::{ERRAND_BYTES, IoTask, SocketWorker, dispatch};
use crate::net::{ConnBuffers, Header, RemoteWrite};

const HEADER_BYTES: usize = size_of::<Header>();
/// The most reads before sends and other peers get their turn.
const READS: usize = 8;
/// What a read takes beyond the body that it awaits, so that headers need no reads of their own.
const LOOKAHEAD_BYTES: usize = 4096;

fn nonsense() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "it carried nonsense")
}

pub(in crate::net) struct Incoming {
    /// It has the socket, and knows why writing failed.
    outgoing: Arc<Outgoing>,
    reader: Mutex<Reader>,
    is_with_courier: AtomicBool,
}

/// What a thread holds while it reads.
struct Reader {
    buffers: ConnBuffers,
    /// What has arrived of the next frame, unless that is a write's body.
    unread: Vec<u8>,
    /// What has yet to arrive of the last write's body.
    awaited: Range<u64>,
    /// What the latest reads brought, as a sign of what the next will.
    recent_bytes: usize,
    /// What the proxy has yet to hear: notices, and then why reading has ended.
    notices: Vec<ControlMessage>,
    error: Option<io::Error>,
}

impl Incoming {
    pub(in crate::net) fn new(outgoing: &Arc<Outgoing>, buffers: &ConnBuffers) -> Arc<Self> {
        let reader = Reader {
            buffers: buffers.clone(),
            unread: Vec::new(),
            awaited: 0..0,
            recent_bytes: 0,
            notices: Vec::new(),
            error: None,
        };
        Arc::new(Self {
            outgoing: outgoing.clone(),
            reader: Mutex::new(reader),
            is_with_courier: AtomicBool::new(false),
        })
    }

    /// Stores the writes that have come, or has a courier do so. Adds the notices to `notices`, even
    /// if it then fails. Returns whether anything is moving.
    pub(in crate::net) fn receive(
        self: &Arc<Self>,
        is_readable: bool,
        couriers: &[SocketWorker],
        notices: &mut Vec<ControlMessage>,
    ) -> io::Result<bool> {
        if self.is_with_courier() {
            return Ok(true);
        }
        let reader = &mut *lock(&self.reader);
        if is_readable && reader.error.is_none() {
            let is_long = reader.recent_bytes >= ERRAND_BYTES;
            if !(is_long && dispatch(couriers, self)) {
                reader.error = reader.read(&self.outgoing).err();
            }
        }
        notices.append(&mut reader.notices);
        reader.error.take().map_or(Ok(is_readable), Err)
    }
}

impl IoTask for Incoming {
    fn run(&self) {
        let reader = &mut *lock(&self.reader);
        reader.error = reader.read(&self.outgoing).err();
    }

    fn claim(&self) -> &AtomicBool {
        &self.is_with_courier
    }
}

impl Reader {
    fn read(&mut self, outgoing: &Outgoing) -> io::Result<()> {
        self.recent_bytes = 0;
        let mut lookahead = [0; LOOKAHEAD_BYTES];
        for _ in 0..READS {
            let body = self.room(usize::MAX)?;
            let wanted = body.len();
            let mut slices = [IoSliceMut::new(body), IoSliceMut::new(&mut lookahead)];
            let bytes = match (&outgoing.stream).read_vectored(&mut slices) {
                Ok(bytes @ 1..) => bytes,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                end => {
                    let error = outgoing.error().map(io::Error::from).or(end.err());
                    let closed =
                        || io::Error::new(io::ErrorKind::UnexpectedEof, "the other end closed it");
                    return Err(error.unwrap_or_else(closed));
                }
            };
            self.recent_bytes += bytes;
            self.awaited.start += bytes.min(wanted) as u64;
            let mut unread = std::mem::take(&mut self.unread);
            unread.extend_from_slice(&lookahead[..bytes.saturating_sub(wanted)]);
            let rest = self.obey(&unread)?;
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
        // A link with FIFOs in GPU memory gets no bytes this way.
        let places = (self.buffers.fifo(&self.awaited)).filter(|_| self.buffers.gpu().is_none());
        let [inbox, _] = places.ok_or_else(nonsense)?;
        // SAFETY: the inbox's reader waits for the flag that follows, and callers keep no two places.
        Ok(unsafe { &mut (&mut *inbox)[..most.min(inbox.len())] })
    }

    /// Acts on the frames in `bytes`. Returns how many of them must wait for more.
    fn obey(&mut self, mut bytes: &[u8]) -> io::Result<usize> {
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
            match (RemoteWrite::from_words(words), words) {
                (Some(RemoteWrite::Bytes(range)), _) => self.awaited = range,
                (Some(RemoteWrite::Flag { offset, value }), _) => {
                    self.buffers
                        .store(offset, value)
                        .then_some(())
                        .ok_or_else(nonsense)?;
                }
                (None, [kind @ (2..), number, length @ 0..=MAX_NOTICE_BYTES]) => {
                    let Some((body, tail)) = tail.split_at_checked(length as usize) else {
                        return Ok(rest.len());
                    };
                    self.notices
                        .push(ControlMessage::decode(kind, number, body).ok_or_else(nonsense)?);
                    bytes = tail;
                }
                _ => return Err(nonsense()),
            }
        }
    }
}
