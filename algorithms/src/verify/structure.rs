//! Checks that each number in a schedule names something that exists, within the limits.

use super::steps::StepName;
use crate::ir::{
    Block, Buffer, Finding, Program, Rank, Refusal, Schedule, Step, StepKind, Verdict, limits,
};
use crate::ir::{Culprit, Faults};

pub fn check(schedule: &Schedule) -> Result<(), Refusal> {
    check_header(schedule).map_err(|text| Refusal::malformed(0, text))?;
    let mut faults = Faults::default();
    let mut number = 0;
    for (rank, program) in (0..).map(Rank).zip(&schedule.programs) {
        for (id, block) in (0..).zip(&program.blocks) {
            if let Err(text) = check_block(schedule, rank, block) {
                faults.add(Culprit::default(), || {
                    Finding::new(block.line, format!("rank {rank} block {id} {text}"))
                });
            }
            for (position, step) in (0..).zip(&block.steps) {
                if let Err(text) = check_step(schedule, program, block, step) {
                    let name = StepName {
                        rank,
                        block: id,
                        position,
                        step,
                    };
                    faults.add(Culprit::steps(number, None), || name.finding(text));
                }
                number += 1;
            }
        }
    }
    faults.refuse_as(Verdict::Malformed)?;
    check_totals(schedule).map_err(|text| Refusal::malformed(0, text))
}

fn at_most(what: &str, found: u64, limit: u64) -> Result<(), String> {
    if found > limit {
        return Err(format!("{what} is {found}, above the limit of {limit}"));
    }
    Ok(())
}

fn check_header(schedule: &Schedule) -> Result<(), String> {
    let (ranks, chunks) = (schedule.ranks(), schedule.chunks);
    for (what, found, limit) in [
        ("ngpus", ranks as u64, limits::RANKS as u64),
        ("nchunksperloop", chunks.into(), limits::CHUNKS.into()),
        (
            "nchannels",
            schedule.channels.into(),
            limits::CHANNELS.into(),
        ),
    ] {
        if found == 0 {
            return Err(format!("{what} is 0, but must be at least 1"));
        }
        at_most(what, found, limit)?;
    }
    let scratch = schedule.programs.iter().map(|rank| rank.scratch_chunks);
    let scratch = scratch.max().unwrap_or(0);
    at_most("s_chunks", scratch.into(), limits::CHUNKS.into())?;
    if !(chunks as usize).is_multiple_of(schedule.collective.shares(ranks)) {
        return Err(format!(
            "nchunksperloop is {chunks}, but {} needs a multiple of its {ranks} ranks",
            schedule.collective
        ));
    }
    if schedule.placements().next().is_none() {
        return Err("inplace and outofplace are both 0, so it serves no call".into());
    }
    Ok(())
}

fn check_block(schedule: &Schedule, rank: Rank, block: &Block) -> Result<(), String> {
    for (verb, peer) in [("sends to", block.send), ("receives from", block.recv)] {
        match peer {
            Some(peer) if peer == rank => return Err(format!("{verb} its own rank")),
            Some(peer) if peer.index() >= schedule.ranks() => {
                let last = schedule.ranks() - 1;
                return Err(format!("{verb} rank {peer}, but the last rank is {last}"));
            }
            _ => {}
        }
    }
    if block.channel >= schedule.channels {
        let (channel, channels) = (block.channel, schedule.channels);
        return Err(format!(
            "is on channel {channel}, but nchannels is {channels}"
        ));
    }
    Ok(())
}

fn check_step(
    schedule: &Schedule,
    program: &Program,
    block: &Block,
    step: &Step,
) -> Result<(), String> {
    if step.kind.sends() && block.send.is_none() {
        return Err("sends, but its block has no peer to send to".into());
    }
    if step.kind.receives() && block.recv.is_none() {
        return Err("receives, but its block has no peer to receive from".into());
    }
    if step.count == 0 && step.kind != StepKind::Nop {
        return Err("has cnt=0, which only a nop may have".into());
    }
    for first in step.kind.operands() {
        let (buffer, size) = match first.buffer {
            Buffer::Input => ("the input", schedule.input_chunks()),
            Buffer::Output => ("the output", schedule.output_chunks()),
            Buffer::Scratch => ("scratch", program.scratch_chunks),
        };
        if first.chunk.saturating_add(step.count) > size {
            let count = step.count;
            return Err(format!(
                "uses {first} with cnt={count}, but {buffer} has {size} chunks"
            ));
        }
    }
    if let Some(on) = step.dependency {
        let awaited = program.blocks.get(on.block as usize);
        if awaited.is_none_or(|block| on.step as usize >= block.steps.len()) {
            let (block, step) = (on.block, on.step);
            return Err(format!(
                "waits for block {block} step {step}, which does not exist"
            ));
        }
    }
    Ok(())
}

fn check_totals(schedule: &Schedule) -> Result<(), String> {
    let (mut blocks, mut steps, mut moved, mut held) = (0, 0, 0, 0);
    for program in &schedule.programs {
        held += u64::from(schedule.input_chunks() + schedule.output_chunks());
        held += u64::from(program.scratch_used());
        blocks += program.blocks.len() as u64;
        for step in program.steps() {
            steps += 1;
            moved += u64::from(step.count);
        }
    }
    at_most(
        "the number of steps and blocks",
        steps + blocks,
        limits::STEPS,
    )?;
    let limit = limits::total_chunks(steps);
    at_most("the number of chunks in all buffers", held, limit)
        .and(at_most("the sum of all steps' cnt", moved, limit))
        .map_err(|text| format!("{text} for a schedule of {steps} steps"))?;
    let placements = schedule.placements().count() as u64;
    check_memory(placements * limits::bytes_for_extra_chunks(held + moved, steps))
}

/// Refuses a schedule that is too large to verify, since running out of memory would abort the process.
fn check_memory(bytes: u64) -> Result<(), String> {
    let mut trial = Vec::<u8>::new();
    let reserved = trial.try_reserve_exact(bytes.try_into().unwrap_or(usize::MAX));
    std::hint::black_box(trial);
    reserved.map_err(|_| {
        let needed = bytes >> 20;
        format!("its chunks take about {needed} MiB to verify, above this process's memory limit")
    })
}
