//! Captures of CUDA graphs.

use oxccl::cudarc::driver::CudaGraph;
use oxccl::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};

use crate::Backend;

/// What a thread may do while it captures.
#[derive(Clone, Copy)]
pub enum Capture {
    /// Nothing that CUDA takes for unsafe, as under PyTorch.
    Strict,
    /// Anything on other streams.
    Relaxed,
}

impl Capture {
    /// The uploaded graph of what `issue` puts on stream number `stream`.
    pub fn graph(
        self,
        stream: usize,
        issue: impl FnOnce() -> Result<(), oxccl::Error>,
    ) -> Result<CudaGraph, Box<dyn std::error::Error>> {
        let stream = &Backend::Gpu.streams()[stream];
        stream.begin_capture(match self {
            Self::Strict => CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL,
            Self::Relaxed => CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED,
        })?;
        // Later tests need the stream, so the capture ends before any error is given.
        let (issued, graph) = (issue(), stream.end_capture(CUgraphInstantiate_flags(0)));
        issued?;
        let graph = graph?.ok_or("nothing was captured")?;
        graph.upload()?;
        Ok(graph)
    }
}
