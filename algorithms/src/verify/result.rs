//! Compares what a run leaves in memory with the collective's definition.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::contents::Contents;
use super::memory::Cell;
use super::run::Execution;
use super::steps::StepId;
use crate::ir::dataflow::{Origin, Value, ValueId};
use crate::ir::{Buffer, Collective, Finding, Placement, Rank, Refusal, Schedule, Verdict, limits};
use crate::ir::{Culprit, Faults};

/// What an output chunk must hold: one chunk of one rank's input, or its sum over all ranks.
#[derive(Clone, Copy)]
pub struct Expected {
    from: Option<Rank>,
    chunk: u32,
}

impl Expected {
    pub fn is_in(self, contents: &Contents, value: ValueId) -> bool {
        match self.from {
            Some(rank) => contents.copy_of(value) == Some((rank, self.chunk)),
            None => contents.full_sum_of(value) == Some(self.chunk),
        }
    }

    /// What `value` lacks and what it has too much of. `noun` is the word for a rank.
    pub fn difference(self, contents: &Contents, value: ValueId, noun: &str) -> String {
        let mut lacking: BTreeSet<_> = match self.from {
            Some(rank) => [rank].into(),
            None => (0..contents.ranks).map(Rank).collect(),
        };
        let mut terms = contents.expand(value);
        terms.sort_by_key(|(term, _)| term.rank);
        let mut extra = Vec::new();
        for (term, times) in terms {
            let rank = term.rank;
            let is_wanted = term.origin == Origin::Input(self.chunk) && lacking.remove(&rank);
            if times > u32::from(is_wanted) {
                extra.push(match term.origin {
                    Origin::Input(chunk) if is_wanted => {
                        format!("{noun} {rank}'s i[{chunk}] again")
                    }
                    Origin::Input(chunk) => format!("{noun} {rank}'s i[{chunk}]"),
                    Origin::PriorOutput(chunk) => {
                        format!("{noun} {rank}'s uninitialised o[{chunk}]")
                    }
                    _ => format!("{noun} {rank}'s uninitialised scratch"),
                });
            }
        }
        let name = |rank| format!("{noun} {rank}'s i[{}]", self.chunk);
        let lacking = lacking.into_iter().map(name).collect();
        let clauses = [("lacks", lacking), ("wrongly includes", extra)];
        let clauses = clauses.into_iter().filter(|(_, terms)| !terms.is_empty());
        let clauses = clauses.map(|(verb, terms)| format!("{verb} {}", abridge(terms)));
        clauses.collect::<Vec<_>>().join(" and ")
    }
}

/// What each of `values` adds up, if that is within the limits.
pub fn contents_of(values: &[Value], ranks: usize) -> Result<Contents<'_>, Refusal> {
    let most = limits::walked_terms(values.len());
    Contents::new(values, ranks, most).ok_or_else(|| {
        let text = format!("its distinct sums over all ranks have more than {most} terms");
        Refusal::malformed(0, text)
    })
}

/// `None` if the collective does not say.
pub fn expected(
    schedule: &Schedule,
    root: Option<Rank>,
    rank: Rank,
    chunk: u32,
) -> Option<Expected> {
    let share = schedule.share_chunks();
    let (owner, within) = (Rank(chunk / share), chunk % share);
    let own_share = || rank.0 * share + within;
    let (from, chunk) = match schedule.collective {
        Collective::AllReduce | Collective::Reduce => (None, chunk),
        Collective::AllGather | Collective::Gather => (Some(owner), within),
        Collective::ReduceScatter => (None, own_share()),
        Collective::AllToAll => (Some(owner), own_share()),
        Collective::Broadcast => (root, chunk),
        Collective::Scatter => (root, own_share()),
        Collective::Custom => return None,
    };
    Some(Expected { from, chunk })
}

/// Whether the caller looks at the output of `rank`.
pub fn has_output(collective: Collective, root: Option<Rank>, rank: Rank) -> bool {
    !matches!(collective, Collective::Reduce | Collective::Gather) || root == Some(rank)
}

/// The root for which the most output chunks are right, so that a faulty schedule is explained
/// against the root that its author meant.
pub fn infer_root(schedule: &Schedule, outcomes: &[Totals]) -> Option<Rank> {
    if !schedule.collective.has_root() {
        return None;
    }
    let collects = matches!(schedule.collective, Collective::Reduce | Collective::Gather);
    // For each rank as the root: the chunks that are right, then the terms that got anywhere near.
    let mut scores = vec![(0u64, 0u64); schedule.ranks()];
    for outcome in outcomes {
        for (rank, chunk) in every_chunk(schedule, schedule.output_chunks()) {
            let Some(value) = outcome.output(rank, chunk) else {
                continue;
            };
            let sender = outcome.contents.copy_of(value).map(|(sender, _)| sender);
            if let Some(root) = if collects { Some(rank) } else { sender } {
                let wanted = expected(schedule, Some(root), rank, chunk);
                let score = &mut scores[root.index()];
                score.0 +=
                    u64::from(wanted.is_some_and(|wanted| wanted.is_in(&outcome.contents, value)));
                score.1 += u64::from(outcome.contents.terms(value));
            }
        }
    }
    let best = (0..).zip(scores).min_by_key(|&(_, score)| Reverse(score));
    best.map(|(rank, _)| Rank(rank))
}

fn every_chunk(schedule: &Schedule, chunks: u32) -> impl Iterator<Item = (Rank, u32)> {
    (0..schedule.ranks() as u32).flat_map(move |rank| (0..chunks).map(move |c| (Rank(rank), c)))
}

/// A finished run and what its values add up.
pub struct Totals<'a> {
    pub run: &'a Execution<'a>,
    schedule: &'a Schedule,
    pub contents: Contents<'a>,
}

impl<'a> Totals<'a> {
    pub fn new(run: &'a Execution<'a>) -> Result<Self, Refusal> {
        let schedule = run.steps.schedule;
        let contents = contents_of(&run.values, schedule.ranks())?;
        Ok(Self {
            run,
            schedule,
            contents,
        })
    }

    /// The cells whose final contents `check` relies on: the outputs, and inputs that were written
    /// but seem unchanged.
    pub fn promised_cells(&self, root: Option<Rank>) -> impl Iterator<Item = Cell> {
        let cell = |rank, location| self.run.memory.cell(rank, location);
        let outputs = self.output_chunks(root);
        let restored = self.written_inputs(false);
        outputs
            .map(move |(rank, chunk)| cell(rank, Buffer::Output.at(chunk)))
            .chain(restored.map(move |(rank, chunk, _)| cell(rank, Buffer::Input.at(chunk))))
    }

    pub fn check(&self, root: Option<Rank>) -> Result<(), Refusal> {
        let culprit = |rank, location| Culprit {
            step: self
                .run
                .last_move(rank, location)
                .and_then(|last| last.step),
            other: None,
            chunk: Some((rank, location)),
            placement: Some(self.run.placement),
        };
        let mut faults = Faults::default();
        for (rank, chunk) in self.output_chunks(root) {
            if let Some(wanted) = expected(self.schedule, root, rank, chunk)
                && !(self.output(rank, chunk))
                    .is_some_and(|value| wanted.is_in(&self.contents, value))
            {
                faults.add(culprit(rank, Buffer::Output.at(chunk)), || {
                    self.describe(rank, chunk, wanted)
                });
            }
        }
        for (rank, chunk, writer) in self.written_inputs(true) {
            faults.add(culprit(rank, Buffer::Input.at(chunk)), || {
                self.run.steps.get(writer).finding(format!(
                    "changes i[{chunk}], but out of place the input must stay as it is"
                ))
            });
        }
        faults.refuse_as(Verdict::WrongResult)
    }

    fn output_chunks(&self, root: Option<Rank>) -> impl Iterator<Item = (Rank, u32)> {
        every_chunk(self.schedule, self.schedule.output_chunks())
            .filter(move |&(rank, _)| has_output(self.schedule.collective, root, rank))
    }

    fn output(&self, rank: Rank, chunk: u32) -> Option<ValueId> {
        Some(self.run.last_move(rank, Buffer::Output.at(chunk))?.value)
    }

    /// The input chunks that a step writes although the caller expects them to stay, each with
    /// its last writer: those that end up `changed`, or else those that do not.
    fn written_inputs(&self, changed: bool) -> impl Iterator<Item = (Rank, u32, StepId)> {
        let must_stay = self.run.placement == Placement::OutOfPlace
            && self.schedule.collective != Collective::Custom;
        let chunks = if must_stay {
            self.schedule.input_chunks()
        } else {
            0
        };
        every_chunk(self.schedule, chunks).filter_map(move |(rank, chunk)| {
            let last = self.run.last_move(rank, Buffer::Input.at(chunk))?;
            let differs = self.contents.copy_of(last.value) != Some((rank, chunk));
            (differs == changed).then_some((rank, chunk, last.step?))
        })
    }

    fn describe(&self, rank: Rank, chunk: u32, wanted: Expected) -> Finding {
        let location = Buffer::Output.at(chunk);
        let subject = format!("{}, rank {rank}'s {location}", self.run.placement);
        let last = self.run.last_move(rank, location);
        let Some((step, value)) = last.and_then(|last| Some((last.step?, last.value))) else {
            let content = match wanted.from {
                Some(from) => format!("rank {from}'s i[{}]", wanted.chunk),
                None => format!("the sum of every rank's i[{}]", wanted.chunk),
            };
            return Finding::new(
                0,
                format!("{subject} is never written; it must hold {content}"),
            );
        };
        let (writer, fault) = (
            self.run.steps.get(step),
            wanted.difference(&self.contents, value, "rank"),
        );
        let text = format!("{subject} {fault}; it was last written by {writer}");
        Finding::new(writer.step.line, text)
    }
}

fn abridge(mut terms: Vec<String>) -> String {
    const SHOWN: usize = 4;
    if terms.len() > SHOWN {
        let more = terms.len() - SHOWN;
        terms.truncate(SHOWN);
        terms.push(format!("{more} more"));
    }
    terms.join(", ")
}
