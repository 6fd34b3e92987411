//! Fills and compares buffers on a GPU, so that no buffer crosses the bus.

use std::sync::Arc;

use anyhow::{Context, Result};
use oxccl::Settings;
use oxccl::cudarc::driver::{
    CudaFunction, CudaSlice, CudaStream, DevicePtr, DeviceRepr, LaunchConfig, PushKernelArg, result,
};
use oxccl::cudarc::nvrtc::Ptx;

use super::devices::{OpenGpu, RankBuffers};
use crate::harness::check::{Difference, Stretch, Trial};

const SOURCE: &str = include_str!("tile.cu");
const THREADS: usize = 256;
const MAX_BLOCKS: usize = 4096;

/// `Stretch` in `tile.cu`.
#[repr(C)]
#[derive(Clone, Copy)]
struct TileRegion {
    buffer: u64,
    len: u64,
    width: u64,
    table: u64,
    period: u64,
    phase: u64,
    flip: u64,
    tolerance: u64,
    tally: u64,
}

// SAFETY: plain words, laid out as the kernel's parameter.
unsafe impl DeviceRepr for TileRegion {}

/// Runs `tile.cu` for all ranks of one GPU, while they are idle.
pub struct Tiler {
    ordinal: usize,
    stream: Arc<CudaStream>,
    kernel: CudaFunction,
}

impl Tiler {
    pub fn new(gpu: &OpenGpu, stream: Arc<CudaStream>, settings: &Settings) -> Result<Self> {
        let cubin = settings.compiler().cubin(SOURCE, gpu.sm)?;
        let module = gpu.context.load_module(Ptx::from_binary(cubin));
        let kernel = module.and_then(|module| module.load_function("tile"));
        Ok(Self {
            ordinal: gpu.context.ordinal(),
            stream,
            kernel: kernel.context("cannot load the kernel that checks results")?,
        })
    }

    pub fn fill(&self, memory: &RankBuffers, trial: &Trial) -> Result<()> {
        let tables = self.stream.clone_htod(&trial.tables)?;
        for region in trial
            .fills
            .iter()
            .filter(|region| self.owns(memory, region))
        {
            self.launch(self.arguments(memory, trial, &tables, region))?;
        }
        Ok(self.stream.synchronize()?)
    }

    pub fn compare(&self, memory: &RankBuffers, trial: &Trial) -> Result<Vec<Difference>> {
        let tables = self.stream.clone_htod(&trial.tables)?;
        let tallies = self
            .stream
            .alloc_zeros::<u64>(2 * trial.expectations.len())?;
        for (index, expected) in trial.expectations.iter().enumerate() {
            if self.owns(memory, &expected.region) {
                self.launch(TileRegion {
                    tolerance: expected.tolerance,
                    tally: self.address(&tallies, 2 * index),
                    ..self.arguments(memory, trial, &tables, &expected.region)
                })?;
            }
        }
        let tallies = self.stream.clone_dtoh(&tallies)?;
        self.stream.synchronize()?;

        let width = trial.data_type.size();
        let mut differences = Vec::new();
        for (expectation, tally) in tallies.chunks(2).enumerate() {
            let (wrong, first) = (tally[0], !tally[1] as usize);
            if wrong > 0 {
                let at = trial.expectations[expectation].region.start.plus(first);
                let mut bytes = [0u8; 8];
                // SAFETY: the kernel has just read this element.
                unsafe {
                    result::memcpy_dtoh_sync(&mut bytes[..width], memory.address(at, width))
                }?;
                differences.push(Difference {
                    expectation,
                    wrong,
                    first,
                    actual: u64::from_le_bytes(bytes),
                });
            }
        }
        Ok(differences)
    }

    fn owns(&self, memory: &RankBuffers, region: &Stretch) -> bool {
        memory.stream(region.start.rank).context().ordinal() == self.ordinal
    }

    fn address(&self, words: &CudaSlice<u64>, index: usize) -> u64 {
        words.device_ptr(&self.stream).0 + 8 * index as u64
    }

    fn arguments(
        &self,
        memory: &RankBuffers,
        trial: &Trial,
        tables: &CudaSlice<u64>,
        region: &Stretch,
    ) -> TileRegion {
        let width = trial.data_type.size();
        TileRegion {
            buffer: memory.address(region.start, width),
            len: region.len as u64,
            width: width as u64,
            table: self.address(tables, region.tiling.start),
            period: region.tiling.period as u64,
            phase: region.tiling.phase as u64,
            flip: region.tiling.flip,
            tolerance: 0,
            tally: 0,
        }
    }

    fn launch(&self, arguments: TileRegion) -> Result<()> {
        let blocks = (arguments.len as usize).div_ceil(THREADS).min(MAX_BLOCKS);
        let config = LaunchConfig {
            grid_dim: (blocks as u32, 1, 1),
            block_dim: (THREADS as u32, 1, 1),
            shared_mem_bytes: 0,
        };
        let mut launch = self.stream.launch_builder(&self.kernel);
        // SAFETY: regions lie inside the allocations, and the tables are freed in stream order.
        unsafe { launch.arg(&arguments).launch(config) }?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs NVRTC"]
    fn nvrtc_compiles_the_kernel() {
        let settings = Settings::from_env().unwrap();
        for sm in [80, 90] {
            let ptx = settings.compiler().ptx(SOURCE, sm).unwrap();
            let parameter = format!("tile_param_0[{}]", size_of::<TileRegion>());
            assert!(ptx.contains(&parameter), "{ptx}");
        }
    }
}
