//! What sets a large job apart. Its ranks cannot afford anything that grows with their pairs.

use std::collections::HashSet;

use oxccl_algorithms::Nodes;
use oxccl_algorithms::dataflow::Origin;
use oxccl_algorithms::tools::Grid;
use oxccl_kernels::MAX_MEMBERS;

use crate::settings::catalog::CatalogEntry;
use crate::{Error, Settings};

/// Up to so many ranks, a plan for all of them takes a fraction of a second.
pub(super) const SMALL_RANKS: usize = 128;
/// Up to so many, it takes about a second.
const UNEQUAL_WHOLE_RANKS: usize = 256;

/// Whether each process plans for its own rank alone, and built-ins are proved by their symmetry.
pub(crate) fn is_large(nodes: &Nodes, settings: &Settings) -> bool {
    nodes.members().len() > 1 && (nodes.ranks() as usize > SMALL_RANKS || settings.counts_as_large)
}

/// The grid by whose symmetry a job's built-ins are proved, unless they are proved whole.
///
/// The rows for unequal nodes do not follow the rails, which makes calls several times as slow. So such a
/// job keeps whole schedules for as long as it can afford them.
pub(super) fn grid(nodes: &Nodes, settings: &Settings) -> Option<Grid> {
    let sizes = || nodes.members().iter().map(Vec::len);
    let stays_whole = sizes().min() != sizes().max()
        && nodes.ranks() as usize <= UNEQUAL_WHOLE_RANKS
        && !settings.counts_as_large;
    Grid::new(nodes.members()).filter(|_| is_large(nodes, settings) && !stays_whole)
}

/// Refuses a schedule for these ranks in which one has more peers than a kernel can serve.
pub(crate) fn check_peers(entry: &CatalogEntry, nodes: &Nodes) -> Result<(), Error> {
    let (flow, ranks) = (entry.schedule.dataflow(), nodes.ranks() as usize);
    if ranks <= MAX_MEMBERS || entry.schedule.schedule().ranks() != ranks {
        return Ok(());
    }
    let transfers = flow.values.iter().filter_map(|value| match value.origin {
        Origin::Received(sent) => Some((flow.values[sent.index()].rank, value.rank)),
        _ => None,
    });
    let mut members = vec![HashSet::new(); ranks];
    for (from, to) in transfers.chain(flow.idle_transfers.iter().copied()) {
        members[from.index()].insert(to.0);
        members[to.index()].insert(from.0);
    }
    for node in nodes.members() {
        for &rank in node {
            let members = &mut members[rank as usize];
            members.extend(node);
            if members.len() > MAX_MEMBERS {
                return Err(Error::Unsupported(format!(
                    "in {}, rank {rank}'s peers and node have {} ranks, and the limit is {MAX_MEMBERS}",
                    entry.name,
                    members.len()
                )));
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use oxccl_algorithms::{Algorithm, Collective, Request, SizeRange, verify};

    use super::*;

    #[test]
    fn a_star_is_refused_once_its_root_has_too_many_peers() {
        let check = |algorithm: Algorithm, ranks| {
            let schedule = algorithm.generate(&Request::new(Collective::Broadcast, ranks));
            let verified = verify(schedule.unwrap()).unwrap().into();
            let entry = CatalogEntry::new("star.xml", verified, SizeRange::default());
            check_peers(&entry, &Nodes::consecutive(ranks, 8).unwrap())
        };
        check(Algorithm::AllPairs, 800).unwrap();
        check(Algorithm::Tree, 801).unwrap();
        let error = check(Algorithm::AllPairs, 801).unwrap_err().to_string();
        assert!(
            error.contains("in star.xml, rank 0's peers and node have 801"),
            "{error}"
        );
    }
}
