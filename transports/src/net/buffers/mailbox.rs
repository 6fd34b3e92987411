//! The CPU's access to a [`Mailbox`]. `mailbox.cuh` posts from a GPU.

use std::mem::offset_of;
use std::sync::atomic::Ordering;

use crate::link::{MAILBOX_SLOTS, Mailbox, ProxyOp};
use crate::{Health, access};

const SLOTS: u64 = MAILBOX_SLOTS as u64;
const OP_WORDS: usize = size_of::<ProxyOp>() / 8;

/// A mailbox, which one thread posts to and the proxy takes from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct MailboxView(u64);

impl MailboxView {
    /// Gives nothing for address 0, which stands for a link that needs no proxy.
    ///
    /// # Safety
    ///
    /// Any other address must be that of a [`Mailbox`] that outlives the view. Only one thread at a
    /// time may post to it, and only one take from it.
    pub unsafe fn at(address: u64) -> Option<Self> {
        (address != 0).then_some(Self(address))
    }

    /// The address of the count of ops that a channel has posted.
    pub fn posted_address(self) -> u64 {
        self.0 + offset_of!(Mailbox, posted) as u64
    }

    fn taken_address(self) -> u64 {
        self.0 + offset_of!(Mailbox, taken) as u64
    }

    fn sent_address(self) -> u64 {
        self.0 + offset_of!(Mailbox, sent) as u64
    }

    /// The addresses of the words of the op with this `count`, and the bit that marks them as its.
    fn slot(self, count: u64) -> ([u64; OP_WORDS], u64) {
        let (lap, index) = (count / SLOTS, (count % SLOTS) as usize);
        let op = self.0 + (offset_of!(Mailbox, ops) + index * size_of::<ProxyOp>()) as u64;
        (std::array::from_fn(|at| op + 8 * at as u64), !lap & 1)
    }

    /// Posts the op that follows `count` others. It waits if the mailbox is full, but the proxy empties
    /// that whatever the peers do.
    pub fn post(self, count: u64, op: ProxyOp, health: &Health) {
        // SAFETY: the mailbox outlives the view, and all access to its words is atomic.
        let word = |address| unsafe { access::word(address) };
        while count - word(self.taken_address()).load(Ordering::Acquire) >= SLOTS {
            if health.is_aborted() {
                return;
            }
            access::yield_now();
        }
        let (addresses, mark) = self.slot(count);
        let values: [u64; OP_WORDS] = bytemuck::cast(op);
        for (address, value) in addresses.into_iter().zip(values) {
            word(address).store(value << 1 | mark, Ordering::Release);
        }
    }

    /// Whether the network has the first `count` ops.
    pub fn has_sent(self, count: u64) -> bool {
        // SAFETY: as in `post`.
        unsafe { access::word(self.sent_address()) }.load(Ordering::Acquire) >= count
    }

    /// The next op, if all its words have come. This is the proxy's side.
    pub fn take(self) -> Option<ProxyOp> {
        // SAFETY: as in `post`.
        let word = |address| unsafe { access::word(address) };
        let count = word(self.taken_address()).load(Ordering::Relaxed);
        let ((addresses, mark), mut values) = (self.slot(count), [0; OP_WORDS]);
        for (address, value) in addresses.into_iter().zip(&mut values) {
            let marked = word(address).load(Ordering::Acquire);
            *value = (marked & 1 == mark).then_some(marked >> 1)?;
        }
        word(self.taken_address()).store(count + 1, Ordering::Release);
        Some(bytemuck::cast(values))
    }

    /// Tells the writer that the network has all ops that the proxy has taken.
    pub fn mark_sent(self) {
        self.set_sent(0);
    }

    /// Ends the writer's waits for `sent`, now and later, once the proxy has gone.
    pub fn abandon(self) {
        // A kernel compares the low 32 bits.
        self.set_sent(1 << 30);
    }

    fn set_sent(self, beyond_taken: u64) {
        // SAFETY: as in `post`.
        let word = |address| unsafe { access::word(address) };
        let count = word(self.taken_address()).load(Ordering::Relaxed);
        word(self.sent_address()).store(count + beyond_taken, Ordering::Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_op_is_taken_only_when_whole_in_every_lap() {
        let (mut memory, health) = (Mailbox::default(), &Health::on_cpus(1).unwrap());
        // SAFETY: the local outlives the view.
        let mailbox = unsafe { MailboxView::at(&raw mut memory as u64).unwrap() };
        for count in 0..3 * SLOTS {
            let values = [0, count, 8, u64::MAX >> 1, 16, 1];
            // SAFETY: the word is the mailbox's.
            let late = unsafe { access::word(mailbox.slot(count).0[count as usize % OP_WORDS]) };
            let old = late.load(Ordering::Relaxed);
            mailbox.post(count, bytemuck::cast(values), health);
            let new = late.swap(old, Ordering::Relaxed);
            assert!(mailbox.take().is_none());
            late.store(new, Ordering::Relaxed);
            assert_eq!(mailbox.take().map(bytemuck::cast), Some(values));
            assert!(mailbox.take().is_none());
        }
    }
}
