// A direct call in which the rank's tasks are one round. Like a short LL call it is often all latency, so
// it skips `Block`'s tables and ticks. The links see what `Block` would do.
//
// Until the handshake has succeeded nothing is changed that `Block` would not write again. So a veto, an
// unaligned buffer, a late peer and any failure are all left to that.

// One block's slice of a round.
struct RoundSlice {
  // The bytes of a pack for each thread.
  static constexpr u32 kStride = kMaxThreads * Simple::kPack;

  // Each source's and each sink's, and a bit for each of those that is present.
  const u64* addresses;
  u32 present, length, shape;
  CachePolicy source_policy;
#ifdef OX_STAGES
  // The offset at which a stage begins.
  u32 first;
#else
  static constexpr u32 first = 0;
#endif

  // Has as many loads in flight as a `Strip`. `result` gives a sink's pack from one of each source. In a
  // round of copies some sources may be absent, and otherwise all sinks get the same.
  template <int kSources, bool kCopies, class Result> OX_INLINE void move(Result result) const {
    constexpr int kSinks = kCopies ? kSources : kRoundOperands;
    constexpr int kBands = kSources < 2 && !kCopies ? 8 : Simple::kLoadsInFlight / (kSources + !kSources);
#pragma unroll 1
    for (u32 offset = first + threadIdx.x * Simple::kPack; offset < length; offset += kBands * kStride) {
      const auto has = [&](int band) { return band == 0 || offset + band * kStride < length; };
      // A pack that might stay unset would hold its registers through the caller's loop.
      Word128 packs[kBands][kSources + !kSources] = {};
      u64 sources[kSources + !kSources], sinks[kSinks];
#pragma unroll
      for (int s = 0; s < kSources; ++s) sources[s] = addresses[s] + offset;
#pragma unroll
      for (int band = 0; band < kBands; ++band)
#pragma unroll
        for (int s = 0; s < kSources; ++s)
          if (has(band) && (kCopies ? present >> s & 1 : present)) packs[band][s] = load128(sources[s] + band * kStride, source_policy);
#pragma unroll
      for (int s = 0; s < kSinks; ++s) sinks[s] = addresses[kRoundOperands + s] + offset;
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        if (!has(band)) return;
        const Word128 common = result(packs[band], 0);
#pragma unroll
        for (int s = 0; s < kSinks; ++s)
          if (present >> kRoundOperands >> s & 1) store128(sinks[s] + band * kStride, kCopies ? result(packs[band], s) : common);
      }
    }
  }
};

template <class Wire, class Op, class Shape> OX_INLINE bool run_in_bulk(const Launch& launch, const RoundSlice& slice) {
  slice.move<Shape::kSources, false>([&](const Word128* packs, int) {
    return Shape::reduce(round_sources<Op, Shape::kSources>(launch.round.word, launch.scalar, [&](int s) { return packs[s]; })).band[0];
  });
  return true;
}

template <class Kernel> class DirectRoundBlock {
 public:
  OX_INLINE DirectRoundBlock(const Launch& launch, u64* addresses)
      : launch(launch), round(launch.round), addresses(addresses), block(launch.first_block + blockIdx.x),
        state(launch.wait.states + block * sizeof(BlockState)) {}

  // Says whether it has run the call.
#ifdef OX_STAGES
  template <class Move> OX_INLINE bool run(Move move_in_stages) {
#else
  OX_INLINE bool run() {
#endif
    const u32 repeat = blockIdx.x < launch.tiling.pieces ? 0 : blockIdx.x / launch.tiling.pieces;
    const u32 within_run = (blockIdx.x - repeat * launch.tiling.pieces) * launch.tiling.slice_bytes;
    const u64 position = repeat * launch.period_bytes + round.class_index * launch.run_bytes + within_run;
    const u64 left = launch.share_bytes - ::min(position, launch.share_bytes);
    const u32 length = ::min(::min(launch.run_bytes - within_run, left), u64(launch.tiling.slice_bytes));
    const bool agreed = threadIdx.x >= kWarp || handshake(position);
    RoundSlice slice = {addresses, 0, length > RoundSlice::kStride ? 2 * RoundSlice::kStride : RoundSlice::kStride,
                        round.word >> kRoundShapeShift, evicts(round.evicts_early)};
#ifdef OX_STAGES
    if (!enter(agreed, slice, length)) return false;
    move_in_stages(*this, slice);
#else
    // During the handshake the last warp makes a dry run with no operands, which fetches the code for the others.
#pragma unroll 1
    for (bool is_dry_run = threadIdx.x >= kMaxThreads - kWarp;; is_dry_run = false) {
      if (!is_dry_run && !enter(agreed, slice, length)) return false;
      move(slice);
      if (!is_dry_run) break;
    }
#endif
    __syncthreads();
    if (threadIdx.x < kWarp) leave();
    return true;
  }

  OX_INLINE void move(const RoundSlice& slice) const {
    if (copies()) copy<kRoundOperands>(slice);
    else Kernel::bulk(launch, slice);
  }

#ifdef OX_STAGES
  // Has the first warp tell the peers that so many `bytes` of the slice are done, and wait for as many of theirs.
  OX_INLINE void meet_at(u32 bytes) const {
    const u32 lane = threadIdx.x;
    const u64 end = status.low + 1, stage = end << kStageShift | bytes;
    if (round.needs_progress >> lane & 1) release64(signals_out + kSignalsStage, stage);
    if (!(round.accesses_us >> lane & 1)) return;
    for (SpinTimeout timeout(launch.wait); acquire64(signals_in + kSignalsStage) < stage && acquire64(signals_in + kSignalsProgress) < end;)
      if (timeout.expires(kNoData, lane, 0)) give_up(launch.wait, true);
  }
#endif

 private:
  const Launch& launch;
  const DirectRound& round;
  u64* const addresses;
  const u32 block;
  const u64 state;
  // In the first warp, each lane looks after the rank of its number.
  u64 signals_in, signals_out;
  Word128 status, counts;

  OX_INLINE bool copies() const { return round.word >> kRoundShapeShift == kRoundOfCopies; }

  // Takes the narrowest loop that holds the round's copies, since that has the most bands of each in flight.
  template <int kWidth> OX_INLINE void copy(const RoundSlice& slice) const {
    if constexpr (kWidth > 1)
      if (round.sources <= kWidth / 2) return copy<kWidth / 2>(slice);
    slice.move<kWidth, true>([](const Word128* packs, int sink) { return packs[sink]; });
  }

  // Waits for the first warp's handshake, and gives the slice its operands and its `length`.
  OX_INLINE bool enter(bool agreed, RoundSlice& slice, u32 length) const {
    if (threadIdx.x >= kWarp) {
      await_previous_kernel();
      if (launch.admits_next == kAtEntry) admit_next_kernel();
    }
    if (!__syncthreads_and(agreed)) return false;
    if (launch.admits_next == kAfterHandshake) admit_next_kernel();
    slice.present = addresses[2 * kRoundOperands], slice.length = length;
    return true;
  }

  OX_INLINE bool handshake(u64 position) {
    const u32 lane = threadIdx.x;
    const bool is_peer = lane < launch.ranks && lane != launch.rank;
    const RoundOperand own = round_operand(round.operands, lane % (2 * kRoundOperands));
    const Word128 route = is_peer ? load128(launch.routes + lane * sizeof(Route)) : Word128{};
    const auto seen = [&](u64 buffer, u64 views) { return buffer + (is_peer && views != 0 ? load64(views + lane * sizeof(u64)) : 0); };
    u64 input = seen(launch.input, launch.views[0]), output = seen(launch.output, launch.views[1]);
    bool agreed = !is_stale(launch.stale_word);
    signals_in = route.low + block * sizeof(Signals), signals_out = route.high + block * sizeof(Signals);
    const u64 offset = own.index * launch.share_bytes + position;
    await_previous_kernel();
    status = load128(state + kStateTicks), counts = load128(state + kStateHandshakes);
    agreed &= load64(state + kStateFailed) == 0;
    if (launch.admits_next == kAtEntry) admit_next_kernel();
    if (agreed && is_peer) {
      const u64 flags = flags_of(counts.low + 1), call_hash = status.high + launch.signature;
      const u64 ours = signals_out + handshake_offset(counts.low), theirs = signals_in + handshake_offset(counts.low);
      send_handshake(ours, flags, input, output, launch.scalar, call_hash);
      agreed = poll_handshake(launch.wait, theirs, flags, call_hash, input, output);
    }
    const u64 their_input = __shfl_sync(kAllLanes, input, own.target / 4), their_output = __shfl_sync(kAllLanes, output, own.target / 4);
    const u64 address = (own.target % 4 == kInput ? their_input : their_output) + offset;
    // In place, a copy may have its source for a sink.
    const u64 source = __shfl_sync(kAllLanes, address, copies() ? lane % kRoundOperands : 0);
    const bool is_needless = (round.sources == 1 || copies()) && lane >= kRoundOperands && address == source;
    const u32 present = __ballot_sync(kAllLanes, own.exists && !is_needless);
    if (lane <= 2 * kRoundOperands) addresses[lane] = lane < 2 * kRoundOperands ? address : present;
    static_assert(kVeto % Simple::kPack != 0);
    return agreed && (input | output) % Simple::kPack == 0;
  }

  OX_INLINE void leave() const {
    const u32 lane = threadIdx.x;
    const u64 end = status.low + 1;
    if (round.needs_progress >> lane & 1) release64(signals_out + kSignalsProgress, end);
    if (lane == 0) {
      store128(state + kStateTicks, {end, (status.high + launch.signature) * kHistoryFactor});
      store64(state + kStateHandshakes, counts.low + 1);
    }
    if (!(round.accesses_us >> lane & 1)) return;
    for (SpinTimeout timeout(launch.wait); acquire64(signals_in + kSignalsProgress) < end;)
      if (timeout.expires(kNoExit, lane, 1)) give_up(launch.wait, true);
  }
};
