//! The schedules that selection chooses from, and the way that it chooses to run one.

use std::sync::{Arc, OnceLock};

use oxccl_algorithms::cost::Load;
use oxccl_algorithms::tools::VerifiedPart;
use oxccl_algorithms::{Rank, Verified};
use oxccl_kernels::{Cut, Extent, IsRemote, Plan, PlanSummary};

use crate::settings::catalog::{self, CatalogEntry, Pin};
use crate::{Protocol, Settings};

/// A compiled schedule, loaded or built in.
pub(crate) struct Candidate {
    pub(crate) name: String,
    plan: Compiled,
    /// The protocol and block count that the schedule was written with.
    pub(super) written: (Protocol, u32),
    pub(crate) pin: Option<Pin>,
    /// The plan's traffic on each wire when staged, and when direct.
    pub(super) loads: [OnceLock<Load>; 2],
    pub(super) most_blocks: OnceLock<u32>,
}

#[derive(Clone)]
pub(super) enum Compiled {
    Plan(Arc<Plan>),
    /// For [`Purpose::Predicting`], and for a built-in that has yet to be chosen.
    Summary(Arc<PlanSummary>),
}

/// How far a built-in has been compiled.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Stage {
    /// Far enough to compare it with others.
    Summary,
    /// Verified and planned, as it is once a call has chosen it.
    Plan,
}

/// What a selector's plans are for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    Running,
    /// In a large job, a process plans for its own rank alone.
    RunningRank(Rank),
    /// A simulation needs only a plan's summary, which is far quicker to make.
    Predicting,
}

impl Purpose {
    /// The plan of each entry that is for so many `ranks`.
    pub(super) fn plan_all(
        self,
        entries: &[CatalogEntry],
        ranks: usize,
        is_remote: IsRemote,
        settings: &Settings,
    ) -> Vec<Option<Compiled>> {
        catalog::once_for_each(entries, |verified| {
            (verified.schedule().ranks() == ranks).then(|| self.plan(verified, is_remote, settings))
        })
    }

    pub(super) fn plan(
        self,
        verified: &Verified,
        is_remote: IsRemote,
        settings: &Settings,
    ) -> Compiled {
        if self == Self::Predicting {
            let summary = PlanSummary::new(verified.dataflow(), settings.literal, is_remote, true);
            return Compiled::Summary(summary.into());
        }
        if let Self::RunningRank(rank) = self {
            let plan = Plan::of_rank(verified, rank, settings.literal, is_remote);
            return Compiled::of_rank(plan, settings);
        }
        let mut plan = Plan::across(verified, settings.literal, is_remote);
        if settings.traces {
            plan.trace(verified);
        }
        Compiled::Plan(plan.into())
    }

    /// As [`Self::plan`], for the schedule that `part` stands for.
    pub(super) fn plan_part(
        self,
        part: &VerifiedPart,
        is_remote: IsRemote,
        settings: &Settings,
    ) -> Compiled {
        let literal = settings.literal;
        match self {
            Self::RunningRank(rank) => {
                Compiled::of_rank(Plan::of_part(part, rank, literal, is_remote), settings)
            }
            _ => Compiled::Summary(PlanSummary::of_part(part, literal, is_remote).into()),
        }
    }
}

impl Compiled {
    fn of_rank(mut plan: Plan, settings: &Settings) -> Self {
        if settings.traces {
            plan.trace_tasks();
        }
        Self::Plan(plan.into())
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
            Compiled::Summary(_) => {
                unreachable!("selection plans what it chooses, unless it predicts")
            }
        }
    }

    pub(super) fn is_planned(&self) -> bool {
        matches!(self.plan, Compiled::Plan(_))
    }

    pub(super) fn new(
        name: String,
        plan: Compiled,
        written: (Protocol, u32),
        pin: Option<Pin>,
    ) -> Arc<Self> {
        Arc::new(Self {
            name,
            plan,
            written,
            pin,
            loads: Default::default(),
            most_blocks: OnceLock::new(),
        })
    }
}

/// The most blocks that a schedule gives a rank.
pub(super) fn written_blocks(verified: &Verified) -> u32 {
    let programs = verified.schedule().programs.iter();
    let blocks = programs.map(|program| program.blocks.len());
    blocks.max().unwrap_or(1) as u32
}

/// One way to serve a call.
#[derive(Clone)]
pub(crate) struct Selection {
    pub(crate) candidate: Arc<Candidate>,
    pub(crate) extent: Extent,
    pub(crate) cut: Cut,
    /// What runs if a rank vetoes a direct `cut`. It equals any other `cut`.
    pub(crate) fallback: Cut,
    /// The cost model's estimate.
    pub(crate) microseconds: f64,
}
