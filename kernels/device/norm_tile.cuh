// The epilogue of a call that gives each block little data. The block normalises its own *tile*, which is
// its slice of each class, so no sum has to reach another block.
//
// A row may span tiles, so blocks swap *partials*: the sums of squares of each *segment*. That is the longest
// power of two, up to `kSegmentBytes`, that divides rows and slices. Calls alternate between two buffers for the
// partials. One is all ones until it is written, and the next call makes it so again.

constexpr u32 kNoRow = ~0u;

// Ends a wait for another block of this rank, if it must. That block has the deadline, or the watchdog if it gets no SM.
// It is a function of its own so that a tile's code has no gaps, each of which would cost a fetch.
__device__ __noinline__ void check_local_wait(const WaitContext& wait) {
  const bool is_released = load64(wait.abort) != 0 && load64(wait.report + kReportReleased) != 0;
  const bool is_overdue = load64(wait.report + kReportBlocksAreOverdue) != 0;
  if (is_released || is_overdue || load64(wait.states + kStateFailed) != 0) give_up(wait, Kernel::kDirect);
  u64 ticks = 1;
#pragma unroll 1
  for (u32 block = 0; block < kFusedBlocks && block < wait.blocks; ++block) ticks += load64(wait.states + block * sizeof(BlockState) + kStateTicks);
  store64(wait.report + kReportAwaitsBlocks, ticks);
}

// A barrier that says whether no thread of the block has given up and gone.
OX_INLINE bool all_threads_arrive() { return __syncthreads_count(true) == kMaxThreads; }

// The factor and the scale of each of the tile's rows. Their *places* here go through the classes in turn.
__shared__ float tile_factors[kTileRows], tile_scales[kTileRows];

// What a block takes with one pack for each thread.
constexpr u32 kTileStride = kMaxThreads * kPackBytes;
static_assert(kTileBytes == 4 * kTileStride);

// A warp's own instructions are most of the time, so each number of packs has straight code.
template <int kPacks> class Tile {
  using Row = RowArithmetic<NormType>;

 public:
  OX_INLINE Tile(const Norm& norm, const WaitContext& wait) : norm(norm), wait(wait), lane(threadIdx.x % kWarp) {
    const u32 repeat = blockIdx.x < norm.pieces ? 0 : blockIdx.x / norm.pieces;
    const u32 within_run = (blockIdx.x - repeat * norm.pieces) * norm.slice_bytes;
    first = repeat * norm.classes * norm.run_bytes + within_run, length = ::min(norm.slice_bytes, norm.run_bytes - within_run);
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      const u32 own_class = divided(within_tile(i), norm.tiles.slice_reciprocal), offset = within_tile(i) - own_class * norm.slice_bytes;
      const u32 slice = first + own_class * norm.run_bytes, row = row_at(slice + offset), column = slice + offset - row * norm.row_bytes;
      const bool exists = (own_class < norm.classes) & (offset < length) & (slice + offset < u32(norm.bytes));
      const u32 partial = row * norm.tiles.row_partials + (column >> norm.tiles.segment_shift), place = (row - row_at(slice)) * norm.classes + own_class;
      const bool begins_segment = column % (1 << norm.tiles.segment_shift) == 0;
      positions[i] = exists ? PackPosition{(slice + offset) / kPackBytes | column / kPackBytes << 16, partial << 16 | place << 8 | begins_segment << 1 | 1} : PackPosition{};
    }
    first_row = row_in(threadIdx.x / kWarp);
  }

  // All threads call it, once the previous kernel has ended. It has a barrier, by which the sums must be whole,
  // and calls `meanwhile` while the partials travel. `sum` gives a pack by its places in the tile and in the output.
  template <class Visit, class Sum> OX_INLINE void run(Visit meanwhile, Sum sum) {
    buffer_state = load32(norm.buffer_states + blockIdx.x * sizeof(u32));
    Word128 sums[kPacks], weights[kPacks];
#pragma unroll
    for (int i = 0; i < kPacks; ++i) packs[i] = load128_if(has(i) & (norm.residual != 0), norm.residual + positions[i].start());
    // A thread goes only once a failed call has been released, so the others need not stay.
    if (!all_threads_arrive()) asm volatile("exit;");
#pragma unroll
    for (int i = 0; i < kPacks; ++i) sums[i] = sum(has(i), within_tile(i), positions[i].start());
#pragma unroll
    for (int i = 0; i < kPacks; ++i) packs[i] = Row::add(sums[i], packs[i]);
    // Many stores leave best while the squares are added, and a few while the partials travel.
    if (kPacks > 1) store_residuals();
#pragma unroll
    for (int i = 0; i < kPacks; ++i) publish<Float32::add>(buffer(buffer_state), i, Row::squares(packs[i]));
    if (kPacks == 1) store_residuals();
#pragma unroll
    for (int i = 0; i < kPacks; ++i) weights[i] = load128_if(has(i), norm.weight + positions[i].column());
    meanwhile();
    swap_buffers();
    gather<Float32::add>(buffer(buffer_state), tile_factors, [&](float squares) { return Row::factor(norm, squares); });
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      packs[i] = Row::normalised(packs[i], tile_factors[positions[i].place()], Row::gains(norm, weights[i]));
      store128_if(has(i), norm.output + positions[i].start(), packs[i]);
    }
  }

  // All threads call this last.
  OX_INLINE void quantize() const {
    if (norm.quantized == 0) return;
    if (norm.has_dynamic_scales) {
      const u64 partials = buffer(buffer_state) + norm.tiles.partial_bytes;
#pragma unroll
      for (int i = 0; i < kPacks; ++i) publish<Float32::max>(partials, i, Row::largest(packs[i]));
      gather<Float32::max>(partials, tile_scales, [](float largest) { return Row::scale(largest); });
    }
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      if (!has(i)) continue;
      const float scale = norm.has_dynamic_scales ? tile_scales[positions[i].place()] : *(const float*)norm.scales;
      if (norm.has_dynamic_scales && positions[i].column() == 0) ((float*)norm.scales)[row_at(positions[i].start())] = scale;
      Row::store_quantized(norm.quantized + positions[i].start() / Row::kElementBytes, Row::quantized(norm, packs[i], scale));
    }
  }

 private:
  const Norm& norm;
  const WaitContext& wait;
  const u32 lane;
  // Which buffer the call takes, plus the bytes that the call before has used of the other.
  u32 buffer_state;
  // Where the block's slice of the first class is, the most that each has, and the row that this warp gathers first.
  u32 first, length, first_row;
  // Where a pack is, in two registers, since they are held through the all-reduce.
  struct PackPosition {
    u32 in_packs, bits;

    OX_INLINE bool exists() const { return bits & 1; }
    OX_INLINE bool begins_segment() const { return bits & 2; }
    // The bytes before it in the buffers, and in its row.
    OX_INLINE u32 start() const { return u16(in_packs) * kPackBytes; }
    OX_INLINE u32 column() const { return (in_packs >> 16) * kPackBytes; }
    // The numbers of its segment's partial, and of its row's place.
    OX_INLINE u32 partial() const { return bits >> 16; }
    OX_INLINE u32 place() const { return u8(bits >> 8); }
  } positions[kPacks];
  static_assert(kFusedBlocks * kTileBytes / kPackBytes <= 1 << 16 && kPartialsBytes / 2 / sizeof(float) <= 1 << 16 && kTileRows <= 1 << 8);
  Word128 packs[kPacks];

  static OX_INLINE u32 within_tile(int pack) { return pack * kTileStride + threadIdx.x * kPackBytes; }
  static OX_INLINE u32 divided(u32 bytes, u32 reciprocal) { return __umulhi(bytes / (kPackBytes / 2), reciprocal); }
  OX_INLINE u32 row_at(u32 start) const { return divided(start, norm.tiles.row_reciprocal); }
  OX_INLINE bool has(int pack) const { return positions[pack].exists(); }
  OX_INLINE u64 buffer(u32 state) const { return norm.partials + state % 2 * kPartialsBytes; }

  OX_INLINE u32 row_in(u32 place) const {
    const u32 later = place < norm.classes ? 0 : place / norm.classes;
    const u32 slice = first + (place - later * norm.classes) * norm.run_bytes, row = row_at(slice) + later;
    return ::max(slice, row * norm.row_bytes) < ::min(slice + length, u32(norm.bytes)) ? row : kNoRow;
  }

  OX_INLINE void store_residuals() const {
#pragma unroll
    for (int i = 0; i < kPacks; ++i) store128_if(has(i) & (norm.residual_out != 0), norm.residual_out + positions[i].start(), packs[i]);
  }

  template <float (*operation)(float, float)> OX_INLINE void publish(u64 partials, int pack, float value) const {
#pragma unroll
    for (u32 distance = 1; distance < kSegmentBytes / kPackBytes; distance *= 2) {
      const float other = __shfl_xor_sync(kAllLanes, value, distance);
      value = operation(value, distance * kPackBytes >> norm.tiles.segment_shift == 0 ? other : 0);
    }
    store32_if(positions[pack].begins_segment(), partials + positions[pack].partial() * sizeof(float), __float_as_uint(value));
  }

  // Reduces the partials of each of the tile's rows, and stores what `finish` makes of that.
  template <float (*operation)(float, float), class Finish> OX_INLINE void gather(u64 partials, float* results, Finish finish) const {
    const u32 segments = norm.row_bytes >> norm.tiles.segment_shift;
#pragma unroll 1
    for (u32 place = threadIdx.x / kWarp, row = first_row;; row = row_in(place)) {
      if (row != kNoRow) {
        float total, of_step = 0;
#pragma unroll 1
        for (u32 step = 0;;) {
          const u32 segment = (step * kWarp + lane) * 4;
          total = of_warp<operation>(of_four<operation>(await_four(partials + (row * norm.tiles.row_partials + segment) * sizeof(float), segments - segment)));
          if (lane == step) of_step = total;
          if (++step * 4 * kWarp >= segments) break;
        }
        if (segments > 4 * kWarp) total = of_warp<operation>(of_step);
        results[place] = finish(total);
      }
      if ((place += kWarps) >= norm.tiles.rows) break;
    }
    __syncthreads();
  }

  // Four partials, or zeros for those that are not `left` in the row. No arithmetic gives the NaN of a vacant one.
  OX_INLINE float4 await_four(u64 address, int left) const {
    for (SpinTimeout timeout(wait);;) {
      const Word128 word = load128_if(left > 0, address);
      const u32 bits[] = {u32(word.low), left > 1 ? u32(word.low >> 32) : 0, left > 2 ? u32(word.high) : 0, left > 3 ? u32(word.high >> 32) : 0};
      if (!__any_sync(kAllLanes, ::max(::max(bits[0], bits[1]), ::max(bits[2], bits[3])) == u32(kVacant)))
        return {__uint_as_float(bits[0]), __uint_as_float(bits[1]), __uint_as_float(bits[2]), __uint_as_float(bits[3])};
      if (timeout.is_due()) check_local_wait(wait);
    }
  }

  // Vacates the other buffer for the next call. Each block has its own `buffer_state`, so that none reads
  // what another writes, and updates those of blocks that the grid lacks. The first warps are spared, since they gather.
  OX_INLINE void swap_buffers() const {
#pragma unroll 1
    for (u32 at = ((kWarps - 1 - threadIdx.x / kWarp) * gridDim.x + blockIdx.x) * kBandBytes + lane * kPackBytes; at < (buffer_state & ~1u); at += gridDim.x * kTileStride)
      store128(buffer(buffer_state + 1) + at, {kVacant, kVacant});
    const u32 block = blockIdx.x + (kMaxThreads - 1 - threadIdx.x) * gridDim.x, next = (norm.tiles.partial_bytes << norm.has_dynamic_scales) + (buffer_state + 1) % 2;
    store32_if(block < kFusedBlocks, norm.buffer_states + block * sizeof(u32), next);
  }
};
