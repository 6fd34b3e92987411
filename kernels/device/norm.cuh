// The arithmetic of the epilogue: add the residual, scale each row by its root mean square, and quantize.
//
// A *team* of warps takes a row. Its size and each thread's packs depend on the row's length alone, and
// the threads add their squares in one order. So a row has the same bits in every kernel.

constexpr u32 kPackBytes = 16, kPackStride = kWarp * kPackBytes, kWarps = kMaxThreads / kWarp;

// A pack's elements as float32.
template <class Type> struct Floats {
  static constexpr int kCount = Type::kIsNarrow ? 8 : 4;
  float values[kCount];

  OX_INLINE explicit Floats(Word128 pack) {
    if constexpr (Type::kIsNarrow) Type::widen_pack(pack, values);
    else memcpy(values, &pack, sizeof(pack));
  }
  OX_INLINE Word128 rounded() const {
    Word128 pack;
    if constexpr (Type::kIsNarrow) pack = Type::narrow_pack(values);
    else memcpy(&pack, values, sizeof(pack));
    return pack;
  }
};

// Reductions alternate between the two copies, so that one barrier is enough for each.
__shared__ float of_warps[2][kWarps];

// If it `kSharesBlock`, a team has a barrier of its own. All its threads must then be alive.
template <bool kSharesBlock> class Team {
 public:
  OX_INLINE explicit Team(const Norm& norm, bool is_alone = false)
      : is_alone(is_alone), shift(norm.team_shift), warps(1 << shift), warp(threadIdx.x / kWarp), lane(threadIdx.x % kWarp) {}

  OX_INLINE u32 number() const { return warp >> shift; }
  OX_INLINE bool leads() const { return (threadIdx.x & (warps * kWarp - 1)) == 0; }
  // Each warp has a stretch of the row. This is where the thread's first of so many `packs` is.
  OX_INLINE u32 column(u32 packs) const { return (warp & (warps - 1)) * packs * kPackStride + lane * kPackBytes; }

  // All threads of the team call it together.
  template <float (*operation)(float, float)> OX_INLINE float reduce(float value) {
#pragma unroll
    for (u32 distance = kWarp / 2; distance > 0; distance /= 2) value = operation(value, __shfl_xor_sync(kAllLanes, value, distance));
    if (warps == 1) return value;
    copy ^= 1;
    if (lane == 0) of_warps[copy][warp] = value;
    if constexpr (!kSharesBlock) __syncthreads();
    else if (!is_alone) asm volatile("barrier.sync %0, %1;" :: "r"(1 + number()), "r"(warps * kWarp) : "memory");
    // Zeros stand for the warps that the team lacks. They change neither a sum of squares nor a magnitude.
    value = lane % kWarps < warps ? of_warps[copy][(number() << shift) + lane % kWarps] : 0.0f;
#pragma unroll
    for (u32 distance = kWarps / 2; distance > 0; distance /= 2) value = operation(value, __shfl_xor_sync(kAllLanes, value, distance));
    return value;
  }

 private:
  // Whether this warp goes through the code without the others, and uses no result.
  const bool is_alone;
  const u32 shift, warps, warp, lane;
  u32 copy = 0;
};

template <class Type> struct RowArithmetic {
  static constexpr u32 kElementBytes = kPackBytes / Floats<Type>::kCount;

  static OX_INLINE Word128 add(Word128 sum, Word128 residual) {
    return {Sum<Type>::combine(sum.low, residual.low), Sum<Type>::combine(sum.high, residual.high)};
  }

  static OX_INLINE float add_squares(float squares, Word128 pack) {
    const Floats<Type> floats(pack);
#pragma unroll
    for (const float value : floats.values) squares = __fmaf_rn(value, value, squares);
    return squares;
  }

  // What the row is multiplied by, given the sum of its squares.
  static OX_INLINE float factor(const Norm& norm, float squares) {
    const float mean = __fdiv_rn(squares, float(norm.row_bytes / kElementBytes));
    return __frcp_rn(__fsqrt_rn(Float32::add(mean, __uint_as_float(norm.epsilon))));
  }

  static OX_INLINE Word128 normalised(const Norm& norm, Word128 pack, float factor, Word128 weights) {
    Floats<Type> floats(pack);
    const Floats<Type> gains(weights);
#pragma unroll
    for (int i = 0; i < floats.kCount; ++i)
      floats.values[i] = Float32::mul(Float32::mul(floats.values[i], factor), Float32::add(__uint_as_float(norm.weight_bias), gains.values[i]));
    return floats.rounded();
  }

  static OX_INLINE float larger(float largest, Word128 pack) {
    const Floats<Type> floats(pack);
#pragma unroll
    for (const float value : floats.values) largest = Float32::max(largest, fabsf(value));
    return largest;
  }

  // A dynamic scale, given the row's largest magnitude.
  static OX_INLINE float scale(float largest) { return __fdiv_rn(Float32::max(largest, 1.0f / 512), 448.0f); }

  // A byte for each element.
  static OX_INLINE u64 quantized(const Norm& norm, Word128 pack, float scale) {
    u64 bytes = 0;
#if __CUDA_ARCH__ >= 890
    Floats<Type> floats(pack);
    if (norm.has_dynamic_scales) {
#pragma unroll
      for (float& value : floats.values) value = __fdiv_rn(value, scale);
    } else {
#pragma unroll
      for (float& value : floats.values) value = Float32::mul(value, __frcp_rn(scale));
    }
#pragma unroll
    for (int i = 0; i < floats.kCount; i += 2) bytes |= u64(Float8E4M3::narrow({floats.values[i], floats.values[i + 1]})) << 8 * i;
#endif
    return bytes;
  }

  static OX_INLINE void store_quantized(u64 address, u64 bytes) {
    if constexpr (Type::kIsNarrow) *(u64*)address = bytes;
    else *(u32*)address = bytes;
  }
};
