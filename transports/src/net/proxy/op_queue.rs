//! The ops that wait for a link. Those of one writer are joined while they wait, so a proxy that lags or a
//! link that is full has fewer messages to send. No op waits in order to be joined.

use crate::link::{DeviceSubset, ProxyOp};

/// The longest joined write. Its first bytes are released only with its last, and longer ones save little.
const MOST_JOINED_BYTES: u64 = 64 << 10;

#[derive(Default)]
pub struct OpQueue(Vec<ProxyOp>);

/// Each flag has one writer, and only counts upwards.
fn flag_offset_of(op: &ProxyOp) -> u64 {
    DeviceSubset::split(op.flag_offset).0
}

/// Whether one write and the `later` op's flag can stand for both ops.
fn can_join(earlier: &ProxyOp, later: &ProxyOp) -> bool {
    let continues = earlier.bytes > 0
        && earlier.offset + earlier.bytes == later.offset
        && earlier.bytes + later.bytes <= MOST_JOINED_BYTES;
    later.hash_offset == 0 && (later.bytes == 0 || continues)
}

impl OpQueue {
    pub fn push(&mut self, op: ProxyOp) {
        match self
            .0
            .iter_mut()
            .rfind(|it| flag_offset_of(it) == flag_offset_of(&op))
        {
            Some(latest) if can_join(latest, &op) => {
                (latest.bytes, latest.flag) = (latest.bytes + op.bytes, op.flag);
            }
            _ => self.0.push(op),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    pub fn take(&mut self) -> Vec<ProxyOp> {
        std::mem::take(&mut self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What is left of ops, each given as its offset, bytes, flag's offset, flag and hash's offset.
    fn joined(ops: &[[u64; 5]]) -> Vec<[u64; 5]> {
        let mut queue = OpQueue::default();
        for &[offset, bytes, flag_offset, flag, hash_offset] in ops {
            queue.push(bytemuck::cast([
                offset,
                bytes,
                flag_offset,
                flag,
                hash_offset,
                7,
            ]));
        }
        let words = |op: ProxyOp| [op.offset, op.bytes, op.flag_offset, op.flag, op.hash_offset];
        queue.take().into_iter().map(words).collect()
    }

    #[test]
    fn each_writers_consecutive_bytes_become_one_write_with_the_latest_flag() {
        let ops = [
            [1000, 100, 0, 1, 168],
            [5000, 100, 256, 1, 424],
            [1100, 100, 0, 2, 0],
            [5100, 50, 256, 2, 0],
            [0, 0, 0, 3, 0],
        ];
        assert_eq!(
            joined(&ops),
            [[1000, 200, 0, 3, 168], [5000, 150, 256, 2, 424]]
        );
    }

    #[test]
    fn a_gap_a_new_call_another_writer_and_a_long_write_stay_apart() {
        for later in [
            [1200, 100, 0, 2, 0],
            [900, 100, 0, 2, 0],
            [1100, 100, 0, 2, 176],
            [1100, 0, 0, 2, 176],
            [1100, 100, 256, 2, 0],
            [1100, MOST_JOINED_BYTES - 99, 0, 2, 0],
        ] {
            let ops = [[1000, 100, 0, 1, 168], later];
            assert_eq!(joined(&ops), ops);
        }
    }

    #[test]
    fn a_flag_never_passes_an_earlier_value_of_itself() {
        let with_subset = DeviceSubset::new(1, 2).to_bits();
        let ops = [
            [1000, 100, with_subset, 1, 168],
            [3000, 100, 0, 2, 176],
            [1100, 100, with_subset, 3, 0],
        ];
        assert_eq!(joined(&ops), ops);
    }
}
