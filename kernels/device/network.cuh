// One block's network links in a call. They carry plain bytes and a counter, whatever the protocol
// within the node, so nothing depends on the order in which bytes land.
//
// A call takes some slots of each FIFO, and begins them with its call hash. So short calls follow each
// other without waiting for a round trip.

// The parts of the route table that follow the routes.
template <class AnyLaunch> OX_INLINE u64 place_of(const AnyLaunch& launch, u32 rank) {
  return load64(launch.routes + 2 * launch.ranks * sizeof(Route) + rank * sizeof(u64));
}
OX_INLINE u64 remote_states_of(const Launch& launch, u32 rank) { return place_of(launch, launch.ranks + rank); }

// Takes the place of the `Peer` of a rank on a network link, whose cells and signals it has in the same places.
// Until the call opens the link, it has only those and `state`, and the rest is 0.
struct RemotePeer { u64 state, mailbox, inbox, outbox, progress, signals_in; u32 posted, taken; };

// Each of the block's last threads looks after a peer. All threads call each method together.
struct NetworkLinks {
  const Launch& launch;
  const Tiling& tiling;
  const u8* table;
  RemotePeer* peers;
  u32 block, first_slot;
  // The block's count of ticks before the call.
  u64 ticks, call_hash;

  // Finds the call's slots, and waits until earlier calls have left them. It fails if one of those has.
  OX_INLINE bool open(bool follows_failure) const {
    const bool is_open = for_my_remotes([&](const RemoteEntry& remote, RemotePeer& peer) {
      // No address depends on another load, so all are in flight together with those of the block's own state.
      const Word128 counts = load128(peer.state + kRemotePosted), known = load128(peer.state + kRemoteProgress);
      u64 empty_at = 0;
#pragma unroll
      for (u32 slot = 0; slot < kFifoSlots; slot += 2) {
        const Word128 words = load128(peer.state + kRemoteSlotsEmptyAt + slot * sizeof(u64));
        if (slot - first_slot < launch.network.slots) empty_at = ::max(empty_at, words.low);
        if (slot + 1 - first_slot < launch.network.slots) empty_at = ::max(empty_at, words.high);
      }
      peer = {peer.state, known.high, peer.inbox + frames_at(), peer.outbox + frames_at(), known.low, peer.signals_in, u32(counts.low), u32(counts.high)};
      return !follows_failure && await_progress(remote, peer, remote.fills > 0 ? empty_at : 0, kNoRoom, tiling.first_tick, [] {});
    });
    return is_open && !follows_failure;
  }

  // Waits for the data that `tick` reads, and for the room that it fills.
  OX_INLINE bool admit(u32 tick) const {
    return for_my_remotes([&](const RemoteEntry& remote, RemotePeer& peer) {
      const Neighbour& n = remote.neighbour;
      const u32 slices = tiling.slices, frames = launch.network.frames;
      const bool awaits = remote.reads > 0 && n.awaits_from <= tick && tick < n.awaits_to + slices - 1;
      const bool refills = remote.fills > 0 && slices > frames && n.fills_from + frames <= tick && tick < n.fills_to + slices - 1;
      if (!awaits && !refills) return true;
      // The peer announces only the ticks that fill a cell.
      const u32* reads = depths_of(remote) + remote.fills;
      const u32 data = awaits ? ::min(tick + 1 - n.lag, reads[cells_before(reads, remote.reads, tick + 1 - n.lag) - 1] + slices) : 0;
      const u32 room = refills ? tick + 1 + n.hold - frames : 0;
      // In host memory, which began as zeros, the call hash is loaded beside each poll. That mostly saves a round trip.
      const bool checks = awaits && tick == n.awaits_from, is_in_host = peer.inbox - frames_at() == peer.signals_in - block * sizeof(Signals);
      u64 hash = ~call_hash;
      const auto load_hash = [&] { if (checks & is_in_host) hash = load64(peer.inbox - kSlotHeadBytes); };
      if (!await_progress(remote, peer, ticks + ::max(data, room), data >= room ? kNoData : kNoRoom, tick, load_hash)) return false;
      if (!checks || hash == call_hash || load64(peer.inbox - kSlotHeadBytes) == call_hash) return true;
      SpinTimeout(launch.wait).fail(kWrongCall, remote.peer, tick);
      return false;
    });
  }

  // Has the proxy send the cells that our latest tick has filled, and then our progress. A barrier must
  // precede this. The block has `own_slices`, which may be one fewer than others have.
  OX_INLINE void announce(u32 progress, u32 own_slices) const {
    const u32 worked = ::min(progress, tiling.end_tick);
    const bool is_last = progress == tiling.ticks;
    for_my_remotes([&](const RemoteEntry& remote, RemotePeer& peer) {
      const Neighbour& n = remote.neighbour;
      const u32* fills = depths_of(remote);
      const u32 end = cells_before(fills, remote.fills, worked);
      const bool has_filled = end > 0 && fills[end - 1] + tiling.slices >= worked;
      const bool has_freed = remote.reads > 0 && (is_last || (tiling.slices > launch.network.frames && progress > n.awaits_from));
      if (has_filled || has_freed) {
        const u32 first = cells_before(fills, end, worked - ::min(worked, own_slices));
        const u32 head = has_filled && worked == n.fills_from + 1 ? kSlotHeadBytes : 0;
        if (head != 0) store64(peer.outbox - head, call_hash);
        const u64 start = head != 0 ? 0 : cell_offset(launch, tiling, worked - 1 - n.fills_from, first);
        const u64 bytes = head + u64(end - first) * tiling.slice_bytes;
        MailboxWriter writer = {peer.mailbox, peer.posted, peer.taken};
        writer.post({frames_at() + start - head, bytes, block * sizeof(Signals) + kSignalsProgress, ticks + progress}, launch.wait, remote.peer, progress);
        peer.posted = writer.posted, peer.taken = writer.taken;
      }
      if (!is_last) return true;
      store128(peer.state + kRemotePosted, {peer.posted, peer.taken});
      store64(peer.state + kRemoteProgress, peer.progress);
#pragma unroll 1
      for (u32 slot = 0; remote.fills > 0 && slot < launch.network.slots; ++slot)
        store64(peer.state + kRemoteSlotsEmptyAt + (first_slot + slot) * sizeof(u64), ticks + progress);
      return true;
    });
  }

  // Where a cell lies once the link's frames have turned so often.
  static OX_INLINE u64 cell_offset(const Launch& launch, const Tiling& tiling, u32 turns, u32 cell) {
    return u64((turns & (launch.network.frames - 1)) * launch.network.frame_cells + cell) * tiling.slice_bytes;
  }

 private:
  template <class Visit> OX_INLINE bool for_my_remotes(Visit visit) const {
    const RemoteEntry* remotes = (const RemoteEntry*)(table + (tiling.stages_at + (tiling.last_stage + 1) * sizeof(u32) + 15) / 16 * 16);
    bool is_done = true;
#pragma unroll 1
    for (u32 index = blockDim.x - 1 - threadIdx.x; index < launch.network.peers; index += blockDim.x)
      is_done &= visit(remotes[index], peers[remotes[index].peer]);
    return is_done;
  }

  OX_INLINE const u32* depths_of(const RemoteEntry& remote) const { return (const u32*)(table + remote.depths_at); }

  // Where in a link the call's frames start.
  OX_INLINE u64 frames_at() const {
    return launch.network.fifos + u64(block * kFifoSlots + first_slot) * launch.network.slot_bytes + kSlotHeadBytes;
  }

  // How many of a link's `cells` are first filled before `tick`.
  static OX_INLINE u32 cells_before(const u32* depths, u32 cells, u32 tick) {
    u32 before = 0;
#pragma unroll 1
    while (before < cells) {
      const u32 middle = (before + cells) / 2;
      if (depths[middle] < tick) before = middle + 1;
      else cells = middle;
    }
    return before;
  }

  // The counter is across PCIe, so it is read only if its last value is too low.
  template <class Visit>
  OX_INLINE bool await_progress(const RemoteEntry& remote, RemotePeer& peer, u64 progress, u32 cause, u32 tick, Visit before_poll) const {
    if (peer.progress >= progress) return true;
    for (SpinTimeout timeout(launch.wait);;) {
      before_poll();
      if ((peer.progress = acquire64(peer.signals_in + kSignalsProgress)) >= progress) return true;
      if (timeout.expires(cause, remote.peer, tick)) return false;
      timeout.back_off(gridDim.x * launch.network.peers);
    }
  }
};
