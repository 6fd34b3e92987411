//! Runs selection for a cluster that is not there, to predict a schedule's time on it.

mod bound;
mod cluster;

use std::sync::Arc;

use oxccl_algorithms::cost::Route;
use oxccl_algorithms::{Algorithm, Rank, SizeRange, Verified};

pub use cluster::Cluster;
use cluster::Seating;

use crate::catalog::Loaded;
use crate::selection::{Selection, Selector};
use crate::{Allowed, Call, Choice, Collective, DataType, Error, Family, ReduceOp, Settings};

/// The compiler's tables grow with the square of the ranks.
const MAX_RANKS: usize = 2048;
/// Beyond this, a built-in with a transfer for each pair of ranks takes many seconds to compile.
const QUICK_RANKS: usize = 256;

/// One schedule, and the built-ins for its collective, on a cluster.
pub struct Simulation {
    selector: Selector,
    seating: Seating,
    collective: Collective,
    root: usize,
    left_out: Vec<Algorithm>,
}

/// The best way to run one schedule at one size.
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
    /// Compiles `schedule`. Of the `settings`, only those that steer a choice count. Built-ins that
    /// would take long are left out, unless the caller `is_patient`.
    pub fn new(
        schedule: Arc<Verified>,
        cluster: &Cluster,
        settings: &Settings,
        is_patient: bool,
    ) -> Result<Self, Error> {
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
        let is_slow = |&algorithm: &Algorithm| {
            let is_linear = collective.has_root()
                || (algorithm, collective) == (Algorithm::Tree, Collective::AllReduce);
            ranks > QUICK_RANKS && !is_linear && !is_patient
        };
        let is_allowed =
            |&algorithm: &_| (settings.algorithms).allows(collective, Family::BuiltIn(algorithm));
        let (mut left_out, kept): (Vec<_>, Vec<_>) = Algorithm::ALL
            .into_iter()
            .filter(is_allowed)
            .partition(is_slow);
        left_out.retain(|algorithm| algorithm.serves(collective));
        // `NCCL_ALGO` narrows only the built-ins.
        let families = kept.into_iter().map(Family::BuiltIn).chain([Family::Msccl]);
        let mut settings = settings.clone();
        settings.algorithms = Allowed::only(&families.collect::<Vec<_>>());
        let mut selector = Selector::new(vec![loaded], ranks, seating.fabric, &settings);
        selector.map = seating.map();
        selector.allows_direct = seating.local_route != Route::Host;
        Ok(Self {
            selector,
            seating,
            collective,
            root,
            left_out,
        })
    }

    /// The built-ins that would take too long.
    pub fn left_out(&self) -> &[Algorithm] {
        &self.left_out
    }

    /// How many nodes the ranks fill.
    pub fn nodes(&self) -> usize {
        self.selector.map.nodes.members().len()
    }

    /// The predictions for a call whose larger buffer has `bytes`.
    pub fn forecast(&self, bytes: usize) -> Result<Forecast, Error> {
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
        let (schedule, built_ins) = (
            self.selector.select(&call)?.0,
            self.selector.built_in_ways(&call)?,
        );
        let bound = || {
            let wires = self.seating.wire_bound(collective, self.root) * bytes as f64;
            wires.max(self.seating.memory_bound(collective, bytes as f64))
        };
        Ok(Forecast {
            bytes,
            schedule: self.prediction(schedule),
            built_ins: built_ins
                .into_iter()
                .map(|each| self.prediction(each))
                .collect(),
            lower_bound: (collective != Collective::Custom).then(bound),
        })
    }

    fn prediction(&self, selection: Selection) -> Prediction {
        let Selection {
            candidate,
            extent,
            cut,
            microseconds,
            ..
        } = selection;
        let bytes = candidate.plan.class_bytes(&extent);
        let busiest = self.selector.load(&candidate, cut.protocol).busiest;
        Prediction {
            choice: Choice::plain(&candidate.name, cut.protocol, cut.blocks),
            microseconds,
            busiest: busiest.map(|(wire, time)| (wire.to_string(), time * bytes)),
        }
    }
}
