//! Grouped sends and receives on the CPU, by the protocol that `transfers.cuh` describes.

use std::mem::offset_of;
use std::slice;

use oxccl_transports::link::{CHANNEL_BYTES, Channel, Mailbox, ProxyOp};
use oxccl_transports::{Failure, Health, MailboxView, Mesh, Transport, access};

use super::turn::Turn;
use super::wire::{FlaggedCell, Word, flags_of};
use crate::launch::all_to_all_v::COUNT_MARK;
use crate::launch::group::{BATCH_BYTES, LINE_BYTES, Message, SLOT_BYTES, SLOTS};
use crate::launch::{VETO, WIPE_INTERVAL};
use crate::types::Protocol;

const SENT: usize = offset_of!(Channel, sent);
const RECEIVED: usize = offset_of!(Channel, received);
const EMPTIED: usize = offset_of!(Channel, emptied);
const FILLED: usize = offset_of!(Channel, filled);
const ADDRESSES_SENT: usize = offset_of!(Channel, addresses_sent);
const ADDRESSES_TAKEN: usize = offset_of!(Channel, addresses_taken);
const ADDRESSES_DONE: usize = offset_of!(Channel, addresses_done);
const RECV_ADDRESS: usize = offset_of!(Channel, recv_address);

/// How far a channel has come with one message.
#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Fresh,
    Posted,
    Streaming,
    AddressSent,
}

/// Why a subqueue did not move.
enum Stop {
    Stuck,
    Mismatched,
}

/// One channel's fragments of the messages of a queue.
pub(super) struct Subqueue<'a> {
    mesh: &'a Mesh,
    health: &'a Health,
    /// The unfinished messages, of which there is at least one.
    messages: &'a [Message],
    channel: u64,
    /// The channel's words in the link that this rank reads, and in the link that the peer reads.
    ours: Word,
    theirs: Word,
    /// The bytes of the first message's fragment that have moved.
    done: u64,
    stage: Stage,
}

fn stuck_unless(is_ready: bool) -> Result<(), Stop> {
    is_ready.then_some(()).ok_or(Stop::Stuck)
}

impl<'a> Subqueue<'a> {
    /// # Safety
    ///
    /// `messages` must be a queue that was filled for the mesh and uses `channel`. Their buffers must
    /// be valid for as long as the subqueue lives.
    pub(super) unsafe fn new(
        transport: &'a Transport,
        messages: &'a [Message],
        channel: u64,
    ) -> Self {
        let Transport { mesh, health, .. } = transport;
        let offset = mesh.layout().channels + channel * size_of::<Channel>() as u64;
        let links = [messages[0].inbox, messages[0].outbox];
        // SAFETY: the links are the mesh's, and its layout says where their channels are.
        let [ours, theirs] = links.map(|link| unsafe { Word::at(link + offset) });
        Self {
            mesh,
            health,
            messages,
            channel,
            ours,
            theirs,
            done: 0,
            stage: Stage::Fresh,
        }
    }

    /// The same for a message whose length both ends know, and which goes straight into its ring.
    pub(super) fn streaming(self) -> Self {
        let stage = Stage::Streaming;
        Self { stage, ..self }
    }

    /// Moves one slot, one stretch of a ring or one whole fragment, if it can.
    pub(super) fn turn(&mut self, rank: usize, first_ring: u64) -> Turn {
        let message = &self.messages[0];
        let is_in_ring = message.is_remote != 0 || self.stage == Stage::Streaming;
        let fragment_bytes = match is_in_ring {
            true => message.ring_fragment_bytes,
            false => message.fragment_bytes,
        };
        let start = self.channel * fragment_bytes;
        let bytes = fragment_bytes.min(message.bytes.saturating_sub(start));
        let (offset, left) = (start + self.done, bytes - self.done);
        let outcome = match left {
            0 => stuck_unless(self.may_leave(message)),
            _ if is_in_ring => self.advance_ring(message, first_ring, offset, left),
            _ => self.advance(message, offset, left),
        };
        let failure = |cause| Failure {
            cause,
            peer: message.peer,
            tick: message.position,
        };
        match outcome {
            Err(Stop::Stuck) if message.sends != 0 => {
                return Turn::Waiting(failure(Failure::NO_ROOM));
            }
            Err(Stop::Stuck) => return Turn::Waiting(failure(Failure::NO_DATA)),
            Err(Stop::Mismatched) if message.bytes == COUNT_MARK => {
                self.health.fail(rank, failure(Failure::UNRECEIVED_SEND))
            }
            Err(Stop::Mismatched) => self.health.fail(rank, failure(Failure::WRONG_LENGTH)),
            Ok(()) if self.done < bytes || !self.may_leave(message) => {}
            Ok(()) if message.ends_queue != 0 => return Turn::Finished,
            Ok(()) => {
                (self.messages, self.done, self.stage) = (&self.messages[1..], 0, Stage::Fresh)
            }
        }
        Turn::Moved
    }

    /// On a network link, the channel's mailbox for one direction, and its count of ops.
    fn mailbox(&self, sends: bool) -> Option<(MailboxView, Word)> {
        let address = match self.ours.plus(offset_of!(Channel, mailboxes)).load() {
            0 => 0,
            first => first + u64::from(sends) * size_of::<Mailbox>() as u64,
        };
        // SAFETY: the mesh has put the address there, and the mailbox is this subqueue's.
        let mailbox = unsafe { MailboxView::at(address) }?;
        // SAFETY: the count is a word of the mailbox.
        Some((mailbox, unsafe { Word::at(mailbox.posted_address()) }))
    }

    /// A queue of sends to another node ends only once the network has all of it.
    fn may_leave(&self, message: &Message) -> bool {
        let waits = message.is_remote != 0 && message.sends != 0 && message.ends_queue != 0;
        !waits || (self.mailbox(true)).is_none_or(|(it, posted)| it.has_sent(posted.load()))
    }

    /// Takes back a receive address after a failure, since the caller may now free the buffer.
    /// Says whether one was out.
    pub(super) fn withdraw(&self) -> bool {
        if self.stage == Stage::AddressSent {
            let stale = flags_of(self.ours.plus(ADDRESSES_SENT).load() - 1, 0);
            self.theirs.plus(RECV_ADDRESS).store_flagged(VETO, stale);
        }
        self.stage == Stage::AddressSent
    }

    /// `offset` is where in the message the `left` bytes of this channel's fragment begin.
    fn advance(&mut self, message: &Message, offset: u64, left: u64) -> Result<(), Stop> {
        let sends = message.sends != 0;
        if message.is_long == 0 {
            let length = left.min(SLOT_BYTES);
            return self.move_slot(message, message.address + offset, length);
        }
        if self.stage == Stage::AddressSent {
            stuck_unless(
                self.ours.plus(ADDRESSES_DONE).load() >= self.ours.plus(ADDRESSES_SENT).load(),
            )?;
            self.done += left;
            return Ok(());
        }
        let counter = self.ours.plus(if sends {
            ADDRESSES_TAKEN
        } else {
            ADDRESSES_SENT
        });
        let number = counter.load() + 1;
        if self.channel == 0 {
            // The kernel only polls the peer's number to choose its blocks. Waiting for it here
            // delays no message, and makes a wrong number fail the CPU's tests.
            let posted = |is_send: bool| offset_of!(Channel, posted) + 8 * usize::from(is_send);
            if std::mem::replace(&mut self.stage, Stage::Posted) == Stage::Fresh {
                self.theirs.plus(posted(sends)).store(number);
            }
            stuck_unless(self.ours.plus(posted(!sends)).load() >= number)?;
        }
        let flags = flags_of(number, 0);
        let address = if sends {
            let load = |at| self.ours.plus(at).load_flagged(flags).ok_or(Stop::Stuck);
            let (address, length) = (load(RECV_ADDRESS)?, load(RECV_ADDRESS + 16)?);
            (length == message.bytes)
                .then_some(address)
                .ok_or(Stop::Mismatched)?
        } else {
            self.theirs
                .plus(RECV_ADDRESS)
                .store_flagged(message.recv_address, flags);
            self.theirs
                .plus(RECV_ADDRESS + 16)
                .store_flagged(message.bytes, flags);
            message.recv_address
        };
        counter.store(number);
        if address == VETO && self.channel * message.ring_fragment_bytes < message.bytes {
            self.stage = Stage::Streaming;
        } else if sends {
            if address != VETO {
                // SAFETY: the receiver has given us its buffer, which is as long as ours.
                unsafe { access::copy(address + offset, message.address + offset, left as usize) };
            }
            self.theirs.plus(ADDRESSES_DONE).store(number);
            self.done += left;
        } else {
            self.stage = Stage::AddressSent;
        }
        Ok(())
    }

    /// Moves `length` bytes between `buffer` and the next slot of the FIFO, as flagged words.
    fn move_slot(&mut self, message: &Message, buffer: u64, length: u64) -> Result<(), Stop> {
        let sends = message.sends != 0;
        let (link, counter) = if sends {
            (message.outbox, SENT)
        } else {
            (message.inbox, RECEIVED)
        };
        let count = self.ours.plus(counter).load();
        let fifo = link + self.mesh.layout().channel_fifos + self.channel * CHANNEL_BYTES;
        let slot = FlaggedCell {
            // SAFETY: the slot lies in the channel's FIFO.
            start: unsafe { Word::at(fifo + count % SLOTS * (CHANNEL_BYTES / SLOTS)) },
            protocol: Protocol::Ll,
            flag: flags_of(count, message.bytes),
        };
        if sends {
            stuck_unless(count - self.ours.plus(EMPTIED).load() < SLOTS)?;
            // Now and then a slot is written in full, so that no word keeps its flag until the count
            // comes round again.
            let wipe_due =
                (self.ours).plus(offset_of!(Channel, wipes_due) + (count % SLOTS) as usize * 8);
            if count >= wipe_due.load() {
                let end = length.next_multiple_of(8) as usize;
                slot.write(end, &[0; SLOT_BYTES as usize][end..]);
                wipe_due.store(count + WIPE_INTERVAL);
            }
            // SAFETY: the stretch lies in the message's buffer.
            slot.write(0, unsafe {
                slice::from_raw_parts(buffer as *const u8, length as usize)
            });
        } else {
            stuck_unless(slot.is_ready(length as usize))?;
            // SAFETY: the stretch lies in the message's buffer, and only this channel writes it.
            slot.read(0, unsafe {
                slice::from_raw_parts_mut(buffer as *mut u8, length as usize)
            });
            self.theirs.plus(EMPTIED).store(count + 1);
        }
        self.ours.plus(counter).store(count + 1);
        self.done += length;
        Ok(())
    }

    /// As [`Self::advance`], through a ring of plain bytes.
    fn advance_ring(
        &mut self,
        message: &Message,
        first_ring: u64,
        offset: u64,
        left: u64,
    ) -> Result<(), Stop> {
        let (layout, health) = (self.mesh.layout(), self.health);
        // With no receive address before it, a fragment's first line holds the message's length.
        let head = u64::from(self.stage == Stage::Fresh) * LINE_BYTES;
        let (sends, ring_bytes) = (message.sends != 0, u64::from(message.ring_bytes));
        let is_remote = message.is_remote != 0;
        let first_ring = if is_remote { 0 } else { first_ring };
        let to_ring = first_ring as usize * size_of::<Channel>();
        let (counters, lines) = (self.ours.plus(to_ring), ring_bytes / LINE_BYTES);
        let (link, counter, told, limit) = match sends {
            true => (
                message.outbox,
                SENT,
                FILLED,
                counters.plus(EMPTIED).load() + lines,
            ),
            false => (
                if is_remote {
                    message.outbox
                } else {
                    message.inbox
                },
                RECEIVED,
                EMPTIED,
                counters.plus(FILLED).load(),
            ),
        };
        let moved = counters.plus(counter).load();
        let within_ring = moved % lines * LINE_BYTES;
        // Moving only some of the ring at a time lets both ends work at once. A proxy pays for each stretch.
        let ready = limit.wrapping_sub(moved).min(lines) * LINE_BYTES;
        let room = ready.min((ring_bytes / if is_remote { 2 } else { 4 }).max(BATCH_BYTES));
        let length = room.min(ring_bytes - within_ring).min(head + left);
        stuck_unless(length >= head.max(1))?;
        let rings = layout.channel_fifos + first_ring * CHANNEL_BYTES;
        let at = rings + self.channel * ring_bytes + within_ring;
        let copy = |own: u64, ring: u64, bytes: u64| {
            let (to, from) = if sends { (ring, own) } else { (own, ring) };
            // SAFETY: the counters give this stretch of the ring to us alone, and `own` is as long.
            unsafe { access::copy(to, from, bytes as usize) }
        };
        if head != 0 {
            let mut sent_bytes = message.bytes;
            copy(&raw mut sent_bytes as u64, link + at, 8);
            if sent_bytes != message.bytes {
                return Err(Stop::Mismatched);
            }
        }
        copy(message.address + offset, link + at + head, length - head);
        let next = moved + length.div_ceil(LINE_BYTES);
        counters.plus(counter).store(next);
        if let Some((mailbox, posted)) = self.mailbox(sends) {
            let channel = layout.channels + self.channel * size_of::<Channel>() as u64;
            // The sender has the rest of the ring to go on with.
            let may_hold = !sends && length <= ring_bytes / 8;
            let op = ProxyOp {
                offset: if may_hold { ProxyOp::HOLD } else { at },
                bytes: if sends { length } else { 0 },
                flag_offset: channel + told as u64,
                flag: next,
                ..ProxyOp::default()
            };
            mailbox.post(posted.load(), op, health);
            posted.store(posted.load() + 1);
        } else {
            self.theirs.plus(to_ring + told).store(next);
        }
        (self.done, self.stage) = (self.done + length - head, Stage::Streaming);
        Ok(())
    }
}
