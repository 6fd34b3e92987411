// The network links of a short call. Each lane of the block's last warp looks after the rank of its number.
// It waits ahead of a round and announces behind one, as a table says. All threads call each method together.
class ShortRemotes {
 public:
  OX_INLINE ShortRemotes(const ShortLaunch& launch, u32 block, u64 signals_in)
      : launch(launch), block(block), lane(threadIdx.x % kWarp),
        has_peer(threadIdx.x >= blockDim.x - kWarp && (launch.remotes.peers >> lane & 1)) {
    if (!has_peer) return;
    const Word128 fifos = load128(launch.routes + (launch.ranks + lane) * sizeof(Route));
    peer = {remote_states_of(launch, lane) + block * sizeof(RemoteState), 0, fifos.low, fifos.high, 0, signals_in, 0, 0};
  }

  OX_INLINE FifoSlots fifo_slots() const { return {launch.network, block, first_slot}; }

  // Finds the call's slots. Unless an earlier call has failed, it waits until those are empty.
  OX_INLINE bool open(u32 next_slot, bool follows_failure) {
    first_slot = FifoSlots::first_from(launch.network, next_slot);
    if (!has_peer) return !follows_failure;
    if (fills()) series = load_series(launch.wait);
    const u64 empty_at = peer.open(fifo_slots());
    if (follows_failure) return false;
    if (launch.remotes.reads >> lane & 1) peer.hasten_credit(fifo_slots(), launch.wait, lane);
    return !fills() || peer.await(fifo_slots(), empty_at, false, 0, launch.wait, kNoRoom, lane, 0);
  }

  OX_INLINE void await(u32 round, u64 ticks, u64 call_hash) {
    if (has_peer) step = step_of(load64(launch.remotes.steps + (round * kWarp + lane) * sizeof(RoundStep)));
    if (!(launch.remotes.awaiting_rounds >> round & 1)) return;
    bool has_come = true;
    if (step.awaited != 0) {
      has_come = peer.await(fifo_slots(), ticks + step.awaited, !has_checked, call_hash, launch.wait, kNoData, lane, step.awaited);
      has_checked = true;
    }
    if (!__syncthreads_and(has_come)) give_up(launch.wait);
    // Our data has mostly left by now, and this load across PCIe overlaps with the round.
    if (!covers(sent, needed) && !is_followed(launch.wait.call[0], series)) sent = peer.load_sent();
  }

  OX_INLINE void announce(u32 round, u64 ticks, u64 call_hash) {
    if (!(launch.remotes.announcing_rounds >> round & 1)) return;
    __syncthreads();
    if (step.progress == 0) return;
    const bool has_filled = step.cells != 0;
    peer.announce(fifo_slots(), step.first_cell * launch.slice_bytes, step.cells * launch.slice_bytes, has_filled, has_filled && step.first_cell == 0,
                  call_hash, ticks + step.progress, launch.wait, lane, step.progress);
    if (has_filled) needed = peer.posted, sent = needed - 1;
  }

  OX_INLINE void close(u64 end) const {
    if (!has_peer) return;
    peer.close(fifo_slots(), fills(), end);
    if (is_followed(launch.wait.call[0], series)) return;
    if (!peer.await_sent(fifo_slots(), needed, sent, launch.wait, lane, launch.ticks)) give_up(launch.wait);
  }

 private:
  const ShortLaunch& launch;
  const u32 block, lane;
  const bool has_peer;
  RemotePeer peer = {};
  RoundStep step = {};
  u64 series = 0;
  u32 first_slot = 0;
  // The mailbox's counts of ops up to our last data, and of those that are known to have been sent.
  u32 needed = 0, sent = 0;
  bool has_checked = false;

  OX_INLINE bool fills() const { return launch.remotes.fills >> lane & 1; }

  static OX_INLINE RoundStep step_of(u64 bits) {
    RoundStep step;
    memcpy(&step, &bits, sizeof(step));
    return step;
  }
};
