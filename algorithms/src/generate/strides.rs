//! Shallow routes from one node to all others, on which a rank has only two network links.
//!
//! Each rail joins the nodes that are one *stride* apart, and the rails have different strides. A
//! part that has reached a node goes to all its ranks, so it can go on along any rail. Each direction
//! of a rail is a *lane*. There is a part for each lane, and each lane into a node carries one part.

/// The most nodes. With more, the strides are too short for few rounds.
pub const MOST_NODES: usize = 16;
/// The lanes of a rail.
pub const LANES: usize = 2;

/// One part's way from one node to another.
#[derive(Clone, Copy)]
pub struct Crossing {
    pub part: usize,
    pub rail: usize,
    pub from: usize,
    pub to: usize,
}

/// The crossings of each round. In the first, each part leaves node 0 on the lane of its number.
pub fn rounds(nodes: usize, parts: usize) -> Vec<Vec<Crossing>> {
    // Half the way round is no stride, since both lanes would share a link.
    let strides = ((nodes - 1) / 2).max(1);
    // The greedy choice can leave a long tail, depending on which rail has which stride.
    let tries = (0..strides).map(|first| greedy(nodes, parts, |rail| (first + rail) % strides + 1));
    tries.min_by_key(Vec::len).expect("there is a stride")
}

/// The rounds in which each free lane takes a part as soon as it can, given each rail's `stride`.
fn greedy(nodes: usize, parts: usize, stride: impl Fn(usize) -> usize) -> Vec<Vec<Crossing>> {
    let sender = |to: usize, lane: usize| match (lane % LANES, stride(lane / LANES)) {
        (0, stride) => (to + nodes - stride) % nodes,
        (_, stride) => (to + stride) % nodes,
    };
    // For each part, a bit for each node that has it.
    let mut holders = vec![1u32; parts];
    let (mut carried, mut most_carried) = (vec![vec![0; parts]; nodes], 1);
    let mut rounds = Vec::new();
    while holders.iter().any(|it| (it.count_ones() as usize) < nodes) {
        let (before, mut round) = (holders.clone(), Vec::new());
        for (to, lane) in (1..nodes).flat_map(|to| (0..parts).map(move |lane| (to, lane))) {
            let from = sender(to, lane);
            let offered = match from {
                _ if carried[to][lane] >= most_carried => continue,
                0 => lane..lane + 1,
                _ => 0..parts,
            };
            let wanted = offered.filter(|&it| before[it] >> from & !holders[it] >> to & 1 == 1);
            // The rarest part is the one that would otherwise be last.
            if let Some(part) = wanted.min_by_key(|&it| holders[it].count_ones()) {
                holders[part] |= 1 << to;
                carried[to][lane] += 1;
                let rail = lane / LANES;
                round.push(Crossing {
                    part,
                    rail,
                    from,
                    to,
                });
            }
        }
        // If the free lanes lead to no node that has a missing part, another lane must carry two.
        most_carried += usize::from(round.is_empty());
        rounds.push(round);
    }
    rounds
}
