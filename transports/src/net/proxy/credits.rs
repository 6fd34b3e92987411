//! Holds back the credits that a peer does not need yet. A link's flags only count upwards, so the next
//! call's data mostly makes them needless, which saves a message at each end.

use std::time::{Duration, Instant};

use crate::LinkKind;
use crate::link::{DeviceSubset, ProxyOp};
use crate::timeouts::{CREDIT_DELAY, SOCKET_CREDIT_DELAY};

/// A flag leaves once it stands for so many credits, since a peer that only sends has few slots.
const MOST_JOINED: u32 = 3;

struct Held {
    offset: u64,
    value: u64,
    joined: u32,
}

/// One link's credits that have yet to leave.
pub struct Credits {
    delay: Duration,
    held: Vec<Held>,
    /// When they must leave.
    due: Option<Instant>,
}

impl Credits {
    pub fn new(kind: LinkKind) -> Self {
        Self {
            delay: match kind {
                LinkKind::Tcp => SOCKET_CREDIT_DELAY,
                _ => CREDIT_DELAY,
            },
            held: Vec::new(),
            due: None,
        }
    }

    /// What `op` gives the link, unless it is held from `now` on.
    pub fn pass(&mut self, op: ProxyOp, now: Instant) -> Option<ProxyOp> {
        let ((offset, _), value) = (DeviceSubset::split(op.flag_offset), op.flag);
        let earlier = self.held.extract_if(.., |it| it.offset == offset).next();
        let joined = earlier.as_ref().map_or(1, |it| it.joined + 1);
        let is_held = (op.offset, op.bytes) == (ProxyOp::HOLD, 0) && joined < MOST_JOINED;
        if is_held {
            self.held.push(Held {
                offset,
                value,
                joined,
            });
        }
        self.due = (!self.held.is_empty()).then(|| self.due.unwrap_or(now + self.delay));
        match (op.offset, op.bytes) {
            (ProxyOp::SEND_HELD, 0) => earlier.map(|it| ProxyOp {
                flag: it.value,
                ..op
            }),
            _ => Some(op).filter(|_| !is_held),
        }
    }

    pub fn are_due(&self, now: Instant) -> bool {
        self.due.is_some_and(|due| due <= now)
    }

    pub fn take(&mut self) -> impl Iterator<Item = ProxyOp> {
        self.due = None;
        self.held.drain(..).map(|held| ProxyOp {
            flag_offset: held.offset,
            flag: held.value,
            ..ProxyOp::default()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::net::buffers::RemoteWrite;

    #[test]
    fn a_held_credit_waits_briefly_and_never_follows_a_later_flag() {
        let (mut credits, start) = (Credits::new(LinkKind::Verbs), Instant::now());
        let flag = |offset, value| RemoteWrite::Flag { offset, value };
        let mut pass = |[offset, bytes, flag_offset, flag]: [u64; 4]| {
            let op = bytemuck::cast([offset, bytes, flag_offset, flag, 0, 0]);
            Vec::from_iter(
                credits
                    .pass(op, start)
                    .into_iter()
                    .flat_map(RemoteWrite::of),
            )
        };
        let credit = |offset, value| [ProxyOp::HOLD, 0, offset, value];
        assert_eq!(pass(credit(0, 1)), []);
        assert_eq!(pass(credit(256, 1)), []);
        let subset = DeviceSubset::new(1, 2);
        assert_eq!(
            pass([512, 8, subset.to_bits(), 2]),
            [RemoteWrite::Bytes(512..520, subset), flag(0, 2)]
        );
        assert_eq!(pass([0, 0, 0, 3]), [flag(0, 3)]);
        assert_eq!(pass(credit(0, 4)), []);
        assert_eq!(pass(credit(0, 5)), []);
        assert_eq!(pass(credit(0, 6)), [flag(0, 6)]);
        let send_held = [ProxyOp::SEND_HELD, 0, 0, 0];
        assert_eq!(pass(credit(0, 7)), []);
        assert_eq!(pass(send_held), [flag(0, 7)]);
        assert_eq!(pass(send_held), []);
        assert!(!credits.are_due(start) && credits.are_due(start + CREDIT_DELAY));
        assert!(credits.take().flat_map(RemoteWrite::of).eq([flag(256, 1)]));
        assert!(!credits.are_due(start + CREDIT_DELAY));
    }
}
