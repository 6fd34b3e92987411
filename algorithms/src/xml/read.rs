//! From XML to a [`Schedule`]. Whether its numbers fit together is left to the verifier.

use std::io::Read;
use std::path::Path;

use super::attribute::{Attribute, attributes};
use super::document::{Document, Element};
use super::write::collective_name;
use super::{ReadError, SCHEDULE_ROOT, source};
use crate::{
    Block, Buffer, Collective, Dependency, Location, Program, Rank, Schedule, SizeRange, Step,
    StepKind, limits,
};

/// Reads a schedule in the dialect of Microsoft, Azure or RCCL.
pub fn read(text: &str) -> Result<Schedule, ReadError> {
    read_schedule(&mut text.as_bytes())
}

/// [`read`] on a file or a pipe, which is never held in memory as a whole.
pub fn read_file(path: &Path) -> Result<Schedule, ReadError> {
    read_schedule(&mut source::open(path)?)
}

fn read_schedule(bytes: &mut dyn Read) -> Result<Schedule, ReadError> {
    let (mut document, root) = Document::open(bytes, SCHEDULE_ROOT)?;
    let [name, coll, proto, chunks, ranks, channels] = attributes(
        &root,
        [
            "name",
            "coll",
            "proto",
            "nchunksperloop",
            "ngpus",
            "nchannels",
        ],
    )?;
    let [in_place, out_of_place, min, max] =
        attributes(&root, ["inplace", "outofplace", "minBytes", "maxBytes"])?;

    let stated_ranks = ranks.optional(|ranks| ranks.at_most(limits::RANKS as u32))?;
    let stated_channels = channels.optional(|channels| channels.at_most(limits::CHANNELS))?;
    let in_place = in_place.integer()? != 0;
    let bound: Option<u64> = max.optional(Attribute::unsigned)?;
    // Only Microsoft's dialect lacks `outofplace`, and only there is the bound exclusive.
    let excluded = u64::from(!out_of_place.is_present());
    let mut schedule = Schedule {
        name: name.optional(Attribute::text)?.unwrap_or_default().into(),
        collective: coll.one_of(&Collective::ALL, collective_name)?,
        protocol: proto.protocol()?,
        chunks: chunks.at_most(limits::CHUNKS)?,
        channels: 0,
        in_place,
        out_of_place: (out_of_place.optional(Attribute::integer)?)
            .map_or(!in_place, |flag| flag != 0),
        sizes: SizeRange {
            min: min.optional(Attribute::unsigned)?.unwrap_or(0),
            max: bound.filter(|&max| max != 0).map(|max| max - excluded),
        },
        programs: read_numbered(&mut document, &root, "gpu", read_program, |_| ())?,
    };
    document.close()?;

    let found = schedule.ranks();
    if stated_ranks.is_some_and(|stated| stated as usize != found) {
        return Err(ranks.invalid(&format!("disagrees with its {found} <gpu> elements")));
    }
    schedule.channels = stated_channels.unwrap_or_else(|| {
        let blocks = schedule.programs.iter().flat_map(|program| &program.blocks);
        let highest = blocks.map(|block| block.channel).max();
        highest.unwrap_or(0).saturating_add(1)
    });
    Ok(schedule)
}

/// The next child of `parent` called `name`. Unknown elements go to `unknown`, but one of the
/// format's own in the wrong place is a mistake that skipping would hide.
fn next_named(
    document: &mut Document,
    parent: &Element,
    name: &str,
    mut unknown: impl FnMut(&Element),
) -> Result<Option<Element>, ReadError> {
    while let Some(child) = document.child(parent)? {
        match child.name() {
            found if found == name => return Ok(Some(child)),
            found @ ("algo" | "gpu" | "tb" | "step") => {
                let parent = parent.name();
                return Err(child.error(format!("<{found}> cannot be directly inside <{parent}>")));
            }
            _ => unknown(&child),
        }
    }
    Ok(None)
}

/// Reads the children called `name` and puts them in the order of their ids.
fn read_numbered<T>(
    document: &mut Document,
    parent: &Element,
    name: &str,
    read_child: impl Fn(&mut Document, &Element) -> Result<(u32, T), ReadError>,
    mut unknown: impl FnMut(&Element),
) -> Result<Vec<T>, ReadError> {
    let mut children = Vec::new();
    while let Some(child) = next_named(document, parent, name, &mut unknown)? {
        let (id, item) = read_child(document, &child)?;
        children.push((id, child.line, item));
    }
    children.sort_by_key(|&(id, ..)| id);
    (0..)
        .zip(children)
        .map(|(expected, (id, line, item))| {
            let text = match id {
                _ if id == expected => return Ok(item),
                _ if id < expected => format!("a second <{name}> has id {id}"),
                _ => format!("this <{name}> has id {id}, but none has id {expected}"),
            };
            Err(ReadError::new(line, text))
        })
        .collect()
}

/// `i_chunks` and `o_chunks` are not read: they are often wrong, and the header fixes both sizes.
fn read_program(document: &mut Document, gpu: &Element) -> Result<(u32, Program), ReadError> {
    let [id, scratch] = attributes(gpu, ["id", "s_chunks"])?;
    let id = id.at_most(limits::RANKS as u32 - 1)?;
    let stated = scratch.optional(|scratch| scratch.at_most(limits::CHUNKS))?;
    let mut program = Program::default();
    let keep_copy = |other: &Element| program.copies.extend(read_copy(other));
    program.blocks = read_numbered(document, gpu, "tb", read_block, keep_copy)?;
    program.scratch_chunks = stated.unwrap_or_else(|| program.scratch_used());
    Ok((id, program))
}

/// A `<copy>` has no effect, so one that makes no sense is no error.
fn read_copy(element: &Element) -> Option<[u32; 2]> {
    let offsets = attributes(element, ["i_off", "o_off"]).ok()?;
    let [input, output] = offsets.map(|offset| offset.unsigned().ok());
    (element.name() == "copy").then_some([input?, output?])
}

fn read_block(document: &mut Document, tb: &Element) -> Result<(u32, Block), ReadError> {
    let [id, send, recv, chan] = attributes(tb, ["id", "send", "recv", "chan"])?;
    let id = id.unsigned()?;
    let mut block = Block {
        send: send.unsigned_or_none()?.map(Rank),
        recv: recv.unsigned_or_none()?.map(Rank),
        channel: chan.unsigned()?,
        steps: Vec::new(),
        line: tb.line,
    };
    while let Some(step) = next_named(document, tb, "step", |_| ())? {
        block.steps.push(read_step(&step)?);
    }
    block.steps.shrink_to_fit();
    Ok((id, block))
}

fn read_step(step: &Element) -> Result<Step, ReadError> {
    let names = [
        "s", "type", "srcbuf", "srcoff", "dstbuf", "dstoff", "cnt", "depid", "deps", "hasdep",
    ];
    let [
        s,
        kind,
        srcbuf,
        srcoff,
        dstbuf,
        dstoff,
        cnt,
        depid,
        deps,
        hasdep,
    ] = attributes(step, names)?;
    // Steps run in file order whatever their numbers, as they do upstream.
    s.optional(Attribute::unsigned::<u32>)?;
    let kind = read_kind(
        &kind,
        || read_location(&srcbuf, &srcoff),
        || read_location(&dstbuf, &dstoff),
    )?;
    let dependency = depid.unsigned_or_none()?.map(|block| {
        let step = deps.unsigned()?;
        Ok(Dependency { block, step })
    });
    Ok(Step {
        kind,
        count: match kind {
            StepKind::Nop => 0,
            _ => cnt.at_most(limits::CHUNKS)?,
        },
        dependency: dependency.transpose()?,
        publishes: match hasdep.integer()? {
            flag @ (0 | 1) => flag == 1,
            _ => return Err(hasdep.invalid("is neither 0 nor 1")),
        },
        line: step.line,
    })
}

/// Reads only the operands that the type uses, since the others hold anything.
#[rustfmt::skip]
fn read_kind(
    kind: &Attribute,
    src: impl Fn() -> Result<Location, ReadError>,
    dst: impl Fn() -> Result<Location, ReadError>,
) -> Result<StepKind, ReadError> {
    Ok(match kind.text()?.trim() {
        "s" => StepKind::Send { src: src()? },
        "r" => StepKind::Recv { dst: dst()? },
        "rcs" => StepKind::RecvCopySend { dst: dst()? },
        "rrs" => StepKind::RecvReduceSend { src: src()? },
        "rrc" => StepKind::RecvReduceCopy { src: src()?, dst: dst()? },
        "rrcs" => StepKind::RecvReduceCopySend { src: src()?, dst: dst()? },
        "cpy" => StepKind::Copy { src: src()?, dst: dst()? },
        "re" => StepKind::Reduce { src: src()?, dst: dst()? },
        "nop" => StepKind::Nop,
        _ => return Err(kind.invalid("is not one of s, r, rcs, rrs, rrc, rrcs, cpy, re, nop")),
    })
}

fn read_location(buffer: &Attribute, offset: &Attribute) -> Result<Location, ReadError> {
    let buffer = buffer.one_of(&Buffer::ALL, Buffer::name)?;
    Ok(buffer.at(offset.unsigned()?))
}
