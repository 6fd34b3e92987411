//! One CUDA graph for each rank.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result};
use oxccl::cudarc::driver::{CudaStream, DriverError, result, sys};

pub struct Graphs(Vec<Graph>);

struct Graph {
    stream: Arc<CudaStream>,
    executable: sys::CUgraphExec,
}

// SAFETY: only the thread that drives a rank launches its graph.
unsafe impl Sync for Graph {}

impl Graphs {
    /// Records what `enqueue` puts on the streams, which must be idle.
    ///
    /// Instantiation and upload may wait for the device, so they are over before any rank runs.
    pub fn capture(
        streams: &[Arc<CudaStream>],
        enqueue: impl FnOnce() -> Result<()>,
    ) -> Result<Self> {
        for stream in streams {
            stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        }
        let enqueued = enqueue();
        // cudarc's `end_capture` would instantiate a graph while the other ranks still capture.
        let ended: Vec<_> = streams.iter().map(end_capture).collect();
        enqueued?;
        let graphs = streams
            .iter()
            .zip(ended)
            .map(|(stream, graph)| Graph::new(stream, graph?));
        let graphs = graphs
            .collect::<Result<_, _>>()
            .context("cannot build a CUDA graph")?;
        streams.iter().try_for_each(|stream| stream.synchronize())?;
        Ok(Self(graphs))
    }

    pub fn launch(&self, ranks: Range<usize>) -> Result<()> {
        for Graph { stream, executable } in &self.0[ranks] {
            stream.context().bind_to_thread()?;
            // SAFETY: both handles are alive, and so is the memory that the graph refers to.
            unsafe { result::graph::launch(*executable, stream.cu_stream()) }
                .context("cannot launch a CUDA graph")?;
        }
        Ok(())
    }
}

fn end_capture(stream: &Arc<CudaStream>) -> Result<sys::CUgraph, DriverError> {
    stream.context().bind_to_thread()?;
    // SAFETY: the stream is alive.
    unsafe { result::stream::end_capture(stream.cu_stream()) }
}

impl Graph {
    fn new(stream: &Arc<CudaStream>, captured: sys::CUgraph) -> Result<Self, DriverError> {
        stream.context().bind_to_thread()?;
        // SAFETY: `captured` is ours to destroy, and an executable graph does not need it.
        unsafe {
            let executable = result::graph::instantiate(captured, sys::CUgraphInstantiate_flags(0));
            result::graph::destroy(captured)?;
            let graph = Self {
                stream: stream.clone(),
                executable: executable?,
            };
            result::graph::upload(graph.executable, stream.cu_stream())?;
            Ok(graph)
        }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        let context = self.stream.context();
        context.record_err(context.bind_to_thread());
        // SAFETY: the handle is ours, and the driver keeps a running graph until it ends.
        context.record_err(unsafe { result::graph::exec_destroy(self.executable) });
    }
}
