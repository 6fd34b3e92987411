//! One block's network links in a call. It follows `network.cuh` and `remote_peer.cuh`.

use std::mem::offset_of;

use oxccl_transports::link::{FIFO_SLOTS, ProxyOp, RemoteState, Signals};
use oxccl_transports::{Failure, Health, MailboxView, Mesh};

use super::task::RankArgs;
use super::turn::waiting;
use super::wire::Word;
use crate::Plan;
use crate::launch::schedule::{Launch, Tiling};
use crate::plan::neighbour::Remote;

const PROGRESS: usize = offset_of!(Signals, progress);

pub(super) struct NetworkLinks<'a> {
    pub(super) launch: &'a Launch,
    pub(super) tiling: &'a Tiling,
    pub(super) remotes: &'a [Remote],
    pub(super) peers: &'a [RankArgs],
    pub(super) plan: &'a Plan,
    pub(super) mesh: &'a Mesh,
    pub(super) health: &'a Health,
    pub(super) block: u32,
    pub(super) first_slot: u32,
    /// The block's count of ticks before the call.
    pub(super) ticks: u64,
    pub(super) call_hash: u64,
}

impl NetworkLinks<'_> {
    /// Where in a link the frames start, for a call of `block` that begins at `first_slot`.
    pub(super) fn frames_at(launch: &Launch, block: u32, first_slot: u32) -> u64 {
        let slot = u64::from(block * FIFO_SLOTS + first_slot);
        launch.network.fifos + slot * launch.network.slot_bytes
    }

    fn state(&self, remote: &Remote) -> Word {
        let states = self.mesh.remote_states(self.plan.rank_of(remote.peer));
        // SAFETY: the call's links are open, and have a state for each block.
        unsafe { Word::at(states) }.plus(self.block as usize * size_of::<RemoteState>())
    }

    /// The words that say when each of the call's slots is empty, if the rank fills any.
    fn slot_words(&self, remote: &Remote) -> impl Iterator<Item = Word> {
        let words = self
            .state(remote)
            .plus(offset_of!(RemoteState, slots_empty_at));
        let slots = self.launch.network.slots * u32::from(!remote.fills.is_empty());
        (self.first_slot..self.first_slot + slots).map(move |slot| words.plus(8 * slot as usize))
    }

    /// Where in the block's signals the call's hash lies.
    fn hash_at(&self) -> usize {
        offset_of!(Signals, slot_hashes) + self.first_slot as usize * size_of::<u64>()
    }

    /// Where in a link a `field` of the block's signals lies.
    fn signal_offset(&self, field: usize) -> u64 {
        (self.block as usize * size_of::<Signals>() + field) as u64
    }

    fn await_progress(&self, progress: u64, wait: Failure) -> Result<(), Failure> {
        let signals = self.peers[wait.peer as usize].signals_in;
        match signals.plus(PROGRESS).load() < progress {
            true => Err(wait),
            false => Ok(()),
        }
    }

    /// Comes once, before [`Self::open`]. A call of several slots may need those whose credits the proxy holds.
    pub(super) fn hasten_credits(&self) {
        let is_due = |remote: &&Remote| self.launch.network.slots > 1 && !remote.reads.is_empty();
        let op = ProxyOp {
            offset: ProxyOp::SEND_HELD,
            ..ProxyOp::default()
        };
        (self.remotes.iter().filter(is_due)).for_each(|it| self.post(it, op));
    }

    /// Waits until earlier calls have left the call's slots.
    pub(super) fn open(&self) -> Result<(), Failure> {
        self.remotes.iter().try_for_each(|remote| {
            let empty_at = self.slot_words(remote).map(Word::load).fold(0, u64::max);
            let wait = waiting(Failure::NO_ROOM, remote.peer, self.tiling.first_tick);
            self.await_progress(empty_at, wait)
        })
    }

    /// Waits for the data that `tick` reads, and for the room that it fills.
    pub(super) fn admit(&self, tick: u32) -> Result<(), Failure> {
        let (slices, frames) = (self.tiling.slices, self.launch.network.frames);
        for remote in self.remotes {
            let data = remote.needed_for_data(tick, slices);
            let room = remote.neighbour.needed_for_room(tick, slices, frames);
            for (needed, cause) in [(data, Failure::NO_DATA), (room, Failure::NO_ROOM)] {
                if needed > 0 {
                    let wait = waiting(cause, remote.peer, tick);
                    self.await_progress(self.ticks + u64::from(needed), wait)?;
                }
            }
            let is_first = data > 0 && tick == remote.neighbour.awaits_from;
            let hash = self.peers[remote.peer].signals_in.plus(self.hash_at());
            // A mailbox drops the top bit.
            if is_first && hash.load() != self.call_hash << 1 >> 1 {
                return Err(waiting(Failure::WRONG_CALL, remote.peer, tick));
            }
        }
        Ok(())
    }

    /// Has the proxy send the cells that our latest tick has filled, and then our `progress`. The
    /// block has `own_slices`, which may be one fewer than others have.
    pub(super) fn announce(
        &self,
        progress: u32,
        own_slices: u32,
        piece_bytes: impl Fn(u32) -> u64,
    ) {
        let (tiling, network) = (self.tiling, &self.launch.network);
        let (worked, is_last) = (progress.min(tiling.end_tick), progress == tiling.ticks);
        let count = self.ticks + u64::from(progress);
        for remote @ Remote { neighbour, .. } in self.remotes {
            let has_filled = !remote.filled(worked, tiling.slices).is_empty();
            let is_awaited = tiling.slices > network.frames && progress > neighbour.awaits_from;
            let has_freed = !remote.reads.is_empty() && (is_last || is_awaited);
            if has_filled || has_freed {
                let cells =
                    has_filled.then(|| self.filled_bytes(remote, worked, own_slices, &piece_bytes));
                // The peer has other slots to go on with.
                let may_hold = is_last && network.slots == 1;
                let credit = (if may_hold { ProxyOp::HOLD } else { 0 }, 0);
                let (offset, bytes) = cells.unwrap_or(credit);
                let is_first = has_filled && worked == neighbour.fills_from + 1;
                let hash_offset = is_first.then(|| self.signal_offset(self.hash_at()));
                let op = ProxyOp {
                    offset,
                    bytes,
                    flag: count,
                    hash_offset: hash_offset.unwrap_or(0),
                    call_hash: self.call_hash,
                    ..ProxyOp::default()
                };
                self.post(remote, op);
            }
            if is_last {
                self.slot_words(remote).for_each(|word| word.store(count));
            }
        }
    }

    /// The `op`'s flag is the block's progress.
    fn post(&self, remote: &Remote, mut op: ProxyOp) {
        op.flag_offset = self.signal_offset(PROGRESS) + self.launch.network.device_subset;
        if let Some((mailbox, posted)) = self.mailbox(remote) {
            mailbox.post(posted.load(), op, self.health);
            posted.store(posted.load() + 1);
        }
    }

    /// After the last announcement, waits until the network has all the call's data.
    pub(super) fn await_sent(&self) -> Result<(), Failure> {
        let is_late = |remote: &&Remote| {
            let mailbox = self.mailbox(remote).filter(|_| !remote.fills.is_empty());
            mailbox.is_some_and(|(mailbox, posted)| !mailbox.has_sent(posted.load()))
        };
        match self.remotes.iter().find(is_late) {
            Some(remote) => Err(waiting(Failure::NO_ROOM, remote.peer, self.tiling.ticks)),
            None => Ok(()),
        }
    }

    /// The block's mailbox, and its count of ops.
    fn mailbox(&self, remote: &Remote) -> Option<(MailboxView, Word)> {
        let fields = [
            offset_of!(RemoteState, posted),
            offset_of!(RemoteState, mailbox),
        ];
        let [posted, mailbox] = fields.map(|field| self.state(remote).plus(field));
        // SAFETY: the mesh has put the address there, and the mailbox is this block's.
        unsafe { MailboxView::at(mailbox.load()) }.map(|mailbox| (mailbox, posted))
    }

    /// The offset and length of what a tick has filled.
    fn filled_bytes(
        &self,
        remote: &Remote,
        next_tick: u32,
        own_slices: u32,
        piece_bytes: impl Fn(u32) -> u64,
    ) -> (u64, u64) {
        let cells = remote.filled(next_tick, own_slices);
        let frames_at = Self::frames_at(self.launch, self.block, self.first_slot);
        // A run's last piece does not fill its cell. The rest stays off the wire if that cell ends the write.
        let bytes = cells.clone().next_back().map_or(0, |last| {
            (last - cells.start) as u64 * u64::from(self.tiling.slice_bytes)
                + piece_bytes(next_tick - 1 - remote.fills[last])
        });
        let frame = next_tick - 1 - remote.neighbour.fills_from;
        let offset = (self.launch.network).cell_offset(self.tiling, frame, cells.start as u32);
        (frames_at + offset, bytes)
    }
}
