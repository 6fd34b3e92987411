//! Grouped sends and receives on the CPU.
//!
//! One thread gains nothing from lanes, so all of a link's lane FIFOs form one ring of bytes, under
//! the first lane's counters. Each message follows its length there.

use std::mem::offset_of;

use oxccl_transports::link::{CHANNEL_BYTES, Channel, LinkLayout, Mailbox};
use oxccl_transports::{Failure, Health, MailboxView, access};

use super::Turn;
use super::wire::Word;
use crate::launch::group::Message;

const HEAD_BYTES: u64 = size_of::<u64>() as u64;

/// One queue of a group.
pub(super) struct Stream<'a> {
    messages: &'a [Message],
    layout: &'a LinkLayout,
    /// Bytes of the first message that have moved, with those of its length.
    done: u64,
    /// That length, as sent.
    head: u64,
}

impl<'a> Stream<'a> {
    pub(super) fn new(messages: &'a [Message], layout: &'a LinkLayout) -> Self {
        Self {
            messages,
            layout,
            done: 0,
            head: 0,
        }
    }

    /// Moves as much as the ring allows at once.
    ///
    /// # Safety
    ///
    /// The messages' buffers and links must be valid.
    pub(super) unsafe fn turn(&mut self, health: &Health, rank: usize) -> Turn {
        let Some(message) = self.messages.first() else {
            return Turn::Finished;
        };
        // SAFETY: the caller vouches for the links, and the layout says where their lanes are.
        let [ours, theirs] = [message.inbox, message.outbox]
            .map(|link| unsafe { Word::at(link + self.layout.channels) });
        let ring_bytes = u64::from(self.layout.channel_count) * CHANNEL_BYTES;
        let sends = message.sends != 0;
        let (counter, told, link) = match sends {
            true => (
                offset_of!(Channel, sent),
                offset_of!(Channel, filled),
                message.outbox,
            ),
            false => (
                offset_of!(Channel, received),
                offset_of!(Channel, emptied),
                message.inbox,
            ),
        };
        let count = ours.plus(counter).load();
        let (limit, cause) = match sends {
            true => (
                ours.plus(offset_of!(Channel, emptied))
                    .load()
                    .wrapping_add(ring_bytes),
                Failure::NO_ROOM,
            ),
            false => (
                ours.plus(offset_of!(Channel, filled)).load(),
                Failure::NO_DATA,
            ),
        };
        if sends {
            self.head = message.bytes;
        }
        let (buffer, left) = match self.done.checked_sub(HEAD_BYTES) {
            Some(done) => (message.address + done, message.bytes - done),
            None => (
                &raw mut self.head as u64 + self.done,
                HEAD_BYTES - self.done,
            ),
        };
        let (peer, step) = (message.peer, message.position);
        let bytes = limit
            .wrapping_sub(count)
            .min(ring_bytes - count % ring_bytes)
            .min(left);
        if bytes == 0 {
            return Turn::Waiting(Failure {
                cause,
                peer,
                tick: step,
            });
        }

        let offset = self.layout.channel_fifos + count % ring_bytes;
        let ring = link + offset;
        let (from, to) = if sends {
            (buffer, ring)
        } else {
            (ring, buffer)
        };
        // SAFETY: the counters give this stretch of the ring to us alone, and the buffer is the caller's.
        unsafe { access::copy(to, from, bytes as usize) };
        ours.plus(counter).store(count + bytes);
        let mailbox = match ours.plus(offset_of!(Channel, mailboxes)).load() {
            0 => 0,
            first => first + u64::from(sends) * size_of::<Mailbox>() as u64,
        };
        // SAFETY: the mesh has put the address there, and the mailbox is this queue's.
        if let Some(mailbox) = unsafe { MailboxView::at(mailbox) } {
            if sends {
                mailbox.post_bytes(offset, bytes, health);
            }
            mailbox.post_flag(self.layout.channels + told as u64, count + bytes, health);
        } else {
            theirs.plus(told).store(count + bytes);
        }
        self.done += bytes;
        if self.done == HEAD_BYTES && self.head != message.bytes {
            let cause = Failure::WRONG_LENGTH;
            health.fail(
                rank,
                Failure {
                    cause,
                    peer,
                    tick: step,
                },
            );
        }
        if self.done == HEAD_BYTES + message.bytes {
            (self.messages, self.done) = (&self.messages[1..], 0);
        }
        Turn::Moved
    }
}
