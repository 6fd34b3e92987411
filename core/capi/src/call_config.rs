//! `ncclCollConfig_t`: what a program asks of one collective.

use std::collections::BTreeSet;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::Mutex;

use oxccl::cudarc::driver::sys::CUevent;
use oxccl::{Call, Collective, Protocol};
use oxccl_transports::lock;

use crate::comm::Comm;
use crate::failure::{Failure, Outcome};
use crate::versioned::{self, Header, UNSET};

/// NCCL's names for the algorithms and protocols that oxccl has too.
const WAYS: [(&str, &str, Protocol); 6] = [
    ("RING_LL", "ring", Protocol::Ll),
    ("RING_LL128", "ring", Protocol::Ll128),
    ("RING_SIMPLE", "ring", Protocol::Simple),
    ("TREE_LL", "tree", Protocol::Ll),
    ("TREE_LL128", "tree", Protocol::Ll128),
    ("TREE_SIMPLE", "tree", Protocol::Simple),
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
    /// Recorded at the launch. NCCL 2.31 lacks it.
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
            other => Err(Failure::argument(format!(
                "the config's forceAlgSelection cannot be {other}"
            ))),
        }
    }

    /// Refuses a forced selection of nothing that oxccl has, as NCCL does one that its hardware lacks.
    /// If the communicator's choice for `call` is not what is asked for, it says so once.
    ///
    /// # Safety
    ///
    /// The selection must be null or terminated.
    pub(crate) unsafe fn compare_with_choice(&self, comm: Comm, call: &Call) -> Outcome {
        static WARNED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
        // SAFETY: the caller's promise.
        let text = (!self.selection.is_null()).then(|| unsafe { CStr::from_ptr(self.selection) });
        let text = text.unwrap_or_default().to_string_lossy();
        let text: String = text.split_whitespace().collect();
        let serves = |algorithm| algorithm == "ring" || call.collective == Collective::AllReduce;
        let ways = (WAYS.iter()).filter(|way| serves(way.1) && selects(&text, way.0));
        let collective = call.collective;
        if !text.is_empty() && self.is_forced == 1 && ways.clone().next().is_none() {
            return Err(Failure::argument(format!(
                "the config's algSelection {text:?} leaves nothing that oxccl offers for {collective}: add RING, or set forceAlgSelection to 0"
            )));
        }
        // As in NCCL, a bound below 1 is none.
        let [least, most] =
            [self.min_blocks, self.max_blocks].map(|bound| u32::try_from(bound).unwrap_or(0));
        if call.count == 0 || (text.is_empty() && least == 0 && most == 0) {
            return Ok(());
        }
        let wish = format!(
            "{collective} asks for algSelection {text:?}, minCTAs {least} and maxCTAs {most}"
        );
        if lock(&WARNED).contains(&wish) {
            return Ok(());
        }
        let choice = comm.with(|rank| rank.explain(call))?;
        let is_selected = |&(_, algorithm, protocol): &_| {
            choice.algorithm == algorithm && choice.protocol == protocol
        };
        let is_met = (text.is_empty() || ways.clone().any(is_selected))
            && choice.blocks >= least
            && (most == 0 || choice.blocks <= most);
        if !is_met {
            log::warn!(target: "oxccl::tuning", "the config of {wish}, and gets {} with {} on {} blocks: oxccl takes these from NCCL_ALGO, NCCL_PROTO and the communicator's config", choice.algorithm, choice.protocol, choice.blocks);
            lock(&WARNED).insert(wish);
        }
        Ok(())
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
            let names = WAYS.iter().map(|way| way.0);
            let names: Vec<_> = names.filter(|name| selects(selection, name)).collect();
            assert_eq!(names.join(" "), expected, "{selection}");
        }
    }
}
