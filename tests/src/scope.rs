//! Where a suite runs: all ranks in this process, or a process for each.

use oxccl::Protocol;

use crate::{Backend, Links, Setup, Source};

/// The ranks of a suite that has a process for each.
pub const PROCESSES: usize = 4;

/// A backend, and the links between processes if there are any.
#[derive(Clone, Copy, Debug)]
pub struct Scope {
    /// Where the ranks run.
    pub backend: Backend,
    /// Absent if all ranks are in this process.
    pub links: Option<Links>,
}

impl From<Backend> for Scope {
    fn from(backend: Backend) -> Self {
        let links = None;
        Self { backend, links }
    }
}

impl Scope {
    /// The rank counts to try, where one process would try `wanted`.
    pub fn ranks(self, wanted: &[usize]) -> Vec<usize> {
        self.links.map_or(wanted, |_| &[PROCESSES]).to_vec()
    }

    /// The protocols to try.
    pub fn protocols(self) -> &'static [Protocol] {
        (self.links).map_or(&Protocol::ALL, |links| links.protocols(self.backend))
    }

    /// As [`Setup::new`]. Processes have their own number of ranks.
    pub fn setup(self, ranks: usize, source: Source, protocol: Option<Protocol>) -> Setup {
        Setup {
            links: self.links,
            ..Setup::new(self.ranks(&[ranks])[0], source, protocol)
        }
    }
}
