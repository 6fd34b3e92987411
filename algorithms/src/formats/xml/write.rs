//! From a [`Schedule`] to XML.
//!
//! Upstream's parsers know little XML, so there is no declaration, no tab, and one tag a line.

use std::fmt::{self, Display, Formatter};

use quick_xml::escape::escape;

use crate::ir::{Block, Collective, Location, Schedule, Step};

/// A family of runtimes that read the same files.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    /// microsoft/msccl
    Microsoft,
    /// Azure's executor and RCCL
    Azure,
}

/// Writes a schedule with every attribute that either upstream dialect requires.
///
/// Where the dialects conflict it follows Azure and RCCL: `reducescatter` has no underscore, and
/// `maxBytes` is inclusive, with 0 for no bound.
pub fn write(schedule: &Schedule) -> String {
    write_in(schedule, Dialect::Azure)
}

pub(crate) fn write_in(schedule: &Schedule, dialect: Dialect) -> String {
    Xml(schedule, dialect).to_string()
}

pub(super) fn collective_name(collective: Collective) -> &'static str {
    match collective {
        Collective::AllReduce => "allreduce",
        Collective::AllGather => "allgather",
        Collective::ReduceScatter => "reducescatter",
        other => other.name(),
    }
}

struct Xml<'a>(&'a Schedule, Dialect);

impl Display for Xml<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self(schedule, dialect) = *self;
        let max = schedule.sizes.max;
        let (collective, out_of_place, max) = match dialect {
            Dialect::Azure => (
                collective_name(schedule.collective),
                format!(" outofplace=\"{}\"", u8::from(schedule.out_of_place)),
                max.map_or(0, |max| max.max(1)),
            ),
            Dialect::Microsoft => (
                match schedule.collective {
                    Collective::ReduceScatter => "reduce_scatter",
                    other => collective_name(other),
                },
                String::new(),
                max.map_or(0, |max| max + 1),
            ),
        };
        writeln!(
            f,
            "<algo name=\"{}\" proto=\"{}\" nchannels=\"{}\" nchunksperloop=\"{}\" ngpus=\"{}\" \
             coll=\"{collective}\" inplace=\"{}\"{out_of_place} minBytes=\"{}\" maxBytes=\"{max}\">",
            escape(schedule.name.replace(char::is_control, " ")),
            schedule.protocol.name(),
            schedule.channels,
            schedule.chunks,
            schedule.ranks(),
            u8::from(schedule.in_place),
            schedule.sizes.min,
        )?;
        for (rank, program) in schedule.programs.iter().enumerate() {
            writeln!(
                f,
                r#"  <gpu id="{rank}" i_chunks="{}" o_chunks="{}" s_chunks="{}">"#,
                schedule.input_chunks(),
                schedule.output_chunks(),
                program.scratch_chunks,
            )?;
            for (id, block) in program.blocks.iter().enumerate() {
                write_block(f, id, block)?;
            }
            writeln!(f, "  </gpu>")?;
        }
        writeln!(f, "</algo>")
    }
}

fn write_block(f: &mut Formatter<'_>, id: usize, block: &Block) -> fmt::Result {
    writeln!(
        f,
        r#"    <tb id="{id}" send="{}" recv="{}" chan="{}">"#,
        or_minus_one(block.send.map(|peer| peer.0)),
        or_minus_one(block.recv.map(|peer| peer.0)),
        block.channel,
    )?;
    for (position, step) in block.steps.iter().enumerate() {
        write_step(f, position, step)?;
    }
    writeln!(f, "    </tb>")
}

fn write_step(f: &mut Formatter<'_>, position: usize, step: &Step) -> fmt::Result {
    let operand = |location: Option<Location>| {
        let buffer = location.map_or("i", |at| at.buffer.name());
        (buffer, or_minus_one(location.map(|at| at.chunk)))
    };
    let (srcbuf, srcoff) = operand(step.kind.source());
    let (dstbuf, dstoff) = operand(step.kind.destination());
    writeln!(
        f,
        "      <step s=\"{position}\" type=\"{}\" srcbuf=\"{srcbuf}\" srcoff=\"{srcoff}\" \
         dstbuf=\"{dstbuf}\" dstoff=\"{dstoff}\" cnt=\"{}\" depid=\"{}\" deps=\"{}\" \
         hasdep=\"{}\"/>",
        step.kind.name(),
        step.count,
        or_minus_one(step.dependency.map(|on| on.block)),
        or_minus_one(step.dependency.map(|on| on.step)),
        u8::from(step.publishes),
    )
}

fn or_minus_one(number: Option<u32>) -> i64 {
    number.map_or(-1, i64::from)
}
