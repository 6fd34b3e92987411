//! Writes the source of the all-to-all-v kernel.

use std::ffi::CStr;
use std::mem::offset_of;

use oxccl_transports::link::{BlockState, Route, Signals};
use oxccl_transports::{DeviceStruct, Failure, RankReport};

use super::emit::{HANDSHAKE, HANDSHAKE_CONSTANTS, channels_source};
use crate::launch::ELSEWHERE;
use crate::launch::all_to_all_v::{AllToAllVLaunch, COUNT_MARK, PEER_BYTES, STAGED_FRAGMENT_BYTES};
use crate::launch::group::Rings;

const ALL_TO_ALL_V: &str = include_str!("../../device/all_to_all_v.cuh");
const SHORT_ALL_TO_ALL_V: &str = include_str!("../../device/short_all_to_all_v.cuh");

/// The kernel in [`all_to_all_v_source`].
pub(super) const ALL_TO_ALL_V_KERNEL: [&CStr; 1] = [c"oxccl_all_to_all_v"];

/// The source of the kernel that runs all-to-all-v, on any links.
pub fn all_to_all_v_source() -> String {
    let structs = [
        Signals::definition(),
        Route::definition(),
        Rings::definition(),
        AllToAllVLaunch::definition(),
    ];
    let constants = [
        ("kSignalsRelayedRows", offset_of!(Signals, relayed_rows)),
        ("kStateVetoes", offset_of!(BlockState, vetoes)),
        ("kReportBadCount", offset_of!(RankReport, bad_count)),
        ("kPeerBytes", PEER_BYTES as usize),
        ("kStagedFragmentBytes", STAGED_FRAGMENT_BYTES as usize),
        ("kBadSendCount", Failure::BAD_SEND_COUNT.into()),
        ("kBadRecvCount", Failure::BAD_RECV_COUNT.into()),
        ("kUnreceivedSend", Failure::UNRECEIVED_SEND.into()),
    ];
    let own = format!(
        "constexpr u64 kElsewhere = {ELSEWHERE:#x}, kCountMark = {COUNT_MARK:#x};\n\n{HANDSHAKE}\n{ALL_TO_ALL_V}\n{SHORT_ALL_TO_ALL_V}"
    );
    let constants = [&HANDSHAKE_CONSTANTS[..], &constants].concat();
    channels_source(&structs, &constants, true, &own)
}
