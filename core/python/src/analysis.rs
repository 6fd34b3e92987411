//! Synthesis, simulation and numerics. Results cross as the JSON that the command writes.

use std::num::NonZeroU32;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::atomic::Ordering;

use oxccl::tools::{Cluster, Simulation, TopologyError};
use oxccl::{Collective, Settings, algorithms};
use pyo3::prelude::*;

use crate::detached;
use crate::schedule::{Verified, named, value_error};

/// A preset or a file, or else a name for the `text` that comes with it. Then the ranks on each node.
type Topology = (PathBuf, Option<String>, Option<u32>);

fn cluster((name, text, ranks_per_node): Topology) -> Result<Cluster, TopologyError> {
    let cluster = match text {
        Some(text) => Cluster::parse(&name.to_string_lossy(), &text)?,
        None => Cluster::load(&name)?,
    };
    Ok(match ranks_per_node {
        Some(ranks) => cluster.with_ranks_per_node(ranks),
        None => cluster,
    })
}

/// The schedule, its chunks in a share, hops and GB/s, the optimum, and what was assumed.
type Synthesized = (Verified, u32, u32, f64, Option<f64>, Vec<String>);

#[pyfunction]
pub(crate) fn synthesize(
    py: Python<'_>,
    collective: &str,
    topology: Topology,
    ranks: Option<u32>,
    most_chunks: Option<NonZeroU32>,
) -> PyResult<Synthesized> {
    let collective = named(collective, &Collective::ALL)?;
    detached::run(py, move |stop| {
        let fabric = cluster(topology)
            .and_then(|it| it.fabric(ranks.map_or_else(|| it.own_ranks(), Ok)?))
            .map_err(value_error)?;
        let progress = |_| match stop.load(Ordering::Acquire) {
            true => ControlFlow::Break(()),
            false => ControlFlow::Continue(()),
        };
        let made = algorithms::synthesize(fabric.graph(), collective, most_chunks, progress);
        let made = made.map_err(value_error)?;
        let links = fabric.link_use(made.schedule.schedule(), algorithms::Rank(0));
        Ok((
            Verified(made.schedule.into()),
            made.chunks,
            made.hops,
            links.algbw.unwrap_or_default(),
            links.optimum.map(|it| it.algbw),
            fabric.assumptions().into(),
        ))
    })?
}

#[pyfunction]
pub(crate) fn simulate(
    py: Python<'_>,
    schedule: &Verified,
    topology: Topology,
    sizes: Vec<usize>,
) -> PyResult<String> {
    let settings = Settings::from_env().map_err(value_error)?;
    let schedule = schedule.0.clone();
    detached::run(py, move |_| {
        let cluster = cluster(topology).map_err(value_error)?;
        let name = schedule.schedule().name.clone();
        let report = Simulation::new(schedule, &cluster, &settings)
            .and_then(|simulation| simulation.report(&name, &sizes));
        serde_json::to_string(&report.map_err(value_error)?).map_err(value_error)
    })?
}

#[pyfunction]
pub(crate) fn numerics(py: Python<'_>, schedule: &Verified, literal: bool) -> PyResult<String> {
    let schedule = schedule.0.clone();
    let found = detached::run(py, move |_| oxccl::numerics(&schedule, literal))?;
    serde_json::to_string(&found).map_err(value_error)
}
