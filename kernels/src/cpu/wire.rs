//! Signals and cells in CPU memory, laid out as on the GPU.

use std::sync::atomic::Ordering;

use oxccl_transports::access;

use crate::launch::COUNT_SHIFT;
use crate::types::{Protocol, word_of};

/// Data in an LL128 line. The flag follows it.
const LINE_DATA: usize = 112;
const LINE: usize = 128;

/// An aligned word of a link. All access to one is atomic.
#[derive(Clone, Copy)]
pub(super) struct Word(u64);

impl Word {
    /// # Safety
    ///
    /// `address` must be aligned. It, and every word reached from it, must lie in a link that
    /// outlives the `Word`.
    pub(super) unsafe fn at(address: u64) -> Self {
        Self(address)
    }

    pub(super) fn plus(self, bytes: usize) -> Self {
        Self(self.0 + bytes as u64)
    }

    pub(super) fn load(self) -> u64 {
        // SAFETY: promised when the word was made.
        unsafe { access::word(self.0) }.load(Ordering::Acquire)
    }

    pub(super) fn store(self, value: u64) {
        // SAFETY: as above.
        unsafe { access::word(self.0) }.store(value, Ordering::Release);
    }

    pub(super) fn store_flagged(self, data: u64, flags: u64) {
        self.store(data & 0xffff_ffff | flags << 32);
        self.plus(8).store(data >> 32 | flags >> 32 << 32);
    }

    pub(super) fn load_flagged(self, flags: u64) -> Option<u64> {
        let (low, high) = (self.load(), self.plus(8).load());
        (low >> 32 | high >> 32 << 32 == flags).then_some(low & 0xffff_ffff | high << 32)
    }
}

/// The two flags of a word, as in `memory.cuh`.
pub(super) fn flags_of(count: u64, call_hash: u64) -> u64 {
    let count = u64::from((count as u32) << COUNT_SHIFT);
    let flag = |bits: u64| count | (bits % (1 << COUNT_SHIFT)) | 1;
    flag(call_hash << 1) | flag(call_hash >> (COUNT_SHIFT - 2)) << 32
}

/// A cell of a flagged protocol. Offsets count data, and are multiples of a line's.
pub(super) struct FlaggedCell {
    pub(super) start: Word,
    pub(super) protocol: Protocol,
    pub(super) flag: u64,
}

impl FlaggedCell {
    fn line(&self, offset: usize) -> Word {
        self.start.plus(offset / LINE_DATA * LINE)
    }

    /// Whether the first `bytes` have arrived. The last word comes last, so it is tried first.
    pub(super) fn is_ready(&self, bytes: usize) -> bool {
        match self.protocol {
            Protocol::Ll => (0..bytes.div_ceil(8))
                .rev()
                .all(|word| self.start.plus(16 * word).load_flagged(self.flag).is_some()),
            _ => (0..bytes.div_ceil(LINE_DATA))
                .rev()
                .all(|line| self.start.plus(line * LINE + LINE_DATA).load() == self.flag),
        }
    }

    pub(super) fn read(&self, offset: usize, data: &mut [u8]) {
        for (at, bytes) in (offset..).step_by(8).zip(data.chunks_mut(8)) {
            let word = match self.protocol {
                Protocol::Ll => self.start.plus(2 * at).load_flagged(self.flag).unwrap_or(0),
                _ => self.line(at).plus(at % LINE_DATA).load(),
            };
            bytes.copy_from_slice(&word.to_le_bytes()[..bytes.len()]);
        }
    }

    pub(super) fn write(&self, offset: usize, data: &[u8]) {
        if self.protocol == Protocol::Ll {
            for (at, bytes) in (offset..).step_by(8).zip(data.chunks(8)) {
                self.start
                    .plus(2 * at)
                    .store_flagged(word_of(bytes), self.flag);
            }
            return;
        }
        for (at, line) in (offset..).step_by(LINE_DATA).zip(data.chunks(LINE_DATA)) {
            for (index, bytes) in line.chunks(8).enumerate() {
                self.line(at).plus(8 * index).store(word_of(bytes));
            }
            // A CPU has no atomic line, so the flag goes last.
            self.line(at).plus(LINE_DATA).store(self.flag);
        }
    }
}
