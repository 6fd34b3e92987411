//! What each pass did, in words, counted from the finished plan.

use super::in_place::Safety;
use super::{Form, Plan, Shape};
use crate::table::{Operand, place};

impl Plan {
    /// Each pass's name and its result.
    pub fn account(&self) -> Vec<(&'static str, String)> {
        let (classes, staged) = (self.classes, &self.staged);
        let steps = || staged.tables.iter().flat_map(|table| &table.steps);
        let sinks = steps().map(|step| step.sinks).max().unwrap_or(0);
        let sources = self.shapes.iter().map(Shape::sources).max().unwrap_or(0);
        let direct = match &self.direct {
            Some(direct) => format!(
                "staged transfers and copies: {} before, {} after; depth: {}",
                cells(staged),
                cells(direct),
                direct.depth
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
                    "chunks in a share: {}; classes: {}; chunks that each task serves: {}",
                    classes.columns(),
                    classes.count,
                    classes.run * classes.repeats
                ),
            ),
            (
                "fuse",
                format!(
                    "tasks: {}; most sources of one: {sources}; most sinks: {sinks}; shapes: {}",
                    steps().count(),
                    self.shapes.len()
                ),
            ),
            ("direct", direct),
            ("in_place", format!("{order}{veto}")),
            (
                "form",
                format!(
                    "staged depth: {}; cells in a frame: {}; frames in a FIFO: at least {}",
                    staged.depth,
                    staged.frame_cells,
                    staged.hold + 1
                ),
            ),
            (
                "progress",
                "proved that no tick waits for a later one".into(),
            ),
        ]
    }
}

fn cells(form: &Form) -> usize {
    let operands = form.tables.iter().flat_map(|table| &table.operands);
    let is_filled = |operand: &&Operand| operand.place() == place::OUTBOX;
    operands.filter(is_filled).count()
}
