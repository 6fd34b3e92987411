//! The arguments of one rank's run of a plan.

use std::ops::Range;
use std::time::Duration;

use oxccl_transports::link::{DeviceSubset, FIFO_SLOTS};
use oxccl_transports::{Entry, Transport, device_struct};

use super::rounds::{DirectRound, RoundRemotes, Rounds};
use super::{MAX_THREADS, SHARED_BYTES, WAITING_BLOCKS, WARP, WaitContext};
use crate::plan::epilogue::{Epilogue, Feed};
use crate::plan::{Cut, Extent, MAX_MEMBERS, Plan};
use crate::types::{DataType, Operator, Protocol, ReduceOp, scalar_word};

/// The bands that a warp loads at once: of a plain copy, and with flags or a second source. A task with
/// more is shared among warps, even if all have other work.
const BANDS_PER_WARP: [u32; 2] = [16, 8];
/// The size of the kernel's `Peer`.
const PEER_BYTES: u32 = 56;
/// The shared memory that a list's kernel takes for its current call, or an epilogue for its reductions.
const RESERVED_BYTES: u32 = 3 << 10;
const _: () = assert!(size_of::<Launch>() <= RESERVED_BYTES as usize);
const _: () = assert!(MAX_MEMBERS as u32 * PEER_BYTES + RESERVED_BYTES <= SHARED_BYTES);

/// When the next kernel on the stream may take its place on the GPU.
pub(crate) enum Admission {
    AtExit,
    AtEntry,
    AfterHandshake,
}

device_struct! {
    /// A [`Cut`] of one form of the plan, with the rank's table for that form.
    pub(crate) struct Tiling {
        table: u64,
        table_bytes: u32,
        tasks_at: u32,
        operands_at: u32,
        starts_at: u32,
        end_depth: u32,
        pieces: u32,
        slice_bytes: u32,
        /// Bands in a slice.
        bands: u32,
        slices: u32,
        cell_bytes: u32,
        frame_cells: u32,
        frames: u32,
        /// Ticks of the whole call, and the range in which this rank has work.
        ticks: u32,
        first_tick: u32,
        end_tick: u32,
        paced: u32,
        ordered: u32,
        /// Bounds on the logarithm of how many warps share a task.
        least_spread: u32,
        most_spread: u32,
        /// The blocks that stay if the peers are late.
        waiting_blocks: u32,
    }

    /// What a [`Cut`] puts on network links. It is the same for both forms.
    pub(crate) struct NetworkTiling {
        /// The offset of the FIFOs in such a link, and the length of each of their slots.
        fifos: u64,
        slot_bytes: u64,
        /// How many of the rank's peers are on such links.
        peers: u32,
        frames: u32,
        frame_cells: u32,
        /// The slots that the call takes of each FIFO. It is the same on all ranks.
        slots: u32,
        /// The bits of the [`DeviceSubset`] that the call's writes keep to.
        device_subset: u64,
    }

    /// The kernel's argument. What a short call reads comes first, so that it takes few cache lines.
    pub(crate) struct Launch {
        input: u64,
        output: u64,
        scalar: u64,
        /// A hash of what all ranks must agree on.
        signature: u64,
        share_bytes: u64,
        run_bytes: u64,
        period_bytes: u64,
        buffer_bytes: u64,
        /// The address of a route for each rank.
        routes: u64,
        /// The offset of the protocol's FIFOs in a link, and the length of each.
        fifos: u64,
        fifo_bytes: u64,
        /// The number that the tables have for this rank.
        rank: u32,
        ranks: u32,
        /// This rank votes against direct access.
        vetoes: u32,
        /// An [`Admission`].
        admits_next: u32,
        /// The links' block that runs the call's first logical block, and how many of those there are.
        first_block: u32,
        blocks: u32,
        /// Not 0 if the cache should keep only cells that have yet to be read.
        evicts_early: u32,
        unused: u32,
        tiling: Tiling,
        /// The address of what each rank adds to the input's address, and to the output's, or 0.
        views: [u64; 2],
        stale_word: u64,
        /// The address and length of a number that `scalar` must be multiplied by, or zeros.
        scalar_at: u64,
        scalar_bytes: u64,
        round: DirectRound,
        wait: WaitContext,
        /// What a direct call does after a veto.
        fallback: Tiling,
        /// The address of a traced kernel's events.
        events: u64,
        /// What the general kernel needs and a specialised one has in its code: the address of each
        /// shape's bits, the operator, and whether the table fits into shared memory.
        shapes: u64,
        data_type: u32,
        arithmetic: u32,
        table_fits: u32,
        /// Which code of a list's kernel runs the call.
        variant: u32,
        network: NetworkTiling,
        /// How much later each logical block starts than the one before.
        stagger_ns: u64,
    }
}

impl NetworkTiling {
    /// Where a cell of a `frame` lies among the call's frames, which count modulo their number.
    pub(crate) fn cell_offset(&self, tiling: &Tiling, frame: u32, cell: u32) -> u64 {
        u64::from(frame % self.frames * self.frame_cells + cell) * u64::from(tiling.slice_bytes)
    }
}

impl Launch {
    /// The links' blocks that run the call.
    pub(crate) fn block_range(&self) -> Range<u32> {
        self.first_block..self.first_block + self.blocks
    }
}

/// One rank's buffers and operator for a call.
#[derive(Clone, Copy, Debug)]
pub struct Buffers {
    /// The input's address.
    pub input: u64,
    /// The output's address.
    pub output: u64,
    /// The lengths of the two.
    pub bytes: [u64; 2],
    /// Whether the two overlap.
    pub in_place: bool,
    /// If peers may touch them: for each, the address of what each rank adds to its address, or 0.
    pub views: Option<[u64; 2]>,
    /// The address of a word that makes a graph's call veto unless it is 0, or 0.
    pub stale_word: u64,
    /// The type of their elements.
    pub data_type: DataType,
    /// The call's operator.
    pub op: ReduceOp,
    /// What an all-reduce does to its sums.
    pub epilogue: Option<Epilogue>,
}

impl Buffers {
    /// The addresses of the input and of the output.
    pub fn spans(&self) -> [Range<u64>; 2] {
        let [input, output] = self.bytes;
        [
            self.input..self.input + input,
            self.output..self.output + output,
        ]
    }

    /// The bytes of all buffers that the call streams through.
    pub(crate) fn footprint(&self) -> u64 {
        let [input, output] = self.bytes;
        let residuals = (self.epilogue.iter()).flat_map(|it| {
            let moved = it
                .norm
                .residual_out
                .filter(|&to| Some(to) != it.norm.residual);
            it.norm.residual.into_iter().chain(moved)
        });
        let own = if self.in_place {
            input.max(output)
        } else {
            input + output
        };
        own + residuals.count() as u64 * output
    }

    /// Whether these buffers make a direct call run staged.
    pub fn veto(&self, is_direct_in_place: bool) -> bool {
        self.views.is_none() || (self.in_place && !is_direct_in_place)
    }
}

/// One rank's launch of a plan at one size, ready for any buffers.
#[derive(Clone, Copy, Debug)]
pub struct Prepared {
    pub(crate) launch: Launch,
    pub(crate) protocol: Protocol,
    pub(crate) rounds: (Rounds, RoundRemotes),
    pub(crate) direct_round: DirectRound,
    pub(crate) feed: Feed,
    pub(crate) threads: u32,
    pub(crate) shared_bytes: u32,
    /// Whether each of the two tilings orders its ticks in place.
    ordered_in_place: [bool; 2],
    is_direct_in_place: bool,
    reduces: bool,
    scales_first: bool,
    /// Where the cut puts the data. Calls with equal terms can differ in that, once buffers are mapped.
    arrangement: u64,
}

impl Prepared {
    /// Works out a launch. A direct `cut` needs a `fallback`: the Simple cut for as many blocks.
    pub fn new(
        plan: &Plan,
        extent: &Extent,
        (cut, fallback): (&Cut, &Cut),
        transport: &Transport,
        rank: usize,
        timeout: Duration,
    ) -> Self {
        let ranks = transport.mesh.ranks() as u32;
        let tilings = [cut, fallback].map(|cut| tiling(plan, cut, rank));
        let (fifos, fifo_bytes) = cut.protocol.fifos(transport.mesh.layout());
        let tasks = plan.table(cut.protocol, rank).tasks.len() as u32;
        let items = tasks.saturating_mul(1 << tilings[0].most_spread);
        let warps = items.min(MAX_THREADS / WARP).next_power_of_two();
        let (shared_bytes, table_fits) = plan.shared_memory();
        let remote = transport.mesh.layout().of_network();
        let arrangement =
            u64::from(cut.slice_bytes) << 32 | u64::from(cut.blocks) << 8 | cut.protocol as u64;
        Self {
            launch: Launch {
                signature: arrangement,
                share_bytes: extent.share,
                run_bytes: extent.run,
                period_bytes: extent.period,
                buffer_bytes: extent.buffer,
                fifos,
                fifo_bytes,
                rank: plan.member(rank) as u32,
                ranks,
                blocks: cut.blocks,
                wait: WaitContext::new(transport, rank, timeout),
                tiling: tilings[0],
                fallback: tilings[1],
                table_fits: table_fits.into(),
                network: NetworkTiling {
                    fifos: remote.simple_fifos,
                    slot_bytes: remote.simple_bytes / u64::from(FIFO_SLOTS),
                    peers: plan.table(Protocol::Simple, rank).remotes.len() as u32,
                    frames: cut.network_frames,
                    frame_cells: plan.summary.staged.remote.cells,
                    slots: cut.slots,
                    device_subset: DeviceSubset::ALL.to_bits(),
                },
                ..Launch::default()
            },
            protocol: cut.protocol,
            rounds: Default::default(),
            direct_round: DirectRound::default(),
            feed: Feed::default(),
            // A rank with little to do itself may have much after a veto.
            threads: if cut.protocol == Protocol::Direct {
                MAX_THREADS
            } else {
                warps * WARP
            },
            shared_bytes,
            ordered_in_place: [cut, fallback].map(|cut| plan.form(cut.protocol).orders_ticks(true)),
            is_direct_in_place: plan.is_direct_in_place(),
            reduces: plan.reduces,
            scales_first: plan.scales_first,
            arrangement,
        }
    }

    /// Keeps the call's writes to a subset of the rank's network devices.
    pub fn set_device_subset(&mut self, subset: DeviceSubset) {
        self.launch.network.device_subset = subset.to_bits();
    }

    /// The protocol that the launch was prepared for.
    pub fn protocol(&self) -> Protocol {
        self.protocol
    }

    /// How many blocks the call takes.
    pub fn blocks(&self) -> u32 {
        self.launch.blocks
    }

    /// Whether a [`CallList`](crate::CallList) can hold the call. It cannot if the call is traced, or has
    /// more blocks than may wait, since a list gives none back.
    pub fn is_listable(&self) -> bool {
        self.blocks() <= WAITING_BLOCKS && self.launch.events == 0
    }

    /// Names the call, and starts it at `first_block`, or as near as leaves it within the blocks that
    /// may wait. The kernel then uses only the data of calls with the same terms, and a wait that is long
    /// or fails reports the call.
    pub fn label(&mut self, entry: &Entry, first_block: u32) {
        let end = WAITING_BLOCKS.min(self.launch.wait.blocks as u32);
        self.launch.first_block = first_block.min(end.saturating_sub(self.blocks()));
        self.launch.signature =
            entry.descriptor.mixed_into(self.arrangement) ^ u64::from(self.launch.first_block);
        self.launch.wait.call = [
            entry.number,
            entry.descriptor.size,
            entry.descriptor.kind.into(),
        ];
    }

    pub(crate) fn with(&self, buffers: &Buffers) -> Launch {
        let operator =
            Operator::new(buffers.data_type, buffers.op).scaling_first(self.scales_first);
        let mut launch = Launch {
            input: buffers.input,
            output: buffers.output,
            scalar: scalar_word(operator, buffers.op, self.launch.ranks as usize),
            vetoes: buffers.veto(self.is_direct_in_place).into(),
            views: buffers.views.unwrap_or_default(),
            stale_word: buffers.stale_word,
            ..self.launch
        };
        let is_staged = self.protocol != Protocol::Direct || launch.vetoes != 0;
        launch.evicts_early = (is_staged && launch.buffer_bytes >= Extent::LONG_BYTES).into();
        if let ReduceOp::PreMulSumAt(address) = buffers.op {
            (launch.scalar_at, launch.scalar_bytes) = (address, buffers.data_type.size() as u64);
        }
        if self.reduces {
            launch.data_type = operator.data_type as u32;
            launch.arithmetic = operator.arithmetic as u32;
        }
        if buffers.in_place {
            [launch.tiling.ordered, launch.fallback.ordered] = self.ordered_in_place.map(u32::from);
        }
        launch
    }
}

impl Plan {
    /// The shared memory of a block, and whether a copy of its table is part of it.
    pub(crate) fn shared_memory(&self) -> (u32, bool) {
        let peers = (self.staged.tables.len() as u32 * PEER_BYTES).next_multiple_of(16);
        let forms = [Protocol::Simple, Protocol::Direct].map(|protocol| self.form(protocol));
        let tables = forms.iter().flat_map(|form| &form.tables);
        let both = peers + tables.map(|table| table.offsets()[3]).max().unwrap_or(0);
        if both + RESERVED_BYTES <= SHARED_BYTES {
            (both, true)
        } else {
            (peers, false)
        }
    }
}

fn tiling(plan: &Plan, cut: &Cut, rank: usize) -> Tiling {
    let form = plan.form(cut.protocol);
    let (table, summary) = (
        plan.table(cut.protocol, rank),
        plan.summary.form(cut.protocol),
    );
    let [tasks_at, operands_at, starts_at, table_bytes] = table.offsets();
    let bands = cut.slice_bytes.div_ceil(cut.protocol.band_bytes() as u32);
    // The kernel counts the sources of a staged task itself.
    let reduces = cut.protocol == Protocol::Direct && table.tasks.iter().any(|it| it.sources > 1);
    let bands_per_warp = BANDS_PER_WARP[usize::from(cut.protocol.is_flagged() || reduces)];
    let spread = |bands: u32| bands.min(MAX_THREADS / WARP).next_power_of_two().ilog2();
    // Nodes that run different forms must count alike.
    let depth = match plan.summary.has_network() {
        true => plan.summary.staged.depth,
        false => summary.depth,
    };
    Tiling {
        table_bytes,
        bands,
        tasks_at,
        operands_at,
        starts_at,
        end_depth: table.depth_starts.len() as u32 - 1,
        pieces: cut.pieces,
        slice_bytes: cut.slice_bytes,
        slices: cut.slices,
        cell_bytes: cut.cell_bytes,
        frame_cells: summary.local.cells,
        frames: cut.frames,
        ticks: depth + cut.slices,
        first_tick: table.ticks(cut.slices).start,
        end_tick: table.ticks(cut.slices).end,
        paced: cut.paced.into(),
        ordered: form.orders_ticks(false).into(),
        least_spread: spread(bands.div_ceil(bands_per_warp)),
        most_spread: spread(bands),
        waiting_blocks: cut.blocks,
        ..Tiling::default()
    }
}
