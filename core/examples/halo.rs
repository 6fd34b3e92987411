//! A halo exchange: each rank owns a stretch of a periodic line, and needs a few cells of the
//! stretches on both sides.
//!
//!     cargo run --release --example halo

use oxccl::cudarc::driver::CudaContext;
use oxccl::{Communicator, Exchange, Settings};

const RANKS: usize = 4;
/// The cells that a rank owns, and those that it borrows on each side.
const OWNED: usize = 1000;
const HALO: usize = 8;

/// The cells around a rank's stretch. Each holds its position on the line.
fn with_halos(rank: usize) -> Vec<f32> {
    let line = RANKS * OWNED;
    let first = line + rank * OWNED - HALO;
    (first..first + OWNED + 2 * HALO)
        .map(|cell| (cell % line) as f32)
        .collect()
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let gpus = oxccl::gpu_count()?.max(1);
    let contexts = (0..RANKS)
        .map(|rank| CudaContext::new(rank % gpus))
        .collect::<Result<Vec<_>, _>>()?;
    let communicators = Communicator::on_gpus(&contexts, &Settings::from_env()?)?;

    let mut ranks = Vec::new();
    for (communicator, context) in communicators.into_iter().zip(&contexts) {
        let stream = context.new_stream()?;
        let owned = stream.clone_htod(&with_halos(communicator.rank())[HALO..][..OWNED])?;
        let halos = [stream.alloc_zeros::<f32>(HALO)?, stream.alloc_zeros(HALO)?];
        ranks.push((communicator, stream, owned, halos));
    }

    for (communicator, stream, owned, [left_halo, right_halo]) in &mut ranks {
        let rank = communicator.rank();
        let (left, right) = ((rank + RANKS - 1) % RANKS, (rank + 1) % RANKS);
        let mut group = [
            Exchange::Send(owned.slice(..HALO), left),
            Exchange::Send(owned.slice(OWNED - HALO..), right),
            Exchange::Recv(right_halo.as_view_mut(), right),
            Exchange::Recv(left_halo.as_view_mut(), left),
        ];
        communicator.exchange(&mut group, stream)?;
    }

    for (communicator, stream, owned, [left_halo, right_halo]) in &mut ranks {
        communicator.synchronize()?;
        let rank = communicator.rank();
        let mut cells = Vec::new();
        for part in [left_halo, owned, right_halo] {
            cells.extend(stream.clone_dtoh(part)?);
        }
        if cells != with_halos(rank) {
            return Err(format!("rank {rank} has wrong halos").into());
        }
        println!(
            "rank {rank} sees cells {} to {}",
            cells[0],
            cells[cells.len() - 1]
        );
    }
    Ok(())
}
