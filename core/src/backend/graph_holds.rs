//! Tells whether the program still has graphs with a rank's calls, and keeps memory alive for them.

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

use cudarc::driver::sys;
use oxccl_transports::cuda::Attempt;
use oxccl_transports::spawn;

use crate::{Error, lock};

/// What is dropped with the last graph.
#[derive(Default)]
struct Kept(Mutex<Option<Box<dyn Send>>>);

/// A count of references, of which each graph holds one through a CUDA user object.
#[derive(Default)]
pub(super) struct GraphHolds(Arc<Kept>);

impl GraphHolds {
    /// # Safety
    ///
    /// The graph must be alive, and its context current.
    pub(super) unsafe fn add(&self, graph: sys::CUgraph) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe { tie(graph, self.0.clone()) }
    }

    pub(super) fn exist(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    /// Drops `value` when the last graph has been destroyed, which may be now.
    pub(super) fn drop_after(self, value: Box<dyn Send>) {
        *lock(&self.0.0) = Some(value);
    }
}

/// The thread that ends a graph may make no CUDA call, so another drops what is kept.
impl Drop for Kept {
    fn drop(&mut self) {
        if let Some(kept) = lock(&self.0).take().map(ManuallyDrop::new) {
            let _ = spawn("graph end", move || drop(ManuallyDrop::into_inner(kept)));
        }
    }
}

/// Makes `graph`, and all that is made from it, hold `value` through a CUDA user object.
///
/// # Safety
///
/// The graph must be alive, and its context current. Dropping the value may make no CUDA call.
pub(super) unsafe fn tie<T: Send + Sync>(graph: sys::CUgraph, value: Arc<T>) -> Result<(), Error> {
    const NO_DESTRUCTOR_SYNC: u32 = 1;
    const MOVE: u32 = 1;
    const ACTION: &str = "tie a communicator to a graph";
    unsafe extern "C" fn release<T>(reference: *mut c_void) {
        // SAFETY: `tie` made the pointer, and the driver calls this once.
        drop(unsafe { Arc::from_raw(reference.cast::<T>()) });
    }
    let (reference, mut object) = (Arc::into_raw(value).cast_mut().cast(), null_mut());
    // SAFETY: the caller's promise. The object owns the reference, and the graph the object.
    unsafe {
        sys::cuUserObjectCreate(
            &mut object,
            reference,
            Some(release::<T>),
            1,
            NO_DESTRUCTOR_SYNC,
        )
        .to(ACTION)?;
        Ok(sys::cuGraphRetainUserObject(graph, object, 1, MOVE).to(ACTION)?)
    }
}
