// The epilogue as a kernel of its own, for any type, row length and alignment. A block is one team.
//
// Between the passes over a row, each thread finds its packs where it has stored them, in the cache.

template <class Type> class RowsBehind {
  using Row = RowArithmetic<Type>;

 public:
  OX_INLINE explicit RowsBehind(const Norm& norm) : norm(norm), team(norm) {}

  OX_INLINE void run() {
    const u64 kept = norm.residual_out != 0 ? norm.residual_out : norm.output;
    for (u64 row = blockIdx.x; row * norm.row_bytes < norm.bytes; row += gridDim.x) {
      const u64 start = row * norm.row_bytes;
      float squares = 0, largest = 0;
#pragma unroll 1
      for (u32 first = 0; first < norm.row_bytes; first += kTreeBands * kBandBytes) {
        const u32 bands = ::min((norm.row_bytes - first + kBandBytes - 1) / kBandBytes, kTreeBands);
#pragma unroll 1
        for (u32 band = team.warp(); band < bands; band += team.warps()) {
          const u32 at = first + band * kBandBytes + threadIdx.x % kWarp * kPackBytes;
          team.note<Float32::add>(band, at < norm.row_bytes ? Row::squares(add_residual(start + at, bytes_at(at), kept)) : 0);
        }
        squares = Float32::add(squares, team.reduce<Float32::add>(bands));
      }
      const float factor = Row::factor(norm, squares);
      for_packs([&](u32 at, u32 bytes) {
        const Word128 pack = Row::normalised(load(kept + start + at, bytes), factor, Row::gains(norm, load(norm.weight + at, bytes)));
        store(norm.output + start + at, bytes, pack);
        largest = Float32::max(largest, Row::largest(pack));
      });
      if (norm.quantized != 0) quantize(row, largest);
    }
  }

 private:
  const Norm& norm;
  Team<false> team;

  OX_INLINE u32 bytes_at(u32 column) const { return ::min(norm.row_bytes - column, kPackBytes); }

  template <class Visit> OX_INLINE void for_packs(Visit visit) const {
#pragma unroll 1
    for (u32 at = threadIdx.x * kPackBytes; at < norm.row_bytes; at += blockDim.x * kPackBytes) visit(at, bytes_at(at));
  }

  OX_INLINE Word128 add_residual(u64 at, u32 bytes, u64 kept) const {
    const Word128 pack = Row::add(load(norm.output + at, bytes), norm.residual != 0 ? load(norm.residual + at, bytes) : Word128{});
    store(kept + at, bytes, pack);
    return pack;
  }

  OX_INLINE Word128 load(u64 address, u32 bytes) const { return norm.is_aligned ? load128(address) : load_ragged(address, bytes); }

  OX_INLINE void store(u64 address, u32 bytes, Word128 pack) const {
    if (norm.is_aligned) store128(address, pack);
    else store_ragged(address, bytes, pack);
  }

  OX_INLINE void quantize(u64 row, float largest) {
    const float scale = norm.has_dynamic_scales ? Row::scale(team.largest(largest)) : *(const float*)norm.scales;
    if (norm.has_dynamic_scales && team.leads()) ((float*)norm.scales)[row] = scale;
    for_packs([&](u32 at, u32 bytes) {
      const u64 place = row * norm.row_bytes + at, address = norm.quantized + place / Row::kElementBytes;
      const u64 quantized = Row::quantized(norm, load(norm.output + place, bytes), scale);
      if (norm.is_aligned) Row::store_quantized(address, quantized);
      else store_ragged(address, bytes / Row::kElementBytes, {quantized, 0});
    });
  }
};

extern "C" __global__ void __launch_bounds__(kMaxThreads, 3) oxccl_norm(const __grid_constant__ Norm norm) {
  if (norm.data_type == kBf16) RowsBehind<BFloat16>(norm).run();
  else if (norm.data_type == kF16) RowsBehind<Float16>(norm).run();
  else RowsBehind<Float32>(norm).run();
}
