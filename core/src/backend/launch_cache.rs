//! Remembers recent calls, so that a repeated one costs no choice and no allocation.

use std::collections::HashMap;
use std::sync::Arc;

use oxccl_kernels::cuda::Specialised;
use oxccl_kernels::{Operator, Prepared};

use crate::selection::{Candidate, Selection};
use crate::tally::Row;
use crate::{Call, Collective};

const ENTRIES: usize = 4096;

/// All of a checked call that its launch depends on, bar the buffers.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Key(Collective, usize, usize, Operator);

impl Key {
    pub(crate) fn of(call: &Call) -> Self {
        Self(
            call.collective,
            call.count,
            call.root,
            Operator::new(call.data_type, call.op),
        )
    }
}

/// A call that can be launched.
#[derive(Clone)]
pub(crate) struct Ready {
    pub(crate) candidate: Arc<Candidate>,
    pub(crate) prepared: Prepared,
    pub(crate) row: Row,
    /// On a GPU, unless only the general kernel is wanted.
    pub(crate) specialised: Option<Arc<Specialised>>,
}

/// A call that something serves.
#[expect(
    clippy::large_enum_variant,
    reason = "a repeated call must not allocate"
)]
pub(crate) enum Found {
    Ready(Ready),
    /// Its tables may have yet to be uploaded.
    New(Selection),
}

/// Programs with ever-changing sizes would grow a map without bound, so it starts over when full.
///
/// The key's flag says whether the call may be direct.
#[derive(Default)]
pub(crate) struct Memo(HashMap<(Key, bool), Ready>);

impl Memo {
    pub(crate) fn get(&self, key: &(Key, bool)) -> Option<&Ready> {
        self.0.get(key)
    }

    pub(crate) fn insert(&mut self, key: (Key, bool), ready: Ready) {
        if self.0.len() == ENTRIES {
            self.0.clear();
        }
        self.0.insert(key, ready);
    }
}
