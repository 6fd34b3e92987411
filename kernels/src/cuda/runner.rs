//! Puts a rank's tables onto its GPU, and launches its kernels.

use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::{CudaContext, sys};
use oxccl_transports::cuda::{Attempt, Current, DeviceMemory};
use oxccl_transports::{GraphCheck, Mesh, Transport};

use super::Kernel;
use crate::launch::group::{BATCH_COUNTERS, Group, INLINE_MESSAGES, Message};
use crate::launch::rounds::{DirectRound, RoundRemotes, Rounds};
use crate::launch::schedule::{Admission, Launch};
use crate::launch::short::ShortLaunch;
use crate::launch::trace::{Event, TRACE_EVENTS, Track};
use crate::launch::{ELSEWHERE, MAX_THREADS, WAITING_BLOCKS};
use crate::plan::cache_bytes;
use crate::{
    Buffers, CallList, Error, Extent, Plan, Prepared, PreparedAllToAllV, Protocol, Queues,
};

/// The stream of a launch.
#[derive(Clone, Copy)]
pub struct Stream {
    /// The driver's handle.
    pub handle: sys::CUstream,
    /// Whether it is being captured into a graph.
    pub is_captured: bool,
}

/// One rank's tables for a plan, on its GPU.
pub struct Tables {
    memory: DeviceMemory,
    direct_at: u64,
    shapes_at: u64,
    /// How many members the plan lists, and where their ranks are.
    members: (u64, u64),
    rounds: (Rounds, RoundRemotes),
    direct_round: DirectRound,
    /// Where a traced plan's kernels log their events.
    events: Option<DeviceMemory>,
}

impl Tables {
    /// Uploads `rank`'s tables.
    pub fn upload(context: &Arc<CudaContext>, plan: &Plan, rank: usize) -> Result<Self, Error> {
        let forms = [Protocol::Simple, Protocol::Direct];
        let images = forms.map(|protocol| plan.table(protocol, rank).image());
        let mut image = images.concat();
        let (mut rounds, operands) = Rounds::of(plan, rank).unwrap_or_default();
        rounds.operands = image.len() as u64;
        image.extend(bytemuck::cast_slice(&operands));
        let (mut remotes, steps) = RoundRemotes::of(plan, rank, &operands);
        remotes.steps = image.len() as u64;
        image.extend(bytemuck::cast_slice(&steps));
        let (direct_round, operands) = DirectRound::of(plan, rank).unzip();
        let direct_round_at = image.len() as u64;
        image.extend(bytemuck::cast_slice(&operands.unwrap_or_default()));
        let shapes_at = image.len() as u64;
        image.extend(plan.shapes.iter().flat_map(|it| it.bits().to_ne_bytes()));
        let members = plan.members.as_deref().unwrap_or_default();
        let members_at = image.len() as u64;
        image.extend(members.iter().flat_map(|it| u64::from(it.0).to_ne_bytes()));
        let log = |_| DeviceMemory::zeroed(context, TRACE_EVENTS * size_of::<Event>());
        let memory = DeviceMemory::holding(context, &image)?;
        rounds.operands += memory.address();
        remotes.steps += memory.address();
        let operands = memory.address() + direct_round_at;
        Ok(Self {
            memory,
            rounds: (rounds, remotes),
            direct_round: direct_round
                .map(|it| DirectRound { operands, ..it })
                .unwrap_or_default(),
            direct_at: images[0].len() as u64,
            shapes_at,
            members: (members.len() as u64, members_at),
            events: plan.traced.as_ref().map(log).transpose()?,
        })
    }

    /// The GPU memory that the tables take.
    pub fn bytes(&self) -> usize {
        self.memory.bytes()
    }

    /// What the latest call logged, which was launched with `prepared` and has ended.
    pub fn tracks(&self, prepared: &Prepared) -> Result<Vec<Track>, Error> {
        let events = self.events.as_ref().map(DeviceMemory::read).transpose()?;
        Ok(prepared.tracks(&events.unwrap_or_default()))
    }

    /// Points a launch at these tables.
    pub fn attach(&self, prepared: &mut Prepared) {
        prepared.launch.events = self.events.as_ref().map_or(0, DeviceMemory::address);
        (prepared.rounds, prepared.direct_round) = (self.rounds, self.direct_round);
        prepared.launch.shapes = self.memory.address() + self.shapes_at;
        prepared.launch.wait.members = self.members.0;
        prepared.launch.wait.member_ranks = match self.members {
            (0, _) => 0,
            (_, at) => self.memory.address() + at,
        };
        let direct = prepared.protocol == Protocol::Direct;
        prepared.launch.fallback.table = self.memory.address();
        prepared.launch.tiling.table =
            self.memory.address() + if direct { self.direct_at } else { 0 };
    }
}

/// Launches one rank's kernels. It must outlive them, and any graph that holds them.
pub struct Runner {
    pub(super) context: Arc<CudaContext>,
    routes: DeviceMemory,
    /// A count for each message of a group whose warps draw their batches.
    batch_counters: DeviceMemory,
    /// What the blocks of fused epilogues share, once there has been one.
    pub(super) norm_memory: Option<DeviceMemory>,
    /// What `routes` holds.
    uploaded: Vec<u64>,
    /// Where groups keep messages that do not fit their arguments. Graphs may refer to the outgrown ones.
    overflows: Vec<DeviceMemory>,
    /// Whether the GPU can start a kernel before the one ahead of it has ended.
    overlaps_launches: bool,
    /// The SMs that this rank can count on.
    pub(super) multiprocessors: u32,
}

pub(super) struct Grid {
    pub(super) blocks: u32,
    pub(super) threads: u32,
    pub(super) shared_bytes: u32,
    pub(super) starts_early: bool,
}

/// A route for each peer. Kernels that know network links then find one to each peer's Simple FIFOs,
/// each peer's place on our node, and the address of the blocks' states for each peer on another.
fn route_table(mesh: &Mesh, rank: usize) -> impl Iterator<Item = u64> {
    let peers = || 0..mesh.ranks();
    let routes = peers().map(move |peer| mesh.route(rank, peer));
    let routes = routes.chain(peers().map(move |peer| mesh.fifo_route(rank, peer)));
    let places = peers().scan(0, |places, peer| {
        let is_remote = mesh.is_remote(peer);
        *places += u64::from(!is_remote);
        Some(if is_remote { ELSEWHERE } else { *places - 1 })
    });
    let states = peers().map(|peer| mesh.remote_states(peer));
    (routes.flat_map(|it| [it.inbox, it.outbox])).chain(places.chain(states))
}

impl Runner {
    /// A runner for `rank`, which has `multiprocessors` SMs of a GPU of architecture `sm` to itself.
    pub fn new(
        context: &Arc<CudaContext>,
        mesh: &Mesh,
        rank: usize,
        sm: u32,
        multiprocessors: u32,
    ) -> Result<Self, Error> {
        let uploaded: Vec<_> = route_table(mesh, rank).collect();
        Ok(Self {
            context: context.clone(),
            routes: DeviceMemory::holding(context, bytemuck::cast_slice(&uploaded))?,
            batch_counters: DeviceMemory::zeroed(context, BATCH_COUNTERS * size_of::<u32>())?,
            uploaded,
            norm_memory: None,
            overflows: Vec::new(),
            overlaps_launches: sm >= 90,
            multiprocessors,
        })
    }

    /// Uploads the routes of newly opened links, for later kernels. Running ones use none of those.
    pub fn update_routes(&mut self, mesh: &Mesh, rank: usize) -> Result<(), Error> {
        let table: Vec<_> = route_table(mesh, rank).collect();
        if table != self.uploaded {
            self.routes.write(bytemuck::cast_slice(&table))?;
            self.uploaded = table;
        }
        Ok(())
    }

    /// The GPU memory that the runner holds.
    pub fn bytes(&self) -> usize {
        self.routes.bytes()
            + self.batch_counters.bytes()
            + self
                .overflows
                .iter()
                .chain(&self.norm_memory)
                .map(DeviceMemory::bytes)
                .sum::<usize>()
    }

    /// Two kernels may be on the GPU at once only if both fit into this rank's SMs. Otherwise the
    /// waiting one could keep out a peer that the running one needs. Outside a graph the host's
    /// time hides most of the gain, so wide calls leave those SMs to other communicators. A long call
    /// gains nothing.
    fn leaves_room(&self, blocks: u32, bytes: u64, stream: Stream) -> bool {
        self.overlaps_launches
            && bytes < Extent::LONG_BYTES
            && 2 * blocks <= self.multiprocessors
            && (stream.is_captured || 2 * blocks <= WAITING_BLOCKS)
    }

    /// The argument and the grid of one call.
    pub(super) fn arrange(
        &self,
        prepared: &Prepared,
        buffers: &Buffers,
        stream: Stream,
    ) -> (Launch, Grid) {
        let mut launch = prepared.with(buffers);
        launch.routes = self.routes.address();
        let may_be_round = launch.tiling.slices == 1
            && launch.vetoes == 0
            && launch.share_bytes.is_multiple_of(16);
        match prepared.protocol {
            Protocol::Direct if launch.buffer_bytes >= Extent::LONG_BYTES => {
                // A power of two divides the usual block counts, so all that stay run as many logical blocks.
                let quarter = (self.multiprocessors / 4).next_power_of_two();
                launch.tiling.waiting_blocks = quarter.min(WAITING_BLOCKS).min(launch.blocks);
            }
            Protocol::Direct if may_be_round => {
                launch.round = prepared.direct_round;
                launch.round.evicts_early &=
                    u32::from(buffers.footprint() > cache_bytes(self.multiprocessors));
            }
            _ => {}
        }
        let starts_early = self.leaves_room(prepared.blocks(), launch.buffer_bytes, stream);
        // A wide call that may be waiting for a peer keeps the next one out. Flagged calls are too
        // short for that.
        launch.admits_next = match prepared.protocol {
            _ if !starts_early => Admission::AtExit,
            _ if 2 * prepared.blocks() <= WAITING_BLOCKS => Admission::AtEntry,
            Protocol::Ll | Protocol::Ll128 => Admission::AtEntry,
            Protocol::Direct => Admission::AfterHandshake,
            Protocol::Simple => Admission::AtExit,
        } as u32;
        let grid = Grid {
            blocks: prepared.blocks(),
            threads: prepared.threads,
            shared_bytes: prepared.shared_bytes.max(DirectRound::SHARED_BYTES),
            starts_early,
        };
        (launch, grid)
    }

    /// Enqueues one call.
    ///
    /// # Safety
    ///
    /// `kernel` and the attached tables must belong to `prepared`'s plan and protocol and to this
    /// rank, and the buffers must be as long as it was prepared for. All must outlive the kernel.
    pub unsafe fn run(
        &self,
        kernel: Kernel,
        prepared: &Prepared,
        buffers: &Buffers,
        stream: Stream,
    ) -> Result<(), Error> {
        let (launch, grid) = self.arrange(prepared, buffers, stream);
        if let Some([function, ..]) = kernel.shorts
            && let Some(short) = ShortLaunch::of(&launch, prepared.rounds)
        {
            let (threads, shared_bytes) = (short.threads(), 0);
            let grid = Grid {
                threads,
                shared_bytes,
                ..grid
            };
            // SAFETY: as below, for a `ShortLaunch`.
            return unsafe { self.launch(Kernel { function, ..kernel }, &grid, &short, stream) };
        }
        // SAFETY: the kernel takes a `Launch`, and the caller vouches for what it points to.
        unsafe { self.launch(kernel, &grid, &launch, stream) }
    }

    /// Enqueues a list that is not empty.
    ///
    /// # Safety
    ///
    /// `kernel` must be the list's, and the rest is as for [`Self::run`], for each call. No call may
    /// write what another touches.
    pub unsafe fn run_list(
        &self,
        kernel: Kernel,
        mut list: CallList,
        stream: Stream,
    ) -> Result<(), Error> {
        let grid = Grid {
            blocks: list.blocks,
            threads: list.threads,
            shared_bytes: list.shared_bytes,
            starts_early: self.leaves_room(list.blocks, list.bytes, stream),
        };
        list.first.routes = self.routes.address();
        // Any of the calls may have to wait for a peer, so a wide list keeps the next kernel out.
        list.first.admits_next = match grid.starts_early && 2 * list.blocks <= WAITING_BLOCKS {
            true => Admission::AtEntry,
            false => Admission::AtExit,
        } as u32;
        // SAFETY: the kernel takes an array as long as the image, and the caller vouches for the calls.
        unsafe { self.launch(kernel, &grid, &list.image()[..], stream) }
    }

    /// Enqueues a group that is not empty.
    ///
    /// # Safety
    ///
    /// `kernels` must be the transfer kernels for the mesh's links, and the buffers valid until they end.
    pub unsafe fn run_transfers(
        &mut self,
        [transfers, post]: [Kernel; 2],
        queues: &Queues,
        (transport, rank, timeout): (&Transport, usize, Duration),
        stream: Stream,
    ) -> Result<(), Error> {
        let holding = |messages: &[Message], mut group: Group| {
            group.messages[..messages.len()].copy_from_slice(messages);
            group
        };
        let mut group = queues.group(transport, rank, timeout);
        if queues.draws_batches() {
            group.batch_counters = self.batch_counters.address();
        }
        if queues.messages.len() <= INLINE_MESSAGES {
            group = holding(&queues.messages, group);
        } else {
            // Launches carry their arguments with them, into a graph too. A copy would not.
            group.overflow = self.overflow(size_of_val(&queues.messages[..]))?;
            for (index, messages) in queues.messages.chunks(INLINE_MESSAGES).enumerate() {
                let mut batch = holding(messages, group);
                batch.overflow += (index * size_of_val(&batch.messages)) as u64;
                batch.count = messages.len() as u32;
                let grid = Grid {
                    blocks: 1,
                    threads: batch.count,
                    shared_bytes: 0,
                    starts_early: false,
                };
                // SAFETY: the kernel takes a `Group`, and `overflow` has room for all messages.
                unsafe { self.launch(post, &grid, &batch, stream) }?;
            }
        }
        let grid = Grid {
            blocks: queues.blocks(),
            threads: queues.threads(),
            shared_bytes: queues.shared_bytes(),
            starts_early: self.leaves_room(queues.blocks(), queues.bytes(), stream),
        };
        group.admits_early = grid.starts_early.into();
        // SAFETY: the kernel takes a `Group`, and the caller vouches for the buffers.
        unsafe { self.launch(transfers, &grid, &group, stream) }
    }

    /// Enqueues an all-to-all-v.
    ///
    /// # Safety
    ///
    /// `kernel` must be the one for that, and the buffers valid until it ends. The runner must have
    /// followed the opening of all links.
    pub unsafe fn run_all_to_all_v(
        &self,
        kernel: Kernel,
        prepared: &PreparedAllToAllV,
        stream: Stream,
    ) -> Result<(), Error> {
        let grid = Grid {
            blocks: prepared.blocks,
            threads: MAX_THREADS,
            shared_bytes: prepared.shared_bytes(),
            starts_early: self.leaves_room(prepared.blocks, prepared.input_bytes(), stream),
        };
        let mut launch = prepared.launch;
        (launch.routes, launch.admits_early) = (self.routes.address(), grid.starts_early.into());
        // SAFETY: the kernel takes an `AllToAllVLaunch`, and the caller vouches for the buffers.
        unsafe { self.launch(kernel, &grid, &launch, stream) }
    }

    /// Enqueues the check of a graph's buffers.
    ///
    /// # Safety
    ///
    /// `kernel` must be the one for that, and the check's words must outlive it.
    pub unsafe fn run_check(
        &self,
        kernel: Kernel,
        check: &GraphCheck,
        stream: Stream,
    ) -> Result<(), Error> {
        let grid = Grid {
            blocks: 1,
            threads: 1,
            shared_bytes: 0,
            starts_early: false,
        };
        // SAFETY: the caller's promises.
        unsafe { self.launch(kernel, &grid, check, stream) }
    }

    fn overflow(&mut self, bytes: usize) -> Result<u64, Error> {
        if let Some(memory) = self
            .overflows
            .last()
            .filter(|memory| memory.bytes() >= bytes)
        {
            return Ok(memory.address());
        }
        let memory = DeviceMemory::uninitialised(&self.context, bytes.next_power_of_two())?;
        let address = memory.address();
        self.overflows.push(memory);
        Ok(address)
    }

    pub(super) unsafe fn launch<T: ?Sized>(
        &self,
        kernel: Kernel,
        grid: &Grid,
        argument: &T,
        stream: Stream,
    ) -> Result<(), Error> {
        let _current = Current::enter(&self.context)?;
        let mut early = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue {
                programmaticStreamSerializationAllowed: 1,
            },
        };
        let config = sys::CUlaunchConfig {
            gridDimX: grid.blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: grid.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: grid.shared_bytes,
            hStream: stream.handle,
            attrs: &mut early,
            numAttrs: grid.starts_early.into(),
        };
        let mut arguments = [std::ptr::from_ref(argument).cast_mut().cast()];
        // SAFETY: the caller matches the argument to the kernel, and the driver copies it now.
        let outcome = unsafe {
            sys::cuLaunchKernelEx(&config, kernel.function, arguments.as_mut_ptr(), null_mut())
        };
        Ok(outcome.to("launch a kernel")?)
    }
}
