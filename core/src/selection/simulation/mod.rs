//! Runs selection for a described cluster, to predict a schedule's time on it.

mod bound;
mod cluster;

use std::collections::HashMap;
use std::sync::Arc;

use oxccl_algorithms::cost::{Load, PathKind, Wiring};
use oxccl_algorithms::{Algorithm, Rank, SizeRange, Verified};

pub use cluster::Cluster;
use cluster::ClusterLayout;

use crate::selection::{CallOptions, Purpose, Selection, Selector};
use crate::settings::catalog::CatalogEntry;
use crate::settings::logging;
use crate::{Allowed, Call, Choice, Collective, DataType, Error, Family, Protocol, Settings};

/// The most ranks in a simulation. Most built-ins grow with the square of the ranks.
const MAX_RANKS: usize = 2048;

/// One schedule, and the built-ins for its collective, on a cluster.
pub struct Simulation {
    selector: Selector,
    layout: ClusterLayout,
    /// The wires with the cluster's own rates, which selection does not know.
    wiring: Wiring,
    /// The traffic on `wiring`, by schedule and by whether it is direct.
    loads: HashMap<(String, bool), Load>,
    collective: Collective,
    root: usize,
}

/// How the library would run one schedule at one size.
pub struct Prediction {
    /// The schedule's name, and how it runs.
    pub choice: Choice,
    /// How long a call takes.
    pub microseconds: f64,
    /// The wire that carries the most, and the microseconds that its payload takes.
    pub busiest: Option<(String, f64)>,
}

/// All that is predicted for one size.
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

impl Simulation {
    /// Compiles `schedule`. Of the `settings`, only those that affect selection count.
    pub fn new(
        schedule: Arc<Verified>,
        cluster: &Cluster,
        settings: &Settings,
    ) -> Result<Self, Error> {
        logging::init(&settings.log);
        let (ranks, collective) = (schedule.schedule().ranks(), schedule.schedule().collective);
        if ranks > MAX_RANKS {
            return Err(Error::Unsupported(format!(
                "a simulation has at most {MAX_RANKS} ranks, not {ranks}"
            )));
        }
        let layout = cluster.lay_out(ranks as u32)?;
        let root = schedule.root().map_or(0, Rank::index);
        let loaded = CatalogEntry::new("schedule", schedule, SizeRange::default());
        let is_allowed =
            |&algorithm: &_| (settings.algorithms).allows(collective, Family::BuiltIn(algorithm));
        let kept = Algorithm::ALL.into_iter().filter(is_allowed);
        // `NCCL_ALGO` narrows only the built-ins.
        let families = kept.map(Family::BuiltIn).chain([Family::Msccl]);
        let mut settings = settings.clone();
        settings.algorithms = Allowed::only(&families.collect::<Vec<_>>());
        let topology = layout.topology();
        let mut selector = Selector::new(
            &[loaded],
            &topology.nodes,
            layout.hardware,
            &settings,
            Purpose::Predicting,
        );
        selector.topology = topology;
        selector.allows_direct = layout.local_route != PathKind::Host
            && !(layout.hardware.is_cpu() && layout.hardware.has_network);
        Ok(Self {
            selector,
            wiring: layout.wiring(layout.speeds),
            loads: HashMap::new(),
            layout,
            collective,
            root,
        })
    }

    /// How many nodes the ranks fill.
    pub fn nodes(&self) -> usize {
        self.selector.topology.nodes.members().len()
    }

    /// The predictions for a call whose larger buffer has `bytes`.
    pub fn forecast(&mut self, bytes: usize) -> Result<Forecast, Error> {
        let (collective, ranks) = (self.collective, self.layout.places.len());
        let count = bytes.div_ceil(size_of::<f32>() * collective.shares(ranks));
        let mut call = Call::without_buffers(collective, count.max(1), DataType::F32);
        call.root = self.root;
        let call = call.checked(0, ranks)?;
        let bytes = call.bytes(ranks);
        let schedule = self.prediction(self.selector.select(&call, CallOptions::default())?);
        let default = self.selector.select_by_class(None, &call).ok();
        let default = default.map(|selection| self.prediction(selection));
        let built_ins = self.selector.built_ins(&call)?;
        let representative = self.selector.representative(&call);
        let built_ins = (self
            .selector
            .fastest_of_each(&built_ins, &representative)
            .iter())
        .filter_map(|each| Some(self.prediction(self.selector.resized(each, &call)?)))
        .collect();
        let bound = || {
            let wires = self.layout.wire_bound(collective, self.root) * bytes as f64;
            wires.max(self.layout.memory_bound(collective, bytes as f64))
        };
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
        let hardware = self.layout.hardware;
        let costs = self.selector.costs(hardware, &cut);
        let bytes = plan.class_bytes(&extent);
        Prediction {
            choice: Choice::plain(name, protocol, cut.blocks),
            microseconds: plan.predict(&extent, &cut, load, &costs, &hardware.machine()),
            busiest: (load.busiest).map(|(wire, time)| (wire.to_string(), time * bytes)),
        }
    }
}
