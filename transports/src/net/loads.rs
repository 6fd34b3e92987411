//! Evens out the bytes on a link's rails or stripes.
//!
//! Taking them in turn would not: writes that are each cut into a long and a short piece would leave
//! all the long ones to every other rail.

/// The bytes that each has been given.
pub(crate) struct Loads(Vec<u64>);

impl Loads {
    pub(crate) fn new(count: usize) -> Self {
        Self(vec![0; count])
    }

    /// The first of those that have been given the least.
    pub(crate) fn lightest(&self) -> usize {
        (0..self.0.len()).min_by_key(|&at| self.0[at]).unwrap_or(0)
    }

    pub(crate) fn add(&mut self, index: usize, bytes: u64) {
        self.0[index] += bytes;
    }
}
