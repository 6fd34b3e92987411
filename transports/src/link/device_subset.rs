//! Which of its network devices a rank's write may use.

use num_integer::gcd;

/// The network devices that one of several ranks sends through. Ranks that have the same devices and send
/// equally much each take a subset, so that their writes take fewer pieces and meet less.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceSubset {
    index: u16,
    /// The count less one, so that zeros mean all devices.
    other_ranks: u16,
}

impl DeviceSubset {
    /// All devices.
    pub const ALL: Self = Self {
        index: 0,
        other_ranks: 0,
    };

    /// The subset of the rank that comes at `index` among `count`.
    pub fn new(index: usize, count: usize) -> Self {
        // A mailbox's words lose their top bit.
        match count {
            2..=0x8000 => Self {
                index: index as u16,
                other_ranks: (count - 1) as u16,
            },
            _ => Self::ALL,
        }
    }

    /// What a writer adds to the flag's offset in a [`ProxyOp`](super::ProxyOp). Such offsets have 32 bits.
    pub fn to_bits(self) -> u64 {
        u64::from(self.other_ranks) << 48 | u64::from(self.index) << 32
    }

    /// Takes such a sum apart.
    pub(crate) fn split(word: u64) -> (u64, Self) {
        let (index, other_ranks) = ((word >> 32) as u16, (word >> 48) as u16);
        (word & u64::from(u32::MAX), Self { index, other_ranks })
    }

    /// Whether the subset has `device`, of so many `devices`. Ranks and devices form as many equal groups as they can.
    pub(crate) fn contains(self, device: usize, devices: usize) -> bool {
        let groups = gcd(devices, usize::from(self.other_ranks) + 1);
        device % groups == usize::from(self.index) % groups
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_load_all_devices_equally() {
        let parts = |count: usize, devices: usize| {
            let part = |index| {
                let word = DeviceSubset::new(index, count).to_bits() + 264;
                let (offset, subset) = DeviceSubset::split(word);
                assert_eq!(offset, 264);
                String::from_iter(
                    (0..devices).map(|it| ['.', 'x'][usize::from(subset.contains(it, devices))]),
                )
            };
            Vec::from_iter((0..count).map(part)).join(" ")
        };
        assert_eq!(parts(1, 4), "xxxx");
        assert_eq!(parts(2, 4), "x.x. .x.x");
        assert_eq!(parts(3, 4), "xxxx xxxx xxxx");
        assert_eq!(parts(4, 4), "x... .x.. ..x. ...x");
        assert_eq!(parts(4, 2), "x. .x x. .x");
        assert_eq!(parts(2, 1), "x x");
        assert_eq!(DeviceSubset::new(1, 1 << 16), DeviceSubset::ALL);
    }
}
