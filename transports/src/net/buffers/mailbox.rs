//! The CPU's access to a [`Mailbox`]. `mailbox.cuh` posts from a GPU.

use std::mem::offset_of;
use std::sync::atomic::Ordering;

use crate::link::{MAILBOX_SLOTS, Mailbox, ProxyOp};
use crate::{Health, access};

/// A mailbox, which one thread posts to and the proxy takes from.
#[derive(Clone, Copy)]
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

    /// The addresses of the counts of ops posted and taken.
    fn counters(self) -> [u64; 2] {
        [offset_of!(Mailbox, posted), offset_of!(Mailbox, taken)].map(|at| self.0 + at as u64)
    }

    fn slot(self, count: u64) -> u64 {
        let index = count as usize % MAILBOX_SLOTS;
        self.0 + (offset_of!(Mailbox, ops) + index * size_of::<ProxyOp>()) as u64
    }

    /// Has the proxy send `bytes` of the outbox from `offset` on.
    pub fn post_bytes(self, offset: u64, bytes: u64, health: &Health) {
        if bytes > 0 {
            self.post([offset, bytes, 0], health);
        }
    }

    /// Has the proxy store `flag` at `offset` in the peer's inbox, after all bytes posted before.
    pub fn post_flag(self, offset: u64, flag: u64, health: &Health) {
        self.post([offset, 0, flag], health);
    }

    /// Waits if the mailbox is full. The proxy empties it whatever the peers do, so the wait is short.
    fn post(self, [offset, bytes, flag]: [u64; 3], health: &Health) {
        // SAFETY: the mailbox outlives the view, and all access to its counters is atomic.
        let [posted, taken] = self.counters().map(|at| unsafe { access::word(at) });
        let count = posted.load(Ordering::Relaxed);
        while count - taken.load(Ordering::Acquire) >= MAILBOX_SLOTS as u64 {
            if health.is_aborted() {
                return;
            }
            access::yield_now();
        }
        let op = ProxyOp {
            offset,
            bytes,
            flag,
        };
        // SAFETY: the counters give this slot to the poster.
        unsafe { access::copy(self.slot(count), &raw const op as u64, size_of::<ProxyOp>()) };
        posted.store(count + 1, Ordering::Release);
    }

    /// As [`Self::take`], but adjacent ranges come as one op. A tick's cells are often adjacent.
    pub(crate) fn take_joined(self, mut receive: impl FnMut(ProxyOp)) {
        let mut last: Option<ProxyOp> = None;
        self.take(|op| match &mut last {
            Some(last) if last.bytes.min(op.bytes) > 0 && last.offset + last.bytes == op.offset => {
                last.bytes += op.bytes;
            }
            _ => last.replace(op).into_iter().for_each(&mut receive),
        });
        last.into_iter().for_each(receive);
    }

    /// Empties the mailbox into `receive`. This is the proxy's side.
    pub fn take(self, mut receive: impl FnMut(ProxyOp)) {
        // SAFETY: as in `post`.
        let [posted, taken] = self.counters().map(|at| unsafe { access::word(at) });
        let counts = taken.load(Ordering::Relaxed)..posted.load(Ordering::Acquire);
        for count in counts {
            let mut op = ProxyOp::default();
            // SAFETY: the counters give this slot to the proxy.
            unsafe { access::copy(&raw mut op as u64, self.slot(count), size_of::<ProxyOp>()) };
            receive(op);
            taken.store(count + 1, Ordering::Release);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_ranges_that_touch_are_joined() {
        let (mut memory, health) = (Mailbox::default(), &Health::on_cpus(1).unwrap());
        // SAFETY: the local outlives the view.
        let mailbox = unsafe { MailboxView::at(&raw mut memory as u64).unwrap() };
        for [offset, bytes] in [[0, 8], [8, 8], [32, 8], [40, 0], [40, 8]] {
            mailbox.post([offset, bytes, 0], health);
        }
        let mut heard = Vec::new();
        mailbox.take_joined(|op| heard.push([op.offset, op.bytes]));
        assert_eq!(heard, [[0, 16], [32, 8], [40, 0], [40, 8]]);
    }
}
