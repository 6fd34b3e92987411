//! The arguments of a launch. The kernels and the CPU executor take the same ones.

pub(crate) mod all_to_all_v;
pub(crate) mod call_list;
pub(crate) mod group;
pub(crate) mod norm;
pub(crate) mod rounds;
pub(crate) mod schedule;
pub(crate) mod series;
pub(crate) mod short;
mod stagger;
pub(crate) mod trace;

use std::time::Duration;

use oxccl_transports::{FIRST_BLOCKS, Transport, device_struct};

/// Threads in a full block.
pub(crate) const MAX_THREADS: u32 = 512;
/// The most blocks that a call holds while it waits for a peer, unless a setting asks for more. Each
/// takes a whole SM, and the program's kernels and other communicators need the rest.
pub const WAITING_BLOCKS: u32 = 32;
const _: () = assert!(WAITING_BLOCKS as usize <= FIRST_BLOCKS);
pub(crate) const WARP: u32 = 32;
/// The address sent for a buffer that peers may not touch. No buffer has this address.
pub(crate) const VETO: u64 = u64::MAX;
/// What stands for the place on our node of a rank that is on a network link.
pub(crate) const ELSEWHERE: u64 = u64::MAX;
/// The bits of a 32-bit flag that lie below its count.
pub(crate) const COUNT_SHIFT: u32 = 12;
/// Old flags are wiped between calls, once half of all counts have been used. A longer call needs no
/// wipe, as it rewrites each word that it reads at least every other time round the frames.
pub(crate) const WIPE_INTERVAL: u64 = 1 << (32 - COUNT_SHIFT - 1);
/// The call hash times this is the history for the next call, so the order of calls changes the hash.
pub(crate) const HISTORY_FACTOR: u64 = 0x9e37_79b9_7f4a_7c15;
/// The shared memory that a block may use without asking.
pub(crate) const SHARED_BYTES: u32 = 48 << 10;

device_struct! {
    /// The abort flag, error report and timeout for device waits.
    pub(crate) struct WaitContext {
        /// The address of the rank's block states, and how many there are.
        states: u64,
        blocks: u64,
        abort: u64,
        report: u64,
        timeout_ns: u64,
        /// What a wait's report says of the collective. Zeros stand for a group of transfers.
        call: [u64; 3],
        /// If the call's tables number only some ranks: how many, and the address of a word with each one's rank.
        members: u64,
        member_ranks: u64,
    }
}

impl WaitContext {
    pub(crate) fn new(transport: &Transport, rank: usize, timeout: Duration) -> Self {
        let Transport { mesh, health, .. } = transport;
        Self {
            states: mesh.route(rank, rank).inbox + mesh.layout().states,
            blocks: mesh.layout().block_count.into(),
            abort: health.abort_address(),
            report: health.report_address(rank),
            timeout_ns: timeout.as_nanos().try_into().unwrap_or(u64::MAX),
            ..Self::default()
        }
    }
}
