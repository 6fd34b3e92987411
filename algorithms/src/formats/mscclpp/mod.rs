//! MSCCL++'s execution plans, in the JSON of its release 0.8 and later.
//!
//! A plan has one-sided accesses, which a [`Schedule`] cannot express, so it is checked in its own
//! terms first. At each of several [`sizes`], [`progress`] finds an order of its steps, [`replay`]
//! runs some calls in that order, [`races`] shows that no other order gives other data, and
//! [`result`] checks that data. Then [`lower`] writes the data flow as a schedule, which goes
//! through the verifier and the compiler like any other.

mod budget;
mod call;
mod graph;
mod json;
mod lower;
mod memory;
mod notes;
mod operations;
mod plan;
mod progress;
mod queues;
mod races;
mod read;
mod replay;
mod result;
mod rounds;
mod sizes;
mod tables;

use std::io::Read;

use self::budget::Budget;
use self::call::Call;
use self::json::Document;
use self::plan::Plan;
use self::replay::Replay;
use self::sizes::Sizes;
use super::xml::{Reading, unreadable};
use crate::ir::{Finding, Rank, Refusal, Schedule, Verdict, limits};

/// Reads a plan, checks it, and gives the schedule with its data flow.
pub fn read_bytes(bytes: impl Read) -> Result<Reading, Refusal> {
    let mut text = Vec::new();
    let read = bytes.take(limits::PLAN_BYTES + 1).read_to_end(&mut text);
    if read.map_err(|error| unreadable(&error))? as u64 > limits::PLAN_BYTES {
        let text = format!("the plan is larger than {} MiB", limits::PLAN_BYTES >> 20);
        return Err(Refusal::malformed(0, text));
    }
    let text = str::from_utf8(&text)
        .map_err(|_| Refusal::malformed(0, "this is not UTF-8 text; save the file as UTF-8"))?;
    let document = Document::new(text);
    let checked = read::plan(&document).and_then(|plan| Ok((check(&plan)?, plan)));
    let mut remarks = document.remarks.into_inner().into_findings();
    match checked {
        Ok(((schedule, mut notes), plan)) => {
            remarks.extend(notes::remarks(&plan));
            notes.extend(notes::notes(&plan));
            Ok(Reading {
                schedule,
                remarks,
                notes,
            })
        }
        Err(mut refusal) => {
            // What was ignored may be the cause.
            refusal.findings.extend(remarks);
            Err(refusal)
        }
    }
}

/// Checks the sizes, and refuses with the gravest verdict of any.
fn check(plan: &Plan) -> Result<(Schedule, Vec<Finding>), Refusal> {
    let mut budget = Budget::new((plan.ops().count() + plan.operands().count()) as u64);
    let (mut sizes, mut found) = (Sizes::new(plan, &budget)?, Found::default());
    for units in sizes.of_groups(&mut budget)? {
        if let Err(end) = found.try_size(plan, &mut sizes, units, &mut budget) {
            // A limit hides no fault that is already known.
            return Err(found.gravest.unwrap_or(end));
        }
    }
    let checked = rounds::sweep(plan, &mut sizes, &budget, |sizes, units, budget| {
        found.try_size(plan, sizes, units, budget)
    });
    match (found.gravest, found.schedule) {
        (None, Some(schedule)) => Ok((schedule, found.note.into_iter().chain(checked).collect())),
        (refusal, _) => Err(refusal.unwrap_or_else(|| Refusal::malformed(0, "it serves no size"))),
    }
}

/// What the sizes so far have given.
#[derive(Default)]
struct Found {
    schedule: Option<Schedule>,
    root: Option<Rank>,
    note: Option<Finding>,
    gravest: Option<Refusal>,
}

impl Found {
    /// Keeps any fault. Fails if there is no going on: at a limit, or after a deadlock.
    fn try_size(
        &mut self,
        plan: &Plan,
        sizes: &mut Sizes,
        units: u64,
        budget: &mut Budget,
    ) -> Result<(), Refusal> {
        if let Some(deadlock) = (self.gravest.as_ref()).filter(|it| it.verdict == Verdict::Deadlock)
        {
            return Err(deadlock.clone());
        }
        let Some(layout) = sizes.layout(units, budget)? else {
            return Ok(());
        };
        let is_first = self.schedule.is_none() && self.gravest.is_none();
        let checked = Call::new(plan, &layout, budget).and_then(|call| self.check(&call, budget));
        let mut refusal = match checked {
            Err(refusal) if refusal.verdict != Verdict::Malformed => refusal,
            other => return other,
        };
        if !is_first {
            let (chunk, size) = (layout.chunk_bytes, sizes.bytes(units));
            let text =
                format!("this depends on the size: it shows at {size} bytes, in chunks of {chunk}");
            refusal.findings.push(Finding::new(0, text));
        }
        let verdicts = (refusal.verdict, self.gravest.as_ref().map(Refusal::verdict));
        if let (Verdict::Deadlock, _) | (_, None) | (Verdict::Race, Some(Verdict::WrongResult)) =
            verdicts
        {
            self.gravest = Some(refusal);
        }
        Ok(())
    }

    fn check(&mut self, call: &Call, budget: &mut Budget) -> Result<(), Refusal> {
        let order = progress::order(call, Default::default(), budget)?;
        let (replay, last_places) = Replay::new(call, &order, budget)?;
        if !last_places.is_empty() {
            // What finishes with each wait served as late as it can be, finishes in every order.
            progress::order(call, last_places, budget)?;
        }
        let note = races::check(call, &replay, budget)?;
        self.note = self.note.take().or(note);
        result::check_flags(call, &replay)?;
        result::check(call, &replay, &mut self.root)?;
        if self.schedule.is_none() {
            self.schedule = Some(lower::schedule(call, &replay, budget)?);
        }
        Ok(())
    }
}
