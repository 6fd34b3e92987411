//! Keeps prepared launches, so that a repeated call needs no selection and no allocation.

use std::sync::Arc;

use foldhash::HashMap;
use oxccl_kernels::cuda::Specialised;
use oxccl_kernels::{Buffers, Operator, Prepared, Rows};

use crate::selection::{CallOptions, Candidate};
use crate::{Call, Collective};

const CAPACITY: usize = 4096;

/// Everything that a checked call's launch depends on, except the buffers.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct LaunchKey {
    collective: Collective,
    count: usize,
    root: usize,
    pub(crate) operator: Operator,
    pub(crate) options: CallOptions,
    /// Those of the call's epilogue.
    pub(crate) rows: Option<Rows>,
}

impl LaunchKey {
    pub(crate) fn new(call: &Call, options: CallOptions) -> Self {
        Self {
            collective: call.collective,
            count: call.count,
            root: call.root,
            operator: Operator::new(call.data_type, call.op),
            options,
            rows: None,
        }
    }

    pub(crate) fn with_rows(self, rows: Option<Rows>) -> Self {
        Self { rows, ..self }
    }
}

/// A call that needs only its buffers and a stream to be launched.
#[derive(Clone)]
pub(crate) struct CachedLaunch {
    pub(crate) candidate: Arc<Candidate>,
    pub(crate) prepared: Prepared,
    /// The row of the rank's statistics that counts this launch.
    pub(crate) stats_row: usize,
    /// The specialised kernel. It is `None` on the CPU, and with `OXCCL_KERNELS=general`.
    pub(crate) specialised: Option<Arc<Specialised>>,
}

/// A call that has been recorded, and has yet to be launched.
#[derive(Clone)]
pub(crate) struct ReadyCall {
    pub(crate) launch: CachedLaunch,
    pub(crate) buffers: Buffers,
}

/// One rank's recent launches. It is emptied when full, since a program's sizes may never repeat.
/// Launches are boxed, so that a growing table moves little.
#[derive(Default)]
pub(crate) struct LaunchCache(HashMap<LaunchKey, Box<CachedLaunch>>);

impl LaunchCache {
    pub(crate) fn get(&self, key: &LaunchKey) -> Option<&CachedLaunch> {
        self.0.get(key).map(Box::as_ref)
    }

    pub(crate) fn insert(&mut self, key: LaunchKey, launch: CachedLaunch) {
        if self.0.len() == CAPACITY {
            self.0.clear();
        }
        self.0.insert(key, Box::new(launch));
    }
}
