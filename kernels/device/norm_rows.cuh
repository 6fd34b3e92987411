// The epilogue of any call that is not normalised in tiles. Teams take whole rows from the output.
//
// If its slices are whole rows, a direct round's block takes those. Otherwise a row may have come through
// any of the rank's blocks, so each posts a *notice* to those that have rows. A notice is `kVacant` until
// it is written, and its reader makes it so again.
//
// A direct round that overflows the cache goes in *stages*, and normalises the rows of each before its
// sums are evicted. A peer that runs another kernel tells only of its end, which serves for every stage.

// Where the row begins that this block takes in a `wave`, if there is one. A fused call is under 4 GiB.
//
// A *wave* gives each block one row. Rows go round the blocks, unless a block takes those that begin in its own
// slices, each class in turn.
OX_INLINE u32 row_of(const Norm& norm, u32 wave) {
  u32 start = (wave * gridDim.x + blockIdx.x) * norm.row_bytes, end = norm.bytes;
  if (norm.follows_slices) {
    const u32 run = wave % norm.classes * norm.run_bytes, slice = run + blockIdx.x * norm.slice_bytes;
    const u32 first = norm.lead_bytes == 0 ? slice : (slice + norm.row_bytes - 1) / norm.row_bytes * norm.row_bytes;
    start = first + wave / norm.classes * norm.row_bytes, end = ::min(::min(slice + norm.slice_bytes, run + norm.run_bytes), end);
  }
  return start < end ? start : kNoRow;
}

// One team's rows of some waves. It holds one in registers, and loads the next meanwhile.
class FusedRows {
  using Row = RowArithmetic<NormType>;
  using Packs = Word128[kNormPacks];

 public:
  OX_INLINE FusedRows(const Norm& norm, u32 first_wave, u32 end_wave)
      : norm(norm), team(norm), column(team.warp() * kNormPacks * kBandBytes + threadIdx.x % kWarp * kPackBytes),
        left(norm.row_bytes - column), end_wave(end_wave), wave(first_wave + team.number()), policy(evicts(kHasStages || norm.evicts_early)) {}

  // Requests what does not depend on the peers. The previous kernel must have ended.
  OX_INLINE void prepare() {
    start = next_row();
    load(residuals, norm.residual + (start + column), policy, (norm.residual != 0) & (start != kNoRow));
    load(weights, norm.weight + column, evicts(false), start != kNoRow);
  }

  OX_INLINE void run() {
    Packs sums = {}, packs;
    load(sums, own(norm.output), policy, start != kNoRow);
    Floats<NormType> gains[kNormPacks];
#pragma unroll
    for (int i = 0; i < kNormPacks * kHoldsGains; ++i) gains[i] = Row::gains(norm, weights[i]).materialised();
#pragma unroll 1
    while (start != kNoRow) {
      const u32 next = next_row();
#pragma unroll
      for (int i = 0; i < kNormPacks; ++i) packs[i] = Row::add(sums[i], residuals[i]);
      if (norm.residual_out != 0) store(own(norm.residual_out), packs);
      load(residuals, norm.residual + (next + column), policy, (norm.residual != 0) & (next != kNoRow));
      load(sums, norm.output + (next + column), policy, next != kNoRow);
#pragma unroll
      for (int i = 0; i < kNormPacks; ++i) team.note<Float32::add>(team.warp() * kNormPacks + i, Row::squares(packs[i]));
      const float factor = Row::factor(norm, team.reduce<Float32::add>(team.warps() * kNormPacks));
#pragma unroll
      for (int i = 0; i < kNormPacks; ++i) packs[i] = Row::normalised(packed(packs[i]), factor, kHoldsGains ? gains[i] : Row::gains(norm, packed(weights[i])));
      store(own(norm.output), packs);
      if (norm.quantized != 0) quantize(packs);
      start = next;
    }
  }

 private:
#ifdef OX_STAGES
  static constexpr bool kHasStages = true;
#else
  static constexpr bool kHasStages = false;
#endif
  // Whether there are registers to work out the gains once for all rows.
  static constexpr bool kHoldsGains = !kHasStages && kNormPacks <= 4;

  const Norm& norm;
  Team<true> team;
  // Where in a row this thread's packs begin, and the bytes from there to the row's end.
  const u32 column;
  const int left;
  const u32 end_wave;
  // The first wave that no lane has worked out, and where the team's row begins in each buffer.
  u32 wave, start;
  u32 lanes_row = 0, lanes_with_rows = 0;
  const CachePolicy policy;
  Packs weights = {}, residuals = {};

  // Each lane works out one of the team's next waves, which keeps the divisions out of most.
  OX_INLINE u32 next_row() {
    const u32 teams = kWarps >> norm.team_shift;
#pragma unroll 1
    for (; lanes_with_rows == 0; wave += kWarp * teams) {
      if (wave >= end_wave) return kNoRow;
      const u32 own = wave + threadIdx.x % kWarp * teams;
      lanes_row = own < end_wave ? row_of(norm, own) : kNoRow;
      lanes_with_rows = __ballot_sync(kAllLanes, lanes_row != kNoRow);
    }
    const u32 row = __shfl_sync(kAllLanes, lanes_row, __ffs(lanes_with_rows) - 1);
    lanes_with_rows &= lanes_with_rows - 1;
    return row;
  }

  OX_INLINE bool has(int pack) const { return left > pack * int(kBandBytes); }
  OX_INLINE u64 own(u64 buffer) const { return buffer + (start + column); }

  // Keeps the compiler from holding a pack widened, for which the registers are too few.
  static OX_INLINE Word128 packed(Word128& pack) {
    asm volatile("" : "+l"(pack.low), "+l"(pack.high));
    return pack;
  }

  // A pack that the row lacks keeps its zeros.
  OX_INLINE void load(Packs& packs, u64 address, CachePolicy policy, bool exists) const {
#pragma unroll
    for (int i = 0; i < kNormPacks; ++i)
      if (exists & has(i)) packs[i] = load128(address + i * kBandBytes, policy);
  }

  OX_INLINE void store(u64 address, const Packs& packs) const {
#pragma unroll
    for (int i = 0; i < kNormPacks; ++i)
      if (has(i)) store128(address + i * kBandBytes, packs[i], policy);
  }

  OX_INLINE void quantize(const Packs& packs) {
    float scale = 0;
    if (norm.has_dynamic_scales) {
#pragma unroll
      for (const Word128& pack : packs) scale = Float32::max(scale, Row::largest(pack));
      scale = Row::scale(team.largest(scale));
      if (team.leads() && has(0)) ((float*)norm.scales)[start / norm.row_bytes] = scale;
    } else if (has(0)) {
      scale = *(const float*)norm.scales;
    }
    const u64 address = norm.quantized + (start + column) / Row::kElementBytes;
#pragma unroll
    for (int i = 0; i < kNormPacks; ++i)
      if (has(i)) Row::store_quantized(address + i * kBandBytes / Row::kElementBytes, Row::quantized(norm, packs[i], scale));
  }
};

// A notice says that a block has stored its part of the output. A direct round posts it without waiting
// for the peers that store there too, and its notice is the progress that those must reach. Others post 0.
class Notices {
 public:
  OX_INLINE Notices(const Launch& launch, const Norm& norm) : launch(launch), norm(norm), warp(threadIdx.x / kWarp), lane(threadIdx.x % kWarp) {}

  // The first warp is busy with the peers, the second posts, and the rest wait. Each lane looks after
  // the block of its number.
  static constexpr u32 kPostingWarp = 1, kWaitingWarp = 2;

  // A barrier must come between the block's stores and this.
  OX_INLINE void post(u64 progress) const {
    if (warp == kPostingWarp && lane < norm.blocks_with_rows)
      asm volatile("st.release.gpu.global.u64 [%0], %1;" :: "l"(notice(lane, blockIdx.x)), "l"(progress) : "memory");
  }

  // All threads call it together. It says whether they are all still there.
  OX_INLINE bool await_all() const {
#pragma unroll 1
    for (u32 peer = warp - kWaitingWarp; peer < kWarp && lane < gridDim.x; peer += kWarps - kWaitingWarp) {
      const bool stores_here = launch.round.accesses_us >> peer & 1;
      if (!stores_here && peer != 0) continue;
      const u64 inbox = stores_here ? load64(launch.routes + peer * sizeof(Route)) : 0;
      const u64 progress = inbox + (launch.first_block + lane) * sizeof(Signals) + kSignalsProgress;
      u64 due = kVacant;
      for (SpinTimeout timeout(launch.wait); (due = acquire64(notice(blockIdx.x, lane))) == kVacant;)
        if (timeout.is_due()) check_local_wait(launch.wait);
      for (SpinTimeout timeout(launch.wait); stores_here && acquire64(progress) < due;)
        if (timeout.is_due()) check_local_wait(launch.wait);
    }
    const bool are_all_here = all_threads_arrive();
    if (warp == kPostingWarp && lane < gridDim.x) store64(notice(blockIdx.x, lane), kVacant);
    return are_all_here;
  }

 private:
  const Launch& launch;
  const Norm& norm;
  const u32 warp, lane;

  OX_INLINE u64 notice(u32 reader, u32 writer) const { return norm.notices + (reader * kWarp + writer) * sizeof(u64); }
};

#ifdef OX_STAGES
// Moves a round's slice, and normalises all stages but the last. It gives the wave that follows those.
OX_INLINE u32 move_in_stages(const DirectRoundBlock<Kernel>& round, RoundSlice slice, const Norm& norm, const WaitContext& wait) {
  const u32 length = slice.length, waves = norm.stage_rows * norm.classes;
#pragma unroll 1
  for (u32 stage = 0;; ++stage) {
    slice.length = ::min(norm.lead_bytes + (stage + 1) * norm.stage_rows * norm.row_bytes, length);
    round.move(slice);
    if (slice.length == length) return stage * waves;
    __syncthreads();
    if (threadIdx.x < kWarp) round.meet_at(slice.length);
    FusedRows rows(norm, stage * waves, (stage + 1) * waves);
    rows.prepare();
    if (!all_threads_arrive()) give_up(wait, true);
    rows.run();
    slice.first = slice.length;
  }
}
#endif
