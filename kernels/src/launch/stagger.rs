//! Staggers the start of a call's blocks, if they write a network's FIFOs in host memory.
//!
//! Blocks that start together share the GPU's PCIe link, so their first writes all end at once, and the
//! network idles until then. One after the other the writes take as long, but the first can leave early.

use oxccl_transports::Mesh;

use super::schedule::Prepared;
use crate::plan::neighbour::Remote;
use crate::{Plan, Protocol};

/// What a GPU can write to host memory by PCIe 5. Over a slower link the blocks' writes merely overlap.
const HOST_BYTES_PER_NANOSECOND: u64 = 50;

impl Prepared {
    /// Has each block start when the one before has had time for its first write. `gpu_sharers` is how
    /// many ranks use this one's GPU. The plan's links must be open.
    pub fn stagger(&mut self, (plan, rank): (&Plan, usize), mesh: &Mesh, gpu_sharers: u32) {
        let is_on_host = |remote: &&Remote| {
            let peer = plan.rank_of(remote.peer);
            mesh.fifo_route(rank, peer).outbox == mesh.route(rank, peer).outbox
        };
        let remotes = &plan.table(Protocol::Simple, rank).remotes;
        let cells = first_cells(remotes.iter().filter(is_on_host));
        let bytes = cells * u64::from(self.launch.tiling.slice_bytes);
        self.launch.stagger_ns = bytes * u64::from(gpu_sharers) / HOST_BYTES_PER_NANOSECOND;
    }
}

/// How many cells of `remotes` a block fills in the first tick that fills any.
fn first_cells<'a>(remotes: impl Iterator<Item = &'a Remote> + Clone) -> u64 {
    let depths = remotes.flat_map(|remote| &remote.fills);
    let first = depths.clone().min();
    depths.filter(|&depth| Some(depth) == first).count() as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_write_has_the_earliest_cells_of_all_links() {
        let cells = |links: &[&[u32]]| {
            let remote = |fills: &&[u32]| Remote {
                fills: fills.to_vec(),
                ..Remote::default()
            };
            first_cells(Vec::from_iter(links.iter().map(remote)).iter())
        };
        assert_eq!(cells(&[]), 0);
        assert_eq!(cells(&[&[]]), 0);
        assert_eq!(cells(&[&[1, 1, 1, 1]]), 4);
        assert_eq!(cells(&[&[3, 5], &[], &[1, 3], &[1]]), 2);
    }
}
