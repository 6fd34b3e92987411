//! The ranks as rows of equal length, and the shifts that map them onto each other.

use crate::ir::Rank;

/// All ranks, in rows that each lie within one node. Equal nodes are one row each.
///
/// A *shift* moves each rank by the same number of rows and of columns, counted cyclically. So it is
/// one to one, and exactly one shift takes a given rank to another.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Grid {
    /// The ranks, row after row.
    order: Vec<u32>,
    /// For each rank, its index in `order`.
    indices: Vec<usize>,
    width: usize,
}

impl Grid {
    /// The widest grid for `nodes`, if they have each rank from 0 up once.
    pub fn new(nodes: &[Vec<u32>]) -> Option<Self> {
        let divides_all = |width: &usize| nodes.iter().all(|it| it.len().is_multiple_of(*width));
        let width = (1..=nodes.first()?.len()).rfind(divides_all)?;
        let order = nodes.concat();
        let mut indices = vec![None; order.len()];
        for (index, &rank) in order.iter().enumerate() {
            *indices.get_mut(rank as usize)? = Some(index);
        }
        Some(Self {
            indices: indices.into_iter().collect::<Option<_>>()?,
            order,
            width,
        })
    }

    /// How many ranks there are.
    pub fn ranks(&self) -> usize {
        self.order.len()
    }

    /// Where `rank` goes in the shift that takes `from` to `to`.
    pub fn shifted(&self, rank: Rank, (from, to): (Rank, Rank)) -> Rank {
        let [rank, from, to] = [rank, from, to].map(|it| self.indices[it.index()]);
        let (width, height) = (self.width, self.ranks() / self.width);
        let row = (rank / width + to / width + height - from / width) % height;
        let column = (rank % width + to % width + width - from % width) % width;
        Rank(self.order[row * width + column])
    }

    /// The rows, shifted so that `first` begins the first.
    pub fn rows_from(&self, first: Rank) -> Vec<Vec<u32>> {
        let shift = (Rank(self.order[0]), first);
        let shifted = |row: &[u32]| {
            row.iter()
                .map(|&it| self.shifted(Rank(it), shift).0)
                .collect()
        };
        self.order.chunks(self.width).map(shifted).collect()
    }
}
