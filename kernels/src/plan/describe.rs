//! What each pass did, in words, counted from the finished plan.

use super::{Form, Plan, Safety, Shape};
use crate::plan::table::{Operand, place};
use crate::types::Protocol;

impl Plan {
    /// Each pass's name and its result.
    pub fn describe_passes(&self) -> Vec<(&'static str, String)> {
        let (classes, staged) = (self.summary.classes, &self.staged);
        let summary = &self.summary.staged;
        let tasks = || staged.tables.iter().flat_map(|table| &table.tasks);
        let sinks = tasks().map(|task| task.sinks).max().unwrap_or(0);
        let sources = self.shapes.iter().map(Shape::sources).max().unwrap_or(0);
        let direct = match &self.direct {
            Some(direct) => format!(
                "uses peers' buffers in place of FIFOs: of {} staged transfers and copies {} remain, at a depth of {}",
                cells(staged),
                cells(direct),
                self.summary.form(Protocol::Direct).depth
            ),
            None => "skipped, since this custom schedule adds, or reads its own output".into(),
        };
        let order = match staged.safety {
            Safety::Free => "no store can overtake a read",
            Safety::OrderedInPlace => "ticks are kept in order when in place",
            Safety::Ordered | Safety::Unsafe => "ticks are kept in order",
        };
        let veto = match self.is_direct_in_place() {
            true => "",
            false => "; a direct call runs staged if a rank is in place",
        };
        vec![
            (
                "classes",
                format!(
                    "merges chunks that flow alike: from {} in a share to {}",
                    classes.columns(),
                    classes.count,
                ),
            ),
            (
                "fuse",
                format!(
                    "folds steps into tasks: {} on all ranks, with a fan-in of up to {sources} and a fan-out of up to {sinks}",
                    tasks().count()
                ),
            ),
            ("direct", direct),
            (
                "in_place",
                format!("protects inputs that outputs overlay: {order}{veto}"),
            ),
            (
                "form",
                format!(
                    "pipelines the staged tasks to a depth of {}: a FIFO needs {} frames, each of width {}",
                    summary.depth,
                    summary.local.hold + 1,
                    summary.local.cells
                ),
            ),
            (
                "progress",
                "rules out deadlock: no tick waits for a later one".into(),
            ),
        ]
    }
}

fn cells(form: &Form) -> usize {
    let operands = form.tables.iter().flat_map(|table| &table.operands);
    let is_filled = |operand: &&Operand| operand.place() == place::OUTBOX;
    operands.filter(is_filled).count()
}
