//! `ncclCollConfig_t`: what a program asks of one collective.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{null, null_mut};

use oxccl::algorithms::Algorithm::{self, Ring, Tree};
use oxccl::cudarc::driver::sys::CUevent;
use oxccl::tools::CallOptions;
use oxccl::{Collective, Protocol};

use crate::abi::error::{ApiError, Outcome};
use crate::abi::versioned::{self, Header, UNSET};

/// NCCL's names for the algorithms and protocols that oxccl has too.
const PAIRS: [(&str, Algorithm, Protocol); 6] = [
    ("RING_LL", Ring, Protocol::Ll),
    ("RING_LL128", Ring, Protocol::Ll128),
    ("RING_SIMPLE", Ring, Protocol::Simple),
    ("TREE_LL", Tree, Protocol::Ll),
    ("TREE_LL128", Tree, Protocol::Ll128),
    ("TREE_SIMPLE", Tree, Protocol::Simple),
];

#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct CallConfig {
    pub(crate) header: Header,
    /// Other vendors' options.
    extensions: *const c_void,
    pub(crate) min_blocks: c_int,
    pub(crate) max_blocks: c_int,
    multicast_blocks: c_int,
    cluster_size: c_int,
    pub(crate) selection: *const c_char,
    pub(crate) is_forced: c_int,
    block_policy: c_int,
    profiler_tag: u64,
    /// An event to record at the launch. NCCL 2.31 lacks this field.
    pub(crate) event: CUevent,
}

impl CallConfig {
    pub(crate) const DEFAULT: Self = Self {
        header: Header::of::<Self>(),
        extensions: null(),
        min_blocks: UNSET,
        max_blocks: UNSET,
        multicast_blocks: UNSET,
        cluster_size: UNSET,
        selection: null(),
        is_forced: 1,
        block_policy: UNSET,
        profiler_tag: 0,
        event: null_mut(),
    };

    /// # Safety
    ///
    /// `given` must be as long as it says.
    pub(crate) unsafe fn read(given: *const Self) -> Outcome<Self> {
        // SAFETY: the caller's promise, and any bytes make a config.
        let config =
            unsafe { versioned::read(given, Self::DEFAULT, "NCCL_COLLCONFIG_INITIALIZER") }?;
        match config.is_forced {
            0 | 1 => Ok(config),
            other => Err(ApiError::argument(format!(
                "the config's forceAlgSelection cannot be {other}"
            ))),
        }
    }

    /// The config as options for a call. A forced selection that leaves nothing is refused, as NCCL
    /// refuses one that its hardware lacks.
    ///
    /// # Safety
    ///
    /// The selection must be null or terminated.
    pub(crate) unsafe fn options(&self, collective: Collective) -> Outcome<CallOptions> {
        // SAFETY: the caller's promise.
        let text = (!self.selection.is_null()).then(|| unsafe { CStr::from_ptr(self.selection) });
        let text = text.unwrap_or_default().to_string_lossy();
        let text: String = text.split_whitespace().collect();
        let serves = |algorithm| algorithm == Ring || collective == Collective::AllReduce;
        let mut options = CallOptions::default();
        for (name, algorithm, protocol) in PAIRS {
            if serves(algorithm) && selects(&text, name) {
                options.select(algorithm, protocol);
            }
        }
        if !text.is_empty() && self.is_forced == 1 && !options.has_selection() {
            return Err(ApiError::argument(format!(
                "the config's algSelection {text:?} leaves nothing that oxccl offers for {collective}: add RING, or set forceAlgSelection to 0"
            )));
        }
        // As in NCCL, a bound below 1 is none.
        let bound = |blocks| u32::try_from(blocks).ok().filter(|&blocks| blocks > 0);
        options.min_blocks = bound(self.min_blocks);
        options.max_blocks = bound(self.max_blocks);
        Ok(options)
    }
}

/// Whether `selection` includes `name`. Its words are beginnings of names, `^` negates one, `+` is
/// "and", and `,` is "or".
fn selects(selection: &str, name: &str) -> bool {
    let begins =
        |word: &str| (name.get(..word.len())).is_some_and(|it| it.eq_ignore_ascii_case(word));
    let holds = |word: &str| {
        word.strip_prefix('^')
            .map_or(begins(word), |word| !begins(word))
    };
    (selection.split(',')).any(|term| !term.is_empty() && term.split('+').all(holds))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn selections_are_read_as_in_nccl() {
        for (selection, expected) in [
            ("ring", "RING_LL RING_LL128 RING_SIMPLE"),
            ("Tree_LL,", "TREE_LL TREE_LL128"),
            ("RING+^RING_LL,TREE_S", "RING_SIMPLE TREE_SIMPLE"),
            ("^NVLS+^RING", "TREE_LL TREE_LL128 TREE_SIMPLE"),
            ("NVLS,SYMK_LL,RINGÉ,^", ""),
        ] {
            let names = PAIRS.iter().map(|pair| pair.0);
            let names: Vec<_> = names.filter(|name| selects(selection, name)).collect();
            assert_eq!(names.join(" "), expected, "{selection}");
        }
    }
}
