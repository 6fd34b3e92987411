//! Runs selection for a cluster that is not there, to predict a schedule's time on it.

mod bound;
mod cluster;

use std::collections::HashMap;
use std::sync::Arc;

use oxccl_algorithms::cost::{Load, Route, Wiring};
use oxccl_algorithms::{Algorithm, Rank, SizeRange, Verified};

pub use cluster::Cluster;
use cluster::Seating;

use crate::catalog::Loaded;
use crate::selection::{Purpose, Selection, Selector};
use crate::{
    Allowed, Call, Choice, Collective, DataType, Error, Family, Protocol, ReduceOp, Settings,
};

/// Most built-ins grow with the square of the ranks.
const MAX_RANKS: usize = 2048;

/// One schedule, and the built-ins for its collective, on a cluster.
pub struct Simulation {
    selector: Selector,
    seating: Seating,
    /// With the cluster's own rates, which selection does not know.
    wiring: Wiring,
    /// What each schedule puts on those wires when direct, and when not.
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
    /// The wire that has the most to do, in words, and the microseconds that its payload takes.
    pub busiest: Option<(String, f64)>,
}

/// All that is predicted for one size.
pub struct Forecast {
    /// The larger buffer, rounded up to whole float32 elements in each share.
    pub bytes: u64,
    /// The schedule itself.
    pub schedule: Prediction,
    /// Each built-in that the library would consider.
    pub built_ins: Vec<Prediction>,
    /// The microseconds that wires and memory need for any schedule. A custom collective has none.
    pub lower_bound: Option<f64>,
}

impl Simulation {
    /// Compiles `schedule`. Of the `settings`, only those that steer a choice count.
    pub fn new(
        schedule: Arc<Verified>,
        cluster: &Cluster,
        settings: &Settings,
    ) -> Result<Self, Error> {
        crate::logging::init(&settings.log);
        let (ranks, collective) = (schedule.schedule().ranks(), schedule.schedule().collective);
        if ranks > MAX_RANKS {
            return Err(Error::Unsupported(format!(
                "a simulation has at most {MAX_RANKS} ranks, not {ranks}"
            )));
        }
        let (seating, root) = (
            cluster.seat(ranks as u32)?,
            schedule.root().map_or(0, Rank::index),
        );
        let loaded = Loaded {
            pin: None,
            name: "schedule".into(),
            sizes: SizeRange::default(),
            protocol: schedule.schedule().protocol,
            schedule,
        };
        let is_allowed =
            |&algorithm: &_| (settings.algorithms).allows(collective, Family::BuiltIn(algorithm));
        let kept = Algorithm::ALL.into_iter().filter(is_allowed);
        // `NCCL_ALGO` narrows only the built-ins.
        let families = kept.map(Family::BuiltIn).chain([Family::Msccl]);
        let mut settings = settings.clone();
        settings.algorithms = Allowed::only(&families.collect::<Vec<_>>());
        let mut selector = Selector::new(
            vec![loaded],
            ranks,
            seating.fabric,
            &settings,
            Purpose::Predicting,
        );
        selector.map = seating.map();
        selector.allows_direct = seating.local_route != Route::Host;
        Ok(Self {
            selector,
            wiring: seating.wiring(seating.speeds),
            loads: HashMap::new(),
            seating,
            collective,
            root,
        })
    }

    /// How many nodes the ranks fill.
    pub fn nodes(&self) -> usize {
        self.selector.map.nodes.members().len()
    }

    /// The predictions for a call whose larger buffer has `bytes`.
    pub fn forecast(&mut self, bytes: usize) -> Result<Forecast, Error> {
        let (collective, ranks) = (self.collective, self.seating.places.len());
        let call = Call {
            collective,
            input: 0,
            output: 0,
            count: bytes
                .div_ceil(size_of::<f32>() * collective.shares(ranks))
                .max(1),
            data_type: DataType::F32,
            op: ReduceOp::Sum,
            root: self.root,
        };
        let call = call.checked(0, ranks)?;
        let bytes = call.bytes(ranks);
        let schedule = self.prediction(self.selector.select(&call)?.0);
        let built_ins = self.selector.built_in_ways(&call)?.into_iter();
        let built_ins = built_ins.map(|each| self.prediction(each)).collect();
        let bound = || {
            let wires = self.seating.wire_bound(collective, self.root) * bytes as f64;
            wires.max(self.seating.memory_bound(collective, bytes as f64))
        };
        Ok(Forecast {
            bytes,
            schedule,
            built_ins,
            lower_bound: (collective != Collective::Custom).then(bound),
        })
    }

    fn prediction(&mut self, selection: Selection) -> Prediction {
        let Selection {
            candidate,
            extent,
            cut,
            ..
        } = selection;
        let (name, plan, protocol) = (&candidate.name, candidate.summary(), cut.protocol);
        let load = (self
            .loads
            .entry((name.clone(), protocol == Protocol::Direct)))
        .or_insert_with(|| plan.load(protocol, &self.wiring));
        let fabric = self.seating.fabric;
        let costs = fabric.costs(protocol, self.selector.map.stages_on_host);
        let bytes = plan.class_bytes(&extent);
        Prediction {
            choice: Choice::plain(name, protocol, cut.blocks),
            microseconds: plan.predict(&extent, &cut, load, &costs, &fabric.machine()),
            busiest: (load.busiest).map(|(wire, time)| (wire.to_string(), time * bytes)),
        }
    }
}
