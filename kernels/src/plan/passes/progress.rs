//! Pass: proves, from the finished tables alone, that a plan cannot deadlock.
//!
//! By induction over ticks. Tick t waits for a peer's tick t - lag, to read, and for its tick
//! t - frames + hold, to fill a cell again. Both are earlier than t if every lag is positive and a
//! FIFO has more frames than any hold, and both are announced if the peer knows that we listen.

use foldhash::{HashMap, HashMapExt};

use super::form::Form;
use crate::plan::summary::FormSummary;
use crate::plan::table::{Operand, place};

pub(crate) fn prove(form: &Form, summary: &FormSummary) -> Result<(), String> {
    let frames_of = |cell: &Operand| {
        cell.frame_offset()
            .map_or(summary.local, |_| summary.remote)
    };
    let mut filled = HashMap::new();
    for (rank, table) in form.tables.iter().enumerate() {
        for task in &table.tasks {
            for sink in table.sinks(task).iter().filter(|sink| sink.is_cell()) {
                let cell = (rank, sink.peer(), sink.index);
                if sink.index >= frames_of(sink).cells || filled.insert(cell, task.depth).is_some()
                {
                    return Err(format!("cell {cell:?} has no place of its own"));
                }
            }
        }
    }
    for (rank, table) in form.tables.iter().enumerate() {
        for task in &table.tasks {
            let cells = table.sources(task).iter();
            for source in cells.filter(|source| source.place() == place::INBOX) {
                let cell = (source.peer(), rank, source.index);
                let made = filled
                    .remove(&cell)
                    .ok_or_else(|| format!("nobody fills cell {cell:?}"))?;
                let hold = form.tables[source.peer()].neighbour(rank).hold;
                let hold = hold.min(frames_of(source).hold);
                let lag = table.neighbour(source.peer()).lag;
                if !(made + lag.max(1)..=made + hold).contains(&task.depth) {
                    return Err(format!("cell {cell:?} is read outside its ticks"));
                }
            }
        }
        let remotes = table.remotes.iter().map(|it| (it.peer, &it.neighbour));
        for (peer, neighbour) in table.neighbours.iter().enumerate().chain(remotes) {
            let waits = neighbour.awaits_to + neighbour.fills_to + neighbour.accesses_us > 0;
            if waits && form.tables[peer].neighbour(rank).needs_progress == 0 {
                return Err(format!(
                    "rank {rank} waits for rank {peer}, which is silent"
                ));
            }
            if neighbour.awaits_to > 0 && neighbour.lag == 0 {
                return Err(format!(
                    "rank {rank} waits for the same tick of rank {peer}"
                ));
            }
        }
    }
    match filled.keys().next() {
        Some(cell) => Err(format!("nobody reads cell {cell:?}")),
        None => Ok(()),
    }
}
