//! The driver's calls on a graph that is being captured.
//!
//! cudarc binds only their newest versions, which drivers before CUDA 12.3 lack.

use std::ptr::null_mut;
use std::sync::OnceLock;

use cudarc::driver::sys::{self, CUgraph, CUgraphNode, CUresult, CUstream, CUstreamCaptureStatus};

use super::Attempt;
use crate::Error;

/// Calls a function of the driver by its symbol.
macro_rules! driver {
    ($name:ident($($argument:expr => $type:ty),*)) => {{
        type Function = unsafe extern "C" fn($($type),*) -> CUresult;
        static FUNCTION: OnceLock<Option<Function>> = OnceLock::new();
        let find = || sys::culib().get(stringify!($name).as_bytes()).ok().map(|it| *it);
        match FUNCTION.get_or_init(find) {
            Some(function) => function($($argument),*),
            None => CUresult::CUDA_ERROR_NOT_FOUND,
        }
    }};
}

/// The id of the capture that a stream is part of.
///
/// # Safety
///
/// The stream must be alive, and its context current.
pub unsafe fn capture_of(stream: CUstream) -> Result<Option<u64>, Error> {
    let (mut status, mut id) = (CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE, 0);
    // SAFETY: the caller vouches for the stream, and the outputs are locals.
    unsafe {
        driver!(cuStreamGetCaptureInfo(
            stream => CUstream, &mut status => *mut CUstreamCaptureStatus, &mut id => *mut u64
        ))
    }
    .to("ask whether a stream is captured")?;
    Ok((status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE).then_some(id))
}

/// A captured stream's graph, and the nodes that its next work will depend on.
///
/// # Safety
///
/// As for [`capture_of`].
pub unsafe fn frontier_of(stream: CUstream) -> Result<(CUgraph, Vec<CUgraphNode>), Error> {
    let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    let (mut graph, mut nodes, mut count) = (null_mut(), std::ptr::null(), 0);
    // SAFETY: the stream is alive, the outputs are locals, and the driver's array holds `count`
    // nodes until the stream is used again.
    unsafe {
        driver!(cuStreamGetCaptureInfo_v2(
            stream => CUstream, &mut status => *mut CUstreamCaptureStatus, null_mut() => *mut u64,
            &mut graph => *mut CUgraph, &mut nodes => *mut *const CUgraphNode, &mut count => *mut usize
        ))
        .to("read a graph that is being captured")?;
        Ok((graph, (0..count).map(|index| *nodes.add(index)).collect()))
    }
}

/// Makes a captured stream's next work depend on `node` too.
///
/// # Safety
///
/// As for [`capture_of`], and the node must be in the stream's graph.
pub unsafe fn depend_on(stream: CUstream, mut node: CUgraphNode) -> Result<(), Error> {
    const ADD: u32 = 0;
    // SAFETY: the caller's promises.
    unsafe {
        if frontier_of(stream).is_ok_and(|(_, nodes)| nodes.contains(&node)) {
            return Ok(());
        }
        driver!(cuStreamUpdateCaptureDependencies(
            stream => CUstream, &mut node => *mut CUgraphNode, 1 => usize, ADD => u32
        ))
    }
    .to("order two streams of a graph")
}

/// Makes `node` depend on `new` in place of `old`.
///
/// # Safety
///
/// All three must be in `graph`.
pub unsafe fn move_behind(
    graph: CUgraph,
    node: CUgraphNode,
    [old, new]: [CUgraphNode; 2],
) -> Result<(), Error> {
    type Node = *const CUgraphNode;
    const ACTION: &str = "move a node of a graph";
    // SAFETY: the caller's promise.
    unsafe {
        driver!(cuGraphAddDependencies(graph => CUgraph, &new => Node, &node => Node, 1 => usize))
            .to(ACTION)?;
        driver!(cuGraphRemoveDependencies(graph => CUgraph, &old => Node, &node => Node, 1 => usize))
            .to(ACTION)
    }
}
