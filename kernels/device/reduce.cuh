// Element types and operators. No operation is contracted. A task reduces narrow floats, those of
// 8 and 16 bits, as float32, and rounds its result once.

template <class T> struct Plain {
  using Element = T;
  static constexpr bool kIsNarrow = false;
};

template <class T> struct Integer : Plain<T> {
  // Unsigned arithmetic wraps.
  static OX_INLINE T add(T a, T b) { return T(u64(a) + u64(b)); }
  static OX_INLINE T mul(T a, T b) { return T(u64(a) * u64(b)); }
  static OX_INLINE T max(T a, T b) { return a > b ? a : b; }
  static OX_INLINE T min(T a, T b) { return a < b ? a : b; }
};

struct Float32 : Plain<float> {
  static OX_INLINE float add(float a, float b) { return __fadd_rn(a, b); }
  static OX_INLINE float mul(float a, float b) { return __fmul_rn(a, b); }
  static OX_INLINE float max(float a, float b) { return fmaxf(a, b); }
  static OX_INLINE float min(float a, float b) { return fminf(a, b); }
};

struct Float64 : Plain<double> {
  static OX_INLINE double add(double a, double b) { return __dadd_rn(a, b); }
  static OX_INLINE double mul(double a, double b) { return __dmul_rn(a, b); }
  static OX_INLINE double max(double a, double b) { return fmax(a, b); }
  static OX_INLINE double min(double a, double b) { return fmin(a, b); }
};

struct FloatPair { float low, high; };

// Two narrow floats, computed as float32. That has enough bits for the result to round correctly.
template <class Format, class Bits> struct NarrowPair {
  using Element = Bits;
  static constexpr bool kIsNarrow = true;
  // The pairs, and the floats, in 16 bytes.
  static constexpr int kPairs = 16 / sizeof(Bits), kFloats = 2 * kPairs;

  static OX_INLINE void widen_pack(Word128 pack, float* floats) {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const FloatPair pair = Format::widen(Bits((i < kPairs / 2 ? pack.low : pack.high) >> i * 8 * sizeof(Bits) % 64));
      floats[2 * i] = pair.low, floats[2 * i + 1] = pair.high;
    }
  }
  static OX_INLINE u64 narrow_word(const float* floats) {
    u64 word = 0;
#pragma unroll
    for (int i = 0; i < kPairs / 2; ++i) word |= u64(Format::narrow({floats[2 * i], floats[2 * i + 1]})) << i * 8 * sizeof(Bits);
    return word;
  }
  static OX_INLINE Word128 narrow_pack(const float* floats) { return {narrow_word(floats), narrow_word(floats + kPairs)}; }

  template <float (*operation)(float, float)> static OX_INLINE Bits apply(Bits a, Bits b) {
    const FloatPair x = Format::widen(a), y = Format::widen(b);
    return Format::narrow({operation(x.low, y.low), operation(x.high, y.high)});
  }
  static OX_INLINE Bits add(Bits a, Bits b) { return apply<Float32::add>(a, b); }
  static OX_INLINE Bits mul(Bits a, Bits b) { return apply<Float32::mul>(a, b); }
  static OX_INLINE Bits max(Bits a, Bits b) { return apply<Float32::max>(a, b); }
  static OX_INLINE Bits min(Bits a, Bits b) { return apply<Float32::min>(a, b); }
};

struct Float16 : NarrowPair<Float16, u32> {
  static OX_INLINE FloatPair widen(u32 bits) {
    FloatPair pair;
    asm("cvt.f32.f16 %0, %1;" : "=f"(pair.low) : "h"(u16(bits)));
    asm("cvt.f32.f16 %0, %1;" : "=f"(pair.high) : "h"(u16(bits >> 16)));
    return pair;
  }
  static OX_INLINE u32 narrow(FloatPair pair) {
    u16 low, high;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(low) : "f"(pair.low));
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(high) : "f"(pair.high));
    return low | u32(high) << 16;
  }
  static OX_INLINE u32 add(u32 a, u32 b) {
    asm("add.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  }
};

struct BFloat16 : NarrowPair<BFloat16, u32> {
  static OX_INLINE FloatPair widen(u32 bits) {
    return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xffff0000u)};
  }
#if __CUDA_ARCH__ >= 800
  static OX_INLINE u32 narrow(FloatPair pair) {
    u32 bits;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(pair.high), "f"(pair.low));
    return bits;
  }
#else
  static OX_INLINE u32 round_to_even(float value) {
    const u32 bits = __float_as_uint(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
  static OX_INLINE u32 narrow(FloatPair pair) {
    return round_to_even(pair.low) | round_to_even(pair.high) << 16;
  }
#endif
#if __CUDA_ARCH__ >= 900
  static OX_INLINE u32 add(u32 a, u32 b) {
    asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  }
#endif
};

#if __CUDA_ARCH__ >= 890
#define OX_FLOAT8(Name, format)                                                         \
  struct Name : NarrowPair<Name, u16> {                                                 \
    static OX_INLINE FloatPair widen(u16 bits) {                                        \
      u32 halves;                                                                       \
      asm("cvt.rn.f16x2." format " %0, %1;" : "=r"(halves) : "h"(bits));                \
      return Float16::widen(halves);                                                    \
    }                                                                                   \
    static OX_INLINE u16 narrow(FloatPair pair) {                                       \
      u16 bits;                                                                         \
      asm("cvt.rn.satfinite." format ".f32 %0, %1, %2;"                                 \
          : "=h"(bits) : "f"(pair.high), "f"(pair.low));                                \
      return bits;                                                                      \
    }                                                                                   \
  };
OX_FLOAT8(Float8E4M3, "e4m3x2")
OX_FLOAT8(Float8E5M2, "e5m2x2")
#endif

// Applies an operation to each element of two 8-byte words.
template <class Element, class Operation> OX_INLINE u64 elementwise(u64 a, u64 b, Operation operation) {
  Element x[8 / sizeof(Element)], y[8 / sizeof(Element)];
  memcpy(x, &a, 8), memcpy(y, &b, 8);
#pragma unroll
  for (u32 i = 0; i < 8 / sizeof(Element); ++i) x[i] = operation(x[i], y[i]);
  memcpy(&a, x, 8);
  return a;
}

// An operator scales each input, combines values, and completes each full result.
struct Copy {
  static constexpr bool kScales = false, kAverages = false, kWidens = false, kCompletes = false;
};

template <class Format, typename Format::Element (*operation)(typename Format::Element, typename Format::Element),
          float (*wide_operation)(float, float)>
struct Operator : Copy {
  using Type = Format;
  static constexpr bool kWidens = Type::kIsNarrow;
  static OX_INLINE u64 combine(u64 a, u64 b) {
    using Element = typename Type::Element;
    return elementwise<Element>(a, b, [](Element x, Element y) { return operation(x, y); });
  }
  static OX_INLINE float combine_wide(float a, float b) { return wide_operation(a, b); }
};

template <class Type> struct Sum : Operator<Type, Type::add, Float32::add> {};
template <class Type> struct Prod : Operator<Type, Type::mul, Float32::mul> {};
template <class Type> struct Max : Operator<Type, Type::max, Float32::max> {};
template <class Type> struct Min : Operator<Type, Type::min, Float32::min> {};

// Of narrow floats. Inputs travel as they are, and the task that first adds one scales it as float32.
template <class Type> struct Average : Sum<Type> {
  static constexpr bool kAverages = true;
};

template <class Type> struct ScaledSum : Sum<Type> {
  static constexpr bool kScales = true;
  static OX_INLINE u64 scale(u64 word, u64 scalar) { return Prod<Type>::combine(word, scalar); }
};

template <class Type> struct DividedSum : Sum<Type> {
  static constexpr bool kCompletes = true;
  // This is out of line, because a division is long.
  static __device__ __noinline__ u64 complete(u64 word, int ranks) {
    typename Type::Element elements[8 / sizeof(typename Type::Element)];
    memcpy(elements, &word, 8);
#pragma unroll
    for (auto& element : elements) element = element / ranks;
    memcpy(&word, elements, 8);
    return word;
  }
};
