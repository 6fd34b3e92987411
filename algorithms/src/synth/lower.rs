//! Writes trees as a schedule. Chunk c of the larger buffer follows tree c.

use foldhash::HashMap;

use super::growth::Tree;
use crate::ir::{Builder, Chunk, Collective, Refusal};
use crate::verify::Verified;

/// One chunk's way from a parent to its child.
#[derive(Clone, Copy)]
struct Transfer {
    chunk: u32,
    parent: u32,
    child: u32,
}

/// `trees` are sorted by root, and each of the `gpus` is the root of as many.
pub fn schedule(trees: &[Tree], collective: Collective, gpus: u32) -> Result<Verified, Refusal> {
    let mut by_depth = vec![Vec::new(); gpus as usize];
    for (chunk, tree) in (0..).zip(trees) {
        for (child, node) in tree.members().filter(|(_, node)| node.depth > 0) {
            let parent = node.parent;
            by_depth[node.depth as usize].push(Transfer {
                chunk,
                parent,
                child,
            });
        }
    }
    let rounds = Vec::from_iter(by_depth.into_iter().flat_map(rounds));
    let (chunks, mut builder) = (trees.len() as u32, Builder::new(gpus));
    let share = chunks / gpus;
    if collective == Collective::AllGather {
        for chunk in 0..chunks {
            let root = chunk / share;
            builder.copy(
                Chunk::input(root, chunk % share),
                Chunk::output(root, chunk),
            );
        }
    } else {
        let mut scratch = vec![0; gpus as usize];
        reduce(
            &mut builder,
            &rounds,
            chunks,
            |gpu, chunk| match collective {
                Collective::AllReduce => Chunk::output(gpu, chunk),
                _ if gpu == chunk / share => Chunk::output(gpu, chunk % share),
                _ => {
                    scratch[gpu as usize] += 1;
                    Chunk::scratch(gpu, scratch[gpu as usize] - 1)
                }
            },
        );
    }
    if collective != Collective::ReduceScatter {
        for transfers in &rounds {
            for &Transfer {
                chunk,
                parent,
                child,
            } in transfers
            {
                builder.copy(Chunk::output(parent, chunk), Chunk::output(child, chunk));
            }
            builder.end_round();
        }
    }
    builder.build("synthesized", collective, chunks)
}

/// Splits the transfers of one depth so that a pair has one in each round. The steps then need no long
/// FIFOs, which MSCCL's runtimes lack.
fn rounds(transfers: Vec<Transfer>) -> Vec<Vec<Transfer>> {
    let (mut rounds, mut counts) = (Vec::<Vec<_>>::new(), HashMap::<_, usize>::default());
    for transfer in transfers {
        let count = counts.entry((transfer.parent, transfer.child)).or_default();
        rounds.resize_with(rounds.len().max(*count + 1), Vec::new);
        rounds[*count].push(transfer);
        *count += 1;
    }
    rounds
}

/// Sums towards the roots. `place` is asked once for each GPU and chunk that has a sum.
fn reduce(
    builder: &mut Builder,
    rounds: &[Vec<Transfer>],
    chunks: u32,
    mut place: impl FnMut(u32, u32) -> Chunk,
) {
    let mut sums = vec![HashMap::<u32, Chunk>::default(); chunks as usize];
    for transfers in rounds.iter().rev() {
        for &Transfer {
            chunk,
            parent,
            child,
        } in transfers
        {
            let sums = &mut sums[chunk as usize];
            let [sent, local] =
                [child, parent].map(|gpu| *sums.get(&gpu).unwrap_or(&Chunk::input(gpu, chunk)));
            let sum = *sums.entry(parent).or_insert_with(|| place(parent, chunk));
            builder.add(sent, local, sum);
        }
        builder.end_round();
    }
}
