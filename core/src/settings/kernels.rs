//! `OXCCL_KERNELS`.

use std::ffi::OsString;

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
    /// The default for a value of `CUDA_MODULE_LOADING`. With `EAGER` a program tells CUDA that it
    /// cannot bear a load once it runs.
    pub(super) fn for_loading(mode: Option<OsString>) -> Self {
        match mode.is_some_and(|mode| mode == "EAGER") {
            true => Self::General,
            false => Self::Auto,
        }
    }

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
