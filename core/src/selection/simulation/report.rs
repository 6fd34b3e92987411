//! The results of a simulation. Their fields are the keys of `oxccl simulate --json`.

use serde::Serialize;

use super::fabric::LinkUse;

/// All that is predicted for one schedule on one topology.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct SimulationReport {
    /// What the caller calls the schedule.
    pub name: String,
    /// As nccl-tests names it.
    pub collective: &'static str,
    /// The schedule's ranks.
    pub ranks: usize,
    /// How many nodes they fill.
    pub nodes: usize,
    /// The topology's name or path.
    pub topology: String,
    /// What the topology did not say, and was taken for it.
    pub assumptions: Vec<String>,
    /// Why the forecasts lack the built-ins and the default, if they do.
    pub without_built_ins: Option<String>,
    /// One for each size.
    pub forecasts: Vec<Forecast>,
    /// The schedule on the topology's link graph.
    pub graph: LinkUse,
}

/// All that is predicted for one size.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Forecast {
    /// The larger buffer, rounded up to whole float32 elements in each share.
    pub bytes: u64,
    /// The schedule itself.
    pub schedule: Prediction,
    /// What the library would choose without it.
    pub default: Option<Prediction>,
    /// Each built-in that the settings allow, whether or not the library would choose it by itself.
    pub built_ins: Vec<Prediction>,
    /// The microseconds that wires and memory need for any schedule. A custom collective has none.
    pub lower_bound: Option<f64>,
}

/// How the library would run one schedule at one size.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Prediction {
    /// A built-in's name, or `schedule`.
    pub algorithm: String,
    /// The protocol's name.
    pub protocol: &'static str,
    /// Thread blocks on each rank.
    pub blocks: u32,
    /// How long a call takes.
    pub microseconds: f64,
    /// The wire that has the most to do, if any is crossed.
    pub busiest: Option<BusyWire>,
}

/// A wire, and how long it is busy.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct BusyWire {
    /// The wire in words.
    pub wire: String,
    /// The time that its payload takes.
    pub microseconds: f64,
}
