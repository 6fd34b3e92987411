//! Tells whether the program still has graphs with a rank's calls, and keeps memory alive for them.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

use cudarc::driver::sys;
use oxccl_transports::cuda::Attempt;
use oxccl_transports::spawn;

use crate::{Error, lock};

type Kept = Mutex<Option<Box<dyn Send>>>;

/// A count of references, of which each graph holds one through a CUDA user object.
#[derive(Default)]
pub(super) struct GraphHolds(Arc<Kept>);

impl GraphHolds {
    /// # Safety
    ///
    /// The graph must be alive, and its context current.
    pub(super) unsafe fn add(&self, graph: sys::CUgraph) -> Result<(), Error> {
        const NO_DESTRUCTOR_SYNC: u32 = 1;
        const MOVE: u32 = 1;
        const ACTION: &str = "tie a communicator to a graph";
        let (reference, mut object) = (Arc::into_raw(self.0.clone()), null_mut());
        // SAFETY: the caller's promise. The object owns the reference, and the graph the object.
        unsafe {
            let reference = reference.cast_mut().cast();
            sys::cuUserObjectCreate(&mut object, reference, Some(let_go), 1, NO_DESTRUCTOR_SYNC)
                .to(ACTION)?;
            Ok(sys::cuGraphRetainUserObject(graph, object, 1, MOVE).to(ACTION)?)
        }
    }

    pub(super) fn exist(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    /// Drops `value` when the last graph has been destroyed, which may be now.
    pub(super) fn drop_after(self, value: Box<dyn Send>) {
        *lock(&self.0) = Some(value);
    }
}

/// The driver calls this on a thread that may make no CUDA call, so another drops what is kept.
unsafe extern "C" fn let_go(reference: *mut c_void) {
    // SAFETY: `add` made the pointer, and the driver calls this once.
    let last = Arc::into_inner(unsafe { Arc::from_raw(reference.cast::<Kept>()) });
    if let Some(kept) = last.and_then(|kept| lock(&kept).take()) {
        let kept = std::mem::ManuallyDrop::new(kept);
        let _ = spawn("graph end", move || {
            drop(std::mem::ManuallyDrop::into_inner(kept))
        });
    }
}
