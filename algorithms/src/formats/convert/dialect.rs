//! Writes a schedule so that one of MSCCL's runtimes loads it, selects it and gets it right.

use super::{limits, quirks};
use crate::formats::xml::write::{Dialect, write_in};
use crate::ir::{Collective, Placement, Program, Protocol, Schedule};
use crate::verify::{Verified, fifo_slots};

/// Stands for no upper bound in Microsoft's dialect, which has no word for that.
const UNBOUNDED: u64 = (1 << 40) - 1;
/// Bytes of a name that the runtimes keep.
const NAME_BYTES: usize = 63;

/// A file for another runtime.
#[derive(Debug)]
pub struct Exported {
    /// The file.
    pub xml: String,
    /// What it serves less than the original, and what its user must do or know.
    pub remarks: Vec<String>,
}

/// Exports a schedule for `dialect`. The error says why that runtime cannot run it. Microsoft's
/// allocates scratch for the largest size at start-up, so the sizes end where that would pass `scratch_bytes`.
pub fn export(
    verified: &Verified,
    dialect: Dialect,
    scratch_bytes: u64,
) -> Result<Exported, String> {
    let mut schedule = verified.schedule().clone();
    let collective = schedule.collective;
    match (dialect, collective) {
        (_, Collective::Gather | Collective::Scatter) | (Dialect::Azure, Collective::Custom) => {
            return Err(format!("it runs no {collective} schedules"));
        }
        _ => {}
    }
    let mut remarks = Vec::new();
    if dialect == Dialect::Microsoft {
        keep_one_placement(&mut schedule, &mut remarks)?;
    }
    schedule.name = plain_name(&schedule.name);
    for program in &mut schedule.programs {
        quirks::avoid(program, schedule.in_place);
    }
    limits::check(&schedule, dialect)?;

    let mut bounds = Vec::from_iter(fifo_bound(verified)?);
    if dialect == Dialect::Microsoft {
        bounds.extend(scratch_bound(&schedule, scratch_bytes));
    }
    let mut max = schedule.sizes.max.map(|max| max.min(UNBOUNDED));
    if let Some((bound, reason)) = bounds.into_iter().min()
        && bound < max.unwrap_or(UNBOUNDED)
    {
        remarks.push(format!("it serves only up to {bound} bytes: {reason}"));
        max = Some(bound);
    }
    let min = schedule.sizes.min;
    if max.unwrap_or(UNBOUNDED) < min.max(1) {
        remarks.push(format!("with minBytes={min} it would serve no size"));
        return Err(remarks.join("; "));
    }
    schedule.sizes.max = max.or((dialect == Dialect::Microsoft).then_some(UNBOUNDED));
    remarks.extend(advice(verified, dialect));
    let xml = write_in(&schedule, dialect);
    Ok(Exported { xml, remarks })
}

/// A file in Microsoft's dialect serves one placement.
fn keep_one_placement(schedule: &mut Schedule, remarks: &mut Vec<String>) -> Result<(), String> {
    let collective = schedule.collective;
    if collective == Collective::AllToAll && !schedule.out_of_place {
        return Err("it runs no alltoall in place".into());
    }
    if schedule.in_place && schedule.out_of_place {
        // Keep the placement that frameworks mostly use.
        let placement = match collective {
            Collective::AllReduce | Collective::Broadcast | Collective::Reduce => {
                Placement::InPlace
            }
            _ => Placement::OutOfPlace,
        };
        schedule.in_place = placement == Placement::InPlace;
        schedule.out_of_place = !schedule.in_place;
        remarks.push(format!(
            "it serves only calls {placement}: this dialect has one placement to a file"
        ));
    }
    Ok(())
}

/// The loaders know no escapes and do not check lengths. `2D` would select a built-in algorithm.
fn plain_name(name: &str) -> String {
    if name == "2D" {
        return "2D schedule".into();
    }
    let name = name.replace(|c: char| c.is_control() || "<>&'\"".contains(c), "_");
    let fitting = (name.char_indices()).take_while(|(at, c)| at + c.len_utf8() <= NAME_BYTES);
    fitting.map(|(_, c)| c).collect()
}

/// The largest size at which the runtimes' default FIFOs hold what the schedule needs, if any size
/// is too large. A transfer carries as many chunks as fit in a slot.
fn fifo_bound(verified: &Verified) -> Result<Option<(u64, String)>, String> {
    let schedule = verified.schedule();
    let (slots, slot_bytes) = match schedule.protocol {
        Protocol::Simple => (2, 2 << 20),
        Protocol::Ll => (8, 32 << 10),
        Protocol::Ll128 => (8, 576_000),
    };
    let steps = schedule.programs.iter().flat_map(Program::steps);
    let largest = steps.map(|step| step.count).max().unwrap_or(1);
    let needs = (1..=largest).rev().map(|n| (n, fifo_slots(verified, n)));
    let Some((chunks, need)) = needs.into_iter().find(|&(_, need)| need > slots) else {
        return Ok(None);
    };
    let protocol = schedule.protocol.name();
    let shortage = format!("would hang, needing {need} FIFO slots where {protocol} has {slots}");
    if chunks == largest {
        return Err(format!("the schedule {shortage}"));
    }
    let bound = slot_bytes / u64::from(chunks + 1) * u64::from(schedule.chunks);
    Ok(Some((bound, format!("larger calls {shortage}"))))
}

fn scratch_bound(schedule: &Schedule, bytes: u64) -> Option<(u64, String)> {
    let scratch = schedule.programs.iter().map(|rank| rank.scratch_chunks);
    let chunk_bytes = bytes.checked_div(scratch.max()?.into())?;
    let reason = format!("each rank allocates {bytes} bytes of scratch for that at start-up");
    Some((chunk_bytes.saturating_mul(schedule.chunks.into()), reason))
}

fn advice(verified: &Verified, dialect: Dialect) -> impl Iterator<Item = String> {
    let schedule = verified.schedule();
    let is_microsoft = dialect == Dialect::Microsoft;
    let has_many_blocks = schedule.programs.iter().any(|rank| rank.blocks.len() > 64);
    let hints = [
        (
            is_microsoft && schedule.collective == Collective::AllReduce,
            "it is selected only if NCCL_ALGO lists MSCCL",
        ),
        (
            is_microsoft && schedule.protocol == Protocol::Ll128,
            "beyond compute capability 7.0 and 8.0 it is selected only if NCCL_PROTO lists LL128",
        ),
        (
            !is_microsoft && has_many_blocks,
            "RCCL refuses it for having more than 64 blocks on a rank",
        ),
    ];
    let root = (verified.root())
        .map(|root| format!("it is right only for root {root}, but will be run for any"));
    let hints = hints.into_iter().filter(|hint| hint.0);
    hints.map(|hint| hint.1.to_owned()).chain(root)
}
