//! What is proved by symmetry passes the full verifier, once it is written out.

use oxccl_algorithms::dataflow::Origin;
use oxccl_algorithms::tools::{Grid, VerifiedPart, verify_part};
use oxccl_algorithms::{Algorithm, Buffer, Builder, Chunk, Collective, Rank, Request, Schedule};
use oxccl_algorithms::{Refusal, Verified, xml};
use proptest::prelude::*;
use proptest::sample::{Index, select};

use crate::fixture::seeded;

/// The schedule that `part` stands for, through the full verifier.
fn written_out(part: &VerifiedPart, ranks: u32) -> Result<Verified, Refusal> {
    let (flow, collective) = (part.dataflow(), part.collective());
    let owners = match part.grid() {
        Some(_) => (0..ranks).map(Rank).collect(),
        None => vec![part.owner()],
    };
    let (mut builder, mut stores) = (Builder::new(ranks), Vec::new());
    let mut scratch = vec![0; ranks as usize];
    for owner in owners {
        let shift = (part.owner(), owner);
        let image = |rank| part.grid().map_or(rank, |it| it.shifted(rank, shift)).0;
        let mut held: Vec<Chunk> = Vec::new();
        for value in &flow.values {
            let rank = image(value.rank);
            let place = Chunk::scratch(rank, scratch[rank as usize]);
            scratch[rank as usize] += 1;
            match value.origin {
                Origin::Input(chunk) => {
                    let chunk = part.chunk_of(owner, Buffer::Input, chunk);
                    builder.copy(Chunk::input(rank, chunk), place);
                }
                Origin::Received(sent) => builder.copy(held[sent.index()], place),
                Origin::Sum(a, b) => builder.add(held[a.index()], held[b.index()], place),
                other => panic!("{other:?} reaches an output"),
            }
            builder.end_round();
            held.push(place);
        }
        for (rank, output) in (0..).map(Rank).zip(&flow.outputs) {
            for (chunk, value) in (0..).zip(output) {
                let place = Chunk::output(image(rank), part.chunk_of(owner, Buffer::Output, chunk));
                stores.extend(value.map(|value| (held[value.index()], place)));
            }
        }
    }
    for (value, place) in stores {
        builder.copy(value, place);
    }
    builder.build("whole", collective, ranks)
}

/// Nodes of these sizes, whose ranks are out of order.
fn grid_of(sizes: &[u32]) -> Grid {
    let all: u32 = sizes.iter().sum();
    let mut ranks = (0..all)
        .filter(|it| it % 2 == 1)
        .chain((0..all).step_by(2).rev());
    let node = |&size: &u32| ranks.by_ref().take(size as usize).collect();
    Grid::new(&sizes.iter().map(node).collect::<Vec<_>>()).unwrap()
}

fn parts(grid: &Grid) -> Vec<(Request, Schedule)> {
    let pairs = Algorithm::ALL.map(|algorithm| Collective::ALL.map(|it| (algorithm, it)));
    let part = |(algorithm, collective): (Algorithm, _)| {
        let ranks = grid.ranks() as u32;
        let request = Request::new(collective, ranks).with_root(Rank(ranks / 2));
        Some((request, algorithm.part(&request, grid)?))
    };
    pairs.into_iter().flatten().filter_map(part).collect()
}

#[test]
fn the_built_ins_parts_give_right_schedules_on_equal_and_unequal_nodes() {
    for sizes in [
        &[1][..],
        &[1; 5],
        &[3; 2],
        &[4; 3],
        &[4, 2, 6],
        &[3, 2],
        &[1; 67],
    ] {
        let grid = grid_of(sizes);
        let parts = parts(&grid);
        assert_eq!(parts.len(), 15);
        for (request, part) in parts {
            let name = format!("{} on {sizes:?}", part.name);
            let part = verify_part(part, request.collective, grid.clone()).expect(&name);
            let whole = written_out(&part, request.ranks).expect(&name);
            let root = Some(request.root).filter(|_| request.collective.has_root());
            assert_eq!(whole.root(), root, "{name}");
            assert!(whole.schedule().out_of_place, "{name}");
        }
    }
}

#[test]
fn a_part_proves_only_the_collectives_and_ranks_that_it_is_a_part_of() {
    let grid = grid_of(&[2, 2]);
    for (_, part) in parts(&grid) {
        for collective in Collective::ALL {
            let proved = verify_part(part.clone(), collective, grid.clone());
            assert!(proved.is_err() || written_out(&proved.unwrap(), 4).is_ok());
            assert!(verify_part(part.clone(), collective, grid_of(&[2; 3])).is_err());
        }
    }
    let two_chunks = Request::new(Collective::Broadcast, 4).with_channels(2);
    let two_chunks = Algorithm::Ring.generate(&two_chunks).unwrap();
    assert!(verify_part(two_chunks, Collective::AllGather, grid).is_err());
    for nodes in [&[][..], &[vec![]], &[vec![0, 0]], &[vec![0], vec![2]]] {
        assert_eq!(Grid::new(nodes), None);
    }
}

const VALUES: [&str; 16] = [
    "-1", "0", "1", "2", "3", "5", "i", "o", "s", "r", "rrc", "rcs", "re", "cpy", "nop", "reduce",
];

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn a_damaged_part_is_refused_or_still_gives_a_right_schedule(
        which in any::<Index>(),
        changes in prop::collection::vec((any::<Index>(), select(&VALUES[..])), 1..3),
    ) {
        let grid = grid_of(&[2; 3]);
        let parts = parts(&grid);
        let (request, part) = which.get(&parts);
        let text = xml::write(part);
        let mut pieces: Vec<_> = text.split('"').collect();
        for (index, value) in changes {
            let attribute = index.index(pieces.len() / 2);
            pieces[2 * attribute + 1] = value;
        }
        if let Ok(mutant) = xml::read(&pieces.join("\""))
            && let Ok(proved) = verify_part(mutant, request.collective, grid)
        {
            written_out(&proved, request.ranks)?;
        }
    }
}
