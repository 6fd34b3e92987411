//! Ranks on the CPU: two allocations for each.

use std::fs;

use anyhow::{Context, Result};

use crate::harness::case::{FILLER, Position};
use crate::harness::check::{Difference, Stretch, Trial};

/// Half of the memory that the system can spare.
pub fn room() -> Result<usize> {
    let text = fs::read_to_string("/proc/meminfo").context("cannot read /proc/meminfo")?;
    let line = text
        .lines()
        .find_map(|line| line.strip_prefix("MemAvailable:"));
    let kibibytes = line.and_then(|line| line.split_whitespace().next()?.parse::<usize>().ok());
    Ok(kibibytes.context("/proc/meminfo does not give MemAvailable")? * 512)
}

pub struct CpuMachine {
    /// Indexed by rank, then by side.
    allocations: Vec<[Vec<u8>; 2]>,
}

impl CpuMachine {
    pub fn new(ranks: usize, bytes: usize) -> Result<Self> {
        let allocate = || -> Result<_> {
            let mut allocation = Vec::new();
            allocation
                .try_reserve_exact(bytes)
                .with_context(|| format!("cannot allocate {bytes} bytes"))?;
            allocation.resize(bytes, FILLER);
            Ok(allocation)
        };
        let allocations = (0..ranks).map(|_| Ok([allocate()?, allocate()?]));
        Ok(Self {
            allocations: allocations.collect::<Result<_>>()?,
        })
    }

    pub fn address(&mut self, at: Position, width: usize) -> u64 {
        let start = self.allocations[at.rank][at.side as usize].as_mut_ptr();
        (start.expose_provenance() + at.element * width) as u64
    }

    pub fn bytes(&mut self, at: Position, elements: usize, width: usize) -> &mut [u8] {
        let range = at.element * width..(at.element + elements) * width;
        &mut self.allocations[at.rank][at.side as usize][range]
    }

    pub fn fill(&mut self, trial: &Trial) {
        for region in &trial.fills {
            let tile = tile(trial, region);
            let bytes = self.bytes(region.start, region.len, trial.data_type.size());
            for piece in bytes.chunks_mut(tile.len()) {
                piece.copy_from_slice(&tile[..piece.len()]);
            }
        }
    }

    pub fn compare(&mut self, trial: &Trial) -> Vec<Difference> {
        let width = trial.data_type.size();
        let mut differences = Vec::new();
        for (expectation, expected) in trial.expectations.iter().enumerate() {
            let region = &expected.region;
            let tile = tile(trial, region);
            let pieces = self
                .bytes(region.start, region.len, width)
                .chunks(tile.len());
            let suspects = pieces
                .enumerate()
                .filter(|(_, piece)| !tile.starts_with(piece));
            let mut wrong = suspects
                .flat_map(|(nth, piece)| (nth * tile.len() / width..).zip(piece.chunks(width)))
                .map(|(index, bytes)| (index, little_endian(bytes)))
                .filter(|&(index, actual)| {
                    actual.abs_diff(trial.element(region.tiling, index)) > expected.tolerance
                });
            if let Some((first, actual)) = wrong.next() {
                differences.push(Difference {
                    expectation,
                    wrong: 1 + wrong.count() as u64,
                    first,
                    actual,
                });
            }
        }
        differences
    }
}

/// The bytes of a region's first period.
fn tile(trial: &Trial, region: &Stretch) -> Vec<u8> {
    let elements = 0..region.len.min(region.tiling.period);
    elements
        .map(|index| trial.element(region.tiling, index).to_le_bytes())
        .flat_map(|bytes| bytes.into_iter().take(trial.data_type.size()))
        .collect()
}

fn little_endian(bytes: &[u8]) -> u64 {
    bytes
        .iter()
        .rfold(0, |word, &byte| word << 8 | u64::from(byte))
}
