//! CUDA events that time each iteration on each rank's stream.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result};
use oxccl::cudarc::driver::sys::CUevent_flags::CU_EVENT_DEFAULT;
use oxccl::cudarc::driver::{CudaEvent, CudaStream};

pub struct Events {
    /// Each local rank's stream, and its events in the order of recording.
    ranks: Vec<(Arc<CudaStream>, Vec<CudaEvent>)>,
    /// Events for each iteration: 2, or 1 if each starts where the one before ends.
    stride: usize,
}

impl Events {
    /// With `has_pauses`, the time between two iterations counts for neither.
    pub fn new(streams: &[Arc<CudaStream>], iterations: usize, has_pauses: bool) -> Result<Self> {
        let stride = 1 + usize::from(has_pauses);
        let for_rank = |stream: &Arc<CudaStream>| {
            let new = |_| stream.context().new_event(Some(CU_EVENT_DEFAULT));
            let events = (0..stride * (iterations - 1) + 2).map(new);
            let events = events.collect::<Result<_, _>>();
            Ok((
                stream.clone(),
                events.context("cannot create a CUDA event")?,
            ))
        };
        let ranks = streams.iter().map(for_rank).collect::<Result<_>>()?;
        Ok(Self { ranks, stride })
    }

    /// Marks the start and the end of what `enqueue` puts on the streams of `ranks`.
    pub fn around(
        &self,
        iteration: usize,
        ranks: Range<usize>,
        enqueue: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let record = |index: usize| {
            let mut ranks = self.ranks[ranks.clone()].iter();
            ranks.try_for_each(|(stream, events)| events[index].record(stream))
        };
        let start = self.stride * iteration;
        if iteration == 0 || self.stride > 1 {
            record(start)?;
        }
        enqueue()?;
        Ok(record(start + 1)?)
    }

    /// How long each iteration took on each of `ranks`, which have finished.
    pub fn microseconds(&self, ranks: Range<usize>) -> Result<Vec<Vec<f64>>> {
        let between = |pair: &[CudaEvent]| Ok(f64::from(pair[0].elapsed_ms(&pair[1])?) * 1e3);
        let ranks = self.ranks[ranks].iter();
        ranks
            .map(|(_, events)| {
                events
                    .windows(2)
                    .step_by(self.stride)
                    .map(between)
                    .collect()
            })
            .collect()
    }
}
