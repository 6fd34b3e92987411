//! From XML to a [`Schedule`]. Whether its numbers fit together is left to the verifier.

use std::io::Read;
use std::path::Path;

use super::attribute::{Attribute, attributes};
use super::document::{self, Document, StartTag};
use super::log::Log;
use super::write::collective_name;
use super::{ReadError, SCHEDULE_ROOT, source};
use crate::formats::prologue::run_copies_first;
use crate::ir::{
    Block, Buffer, Collective, Dependency, Finding, Location, Program, Protocol, Rank, Schedule,
    SizeRange, Step, StepKind, limits,
};
use crate::verify::structure;

const ELEMENTS: [&str; 4] = [SCHEDULE_ROOT, "gpu", "tb", "step"];
const STEP_TYPES: [&str; 9] = ["s", "r", "rcs", "rrs", "rrc", "rrcs", "cpy", "re", "nop"];

/// A schedule, with remarks on what else its file holds.
#[derive(Clone, Debug)]
pub struct Reading {
    /// The schedule.
    pub schedule: Schedule,
    /// What has no effect, or another than in MSCCL's runtimes.
    pub remarks: Vec<Finding>,
    /// Oddities of a plan that its schedule no longer shows.
    pub notes: Vec<Finding>,
}

/// Reads a schedule in the dialect of Microsoft, Azure or RCCL.
///
/// To hear of the attributes and elements that have no effect, use [`load`](crate::load).
pub fn read(text: &str) -> Result<Schedule, ReadError> {
    Ok(read_bytes(&mut text.as_bytes())?.schedule)
}

/// [`read`] on a file or a pipe, which is never held in memory as a whole.
pub fn read_file(path: &Path) -> Result<Schedule, ReadError> {
    Ok(read_bytes(&mut source::open(path)?)?.schedule)
}

pub(crate) fn read_bytes(bytes: &mut dyn Read) -> Result<Reading, ReadError> {
    let (schedule, remarks) = document::read(bytes, SCHEDULE_ROOT, read_schedule)?;
    Ok(Reading {
        schedule,
        remarks,
        notes: Vec::new(),
    })
}

/// Here and below, any value stands in for one with a fault, since the file is then refused.
fn read_schedule(document: &mut Document, root: &StartTag) -> Result<Schedule, ReadError> {
    // RCCL's files have the last two, which no runtime reads.
    #[rustfmt::skip]
    let [name, coll, proto, chunks, ranks, channels, in_place, out_of_place, min, max, redop, ..] =
        attributes(root, [
            "name", "coll", "proto", "nchunksperloop", "ngpus", "nchannels", "inplace",
            "outofplace", "minBytes", "maxBytes", "redop", "maxcount", "nthreadblocks",
        ], &mut document.log)?;
    let log = &mut document.log;
    let collective = log.keep(coll.one_of(&Collective::ALL, collective_name));
    let protocol = log.keep(proto.protocol());
    let chunks = log.keep(chunks.at_most(limits::CHUNKS));
    let stated_ranks = log.keep(ranks.optional(|it| it.at_most(limits::RANKS as u32)));
    let stated_channels = log.keep(channels.optional(|it| it.at_most(limits::CHANNELS)));
    let in_place = log.keep(in_place.integer()) != Some(0);
    // Only Microsoft's dialect lacks `outofplace`, and only there is the bound exclusive.
    let excluded = u64::from(!out_of_place.is_present());
    let out_of_place = log.keep(out_of_place.optional(Attribute::integer));
    let [min, max] = [min, max].map(|it| log.keep(it.optional(Attribute::unsigned::<u64>)));
    // TACCL always writes `nop`.
    if (redop.optional(Attribute::text)?).is_some_and(|operator| operator != "nop") {
        log.remark(root.line, "redop is ignored: each call names its operator");
    }

    let programs = read_numbered(document, root, "gpu", |document, child| {
        if child.is("gpu") {
            return read_program(document, child, chunks).map(Some);
        }
        refuse_or_ignore(document, child, root, &["gpu"]);
        Ok(None)
    })?;
    let found = programs.len();
    if (stated_ranks.flatten()).is_some_and(|stated| stated as usize != found) {
        let complaint = format!("disagrees with its {found} <gpu> elements");
        document.log.refuse(ranks.invalid(&complaint));
    }
    let mut schedule = Schedule {
        name: name.optional(Attribute::text)?.unwrap_or_default().into(),
        collective: collective.unwrap_or(Collective::AllReduce),
        protocol: protocol.unwrap_or(Protocol::Simple),
        chunks: chunks.unwrap_or_default(),
        channels: stated_channels.flatten().unwrap_or_else(|| {
            let blocks = programs.iter().flat_map(|program| &program.blocks);
            let highest = blocks.map(|block| block.channel).max();
            highest.unwrap_or(0).saturating_add(1)
        }),
        in_place,
        out_of_place: out_of_place.flatten().map_or(!in_place, |flag| flag != 0),
        sizes: SizeRange {
            min: min.flatten().unwrap_or(0),
            max: (max.flatten().filter(|&max| max != 0)).map(|max| max - excluded),
        },
        programs,
    };
    if schedule.collective == Collective::Custom {
        keep_whole(&mut schedule, &mut document.log);
    }
    Ok(schedule)
}

/// A custom schedule has no result to be checked against, so the verifier would miss a lost step.
fn keep_whole(schedule: &mut Schedule, log: &mut Log) {
    if let Some(line) = log.lost_step {
        let text = "this names chunks but is no step, and a custom schedule would run without it";
        log.refuse(ReadError::malformed(line, text));
    }
    let has_copies = schedule.programs.iter().any(|it| !it.copies.is_empty());
    if has_copies && log.faults.total == 0 && structure::check(schedule).is_ok() {
        run_copies_first(schedule);
        let text = "each <copy> becomes a cpy step that comes first; MSCCL's runtimes skip them";
        log.remark(0, text);
    }
}

/// For a child that is none of `names`. One of the format's own in the wrong place is a mistake.
fn refuse_or_ignore(document: &mut Document, child: &StartTag, parent: &StartTag, names: &[&str]) {
    match ELEMENTS.iter().find(|name| child.is(name)) {
        Some(name) => {
            let text = format!("<{name}> cannot be directly inside <{}>", parent.name());
            document.log.refuse(child.error(text));
        }
        None => document.ignore(child, parent, names),
    }
}

/// An element's id, unless that has a fault, and what it holds.
type Numbered<T> = (Option<u32>, T);

/// Puts the children called `name`, for which `read_child` gives something, in the order of their ids.
fn read_numbered<T>(
    document: &mut Document,
    parent: &StartTag,
    name: &str,
    mut read_child: impl FnMut(&mut Document, &StartTag) -> Result<Option<Numbered<T>>, ReadError>,
) -> Result<Vec<T>, ReadError> {
    let mut children = Vec::new();
    while let Some(child) = document.child(parent)? {
        children.extend(read_child(document, &child)?.map(|(id, item)| (id, child.line, item)));
    }
    children.sort_by_key(|&(id, ..)| id);
    // A missing id sorts first, and would make all others seem wrong.
    let ids = (children.iter()).map_while(|&(id, line, _)| Some((id?, line)));
    if let Some((expected, (id, line))) = (0..).zip(ids).find(|(place, (id, _))| place != id) {
        let text = match id < expected {
            true => format!("a second <{name}> has id {id}"),
            false => format!("this <{name}> has id {id}, but none has id {expected}"),
        };
        document.log.refuse(ReadError::malformed(line, text));
    }
    Ok(children.into_iter().map(|(.., item)| item).collect())
}

/// `i_chunks` and `o_chunks` are not read: they are often wrong, and the header fixes both sizes.
fn read_program(
    document: &mut Document,
    gpu: &StartTag,
    chunks: Option<u32>,
) -> Result<Numbered<Program>, ReadError> {
    let log = &mut document.log;
    let [id, scratch, ..] = attributes(gpu, ["id", "s_chunks", "i_chunks", "o_chunks"], log)?;
    let id = log.keep(id.at_most(limits::RANKS as u32 - 1));
    let stated = log.keep(scratch.optional(|scratch| scratch.at_most(limits::CHUNKS)));
    let mut program = Program::default();
    program.blocks = read_numbered(document, gpu, "tb", |document, child| {
        if child.is("tb") {
            return read_block(document, child).map(Some);
        } else if child.is("copy") {
            (program.copies).extend(read_copy(child, chunks, &mut document.log));
            document.ignore_children(child)?;
        } else {
            refuse_or_ignore(document, child, gpu, &["tb", "copy"]);
        }
        Ok(None)
    })?;
    program.scratch_chunks = stated.flatten().unwrap_or_else(|| program.scratch_used());
    Ok((id, program))
}

/// Most schedules are right without their `<copy>` elements, so one that makes no sense is no fault.
fn read_copy(copy: &StartTag, chunks: Option<u32>, log: &mut Log) -> Option<[u32; 2]> {
    let last = chunks.unwrap_or(limits::CHUNKS).saturating_sub(1);
    let offsets = attributes(copy, ["i_off", "o_off"], log)
        .and_then(|[input, output]| Ok([input.at_most(last)?, output.at_most(last)?]));
    if let Err(error) = &offsets {
        for finding in error.findings() {
            log.remark(copy.line, format!("{}, so it is ignored", finding.text));
        }
        log.lost_step.get_or_insert(copy.line);
    }
    offsets.ok()
}

fn read_block(document: &mut Document, tb: &StartTag) -> Result<Numbered<Block>, ReadError> {
    let log = &mut document.log;
    let [id, send, recv, chan] = attributes(tb, ["id", "send", "recv", "chan"], log)?;
    let id = log.keep(id.unsigned());
    let mut block = Block {
        send: log.keep(send.unsigned_or_none()).flatten().map(Rank),
        recv: log.keep(recv.unsigned_or_none()).flatten().map(Rank),
        channel: log.keep(chan.unsigned()).unwrap_or_default(),
        steps: Vec::new(),
        line: tb.line,
    };
    let mut last_number = None;
    while let Some(child) = document.child(tb)? {
        if !child.is("step") {
            refuse_or_ignore(document, &child, tb, &["step"]);
            continue;
        }
        let (number, step) = read_step(&child, &mut document.log)?;
        if number.is_some() && number < last_number {
            let text = "`s` is lower than the step's before, but steps run in file order";
            document.log.remark(child.line, text);
        }
        last_number = number;
        block.steps.push(step);
        document.ignore_children(&child)?;
    }
    block.steps.shrink_to_fit();
    Ok((id, block))
}

fn read_step(step: &StartTag, log: &mut Log) -> Result<Numbered<Step>, ReadError> {
    // Some forks of TACCL write the last.
    #[rustfmt::skip]
    let [s, kind, srcbuf, srcoff, dstbuf, dstoff, cnt, depid, deps, hasdep, _] = attributes(step, [
        "s", "type", "srcbuf", "srcoff", "dstbuf", "dstoff", "cnt", "depid", "deps", "hasdep",
        "algostep",
    ], log)?;
    let number = log.keep(s.optional(Attribute::unsigned)).flatten();
    let name = log.keep(kind.one_of(&STEP_TYPES, |name| name));
    let kind = read_kind(name, [&srcbuf, &srcoff], [&dstbuf, &dstoff], log);
    let count = match name {
        Some("nop") => None,
        _ => log.keep(cnt.at_most(limits::CHUNKS)),
    };
    let dependency = log.keep(depid.unsigned_or_none()).flatten().map(|block| {
        let step = log.keep(deps.unsigned()).unwrap_or_default();
        Dependency { block, step }
    });
    let publishes = hasdep.integer().and_then(|flag| match flag {
        0 | 1 => Ok(flag == 1),
        _ => Err(hasdep.invalid("is neither 0 nor 1")),
    });
    let step = Step {
        kind,
        count: count.unwrap_or(0),
        dependency,
        publishes: log.keep(publishes).unwrap_or_default(),
        line: step.line,
    };
    Ok((number, step))
}

/// Reads only the operands that the type uses, since the others hold anything.
#[rustfmt::skip]
fn read_kind(name: Option<&str>, src: [&Attribute; 2], dst: [&Attribute; 2], log: &mut Log) -> StepKind {
    let mut at = |operand| read_location(operand, log);
    match name {
        Some("s") => StepKind::Send { src: at(src) },
        Some("r") => StepKind::Recv { dst: at(dst) },
        Some("rcs") => StepKind::RecvCopySend { dst: at(dst) },
        Some("rrs") => StepKind::RecvReduceSend { src: at(src) },
        Some("rrc") => StepKind::RecvReduceCopy { src: at(src), dst: at(dst) },
        Some("rrcs") => StepKind::RecvReduceCopySend { src: at(src), dst: at(dst) },
        Some("cpy") => StepKind::Copy { src: at(src), dst: at(dst) },
        Some("re") => StepKind::Reduce { src: at(src), dst: at(dst) },
        _ => StepKind::Nop,
    }
}

fn read_location([buffer, offset]: [&Attribute; 2], log: &mut Log) -> Location {
    let buffer = log.keep(buffer.one_of(&Buffer::ALL, Buffer::name));
    let offset = log.keep(offset.unsigned());
    buffer.unwrap_or(Buffer::Input).at(offset.unwrap_or(0))
}
