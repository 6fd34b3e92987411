//! One block's part of a call, as a state machine that never blocks. It follows `schedule.cuh`.

use std::cell::RefCell;
use std::mem::offset_of;
use std::sync::atomic::Ordering;

use oxccl_transports::link::{BlockState, FIFO_SLOTS, Signals};
use oxccl_transports::{Failure, Transport};

use super::network::NetworkLinks;
use super::task::{RankArgs, Registers, WorkItem};
use super::turn::{Turn, waiting};
use super::wire::{Word, flags_of};
use crate::launch::schedule::{Launch, Tiling};
use crate::launch::trace::{Event, TRACE_EVENTS, Track, nanoseconds};
use crate::launch::{HISTORY_FACTOR, VETO, WIPE_INTERVAL};
use crate::plan::neighbour::Neighbour;
use crate::plan::table::{Table, Task, place};
use crate::{Operator, Plan, Protocol};

/// What all blocks of a call share.
pub(super) struct CallState<'a> {
    pub(super) transport: &'a Transport,
    pub(super) plan: &'a Plan,
    pub(super) protocol: Protocol,
    pub(super) operator: Option<Operator>,
    pub(super) launch: Launch,
    /// A track for each block, if the plan is traced.
    pub(super) tracks: RefCell<Vec<Track>>,
    /// When the call began, if the plan is traced.
    pub(super) start: Option<u64>,
}

impl CallState<'_> {
    fn rank(&self) -> usize {
        self.plan.rank_of(self.launch.rank as usize)
    }

    /// The same with the peer's rank in place of its number in the tables.
    fn named(&self, failure: Failure) -> Failure {
        let peer = self.plan.rank_of(failure.peer as usize) as u32;
        Failure { peer, ..failure }
    }
}

#[derive(Clone, Copy)]
enum Phase {
    Entering,
    Handshake,
    Opening,
    Awaiting { tick: u32 },
    Working { tick: u32, task: usize },
    Leaving,
}

pub(super) struct BlockRunner<'a> {
    call: &'a CallState<'a>,
    /// The call's logical block, and the links' block that runs it.
    index: u32,
    link_block: u32,
    state: Word,
    peers: Vec<RankArgs>,
    tiling: &'a Tiling,
    table: &'a Table,
    /// The counters when the call began.
    ticks: u64,
    ll_slices: u64,
    call_hash: u64,
    first_slot: u32,
    phase: Phase,
}

const PROGRESS: usize = offset_of!(Signals, progress);
const EMPTY_AT: usize = offset_of!(Signals, empty_at);
const CALL_HASH: usize = offset_of!(Signals, call_hash);
const TICKS: usize = offset_of!(BlockState, ticks);
const HISTORY: usize = offset_of!(BlockState, history);
const LL_SLICES: usize = offset_of!(BlockState, ll_slices);
const HANDSHAKES: usize = offset_of!(BlockState, handshakes);
const NEXT_SLOT: usize = offset_of!(BlockState, next_slot);

impl<'a> BlockRunner<'a> {
    pub(super) fn new(call: &'a CallState<'a>, link_block: u32) -> Self {
        let launch = &call.launch;
        let rank = call.rank();
        let fifo = launch.fifos + u64::from(link_block) * launch.fifo_bytes;
        let of_block = |start: u64, each: usize| {
            // SAFETY: a cut has no more blocks than a link, and the call borrows the mesh.
            unsafe { Word::at(start) }.plus(link_block as usize * each)
        };
        let state = of_block(launch.wait.states, size_of::<BlockState>());
        let next_slot = Some(state.plus(NEXT_SLOT).load() as u32);
        let first_slot = next_slot
            .filter(|next| next + launch.network.slots <= FIFO_SLOTS)
            .unwrap_or(0);
        let peer = |member| {
            let peer = call.plan.rank_of(member);
            let route = call.transport.mesh.route(rank, peer);
            let fifo = match call.transport.mesh.is_remote(peer) {
                true => NetworkLinks::frames_at(launch, link_block, first_slot),
                false => fifo,
            };
            RankArgs {
                places: [
                    launch.input,
                    launch.output,
                    route.inbox + fifo,
                    route.outbox + fifo,
                ],
                scalar: launch.scalar,
                signals_in: of_block(route.inbox, size_of::<Signals>()),
                signals_out: of_block(route.outbox, size_of::<Signals>()),
            }
        };
        Self {
            call,
            index: link_block - launch.first_block,
            link_block,
            state,
            peers: (0..call.plan.staged.tables.len()).map(peer).collect(),
            tiling: &launch.tiling,
            table: call.plan.table(call.protocol, rank),
            ticks: state.plus(TICKS).load(),
            ll_slices: state.plus(LL_SLICES).load(),
            call_hash: state.plus(HISTORY).load().wrapping_add(launch.signature),
            first_slot,
            phase: Phase::Entering,
        }
    }

    /// Runs the block's next phase or task, unless that must wait.
    ///
    /// # Safety
    ///
    /// The call's buffers must be valid on all ranks.
    pub(super) unsafe fn turn(&mut self, registers: &mut Registers) -> Turn {
        let next = match self.phase {
            Phase::Entering => self.enter().inspect(|_| self.remotes().hasten_credits()),
            Phase::Handshake => self.handshake(),
            Phase::Opening => self.remotes().open().map(|()| self.begin()),
            Phase::Awaiting { tick } => self.await_tick(tick),
            // SAFETY: the caller's promise, and `await_tick` has come before.
            Phase::Working { tick, task } => unsafe { self.work(tick, task, registers) },
            Phase::Leaving => match self.leave() {
                Ok(()) => return Turn::Finished,
                Err(failure) => Err(failure),
            },
        };
        match next.map_err(|failure| self.call.named(failure)) {
            Ok(phase) => {
                self.phase = phase;
                Turn::Moved
            }
            Err(failure) => {
                if failure.cause == Failure::WRONG_CALL {
                    self.call.transport.health.fail(self.call.rank(), failure);
                }
                Turn::Waiting(failure)
            }
        }
    }

    fn remotes(&self) -> NetworkLinks<'_> {
        NetworkLinks {
            launch: &self.call.launch,
            tiling: self.tiling,
            remotes: &self.table.remotes,
            peers: &self.peers,
            plan: self.call.plan,
            mesh: &self.call.transport.mesh,
            health: &self.call.transport.health,
            block: self.link_block,
            first_slot: self.first_slot,
            ticks: self.ticks,
            call_hash: self.call_hash,
        }
    }

    /// The ranks of our node, with which there is no network link.
    fn local_ranks(&self) -> impl Iterator<Item = usize> + use<'a> {
        let (mesh, plan) = (&self.call.transport.mesh, self.call.plan);
        (0..self.peers.len()).filter(|&peer| !mesh.is_remote(plan.rank_of(peer)))
    }

    fn handshake_word(&self, signals: Word, nth: usize) -> (Word, u64) {
        let handshakes = self.state.plus(HANDSHAKES).load();
        let copy =
            offset_of!(Signals, handshake_words) + handshakes as usize % 2 * size_of::<[u64; 8]>();
        (signals.plus(copy + 16 * nth), flags_of(handshakes + 1, 0))
    }

    fn check_call_hash(&self, call_hash: u64, peer: usize, tick: u32) -> Result<(), Failure> {
        if call_hash == self.call_hash {
            return Ok(());
        }
        Err(waiting(Failure::WRONG_CALL, peer, tick))
    }

    fn enter(&mut self) -> Result<Phase, Failure> {
        let launch = &self.call.launch;
        if self.call.protocol == Protocol::Direct {
            let input = if launch.vetoes != 0 {
                VETO
            } else {
                launch.input
            };
            for peer in self.local_ranks().map(|peer| &self.peers[peer]) {
                for (nth, data) in [input, launch.output, launch.scalar, self.call_hash]
                    .into_iter()
                    .enumerate()
                {
                    let (word, flag) = self.handshake_word(peer.signals_out, nth);
                    word.store_flagged(data, flag);
                }
            }
            return Ok(Phase::Handshake);
        }
        self.await_empty_fifos(0)?;
        Ok(Phase::Opening)
    }

    /// Frames change size from call to call, so a FIFO must be empty before a new call fills it.
    fn await_empty_fifos(&self, tick: u32) -> Result<(), Failure> {
        let is_full = |peer: &RankArgs| {
            peer.signals_in.plus(PROGRESS).load() < peer.signals_in.plus(EMPTY_AT).load()
        };
        let full = self.peers.iter().position(is_full);
        full.map_or(Ok(()), |peer| Err(waiting(Failure::NO_ROOM, peer, tick)))
    }

    /// Waits for the peers that touch this rank's buffers. After an LL call it also clears the FIFOs
    /// now and then, so that no word keeps its flag until the count comes round again.
    fn leave(&self) -> Result<(), Failure> {
        let ticks = self.tiling.ticks;
        self.remotes().await_sent()?;
        self.await_all(Failure::NO_EXIT, ticks, |peer| peer.accesses_us * ticks)?;
        let slices = self.ll_slices + u64::from(self.tiling.slices);
        let wiped = self.state.plus(offset_of!(BlockState, ll_wiped));
        if self.call.protocol != Protocol::Ll || slices - wiped.load() < WIPE_INTERVAL {
            return Ok(());
        }
        self.await_empty_fifos(ticks)?;
        for peer in self.local_ranks().map(|peer| &self.peers[peer]) {
            // SAFETY: this is the block's FIFO, and the loop stays inside it.
            let fifo = unsafe { Word::at(peer.places[place::OUTBOX as usize]) };
            for at in (0..self.call.launch.fifo_bytes as usize).step_by(8) {
                fifo.plus(at).store(0);
            }
        }
        wiped.store(slices);
        Ok(())
    }

    fn handshake(&mut self) -> Result<Phase, Failure> {
        let (call, mut vetoed) = (self.call, false);
        let rank = call.launch.rank as usize;
        for index in self.local_ranks() {
            let heard = [0, 1, 2, 3].map(|nth| {
                let (word, flag) = self.handshake_word(self.peers[index].signals_in, nth);
                word.load_flagged(flag)
            });
            let [Some(input), Some(output), Some(scalar), Some(call_hash)] = heard else {
                return Err(waiting(Failure::NO_ENTRY, index, 0));
            };
            self.check_call_hash(call_hash, index, 0)?;
            vetoed |= input == VETO;
            if index != rank {
                self.peers[index].places[..2].copy_from_slice(&[input, output]);
                self.peers[index].scalar = scalar;
            }
        }
        let handshakes = self.state.plus(HANDSHAKES);
        handshakes.store(handshakes.load() + 1);
        if vetoed {
            (self.tiling, self.table) = (&call.launch.fallback, &call.plan.staged.tables[rank]);
            if self.index == 0 {
                let vetoes = call.transport.health.vetoes(call.rank());
                vetoes[self.link_block as usize].fetch_add(1, Ordering::Relaxed);
            }
        }
        Ok(Phase::Opening)
    }

    fn begin(&self) -> Phase {
        self.after(
            self.tiling.first_tick,
            self.tiling.slices > self.tiling.frames,
        )
    }

    /// Moves on to `tick`, or to the end of the call if the rank has no more work.
    fn after(&self, tick: u32, announces: bool) -> Phase {
        let is_last = tick == self.tiling.end_tick;
        let finished = if is_last { self.tiling.ticks } else { tick };
        let progress = self.ticks + u64::from(finished);
        if !self.table.remotes.is_empty() {
            let last = self.tiling.slices - 1;
            let has_last = self.item(&Task::default(), last).length > 0;
            let piece_bytes = |slice| self.piece(slice).1;
            (self.remotes()).announce(finished, last + u32::from(has_last), piece_bytes);
        }
        let peers = self.peers.iter().zip(&self.table.neighbours);
        for (index, (peer, neighbour)) in peers.enumerate() {
            if neighbour.needs_progress != 0 && (announces || is_last) {
                self.announce(index, tick, progress);
            }
            if neighbour.fills_to > 0 && is_last {
                peer.signals_in.plus(EMPTY_AT).store(progress);
            }
        }
        if !is_last {
            return Phase::Awaiting { tick };
        }
        self.state.plus(TICKS).store(progress);
        (self.state.plus(NEXT_SLOT))
            .store((self.first_slot + self.call.launch.network.slots).into());
        (self.state.plus(HISTORY)).store(self.call_hash.wrapping_mul(HISTORY_FACTOR));
        if self.call.protocol == Protocol::Ll {
            (self.state.plus(LL_SLICES)).store(self.ll_slices + u64::from(self.tiling.slices));
        }
        Phase::Leaving
    }

    /// Tells `peer` of our `progress`, and before that of the call hash if its first cells are full.
    fn announce(&self, peer: usize, next_tick: u32, progress: u64) {
        let (links, neighbour) = (&self.peers[peer], &self.table.neighbours[peer]);
        let call_hash_is_due = self.call.protocol == Protocol::Simple
            && neighbour.fills_to > 0
            && next_tick == neighbour.fills_from + 1;
        if call_hash_is_due {
            links.signals_out.plus(CALL_HASH).store(self.call_hash);
        }
        links.signals_out.plus(PROGRESS).store(progress);
    }

    fn await_all(
        &self,
        cause: u8,
        tick: u32,
        needed: impl Fn(&Neighbour) -> u32,
    ) -> Result<(), Failure> {
        let is_behind = |(peer, neighbour): (&RankArgs, &Neighbour)| {
            let needed = u64::from(needed(neighbour));
            needed > 0 && peer.signals_in.plus(PROGRESS).load() < self.ticks + needed
        };
        let late = self
            .peers
            .iter()
            .zip(&self.table.neighbours)
            .position(is_behind);
        late.map_or(Ok(()), |peer| Err(waiting(cause, peer, tick)))
    }

    fn await_tick(&self, tick: u32) -> Result<Phase, Failure> {
        let Tiling {
            slices,
            frames,
            paced,
            ..
        } = *self.tiling;
        self.remotes().admit(tick)?;
        if paced != 0 {
            if !self.call.protocol.is_flagged() {
                self.await_all(Failure::NO_DATA, tick, |peer| {
                    peer.needed_for_data(tick, slices)
                })?;
            }
            for (peer, neighbour) in self.table.neighbours.iter().enumerate() {
                let is_first = neighbour.awaits_to > 0 && neighbour.awaits_from == tick;
                if is_first && self.call.protocol == Protocol::Simple {
                    self.check_call_hash(
                        self.peers[peer].signals_in.plus(CALL_HASH).load(),
                        peer,
                        tick,
                    )?;
                }
            }
            self.await_all(Failure::NO_ROOM, tick, |peer| {
                peer.needed_for_room(tick, slices, frames)
            })?;
        }
        Ok(Phase::Working { tick, task: 0 })
    }

    unsafe fn work(
        &self,
        tick: u32,
        position: usize,
        registers: &mut Registers,
    ) -> Result<Phase, Failure> {
        let Some(task) = self.table.tasks_in(tick, self.tiling.slices).get(position) else {
            return Ok(self.after(tick + 1, self.tiling.paced != 0));
        };
        let (item, sources) = (self.item(task, tick), self.table.sources(task));
        if let Some(source) = item.late_source(sources) {
            return Err(waiting(Failure::NO_DATA, source.peer(), tick));
        }
        let admitted = self.call.start.map(|_| nanoseconds());
        let shape = &self.call.plan.shapes[usize::from(task.shape)];
        // SAFETY: the caller's promise.
        unsafe {
            item.run(
                shape,
                (sources, self.table.sinks(task)),
                task.completes != 0,
                registers,
            )
        };
        if let Some(times) = self.call.start.zip(admitted).filter(|_| item.length > 0) {
            self.log(times, tick, position);
        }
        Ok(Phase::Working {
            tick,
            task: position + 1,
        })
    }

    /// Records a task's event. Other blocks' turns count as waiting.
    fn log(&self, (call_start, admitted): (u64, u64), tick: u32, position: usize) {
        let track = &mut self.call.tracks.borrow_mut()[self.index as usize];
        track.is_full = track.events.len() >= TRACE_EVENTS / self.call.launch.blocks as usize;
        let start = track.events.last().map_or(call_start, |last| last.end);
        track.events.extend((!track.is_full).then(|| Event {
            start,
            end: nanoseconds(),
            waited: admitted.saturating_sub(start),
            task: (self.table.places_in(tick, self.tiling.slices).start + position) as u32,
            tick,
            is_vetoed: std::ptr::eq(self.tiling, &self.call.launch.fallback).into(),
        }));
    }

    /// Where in a share the first class has one of this block's slices, and its length. It may
    /// reach past the share's end.
    fn piece(&self, slice: u32) -> (u64, u64) {
        let (launch, slice_bytes) = (&self.call.launch, u64::from(self.tiling.slice_bytes));
        let unit = slice * launch.blocks + self.index;
        let within_run = u64::from(unit % self.tiling.pieces) * slice_bytes;
        let start = u64::from(unit / self.tiling.pieces) * launch.period_bytes + within_run;
        (start, slice_bytes.min(launch.run_bytes - within_run))
    }

    fn item(&self, task: &Task, tick: u32) -> WorkItem<'_> {
        let (launch, tiling) = (&self.call.launch, self.tiling);
        let slice = tick - task.depth;
        let (position, piece_bytes) = self.piece(slice);
        let position = position + u64::from(task.class_index) * launch.run_bytes;
        let length = piece_bytes.min(launch.share_bytes.saturating_sub(position));
        WorkItem {
            launch,
            tiling,
            peers: &self.peers,
            protocol: self.call.protocol,
            operator: self.call.operator,
            slice,
            flag: match self.call.protocol {
                Protocol::Ll => flags_of(self.ll_slices + u64::from(slice), self.call_hash),
                _ => (self.ticks + u64::from(slice)).wrapping_add(self.call_hash),
            },
            position,
            length: length.min(tiling.slice_bytes.into()) as usize,
        }
    }
}
