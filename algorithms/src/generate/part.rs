//! One owner's part of the built-ins that grow with the square of the ranks, for the proof by symmetry.
//!
//! A part is one span over the rows of a grid. Rows are nodes and columns are rails, so the shifts
//! of a part load all links of a kind alike.

use super::span::{Shape, Span};
use super::{Algorithm, ChannelPart, Nodes, Request, ring};
use crate::ir::{Builder, Collective, Grid, Rank, Schedule};

/// The most nodes over which a relayed chunk crosses the network only once. That takes a link to each.
const STAR_NODES: usize = 64;

impl Algorithm {
    /// The part of the request's root, or of rank 0. There is none if the whole schedule grows only
    /// with the ranks, or has no such symmetry.
    #[doc(hidden)]
    pub fn part(self, request: &Request, grid: &Grid) -> Option<Schedule> {
        let collective = request.collective;
        let kind = collective.part().filter(|_| self.serves(collective))?;
        let owner = Some(request.root).filter(|_| collective.has_root());
        let owner = Some(owner.unwrap_or(Rank(0))).filter(|it| it.index() < grid.ranks())?;
        let nodes = &Nodes::new(grid.rows_from(owner)).ok()?;
        let (span, rows) = (Span::new(owner.0), nodes.members().to_vec());
        let rail = |place| nodes.along_rail(0, place);
        let span = match (self, collective) {
            (Self::Tree | Self::OneShot, _) => return None,
            (Self::Ring, _) => {
                let shape = ring::shape(nodes);
                span.then(shape, [rail(0)]).then(shape, rows)
            }
            (Self::AllPairs, _) => span.then(Shape::Star, [rows.concat()]),
            (
                Self::Hierarchical,
                Collective::AllToAll | Collective::Gather | Collective::Scatter,
            ) => {
                let rails: Vec<_> = (0..rows[0].len()).map(rail).collect();
                let span = span.then(Shape::Star, [rows[0].clone()]);
                match rows.len() <= STAR_NODES {
                    true => span.then(Shape::Star, rails),
                    false => halving(span, &rails),
                }
            }
            (Self::Hierarchical, _) => halving(span, &[rail(0)]).then(Shape::Star, rows),
        };
        let (mut builder, ranks) = (Builder::new(nodes.ranks()), nodes.ranks());
        let channel = ChannelPart {
            nodes,
            ranks,
            root: owner.0,
            channel: 0,
            channels: 1,
            parts: 1,
        };
        match kind {
            Collective::AllReduce => span.all_reduce(&mut builder, channel, 0),
            Collective::Reduce => span.reduce(&mut builder, channel, 0),
            _ => span.broadcast(&mut builder, 0),
        }
        builder.end_channel();
        Some(builder.finish(format!("{self}_{collective}"), kind, 1))
    }
}

/// Goes on along each of `rails` by a binomial tree. All hops of a round have the same length, so
/// over all shifts a rank has only two peers for each round.
fn halving(span: Span, rails: &[Vec<u32>]) -> Span {
    let rounds = (0..rails[0].len().next_power_of_two().ilog2()).rev();
    rounds.fold(span, |span, round| {
        let halves = rails.iter().flat_map(|rail| rail.chunks(2 << round));
        let firsts = |ranks: &[u32]| ranks.iter().step_by(1 << round).copied().collect();
        span.then(Shape::Star, halves.map(firsts))
    })
}
