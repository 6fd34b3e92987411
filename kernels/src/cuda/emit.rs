//! Writes a kernel's CUDA source.
//!
//! In a specialised kernel only the reductions are code. Ranks, chunks and counts are in tables and
//! arguments, so one kernel serves all ranks, and all schedules with the same shapes. The general
//! kernel takes the reductions as arguments too.

use std::ffi::CStr;
use std::fmt::Write;
use std::mem::offset_of;

use oxccl_transports::link::{
    BlockState, CHANNEL_BYTES, Channel, FIFO_SLOTS, MAILBOX_SLOTS, Mailbox, ProxyOp, RemoteState,
    Route, Signals,
};
use oxccl_transports::{DeviceStruct, Failure, GraphCheck, RankReport};

use super::key::{Argument, FusedNorm, KernelKey, KernelVariant};
use super::reductions::{element_type, operator_type, shape_struct};
use crate::launch::call_list::{CHANGE_MASKS, FIRST_LAUNCH_AT, LAUNCH_WORDS, OFFSETS_AT};
use crate::launch::group::{BATCH_BYTES, Group, LINE_BYTES, Message, SLOT_BYTES, SLOTS};
use crate::launch::norm::{
    Norm, PARTIALS_BYTES, SEGMENT_BYTES, STAGE_SHIFT, TILE_BYTES, TILE_ROWS, VACANT,
};
use crate::launch::rounds::{DirectRound, RoundRemotes, Rounds};
use crate::launch::schedule::{Admission, Launch, NetworkTiling, Tiling};
use crate::launch::short::ShortLaunch;
use crate::launch::trace::{Event, TRACE_EVENTS};
use crate::launch::{
    COUNT_SHIFT, ELSEWHERE, HISTORY_FACTOR, MAX_THREADS, VETO, WIPE_INTERVAL, WaitContext,
};
use crate::plan::MAX_OPERANDS;
use crate::plan::epilogue::{FUSED_BLOCKS, Tiles};
use crate::plan::neighbour::{Neighbour, RemoteEntry};
use crate::plan::round_steps::RoundStep;
use crate::plan::rounds::{COPIES, ROUND_OPERANDS, RoundOperand, SHAPE_SHIFT};
use crate::plan::table::{Operand, Task, place};
use crate::timeouts::{LATE_PEER, PEER_ACCESS};
use crate::types::Arithmetic;
use crate::{DataType, Protocol};

const MEMORY: &str = include_str!("../../device/memory.cuh");
const MAILBOX: &str = include_str!("../../device/mailbox.cuh");
const NETWORK: &str = include_str!("../../device/network.cuh");
const REMOTE_PEER: &str = include_str!("../../device/remote_peer.cuh");
const SHORT_NETWORK: &str = include_str!("../../device/short_network.cuh");
const TRACE: &str = include_str!("../../device/trace.cuh");
const WIRE: &str = include_str!("../../device/wire.cuh");
const REDUCE: &str = include_str!("../../device/reduce.cuh");
const TASK: &str = include_str!("../../device/task.cuh");
pub(super) const HANDSHAKE: &str = include_str!("../../device/handshake.cuh");
const SCHEDULE: &str = include_str!("../../device/schedule.cuh");
const CALL_LIST: &str = include_str!("../../device/call_list.cuh");
const ROUND: &str = include_str!("../../device/round.cuh");
const DIRECT_ROUND: &str = include_str!("../../device/direct_round.cuh");
const SHORT: &str = include_str!("../../device/short.cuh");
const GENERAL: &str = include_str!("../../device/general.cuh");
const NORM: &str = include_str!("../../device/norm.cuh");
const NORM_TILE: &str = include_str!("../../device/norm_tile.cuh");
const NORM_ROWS: &str = include_str!("../../device/norm_rows.cuh");
const NORM_FUSED: &str = include_str!("../../device/norm_fused.cuh");
const NORM_BEHIND: &str = include_str!("../../device/norm_behind.cuh");
const PROBE: &str = include_str!("../../device/probe.cuh");
const GRAPH_CHECK: &str = include_str!("../../device/graph_check.cuh");
const RING: &str = include_str!("../../device/ring.cuh");
const TRANSFERS: &str = include_str!("../../device/transfers.cuh");

const ENTRY: &str = r#"extern "C" __global__ void __launch_bounds__(kMaxThreads, 1) oxccl_schedule(const __grid_constant__ Launch launch) {
  extern __shared__ __align__(16) u8 shared[];
#ifdef OX_DIRECT_ROUND
  if (launch.round.operands != 0 && DirectRoundBlock<Kernel>(launch, (u64*)shared).run()) return;
#endif
  Block<Kernel>::run_alone(launch, shared);
}
"#;

/// What the kernels that shake hands have in common.
pub(super) const HANDSHAKE_CONSTANTS: [(&str, usize); 8] = [
    ("kSignalsProgress", offset_of!(Signals, progress)),
    (
        "kSignalsHandshakeWords",
        offset_of!(Signals, handshake_words),
    ),
    ("kStateTicks", offset_of!(BlockState, ticks)),
    ("kStateHandshakes", offset_of!(BlockState, handshakes)),
    ("kReportVetoes", offset_of!(RankReport, vetoes)),
    ("kNoEntry", Failure::NO_ENTRY as usize),
    ("kWrongCall", Failure::WRONG_CALL as usize),
    ("kNoExit", Failure::NO_EXIT as usize),
];

/// The kernel in a [`specialised_source`] or a [`general_source`].
pub(super) const SCHEDULE_KERNEL: [&CStr; 1] = [c"oxccl_schedule"];
/// The second kernel in a [`specialised_source`], if its key [has one](KernelKey::has_short). With a
/// norm there is one for each of 1, 2 and 4 packs of a tile for each thread.
pub(super) const SHORT_KERNELS: [&CStr; 3] = [c"oxccl_short", c"oxccl_short_2", c"oxccl_short_4"];
/// The kernels in [`transfers_source`].
pub(super) const TRANSFER_KERNELS: [&CStr; 2] = [c"oxccl_transfers", c"oxccl_post_messages"];
/// The kernel in [`norm_source`].
pub(super) const NORM_KERNEL: [&CStr; 1] = [c"oxccl_norm"];
/// The kernels in [`service_source`].
pub(super) const SERVICE_KERNELS: [&CStr; 2] = [c"oxccl_probe", c"oxccl_check_graph"];

/// The source of a kernel with the operators and the shapes in its code.
pub fn specialised_source(key: &KernelKey) -> String {
    let (own, traced) = match &key.takes {
        Argument::Call { variant, traced } => {
            let rounds =
                (key.runs_rounds()).map_or(String::new(), |it| rounds_code(it, key.network));
            let own = specialised_code(variant) + &rounds + "\n";
            match key.norm {
                Some(norm) => (fused_code(&own, norm, key.has_short()), *traced),
                None => (own + ENTRY, *traced),
            }
        }
        Argument::List { variants, words } => (list_code(variants, *words), false),
    };
    schedule_source(&own, key.network, traced)
}

/// The source of the kernel that runs any plan with `protocol`, on any links.
pub fn general_source(protocol: Protocol) -> String {
    let own = general_code(protocol) + "\n" + ENTRY;
    schedule_source(&own, true, false)
}

/// Assembles a schedule kernel around `own`, which ends with the entry point.
fn schedule_source(own: &str, network: bool, traced: bool) -> String {
    let structs = [
        Signals::definition(),
        Route::definition(),
        Task::definition(),
        Operand::definition(),
        Neighbour::definition(),
        Tiling::definition(),
        NetworkTiling::definition(),
        DirectRound::definition(),
        Launch::definition(),
    ];
    let constants = [
        ("kSignalsEmptyAt", offset_of!(Signals, empty_at)),
        ("kSignalsCallHash", offset_of!(Signals, call_hash)),
        ("kStateLlSlices", offset_of!(BlockState, ll_slices)),
        ("kStateLlWiped", offset_of!(BlockState, ll_wiped)),
        ("kAtEntry", Admission::AtEntry as usize),
        ("kAfterHandshake", Admission::AfterHandshake as usize),
        ("kInput", place::INPUT as usize),
        ("kInbox", place::INBOX as usize),
        ("kOutbox", place::OUTBOX as usize),
        ("kUnreduced", Operand::UNREDUCED as usize),
    ];
    let constants = [&HANDSHAKE_CONSTANTS[..], &constants].concat();
    let mut head = prelude(&structs, &constants, network);
    if network {
        head += &network_code();
    }
    if traced {
        head += &Event::definition();
        let _ = write!(
            head,
            "constexpr u32 kTraceEvents = {TRACE_EVENTS};\n\n{TRACE}"
        );
    }
    [&head, WIRE, REDUCE, TASK, HANDSHAKE, SCHEDULE, own].join("\n")
}

/// The source of the kernels that run grouped sends and receives, with or without `network` links.
pub fn transfers_source(network: bool) -> String {
    channels_source(&[Group::definition()], &[], network, TRANSFERS)
}

/// Assembles a kernel that uses the links' channels around `own`, with its `structs` and `constants`.
pub(super) fn channels_source(
    structs: &[String],
    constants: &[(&str, usize)],
    network: bool,
    own: &str,
) -> String {
    let structs = [&[Channel::definition(), Message::definition()], structs].concat();
    let of_channels = [
        ("kChannelSent", offset_of!(Channel, sent)),
        (
            "kChannelAddressesTaken",
            offset_of!(Channel, addresses_taken),
        ),
        ("kChannelReceived", offset_of!(Channel, received)),
        ("kChannelAddressesSent", offset_of!(Channel, addresses_sent)),
        ("kChannelEmptied", offset_of!(Channel, emptied)),
        ("kChannelFilled", offset_of!(Channel, filled)),
        ("kChannelAddressesDone", offset_of!(Channel, addresses_done)),
        ("kChannelRecvAddress", offset_of!(Channel, recv_address)),
        ("kChannelWipesDue", offset_of!(Channel, wipes_due)),
        ("kChannelPosted", offset_of!(Channel, posted)),
        ("kChannelBytes", CHANNEL_BYTES as usize),
        ("kSlots", SLOTS as usize),
        ("kSlotBytes", SLOT_BYTES as usize),
        ("kBatchBytes", BATCH_BYTES as usize),
        ("kLineBytes", LINE_BYTES as usize),
        ("kWrongLength", Failure::WRONG_LENGTH.into()),
    ];
    let head = prelude(&structs, &[&of_channels, constants].concat(), network);
    [&head, WIRE, RING, own].join("\n")
}

/// The source of the kernels that move no data: the probe of a GPU, and the check of a graph.
pub fn service_source() -> String {
    [
        &prelude(&[GraphCheck::definition()], &[], false),
        PROBE,
        GRAPH_CHECK,
    ]
    .join("\n")
}

/// The source of the kernel that runs an epilogue behind its all-reduce.
pub fn norm_source() -> String {
    let types = [("kF16", DataType::F16), ("kBf16", DataType::Bf16)];
    let head = prelude(
        &[Tiles::definition(), Norm::definition()],
        &types.map(|it| (it.0, it.1 as usize)),
        false,
    );
    [&head, REDUCE, NORM, NORM_BEHIND].join("\n")
}

/// Gives a call's `own` code an epilogue, and entry points that run it.
fn fused_code(own: &str, norm: FusedNorm, has_short: bool) -> String {
    let mut text = String::from("#define OX_NORM\n");
    if has_short {
        text += "#define OX_SHORT\n";
    }
    if norm.has_stages {
        let stage = offset_of!(Signals, stage);
        let _ = writeln!(
            text,
            "#define OX_STAGES\nconstexpr u32 kSignalsStage = {stage}, kStageShift = {STAGE_SHIFT};"
        );
    }
    let (element, packs) = (element_type(norm.data_type, true), norm.packs);
    let _ = writeln!(
        text,
        "using NormType = {element};\nconstexpr int kNormPacks = {packs};"
    );
    let _ = writeln!(text, "constexpr u64 kVacant = {VACANT:#x};");
    let awaits_blocks = offset_of!(RankReport, awaits_blocks);
    let are_overdue = offset_of!(RankReport, blocks_are_overdue);
    let _ = writeln!(
        text,
        "constexpr u32 kReportAwaitsBlocks = {awaits_blocks}, kReportBlocksAreOverdue = {are_overdue};"
    );
    let _ = writeln!(
        text,
        "constexpr u32 kTileBytes = {TILE_BYTES}, kTileRows = {TILE_ROWS}, kSegmentBytes = {SEGMENT_BYTES};\n\
         constexpr u32 kPartialsBytes = {PARTIALS_BYTES}, kFusedBlocks = {FUSED_BLOCKS};"
    );
    let code = [NORM, NORM_TILE, NORM_ROWS, NORM_FUSED].join("\n");
    [&text, own, &Tiles::definition(), &Norm::definition(), &code].join("\n")
}

/// What every kernel starts with. Only those for `network` links know of mailboxes.
fn prelude(structs: &[String], constants: &[(&str, usize)], network: bool) -> String {
    if !network {
        return [&layouts(structs, constants), MEMORY].join("\n");
    }
    let of_mailboxes = [
        ("kChannelMailboxes", offset_of!(Channel, mailboxes)),
        ("kMailboxPosted", offset_of!(Mailbox, posted)),
        ("kMailboxTaken", offset_of!(Mailbox, taken)),
        ("kMailboxSent", offset_of!(Mailbox, sent)),
        ("kReportSeries", offset_of!(RankReport, series)),
        ("kReportGroupSeries", offset_of!(RankReport, group_series)),
        ("kStateGroupSeries", offset_of!(BlockState, group_series)),
        ("kMailboxOps", offset_of!(Mailbox, ops)),
        ("kMailboxSlots", MAILBOX_SLOTS),
        ("kHold", ProxyOp::HOLD as usize),
        ("kSendHeld", ProxyOp::SEND_HELD as usize),
    ];
    let structs = [structs, &[ProxyOp::definition(), Mailbox::definition()]].concat();
    let constants = [constants, &of_mailboxes].concat();
    let head = layouts(&structs, &constants) + "#define OX_NETWORK\n";
    [&head, MEMORY, MAILBOX].join("\n")
}

/// The device's view of what Rust lays out.
fn layouts(structs: &[String], constants: &[(&str, usize)]) -> String {
    let common = [
        ("kMaxThreads", MAX_THREADS as usize),
        ("kCountShift", COUNT_SHIFT as usize),
        ("kWipeInterval", WIPE_INTERVAL as usize),
        ("kStateFailed", offset_of!(BlockState, failed)),
        (
            "kStateRunningBlocks",
            offset_of!(BlockState, running_blocks),
        ),
        ("kLatePeerNs", LATE_PEER.as_nanos() as usize),
        ("kReportFailure", offset_of!(RankReport, failure)),
        ("kReportWait", offset_of!(RankReport, wait)),
        ("kReportCall", offset_of!(RankReport, call)),
        ("kReportWaited", offset_of!(RankReport, waited_ns)),
        ("kReportStalled", offset_of!(RankReport, stalled)),
        ("kReportGaveUp", offset_of!(RankReport, gave_up)),
        ("kReportReleased", offset_of!(RankReport, released)),
        ("kPeerAccessNs", PEER_ACCESS.as_nanos() as usize),
        (
            "kNoteworthyNs",
            oxccl_transports::timeouts::NOTED_WAIT.as_nanos() as usize,
        ),
        ("kNoData", Failure::NO_DATA.into()),
        ("kNoRoom", Failure::NO_ROOM.into()),
    ];
    let mut text = String::from(
        "// Layouts and constants, generated from their Rust definitions.\n\n\
         using u8 = unsigned char;\nusing u16 = unsigned short;\n\
         using u32 = unsigned;\nusing u64 = unsigned long long;\n\n",
    );
    text += &(WaitContext::definition() + &BlockState::definition() + &structs.concat());
    let _ = writeln!(text, "\nconstexpr u64 kVeto = {VETO:#x};");
    let _ = writeln!(text, "constexpr u64 kHistoryFactor = {HISTORY_FACTOR:#x};");
    for (name, value) in common.iter().chain(constants) {
        let _ = writeln!(text, "constexpr u32 {name} = {value};");
    }
    text
}

fn wire_of(protocol: Protocol) -> Protocol {
    match protocol {
        Protocol::Direct => Protocol::Simple,
        staged => staged,
    }
}

fn general_code(protocol: Protocol) -> String {
    let mut text = String::new();
    for arithmetic in Arithmetic::ALL {
        let _ = writeln!(
            text,
            "constexpr u32 k{arithmetic:?} = {};",
            arithmetic as u32
        );
    }
    let (mut cases, mut narrow_types) = (String::new(), 0);
    for data_type in DataType::ALL {
        let (number, element) = (data_type as u32, element_type(data_type, true));
        let _ = writeln!(text, "constexpr u32 k{data_type:?} = {number};");
        narrow_types |= u32::from(data_type.is_narrow()) << number;
        let (sm, case) = (
            data_type.oldest_architecture(),
            format!("case {number}: return visit({element}());"),
        );
        let _ = writeln!(cases, "#if __CUDA_ARCH__ >= {sm}0\n    {case}\n#endif");
    }
    // The larger operand comes first, so each further partial result needs twice the sources.
    let stack_depth = MAX_OPERANDS.ilog2() - 1;
    let (wire, direct) = (wire_of(protocol), protocol == Protocol::Direct);
    let _ = write!(
        text,
        r#"constexpr int kStackDepth = {stack_depth};
constexpr u32 kNarrowTypes = {narrow_types:#b};

template <class Visit> OX_INLINE auto with_type(u32 data_type, Visit visit) -> decltype(visit(Float32())) {{
  switch (data_type) {{
{cases}    default: return {{}};
  }}
}}

{GENERAL}
using Kernel = GeneralKernel<{wire}, {direct}>;
"#
    );
    text
}

fn network_code() -> String {
    let constants = [
        ("kRemotePosted", offset_of!(RemoteState, posted)),
        ("kRemoteProgress", offset_of!(RemoteState, progress)),
        (
            "kRemoteSlotsEmptyAt",
            offset_of!(RemoteState, slots_empty_at),
        ),
        ("kStateNextSlot", offset_of!(BlockState, next_slot)),
        ("kFifoSlots", FIFO_SLOTS as usize),
        ("kSignalsSlotHashes", offset_of!(Signals, slot_hashes)),
        ("kRemote", Operand::REMOTE as usize),
        ("kFrameOffsetShift", Operand::FRAME_OFFSET_SHIFT as usize),
    ];
    let constants = constants.map(|(name, value)| format!("constexpr u32 {name} = {value};\n"));
    [
        "\n",
        &RemoteEntry::definition(),
        &RemoteState::definition(),
        &constants.concat(),
        &format!("constexpr u64 kElsewhere = {ELSEWHERE:#x};\n\n"),
        REMOTE_PEER,
        "\n",
        NETWORK,
    ]
    .concat()
}

fn rounds_code(protocol: Protocol, network: bool) -> String {
    let own = match protocol {
        Protocol::Direct => format!("#define OX_DIRECT_ROUND\n\n{DIRECT_ROUND}"),
        _ => [
            &Rounds::definition(),
            &RoundRemotes::definition(),
            &ShortLaunch::definition(),
            "\n",
            &if network {
                RoundStep::definition() + "\n" + SHORT_NETWORK + "\n"
            } else {
                String::new()
            },
            SHORT,
        ]
        .concat(),
    };
    let operand = RoundOperand::definition();
    format!(
        "\n{operand}constexpr u32 kRoundOperands = {ROUND_OPERANDS}, kRoundShapeShift = {SHAPE_SHIFT}, kRoundOfCopies = {COPIES};\n\n{ROUND}\n{own}"
    )
}

fn list_code(variants: &[KernelVariant], words: usize) -> String {
    let (mut kernels, mut cases) = (String::new(), String::new());
    for (index, variant) in variants.iter().enumerate() {
        let own = specialised_code(variant);
        let _ = writeln!(kernels, "namespace variant{index} {{\n{own}}}\n");
        let _ = writeln!(
            cases,
            "      case {index}: return Block<variant{index}::Kernel, true>::run_listed(launch, shared);"
        );
    }
    format!(
        r#"{kernels}constexpr u32 kListWords = {words}, kFirstLaunchAt = {FIRST_LAUNCH_AT}, kOffsetsAt = {OFFSETS_AT};
constexpr u32 kLaunchWords = {LAUNCH_WORDS}, kChangeMasks = {CHANGE_MASKS};

{CALL_LIST}
extern "C" __global__ void __launch_bounds__(kMaxThreads, 1) oxccl_schedule(const __grid_constant__ CallList list) {{
  extern __shared__ __align__(16) u8 shared[];
  run_calls(list, [&](const Launch& launch) {{
    switch (launch.variant) {{
{cases}    }}
  }});
}}
"#
    )
}

fn specialised_code(key: &KernelVariant) -> String {
    let mut text =
        String::from("// The reductions of this schedule. `+` is the call's operator.\n\n");
    let (mut single, mut bulk) = (String::new(), String::new());
    for (index, shape) in key.shapes.iter().enumerate() {
        text += &shape_struct(index, shape);
        let is_last = index + 1 == key.shapes.len();
        let label = if is_last {
            "default".into()
        } else {
            format!("case {index}")
        };
        let _ = writeln!(single, "      {label}: return Shape{index}::reduce(strip);");
        let _ = writeln!(
            bulk,
            "      {label}: return run_in_bulk<Wire, Op, Shape{index}>(launch, item);"
        );
    }
    let (wire, direct) = (wire_of(key.protocol), key.protocol == Protocol::Direct);
    let operator = key.operator.map_or("Copy".into(), operator_type);
    let (padded, table_fits) = (key.padded, key.table_fits);
    let _ = write!(
        text,
        r#"struct Kernel {{
  using Wire = {wire};
  using Op = {operator};
  static constexpr bool kGeneral = false, kDirect = {direct};
  // The last shares may reach beyond the buffers.
  static constexpr bool kPadded = {padded};

  // Whether the tables are copied to shared memory.
  static OX_INLINE bool table_fits(const Launch&) {{ return {table_fits}; }}
  static OX_INLINE bool scales(const Launch&) {{ return Op::kScales; }}

  template <class Strip> static OX_INLINE auto reduce(u32 shape, const Strip& strip) {{
    switch (shape) {{
{single}    }}
  }}

  template <class Item> static OX_INLINE bool bulk(const Launch& launch, Item& item) {{
    switch (item.shape) {{
{bulk}    }}
  }}
}};
"#
    );
    text
}
