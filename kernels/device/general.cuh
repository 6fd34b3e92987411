// The general kernel. It reads the type, the operator and the shapes when it runs, so it serves any
// plan with no compilation. Its links, its order of reduction and its bits are a specialised kernel's.

struct Combine {
  u32 arithmetic;
  Word128 a, b;

  template <class Op> OX_INLINE Word128 by() const { return {Op::combine(a.low, b.low), Op::combine(a.high, b.high)}; }
  template <class Type> OX_INLINE Word128 operator()(Type) const {
    switch (arithmetic) {
      case kProd: return by<Prod<Type>>();
      case kMax: return by<Max<Type>>();
      case kMin: return by<Min<Type>>();
      default: return by<Sum<Type>>();
    }
  }
};

struct Divide {
  Word128 sum;
  int ranks;

  template <class T> OX_INLINE Word128 operator()(Integer<T>) const {
    return {DividedSum<Integer<T>>::complete(sum.low, ranks), DividedSum<Integer<T>>::complete(sum.high, ranks)};
  }
  // An average of floats scales its inputs instead.
  template <class Float> OX_INLINE Word128 operator()(Float) const { return sum; }
};

// These two are out of line, since one copy for all callers shortens compilation.
__device__ __noinline__ Word128 combine_any(u32 data_type, u32 arithmetic, Word128 a, Word128 b) {
  return with_type(data_type, Combine{arithmetic, a, b});
}

__device__ __noinline__ Word128 divide_any(u32 data_type, Word128 sum, int ranks) {
  return with_type(data_type, Divide{sum, ranks});
}

// Evaluates a job's terms: from the lowest bit, 1 for the next source and 0 for the operator, and a
// last 1. A chain of sums stays in registers, and only a bushy reduction uses the stack.
struct AnyShape {
  // Sources load one at a time, beside the partial result.
  static constexpr int kSources = 2;

  template <class Batch> static OX_INLINE auto reduce(const Batch& batch) {
    const Launch& launch = batch.launch;
    const Job& job = batch.job;
    typename Batch::Value top = {}, stack[kStackDepth];
    constexpr int kRows = sizeof(top) / sizeof(Word128);
    int height = 0, source = 0;
#pragma unroll 1
    for (u64 terms = job.terms; terms != 1; ++source) {
      auto value = batch.template load<1>(source)[0];
      if (launch.arithmetic == kScaledSum && (job.input_sources >> source & 1)) {
        const u64 scalar = __shfl_sync(kAllLanes, job.scalar, source);
#pragma unroll
        for (Word128& pack : value.row) pack = combine_any(launch.data_type, kProd, pack, {scalar, scalar});
      }
      terms >>= 1;
      if (terms & 1) {
        if (source > 0) stack[height++] = top;
        top = value;
      }
#pragma unroll 1
      while (!(terms & 1)) {
#pragma unroll
        for (int i = 0; i < kRows; ++i) top.row[i] = combine_any(launch.data_type, launch.arithmetic, top.row[i], value.row[i]);
        terms >>= 1;
        if (!(terms & 1)) value = top, top = stack[--height];
      }
    }
    if (launch.arithmetic == kDividedSum && job.completes) {
#pragma unroll
      for (Word128& pack : top.row) pack = divide_any(launch.data_type, pack, launch.ranks);
    }
    return top;
  }
};

template <class AnyWire, bool kIsDirect> struct GeneralKernel {
  using Wire = AnyWire;
  using Op = Copy;
  static constexpr bool kGeneral = true, kDirect = kIsDirect, kPadded = true;

  static OX_INLINE bool table_fits(const Launch& launch) { return launch.table_fits; }
  static OX_INLINE bool scales(const Launch& launch) { return launch.arithmetic == kScaledSum; }
  template <class Batch> static OX_INLINE auto reduce(u32, const Batch& batch) { return AnyShape::reduce(batch); }
  static OX_INLINE bool bulk(const Launch& launch, Job& job) { return run_in_bulk<Wire, Op, AnyShape>(launch, job); }
};
