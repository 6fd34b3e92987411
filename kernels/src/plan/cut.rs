//! Cuts a call of one size into slices that fit the FIFOs, and deals them to blocks.
//!
//! Each run of a class is cut into *pieces*. The pieces of all repeats, in order, go round the
//! blocks: block b's slice s is piece number s x blocks + b.

use oxccl_algorithms::cost::{CostModel, Load, NETWORK_TICKS, ProtocolCosts, Run};
use oxccl_transports::link::{FIFO_SLOTS, LinkLayout};

use super::rounds;
use super::summary::{FormSummary, PlanSummary};
use super::table::Operand;
use crate::types::{DataType, Protocol};

/// Chunks start on multiples of this, so that aligned buffers get 16-byte accesses at any count.
const CHUNK_ALIGNMENT: u64 = 16;
/// Keeps offsets within a slice inside 31 bits, flags included.
const MAX_SLICE_BYTES: u64 = 1 << 29;
/// Keeps piece numbers inside 32 bits.
const MAX_PIECES: u64 = 1 << 30;

/// The L2 cache that goes with so many SMs on an H100. Other data-centre GPUs have about as much.
pub(crate) fn cache_bytes(multiprocessors: u32) -> u64 {
    u64::from(multiprocessors) * (384 << 10)
}

/// A call's lengths in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Extent {
    pub(crate) share: u64,
    /// The length of one class within one repeat.
    pub(crate) run: u64,
    /// The length of one repeat.
    pub(crate) period: u64,
    /// The length of the larger buffer. A custom schedule's last shares may reach beyond it.
    pub(crate) buffer: u64,
}

impl Extent {
    /// The length from which a few microseconds at a call's start no longer count.
    pub const LONG_BYTES: u64 = 64 << 20;

    /// Whether the call is that long.
    pub fn is_long(&self) -> bool {
        self.buffer >= Self::LONG_BYTES
    }
}

/// How one call is spread over blocks and ticks. It is the same on all ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cut {
    /// The protocol whose FIFOs the cut fits.
    pub protocol: Protocol,
    /// Blocks on each rank.
    pub blocks: u32,
    /// Slices for each block.
    pub slices: u32,
    pub(crate) pieces: u32,
    pub(crate) slice_bytes: u32,
    pub(crate) cell_bytes: u32,
    /// Frames in a FIFO: a power of two.
    pub(crate) frames: u32,
    /// Whether each tick waits for the peers' progress, within a node.
    pub(crate) paced: bool,
    /// Frames in a network link's FIFO, and the slots that they take, which are none without such links.
    pub(crate) network_frames: u32,
    pub(crate) slots: u32,
}

impl Cut {
    /// Whether each block has one slice, which is short enough for the short kernel.
    pub fn is_short(&self) -> bool {
        rounds::is_short(self.slices, self.slice_bytes)
    }

    /// How many such calls a sender can have on a network link. One that goes round its frames waits for the peer.
    pub(super) fn calls_in_flight(&self) -> u32 {
        match self.slices > self.network_frames {
            true => 1,
            false => FIFO_SLOTS / self.slots.max(1),
        }
    }

    /// What a direct cut must fall back to, if it crosses a network. Each node vetoes alone, so both
    /// must put the same slices on the network.
    pub fn fixed_fallback(&self) -> Option<Self> {
        let protocol = Protocol::Simple;
        (self.slots > 0).then_some(Self { protocol, ..*self })
    }
}

/// The frames that let a long call flow. With flags, a spare one hides the credit's latency.
fn frames(protocol: Protocol, form: &FormSummary) -> u64 {
    u64::from(form.local.hold + 1 + u32::from(protocol.is_flagged())).next_power_of_two()
}

/// The same for a network link, over which a credit takes as long as data.
fn network_frames(form: &FormSummary) -> u64 {
    u64::from(form.remote.hold + NETWORK_TICKS).next_power_of_two()
}

impl PlanSummary {
    /// The lengths of a call with this `count`, unless they overflow.
    pub fn extent(&self, count: usize, data_type: DataType) -> Option<Extent> {
        let (count, size) = (count as u64, data_type.size() as u64);
        let shares = u64::from(self.classes.shares);
        let (share, buffer) = match self.classes.custom {
            true => (count.div_ceil(shares), count),
            false => (count, count.checked_mul(shares)?),
        };
        let buffer = buffer.checked_mul(size).filter(|&bytes| bytes < 1 << 60)?;
        let chunk = (share * size).div_ceil(self.classes.columns().into());
        let run = chunk.next_multiple_of(CHUNK_ALIGNMENT) * u64::from(self.classes.run);
        Some(Extent {
            share: share * size,
            run,
            period: run * u64::from(self.classes.count),
            buffer,
        })
    }

    /// The shortest FIFO within a node with which `protocol` serves every size.
    pub fn fifo_need(&self, protocol: Protocol) -> u64 {
        let need = |form: &FormSummary| {
            frames(protocol, form) * u64::from(form.local.cells) * protocol.packet().1
        };
        need(self.form(protocol)).max(need(&self.staged))
    }

    /// The shortest FIFO of a network link with which all protocols serve every size.
    pub fn network_fifo_need(&self) -> u64 {
        let cells = network_frames(&self.staged) * u64::from(self.staged.remote.cells);
        cells * Protocol::Ll128.packet().0
    }

    /// Cuts a call that is not empty into about `slices` slices for each of `blocks` blocks, or into
    /// more if the FIFOs demand it. Gives nothing if they are too short even for that.
    pub fn cut(
        &self,
        extent: &Extent,
        protocol: Protocol,
        layout: &LinkLayout,
        blocks: u32,
        slices: u32,
    ) -> Option<Cut> {
        // A direct cut across a network is also its own fallback.
        let form = match self.has_network() {
            true => &self.staged,
            false => self.form(protocol),
        };
        let (band, (data, wire)) = (protocol.band_bytes(), protocol.packet());
        let repeats = extent.share.div_ceil(extent.period);
        let block_count = u64::from(blocks);
        let all_frames = [frames(protocol, form), network_frames(form)];
        let slices_of = |slice: u64| (repeats * extent.run.div_ceil(slice)).div_ceil(block_count);
        let frames_of =
            |slice: u64| all_frames.map(|all| slices_of(slice).next_power_of_two().min(all));
        let even_slice = |slices: u64| {
            let pieces = (slices * block_count / repeats).max(1);
            let slice = extent.run.div_ceil(pieces).next_multiple_of(band);
            // A task's warps are a power of two, so only such lengths give each of them a full load.
            match protocol == Protocol::Simple && extent.is_long() && slices > 1 {
                true => (1 << slice.ilog2()).min(extent.run),
                false => slice.min(extent.run),
            }
        };
        let longest_slice = |[frames, network_frames]: [u64; 2]| {
            let longest = |bytes: u64, frames: u64, cells: u32, packet: u64| {
                let cell = bytes.checked_div(frames * u64::from(cells));
                cell.map_or(MAX_SLICE_BYTES, |cell| cell / packet * data)
            };
            let (local, remote) = (protocol.fifos(layout).1, layout.network_bytes);
            let longest = longest(local, frames, form.local.cells, wire)
                .min(longest(remote, network_frames, form.remote.cells, data))
                .min(MAX_SLICE_BYTES);
            if longest < band {
                longest
            } else {
                longest / band * band
            }
        };

        let mut slice = even_slice(slices.into());
        if slice > longest_slice(frames_of(slice)) {
            let longest = Some(longest_slice(all_frames)).filter(|&longest| longest > 0)?;
            slice = even_slice(slices_of(longest)).min(longest);
        }
        let (pieces, slices, [frames, network_frames]) = (
            extent.run.div_ceil(slice),
            slices_of(slice),
            frames_of(slice),
        );
        let slots = match network_frames * u64::from(form.remote.cells) * slice {
            0 => 0,
            bytes => bytes.div_ceil(layout.network_bytes / u64::from(FIFO_SLOTS)),
        };
        let fits = repeats * pieces <= MAX_PIECES && network_frames <= Operand::MAX_FRAMES.into();
        fits.then_some(Cut {
            protocol,
            blocks,
            slices: slices as u32,
            pieces: pieces as u32,
            slice_bytes: slice as u32,
            cell_bytes: (slice.div_ceil(data) * wire) as u32,
            frames: frames as u32,
            paced: form.depth > 0 && (!protocol.is_flagged() || slices > frames),
            network_frames: network_frames as u32,
            slots: slots as u32,
        })
    }

    /// The bytes of one class in a call.
    pub fn class_bytes(&self, extent: &Extent) -> f64 {
        extent.share as f64 / f64::from(self.classes.count)
    }

    /// A time that [`Self::predict`] does not go below for any cut with this protocol and blocks.
    pub fn lower_bound(
        &self,
        extent: &Extent,
        (protocol, blocks): (Protocol, u32),
        load: &Load,
        costs: &ProtocolCosts,
        machine: &CostModel,
    ) -> f64 {
        let work = (self.class_bytes(extent), blocks);
        (self.form(protocol).workload).lower_bound(work, load, costs, machine)
    }

    /// The predicted microseconds for a call that is cut this way.
    pub fn predict(
        &self,
        extent: &Extent,
        cut: &Cut,
        load: &Load,
        costs: &ProtocolCosts,
        machine: &CostModel,
    ) -> f64 {
        let run = Run {
            class_bytes: self.class_bytes(extent),
            slice_bytes: cut.slice_bytes.into(),
            slices: cut.slices,
            blocks: cut.blocks,
            paced: cut.paced,
            calls_in_flight: cut.calls_in_flight(),
        };
        self.form(cut.protocol)
            .workload
            .predict(&run, load, costs, machine)
    }
}
