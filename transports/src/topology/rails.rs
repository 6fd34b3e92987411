//! Which pairs of ranks are on different rails.

/// The ranks' rails. Those in the same place of their nodes share one.
#[derive(Clone, Debug)]
pub struct Rails {
    /// For each rank, its node, its place there, and how many ranks that node has.
    places: Vec<[usize; 3]>,
}

impl Rails {
    /// The rails of `nodes`, as [`Topology::nodes`](super::Topology::nodes) gives them.
    pub fn of(nodes: &[Vec<u32>]) -> Self {
        let mut places = vec![[0; 3]; nodes.iter().map(Vec::len).sum()];
        for (node, ranks) in nodes.iter().enumerate() {
            for (place, &rank) in ranks.iter().enumerate() {
                places[rank as usize] = [node, place, ranks.len()];
            }
        }
        Self { places }
    }

    /// Whether two ranks share neither a node nor a rail. The ranks of a smaller node take turns on
    /// the further rails of a larger one.
    pub fn are_crossed_by(&self, a: usize, b: usize) -> bool {
        let ([a_node, a_place, a_ranks], [b_node, b_place, b_ranks]) =
            (self.places[a], self.places[b]);
        let rails = a_ranks.min(b_ranks);
        a_node != b_node && a_place % rails != b_place % rails
    }
}
