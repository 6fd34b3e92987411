//! Which ranks share a node, and in what order a ring should visit them.

use super::GenerateError;
use crate::ir::limits;

/// The ranks of each node. A ring takes the nodes in order, and each node's ranks in order. Ranks in
/// the same place of their nodes are taken to have network devices on the same rail.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Nodes {
    members: Vec<Vec<u32>>,
    /// All members, node after node.
    ring: Vec<u32>,
    /// For each rank, its index in `ring`.
    indices: Vec<u32>,
    /// For each rank, its node and its place there.
    homes: Vec<(usize, usize)>,
}

impl Nodes {
    /// Nodes with these ranks. No node may be empty, and each rank from 0 up must come once.
    pub fn new(members: Vec<Vec<u32>>) -> Result<Self, GenerateError> {
        let mut ranks = members.concat();
        ranks.sort_unstable();
        let is_each_once = (0..).zip(&ranks).all(|(expected, &rank)| rank == expected);
        match is_each_once && !members.is_empty() && !members.iter().any(Vec::is_empty) {
            true => Ok(Self::of(members)),
            false => Err(GenerateError::BadNodes),
        }
    }

    /// Ranks numbered node by node. The last node has fewer if `per_node` does not divide `ranks`.
    pub fn consecutive(ranks: u32, per_node: u32) -> Result<Self, GenerateError> {
        if per_node == 0 || ranks as usize > limits::RANKS {
            return Err(GenerateError::BadNodes);
        }
        let all: Vec<_> = (0..ranks).collect();
        Self::new(all.chunks(per_node as usize).map(Vec::from).collect())
    }

    fn of(members: Vec<Vec<u32>>) -> Self {
        let ring = members.concat();
        let (mut indices, mut homes) = (vec![0; ring.len()], vec![(0, 0); ring.len()]);
        for (index, &rank) in (0..).zip(&ring) {
            indices[rank as usize] = index;
        }
        for (node, ranks) in members.iter().enumerate() {
            for (place, &rank) in ranks.iter().enumerate() {
                homes[rank as usize] = (node, place);
            }
        }
        Self {
            members,
            ring,
            indices,
            homes,
        }
    }

    /// The ranks of each node.
    pub fn members(&self) -> &[Vec<u32>] {
        &self.members
    }

    /// How many ranks there are.
    pub fn ranks(&self) -> u32 {
        self.ring.len() as u32
    }

    /// Whether there are several nodes, and some node has several ranks.
    #[doc(hidden)]
    pub fn have_two_levels(&self) -> bool {
        (2..self.ring.len()).contains(&self.members.len())
    }

    pub(crate) fn count(&self) -> usize {
        self.members.len()
    }

    /// The ranks of the largest node.
    #[doc(hidden)]
    pub fn most_ranks(&self) -> usize {
        self.members.iter().map(Vec::len).fold(1, usize::max)
    }

    /// A rank's node, and its place there.
    pub(crate) fn home(&self, rank: u32) -> (usize, usize) {
        self.homes[rank as usize]
    }

    /// The ranks of `node`. Here and below, nodes and places are counted cyclically.
    pub(crate) fn ranks_of(&self, node: usize) -> &[u32] {
        &self.members[node % self.count()]
    }

    pub(crate) fn at(&self, node: usize, place: usize) -> u32 {
        let ranks = self.ranks_of(node);
        ranks[place % ranks.len()]
    }

    /// The ranks of `node`, from `place` on.
    pub(crate) fn round_node(&self, node: usize, place: usize) -> Vec<u32> {
        let places = place..place + self.ranks_of(node).len();
        places.map(|place| self.at(node, place)).collect()
    }

    /// The rank in `place` of each node, from `node` on.
    pub(crate) fn along_rail(&self, node: usize, place: usize) -> Vec<u32> {
        let nodes = node..node + self.count();
        nodes.map(|node| self.at(node, place)).collect()
    }

    pub(super) fn after(&self, rank: u32, distance: u32) -> u32 {
        self.ring[(self.indices[rank as usize] + distance) as usize % self.ring.len()]
    }

    /// The same cyclic orders and rails, begun at `root`.
    pub(super) fn rooted_at(&self, root: u32) -> Self {
        let (first, place) = self.home(root);
        let nodes = first..first + self.count();
        Self::of(nodes.map(|node| self.round_node(node, place)).collect())
    }
}
