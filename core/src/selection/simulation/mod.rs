//! Runs selection for a described cluster, to predict a schedule's time on it.

mod cluster;
mod constants;
mod fabric;
mod report;

use std::collections::HashMap;
use std::sync::Arc;

use oxccl_algorithms::cost::{Load, Wire, Wiring};
use oxccl_algorithms::{Algorithm, Nodes, Rank, SizeRange, Verified};

use cluster::EqualLayout;
pub use cluster::{Cluster, TopologyError};
use constants::GIGABYTES;
pub use fabric::{Best, Bottleneck, Cable, CableKind, CableLoad, Fabric, LinkUse};
pub use report::{BusyWire, Forecast, Prediction, SimulationReport};

use crate::call::buffers_used;
use crate::selection::{CallOptions, Purpose, Selection, Selector};
use crate::settings::catalog::CatalogEntry;
use crate::settings::logging;
use crate::{Allowed, Call, Collective, DataType, Error, Family, Protocol, Settings};

/// The most ranks in a simulation. Most built-ins grow with the square of the ranks.
const MOST_SIMULATED_RANKS: usize = 2048;
/// A route that passes more GPUs than this is long. Balancing many such routes is slow.
const MOST_FORWARDERS: usize = 2;
/// On a graph with long routes: the most ranks, and the most for which the built-ins are predicted.
const MOST_RANKS_WITH_LONG_ROUTES: u32 = 256;
const MOST_COMPARED_RANKS: u32 = 128;

/// One schedule, and the built-ins for its collective, on a cluster.
pub struct Simulation {
    selector: Selector,
    topology: String,
    fabric: Fabric,
    link_use: LinkUse,
    /// The wires with the cluster's own rates, which selection does not know.
    wiring: Wiring,
    /// The traffic on `wiring`, by schedule and by whether it is direct.
    loads: HashMap<(String, bool), Load>,
    /// The microseconds for each byte of a call that the wires demand of any schedule.
    wire_bound: f64,
    collective: Collective,
    root: usize,
    /// Why the built-ins are not predicted, if they are not.
    without_built_ins: Option<String>,
}

impl From<TopologyError> for Error {
    fn from(error: TopologyError) -> Self {
        Self::InvalidArgument(error.to_string())
    }
}

fn check_ranks(ranks: usize) -> Result<u32, Error> {
    match ranks {
        ..=MOST_SIMULATED_RANKS => Ok(ranks as u32),
        _ => Err(Error::Unsupported(format!(
            "a simulation has at most {MOST_SIMULATED_RANKS} ranks, not {ranks}"
        ))),
    }
}

/// Says why `fabric` is too costly for the built-ins, if it is. Fails if it is for any schedule.
fn check_routes(fabric: &Fabric) -> Result<Option<String>, Error> {
    let ranks = fabric.graph().gpus();
    if ranks <= MOST_COMPARED_RANKS || fabric.most_forwarders() <= MOST_FORWARDERS {
        return Ok(None);
    }
    let routes = format!("routes pass more than {MOST_FORWARDERS} other GPUs");
    match ranks {
        ..=MOST_RANKS_WITH_LONG_ROUTES => Ok(Some(format!(
            "there are over {MOST_COMPARED_RANKS} ranks, and {routes}"
        ))),
        _ => Err(Error::Unsupported(format!(
            "where {routes}, a simulation has at most {MOST_RANKS_WITH_LONG_ROUTES} ranks, not {ranks}"
        ))),
    }
}

impl Cluster {
    /// The nodes that the library would lay its built-ins out on, with rings along the NVLinks.
    pub fn nodes(&self, ranks: u32) -> Result<Nodes, Error> {
        let fabric = self.fabric(check_ranks(ranks as usize)?)?;
        check_routes(&fabric)?;
        Ok(match self.equal_layout(ranks)? {
            Some(layout) => layout.topology().nodes,
            None => fabric.models().1.nodes,
        })
    }
}

impl Simulation {
    /// Compiles `schedule`. Of the `settings`, only those that affect selection count.
    pub fn new(
        schedule: Arc<Verified>,
        cluster: &Cluster,
        settings: &Settings,
    ) -> Result<Self, Error> {
        let mut settings = settings.clone();
        settings.add_inputs(cluster.file.clone());
        logging::init(&settings);
        let collective = schedule.schedule().collective;
        let ranks = check_ranks(schedule.schedule().ranks())?;
        let (fabric, equal) = (cluster.fabric(ranks)?, cluster.equal_layout(ranks)?);
        let without_built_ins = check_routes(&fabric)?;
        let root = schedule.root().map_or(0, Rank::index);
        let link_use = fabric.link_use(schedule.schedule(), Rank(root as u32));
        let (hardware, topology, wiring, wire_bound) = match &equal {
            Some(layout) => {
                let (wiring, bound) = (
                    layout.wiring(layout.speeds),
                    layout.wire_bound(collective, root),
                );
                (layout.hardware, layout.topology(), wiring, bound)
            }
            None => {
                let ((hardware, topology), best) = (fabric.models(), link_use.optimum.as_ref());
                let wiring = fabric.wiring(topology.wiring.clone());
                let bound = best.map_or(0.0, |best| 1.0 / (best.algbw * GIGABYTES));
                (hardware, topology, wiring, bound)
            }
        };
        let loaded = CatalogEntry::new("schedule", schedule, SizeRange::default());
        let is_allowed =
            |&algorithm: &_| (settings.algorithms).allows(collective, Family::BuiltIn(algorithm));
        let kept = Algorithm::ALL.into_iter().filter(is_allowed);
        // `NCCL_ALGO` narrows only the built-ins.
        let families = kept.map(Family::BuiltIn).chain([Family::Msccl]);
        settings.algorithms = Allowed::only(&families.collect::<Vec<_>>());
        let mut selector = Selector::new(
            &[loaded],
            &topology.nodes,
            hardware,
            &settings,
            Purpose::Predicting,
        );
        selector.topology = topology;
        selector.allows_direct = equal.as_ref().is_none_or(EqualLayout::allows_direct);
        selector.has_equal_wires = equal.is_some();
        Ok(Self {
            selector,
            topology: cluster.name().into(),
            fabric,
            link_use,
            wiring,
            loads: HashMap::new(),
            wire_bound,
            collective,
            root,
            without_built_ins,
        })
    }

    /// The predictions for each of `sizes`, under the schedule's `name`.
    pub fn report(mut self, name: &str, sizes: &[usize]) -> Result<SimulationReport, Error> {
        let forecasts = sizes.iter().map(|&bytes| self.forecast(bytes));
        Ok(SimulationReport {
            forecasts: forecasts.collect::<Result<_, _>>()?,
            name: name.into(),
            collective: self.collective.name(),
            ranks: self.selector.ranks,
            nodes: self.fabric.nodes().len(),
            topology: self.topology,
            assumptions: self.fabric.assumptions().into(),
            without_built_ins: self.without_built_ins,
            graph: self.link_use,
        })
    }

    /// The predictions for a call whose larger buffer has `bytes`.
    pub fn forecast(&mut self, bytes: usize) -> Result<Forecast, Error> {
        let (collective, ranks) = (self.collective, self.selector.ranks);
        let count = bytes.div_ceil(size_of::<f32>() * collective.shares(ranks));
        let mut call = Call::without_buffers(collective, count.max(1), DataType::F32);
        call.root = self.root;
        let call = call.checked(0, ranks)?;
        let bytes = call.bytes(ranks);
        let schedule = self.prediction(self.selector.select(&call, CallOptions::default())?);
        let (default, built_ins) = match self.without_built_ins {
            Some(_) => (None, Vec::new()),
            None => (
                self.selector.select_by_class(None, &call).ok(),
                self.selector.built_ins(&call)?,
            ),
        };
        let default = default.map(|selection| self.prediction(selection));
        let representative = self.selector.representative(&call);
        let built_ins = (self
            .selector
            .fastest_of_each(&built_ins, &representative)
            .iter())
        .filter_map(|each| Some(self.prediction(self.selector.resized(each, &call)?)))
        .collect();
        let bound = || (self.wire_bound * bytes as f64).max(self.memory_bound(bytes as f64));
        Ok(Forecast {
            bytes,
            schedule,
            default,
            built_ins,
            lower_bound: (collective != Collective::Custom).then(bound),
        })
    }

    fn prediction(&mut self, selection: Selection) -> Prediction {
        let (candidate, extent, cut) = (selection.candidate, selection.extent, selection.cut);
        let (name, plan, protocol) = (&candidate.name, candidate.summary(), cut.protocol);
        let load = (self
            .loads
            .entry((name.clone(), protocol == Protocol::Direct)))
        .or_insert_with(|| plan.load(protocol, &self.wiring));
        let hardware = self.selector.hardware;
        let costs = self.selector.costs(plan, &cut);
        let bytes = plan.class_bytes(&extent);
        let busy = |(wire, time): (Wire, f64)| BusyWire {
            wire: (wire.edge()).map_or_else(|| wire.to_string(), |it| self.fabric.edge_name(it)),
            microseconds: time * bytes,
        };
        Prediction {
            algorithm: name.clone(),
            protocol: protocol.name(),
            blocks: cut.blocks,
            microseconds: plan.predict(&extent, &cut, load, &costs, &hardware.machine()),
            busiest: load.busiest.map(busy),
        }
    }

    /// The least microseconds in which GPUs read all inputs and write all outputs, if the larger
    /// buffer has `bytes`.
    fn memory_bound(&self, bytes: f64) -> f64 {
        let (collective, ranks) = (self.collective, self.selector.ranks);
        if self.selector.hardware.is_cpu() {
            return 0.0;
        }
        let shares = |rank| {
            let (input, output) = buffers_used(collective, rank == 0);
            usize::from(input) * collective.input_shares(ranks)
                + usize::from(output) * collective.output_shares(ranks)
        };
        let machine = self.selector.hardware.machine();
        let all = (0..ranks).map(shares).sum::<usize>() as f64 / collective.shares(ranks) as f64;
        let on_each = all * bytes / f64::from(machine.devices);
        match on_each > machine.cache_bytes {
            true => on_each / machine.memory_rate,
            false => on_each / machine.cache_rate,
        }
    }
}
