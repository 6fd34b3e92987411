//! Prints an all-reduce by recursive halving and doubling, for a number of ranks that is a power
//! of two: `cargo run --example halving_doubling 8 > halving.xml`.

use oxccl_algorithms::{Builder, Chunk, Collective, Refusal, Verified, xml};

/// In each round a rank pairs with one at half the distance of the round before, and sums half as
/// many chunks, until it has one complete sum. The sums then go back the same way.
pub fn halving_doubling(ranks: u32) -> Result<Verified, Refusal> {
    let distances = (0..ranks.max(1).ilog2()).map(|round| 1 << round);
    // Each rank with each chunk that it keeps when its partner is this far away.
    let kept =
        |far: u32| (0..ranks).flat_map(move |r| (0..far).map(move |c| (r, r / far * far + c)));
    let mut builder = Builder::new(ranks);
    let mut sum: fn(u32, u32) -> Chunk = Chunk::input;
    for far in distances.clone().rev() {
        for (rank, chunk) in kept(far) {
            builder.add(
                sum(rank ^ far, chunk),
                sum(rank, chunk),
                Chunk::output(rank, chunk),
            );
        }
        builder.end_round();
        sum = Chunk::output;
    }
    for far in distances {
        for (rank, chunk) in kept(far) {
            builder.copy(Chunk::output(rank, chunk), Chunk::output(rank ^ far, chunk));
        }
        builder.end_round();
    }
    builder.build("halving_doubling", Collective::AllReduce, ranks)
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let ranks = std::env::args().nth(1).map_or(Ok(8), |word| word.parse())?;
    let verified = halving_doubling(ranks).map_err(|refusal| refusal.to_string())?;
    print!("{}", xml::write(verified.schedule()));
    Ok(())
}
