//! Chooses what serves a call.
//!
//! The choice rests on the collective, size, root and links alone, so all ranks choose alike.

mod built_ins;
pub(crate) mod hardware;
mod options;
mod pins;
pub(crate) mod simulation;
pub(crate) mod topology;
mod tuning;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock};

use oxccl_algorithms::cost::Load;
use oxccl_algorithms::{Algorithm, Rank, SizeRange, Verified};
use oxccl_kernels::{Cut, Extent, Plan, PlanSummary};
use oxccl_transports::Mesh;
use oxccl_transports::link::LinkLayout;
use oxccl_transports::topology::Topology;

use crate::catalog::{Loaded, Pin};
use crate::fabric::Fabric;
use crate::map::Map;
use crate::{Call, Collective, Error, Family, Protocol, Settings, logging};

pub use options::Wishes;
pub use pins::SearchSpace;

/// What serves a call.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Choice {
    /// A loaded schedule's file name, or a built-in's name. It is `none` for an empty call.
    pub algorithm: String,
    /// How the data moves. Any rank can vote a direct call down to Simple when it runs:
    /// see [`Communicator::staged_calls`](crate::Communicator::staged_calls).
    pub protocol: Protocol,
    /// Thread blocks on each rank.
    pub blocks: u32,
    /// Each loaded schedule that does not serve the call.
    pub passed_over: Vec<PassedOver>,
}

impl Choice {
    pub(crate) fn plain(algorithm: &str, protocol: Protocol, blocks: u32) -> Self {
        Self {
            algorithm: algorithm.into(),
            protocol,
            blocks,
            passed_over: Vec::new(),
        }
    }
}

/// A loaded schedule that does not serve a call.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PassedOver {
    /// Its file name.
    pub schedule: String,
    /// Why not.
    pub reason: String,
}

/// A compiled schedule, loaded or built in.
pub(crate) struct Candidate {
    pub(crate) name: String,
    plan: Compiled,
    /// The protocol and block count that its author chose.
    written: (Protocol, u32),
    pin: Option<Pin>,
    /// What it puts on the wires when staged, and when direct.
    loads: [OnceLock<Load>; 2],
}

enum Compiled {
    Plan(Box<Plan>),
    /// For [`Purpose::Predicting`].
    Summary(PlanSummary),
}

/// What a selector's plans are for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    Running,
    /// Summaries are enough, and far quicker to make.
    Predicting,
}

impl Purpose {
    fn plan(self, verified: &Verified, fabric: Fabric, settings: &Settings) -> Compiled {
        if self == Self::Predicting {
            let with_direct = fabric.offers(Protocol::Direct);
            return Compiled::Summary(PlanSummary::new(
                verified.dataflow(),
                settings.literal,
                with_direct,
            ));
        }
        let mut plan = Plan::new(verified, settings.literal);
        if settings.traces {
            plan.trace(verified);
        }
        Compiled::Plan(Box::new(plan))
    }
}

impl Candidate {
    pub(crate) fn summary(&self) -> &PlanSummary {
        match &self.plan {
            Compiled::Plan(plan) => plan.summary(),
            Compiled::Summary(summary) => summary,
        }
    }

    pub(crate) fn plan(&self) -> &Plan {
        match &self.plan {
            Compiled::Plan(plan) => plan,
            Compiled::Summary(_) => unreachable!("a simulation launches nothing"),
        }
    }

    fn new(name: String, plan: Compiled, written: (Protocol, u32), pin: Option<Pin>) -> Arc<Self> {
        Arc::new(Self {
            name,
            plan,
            written,
            pin,
            loads: Default::default(),
        })
    }
}

/// The most blocks that a schedule gives a rank.
fn written_blocks(verified: &Verified) -> u32 {
    let programs = verified.schedule().programs.iter();
    let blocks = programs.map(|program| program.blocks.len());
    blocks.max().unwrap_or(1) as u32
}

/// One way to serve a call.
pub(crate) struct Selection {
    pub(crate) candidate: Arc<Candidate>,
    pub(crate) extent: Extent,
    pub(crate) cut: Cut,
    /// What runs if a rank vetoes a direct `cut`. Otherwise it is the same.
    pub(crate) fallback: Cut,
    pub(crate) microseconds: f64,
}

/// A loaded schedule and the calls that it asks for.
struct Offer {
    name: String,
    collective: Collective,
    root: Option<Rank>,
    sizes: SizeRange,
    /// Its compiled form, or the other rank count that it is for.
    candidate: Result<Arc<Candidate>, usize>,
}

pub(crate) struct Selector {
    pub(crate) layout: LinkLayout,
    pub(crate) settings: Settings,
    pub(crate) fabric: Fabric,
    pub(crate) map: Map,
    pub(crate) allows_direct: bool,
    purpose: Purpose,
    ranks: usize,
    offers: Vec<Offer>,
    built_ins: Mutex<HashMap<(Algorithm, Collective, usize), Arc<Candidate>>>,
}

impl Selector {
    pub(crate) fn new(
        loaded: Vec<Loaded>,
        ranks: usize,
        fabric: Fabric,
        settings: &Settings,
        purpose: Purpose,
    ) -> Self {
        let offer = |loaded: Loaded| {
            let (name, schedule) = (loaded.name, loaded.schedule.schedule());
            let candidate = if schedule.ranks() == ranks {
                log::info!(target: "oxccl::init", "loaded {name}: {} on {ranks} ranks", schedule.collective);
                Ok(Candidate::new(
                    name.clone(),
                    purpose.plan(&loaded.schedule, fabric, settings),
                    (loaded.protocol.into(), written_blocks(&loaded.schedule)),
                    loaded.pin,
                ))
            } else {
                log::warn!(target: "oxccl::init", "{name} is passed over: it is for {} ranks, not {ranks}", schedule.ranks());
                Err(schedule.ranks())
            };
            Offer {
                name,
                collective: schedule.collective,
                root: loaded.schedule.root(),
                sizes: loaded.sizes,
                candidate,
            }
        };
        let offers: Vec<Offer> = loaded.into_iter().map(offer).collect();
        if (offers.iter()).any(|offer| !settings.algorithms.allows(offer.collective, Family::Msccl))
        {
            logging::warn_once("NCCL_ALGO leaves out MSCCL, so loaded schedules go unused");
        }
        let plans = offers
            .iter()
            .flat_map(|offer| &offer.candidate)
            .map(|candidate| candidate.summary());
        Self {
            layout: fabric.layout(ranks, settings, plans),
            settings: settings.clone(),
            fabric,
            map: Map::flat(ranks, fabric),
            allows_direct: true,
            purpose,
            ranks,
            offers,
            built_ins: Mutex::default(),
        }
    }

    /// Rules out the protocols that the links, as they turned out, cannot carry, and prices them.
    pub(crate) fn fit_to(&mut self, mesh: &Mesh, topology: &Topology) {
        self.allows_direct = mesh.allows_direct();
        self.fabric = self.fabric.with_network(mesh.has_network());
        if let Fabric::Gpus {
            lines_are_atomic, ..
        } = &mut self.fabric
        {
            *lines_are_atomic &= mesh.lines_are_atomic();
        }
        let devices: Vec<_> = (0..self.ranks)
            .map(|rank| mesh.network_devices(rank))
            .collect();
        self.map = Map::new(topology, self.fabric, |a, b| mesh.kind(a, b), &devices);
        for gap in &topology.gpus()[mesh.local_ranks().start].unknown {
            log::info!(target: "oxccl::init", "{gap}");
        }
        if mesh.local_ranks().contains(&0) {
            log::info!(target: "oxccl::init", "rings follow {:?}, node by node", self.map.nodes.members());
            self.warn_of_loose_pins();
        }
    }

    /// What serves a checked call that is not empty, and the loaded schedules that do not.
    pub(crate) fn select(&self, call: &Call) -> Result<(Selection, Vec<PassedOver>), Error> {
        let mut chosen: Option<&Arc<Candidate>> = None;
        let mut passed_over = Vec::new();
        for offer in &self.offers {
            let reason = match (self.match_offer(offer, call), chosen) {
                (Ok(candidate), None) => {
                    chosen = Some(candidate);
                    continue;
                }
                (Ok(_), Some(earlier)) => format!("{} matches first", earlier.name),
                (Err(reason), _) => reason,
            };
            let schedule = offer.name.clone();
            passed_over.push(PassedOver { schedule, reason });
        }
        let candidates = match chosen {
            Some(candidate) => vec![candidate.clone()],
            None => self.built_ins(call)?,
        };
        let ways = candidates
            .iter()
            .filter_map(|candidate| self.fastest(candidate, call));
        match ways.min_by(|a, b| a.microseconds.total_cmp(&b.microseconds)) {
            Some(selection) => Ok((selection, passed_over)),
            None => Err(self.unserved(call, !candidates.is_empty(), &passed_over)),
        }
    }

    /// The fastest way to run each built-in that may serve a checked call.
    pub(crate) fn built_in_ways(&self, call: &Call) -> Result<Vec<Selection>, Error> {
        let candidates = self.built_ins(call)?;
        Ok((candidates
            .iter()
            .filter_map(|each| self.fastest(each, call)))
        .collect())
    }

    fn match_offer<'a>(&self, offer: &'a Offer, call: &Call) -> Result<&'a Arc<Candidate>, String> {
        let SizeRange { min, max } = offer.sizes;
        if offer.collective != call.collective {
            return Err(format!("it is for {}", offer.collective));
        }
        let candidate = (offer.candidate.as_ref())
            .map_err(|ranks| format!("it is for {ranks} ranks, not {}", self.ranks))?;
        if !self
            .settings
            .algorithms
            .allows(call.collective, Family::Msccl)
        {
            return Err("NCCL_ALGO leaves out MSCCL".into());
        }
        match (offer.root, max) {
            (Some(root), _) if root.index() != call.root => Err(format!("it is for root {root}")),
            _ if offer.sizes.contains(call.bytes(self.ranks)) => Ok(candidate),
            (_, Some(max)) => Err(format!("it is for sizes from {min} to {max} bytes")),
            (_, None) => Err(format!("it is for sizes from {min} bytes")),
        }
    }

    fn unserved(&self, call: &Call, has_algorithm: bool, passed_over: &[PassedOver]) -> Error {
        let mut reasons = String::from(match (has_algorithm, call.collective) {
            (true, _) => "NCCL_PROTO allows no protocol that these links can carry",
            (false, Collective::Custom) => "no loaded schedule matches",
            (false, _) => {
                "no loaded schedule matches, and NCCL_ALGO allows no built-in algorithm for it"
            }
        });
        for PassedOver { schedule, reason } in passed_over {
            reasons += &format!("; {schedule}: {reason}");
        }
        Error::Unserved {
            collective: call.collective,
            bytes: call.bytes(self.ranks),
            reasons,
        }
    }
}
