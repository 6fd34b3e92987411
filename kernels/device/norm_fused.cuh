// The epilogue in an all-reduce's kernel. The links see only the all-reduce.
//
// A row may have come through any of the rank's blocks, so rows are dealt anew, and reach their team in
// one of two ways. A short call stores its sums to the rank's *relay*, where the team polls them. Any
// other call stores them to the output, and each block then posts a *notice* to those that have rows.
// A word of either is `kVacant` until it is written, and its reader makes it so again.
//
// A direct round that overflows the cache goes in *stages*, and normalises the rows of each before its
// sums are evicted. A peer that runs another kernel tells only of its end, which serves for every stage.

template <class AnyLaunch> struct WithNorm { AnyLaunch launch; Norm norm; };

// Checks one wait for another block of this rank. That block has the deadline, and reports the cause.
class LocalWait {
 public:
  OX_INLINE explicit LocalWait(const WaitContext& wait) : wait(wait), timeout(wait) {}

  // Whether the wait must end. Call it once for each poll that failed.
  OX_INLINE bool expires() {
    if (!timeout.is_due()) return false;
    return load64(wait.states + kStateFailed) != 0 || (load64(wait.abort) != 0 && load64(wait.report + kReportReleased) != 0);
  }

 private:
  const WaitContext& wait;
  SpinTimeout timeout;
};

// A barrier that says whether no thread of the block has given up and gone.
OX_INLINE bool all_threads_arrive() { return __syncthreads_count(true) == kMaxThreads; }

// Where the row begins that this block takes in a `turn`, if there is one. A fused call is under 4 GiB.
//
// Rows go round the blocks. But in a call with stages, a block takes the rows that begin in its own
// slices, each class in turn.
constexpr u32 kNoRow = ~0u;
OX_INLINE u32 row_of(const Norm& norm, u32 turn) {
#ifdef OX_STAGES
  const u32 run = turn % norm.classes * norm.run_bytes, slice = run + blockIdx.x * norm.slice_bytes;
  const u32 start = ((slice + norm.row_bytes - 1) / norm.row_bytes + turn / norm.classes) * norm.row_bytes;
  const u32 end = ::min(::min(slice + norm.slice_bytes, run + norm.run_bytes), u32(norm.bytes));
#else
  const u32 start = (turn * gridDim.x + blockIdx.x) * norm.row_bytes, end = norm.bytes;
#endif
  return start < end ? start : kNoRow;
}

// One team's rows of some turns. It holds one in registers, and computes while other teams load.
template <bool kRelayed> class FusedRows {
  using Row = RowArithmetic<NormType>;
  using Packs = Word128[kNormPacks];

 public:
  // A warp that `rehearses` takes a turn alone, with no packs.
  OX_INLINE FusedRows(const Norm& norm, const WaitContext& wait, u32 first_turn, u32 end_turn, bool rehearses = false)
      : norm(norm), wait(wait), team(norm, rehearses), column(team.column(kNormPacks)), left(rehearses ? 0 : norm.row_bytes - column),
        end_turn(rehearses ? 1 : end_turn), turn(rehearses ? 0 : first_turn + team.number()), policy(evicts(!kRelayed && norm.evicts_early)) {}

  // Requests what does not depend on the peers. The previous kernel must have ended.
  OX_INLINE void prepare() {
    start = next_row();
    load(weights, norm.weight + column, evicts(false), start != kNoRow);
    load_residuals();
  }

  OX_INLINE void run() {
    if (start == kNoRow) return;
    // The team's barriers count on every thread, so none gives up before the end.
    bool has_failed = false;
    for (;;) {
      const u32 next = next_row();
      if (!kRelayed && next != kNoRow && team.leads()) prefetch(next);
      Packs packs;
      if constexpr (kRelayed) has_failed |= !await_sums(packs);
      else load(packs, own(norm.output), policy);
      float squares = 0;
#pragma unroll
      for (int i = 0; i < kNormPacks; ++i) packs[i] = Row::add(packs[i], residuals[i]), squares = Row::add_squares(squares, packs[i]);
      if (norm.residual_out != 0) store(own(norm.residual_out), packs);
      const float factor = Row::factor(norm, team.reduce<Float32::add>(squares));
#pragma unroll
      for (int i = 0; i < kNormPacks; ++i) packs[i] = Row::normalised(norm, packs[i], factor, packed(weights[i]));
      store(own(norm.output), packs);
      if (norm.quantized != 0) quantize(packs);
      if ((start = next) == kNoRow) break;
      load_residuals();
    }
    if (has_failed) give_up(wait);
  }

 private:
  const Norm& norm;
  const WaitContext& wait;
  Team<true> team;
  // Where in a row this thread's packs begin, and the bytes from there to the row's end.
  const u32 column;
  const int left;
  const u32 end_turn;
  // The team's next turn, and where its row begins in each buffer.
  u32 turn, start;
  const CachePolicy policy;
  Packs weights, residuals;

  OX_INLINE u32 next_row() {
    u32 row = kNoRow;
#pragma unroll 1
    for (; turn < end_turn && row == kNoRow; turn += kWarps >> norm.team_shift) row = row_of(norm, turn);
    return row;
  }

  OX_INLINE bool has(int pack) const { return left > pack * int(kPackStride); }
  OX_INLINE u64 own(u64 buffer) const { return buffer + (start + column); }

  // Keeps the compiler from widening the weights once for all rows, for which the registers are too few.
  static OX_INLINE Word128 packed(Word128& pack) {
    asm volatile("" : "+l"(pack.low), "+l"(pack.high));
    return pack;
  }

  // A pack that the row lacks reads as zeros.
  OX_INLINE void load(Packs& packs, u64 address, CachePolicy policy, bool exists = true) const {
#pragma unroll
    for (int i = 0; i < kNormPacks; ++i) {
      packs[i] = {};
      if (exists & has(i)) packs[i] = load128(address + i * kPackStride, policy);
    }
  }
  OX_INLINE void load_residuals() { load(residuals, own(norm.residual), policy, (norm.residual != 0) & (start != kNoRow)); }

  OX_INLINE void store(u64 address, const Packs& packs) const {
#pragma unroll
    for (int i = 0; i < kNormPacks; ++i)
      if (has(i)) store128(address + i * kPackStride, packs[i], policy);
  }

  // The registers hold too few loads to hide the latency of memory, so the next row is brought into the cache.
  OX_INLINE void prefetch(u32 next) const {
#if __CUDA_ARCH__ >= 900
    const auto request = [&](u64 buffer) {
      asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" :: "l"(buffer + next), "r"(norm.row_bytes), "l"(policy.bits));
    };
    request(norm.output);
    if (norm.residual != 0) request(norm.residual);
#endif
  }

  OX_INLINE bool await_sums(Packs& sums) const {
    for (LocalWait local(wait);;) {
      load(sums, own(norm.relay), policy);
      bool is_vacant = false;
#pragma unroll
      for (const Word128& pack : sums) is_vacant |= (pack.low == kVacant) | (pack.high == kVacant);
      if (!__any_sync(kAllLanes, is_vacant)) break;
      if (__any_sync(kAllLanes, local.expires())) return false;
    }
#pragma unroll
    for (int i = 0; i < kNormPacks; ++i)
      if (has(i)) store128(own(norm.relay) + i * kPackStride, {kVacant, kVacant});
    return true;
  }

  OX_INLINE void quantize(const Packs& packs) {
    float scale = 0;
    if (norm.has_dynamic_scales) {
#pragma unroll
      for (const Word128& pack : packs) scale = Row::larger(scale, pack);
      scale = Row::scale(team.reduce<Float32::max>(scale));
      if (team.leads() && has(0)) ((float*)norm.scales)[start / norm.row_bytes] = scale;
    } else if (has(0)) {
      scale = *(const float*)norm.scales;
    }
    const u64 address = norm.quantized + (start + column) / Row::kElementBytes;
#pragma unroll
    for (int i = 0; i < kNormPacks; ++i)
      if (has(i)) Row::store_quantized(address + i * kPackStride / Row::kElementBytes, Row::quantized(norm, packs[i], scale));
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
      for (LocalWait local(launch.wait); (due = acquire64(notice(blockIdx.x, lane))) == kVacant;)
        if (local.expires()) give_up(launch.wait, Kernel::kDirect);
      for (LocalWait local(launch.wait); stores_here && acquire64(progress) < due;)
        if (local.expires()) give_up(launch.wait, Kernel::kDirect);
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
// Moves a round's slice, and normalises all stages but the last. It gives the turn that follows those.
OX_INLINE u32 move_in_stages(const DirectRoundBlock<Kernel>& round, RoundSlice slice, const Norm& norm, const WaitContext& wait) {
  const u32 length = slice.length, turns = norm.stage_rows * norm.classes;
  slice.policy = evicts(true);
#pragma unroll 1
  for (u32 stage = 0;; ++stage) {
    slice.length = ::min(norm.lead_bytes + (stage + 1) * norm.stage_rows * norm.row_bytes, length);
    round.move(slice);
    if (slice.length == length) return stage * turns;
    __syncthreads();
    if (threadIdx.x < kWarp) round.meet_at(slice.length);
    FusedRows<false> rows(norm, wait, stage * turns, (stage + 1) * turns);
    rows.prepare();
    if (!all_threads_arrive()) give_up(wait, true);
    rows.run();
    slice.first = slice.length;
  }
}
#endif

extern "C" __global__ void __launch_bounds__(kMaxThreads, 1) oxccl_schedule(const __grid_constant__ WithNorm<Launch> both) {
  extern __shared__ __align__(16) u8 shared[];
  const Launch& launch = both.launch;
  const Norm& norm = both.norm;
  u64 progress = 0;
  bool is_round = false;
  u32 turn = 0;
#ifdef OX_DIRECT_ROUND
  if (launch.round.operands != 0) {
    if (threadIdx.x / kWarp == Notices::kPostingWarp) {
      await_previous_kernel();
      progress = load64(launch.wait.states + (launch.first_block + blockIdx.x) * sizeof(BlockState) + kStateTicks) + 1;
    }
#ifdef OX_STAGES
    is_round = DirectRoundBlock<Kernel>(launch, (u64*)shared).run([&](const DirectRoundBlock<Kernel>& round, RoundSlice slice) {
      turn = move_in_stages(round, slice, norm, launch.wait);
    });
#else
    is_round = DirectRoundBlock<Kernel>(launch, (u64*)shared).run();
#endif
  }
#endif
  if (!is_round) {
    Block<Kernel>::run_parts(launch, shared);
    __syncthreads();
    progress = 0;
  }
  const Notices notices(launch, norm);
  notices.post(progress);
  if (blockIdx.x >= norm.blocks_with_rows) return;
  FusedRows<false> rows(norm, launch.wait, turn, norm.turns);
  rows.prepare();
  if (notices.await_all()) rows.run();
}

#ifdef OX_SHORT
// The launch has the relay for its output. Fetching code is a large part of a short call, so the last warp,
// which seldom has words to move, rehearses the epilogue while the others wait.
extern "C" __global__ void __launch_bounds__(kMaxThreads, 1) oxccl_short(const __grid_constant__ WithNorm<ShortLaunch> both) {
  __shared__ Slot slots[kMaxThreads];
  ShortBlock<Kernel, true> block(both.launch, slots);
  block.begin();
#pragma unroll 1
  for (bool rehearses = threadIdx.x / kWarp == kWarps - 1;; rehearses = false) {
    FusedRows<true> rows(both.norm, both.launch.wait, 0, both.norm.turns, rehearses);
    if (rehearses) {
      rows.prepare();
    } else {
      block.run([&] { rows.prepare(); });
      if (!all_threads_arrive()) return;
    }
    rows.run();
    if (!rehearses) return;
  }
}
#endif
