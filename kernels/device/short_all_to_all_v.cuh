// The usual all-to-all-v of a decoding step: one node, a lane for each rank, and aligned buffers below 2 GiB.
// Such a call spends much of its time fetching instructions, so it has a few of its own, ahead of `AllToAllVBlock`.
//
// Until the handshake has succeeded nothing is changed that `AllToAllVBlock` would not write again. So a veto, an
// unaligned input, a bad count, a late peer and any failure are all left to that. Each block decides alone, and
// its warps read the same bytes either way.

class ShortAllToAllV {
 public:
  // For each rank: where its rows end in the output, and what leads from a place among them to its input.
  struct Sources { u64 shifts[kWarp]; u32 ends[kWarp], warp_bytes; };

  OX_INLINE ShortAllToAllV(const AllToAllVLaunch& launch, Sources& sources)
      : launch(launch), sources(sources), lane(threadIdx.x % kWarp), state(launch.wait.states + blockIdx.x * sizeof(BlockState)) {}

  // Says whether it has run the call.
  OX_INLINE bool run() {
    bool agreed = true;
    if (threadIdx.x < kWarp) agreed = handshake();
    else await_previous_kernel();
    if (!__syncthreads_and(agreed)) return false;
    if (launch.admits_early) admit_next_kernel();
    pull();
    __syncthreads();
    if (threadIdx.x < kWarp) leave();
    return true;
  }

 private:
  const AllToAllVLaunch& launch;
  Sources& sources;
  const u32 lane;
  const u64 state;
  // In the first warp, each lane looks after the rank of its number.
  u64 signals_in, signals_out, ticks, handshakes, call_hash;
  u32 sent, received, first_row;

  OX_INLINE bool is_peer() const { return lane < launch.ranks && lane != launch.rank; }

  // The sum of this lane's rows and those of the lower ones. It cannot wrap if each fits its buffer.
  OX_INLINE u32 end_of(u32 rows) const {
#pragma unroll
    for (u32 distance = 1; distance < kWarp; distance *= 2) {
      const u32 lower = __shfl_up_sync(kAllLanes, rows, distance);
      if (lane >= distance) rows += lower;
    }
    return rows;
  }

  OX_INLINE bool handshake() {
    const u32 row_bytes = launch.row_bytes;
    const Word128 route = is_peer() ? load128(launch.routes + lane * sizeof(Route)) : Word128{};
    const u64 view = is_peer() && launch.views != 0 ? load64(launch.views + lane * sizeof(u64)) : 0;
    await_previous_kernel();
    u64 rows = lane < launch.ranks ? load64(launch.send_counts + lane * sizeof(u64)) : 0;
    const Word128 status = load128(state + kStateTicks);
    handshakes = load64(state + kStateHandshakes);
    const u64 failed = load64(state + kStateFailed);
    const bool vetoes = is_stale(launch.stale_word);
    signals_in = route.low + blockIdx.x * sizeof(Signals), signals_out = route.high + blockIdx.x * sizeof(Signals);
    ticks = status.low, call_hash = status.high + launch.signature, sent = rows;

    const u32 sent_end = end_of(sent);
    bool agreed = __all_sync(kAllLanes, (failed == 0) & !vetoes & (rows <= launch.input_rows) & (sent_end <= launch.input_rows));
    u64 source = launch.input + view + (sent_end - sent) * row_bytes;
    if (agreed && is_peer()) {
      offer_rows(signals_out, handshakes, source, rows, call_hash);
      const u64 words = signals_in + handshake_offset(handshakes), flags = flags_of(handshakes + 1);
      agreed = poll_handshake(launch.wait, words, flags, call_hash, source, rows);
    }

    received = rows;
    const u32 end = end_of(received);
    first_row = end - received;
    sources.shifts[lane] = source - first_row * row_bytes, sources.ends[lane] = end * row_bytes;
    if (lane == kWarp - 1) sources.warp_bytes = warp_share(end * row_bytes);
    static_assert(kVeto % 16 != 0);
    return agreed & (source % 16 == 0) & (rows <= launch.output_rows) & (end <= launch.output_rows);
  }

  OX_INLINE void pull() const {
    const u64 own_shift = sources.shifts[lane];
    const u32 own_end = sources.ends[lane];
    u32 at = worker() * sources.warp_bytes;
    const u32 end = ::min(sources.ends[kWarp - 1], at + sources.warp_bytes);
#pragma unroll 1
    while (at < end) {
      const u32 peer = __popc(__ballot_sync(kAllLanes, own_end <= at));
      const u32 bytes = ::min(::min(end, __shfl_sync(kAllLanes, own_end, peer)) - at, kBatchBytes);
      const u64 from = __shfl_sync(kAllLanes, own_shift, peer) + (at + lane * 16), to = launch.output + (at + lane * 16);
      const int left = int(bytes) - int(lane * 16);
      Word128 packs[kBatchBands];
#pragma unroll
      for (int i = 0; i < kBatchBands; ++i)
        if (i * int(kWireBand) < left) packs[i] = load128(from + i * kWireBand);
#pragma unroll
      for (int i = 0; i < kBatchBands; ++i)
        if (i * int(kWireBand) < left) store128(to + i * kWireBand, packs[i]);
      at += bytes;
    }
  }

  OX_INLINE void leave() const {
    if (is_peer() && received != 0) store64(signals_out + kSignalsProgress, ticks + 1);
    if (lane < launch.ranks && blockIdx.x == 0) {
      store64(launch.recv_counts + lane * sizeof(u64), received);
      store64(launch.recv_offsets + lane * sizeof(u64), first_row);
    }
    if (lane == 0) {
      store128(state + kStateTicks, {ticks + 1, call_hash * kHistoryFactor});
      store64(state + kStateHandshakes, handshakes + 1);
    }
    if (!is_peer() || sent == 0) return;
    for (SpinTimeout timeout(launch.wait); acquire64(signals_in + kSignalsProgress) <= ticks;)
      if (timeout.expires(kNoExit, lane, 1)) give_up(launch.wait, true);
  }
};

extern "C" __global__ void __launch_bounds__(kMaxThreads, 1) oxccl_all_to_all_v(const __grid_constant__ AllToAllVLaunch launch) {
  __shared__ ShortAllToAllV::Sources sources;
  extern __shared__ PeerRows peers[];
  if (launch.may_be_short && ShortAllToAllV(launch, sources).run()) return;
  AllToAllVBlock(launch, peers).run();
}
