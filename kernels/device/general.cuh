// The general kernel. It reads the type, the operator and the shapes when it runs, so it serves any
// plan with no compilation. Its links, its order of reduction and its bits are a specialised kernel's.

// One pack's part of a reduction. Narrow floats are held as float32, and other types as they are.
struct Total { float values[16]; };

OX_INLINE Word128 pack_in(const float* values) {
  const auto word = [](float low, float high) { return __float_as_uint(low) | u64(__float_as_uint(high)) << 32; };
  return {word(values[0], values[1]), word(values[2], values[3])};
}

OX_INLINE void put_pack(float* values, Word128 pack) {
  values[0] = __uint_as_float(pack.low), values[1] = __uint_as_float(pack.low >> 32);
  values[2] = __uint_as_float(pack.high), values[3] = __uint_as_float(pack.high >> 32);
}

// All four operations are computed and one is selected, which is far less code than a case for each.
template <class Type, class Element = typename Type::Element> OX_INLINE Element apply(u32 arithmetic, Element a, Element b) {
  if constexpr (Type::kIsNarrow) {
    const FloatPair x = Type::widen(a), y = Type::widen(b);
    return Type::narrow({apply<Float32>(arithmetic, x.low, y.low), apply<Float32>(arithmetic, x.high, y.high)});
  } else {
    const Element sum = Type::add(a, b), product = Type::mul(a, b), larger = Type::max(a, b), smaller = Type::min(a, b);
    const Element extreme = arithmetic == kMax ? larger : smaller, other = arithmetic == kProd ? product : sum;
    return (arithmetic == kMax) | (arithmetic == kMin) ? extreme : other;
  }
}

struct Combine {
  u32 arithmetic;
  u64 a, b;

  template <class Type> OX_INLINE u64 operator()(Type) const {
    using Element = typename Type::Element;
    return elementwise<Element>(a, b, [&](Element x, Element y) { return apply<Type>(arithmetic, x, y); });
  }
};

struct Widen {
  Word128 pack;
  float weight;

  template <class Type> OX_INLINE Total operator()(Type) const {
    Total total = {};
    if constexpr (Type::kIsNarrow) {
      Type::widen_pack(pack, total.values);
#pragma unroll
      for (int i = 0; i < Type::kFloats; ++i) total.values[i] = Float32::mul(total.values[i], weight);
    }
    return total;
  }
};

struct Narrow {
  const Total& total;

  template <class Type> OX_INLINE Word128 operator()(Type) const {
    if constexpr (Type::kIsNarrow) return Type::narrow_pack(total.values);
    else return {};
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

// These are out of line, since one copy for all callers shortens compilation.
__device__ __noinline__ Word128 combine_any(u32 data_type, u32 arithmetic, Word128 a, Word128 b) {
#pragma unroll 1
  for (int half = 0; half < 2; ++half) a = {a.high, with_type(data_type, Combine{arithmetic, a.low, b.low})}, b.low = b.high;
  return a;
}

__device__ __noinline__ Total widen_any(u32 data_type, Word128 pack, float weight) {
  return with_type(data_type, Widen{pack, weight});
}

__device__ __noinline__ Word128 narrow_any(u32 data_type, Total total) { return with_type(data_type, Narrow{total}); }

__device__ __noinline__ Word128 divide_any(u32 data_type, Word128 sum, int ranks) {
  return with_type(data_type, Divide{sum, ranks});
}

// A maximum or a minimum is exact, and never widens.
OX_INLINE Total combine_wide(u32 arithmetic, Total a, Total b) {
#pragma unroll
  for (int i = 0; i < 16; ++i)
    a.values[i] = arithmetic == kProd ? Float32::mul(a.values[i], b.values[i]) : Float32::add(a.values[i], b.values[i]);
  return a;
}

// A work item's terms are, from the lowest bit, 1 for the next source and 0 for the operator, and a last 1.
OX_INLINE int sources_in(u64 terms) { return __popcll(terms) - 1; }

// Whether each source in turn is combined with the result of those before it.
OX_INLINE bool is_chain(u64 terms) { return terms != 1 && (terms & 0x5555555555555554) == 0; }

// Whether combining a work item's packs as they are would round more than once.
OX_INLINE bool must_widen(const Launch& launch, const WorkItem& item) {
  const bool is_exact = launch.arithmetic == kMax || launch.arithmetic == kMin;
  return (kNarrowTypes >> launch.data_type & 1) && !is_exact && sources_in(item.terms) > (launch.arithmetic == kAverage ? 1 : 2);
}

// Visits a strip's sources in order, each with its weight. They load `kAtOnce` at a time, and then
// move up in their registers, so that the visitor is compiled once.
template <int kAtOnce, class Strip, class Visit> OX_INLINE void for_sources(const Strip& strip, Visit visit) {
  const Launch& launch = strip.launch;
  const int sources = sources_in(strip.item.terms);
#pragma unroll 1
  for (int source = 0; source < sources;) {
    auto loaded = strip.template load<kAtOnce>(source, sources - source);
#pragma unroll 1
    do {
      if (launch.arithmetic == kScaledSum && (strip.item.input_sources >> source & 1)) {
        const u64 scalar = __shfl_sync(kAllLanes, strip.item.scalar, source);
#pragma unroll
        for (Word128& pack : loaded.value[0].band) pack = combine_any(launch.data_type, kProd, pack, {scalar, scalar});
      }
      visit(loaded.value[0], source, launch.arithmetic == kAverage ? strip.weight(source) : 1.0f);
#pragma unroll
      for (int s = 1; s < kAtOnce; ++s) loaded.value[s - 1] = loaded.value[s];
    } while (++source < sources && source % kAtOnce != 0);
  }
}

template <class Strip> OX_INLINE auto completed(const Strip& strip, typename Strip::Value sum) {
  if (strip.launch.arithmetic == kDividedSum && strip.item.completes) {
#pragma unroll
    for (Word128& pack : sum.band) pack = divide_any(strip.launch.data_type, pack, strip.launch.ranks);
  }
  return sum;
}

// Any reduction, on one band. A chain stays in registers, and only a bushy reduction uses the stack.
template <int kAtOnce> struct AnyShape {
  template <class Strip> static OX_INLINE auto reduce(const Strip& strip) {
    const u32 data_type = strip.launch.data_type, arithmetic = strip.launch.arithmetic;
    const bool widens = must_widen(strip.launch, strip.item);
    Total top = {}, stack[kStackDepth];
    int height = 0;
    u64 terms = strip.item.terms;
    for_sources<kAtOnce>(strip, [&](const typename Strip::Value& packs, int source, float weight) {
      Total value = {};
      if (widens) value = widen_any(data_type, packs.band[0], weight);
      else put_pack(value.values, packs.band[0]);
      terms >>= 1;
      if (terms & 1) {
        if (source > 0) stack[height++] = top;
        top = value;
      }
#pragma unroll 1
      while (!(terms & 1)) {
        if (widens) top = combine_wide(arithmetic, top, value);
        else put_pack(top.values, combine_any(data_type, arithmetic, pack_in(top.values), pack_in(value.values)));
        terms >>= 1;
        if (!(terms & 1)) value = top, top = stack[--height];
      }
    });
    return completed(strip, {widens ? narrow_any(data_type, top) : pack_in(top.values)});
  }
};

struct PlainCopy {
  template <class Strip> static OX_INLINE auto reduce(const Strip& strip) { return strip.template load<1>(0).value[0]; }
};

// A chain on several bands. The sums of float32 and of 16-bit floats are in line, and no other chain widens.
template <int kBands> struct Chain {
  static constexpr int kAtOnce = 8 / kBands;

  static OX_INLINE bool adds(const Launch& launch) {
    return launch.arithmetic == kSum || launch.arithmetic == kScaledSum || launch.arithmetic == kAverage;
  }

  static OX_INLINE bool serves(const Launch& launch, const WorkItem& item) {
    const bool has_16_bits = launch.data_type == kF16 || launch.data_type == kBf16;
    return is_chain(item.terms) && ((has_16_bits && adds(launch)) || !must_widen(launch, item));
  }

  template <class Type> static OX_INLINE void add(float (&totals)[kBands][8], const Packs<kBands>& packs, float weight) {
#pragma unroll
    for (int i = 0; i < kBands; ++i) {
      float values[8];
      if constexpr (Type::kIsNarrow) Type::widen_pack(packs.band[i], values);
      else put_pack(values, packs.band[i]);
#pragma unroll
      for (int j = 0; j < (Type::kIsNarrow ? 8 : 4); ++j)
        totals[i][j] = Float32::add(totals[i][j], Type::kIsNarrow ? Float32::mul(values[j], weight) : values[j]);
    }
  }

  template <class Strip> static OX_INLINE auto reduce(const Strip& strip) {
    const Launch& launch = strip.launch;
    const u32 summed_type = adds(launch) ? launch.data_type : ~0u;
    // Adding to -0 changes no number.
    float totals[kBands][8];
#pragma unroll
    for (int i = 0; i < kBands * 8; ++i) totals[i / 8][i % 8] = -0.0f;
    for_sources<kAtOnce>(strip, [&](const typename Strip::Value& packs, int source, float weight) {
      if (summed_type == kBf16) return add<BFloat16>(totals, packs, weight);
      if (summed_type == kF16) return add<Float16>(totals, packs, weight);
      if (summed_type == kF32) return add<Float32>(totals, packs, weight);
#pragma unroll
      for (int i = 0; i < kBands; ++i) {
        const Word128 pack = packs.band[i];
        put_pack(totals[i], source == 0 ? pack : combine_any(launch.data_type, launch.arithmetic, pack_in(totals[i]), pack));
      }
    });
    typename Strip::Value sum;
#pragma unroll
    for (int i = 0; i < kBands; ++i) {
      if (summed_type == kBf16) sum.band[i] = BFloat16::narrow_pack(totals[i]);
      else if (summed_type == kF16) sum.band[i] = Float16::narrow_pack(totals[i]);
      else sum.band[i] = pack_in(totals[i]);
    }
    return completed(strip, sum);
  }
};

template <class AnyWire, bool kIsDirect> struct GeneralKernel {
  using Wire = AnyWire;
  using Op = Copy;
  static constexpr bool kGeneral = true, kDirect = kIsDirect, kPadded = true;

  static OX_INLINE bool table_fits(const Launch& launch) { return launch.table_fits; }
  static OX_INLINE bool scales(const Launch& launch) { return launch.arithmetic == kScaledSum; }

  template <int kBands, bool kRagged> static OX_INLINE auto reduce(u32, const Strip<Wire, Op, kBands, kRagged>& strip) {
    return AnyShape<kRagged ? 1 : 4>::reduce(strip);
  }

  static OX_INLINE bool bulk(const Launch& launch, WorkItem& item) {
    const bool changes = scales(launch) || (launch.arithmetic == kDividedSum && item.completes);
    // Flagged calls are short, so their items have few bands.
    constexpr int kBands = Wire::kFlagged ? 2 : 4;
    if (sources_in(item.terms) == 1 && !changes) run_strips<Wire, Op, PlainCopy, 2 * kBands>(launch, item);
    else if (Chain<kBands>::serves(launch, item)) run_strips<Wire, Op, Chain<kBands>, kBands>(launch, item);
    else return false;
    return true;
  }
};
