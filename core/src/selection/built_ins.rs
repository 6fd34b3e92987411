//! Which built-ins may serve a call, and their plans.

use std::fmt::Display;
use std::sync::Arc;

use oxccl_algorithms::tools::{VerifiedPart, verify_part};
use oxccl_algorithms::{Algorithm, Rank, Request, Verified, verify};
use oxccl_kernels::{MAX_MEMBERS, PlanSummary};

use super::candidate::{Candidate, Compiled, Purpose, Stage, written_blocks};
use super::large::{self, is_large};
use super::{Selection, Selector};
use crate::settings::{FixedOrder, logging};
use crate::{Call, Collective, Error, Family, Protocol, lock};

/// Whether some rank needs a link to every other, whose memory a large job cannot spare.
fn links_all_pairs(algorithm: &Algorithm) -> bool {
    matches!(algorithm, Algorithm::AllPairs | Algorithm::OneShot)
}

impl Selector {
    /// The built-ins that a call's options may select.
    pub(super) fn built_ins(&self, call: &Call) -> Result<Vec<Arc<Candidate>>, Error> {
        self.candidates(self.algorithms(call.collective), call)
    }

    pub(super) fn candidates(
        &self,
        algorithms: Vec<Algorithm>,
        call: &Call,
    ) -> Result<Vec<Arc<Candidate>>, Error> {
        let candidate = |algorithm| self.built_in(algorithm, call);
        algorithms.into_iter().map(candidate).collect()
    }

    /// The built-ins that the cost model, or a tuner, chooses from.
    ///
    /// On one node, all-reduce and reduce-scatter keep to those that add all inputs on one rank, in
    /// rank order. These round once, and give an element the same bits in any call and at any place.
    pub(super) fn default_algorithms(&self, collective: Collective) -> Vec<Algorithm> {
        let mut algorithms = self.algorithms(collective);
        if matches!(
            collective,
            Collective::AllReduce | Collective::ReduceScatter
        ) && self.topology.nodes.members().len() == 1
            && algorithms.contains(&Algorithm::AllPairs)
        {
            algorithms.retain(|it| matches!(it, Algorithm::AllPairs | Algorithm::OneShot));
        }
        algorithms
    }

    /// The built-ins that the settings and the nodes leave.
    fn algorithms(&self, collective: Collective) -> Vec<Algorithm> {
        let mut algorithms = self.allowed(collective);
        let nodes = &self.topology.nodes;
        // With one level of nodes, this is the only hierarchical schedule that no other built-in has.
        let shares_reduce = collective == Collective::Reduce && nodes.members().len() == 1;
        if is_large(nodes, &self.settings) {
            if !algorithms.iter().all(links_all_pairs) {
                algorithms.retain(|algorithm| !links_all_pairs(algorithm));
            }
        } else if algorithms.len() > 1 && !nodes.have_two_levels() && !shares_reduce {
            algorithms.retain(|&algorithm| algorithm != Algorithm::Hierarchical);
        }
        // A choice by size would change the reduction order. All pairs has the fewest hops, but
        // between nodes it sends more than a ring.
        if self.fixes_order() && collective.has_operator() {
            let is_best = |it: &Algorithm| *it == Algorithm::AllPairs && nodes.members().len() == 1;
            algorithms.sort_by_key(|algorithm| !is_best(algorithm));
            algorithms.truncate(1);
        }
        algorithms
    }

    /// The built-ins that `NCCL_ALGO` allows, or all if it leaves none for a call that NCCL runs.
    fn allowed(&self, collective: Collective) -> Vec<Algorithm> {
        let set = &self.settings.algorithms;
        let allows = |algorithm: &Algorithm| set.allows(collective, Family::BuiltIn(*algorithm));
        let serving = (Algorithm::ALL.into_iter()).filter(|algorithm| algorithm.serves(collective));
        let allowed: Vec<_> = serving.clone().filter(allows).collect();
        let names_nccl_only = set.names_nccl_only(collective);
        let is_msccl_alone = !names_nccl_only && !Algorithm::ALL.iter().any(allows);
        if !allowed.is_empty() || is_msccl_alone || collective == Collective::Custom {
            return allowed;
        }
        if self.obeys_settings(collective) {
            if !names_nccl_only {
                return allowed;
            }
            logging::warn_once(
                "NCCL_ALGO leaves some calls only algorithms that oxccl lacks; using the fastest built-in for those",
            );
        }
        serving.collect()
    }

    /// Whether NCCL applies `NCCL_ALGO` and `NCCL_PROTO`. It does not to what it builds from sends
    /// and receives, nor to the copy that one rank makes.
    pub(super) fn obeys_settings(&self, collective: Collective) -> bool {
        use Collective::{AllToAll, Gather, Scatter};
        self.ranks > 1 && !matches!(collective, AllToAll | Gather | Scatter)
    }

    /// Whether each element must be reduced in one order, in calls of every size.
    fn fixes_order(&self) -> bool {
        let needed = match self.topology.nodes.members().len() {
            1 => FixedOrder::OnOneNode,
            _ => FixedOrder::Always,
        };
        // A program can change `algorithms` after `fixed_order` was derived from it.
        self.settings.fixed_order >= needed && self.settings.algorithms.has_only_trees()
    }

    pub(super) fn request(&self, call: &Call) -> Request {
        Request::new(call.collective, self.ranks as u32)
            .with_root(Rank(call.root as u32))
            .with_one_tree(self.fixes_order())
    }

    fn failure(&self, algorithm: Algorithm, cause: impl Display) -> Error {
        Error::Unsupported(format!("{algorithm} on {} ranks: {cause}", self.ranks))
    }

    pub(super) fn generate(&self, algorithm: Algorithm, call: &Call) -> Result<Verified, Error> {
        let schedule = algorithm
            .generate_on(&self.request(call), &self.topology.nodes)
            .map_err(|error| self.failure(algorithm, error))?;
        verify(schedule).map_err(|refusal| self.failure(algorithm, refusal))
    }

    /// The part that stands for a built-in in a large job, if it has one.
    fn part(&self, algorithm: Algorithm, call: &Call) -> Result<Option<VerifiedPart>, Error> {
        let grid =
            large::grid(&self.topology.nodes, &self.settings).filter(|_| self.has_equal_wires);
        let prove = |grid| {
            let part = algorithm.part(&self.request(call), &grid)?;
            Some(verify_part(part, call.collective, grid))
        };
        let proved = grid.and_then(prove).transpose();
        proved.map_err(|refusal| self.failure(algorithm, refusal))
    }

    /// `selection`, ready to run. The cut is made anew, so that it rests on the verified plan alone.
    pub(super) fn planned(&self, selection: Selection, call: &Call) -> Result<Selection, Error> {
        let Selection { candidate, cut, .. } = &selection;
        if candidate.is_planned() || self.purpose == Purpose::Predicting {
            return Ok(selection);
        }
        let algorithm = candidate
            .name
            .parse()
            .expect("loaded schedules are planned");
        let planned = self.compiled(algorithm, call, Stage::Plan)?;
        (self.fastest_with(&planned, call, cut.protocol, cut.blocks))
            .ok_or_else(|| self.failure(algorithm, "its plan does not fit the links"))
    }

    pub(super) fn built_in(
        &self,
        algorithm: Algorithm,
        call: &Call,
    ) -> Result<Arc<Candidate>, Error> {
        // Only a literal run looks at the blocks that a schedule was written with.
        let stage = match self.settings.literal {
            true => Stage::Plan,
            false => Stage::Summary,
        };
        self.compiled(algorithm, call, stage)
    }

    fn compiled(
        &self,
        algorithm: Algorithm,
        call: &Call,
        stage: Stage,
    ) -> Result<Arc<Candidate>, Error> {
        let mut built_ins = lock(&self.built_ins);
        let key = (algorithm, call.collective, call.root, stage);
        if let Some(candidate) = built_ins.get(&key) {
            return Ok(candidate.clone());
        }
        let is_remote = |a: Rank, b: Rank| self.topology.wiring.is_network(a.0, b.0);
        if links_all_pairs(&algorithm) && self.ranks > MAX_MEMBERS {
            let cause = format!("it takes at most {MAX_MEMBERS}, and NCCL_ALGO allows no other");
            return Err(self.failure(algorithm, cause));
        }
        let (plan, blocks) = match (stage, self.part(algorithm, call)?) {
            (_, Some(part)) => {
                let purpose = match stage {
                    Stage::Summary => Purpose::Predicting,
                    Stage::Plan => self.purpose,
                };
                (purpose.plan_part(&part, &is_remote, &self.settings), 1)
            }
            (Stage::Summary, None) => {
                let flow = (algorithm.dataflow(&self.request(call), &self.topology.nodes))
                    .map_err(|error| self.failure(algorithm, error))?;
                let summary = PlanSummary::new(&flow, false, &is_remote, self.allows_direct);
                (Compiled::Summary(summary.into()), 1)
            }
            (Stage::Plan, None) => {
                let verified = self.generate(algorithm, call)?;
                let plan = self.purpose.plan(&verified, &is_remote, &self.settings);
                (plan, written_blocks(&verified))
            }
        };
        let written = (Protocol::Simple, blocks);
        let candidate = Candidate::new(algorithm.name().into(), plan, written, None);
        Ok(built_ins.entry(key).or_insert(candidate).clone())
    }
}
