//! Proves a schedule by its symmetry, in a time that grows with the ranks and not with their pairs.
//!
//! An all-gather is a broadcast from each rank, a reduce-scatter a reduce to each, an all-to-all a
//! scatter from each, and an all-reduce one all-reduce for each rank's chunk. Call that rank the
//! *owner* of its *part*. One part is proved in full. The schedule is then defined as that part and
//! its images under all shifts of a [`Grid`]. An image only renames ranks, so it is right for its
//! owner, and each rank owns exactly one. No two write the same chunk, or wait for each other.
//!
//! A scatter sends each chunk along the route that a proved broadcast takes to the chunk's rank, and
//! a gather sends it back along that route.

use super::verify;
use crate::ir::dataflow::{Dataflow, Origin, Value, ValueId};
use crate::ir::{Buffer, Collective, Grid, Rank, Refusal, Schedule};

/// One owner's part of a schedule that is proved right. Only [`verify_part`] makes one.
#[derive(Clone, Debug)]
pub struct VerifiedPart {
    collective: Collective,
    grid: Grid,
    owner: Rank,
    dataflow: Dataflow,
}

impl VerifiedPart {
    /// What the whole schedule computes.
    pub fn collective(&self) -> Collective {
        self.collective
    }

    /// The grid whose shifts give the other parts. A gather and a scatter have no other.
    pub fn grid(&self) -> Option<&Grid> {
        (!self.collective.has_root()).then_some(&self.grid)
    }

    /// The rank that owns the part.
    pub fn owner(&self) -> Rank {
        self.owner
    }

    /// What the part computes. In a gather, only the owner's output has chunks.
    pub fn dataflow(&self) -> &Dataflow {
        &self.dataflow
    }

    /// The chunk of the whole schedule that `chunk` of `buffer` is in the part of `owner`.
    pub fn chunk_of(&self, owner: Rank, buffer: Buffer, chunk: u32) -> u32 {
        match (self.collective, buffer) {
            (Collective::AllReduce, _)
            | (Collective::ReduceScatter, Buffer::Input)
            | (Collective::AllGather | Collective::AllToAll, Buffer::Output) => owner.0,
            (Collective::AllToAll, _) => self.grid.shifted(Rank(chunk), (self.owner, owner)).0,
            _ => chunk,
        }
    }
}

/// Proves `part`, which has one chunk, and with it the `collective` that it gives on `grid`.
pub fn verify_part(
    part: Schedule,
    collective: Collective,
    grid: Grid,
) -> Result<VerifiedPart, Refusal> {
    let (kind, ranks) = (collective.part(), grid.ranks());
    if (Some(part.collective), part.ranks(), part.chunks) != (kind, ranks, 1) {
        let (found, its_ranks, chunks) = (part.collective, part.ranks(), part.chunks);
        let text = format!(
            "{found} of {chunks} chunks on {its_ranks} ranks is no part of {collective} on {ranks}"
        );
        return Err(Refusal::malformed(0, text));
    }
    let proof = verify(part)?.proof;
    if !proof.dataflow.idle_transfers.is_empty() {
        let text = "a part must not transfer chunks that reach no output";
        return Err(Refusal::malformed(0, text));
    }
    Ok(VerifiedPart {
        collective,
        grid,
        owner: proof.root.unwrap_or(Rank(0)),
        dataflow: match collective {
            Collective::Gather => along_routes(&proof.dataflow, Collective::Gather),
            Collective::Scatter | Collective::AllToAll => {
                along_routes(&proof.dataflow, Collective::Scatter)
            }
            _ => proof.dataflow,
        },
    })
}

/// The gather or the scatter that takes the routes of `broadcast`.
fn along_routes(broadcast: &Dataflow, collective: Collective) -> Dataflow {
    let ranks = broadcast.outputs.len();
    let (mut values, mut outputs) = (Vec::new(), vec![Vec::new(); ranks]);
    for (rank, output) in (0..).zip(&broadcast.outputs) {
        let sent = |id: &ValueId| broadcast.values[id.index()].origin.operands().next();
        let copies = std::iter::successors(output[0], sent);
        let mut route: Vec<_> = copies.map(|id| broadcast.values[id.index()].rank).collect();
        let mut origin = Origin::Input(0);
        if collective == Collective::Scatter {
            route.reverse();
            origin = Origin::Input(rank);
        }
        for (stop, &rank) in route.iter().enumerate() {
            let id = ValueId(values.len() as u32);
            values.push(Value { rank, origin });
            origin = Origin::Received(id);
            if stop + 1 == route.len() {
                outputs[rank.index()].push(Some(id));
            }
        }
    }
    Dataflow {
        collective,
        chunks: ranks as u32,
        values,
        outputs,
        idle_transfers: Vec::new(),
    }
}
