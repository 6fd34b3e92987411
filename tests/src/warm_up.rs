//! Compiles the kernels of many cases at once, before they run.

use std::collections::{HashMap, HashSet};
use std::sync::{LazyLock, Mutex, PoisonError};

use oxccl::{Protocol, tools};

use crate::backend::GPU;
use crate::{Backend, Case, Links, PROCESSES, Setup, base_settings, own_rank, parallel_map};

impl Backend {
    /// Fills the kernel cache for these calls on all cores, where first uses would take turns.
    pub fn compile_ahead(self, rows: &[(Setup, Vec<Case>)]) {
        static COMPILED: LazyLock<Mutex<HashSet<String>>> = LazyLock::new(Mutex::default);
        if self == Self::Host {
            return;
        }
        let (sm, settings) = (GPU.sm, base_settings());
        let mut compiled = COMPILED.lock().unwrap_or_else(PoisonError::into_inner);
        let sources = parallel_map(rows, |_, (setup, cases)| kernel_sources(setup, cases));
        let mut sources: Vec<String> = (sources.into_iter().flatten())
            .filter(|source| compiled.insert(code_of(source)))
            .collect();
        sources.sort_by_cached_key(|source| code_of(source));
        // The processes of a job share the work, and the cache.
        let own = |index| own_rank().is_none_or(|rank| index % PROCESSES == rank);
        // The call that needs a kernel reports any failure, along with its own parameters.
        parallel_map(&sources, |index, source| {
            own(index).then(|| settings.compiler().cubin(source, sm))
        });
    }
}

fn kernel_sources(setup: &Setup, cases: &[Case]) -> Vec<String> {
    let kernel = |case: &Case| {
        let reduces = case.collective.has_operator();
        let arithmetic = reduces.then_some((case.data_type, case.op));
        (case.collective, arithmetic)
    };
    let distinct: HashMap<_, _> = cases.iter().map(|case| (kernel(case), case)).collect();
    let network = matches!(setup.links, Some(Links::Tcp | Links::Mixed));
    let protocols = match setup.protocol {
        None if !setup.literal && setup.links != Some(Links::Tcp) => {
            Protocol::ALL.map(Some).to_vec()
        }
        one => vec![one],
    };
    let mut sources = Vec::new();
    for case in distinct.into_values() {
        let variant = |protocol| tools::Variant {
            protocol,
            data_type: case.data_type,
            op: case.call(0).op,
            literal: setup.literal,
            network,
            ..Default::default()
        };
        for schedule in setup.schedules_for(case) {
            sources.extend((protocols.iter()).map(|&each| tools::emit(&schedule, variant(each))));
        }
    }
    sources
}

/// A kernel's source without its comment lines, which list the tables of one schedule.
pub fn code_of(source: &str) -> String {
    let code = source.lines().filter(|line| !line.starts_with("//"));
    code.collect()
}
