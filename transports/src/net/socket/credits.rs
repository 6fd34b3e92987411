//! Lets the credits of short calls wait for the next data, which saves a system call at each end.
//!
//! A flag that follows no bytes only frees room at the peer. After a short call the peer has room for
//! several more, so nothing waits for that flag yet.

use std::time::Instant;

use crate::net::buffers::RemoteWrite;
use crate::timeouts::CREDIT_DELAY;

/// A peer that has sent more than this since our last write may be short of room.
const SHORT_BYTES: u64 = 32 << 10;

/// Decides when a link's writes must leave.
#[derive(Default)]
pub struct Credits {
    /// Whether the latest write was bytes, whose flag is yet to come.
    awaits_flag: bool,
    /// Whether a write that cannot wait is among those that have not left.
    is_urgent: bool,
    /// Since when the oldest of those has waited.
    since: Option<Instant>,
    /// The bytes that had come when writes were last due.
    answered: u64,
}

impl Credits {
    pub fn note(&mut self, write: &RemoteWrite) {
        let is_bytes = matches!(write, RemoteWrite::Bytes(_));
        self.is_urgent |= std::mem::replace(&mut self.awaits_flag, is_bytes) || is_bytes;
    }

    /// Whether the writes that have been noted may still wait, now that so many bytes have been `received`.
    pub fn may_wait(&mut self, received: u64, now: Instant) -> bool {
        let may_wait = !self.is_urgent
            && received - self.answered <= SHORT_BYTES
            && now - *self.since.get_or_insert(now) < CREDIT_DELAY;
        if !may_wait {
            (self.is_urgent, self.since, self.answered) = (false, None, received);
        }
        may_wait
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_credit_for_a_short_call_waits_and_not_for_long() {
        let (mut credits, start) = (Credits::default(), Instant::now());
        let (offset, value) = (0, 1);
        let (flag, bytes) = (
            RemoteWrite::Flag { offset, value },
            RemoteWrite::Bytes(0..8),
        );
        let mut waits = |writes: &[&RemoteWrite], received, delays| {
            writes.iter().for_each(|write| credits.note(write));
            credits.may_wait(received, start + CREDIT_DELAY * delays)
        };
        assert!(waits(&[&flag], 100, 0));
        assert!(!waits(&[&bytes], 100, 0));
        assert!(!waits(&[&flag], 100, 0), "this flag releases the bytes");
        assert!(waits(&[&flag, &flag], 200, 1));
        assert!(!waits(&[], 200, 2));
        assert!(!waits(&[&flag], 201 + SHORT_BYTES, 2));
        assert!(waits(&[&flag], 300 + SHORT_BYTES, 2));
    }
}
