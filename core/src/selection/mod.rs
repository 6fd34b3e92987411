//! Chooses the schedule, the protocol and the blocks for a call. [`Selector::select`] is the entry.
//!
//! The choice rests only on what all ranks know: the collective, size, root, options and links.

mod built_ins;
mod candidate;
mod choice;
mod fastest;
mod hardware;
pub(crate) mod large;
mod options;
mod pins;
mod rails;
pub(crate) mod simulation;
mod size_classes;
mod topology;
mod tuning;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use oxccl_algorithms::{Algorithm, Nodes, Rank, SizeRange};
use oxccl_kernels::Rows;
use oxccl_transports::link::LinkLayout;
use oxccl_transports::topology::{Rails, Topology};
use oxccl_transports::{Transport, TunerAdvice};

use crate::settings::catalog::CatalogEntry;
use crate::settings::logging;
use crate::{Call, Collective, DataType, Error, Family, Protocol, Settings};

pub(crate) use candidate::{Candidate, Purpose, Selection};
use candidate::{Stage, written_blocks};
pub use choice::{Choice, Fusion, PassedOver};
pub(crate) use hardware::HardwareModel;
pub use options::CallOptions;
pub use pins::SearchSpace;
use topology::TopologyModel;

/// A loaded schedule and the calls that it serves.
struct LoadedSchedule {
    name: String,
    collective: Collective,
    root: Option<Rank>,
    sizes: SizeRange,
    /// The compiled schedule, or its rank count if that is not the communicator's.
    candidate: Result<Arc<Candidate>, usize>,
}

/// Why a loaded schedule does not match a call.
#[derive(Debug, thiserror::Error)]
enum Mismatch {
    #[error("it is for {0}")]
    Collective(Collective),
    #[error("it is for {0} ranks, not {1}")]
    Ranks(usize, usize),
    #[error("NCCL_ALGO leaves out MSCCL")]
    Settings,
    #[error("it is for root {0}")]
    Root(Rank),
    #[error("it is for sizes from {0} to {1} bytes")]
    Sizes(u64, u64),
    #[error("it is for sizes from {0} bytes")]
    LeastSize(u64),
}

/// All that a search depends on.
#[derive(PartialEq, Eq, Hash)]
struct SizeClass {
    /// The address of the loaded schedule that matches. A schedule's range can end within a class.
    loaded: Option<usize>,
    collective: Collective,
    root: usize,
    data_type: DataType,
    count: usize,
}

/// For each collective that tuners know, or for none: each size in bytes at which a tuner's advice
/// changes, and the advice from there on.
type Tuning = Vec<Vec<(u64, TunerAdvice)>>;

/// A built-in for one collective and root, as far as it has been compiled.
type BuiltInKey = (Algorithm, Collective, usize, Stage);

/// Selection for one communicator. Its ranks in one process share a selector.
pub(crate) struct Selector {
    pub(crate) layout: LinkLayout,
    pub(crate) settings: Settings,
    pub(crate) hardware: HardwareModel,
    topology: TopologyModel,
    rails: Rails,
    pub(crate) tuning: Tuning,
    /// Whether ranks can reach their peers' buffers.
    allows_direct: bool,
    /// Whether the wires of one rail stand for all. Those of a simulated link graph do not.
    has_equal_wires: bool,
    purpose: Purpose,
    ranks: usize,
    schedules: Vec<LoadedSchedule>,
    built_ins: Mutex<HashMap<BuiltInKey, Arc<Candidate>>>,
    /// The selection for the count that stands for each class.
    size_classes: Mutex<foldhash::HashMap<SizeClass, Selection>>,
}

impl Selector {
    pub(crate) fn new(
        catalog: &[CatalogEntry],
        nodes: &Nodes,
        hardware: HardwareModel,
        settings: &Settings,
        purpose: Purpose,
    ) -> Self {
        let ranks = nodes.ranks() as usize;
        let mut node_of = vec![0; ranks];
        for (node, members) in nodes.members().iter().enumerate() {
            members
                .iter()
                .for_each(|&rank| node_of[rank as usize] = node);
        }
        let is_remote = |a: Rank, b: Rank| node_of[a.index()] != node_of[b.index()];
        let plans = purpose.plan_all(catalog, ranks, &is_remote, settings);
        let compile = |(entry, plan): (&CatalogEntry, Option<_>)| {
            let (name, schedule) = (entry.name.clone(), entry.schedule.schedule());
            let candidate = if let Some(plan) = plan {
                log::info!(target: "oxccl::init", "loaded {name}: {} on {ranks} ranks", schedule.collective);
                Ok(Candidate::new(
                    name.clone(),
                    plan,
                    (entry.protocol.into(), written_blocks(&entry.schedule)),
                    entry.pin,
                ))
            } else {
                log::warn!(target: "oxccl::init", "{name} is passed over: it is for {} ranks, not {ranks}", schedule.ranks());
                Err(schedule.ranks())
            };
            LoadedSchedule {
                name,
                collective: schedule.collective,
                root: entry.schedule.root(),
                sizes: entry.sizes,
                candidate,
            }
        };
        let schedules: Vec<LoadedSchedule> = catalog.iter().zip(plans).map(compile).collect();
        if (schedules.iter())
            .any(|loaded| !settings.algorithms.allows(loaded.collective, Family::Msccl))
        {
            logging::warn_once("NCCL_ALGO leaves out MSCCL, so loaded schedules go unused");
        }
        let plans = schedules
            .iter()
            .flat_map(|loaded| &loaded.candidate)
            .map(|candidate| candidate.summary());
        Self {
            layout: hardware.layout(nodes, settings, plans),
            settings: settings.clone(),
            hardware,
            topology: TopologyModel::flat(ranks, hardware),
            rails: Rails::of(nodes.members()),
            tuning: Tuning::default(),
            allows_direct: true,
            has_equal_wires: true,
            purpose,
            ranks,
            schedules,
            built_ins: Mutex::default(),
            size_classes: Mutex::default(),
        }
    }

    /// Adapts the models and the plans of `catalog` to the links that were made, and rules out protocols
    /// that those cannot carry.
    pub(crate) fn fit_to(
        &mut self,
        catalog: &[CatalogEntry],
        transport: &Transport,
        topology: &Topology,
    ) {
        let Transport { mesh, proxy, .. } = transport;
        self.allows_direct = mesh.capabilities().allows_direct;
        self.hardware.has_network = mesh.has_network();
        self.hardware.lines_are_atomic &=
            self.hardware.is_cpu() || mesh.capabilities().lines_are_atomic;
        let devices: Vec<_> = (0..self.ranks)
            .map(|rank| proxy.as_ref().map_or(&[][..], |it| &it.devices[rank]))
            .collect();
        self.topology =
            TopologyModel::new(topology, self.hardware, |a, b| mesh.kind(a, b), &devices);
        if proxy.as_ref().is_some_and(|it| !it.has_gpu_direct) {
            self.topology.wiring.stage_network();
        }
        // Without host links, ranks of one node can have a network link too.
        if mesh.has_network() && !self.settings.host_links {
            let is_remote = |a: Rank, b: Rank| self.topology.wiring.is_network(a.0, b.0);
            let plans = (self.purpose).plan_all(catalog, self.ranks, &is_remote, &self.settings);
            for (loaded, plan) in self.schedules.iter_mut().zip(plans) {
                if let (Ok(old), Some(plan)) = (&mut loaded.candidate, plan) {
                    *old = Candidate::new(old.name.clone(), plan, old.written, old.pin);
                }
            }
        }
        for gap in &topology.gpus()[mesh.local_ranks().start].unknown {
            log::info!(target: "oxccl::init", "{gap}");
        }
        if mesh.local_ranks().contains(&0) {
            log::info!(target: "oxccl::init", "rings follow {:?}, node by node", self.topology.nodes.members());
            self.warn_of_unusable_pins();
        }
    }

    /// Whether grouped sends may write straight to the receiver's buffer.
    pub(crate) fn allows_direct_transfers(&self) -> bool {
        let protocols = &self.settings.protocols;
        let allows = |&collective: &_| protocols.allows(collective, Protocol::Direct);
        self.allows_direct && !self.settings.literal && Collective::ALL.iter().any(allows)
    }

    /// Whether the ranks of a node may read each other's inputs in an all-to-all-v.
    pub(crate) fn allows_direct_all_to_all_v(&self) -> bool {
        let protocols = &self.settings.protocols;
        self.allows_direct
            && !self.settings.literal
            && protocols.allows(Collective::AllToAll, Protocol::Direct)
    }

    /// What serves a checked call that is not empty: the first loaded schedule that matches, or else
    /// the fastest built-in.
    pub(crate) fn select(&self, call: &Call, options: CallOptions) -> Result<Selection, Error> {
        let mut schedules = self.schedules.iter();
        let loaded = schedules.find_map(|loaded| self.try_match(loaded, call).ok());
        let mut selection = self.select_by_class(loaded, call)?;
        if let Some(tuned) = self.tuned_options(call).filter(|_| loaded.is_none()) {
            selection = self.planned(self.apply_options(tuned, selection, call)?, call)?;
        }
        match options == CallOptions::default() {
            true => Ok(selection),
            false => self.planned(self.apply_options(options, selection, call)?, call),
        }
    }

    /// As [`Self::select`], for a call whose `rows`, if any, are normalised. That can take more blocks.
    pub(crate) fn select_for(
        &self,
        call: &Call,
        options: CallOptions,
        rows: Option<Rows>,
    ) -> Result<Selection, Error> {
        let usual = self.select(call, options)?;
        let (extent, cut) = (&usual.extent, &usual.cut);
        let is_fused = rows.is_some_and(|rows| rows.fusion(extent, cut).is_ok());
        let is_fixed =
            self.settings.literal || usual.candidate.pin.is_some() || self.hardware.has_network;
        let fewest = Rows::fewest_blocks(extent, self.hardware.sm_budget);
        let blocks = fewest.min(self.layout.block_count);
        let wider = (is_fused && !is_fixed && blocks > cut.blocks)
            .then(|| self.fastest_with(&usual.candidate, call, cut.protocol, blocks));
        Ok(wider.flatten().unwrap_or(usual))
    }

    /// Changes the `usual` selection to follow `options`, as far as settings and links allow.
    fn apply_options(
        &self,
        options: CallOptions,
        usual: Selection,
        call: &Call,
    ) -> Result<Selection, Error> {
        let fewest = options.min_blocks.unwrap_or(1);
        let most = (options.max_blocks.unwrap_or(u32::MAX)).min(self.layout.block_count);
        let blocks = usual.cut.blocks.max(fewest).min(most);
        let mut pairs = Vec::new();
        if options.has_selection() {
            for candidate in self.built_ins(call)? {
                let protocols = self.protocols(&candidate, call.collective).into_iter();
                let selected =
                    protocols.filter(|&protocol| options.selects(&candidate.name, protocol));
                pairs.extend(selected.map(|protocol| (candidate.clone(), protocol)));
            }
        }
        if pairs.is_empty() {
            pairs.push((usual.candidate.clone(), usual.cut.protocol));
        }
        let selections = (pairs.iter()).filter_map(|(candidate, protocol)| {
            self.fastest_with(candidate, call, *protocol, blocks)
        });
        let fastest = selections.min_by(|a, b| a.microseconds.total_cmp(&b.microseconds));
        Ok(fastest.unwrap_or(usual))
    }

    /// The fastest way for exactly `call`, by the `loaded` schedule or else by any built-in.
    fn search(&self, loaded: Option<&Arc<Candidate>>, call: &Call) -> Result<Selection, Error> {
        let candidates = match loaded {
            Some(candidate) => vec![candidate.clone()],
            None => self.candidates(self.algorithms_for_network(call), call)?,
        };
        let selections = self.fastest_of_each(&candidates, call).into_iter();
        match selections.min_by(|a, b| a.microseconds.total_cmp(&b.microseconds)) {
            Some(selection) => self.planned(selection, call),
            None => Err(self.unserved(call, !candidates.is_empty())),
        }
    }

    /// The loaded schedules that do not serve `call`.
    pub(crate) fn passed_over(&self, call: &Call) -> Vec<PassedOver> {
        let mut chosen = None;
        let passed_over = self.schedules.iter().filter_map(|loaded| {
            let reason = match (self.try_match(loaded, call), chosen) {
                (Ok(_), None) => {
                    chosen = Some(&loaded.name);
                    return None;
                }
                (Ok(_), Some(earlier)) => format!("{earlier} matches first"),
                (Err(mismatch), _) => mismatch.to_string(),
            };
            let schedule = loaded.name.clone();
            Some(PassedOver { schedule, reason })
        });
        passed_over.collect()
    }

    fn try_match<'a>(
        &self,
        loaded: &'a LoadedSchedule,
        call: &Call,
    ) -> Result<&'a Arc<Candidate>, Mismatch> {
        let SizeRange { min, max } = loaded.sizes;
        if loaded.collective != call.collective {
            return Err(Mismatch::Collective(loaded.collective));
        }
        let candidate =
            (loaded.candidate.as_ref()).map_err(|&ranks| Mismatch::Ranks(ranks, self.ranks))?;
        if !(self.settings.algorithms).allows(call.collective, Family::Msccl) {
            return Err(Mismatch::Settings);
        }
        match (loaded.root, max) {
            (Some(root), _) if root.index() != call.root => Err(Mismatch::Root(root)),
            _ if loaded.sizes.contains(call.bytes(self.ranks)) => Ok(candidate),
            (_, Some(max)) => Err(Mismatch::Sizes(min, max)),
            (_, None) => Err(Mismatch::LeastSize(min)),
        }
    }

    fn unserved(&self, call: &Call, has_algorithm: bool) -> Error {
        let mut reasons = String::from(match (has_algorithm, call.collective) {
            (true, _) => "NCCL_PROTO allows no protocol that these links can carry",
            (false, Collective::Custom) => "no loaded schedule matches",
            (false, _) => {
                "no loaded schedule matches, and NCCL_ALGO allows no built-in algorithm for it"
            }
        });
        for PassedOver { schedule, reason } in self.passed_over(call) {
            reasons += &format!("; {schedule}: {reason}");
        }
        Error::Unserved {
            collective: call.collective,
            bytes: call.bytes(self.ranks),
            reasons,
        }
    }
}
