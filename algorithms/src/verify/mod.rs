//! The verifier.
//!
//! It checks the schedule's numbers ([`structure`]), pairs sends with receives ([`connections`]),
//! and finds one order in which all steps can run ([`graph`]). It runs them in that order on
//! symbolic chunks ([`run`]), shows that no other order gives other outputs ([`races`]), and
//! compares those outputs with the collective's definition ([`result`]). Of a regular schedule it can
//! check one part in this way, and prove the rest by [`symmetry`].

mod connections;
pub(crate) mod contents;
mod extract;
mod fifo;
mod graph;
mod memory;
mod notes;
mod precedence;
mod races;
pub(crate) mod replication;
pub(crate) mod result;
mod run;
mod steps;
pub(crate) mod structure;
mod symmetry;
mod trace;

pub use fifo::fifo_slots;
pub use symmetry::{VerifiedPart, verify_part};
pub use trace::{Handled, Moves, TracedMove, handled, trace};

use crate::ir::dataflow::Dataflow;
use crate::ir::{Builder, Collective, Finding, Rank, Refusal, Schedule};
use graph::WaitGraph;
use result::Totals;
use run::Execution;
use steps::Steps;

/// A schedule that is proved right. Only [`verify`] makes one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Verified {
    pub(crate) schedule: Schedule,
    pub(crate) proof: Proof,
}

/// What the verifier learns about a schedule that is right.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Proof {
    root: Option<Rank>,
    dataflow: Dataflow,
    pub notes: Vec<Finding>,
    /// How many of the notes, from the first, are the reader's.
    pub remarks: usize,
}

impl Verified {
    /// The schedule as written.
    pub fn schedule(&self) -> &Schedule {
        &self.schedule
    }

    /// The root that its data flow implies, if the collective has one.
    pub fn root(&self) -> Option<Rank> {
        self.proof.root
    }

    /// What it computes: out of place if it declares that placement, else in place.
    #[doc(hidden)]
    pub fn dataflow(&self) -> &Dataflow {
        &self.proof.dataflow
    }

    /// Oddities that leave it right, but that its author may not have meant.
    pub fn notes(&self) -> &[Finding] {
        &self.proof.notes
    }

    /// The notes on what its file holds and oxccl ignores, which a user should see unasked.
    #[doc(hidden)]
    pub fn remarks(&self) -> &[Finding] {
        &self.proof.notes[..self.proof.remarks]
    }
}

/// Proves that a schedule is well formed, finishes, and gives the collective's result under any
/// timing, in each placement that it declares.
pub fn verify(schedule: Schedule) -> Result<Verified, Refusal> {
    let proof = prove(&schedule)?;
    Ok(Verified { schedule, proof })
}

impl Builder {
    /// Ends the round and verifies the schedule, which has `chunks` in the larger of its buffers.
    ///
    /// The schedule declares each placement in which it is right. If there is none, the error
    /// tells what goes wrong out of place.
    pub fn build(
        self,
        name: &str,
        collective: Collective,
        chunks: u32,
    ) -> Result<Verified, Refusal> {
        let mut schedule = self.checked(name, collective, chunks)?;
        let mut prove_for = |in_place, out_of_place| {
            (schedule.in_place, schedule.out_of_place) = (in_place, out_of_place);
            prove(&schedule)
        };
        let proof = (prove_for(true, true).or_else(|_| prove_for(false, true)))
            .or_else(|refusal| prove_for(true, false).or(Err(refusal)))?;
        Ok(Verified { schedule, proof })
    }
}

pub fn prove(schedule: &Schedule) -> Result<Proof, Refusal> {
    structure::check(schedule)?;
    let steps = Steps::new(schedule);
    let graph = WaitGraph::new(&steps)?;
    graph.check(&steps)?;

    let runs: Vec<_> = (schedule.placements())
        .map(|placement| Execution::new(&steps, &graph, placement))
        .collect();
    let outcomes: Vec<_> = runs.iter().map(Totals::new).collect::<Result<_, _>>()?;
    let root = result::infer_root(schedule, &outcomes);
    for outcome in &outcomes {
        races::check(&graph, outcome, root)?;
    }
    for outcome in &outcomes {
        outcome.check(root)?;
    }

    let dataflow = extract::dataflow(&runs[0], root);
    let notes = notes::collect(&runs, &dataflow);
    Ok(Proof {
        root,
        dataflow,
        notes,
        remarks: 0,
    })
}
