//! A plan's tables as comments, for people who read a kernel's source.

use std::fmt::Write;

use crate::plan::table::{Operand, place};
use crate::{Plan, Protocol};

/// The first line of a listing. Nothing from here on is code.
pub(super) const LISTING_TITLE: &str = "// The tables that the kernel is launched with.";

/// Each rank's tasks, one to a line.
pub fn listing(plan: &Plan, protocol: Protocol) -> String {
    let (form, classes) = (plan.form(protocol), plan.summary.classes);
    let frame_cells = plan.summary.form(protocol).local.cells;
    let mut text = format!(
        "{LISTING_TITLE}\n\
         // A share is {} x {} classes of {} chunks. in and out name a rank's buffers and a share of\n\
         // them; from and to name a peer and a cell of the FIFO. A frame has {} cells.\n",
        classes.repeats, classes.count, classes.run, frame_cells
    );
    for (rank, table) in form.tables.iter().enumerate() {
        let _ = writeln!(text, "//\n// rank {rank}");
        for task in &table.tasks {
            let (sources, sinks) = (names(table.sources(task)), names(table.sinks(task)));
            let (depth, class, shape) = (task.depth, task.class_index, task.shape);
            let _ = writeln!(
                text,
                "//   depth {depth}, class {class}: Shape{shape}({sources}) -> {sinks}"
            );
        }
    }
    text
}

fn names(operands: &[Operand]) -> String {
    let name = |operand: &Operand| {
        let place = match operand.place() {
            place::INPUT => "in",
            place::OUTPUT => "out",
            place::INBOX => "from",
            _ => "to",
        };
        format!("{place}{}[{}]", operand.peer(), operand.index)
    };
    operands.iter().map(name).collect::<Vec<_>>().join(" ")
}
