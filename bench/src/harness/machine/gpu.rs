//! Ranks on GPUs: a stream and two allocations for each.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use oxccl::Settings;
use oxccl::cudarc::driver::{result, sys};

use super::devices::{Allocator, Gpus, RankBuffers};
use super::tiler::Tiler;
use crate::harness::case::FILLER;
use crate::harness::check::{Difference, Trial};

pub struct GpuMachine {
    pub gpus: Gpus,
    pub memory: RankBuffers,
    tilers: Vec<Tiler>,
    timeout: Duration,
}

impl GpuMachine {
    pub fn new(
        gpus: Gpus,
        bytes: usize,
        allocate: Allocator,
        null_stream: bool,
        settings: &Settings,
    ) -> Result<Self> {
        // Allocations are whole pages, which NCCL's windows need.
        let bytes = bytes.next_multiple_of(2 << 20);
        let (mut streams, mut allocations) = (Vec::new(), Vec::new());
        for (rank, context) in gpus.contexts().iter().enumerate() {
            context.bind_to_thread()?;
            let stream = match null_stream {
                true => context.default_stream(),
                false => context.new_stream()?,
            };
            let allocation = || -> Result<u64> {
                let address = allocate(context, bytes)
                    .with_context(|| format!("cannot allocate {bytes} bytes for rank {rank}"))?;
                // SAFETY: the range is the allocation.
                unsafe { result::memset_d8_async(address, FILLER, bytes, stream.cu_stream()) }?;
                Ok(address)
            };
            allocations.push([allocation()?, allocation()?]);
            stream.synchronize()?;
            streams.push(stream);
        }
        let tilers = gpus.all.iter().zip(&streams);
        let tilers = tilers.map(|(gpu, stream)| Tiler::new(gpu, stream.clone(), settings));
        Ok(Self {
            tilers: tilers.collect::<Result<_>>()?,
            gpus,
            memory: RankBuffers {
                streams,
                allocations,
                bytes,
            },
            // The kernels' own timeout comes first, since its error says what they waited for.
            timeout: settings.timeout.saturating_add(Duration::from_secs(1)),
        })
    }

    /// Polls until the streams of `ranks` are idle, `status` fails or the deadline passes.
    pub fn wait(&self, ranks: Range<usize>, mut status: impl FnMut() -> Result<()>) -> Result<()> {
        let start = Instant::now();
        for local in ranks {
            let (rank, stream) = (self.gpus.first_rank + local, self.memory.stream(local));
            stream.context().bind_to_thread()?;
            loop {
                // SAFETY: the stream is alive.
                match unsafe { sys::cuStreamQuery(stream.cu_stream()) } {
                    sys::CUresult::CUDA_ERROR_NOT_READY => status()?,
                    done => {
                        break done
                            .result()
                            .with_context(|| format!("rank {rank} failed"))?;
                    }
                }
                ensure!(
                    start.elapsed() < self.timeout,
                    "timeout: rank {rank} has not finished after {:?}; -T sets the deadline",
                    self.timeout
                );
            }
        }
        status()
    }

    pub fn fill(&self, trial: &Trial) -> Result<()> {
        self.tilers
            .iter()
            .try_for_each(|tiler| tiler.fill(&self.memory, trial))
    }

    pub fn compare(&self, trial: &Trial) -> Result<Vec<Difference>> {
        let mut differences = Vec::new();
        for tiler in &self.tilers {
            differences.extend(tiler.compare(&self.memory, trial)?);
        }
        Ok(differences)
    }
}
