//! Finds a short round trip through a node's GPUs.

/// Stops that the search may try. That is enough for any 8 GPUs, and its first tour, which always
/// takes the nearest, is already the best one in a PCI tree.
const BUDGET: u32 = 20_000;

/// An order of the stops between which `lengths` are given. It is their own order unless a shorter
/// round trip is found, and the way from its last stop back to its first is a longest one.
pub(super) fn shortest(lengths: &[Vec<u32>]) -> Vec<usize> {
    let count = lengths.len();
    let length = |tour: &[usize], leg: usize| lengths[tour[leg]][tour[(leg + 1) % count]];
    let given: Vec<_> = (0..count).collect();
    let others = (0..count).flat_map(|a| (0..a).map(move |b| lengths[a][b]));
    let mut search = TourSearch {
        lengths,
        shortest_leg: others.min().unwrap_or(0),
        best_length: (0..count).map(|leg| length(&given, leg)).sum(),
        best: given,
        budget: BUDGET,
    };
    search.extend(&mut vec![0], 0);
    let mut tour = search.best;
    let longest = (0..count).max_by_key(|&leg| length(&tour, leg));
    tour.rotate_left(longest.map_or(0, |leg| (leg + 1) % count));
    tour
}

struct TourSearch<'a> {
    lengths: &'a [Vec<u32>],
    shortest_leg: u32,
    best: Vec<usize>,
    best_length: u32,
    budget: u32,
}

impl TourSearch<'_> {
    fn extend(&mut self, path: &mut Vec<usize>, length: u32) {
        let (count, from) = (self.lengths.len(), &self.lengths[path[path.len() - 1]]);
        let legs_left = (count + 1 - path.len()) as u32;
        if self.budget == 0 || length + legs_left * self.shortest_leg >= self.best_length {
            return;
        }
        self.budget -= 1;
        if path.len() == count && length + from[0] < self.best_length {
            (self.best, self.best_length) = (path.clone(), length + from[0]);
        }
        let mut is_visited = vec![false; count];
        path.iter().for_each(|&stop| is_visited[stop] = true);
        let mut unvisited: Vec<_> = (0..count).filter(|&stop| !is_visited[stop]).collect();
        unvisited.sort_by_key(|&stop| from[stop]);
        for stop in unvisited {
            path.push(stop);
            self.extend(path, length + from[stop]);
            path.pop();
        }
    }
}
