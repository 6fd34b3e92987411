//! `OXCCL_KERNELS`.

use super::syntax::word;

/// Which kernels serve a GPU's collectives. All give the same bits, and ranks may differ in this.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kernels {
    /// The general kernel serves a plain call until its specialised one is compiled and loaded.
    Auto,
    /// Every call waits for its specialised kernel, as one in a graph does. For benchmarks.
    Specialised,
    /// The general kernel serves every call, and nothing is compiled or loaded after creation.
    General,
}

impl Kernels {
    pub(super) fn parse(text: &str) -> Result<Self, String> {
        let words = [
            ("auto", Self::Auto),
            ("specialised", Self::Specialised),
            ("specialized", Self::Specialised),
            ("general", Self::General),
        ];
        word(text, &words)
    }
}
