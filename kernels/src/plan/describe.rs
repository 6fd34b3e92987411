//! What each pass did, counted from the finished plan, in words for a schedule's author.

use oxccl_algorithms::counted;

use super::{Form, Plan, Safety, Shape};
use crate::plan::table::{Operand, place};

impl Plan {
    /// Each pass's name and its result.
    pub fn describe_passes(&self) -> Vec<(&'static str, String)> {
        let progress = "it is proved free of deadlock at every size, whatever its FIFO need";
        vec![
            ("classes", self.describe_classes()),
            ("fuse", self.describe_fusion()),
            ("direct", self.describe_direct()),
            ("in_place", self.describe_in_place()),
            ("form", self.describe_pipeline()),
            ("progress", progress.into()),
        ]
    }

    fn describe_classes(&self) -> String {
        let classes = self.summary.classes;
        match (classes.columns(), classes.count) {
            (before, after) if before == after => {
                "no chunks could be merged for taking the same route".into()
            }
            (before, after) => format!(
                "chunks that take the same route move as one: every {before} become {after}"
            ),
        }
    }

    fn describe_fusion(&self) -> String {
        let tasks = || self.staged.tables.iter().flat_map(|table| &table.tasks);
        let sinks = tasks().map(|task| task.sinks).max().unwrap_or(0);
        let sources = self.shapes.iter().map(Shape::sources).max().unwrap_or(0);
        format!(
            "a rank receives, adds and sends a chunk in one loop: {} on all ranks, each reading \
             up to {sources} and writing up to {sinks}",
            counted(tasks().count(), "loop")
        )
    }

    fn describe_direct(&self) -> String {
        let Some(direct) = &self.direct else {
            return "not used: a custom schedule that adds, or reads its output, always copies \
                    through FIFOs"
                .into();
        };
        let (before, after) = (cells(&self.staged), cells(direct));
        format!(
            "the Direct protocol reads and writes the peers' buffers, which saves {} of {} \
             through a FIFO",
            before.saturating_sub(after),
            counted(before, "copy")
        )
    }

    fn describe_in_place(&self) -> String {
        let order = match self.staged.safety {
            Safety::Free => "running in place needs no extra waits",
            Safety::OrderedInPlace => "in place, a rank waits so as not to overwrite unread input",
            Safety::Ordered | Safety::Unsafe => {
                "a rank waits so as not to overwrite what it has yet to read"
            }
        };
        match self.is_direct_in_place() {
            true => order.into(),
            false => format!("{order}. Direct is unsafe in place, so Simple serves there"),
        }
    }

    fn describe_pipeline(&self) -> String {
        format!(
            "long calls are cut into slices that follow each other through {}",
            counted(self.summary.staged.depth as usize + 1, "stage")
        )
    }
}

fn cells(form: &Form) -> usize {
    let operands = form.tables.iter().flat_map(|table| &table.operands);
    let is_filled = |operand: &&Operand| operand.place() == place::OUTBOX;
    operands.filter(is_filled).count()
}
