// One block's network links in a call, tick by tick.

// Each of the block's last threads looks after a peer. All threads call each method together.
struct NetworkLinks {
  const Launch& launch;
  const Tiling& tiling;
  const u8* table;
  RemotePeer* peers;
  FifoSlots slots;
  // The block's count of ticks before the call.
  u64 ticks, call_hash;

  // Waits until earlier calls have left the call's slots, and for the block's `turn` to start. It fails if an earlier call has.
  OX_INLINE bool open(bool follows_failure, u32 turn) const {
    constexpr u32 kSleepNs = 256;
    const u64 delay = threadIdx.x == 0 ? turn * launch.stagger_ns : 0, since = delay != 0 ? nanoseconds() : 0;
    const bool is_open = for_my_remotes([&](const RemoteEntry& remote, RemotePeer& peer) {
      const u64 empty_at = peer.open(slots);
      if (follows_failure) return false;
      if (remote.reads > 0) peer.hasten_credit(slots, launch.wait, remote.peer);
      return remote.fills == 0 || peer.await(slots, empty_at, false, 0, launch.wait, kNoRoom, remote.peer, tiling.first_tick);
    });
    while (delay != 0 && nanoseconds() - since < delay) __nanosleep(kSleepNs);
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
      const bool checks = awaits && tick == n.awaits_from;
      return peer.await(slots, ticks + ::max(data, room), checks, call_hash, launch.wait, data >= room ? kNoData : kNoRoom, remote.peer, tick);
    });
  }

  // Has the proxy send the cells that our latest tick has filled, and then our progress. A barrier must
  // precede this. The block has `own_slices`, which may be one fewer than others have.
  template <class PieceBytes> OX_INLINE void announce(u32 progress, u32 own_slices, PieceBytes piece_bytes) const {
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
        const bool is_first = has_filled && worked == n.fills_from + 1, is_waiting = has_filled || !is_last;
        const u64 start = is_first ? 0 : cell_offset(launch, tiling, worked - 1 - n.fills_from, first);
        // A run's last piece does not fill its cell. The rest stays off the wire if that cell ends the write.
        const u64 bytes = end == first ? 0 : u64(end - first - 1) * tiling.slice_bytes + piece_bytes(worked - 1 - fills[end - 1]);
        peer.announce(slots, start, bytes, is_waiting, is_first, call_hash, ticks + progress, launch.wait, remote.peer, progress);
      }
      if (!is_last) return true;
      peer.close(slots, remote.fills > 0, ticks + progress);
      // From here on the count is only for `await_sent`, which can do without a last credit.
      peer.posted -= has_freed && !has_filled;
      return true;
    });
  }

  // After the last announcement, waits until the network has all the call's data, unless a later call of the `series` will.
  OX_INLINE bool await_sent(u64 series) const {
    return for_my_remotes([&](const RemoteEntry& remote, const RemotePeer& peer) {
      if (remote.fills == 0 || is_followed(launch.wait.call[0], series)) return true;
      return peer.await_sent(slots, peer.posted, peer.posted - 1, launch.wait, remote.peer, tiling.ticks);
    });
  }

  // Where a cell of a `frame` lies. Frames count modulo the call's number of them.
  static OX_INLINE u64 cell_offset(const Launch& launch, const Tiling& tiling, u32 frame, u32 cell) {
    return u64((frame & (launch.network.frames - 1)) * launch.network.frame_cells + cell) * tiling.slice_bytes;
  }

 private:
  template <class Visit> OX_INLINE bool for_my_remotes(Visit visit) const {
    const RemoteEntry* remotes = (const RemoteEntry*)(table + (tiling.starts_at + (tiling.end_depth + 1) * sizeof(u32) + 15) / 16 * 16);
    bool is_done = true;
#pragma unroll 1
    for (u32 index = blockDim.x - 1 - threadIdx.x; index < launch.network.peers; index += blockDim.x)
      is_done &= visit(remotes[index], peers[remotes[index].peer]);
    return is_done;
  }

  OX_INLINE const u32* depths_of(const RemoteEntry& remote) const { return (const u32*)(table + remote.depths_at); }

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
};
