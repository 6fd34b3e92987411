//! The arguments of one rank's all-to-all-v, which `all_to_all_v.cuh` describes.

use std::ops::Range;
use std::time::Duration;

use oxccl_transports::{Entry, Mesh, Transport, device_struct};

use super::group::Rings;
use super::{MAX_THREADS, SHARED_BYTES, WAITING_BLOCKS, WARP, WaitContext};
use crate::plan::Extent;
use crate::types::DataType;

/// The length that a count gives itself in a network link's ring. No send has it.
pub(crate) const COUNT_MARK: u64 = u64::MAX;
/// The sizes of the kernel's `Peer` and `StagedFragment`.
pub(crate) const PEER_BYTES: u32 = 56;
pub(crate) const STAGED_FRAGMENT_BYTES: u32 = 16;
/// The most fragments that a block keeps track of: enough for a single block to have one in each direction of each link.
const FRAGMENTS_PER_BLOCK: u32 = 2 * MAX_THREADS;
const _: () =
    assert!(MAX_THREADS * PEER_BYTES + FRAGMENTS_PER_BLOCK * STAGED_FRAGMENT_BYTES <= SHARED_BYTES);
// A warp tells all blocks of a count, with a lane for each.
const _: () = assert!(WAITING_BLOCKS <= WARP);

/// One rank's part of an all-to-all whose counts are in the backend's memory, and are read when the call runs.
///
/// Both buffers hold *rows*, packed in rank order from their start. Ranks must agree on `row_elements` and
/// `data_type`. The three arrays hold an `i64` for each rank, and count rows. Nothing that the call writes may
/// overlap anything else.
#[derive(Clone, Copy, Debug)]
pub struct AllToAllV {
    /// The address of the rows to send.
    pub input: u64,
    /// How many rows the input has. Those beyond the counts' sum are not sent.
    pub input_rows: usize,
    /// The address of the counts of rows for each rank.
    pub send_counts: u64,
    /// The address for the rows that arrive.
    pub output: u64,
    /// How many rows the output has room for. Those beyond the last that arrives stay as they are.
    pub output_rows: usize,
    /// The address for the counts of rows from each rank.
    pub recv_counts: u64,
    /// The address for the row of the output at which each rank's rows begin.
    pub recv_offsets: u64,
    /// Elements in one row.
    pub row_elements: usize,
    /// The type of the elements.
    pub data_type: DataType,
}

impl AllToAllV {
    /// The most ranks of a communicator that makes this call.
    pub const MAX_RANKS: usize = MAX_THREADS as usize;
    /// The most rows of a buffer. No sum of counts then wraps.
    pub const MAX_ROWS: usize = 1 << 53;
}

device_struct! {
    /// The kernel's argument.
    pub(crate) struct AllToAllVLaunch {
        input: u64,
        input_rows: u64,
        send_counts: u64,
        output: u64,
        output_rows: u64,
        recv_counts: u64,
        recv_offsets: u64,
        row_bytes: u64,
        routes: u64,
        /// The input's views and the stale word, as in [`Buffers`](crate::Buffers).
        views: u64,
        stale_word: u64,
        signature: u64,
        /// Not 0 if the kernel should try `short_all_to_all_v.cuh` first.
        may_be_short: u64,
        rank: u32,
        ranks: u32,
        /// Not 0 if the peers may not read the input.
        vetoes: u32,
        /// Not 0 if the links and the settings allow them to, so that a veto is worth counting.
        expects_direct: u32,
        has_network: u32,
        admits_early: u32,
        wait: WaitContext,
        local: Rings,
        remote: Rings,
        /// These are as in a `Group`.
        channels: u64,
        channel_fifos: u64,
        first_ring: u32,
        is_long: u32,
    }
}

/// One rank's launch of an [`AllToAllV`]. It is staged until its input is [offered](Self::offer).
#[derive(Clone, Copy, Debug)]
pub struct PreparedAllToAllV {
    pub(crate) launch: AllToAllVLaunch,
    pub(crate) blocks: u32,
}

impl PreparedAllToAllV {
    /// The blocks of every call. No host knows a call's size, and all ranks need the same.
    pub fn blocks(mesh: &Mesh) -> u32 {
        mesh.layout().block_count.min(WAITING_BLOCKS)
    }

    /// The launch of a checked `call`, which the call log has as `entry`.
    pub fn new(
        call: &AllToAllV,
        entry: &Entry,
        expects_direct: bool,
        (transport, rank, timeout): (&Transport, usize, Duration),
    ) -> Self {
        let (mesh, descriptor) = (&transport.mesh, entry.descriptor);
        let (blocks, ranks) = (Self::blocks(mesh), mesh.ranks() as u32);
        let trackable = |rings: Rings| Rings {
            rings: rings.rings.min(blocks * FRAGMENTS_PER_BLOCK / (2 * ranks)),
            ..rings
        };
        let launch = AllToAllVLaunch {
            input: call.input,
            input_rows: call.input_rows as u64,
            send_counts: call.send_counts,
            output: call.output,
            output_rows: call.output_rows as u64,
            recv_counts: call.recv_counts,
            recv_offsets: call.recv_offsets,
            row_bytes: (call.row_elements * call.data_type.size()) as u64,
            signature: descriptor.mixed_into(0),
            rank: rank as u32,
            ranks,
            vetoes: 1,
            expects_direct: expects_direct.into(),
            has_network: mesh.has_network().into(),
            wait: WaitContext {
                call: [entry.number, descriptor.size, descriptor.kind.into()],
                ..WaitContext::new(transport, rank, timeout)
            },
            local: trackable(Rings::local(mesh)),
            remote: trackable(Rings::remote(mesh)),
            channels: mesh.layout().channels,
            channel_fifos: mesh.layout().channel_fifos,
            first_ring: Rings::first(mesh) as u32,
            ..AllToAllVLaunch::default()
        };
        let mut prepared = Self { launch, blocks };
        prepared.launch.is_long = (2 * prepared.input_bytes() >= Extent::LONG_BYTES).into();
        prepared
    }

    /// The input's length. Outputs are often sized for the worst case, so this says more of a call's size.
    pub fn input_bytes(&self) -> u64 {
        self.launch.input_rows * self.launch.row_bytes
    }

    /// The addresses of the input.
    pub fn input(&self) -> Range<u64> {
        self.launch.input..self.launch.input + self.input_bytes()
    }

    /// Lets the peers read the input. The arguments are as in [`Buffers`](crate::Buffers).
    pub fn offer(&mut self, views: u64, stale_word: u64) {
        let launch = &mut self.launch;
        (launch.vetoes, launch.views, launch.stale_word) = (0, views, stale_word);
        let longest = launch.input_rows.max(launch.output_rows) * launch.row_bytes;
        let may_be_short = launch.ranks <= WARP
            && launch.has_network == 0
            && launch.row_bytes != 0
            && (launch.output | launch.row_bytes).is_multiple_of(16)
            && longest < 1 << 31;
        launch.may_be_short = may_be_short.into();
    }

    pub(crate) fn shared_bytes(&self) -> u32 {
        let (launch, warps) = (&self.launch, MAX_THREADS / WARP);
        let fragments = 2 * launch.ranks * launch.local.rings.max(launch.remote.rings);
        launch.ranks * PEER_BYTES
            + fragments.div_ceil(self.blocks * warps) * warps * STAGED_FRAGMENT_BYTES
    }
}
