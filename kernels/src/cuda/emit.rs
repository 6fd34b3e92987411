//! Writes a kernel's CUDA source.
//!
//! Only the reductions are code. Ranks, chunks and counts are in tables and arguments, so one
//! kernel serves all ranks, and all schedules with the same shapes.

use std::ffi::CStr;
use std::fmt::Write;
use std::mem::offset_of;

use oxccl_transports::link::{
    BlockState, LANE_BYTES, Lane, MAILBOX_NOTES, Mailbox, Note, Route, Signals,
};
use oxccl_transports::{DeviceStruct, Failure, Health, Report};

use crate::group::{Group, Message, SLOT_BYTES, SLOTS};
use crate::launch::{
    COUNT_SHIFT, HISTORY_FACTOR, Launch, MAX_THREADS, Tiling, VETO, WIPE_INTERVAL, Watch,
};
use crate::operator::Arithmetic;
use crate::plan::{Shape, Term};
use crate::table::{Neighbour, Operand, Step, place};
use crate::trace::{Event, TRACE_EVENTS};
use crate::{DataType, Operator, Plan, Protocol};

/// The sources that a task loads together.
const SOURCES_AT_ONCE: usize = 8;

const MEMORY: &str = include_str!("../../device/memory.cuh");
const MAILBOX: &str = include_str!("../../device/mailbox.cuh");
const TRACE: &str = include_str!("../../device/trace.cuh");
const WIRE: &str = include_str!("../../device/wire.cuh");
const REDUCE: &str = include_str!("../../device/reduce.cuh");
const TASK: &str = include_str!("../../device/task.cuh");
const SCHEDULE: &str = include_str!("../../device/schedule.cuh");
const TRANSFERS: &str = include_str!("../../device/transfers.cuh");

/// The kernel in a [`schedule_source`].
pub const SCHEDULE_KERNEL: [&CStr; 1] = [c"oxccl_schedule"];
/// The kernels in [`transfers_source`].
pub const TRANSFER_KERNELS: [&CStr; 2] = [c"oxccl_transfers", c"oxccl_post_messages"];

/// The source of the kernel that runs `plan`. With `network` links, the protocol must be Simple.
pub fn schedule_source(
    plan: &Plan,
    protocol: Protocol,
    operator: Operator,
    network: bool,
) -> String {
    let structs = [
        Signals::definition(),
        BlockState::definition(),
        Route::definition(),
        Step::definition(),
        Operand::definition(),
        Neighbour::definition(),
        Tiling::definition(),
        Launch::definition(),
    ];
    let constants = [
        ("kSignalsProgress", offset_of!(Signals, progress)),
        ("kSignalsOwed", offset_of!(Signals, owed)),
        ("kSignalsGreetings", offset_of!(Signals, greetings)),
        ("kSignalsSeal", offset_of!(Signals, seal)),
        ("kStateTicks", offset_of!(BlockState, ticks)),
        ("kStateFailed", offset_of!(BlockState, failed)),
        ("kStateLlSlices", offset_of!(BlockState, ll_slices)),
        ("kStateLlWiped", offset_of!(BlockState, ll_wiped)),
        ("kStateMeetings", offset_of!(BlockState, meetings)),
        ("kReportVetoes", offset_of!(Report, vetoes)),
        ("kInput", place::INPUT as usize),
        ("kInbox", place::INBOX as usize),
        ("kOutbox", place::OUTBOX as usize),
        ("kNoEntry", Failure::NO_ENTRY.into()),
        ("kWrongCall", Failure::WRONG_CALL.into()),
        ("kNoExit", Failure::NO_EXIT.into()),
    ];
    let own = own_part(plan, protocol, operator);
    let trace = plan.traced.as_ref().map_or(String::new(), |_| {
        format!(
            "{}constexpr u32 kTraceEvents = {TRACE_EVENTS};\n\n{TRACE}",
            Event::definition()
        )
    });
    [
        &(prelude(&structs, &constants, network) + &trace),
        WIRE,
        REDUCE,
        TASK,
        SCHEDULE,
        &own,
    ]
    .join("\n")
}

/// The source of the kernels that run grouped sends and receives, with or without `network` links.
pub fn transfers_source(network: bool) -> String {
    let structs = [
        Lane::definition(),
        Message::definition(),
        Group::definition(),
    ];
    let constants = [
        ("kLaneSent", offset_of!(Lane, sent)),
        ("kLaneOffersTaken", offset_of!(Lane, offers_taken)),
        ("kLaneReceived", offset_of!(Lane, received)),
        ("kLaneOffersMade", offset_of!(Lane, offers_made)),
        ("kLaneEmptied", offset_of!(Lane, emptied)),
        ("kLaneFilled", offset_of!(Lane, filled)),
        ("kLaneOffer", offset_of!(Lane, offer)),
        ("kLaneWipesDue", offset_of!(Lane, wipes_due)),
        ("kLaneBytes", LANE_BYTES as usize),
        ("kSlots", SLOTS as usize),
        ("kSlotBytes", SLOT_BYTES as usize),
        ("kWrongLength", Failure::WRONG_LENGTH.into()),
    ];
    [&prelude(&structs, &constants, network), WIRE, TRANSFERS].join("\n")
}

/// What every kernel starts with. Only those for `network` links know of mailboxes.
fn prelude(structs: &[String], constants: &[(&str, usize)], network: bool) -> String {
    if !network {
        return [&layouts(structs, constants), MEMORY].join("\n");
    }
    let of_mailboxes = [
        ("kSignalsMailbox", offset_of!(Signals, mailbox)),
        ("kLaneMailboxes", offset_of!(Lane, mailboxes)),
        ("kMailboxPosted", offset_of!(Mailbox, posted)),
        ("kMailboxTaken", offset_of!(Mailbox, taken)),
        ("kMailboxNotes", offset_of!(Mailbox, notes)),
        ("kMailboxSlots", MAILBOX_NOTES),
        ("kNoteOffset", offset_of!(Note, offset)),
        ("kNoteBytes", offset_of!(Note, bytes)),
        ("kNoteFlag", offset_of!(Note, flag)),
    ];
    let structs = [structs, &[Note::definition(), Mailbox::definition()]].concat();
    let constants = [constants, &of_mailboxes].concat();
    [&layouts(&structs, &constants), MEMORY, MAILBOX].join("\n")
}

/// The device's view of what Rust lays out.
fn layouts(structs: &[String], constants: &[(&str, usize)]) -> String {
    let common = [
        ("kMaxThreads", MAX_THREADS as usize),
        ("kCountShift", COUNT_SHIFT as usize),
        ("kWipeInterval", WIPE_INTERVAL as usize),
        ("kReportFailure", offset_of!(Report, failure)),
        ("kReportWait", offset_of!(Report, wait)),
        ("kReportCall", offset_of!(Report, call)),
        ("kReportWaited", offset_of!(Report, waited_ns)),
        ("kReportStalled", offset_of!(Report, stalled)),
        ("kNoteworthyNs", Health::NOTEWORTHY.as_nanos() as usize),
        ("kNoData", Failure::NO_DATA.into()),
        ("kNoRoom", Failure::NO_ROOM.into()),
    ];
    let mut text = String::from(
        "// Layouts and constants, generated from their Rust definitions.\n\n\
         using u8 = unsigned char;\nusing u16 = unsigned short;\n\
         using u32 = unsigned;\nusing u64 = unsigned long long;\n\n",
    );
    text += &(Watch::definition() + &structs.concat());
    let _ = writeln!(text, "\nconstexpr u64 kVeto = {VETO:#x};");
    let _ = writeln!(text, "constexpr u64 kHistoryFactor = {HISTORY_FACTOR:#x};");
    for (name, value) in common.iter().chain(constants) {
        let _ = writeln!(text, "constexpr u32 {name} = {value};");
    }
    text
}

/// The part of the source that depends on the plan.
fn own_part(plan: &Plan, protocol: Protocol, operator: Operator) -> String {
    let mut text =
        String::from("// The reductions of this schedule. `+` is the call's operator.\n\n");
    let (mut single, mut bulk) = (String::new(), String::new());
    for (index, shape) in plan.shapes.iter().enumerate() {
        text += &shape_struct(index, shape);
        let is_last = index + 1 == plan.shapes.len();
        let label = if is_last {
            "default".into()
        } else {
            format!("case {index}")
        };
        let _ = writeln!(single, "      {label}: return Shape{index}::reduce(batch);");
        let _ = writeln!(
            bulk,
            "      {label}: return run_in_bulk<Wire, Op, Shape{index}>(launch, job);"
        );
    }
    let wire = if protocol == Protocol::Direct {
        Protocol::Simple
    } else {
        protocol
    };
    let operator = if plan.reduces {
        operator_type(operator)
    } else {
        "Copy".into()
    };
    let direct = protocol == Protocol::Direct;
    let (padded, table_fits) = (plan.classes.custom, plan.shared_memory().1);
    let _ = write!(
        text,
        r#"struct Kernel {{
  using Wire = {wire};
  using Op = {operator};
  static constexpr bool kDirect = {direct};
  // The last shares may reach beyond the buffers.
  static constexpr bool kPadded = {padded};
  // The tables are copied to shared memory.
  static constexpr bool kTableFits = {table_fits};

  template <class Batch> static OX_INLINE auto reduce(u32 shape, const Batch& batch) {{
    switch (shape) {{
{single}    }}
  }}

  static OX_INLINE bool bulk(const Launch& launch, Job& job) {{
    switch (job.shape) {{
{bulk}    }}
  }}
}};

extern "C" __global__ void __launch_bounds__(kMaxThreads, 1) oxccl_schedule(const __grid_constant__ Launch launch) {{
  extern __shared__ __align__(16) u8 shared[];
  Block<Kernel>(launch, shared).run();
}}
"#
    );
    text
}

/// Sources are loaded in sets that fit the registers, and each set is reduced before the next.
fn shape_struct(index: usize, shape: &Shape) -> String {
    let (sources, set) = (shape.sources(), SOURCES_AT_ONCE);
    let mut body = String::new();
    let mut stack: Vec<String> = Vec::new();
    let mut next = 0;
    for term in &shape.0 {
        if *term == Term::Combine {
            let operands = stack.split_off(stack.len() - 2);
            let right = if operands[1].contains('+') {
                format!("({})", operands[1])
            } else {
                operands[1].clone()
            };
            stack.push(format!("{} + {right}", operands[0]));
            continue;
        }
        if next % set == 0 {
            for (level, partial) in stack.iter_mut().enumerate() {
                let name = format!("partial{}_{level}", next / set);
                let _ = writeln!(body, "    const auto {name} = {partial};");
                *partial = name;
            }
            let count = set.min(sources - next);
            let _ = writeln!(
                body,
                "    const auto in{} = batch.template load<{next}, {count}>();",
                next / set
            );
        }
        stack.push(format!("in{}[{}]", next / set, next % set));
        next += 1;
    }
    let result = stack.pop().unwrap_or("batch.zeros()".into());
    format!(
        "struct Shape{index} {{\n  static constexpr int kSources = {sources};\n  \
         template <class Batch> static OX_INLINE auto reduce(const Batch& batch) {{\n\
         {body}    return {result};\n  }}\n}};\n\n"
    )
}

fn operator_type(operator: Operator) -> String {
    // Where the sign makes no difference, signed types share the unsigned types' kernels.
    let signed = matches!(
        operator.arithmetic,
        Arithmetic::Max | Arithmetic::Min | Arithmetic::DividedSum
    );
    let element = match operator.data_type {
        DataType::I8 if signed => "Integer<signed char>",
        DataType::I32 if signed => "Integer<int>",
        DataType::I64 if signed => "Integer<long long>",
        DataType::I8 | DataType::U8 => "Integer<u8>",
        DataType::I32 | DataType::U32 => "Integer<u32>",
        DataType::I64 | DataType::U64 => "Integer<u64>",
        DataType::F16 => "Float16",
        DataType::F32 => "Float32",
        DataType::F64 => "Float64",
        DataType::Bf16 => "BFloat16",
        DataType::F8E4M3 => "Float8E4M3",
        DataType::F8E5M2 => "Float8E5M2",
    };
    format!("{:?}<{element}>", operator.arithmetic)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shape_keeps_its_order_of_reduction() {
        use Term::{Combine, Source};
        let mut terms = vec![Source, Source, Combine, Source, Source, Combine, Combine];
        terms.extend([Source, Combine].repeat(6));
        let expected = "struct Shape3 {
  static constexpr int kSources = 10;
  template <class Batch> static OX_INLINE auto reduce(const Batch& batch) {
    const auto in0 = batch.template load<0, 8>();
    const auto partial1_0 = in0[0] + in0[1] + (in0[2] + in0[3]) + in0[4] + in0[5] + in0[6] + in0[7];
    const auto in1 = batch.template load<8, 2>();
    return partial1_0 + in1[0] + in1[1];
  }
};

";
        assert_eq!(shape_struct(3, &Shape(terms.into())), expected);
    }
}
