//! Lets ranks in other processes touch a rank's buffers.
//!
//! The first call that could be direct posts its buffers' [`Region`]s in a shared [`table`], and each
//! peer's [`mapper`] thread maps them. That can be held up by a kernel that waits for the owner. So
//! the owner waits only briefly, and its calls are staged until all have answered.
//!
//! The program frees its memory unseen. So each call looks its regions up anew, a [`graph`] checks
//! them at each launch, and a sweep withdraws those that are gone.

mod allocation;
mod budget;
mod exports;
mod graph;
mod mapper;
mod table;

use std::ops::Range;
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;

use cudarc::driver::CudaContext;

pub use self::allocation::Allocation;
pub(crate) use self::exports::Export;
use self::exports::{Exports, Reason};
pub use self::graph::{GraphBuffers, GraphCheck};
use crate::bootstrap::{Bootstrap, Descriptors, own_cores};
use crate::memory::cuda::SetUp;
use crate::{Error, spawn};

/// Which calls map buffers that nobody has registered.
#[derive(Clone, Copy, Debug)]
pub struct AutomaticMapping {
    /// Calls outside graphs.
    pub plain: bool,
    /// Calls that are being captured.
    pub captured: bool,
}

/// What one rank has exported to its communicator's others on its node, and has mapped of theirs.
pub struct Registry {
    exports: Arc<Exports>,
    automatic: AutomaticMapping,
    mapper: Option<JoinHandle<()>>,
}

/// Keeps a buffer mapped until it is dropped or freed.
pub struct Registered(Weak<Exports>, Option<Arc<Export>>);

impl Drop for Registered {
    fn drop(&mut self) {
        if let (Some(exports), Some(export)) = (self.0.upgrade(), self.1.take()) {
            exports.deregister(export);
        }
    }
}

impl Registry {
    /// All ranks must call this. Those of a `node` must have `p2p` links with each other, and from here
    /// on go by their places in it.
    pub fn open(
        bootstrap: &Bootstrap,
        node: Vec<usize>,
        context: &Arc<CudaContext>,
        automatic: AutomaticMapping,
    ) -> Result<Self, Error> {
        let exports = Arc::new(Exports::open(bootstrap, node, context)?);
        let (served, swept) = (exports.clone(), exports.clone());
        let descriptors = Descriptors::open(bootstrap, move |slot, answer| {
            mapper::send_pieces(&served, slot.into(), &answer)
        })?;
        let cores = own_cores(bootstrap)?;
        let mapper = spawn("mapper", move || mapper::run(&swept, &descriptors, cores))?;
        Ok(Self {
            exports,
            automatic,
            mapper: Some(mapper),
        })
    }

    /// Has the peers map `buffer` now, unless the driver cannot export it.
    pub fn register(&self, buffer: Range<u64>) -> Result<Registered, Error> {
        let _set_up = SetUp::enter(&self.exports.context)?;
        let export = self.exports.find(buffer, Some(Reason::GraphOrRegistration));
        let export = export.inspect(|export| export.count_registration());
        Ok(Registered(Arc::downgrade(&self.exports), export))
    }

    /// Has the peers unmap what only plain calls have used and what has been freed, so that the
    /// program gets that memory back as soon as it frees it.
    pub fn withdraw_unheld(&self) {
        if let Ok(_set_up) = SetUp::enter(&self.exports.context) {
            self.exports.withdraw_unheld();
        }
    }

    /// The export of `buffer`, if all peers have it mapped. It stays so while the result is held, and
    /// until the calls launched meanwhile have ended. The rank's context must be current.
    pub(crate) fn mapped(&self, buffer: Range<u64>, is_captured: bool) -> Option<Arc<Export>> {
        let reason = match is_captured {
            true => self
                .automatic
                .captured
                .then_some(Reason::GraphOrRegistration),
            false => self.automatic.plain.then_some(Reason::PlainCall),
        };
        let export = self.exports.find(buffer, reason)?;
        let is_allowed = reason.is_some() || export.is_registered();
        (is_allowed && self.exports.await_mapping(&export, is_captured)).then_some(export)
    }

    /// The place of `rank` in the node, if it is there.
    pub(crate) fn place_of(&self, rank: usize) -> Option<usize> {
        self.exports.node.binary_search(&rank).ok()
    }

    /// The address of the word that makes a checked graph's calls veto unless it is 0.
    pub(crate) fn stale_word(&self) -> u64 {
        self.exports.checks.stale_word()
    }

    /// Begins to answer for `graph`, which must run a kernel with the result ahead of its calls.
    pub fn watch(&self, graph: &Arc<GraphBuffers>) -> GraphCheck {
        let check = self.exports.checks.add(graph);
        self.exports.table.wake(self.exports.rank);
        check
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        self.exports.close();
        if let Some(mapper) = self.mapper.take() {
            let _ = mapper.join();
        }
    }
}
