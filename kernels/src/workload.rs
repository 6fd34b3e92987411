//! Counts what a plan's tables ask of the machine, for the cost model.

use std::collections::HashSet;

use oxccl_algorithms::cost::{Accesses, Workload};

use crate::table::Table;

fn add(a: Accesses, b: Accesses) -> Accesses {
    Accesses {
        buffer: a.buffer + b.buffer,
        staged: a.staged + b.staged,
    }
}

fn busier(a: Accesses, b: Accesses) -> Accesses {
    std::cmp::max_by_key(a, b, |accesses| accesses.buffer + accesses.staged)
}

pub(crate) fn measure(tables: &[Table]) -> Workload {
    let mut workload = Workload::default();
    let mut by_depth: Vec<Accesses> = Vec::new();
    let mut touched = HashSet::new();
    for table in tables {
        let mut of_rank = Accesses::default();
        for steps in table.steps.chunk_by(|a, b| a.depth == b.depth) {
            let mut of_depth = Accesses::default();
            for step in steps {
                for operand in table.sources(step).iter().chain(table.sinks(step)) {
                    if operand.is_cell() {
                        of_depth.staged += 1;
                    } else {
                        of_depth.buffer += 1;
                        touched.insert((*operand, step.class_index));
                    }
                }
            }
            let depth = steps[0].depth as usize;
            by_depth.resize(by_depth.len().max(depth + 1), Accesses::default());
            by_depth[depth] = busier(by_depth[depth], of_depth);
            of_rank = add(of_rank, of_depth);
        }
        workload.busiest = busier(workload.busiest, of_rank);
        workload.total = add(workload.total, of_rank);
    }
    Workload {
        hops: by_depth.len().saturating_sub(1) as u32,
        critical: by_depth.into_iter().fold(Accesses::default(), add),
        footprint: touched.len() as u32,
        ..workload
    }
}
