// One warp's part of one task: load the sources, reduce, store to the sinks.

// Lane i holds source i and sink i. The masks have a bit for each.
struct WorkItem {
  u64 source, sink, scalar;
  // The block's count of slices, and its history, before the call.
  u64 count, history;
  // The signals from the sink's reader, and their `progress` and `empty_at` as last loaded.
  u64 credit_address;
  Word128 credit;
  // Bytes until the caller's buffer ends, if that is before the slice does.
  u32 source_room, sink_room;
  u32 source_peer, sink_peer;
  u32 staged_sources, input_sources, staged_sinks, sinks;
  // The task's slice is aligned and in whole packs up to byte `regular`.
  u32 length, regular;
  // This warp's `number` among the `warps` that share the task, about `bands` bands each.
  u32 number, warps, bands;
  u32 shape, lane, tick, slice;
  // Not 0 if an earlier call has failed, so that this one's input may be invalid.
  u32 follows_failure;
  // The shape's terms, for the general kernel.
  u64 terms;
  bool completes;
  // This lane's source is a rank's input, or a copy of one.
  bool is_unreduced;
#ifdef OX_TRACE
  // Nanoseconds spent on polls that failed.
  u32 polled = 0;
#endif
};

// Times the polls of one wait. Without tracing it is empty.
struct Stopwatch {
#ifdef OX_TRACE
  u64 since = nanoseconds();
  OX_INLINE void charge(WorkItem& item) {
    const u64 now = nanoseconds();
    item.polled += now - since, since = now;
  }
#else
  OX_INLINE void charge(WorkItem&) {}
#endif
};

// A lane's packs in `kBands` bands.
template <int kBands> struct Packs { Word128 band[kBands]; };

// One pack as an operand of `Op`.
template <class Op> struct Term {
  Word128 pack;

  OX_INLINE Term operator+(Term other) const {
    return {{Op::combine(pack.low, other.pack.low), Op::combine(pack.high, other.pack.high)}};
  }
  OX_INLINE Word128 rounded() const { return pack; }
};

// The same as float32, for narrow floats.
template <class Op> struct WideTerm {
  float values[Op::Type::kFloats];

  OX_INLINE WideTerm(Word128 pack, float weight) {
    Op::Type::widen_pack(pack, values);
    if constexpr (Op::kAverages) {
#pragma unroll
      for (float& value : values) value = Float32::mul(value, weight);
    }
  }

  OX_INLINE WideTerm operator+(WideTerm other) const {
#pragma unroll
    for (int i = 0; i < Op::Type::kFloats; ++i) other.values[i] = Op::combine_wide(values[i], other.values[i]);
    return other;
  }
  OX_INLINE Word128 rounded() const { return Op::Type::narrow_pack(values); }
};

// Up to `kBands` bands of a work item, with all their loads in flight at once.
// Only a ragged strip may meet unaligned buffers and partial packs.
template <class Wire, class Op, int kBands, bool kRagged> class Strip {
 public:
  using Value = Packs<kBands>;
  template <int kCount> struct Values { Value value[kCount]; };

  // The strip reaches from band `first` to byte `end`.
  OX_INLINE Strip(const Launch& launch, WorkItem& item, u32 first, u32 end)
      : launch(launch), item(item),
        offset(first * Wire::kBand + Wire::data_offset(item.lane)), wire_offset(first * kWireBand + item.lane * 16),
        data_left(end - offset), wire_left(end - first * Wire::kBand - Wire::guard_offset(item.lane)) {}

  const Launch& launch;
  WorkItem& item;

  OX_INLINE Value zeros() const { return {}; }

  // What an average multiplies a source by. A partial sum is scaled already.
  OX_INLINE float weight(int source) const {
    return __shfl_sync(kAllLanes, item.is_unreduced ? __uint_as_float(launch.scalar) : 1.0f, source);
  }

  // Loaded sources of a reduction of `kSources`. Narrow floats widen only as they are combined, which
  // leaves the registers to loads. Two that need no weight stay packed, since that rounds once too.
  template <int kSources, int kCount> struct Terms {
    Values<kCount> loaded;
    float weights[kCount];

    OX_INLINE auto operator()(int s, int band) const {
      const Word128 pack = loaded.value[s].band[band];
      if constexpr (Op::kWidens && kSources > (Op::kAverages ? 1 : 2)) return WideTerm<Op>(pack, weights[s]);
      else return Term<Op>{pack};
    }
  };

  template <int kSources, int kCount> OX_INLINE Terms<kSources, kCount> terms(int first) const {
    static_assert(kCount == kSources || kBands == 1, "only one band keeps a partial result between loads");
    Terms<kSources, kCount> terms = {load<kCount>(first)};
    if constexpr (Op::kAverages && kSources > 1) {
#pragma unroll
      for (int s = 0; s < kCount; ++s) terms.weights[s] = weight(first + s);
    }
    return terms;
  }

  // Reduces and rounds one band after the other.
  template <class Reduce> OX_INLINE Value by_bands(Reduce reduce) const {
    Value result;
#pragma unroll
    for (int i = 0; i < kBands; ++i) result.band[i] = reduce(i).rounded();
    return result;
  }

  // Loads `kCount` sources, from number `first`, of which only `left` may exist.
  template <int kCount> OX_INLINE Values<kCount> load(int first, int left = kCount) const {
    Values<kCount> values = {};
    u64 address[kCount];
#pragma unroll
    for (int s = 0; s < kCount; ++s) address[s] = __shfl_sync(kAllLanes, item.source, first + s);
    const u32 cells = Wire::kFlagged ? item.staged_sources >> first & ((1u << kCount) - 1) : 0;
    if (kCount == 1 && cells != 0) {
      poll(values, address, first, 1);
    } else {
      if (evicts_early()) load_unflagged(values, address, first, left, cells, evicts(true));
      else load_unflagged(values, address, first, left, cells);
      if (kCount > 1 && cells != 0) poll(values, address, first, cells);
    }
    if constexpr (Op::kScales) {
#pragma unroll
      for (int s = 0; s < kCount; ++s) {
        const u64 scalar = __shfl_sync(kAllLanes, item.scalar, first + s);
        // A mask, because ptxas can run out of predicate registers with a condition for each source.
        const u64 keep = u64(item.input_sources >> (first + s) & 1) - 1;
        const auto scaled = [&](u64 word) { return (word & keep) | (Op::scale(word, scalar) & ~keep); };
#pragma unroll
        for (Word128& pack : values.value[s].band) pack = {scaled(pack.low), scaled(pack.high)};
      }
    }
    return values;
  }

  OX_INLINE void store(Value value) const {
    if constexpr (Op::kCompletes) {
      if (item.completes) {
#pragma unroll
        for (Word128& pack : value.band) {
          pack.low = Op::complete(pack.low, launch.ranks);
          if (Wire::kPack == 16) pack.high = Op::complete(pack.high, launch.ranks);
        }
      }
    }
    // The failure is checked this late so that loading the word overlaps loading the sources.
    if (Wire::kFlagged && item.follows_failure) give_up(launch.wait);
    if (Wire::kFlagged) await_credit();
    const u32 cells = Wire::kFlagged ? item.staged_sinks : 0, evicted = evicts_early() ? item.sinks & ~item.staged_sinks : 0;
    if constexpr (Wire::kFlagged) {
      Value words;
#pragma unroll
      for (int i = 0; i < kBands; ++i) words.band[i] = Wire::encode(value.band[i], flag(), item.lane);
      for_sinks(cells, [&](u64 address, int, bool wanted) {
#pragma unroll
        for (int i = 0; i < kBands; ++i) {
          if (Wire::kNeedsWholeLines) __syncwarp();
          if (wanted & on_wire(i)) store128(address + wire_offset + i * kWireBand, words.band[i]);
        }
      });
    } else {
      for_sinks(evicted, [&](u64 address, int, bool wanted) {
#pragma unroll
        for (int i = 0; i < kBands; ++i)
          if (wanted & has_data(i)) store128(address + offset + i * Wire::kBand, value.band[i], evicts(true));
      });
    }
    for_sinks(item.sinks & ~(cells | evicted), [&](u64 address, int sink, bool wanted) {
      if constexpr (kRagged) {
        store_ragged(address + offset, ragged_bytes(__shfl_sync(kAllLanes, item.sink_room, sink)), value.band[0]);
      } else {
#pragma unroll
        for (int i = 0; i < kBands; ++i) {
          if (!(wanted & has_data(i))) continue;
          if constexpr (Wire::kPack == 16) store128(address + offset + i * Wire::kBand, value.band[i]);
          else store64(address + offset + i * Wire::kBand, value.band[i].low);
        }
      }
    });
  }

 private:
  // This lane's place in the first band, and the bytes from there to the end.
  const u32 offset, wire_offset;
  const int data_left, wire_left;

  // The flag is computed late, because the counters may still be loading while the sources are requested.
  OX_INLINE u64 flag() const { return Wire::flag(item.count + item.slice, item.history + launch.signature); }
  // Otherwise accesses carry no cache hint: even `evict_unchanged` or `evict_normal` costs a direct ring 7% or more.
  OX_INLINE bool evicts_early() const { return !Wire::kFlagged && !kRagged && launch.evicts_early; }
  OX_INLINE bool has_data(int band) const { return data_left > band * int(Wire::kBand); }
  OX_INLINE bool on_wire(int band) const { return wire_left > band * int(Wire::kBand); }
  OX_INLINE int ragged_bytes(u32 room) const { return offset < room ? ::min(room - offset, Wire::kPack) : 0; }

  // Short bands go to several sinks at once, so that fetching their addresses overlaps.
  template <class Store> OX_INLINE void for_sinks(u32 sinks, Store store) const {
    constexpr int kAtOnce = kRagged || kBands > 1 ? 1 : 4;
#pragma unroll 1
    while (sinks != 0) {
      const int first = __ffs(sinks) - 1;
      u64 address[kAtOnce];
#pragma unroll
      for (int s = 0; s < kAtOnce; ++s) address[s] = __shfl_sync(kAllLanes, item.sink, first + s);
#pragma unroll
      for (int s = 0; s < kAtOnce; ++s) store(address[s], first + s, s == 0 || (sinks >> first >> s & 1));
      sinks &= ~0u << kAtOnce << first;
    }
  }

  template <int kCount, class... Policy>
  OX_INLINE void load_unflagged(Values<kCount>& values, const u64 (&address)[kCount], int first, int left, u32 cells, Policy... policy) const {
#pragma unroll
    for (int s = 0; s < kCount; ++s)
      if (kCount == 1 || (!(cells >> s & 1) && (s == 0 || s < left))) load_plain(values.value[s], address[s], first + s, policy...);
  }

  template <class... Policy> OX_INLINE void load_plain(Value& value, u64 address, int source, Policy... policy) const {
    if constexpr (kRagged) {
      value.band[0] = load_ragged(address + offset, ragged_bytes(__shfl_sync(kAllLanes, item.source_room, source)));
    } else {
#pragma unroll
      for (int i = 0; i < kBands; ++i) {
        if (!has_data(i)) continue;
        if constexpr (Wire::kPack == 16) value.band[i] = load128(address + offset + i * Wire::kBand, policy...);
        else value.band[i].low = load64(address + offset + i * Wire::kBand);
      }
    }
  }

  // Reads all the cells again until every flag is right, so that the last to arrive costs one load.
  template <int kCount>
  OX_INLINE void poll(Values<kCount>& words, const u64 (&address)[kCount], int first, u32 cells) const {
    // Words that are not polled get the right flag meanwhile, so the check needs no cases.
#pragma unroll
    for (int s = 0; s < kCount; ++s)
#pragma unroll
      for (Word128& word : words.value[s].band) word = Wire::encode(word, flag(), item.lane);
    const auto wrong_in = [&](int s) {
      u32 wrong = 0;
#pragma unroll
      for (const Word128& word : words.value[s].band) wrong |= Wire::wrong_flag(word, flag());
      return Wire::holds_flag(item.lane) ? wrong : 0;
    };
    Stopwatch stopwatch;
    for (SpinTimeout timeout(launch.wait);;) {
      if (Wire::kNeedsWholeLines) __syncwarp();
#pragma unroll
      for (int s = 0; s < kCount; ++s)
#pragma unroll
        for (int i = 0; i < kBands; ++i)
          if ((cells >> s & 1) & on_wire(i)) words.value[s].band[i] = load128(address[s] + wire_offset + i * kWireBand);
      u32 wrong = 0;
#pragma unroll
      for (int s = 0; s < kCount; ++s) wrong |= wrong_in(s);
      if (!__any_sync(kAllLanes, wrong != 0)) break;
      stopwatch.charge(item);
      if (!timeout.is_due()) continue;
      int late = 0;
#pragma unroll
      for (int s = 1; s < kCount; ++s) late = __any_sync(kAllLanes, wrong_in(s) != 0) ? s : late;
      const u32 peer = __shfl_sync(kAllLanes, item.source_peer, first + late);
      if (__any_sync(kAllLanes, timeout.has_expired(kNoData, peer, item.tick))) give_up(launch.wait);
    }
#pragma unroll
    for (int s = 0; s < kCount; ++s)
#pragma unroll
      for (Word128& word : words.value[s].band) word = Wire::decode(word);
  }

  // Waits until the sinks' FIFOs hold nothing of an earlier call.
  OX_INLINE void await_credit() const {
    Stopwatch stopwatch;
    for (SpinTimeout timeout(launch.wait); __any_sync(kAllLanes, item.credit.low < item.credit.high); stopwatch.charge(item)) {
      const bool is_full = item.credit.low < item.credit.high;
      if (is_full) item.credit.low = load64(item.credit_address);
      if (__any_sync(kAllLanes, is_full && timeout.expires(kNoRoom, item.sink_peer, item.tick))) give_up(launch.wait);
    }
  }
};

// Does a work item's regular bands, up to `kBands` at a time.
template <class Wire, class Op, class Shape, u32 kBands> OX_INLINE void run_strips(const Launch& launch, WorkItem& item) {
  const u32 bands = ::min(item.bands, kBands);
  for (u32 band = item.number * bands; band * Wire::kBand < item.regular; band += item.warps * bands) {
    const Strip<Wire, Op, kBands, false> strip(launch, item, band, ::min(item.regular, (band + bands) * Wire::kBand));
    strip.store(Shape::reduce(strip));
  }
}

// Does a work item's regular bands several at a time, unless the shape's loads fill the registers anyway.
template <class Wire, class Op, class Shape> OX_INLINE bool run_in_bulk(const Launch& launch, WorkItem& item) {
  // Scaling needs registers of its own.
  constexpr u32 kLoads = Op::kScales || Op::kAverages ? LL::kLoadsInFlight : Wire::kLoadsInFlight;
  constexpr u32 kBands = kLoads / (Shape::kSources + !Shape::kSources);
  if constexpr (kBands > 1) run_strips<Wire, Op, Shape, kBands>(launch, item);
  return kBands > 1;
}

// All shapes share the loops over single bands, which shortens compilation.
template <class Kernel> OX_INLINE void run_bands(const Launch& launch, WorkItem& item) {
  using Wire = typename Kernel::Wire;
  using Op = typename Kernel::Op;
  if (item.bands == 1 || !Kernel::bulk(launch, item)) {
    for (u32 band = item.number; band * Wire::kBand < item.regular; band += item.warps) {
      const Strip<Wire, Op, 1, false> strip(launch, item, band, item.regular);
      strip.store(Kernel::reduce(item.shape, strip));
    }
  }
  if (item.regular == item.length) return;
  for (u32 band = item.regular / Wire::kBand + item.number; band * Wire::kBand < item.length; band += item.warps) {
    const Strip<Wire, Op, 1, true> strip(launch, item, band, item.length);
    strip.store(Kernel::reduce(item.shape, strip));
  }
}
