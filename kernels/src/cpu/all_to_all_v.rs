//! All-to-all-v on the CPU, by the protocol that `all_to_all_v.cuh` describes.
//!
//! The links see what a kernel's blocks would do. One thread does it for all, so no block has to be told a count.

use std::mem::offset_of;
use std::slice;
use std::sync::atomic::Ordering;

use oxccl_transports::link::{BlockState, Signals};
use oxccl_transports::{Failure, Transport, access};

use super::Executor;
use super::transfers::Subqueue;
use super::turn::{Turn, waiting};
use super::wire::{Word, flags_of};
use crate::PreparedAllToAllV;
use crate::launch::all_to_all_v::{AllToAllVLaunch, COUNT_MARK};
use crate::launch::group::Message;
use crate::launch::{HISTORY_FACTOR, VETO};
use crate::timeouts::PEER_ACCESS;

const PROGRESS: usize = offset_of!(Signals, progress);
const TICKS: usize = offset_of!(BlockState, ticks);
const HISTORY: usize = offset_of!(BlockState, history);
const HANDSHAKES: usize = offset_of!(BlockState, handshakes);

/// One block's counters when the call began.
struct Block {
    state: Word,
    ticks: u64,
    handshakes: u64,
    call_hash: u64,
}

/// The rows that go to one rank, or come from it.
#[derive(Clone, Copy, Default)]
struct Rows {
    first: u64,
    count: u64,
    /// Where the receiver sees them in the sender's input, or a veto.
    source: u64,
}

/// One rank's call. Its methods give nothing once the call has failed.
struct AllToAllVBlock<'a> {
    executor: &'a mut Executor,
    transport: &'a Transport,
    launch: &'a AllToAllVLaunch,
    rank: usize,
    blocks: Vec<Block>,
    /// Each block, with each other rank of the node.
    partners: Vec<(usize, usize)>,
    sent: Vec<Rows>,
    received: Vec<Rows>,
}

impl Executor {
    /// Runs one all-to-all-v to its end. A failure goes to the transport's health.
    ///
    /// # Safety
    ///
    /// The launch must be prepared for this rank, with valid buffers, and all links must be open.
    pub unsafe fn run_all_to_all_v(&mut self, prepared: &PreparedAllToAllV) {
        let (transport, launch, rank) = (self.transport.clone(), &prepared.launch, self.rank);
        let (mesh, blocks) = (&transport.mesh, 0..prepared.blocks as usize);
        let block = |index: usize| {
            // SAFETY: the rank's link to itself has a state for each block.
            let state =
                unsafe { Word::at(launch.wait.states) }.plus(index * size_of::<BlockState>());
            Block {
                state,
                ticks: state.plus(TICKS).load(),
                handshakes: state.plus(HANDSHAKES).load(),
                call_hash: state.plus(HISTORY).load().wrapping_add(launch.signature),
            }
        };
        let partners = (0..mesh.ranks()).filter(|&peer| peer != rank && !mesh.is_remote(peer));
        let partners = partners.flat_map(|peer| blocks.clone().map(move |block| (block, peer)));
        let mut block = AllToAllVBlock {
            executor: self,
            transport: &transport,
            launch,
            rank,
            blocks: blocks.clone().map(block).collect(),
            partners: partners.collect(),
            sent: vec![Rows::default(); mesh.ranks()],
            received: vec![Rows::default(); mesh.ranks()],
        };
        if block.read_counts().is_some() {
            if block.run().is_some() {
                return;
            }
            block.withdraw();
        }
        transport.health.gave_up(rank).store(1, Ordering::Release);
    }
}

impl AllToAllVBlock<'_> {
    fn read_counts(&mut self) -> Option<()> {
        let (launch, mesh) = (self.launch, &self.transport.mesh);
        (!self.transport.health.is_aborted()).then_some(())?;
        // SAFETY: the caller has vouched for a count for each rank.
        let counts =
            unsafe { slice::from_raw_parts(launch.send_counts as *const u64, mesh.ranks()) };
        (self.sent.iter_mut().zip(counts)).for_each(|(rows, &count)| rows.count = count);
        self.place_rows(true)?;
        for (peer, rows) in self.sent.iter_mut().enumerate() {
            let is_staged = peer != self.rank && (launch.vetoes != 0 || mesh.is_remote(peer));
            rows.source = match is_staged {
                true => VETO,
                false => launch.input + rows.first * launch.row_bytes,
            };
        }
        self.received[self.rank] = self.sent[self.rank];
        Some(())
    }

    fn run(&mut self) -> Option<()> {
        self.send_handshakes();
        self.swap_remote_counts()?;
        self.receive_handshakes()?;
        self.place_rows(false)?;
        self.pull();
        self.stage()?;
        let is_read = |rows: Rows| rows.source != VETO && rows.count != 0;
        let readers = (self.partners.iter()).filter(|&&(_, peer)| is_read(self.sent[peer]));
        let progress = |&(block, peer): &(usize, usize)| {
            let [ours, _] = self.signals(block, peer);
            (ours.plus(PROGRESS), self.blocks[block].ticks, peer)
        };
        let readers = readers.map(progress).collect();
        self.finish(readers, |&mut (progress, ticks, peer)| {
            match progress.load() > ticks {
                true => Turn::Finished,
                false => Turn::Waiting(waiting(Failure::NO_EXIT, peer, 1)),
            }
        })
    }

    fn finish<T>(&mut self, mut workers: Vec<T>, turn: impl FnMut(&mut T) -> Turn) -> Option<()> {
        let call = self.launch.wait.call;
        self.executor.take_turns(&mut workers, |_| call, turn);
        workers.is_empty().then_some(())
    }

    /// Puts each rank's rows behind those of the lower ranks, if all fit. A negative count is a huge one.
    fn place_rows(&mut self, sends: bool) -> Option<()> {
        let (all, room, cause) = match sends {
            true => (
                &mut self.sent,
                self.launch.input_rows,
                Failure::BAD_SEND_COUNT,
            ),
            false => (
                &mut self.received,
                self.launch.output_rows,
                Failure::BAD_RECV_COUNT,
            ),
        };
        let mut first = 0;
        for (peer, rows) in all.iter_mut().enumerate() {
            if rows.count > room - first {
                let (failure, bad_count) = (Failure::of(cause, peer), [rows.count, first, room]);
                (self.transport.health).fail_for_count(self.rank, failure, bad_count);
                return None;
            }
            (rows.first, first) = (first, first + rows.count);
        }
        Some(())
    }

    /// A block's signals from `peer`, and to it.
    fn signals(&self, block: usize, peer: usize) -> [Word; 2] {
        let route = self.transport.mesh.route(self.rank, peer);
        // SAFETY: a link starts with the signals of each block.
        [route.inbox, route.outbox]
            .map(|link| unsafe { Word::at(link) }.plus(block * size_of::<Signals>()))
    }

    /// Where this call's handshake lies in those.
    fn handshake_words(&self, block: usize, peer: usize) -> [Word; 2] {
        let copy = self.blocks[block].handshakes as usize % 2 * size_of::<[u64; 8]>();
        (self.signals(block, peer)).map(|it| it.plus(offset_of!(Signals, handshake_words) + copy))
    }

    fn send_handshakes(&self) {
        for &(index, peer) in &self.partners {
            let ([_, theirs], block) = (self.handshake_words(index, peer), &self.blocks[index]);
            let words = [
                self.sent[peer].source,
                self.sent[peer].count,
                0,
                block.call_hash,
            ];
            for (nth, word) in words.into_iter().enumerate() {
                (theirs.plus(16 * nth)).store_flagged(word, flags_of(block.handshakes + 1, 0));
            }
        }
    }

    fn receive_handshakes(&mut self) -> Option<()> {
        let awaited = |&(index, peer): &(usize, usize)| {
            let ([ours, _], block) = (self.handshake_words(index, peer), &self.blocks[index]);
            (
                ours,
                flags_of(block.handshakes + 1, 0),
                block.call_hash,
                peer,
            )
        };
        let awaited = self.partners.iter().map(awaited).collect();
        let (health, rank, mut received) =
            (&self.transport.health, self.rank, self.received.clone());
        self.finish(awaited, |&mut (words, flags, call_hash, peer)| {
            match [0, 16, 48].map(|at| words.plus(at).load_flagged(flags)) {
                [Some(source), Some(count), Some(hash)] if hash == call_hash => {
                    (received[peer].source, received[peer].count) = (source, count);
                    Turn::Finished
                }
                [Some(_), Some(_), Some(_)] => {
                    health.fail(rank, Failure::of(Failure::WRONG_CALL, peer));
                    Turn::Moved
                }
                _ => Turn::Waiting(Failure::of(Failure::NO_ENTRY, peer)),
            }
        })?;
        self.received = received;
        Some(())
    }

    /// Takes back the input's address after a failure, and gives peers that have it time to finish.
    fn withdraw(&self) {
        for &(block, peer) in &self.partners {
            let [_, theirs] = self.handshake_words(block, peer);
            theirs.store_flagged(VETO, flags_of(self.blocks[block].handshakes, 0));
        }
        if self.launch.vetoes == 0 {
            std::thread::sleep(PEER_ACCESS);
        }
    }

    fn swap_remote_counts(&mut self) -> Option<()> {
        let mesh = &self.transport.mesh;
        let remotes: Vec<usize> = (0..mesh.ranks()).filter(|&it| mesh.is_remote(it)).collect();
        // For each peer, a count and a call hash to receive, and the same to send.
        let outgoing = |&peer: &usize| {
            let block = &self.blocks[(self.rank + peer) % self.blocks.len()];
            [[0; 2], [self.sent[peer].count, block.call_hash]]
        };
        let mut words: Vec<[[u64; 2]; 2]> = remotes.iter().map(outgoing).collect();
        let mut messages = Vec::new();
        for (&peer, both) in remotes.iter().zip(&mut words) {
            for (sends, words) in [false, true].into_iter().zip(both) {
                let (address, bytes) = (words.as_mut_ptr() as u64, size_of_val(words) as u64);
                let message = self.message(peer, sends, address, bytes);
                let count = Message {
                    bytes: COUNT_MARK,
                    ring_fragment_bytes: bytes,
                    ..message
                };
                messages.push((count, 1));
            }
        }
        self.move_through_rings(&messages)?;
        for (&peer, &[[count, their_hash], [_, call_hash]]) in remotes.iter().zip(&words) {
            if their_hash != call_hash {
                (self.transport.health).fail(self.rank, Failure::of(Failure::WRONG_CALL, peer));
                return None;
            }
            (self.received[peer].source, self.received[peer].count) = (VETO, count);
        }
        Some(())
    }

    /// Copies the rows that the rank can reach, writes the counts and offsets, and moves the blocks' counters on.
    fn pull(&self) {
        let launch = self.launch;
        let is_pulled = |rows: &Rows| rows.source != VETO && rows.count != 0;
        for (peer, rows) in self.received.iter().enumerate() {
            let (to, bytes) = (
                launch.output + rows.first * launch.row_bytes,
                rows.count * launch.row_bytes,
            );
            // SAFETY: the sender has checked its rows against its input, and we against our output. The
            // caller has vouched for a count and an offset for each rank.
            unsafe {
                if is_pulled(rows) && bytes != 0 {
                    access::copy(to, rows.source, bytes as usize);
                }
                (launch.recv_counts as *mut u64).add(peer).write(rows.count);
                (launch.recv_offsets as *mut u64)
                    .add(peer)
                    .write(rows.first);
            }
        }
        for &(block, peer) in &self.partners {
            if is_pulled(&self.received[peer]) {
                let [_, theirs] = self.signals(block, peer);
                theirs.plus(PROGRESS).store(self.blocks[block].ticks + 1);
            }
        }
        for block in &self.blocks {
            block.state.plus(TICKS).store(block.ticks + 1);
            block.state.plus(HANDSHAKES).store(block.handshakes + 1);
            (block.state.plus(HISTORY)).store(block.call_hash.wrapping_mul(HISTORY_FACTOR));
        }
    }

    fn stage(&mut self) -> Option<()> {
        let (launch, mut messages) = (self.launch, Vec::new());
        for (sends, buffer, all) in [
            (true, launch.input, &self.sent),
            (false, launch.output, &self.received),
        ] {
            for (peer, rows) in all.iter().enumerate().filter(|it| it.1.source == VETO) {
                let address = buffer + rows.first * launch.row_bytes;
                let message = self.message(peer, sends, address, rows.count * launch.row_bytes);
                messages.push((message, message.bytes.div_ceil(message.ring_fragment_bytes)));
            }
        }
        if launch.expects_direct != 0 && messages.iter().any(|it| it.0.is_remote == 0) {
            self.transport.health.vetoes(self.rank)[0].fetch_add(1, Ordering::Relaxed);
        }
        self.move_through_rings(&messages)
    }

    fn message(&self, peer: usize, sends: bool, address: u64, bytes: u64) -> Message {
        let mesh = &self.transport.mesh;
        let (is_remote, fifos) = (mesh.is_remote(peer), mesh.fifo_route(self.rank, peer));
        let rings = if is_remote {
            self.launch.remote
        } else {
            self.launch.local
        };
        Message {
            address,
            bytes,
            ring_fragment_bytes: rings.fragment_bytes(bytes),
            inbox: mesh.route(self.rank, peer).inbox,
            outbox: if is_remote && !sends {
                fifos.inbox
            } else {
                fifos.outbox
            },
            peer: peer as u32,
            sends: sends.into(),
            ends_queue: 1,
            is_remote: is_remote.into(),
            ring_bytes: rings.ring_bytes,
            ..Message::default()
        }
    }

    /// Moves messages, each in so many fragments.
    fn move_through_rings(&mut self, messages: &[(Message, u64)]) -> Option<()> {
        let mut fragments = Vec::new();
        for (message, count) in messages {
            for channel in 0..*count {
                // SAFETY: the message is for this mesh, and its buffer has been checked or is our own.
                let fragment =
                    unsafe { Subqueue::new(self.transport, slice::from_ref(message), channel) };
                fragments.push(if message.is_remote != 0 {
                    fragment
                } else {
                    fragment.streaming()
                });
            }
        }
        let (rank, first_ring) = (self.rank, self.launch.first_ring.into());
        self.finish(fragments, |fragment| fragment.turn(rank, first_ring))
    }
}
