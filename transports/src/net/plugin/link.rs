//! A link whose data goes from FIFO to FIFO, striped over a plugin's devices.
//!
//! A plugin's receiver must name the place of each message. So the sender *announces* each piece of
//! a write in a stream, among the flags, with the rail that it takes.
//! The receiver holds a flag back until the pieces before it have arrived.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::mpsc;

use nix::libc::pollfd;
use serde::{Deserialize, Serialize};

use super::messages::INVALID_WRITE;
use super::rail::Rail;
use crate::net::buffers::{ConnBuffers, RemoteWrite};
use crate::net::loads::Loads;
use crate::net::traits::{ConnectInfo, LinkError, NetLink};

/// An announcement is a flag whose value is the piece's start. Its offset is this plus the piece's length,
/// with the rail in the bits above that.
const ANNOUNCEMENT: u64 = 1 << 63;
const RAIL_SHIFT: u32 = u32::BITS;
/// A write is split among the rails only into pieces between these lengths.
const MIN_PIECE_BYTES: u64 = 64 << 10;
const MAX_PIECE_BYTES: u64 = 4 << 20;
/// Announcing costs a round trip, and copying this much less. So while the rails are idle, short writes go
/// in the stream, up to this many bytes since it was last drained. Busy rails hide the round trip.
const COPIED_BYTES: u64 = 32 << 10;
/// The most flags and pieces that may be waiting. A link's credits allow far fewer.
const MAX_WAITING: usize = 1 << 20;

/// What the peer needs to reach the stream and each rail.
#[derive(Serialize, Deserialize)]
pub(super) struct LinkInfo {
    pub has_gpu_memory: bool,
    pub stream: ConnectInfo,
    pub rails: Vec<ConnectInfo>,
}

/// Something that the peer's stream has brought.
enum Incoming {
    /// The announcement of a piece, and the rail that receives it.
    Piece(usize),
    Flag {
        offset: u64,
        value: u64,
    },
}

/// What the stream carries of the host memory that a link sends.
enum Copying {
    All,
    ShortWrites,
    Nothing,
}

pub(super) struct PluginLink {
    stream: Box<dyn NetLink>,
    /// The offset and value of each flag that has come in the stream.
    flags: mpsc::Receiver<[u64; 2]>,
    rails: Vec<Rail>,
    /// Dropped after the rails, which have it registered.
    buffers: ConnBuffers,
    copying: Copying,
    /// How many bytes the stream has copied since it was last drained.
    copied: u64,
    loads: Loads,
    /// All from the first piece on that has yet to arrive.
    waiting: VecDeque<Incoming>,
    flags_stored: u64,
}

impl PluginLink {
    /// Unless the rails `reach_host` memory, all of that goes in the stream.
    pub fn new(
        (stream, flags): (Box<dyn NetLink>, mpsc::Receiver<[u64; 2]>),
        rails: Vec<Rail>,
        loads: Loads,
        buffers: &ConnBuffers,
        reach_host: bool,
    ) -> Self {
        Self {
            stream,
            flags,
            loads,
            rails,
            buffers: buffers.clone(),
            copying: match reach_host {
                true => Copying::ShortWrites,
                false => Copying::All,
            },
            copied: 0,
            waiting: VecDeque::new(),
            flags_stored: 0,
        }
    }

    /// Gives a piece to `rail`, to send for direction 0 and to receive for 1, if both exist.
    fn deal(&mut self, direction: usize, rail: usize, piece: &Range<u64>) -> Option<()> {
        let place = self.buffers.fifo(piece)?[1 - direction];
        let (start, bytes) = (place.addr() as u64, place.len() as u64);
        self.rails.get_mut(rail)?.unposted[direction].push_back(start..start + bytes);
        Some(())
    }

    fn collect(&mut self) -> Result<bool, String> {
        (self.rails.iter_mut()).try_fold(false, |has_moved, rail| Ok(rail.collect()? | has_moved))
    }

    /// Acts on what the stream has brought. Returns whether a rail took anything.
    fn move_pieces(&mut self) -> Result<bool, String> {
        while let Ok([offset, value]) = self.flags.try_recv() {
            let rail_and_length =
                |bits: u64| ((bits >> RAIL_SHIFT) as usize, u64::from(bits as u32));
            let incoming = match offset.checked_sub(ANNOUNCEMENT).map(rail_and_length) {
                Some((rail, length @ ..=MAX_PIECE_BYTES)) => {
                    let piece = value..value.wrapping_add(length);
                    self.deal(1, rail, &piece).ok_or(INVALID_WRITE)?;
                    Incoming::Piece(rail)
                }
                Some(_) => return Err(INVALID_WRITE.into()),
                None => Incoming::Flag { offset, value },
            };
            self.waiting.push_back(incoming);
        }
        let mut has_moved = false;
        for rail in &mut self.rails {
            has_moved |= rail.post()?;
        }
        while let Some(first) = self.waiting.front() {
            match *first {
                Incoming::Piece(rail) => {
                    if !self.rails[rail].take_arrival() {
                        break;
                    }
                }
                Incoming::Flag { offset, value } => {
                    (self.buffers.store(offset, value).then_some(())).ok_or(INVALID_WRITE)?;
                    self.flags_stored += 1;
                }
            }
            self.waiting.pop_front();
        }
        match self.waiting.len() < MAX_WAITING {
            true => Ok(has_moved),
            false => Err("the peer has announced more than its link holds".into()),
        }
    }
}

impl NetLink for PluginLink {
    fn connect(&mut self, info: &[u8]) -> Result<bool, String> {
        let info = postcard::from_bytes::<LinkInfo>(info).ok();
        let info = info.filter(|info| info.rails.len() == self.rails.len());
        let info = info.ok_or("the peer's list of handles makes no sense")?;
        // The peer's proxy cannot copy into its GPU's memory.
        if info.has_gpu_memory && self.buffers.gpu().is_none() {
            self.copying = Copying::Nothing;
        }
        let mut is_connected = self.stream.connect(&info.stream)?;
        for (rail, info) in self.rails.iter_mut().zip(&info.rails) {
            is_connected &= rail.duplex.connect(info)?;
        }
        Ok(is_connected)
    }

    fn post(&mut self, write: RemoteWrite) {
        let RemoteWrite::Bytes(range, subset) = write else {
            return self.stream.post(write);
        };
        let bytes = range.end - range.start;
        let may_copy = match self.copying {
            Copying::All => true,
            Copying::ShortWrites => {
                self.copied + bytes <= COPIED_BYTES && self.rails.iter().all(Rail::is_drained)
            }
            Copying::Nothing => false,
        };
        if may_copy && self.buffers.host_fifo(&range).is_some() {
            self.copied += bytes;
            return self.stream.post(RemoteWrite::Bytes(range, subset));
        }
        for Range { start, end } in
            self.loads
                .pieces(range, subset, MIN_PIECE_BYTES..=MAX_PIECE_BYTES)
        {
            let rail = self.loads.lightest(subset);
            if self.deal(0, rail, &(start..end)).is_some() {
                self.loads.add(subset, rail, end - start);
                let (offset, value) = (
                    ANNOUNCEMENT + ((rail as u64) << RAIL_SHIFT) + (end - start),
                    start,
                );
                self.stream.post(RemoteWrite::Flag { offset, value });
            }
        }
    }

    fn socket(&self) -> Option<pollfd> {
        self.stream.socket()
    }

    fn progress(&mut self, revents: i16) -> Result<bool, LinkError> {
        // Oldest first: pieces that are under way, then the stream, then the pieces that it announces.
        let has_moved = self.collect()? | self.stream.progress(revents)? | self.move_pieces()?;
        if self.copied > 0 && self.stream.is_drained() {
            self.copied = 0;
        }
        Ok(has_moved)
    }

    fn has_backlog(&self) -> bool {
        self.stream.has_backlog() || self.rails.iter().any(Rail::has_backlog)
    }

    fn is_full(&self) -> bool {
        self.rails.iter().any(|rail| rail.duplex.is_full())
    }

    fn is_drained(&self) -> bool {
        self.stream.is_drained() && self.rails.iter().all(Rail::is_drained)
    }

    fn flags_stored(&self) -> u64 {
        self.flags_stored
    }

    fn close(&mut self) -> Result<bool, String> {
        self.collect()?;
        let is_closed = self.stream.close()?;
        self.move_pieces()?;
        Ok(is_closed && self.rails.iter().all(Rail::is_idle))
    }
}
