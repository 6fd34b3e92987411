//! Which ranks share a node, and in what order a ring should visit them.

use super::GenerateError;
use crate::ir::limits;

/// The ranks of each node. A ring takes the nodes in order, and each node's ranks in order.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Nodes {
    members: Vec<Vec<u32>>,
    /// All members, node after node.
    ring: Vec<u32>,
    /// For each rank, its place in `ring`.
    places: Vec<u32>,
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
        let mut places = vec![0; ring.len()];
        for (place, &rank) in (0..).zip(&ring) {
            places[rank as usize] = place;
        }
        Self {
            members,
            ring,
            places,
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

    pub(super) fn place(&self, rank: u32) -> usize {
        self.places[rank as usize] as usize
    }

    pub(super) fn after(&self, rank: u32, distance: u32) -> u32 {
        self.ring[(self.place(rank) + distance as usize) % self.ring.len()]
    }

    /// The same cyclic orders, begun at node `node` and at place `index` within each node.
    pub(super) fn turned(&self, node: usize, index: usize) -> Self {
        let mut members = self.members.clone();
        members.rotate_left(node % self.members.len());
        for ranks in &mut members {
            let first = index % ranks.len();
            ranks.rotate_left(first);
        }
        Self::of(members)
    }

    /// The same cyclic orders, begun at `root`.
    pub(super) fn rooted_at(&self, root: u32) -> Self {
        let (mut node, mut index) = (0, self.place(root));
        while index >= self.members[node].len() {
            index -= self.members[node].len();
            node += 1;
        }
        self.turned(node, index)
    }
}
