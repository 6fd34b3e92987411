// One warp's part of one task: load the sources, reduce, store to the sinks.

// Lane i holds source i and sink i. The masks have a bit for each.
struct Job {
  u64 source, sink, scalar, flag;
  // Bytes until the caller's buffer ends, if that is before the slice does.
  u32 source_room, sink_room;
  u32 source_peer;
  u32 staged_sources, input_sources, staged_sinks, sinks;
  u32 length, lane, tick;
  bool completes;
};

// A lane's packs in `kRows` rows.
template <class Op, int kRows> struct Packs {
  Word128 row[kRows];

  OX_INLINE Packs operator+(const Packs& other) const {
    Packs result;
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      result.row[i] = {Op::combine(row[i].low, other.row[i].low), Op::combine(row[i].high, other.row[i].high)};
    return result;
  }
};

// Rows `first`, `first + stride`, ... of a job, as far as byte `end`, with all loads in flight at once.
// Only a ragged batch may meet unaligned buffers and partial packs.
template <class Wire, class Op, int kRows, bool kRagged> struct Batch {
  using Value = Packs<Op, kRows>;
  template <int kCount> struct Values {
    Value value[kCount];
    OX_INLINE const Value& operator[](int i) const { return value[i]; }
  };

  const Launch& launch;
  const Job& job;
  u32 first, stride, end;

  OX_INLINE u32 row(int i) const { return first + i * stride; }
  OX_INLINE u32 offset(int i) const { return row(i) * Wire::kRow + Wire::data_offset(job.lane); }
  OX_INLINE u32 wire_offset(int i) const { return row(i) * kWireRow + job.lane * 16; }
  OX_INLINE bool on_wire(int i) const { return row(i) * Wire::kRow + Wire::guard_offset(job.lane) < end; }
  OX_INLINE int ragged_bytes(u32 room) const {
    return offset(0) < room ? ::min(room - offset(0), Wire::kPack) : 0;
  }

  OX_INLINE Value zeros() const { return {}; }

  // Sources kFirst to kFirst + kCount - 1.
  template <int kFirst, int kCount> OX_INLINE Values<kCount> load() const {
    Values<kCount> values = {};
    u64 address[kCount];
#pragma unroll
    for (int s = 0; s < kCount; ++s) address[s] = __shfl_sync(kAllLanes, job.source, kFirst + s);
    const u32 cells = Wire::kFlagged ? job.staged_sources >> kFirst & ((1u << kCount) - 1) : 0;
#pragma unroll
    for (int s = 0; s < kCount; ++s)
      if (!(cells >> s & 1)) load_plain(values.value[s], address[s], kFirst + s);
    if (cells != 0) poll<kFirst>(values, address, cells);
    if constexpr (Op::kScales) {
#pragma unroll
      for (int s = 0; s < kCount; ++s) {
        const u64 scalar = __shfl_sync(kAllLanes, job.scalar, kFirst + s);
        if (job.input_sources >> (kFirst + s) & 1) {
#pragma unroll
          for (Word128& pack : values.value[s].row) pack = {Op::scale(pack.low, scalar), Op::scale(pack.high, scalar)};
        }
      }
    }
    return values;
  }

  OX_INLINE void load_plain(Value& value, u64 address, int source) const {
    if constexpr (kRagged) {
      value.row[0] = load_ragged(address + offset(0), ragged_bytes(__shfl_sync(kAllLanes, job.source_room, source)));
    } else {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        if (offset(i) >= end) continue;
        if constexpr (Wire::kPack == 16) value.row[i] = load128(address + offset(i));
        else value.row[i].low = load64(address + offset(i));
      }
    }
  }

  // Reads all the cells again until every flag is right, so that the last to arrive costs one load.
  template <int kFirst, int kCount>
  OX_INLINE void poll(Values<kCount>& values, const u64 (&address)[kCount], u32 cells) const {
    for (Patience patience(launch.watch);;) {
      __syncwarp();
#pragma unroll
      for (int s = 0; s < kCount; ++s)
#pragma unroll
        for (int i = 0; i < kRows; ++i)
          if ((cells >> s & 1) && on_wire(i)) values.value[s].row[i] = load128(address[s] + wire_offset(i));
      u32 late = 0;
#pragma unroll
      for (int s = 0; s < kCount; ++s)
#pragma unroll
        for (int i = 0; i < kRows; ++i)
          late |= u32(on_wire(i) & !Wire::is_ready(values.value[s].row[i], job.flag, job.lane)) << s;
      late &= cells;
      const u32 waiting = __ballot_sync(kAllLanes, late != 0);
      if (waiting == 0) break;
      const u32 source = kFirst + __ffs(__shfl_sync(kAllLanes, late, __ffs(waiting) - 1)) - 1;
      const u32 peer = __shfl_sync(kAllLanes, job.source_peer, source);
      if (__any_sync(kAllLanes, patience.runs_out(kNoData, peer, job.tick))) {
        store64(launch.states + blockIdx.x * sizeof(BlockState) + kStateFailed, 1);
        asm volatile("exit;");
      }
    }
#pragma unroll
    for (int s = 0; s < kCount; ++s)
#pragma unroll
      for (Word128& pack : values.value[s].row)
        if (cells >> s & 1) pack = Wire::decode(pack);
  }

  OX_INLINE void store(Value value) const {
    if constexpr (Op::kCompletes) {
      if (job.completes) {
#pragma unroll
        for (Word128& pack : value.row) {
          pack.low = Op::complete(pack.low, launch.ranks);
          if (Wire::kPack == 16) pack.high = Op::complete(pack.high, launch.ranks);
        }
      }
    }
    constexpr int kSinksAtOnce = kRagged || kRows > 2 ? 1 : 4;
#pragma unroll 1
    for (u32 next = 0; next < kWarp && job.sinks >> next != 0; next += kSinksAtOnce) {
      u64 address[kSinksAtOnce];
#pragma unroll
      for (int s = 0; s < kSinksAtOnce; ++s) address[s] = __shfl_sync(kAllLanes, job.sink, next + s);
#pragma unroll
      for (int s = 0; s < kSinksAtOnce; ++s) {
        if (Wire::kFlagged && job.staged_sinks >> (next + s) & 1) store_flagged(value, address[s]);
        else if (job.sinks >> (next + s) & 1) store_plain(value, address[s], next + s);
      }
    }
  }

  OX_INLINE void store_flagged(const Value& value, u64 address) const {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const Word128 word = Wire::encode(value.row[i], job.flag, job.lane);
      if (!Wire::kFlagsWrap) __syncwarp();
      if (on_wire(i)) store128(address + wire_offset(i), word);
    }
  }

  OX_INLINE void store_plain(const Value& value, u64 address, int sink) const {
    if constexpr (kRagged) {
      store_ragged(address + offset(0), ragged_bytes(__shfl_sync(kAllLanes, job.sink_room, sink)), value.row[0]);
    } else {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        if (offset(i) >= end) continue;
        if constexpr (Wire::kPack == 16) store128(address + offset(i), value.row[i]);
        else store64(address + offset(i), value.row[i].low);
      }
    }
  }
};

// Rows `first`, `first + stride`, ... of a job. Up to byte `regular` they are aligned and whole.
struct Rows {
  const Launch& launch;
  const Job& job;
  u32 first, stride, regular;
};

template <class Wire, class Op, class Shape> OX_INLINE void run_rows(const Rows& rows) {
  auto [launch, job, row, stride, regular] = rows;
  constexpr int kRows = Shape::kSources >= kLoadsInFlight ? 1 : kLoadsInFlight / (Shape::kSources + !Shape::kSources);
  if constexpr (kRows > 1) {
    for (; (row + stride) * Wire::kRow < regular; row += kRows * stride) {
      const Batch<Wire, Op, kRows, false> batch{launch, job, row, stride, regular};
      batch.store(Shape::reduce(batch));
    }
  }
  for (; row * Wire::kRow < regular; row += stride) {
    const Batch<Wire, Op, 1, false> batch{launch, job, row, stride, regular};
    batch.store(Shape::reduce(batch));
  }
  if (regular == job.length) return;
  // The last batch may have stepped past the first ragged row.
  const u32 first_ragged = regular / Wire::kRow;
  for (row = first_ragged + ((row - first_ragged) & (stride - 1)); row * Wire::kRow < job.length; row += stride) {
    const Batch<Wire, Op, 1, true> batch{launch, job, row, stride, job.length};
    batch.store(Shape::reduce(batch));
  }
}
