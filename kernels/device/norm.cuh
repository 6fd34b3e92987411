// The arithmetic of the epilogue: add the residual, scale each row by its root mean square, and quantize.
//
// Each pack's squares are added in turn. Then neighbours are added, and neighbouring pairs, and so on up to
// trees of 64 KiB, which are added in turn. So a row has the same bits however a kernel splits it.

// A band has a pack for each lane of a warp.
constexpr u32 kPackBytes = 16, kBandBytes = kWarp * kPackBytes, kWarps = kMaxThreads / kWarp;

// A pack's elements as float32.
template <class Type> struct Floats {
  static constexpr int kCount = Type::kIsNarrow ? 8 : 4;
  float values[kCount];

  Floats() = default;
  OX_INLINE explicit Floats(Word128 pack) {
    if constexpr (Type::kIsNarrow) Type::widen_pack(pack, values);
    else memcpy(values, &pack, sizeof(pack));
  }
  // Keeps the compiler from working these out later, or again.
  OX_INLINE Floats& materialised() {
#pragma unroll
    for (float& value : values) asm volatile("" : "+f"(value));
    return *this;
  }
  OX_INLINE Word128 rounded() const {
    Word128 pack;
    if constexpr (Type::kIsNarrow) pack = Type::narrow_pack(values);
    else memcpy(&pack, values, sizeof(pack));
    return pack;
  }
};

template <float (*operation)(float, float)> OX_INLINE float of_four(float4 four) {
  return operation(operation(four.x, four.y), operation(four.z, four.w));
}

template <float (*operation)(float, float)> OX_INLINE float of_warp(float value) {
#pragma unroll
  for (u32 distance = 1; distance < kWarp; distance *= 2) value = operation(value, __shfl_xor_sync(kAllLanes, value, distance));
  return value;
}

// The most bands in one reduction of a block's teams. Reductions alternate between two copies of the
// bands' values, so that one barrier is enough for each.
constexpr u32 kTreeBands = 4 * kWarp;
__shared__ __align__(16) float of_bands[2][kTreeBands];

// The warps that share a row. If it `kSharesBlock`, a team has a barrier of its own. All its threads must then be alive.
template <bool kSharesBlock> class Team {
 public:
  OX_INLINE explicit Team(const Norm& norm) : shift(norm.team_shift), lane(threadIdx.x % kWarp) {}

  OX_INLINE u32 warps() const { return 1 << shift; }
  OX_INLINE u32 number() const { return threadIdx.x / kWarp >> shift; }
  OX_INLINE u32 warp() const { return threadIdx.x / kWarp & warps() - 1; }
  OX_INLINE bool leads() const { return warp() == 0 && lane == 0; }

  // Takes each lane's `value` for a band. All threads of a warp call it together.
  template <float (*operation)(float, float)> OX_INLINE void note(u32 band, float value) const {
    bands()[band] = of_warp<operation>(value);
  }

  // Reduces the first `count` bands that have been noted. All threads of the team call it together.
  template <float (*operation)(float, float)> OX_INLINE float reduce(u32 count) {
    if constexpr (!kSharesBlock) __syncthreads();
    else if (shift == 0) __syncwarp();
    else asm volatile("barrier.sync %0, %1;" :: "r"(1 + number()), "r"(kWarp << shift) : "memory");
    // Zeros change neither a sum of squares nor a magnitude.
    const int left = count - 4 * lane;
    const float4 four = left > 0 ? ((const float4*)bands())[lane] : float4{};
    copy ^= 1;
    return of_warp<operation>(of_four<operation>({four.x, left > 1 ? four.y : 0, left > 2 ? four.z : 0, left > 3 ? four.w : 0}));
  }

  // The largest of all threads' values.
  OX_INLINE float largest(float value) {
    note<Float32::max>(warp(), value);
    return reduce<Float32::max>(warps());
  }

 private:
  const u32 shift, lane;
  u32 copy = 0;

  OX_INLINE float* bands() const { return of_bands[copy] + (number() << shift) * (kTreeBands / kWarps); }
};

template <class Type> struct RowArithmetic {
  static constexpr u32 kElementBytes = kPackBytes / Floats<Type>::kCount;

  static OX_INLINE Word128 add(Word128 sum, Word128 residual) {
    return {Sum<Type>::combine(sum.low, residual.low), Sum<Type>::combine(sum.high, residual.high)};
  }

  static OX_INLINE float squares(Word128 pack) {
    const Floats<Type> floats(pack);
    float squares = 0;
#pragma unroll
    for (const float value : floats.values) squares = __fmaf_rn(value, value, squares);
    return squares;
  }

  // What the row is multiplied by, given the sum of its squares.
  static OX_INLINE float factor(const Norm& norm, float squares) {
    return __frsqrt_rn(__fmaf_rn(squares, __uint_as_float(norm.inverse_length), __uint_as_float(norm.epsilon)));
  }

  static OX_INLINE Floats<Type> gains(const Norm& norm, Word128 weights) {
    Floats<Type> gains(weights);
#pragma unroll
    for (float& gain : gains.values) gain = Float32::add(__uint_as_float(norm.weight_bias), gain);
    return gains;
  }

  static OX_INLINE Word128 normalised(Word128 pack, float factor, const Floats<Type>& gains) {
    Floats<Type> floats(pack);
#pragma unroll
    for (int i = 0; i < floats.kCount; ++i) floats.values[i] = Float32::mul(Float32::mul(floats.values[i], factor), gains.values[i]);
    return floats.rounded();
  }

  static OX_INLINE float largest(Word128 pack) {
    const Floats<Type> floats(pack);
    float largest = 0;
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
