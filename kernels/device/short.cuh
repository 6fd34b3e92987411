// A short LL call, with one slice for each block and aligned buffers. Each thread takes one word of the
// slice through all of the rank's tasks, a round at a time. The links see what `Block` would do.
//
// Such a call is all latency, of which fetching and issuing instructions is a large part. So all rounds
// run in one short loop, which skips the upper slots if no round has any. Addresses are worked out
// while loads are on their way, and accesses have predicates in place of branches. A warp without words
// polls for no data, so it runs ahead and fetches the code for the others. If it has no other work, it
// starts before they have their addresses, and then exits.

// One source or sink of a round, in this block's slice. An absent one has no length. The stride leads from
// one thread's word to the next's.
struct __align__(16) Slot { u64 address; u32 length, stride; };

constexpr u32 kRoundInboxes = (1 << kRoundOperands) - 1, kRoundOutboxes = kRoundInboxes << kRoundOperands;

OX_INLINE void store64_to_shared_if(u32 condition, u32 address, u64 value) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0;\n@p st.shared.u64 [%1], %2; }" :: "r"(condition), "r"(address), "l"(value) : "memory");
}

// A thread's words of a round's first `kWidth` sources, or sinks.
template <u32 kWidth> struct Words {
  u64 addresses[kWidth];
  // A bit for each that exists and is in a cell, or in a buffer.
  u32 cells, buffers;

  // A thread that `is_dry` has none, and may read the slots before they are written.
  OX_INLINE Words(const Slot* slots, u32 are_cells, bool is_dry) {
    const u32 offset = is_dry ? ~0u : threadIdx.x * LL::kPack;
    u32 present = 0;
#pragma unroll
    for (u32 s = 0; s < kWidth; ++s) {
      const Slot slot = slots[s];
      addresses[s] = slot.address + u64(threadIdx.x) * slot.stride;
      if (offset < slot.length) present |= 1 << s;
    }
    cells = present & are_cells, buffers = present & ~are_cells;
  }
};

// Which of each round's slots are cells, and its shape.
__shared__ u32 round_words[kMaxThreads / (2 * kRoundOperands)];

// If it `kKeeps` its results for an epilogue, they go to a `tile` in shared memory, class by class, and
// the block may have more threads than words.
template <class Kernel, bool kKeeps = false> class ShortBlock {
  static constexpr u32 kSlots = 2 * kRoundOperands;

 public:
  OX_INLINE ShortBlock(const ShortLaunch& launch, Slot* slots, u32 tile = 0)
      : launch(launch), slots(slots), tile(tile), block(launch.first_block + blockIdx.x), lane(threadIdx.x % kWarp),
        state(launch.wait.states + block * sizeof(BlockState)), signals(block * sizeof(Signals)),
        route(lane < launch.ranks ? load128(launch.routes + lane * sizeof(Route)) : Word128{}) {}

  OX_INLINE void run_rounds() {
    place();
    if (launch.rounds.width <= kRoundOperands / 2) run_rounds<kRoundOperands / 2>();
    else run_rounds<kRoundOperands>();
    if (is_dry) asm volatile("exit;");
  }

  // This follows a barrier, and `wipe_if_due` follows this. All remaining threads call each together.
  OX_INLINE void leave() const {
    const u64 end = status.low + launch.ticks;
    if (threadIdx.x < kWarp) {
      if (launch.rounds.needs_progress >> lane & 1) store64(route.high + signals + kSignalsProgress, end);
      if (fills()) store64(route.low + signals + kSignalsEmptyAt, end);
    }
    if (threadIdx.x == threads - 1) {
      store128(state + kStateTicks, {end, call_hash() * kHistoryFactor});
      store64(state + kStateLlSlices, counts.low + 1);
    }
#ifdef OX_NETWORK
    if (threadIdx.x == 0) store64(state + kStateNextSlot, remotes.fifo_slots().first + launch.network.slots);
    remotes.close(end);
#endif
  }

  OX_INLINE bool is_wipe_due() const { return counts.low + 1 - counts.high >= kWipeInterval; }
  OX_INLINE void wipe_if_due() const {
    if (is_wipe_due() && !wipe_flags(launch, block, threads, launch.ticks, counts.low + 1)) give_up(launch.wait);
  }

 private:
  const ShortLaunch& launch;
  Slot* const slots;
  const u32 tile, block, lane;
  const u64 state, signals;
  // The links with the rank that has this lane's number.
  const Word128 route;
  // The counters when the call began: ticks and history, then LL's.
  Word128 status, counts;
#ifdef OX_NETWORK
  ShortRemotes remotes{launch, block, route.low + signals};
  const u32 threads = blockDim.x;
#else
  // Those that stay to the end.
  const u32 threads = kKeeps ? blockDim.x : launch.busy_threads;
#endif
  // Whether the warp makes a dry run, which has no slots and waits for nothing.
  const bool is_dry = !kKeeps && threadIdx.x >= threads;

  OX_INLINE RoundOperand operand(u32 slot) const { return round_operand(launch.rounds.operands, slot); }
  static OX_INLINE u32 peer_of(RoundOperand operand) { return operand.target / 4; }
#ifdef OX_NETWORK
  OX_INLINE bool is_remote(RoundOperand operand) const { return launch.remotes.peers >> peer_of(operand) & operand.exists; }
#endif
  // A dry run's rounds have cells on both sides, and the first shape.
  OX_INLINE u32 round_at(u32 first) const { return is_dry ? kRoundInboxes | kRoundOutboxes : round_words[first / kSlots]; }
  OX_INLINE bool fills() const { return launch.rounds.fills >> lane & 1; }
  OX_INLINE u64 call_hash() const { return status.high + launch.signature; }

  OX_INLINE void place() const {
    const u32 repeat = blockIdx.x < launch.pieces ? 0 : blockIdx.x / launch.pieces;
    const u32 within_run = (blockIdx.x - repeat * launch.pieces) * launch.slice_bytes;
    if (const u32 slot = threadIdx.x; slot - lane < launch.rounds.slots) {
      const RoundOperand own = operand(::min(slot, launch.rounds.slots - 1));
      const u64 inbox = __shfl_sync(kAllLanes, route.low, peer_of(own)), outbox = __shfl_sync(kAllLanes, route.high, peer_of(own));
      const u64 position = repeat * launch.period_bytes + own.class_index * launch.run_bytes + within_run;
      const u64 cell = launch.fifos + block * launch.fifo_bytes + u64(own.index) * launch.cell_bytes;
      const u64 in_buffer = own.index * launch.share_bytes + position;
      const u32 place = own.target % 4;
      const u64 output = kKeeps ? tile + own.class_index * launch.slice_bytes : launch.output + in_buffer;
      const u64 address = place >= kInbox ? (place == kInbox ? inbox : outbox) + cell : place == kInput ? launch.input + in_buffer : output;
      const u32 length = ::min(::min(launch.run_bytes - within_run, launch.share_bytes - position), u64(launch.slice_bytes));
      const u32 stride = place >= kInbox ? sizeof(Word128) : LL::kPack;
      if (slot < launch.rounds.slots) slots[slot] = {address, own.exists && position < launch.share_bytes ? length : 0, stride};
#ifdef OX_NETWORK
      // A network link's cells are plain bytes, as buffers are. The call's slots in its FIFOs are not known yet.
      if (slot < launch.rounds.slots && is_remote(own)) {
        const u64 fifos = load64(launch.routes + (launch.ranks + peer_of(own)) * sizeof(Route) + (place - kInbox) * sizeof(u64));
        slots[slot].address = fifos + u64(own.index) * launch.slice_bytes, slots[slot].stride = LL::kPack;
      }
#endif
      if (slot % kSlots == 0) round_words[slot / kSlots] = own.round;
    }
    // With an epilogue the plain barrier saves registers.
    if (kKeeps) __syncthreads();
    else if (!is_dry) asm volatile("bar.sync 1, %0;" :: "r"(threads) : "memory");
  }

  template <u32 kWidth> OX_INLINE void run_rounds() {
    u32 round = round_at(0);
    u64 values[kWidth];
#ifdef OX_NETWORK
    const bool is_remote_slot = threadIdx.x < launch.rounds.slots && is_remote(operand(threadIdx.x));
#else
    Words<kWidth> sources(slots, round, is_dry), sinks(slots + kRoundOperands, round >> kRoundOperands, is_dry);
#endif
    if (!is_dry) await_previous_kernel();
    if (!is_dry && launch.admits_next == kAtEntry) admit_next_kernel();
    status = load128(state + kStateTicks), counts = load128(state + kStateLlSlices);
    const bool follows_failure = load64(state + kStateFailed) != 0;
    Word128 credit = !is_dry && fills() ? load128(route.low + signals + kSignalsProgress) : Word128{};
#ifdef OX_NETWORK
    const bool is_open = remotes.open(load64(state + kStateNextSlot), follows_failure);
    if (is_remote_slot) slots[threadIdx.x].address += remotes.fifo_slots().frames_at();
    if (!__syncthreads_and(is_open)) give_up(launch.wait);
    Words<kWidth> sources(slots, round, is_dry), sinks(slots + kRoundOperands, round >> kRoundOperands, is_dry);
#else
    load_buffers(values, sources);
#endif
    if (kKeeps && threadIdx.x - lane > launch.busy_threads) return;
    const u64 flags = LL::flag(counts.low, call_hash());
#pragma unroll 1
    for (u32 first = 0;;) {
#ifdef OX_NETWORK
      remotes.await(first / kSlots, status.low, call_hash());
      load_buffers(values, sources);
#endif
      if (round & kRoundInboxes) poll(values, sources, first, flags);
      if (const u32 shape = round >> kRoundShapeShift; shape != kRoundOfCopies) {
        const auto packs = round_sources<typename Kernel::Op, kWidth>(round, launch.scalar, [&](int s) { return Word128{values[s], 0}; });
        const u64 result = Kernel::reduce(shape, packs).band[0].low;
#pragma unroll
        for (u64& value : values) value = result;
      }
      if (follows_failure) give_up(launch.wait);
      if (round & kRoundOutboxes) await_credit(credit, first);
      store(values, sinks, round, flags);
#ifdef OX_NETWORK
      remotes.announce(first / kSlots, status.low, call_hash());
#endif
      if ((first += kSlots) >= launch.rounds.slots) return;
      round = round_at(first), sources = Words<kWidth>(slots + first, round, is_dry);
#ifndef OX_NETWORK
      load_buffers(values, sources);
#endif
      sinks = Words<kWidth>(slots + first + kRoundOperands, round >> kRoundOperands, is_dry);
    }
  }

  template <u32 kWidth> static OX_INLINE void load_buffers(u64 (&values)[kWidth], const Words<kWidth>& sources) {
#pragma unroll
    for (u32 s = 0; s < kWidth; ++s) values[s] = sources.buffers >> s & 1 ? load64(sources.addresses[s]) : 0;
  }

  template <u32 kWidth> OX_INLINE void poll(u64 (&values)[kWidth], const Words<kWidth>& sources, u32 first, u64 flags) const {
    Word128 words[kWidth];
#pragma unroll
    for (Word128& word : words) word = flagged(0, flags);
    for (SpinTimeout timeout(launch.wait);;) {
#pragma unroll
      for (u32 s = 0; s < kWidth; ++s)
        if (sources.cells >> s & 1) words[s] = load128(sources.addresses[s]);
      u32 wrong = 0;
#pragma unroll
      for (const Word128& word : words) wrong |= wrong_flags(word, flags);
      if (!__any_sync(kAllLanes, wrong != 0)) break;
      if (!timeout.is_due()) continue;
      u32 late = 0;
#pragma unroll
      for (u32 s = 1; s < kWidth; ++s) late = __any_sync(kAllLanes, !has_flags(words[s], flags)) ? s : late;
      const RoundOperand source = operand(first + late);
      if (__any_sync(kAllLanes, timeout.has_expired(kNoData, peer_of(source), source.depth))) give_up(launch.wait);
    }
#pragma unroll
    for (u32 s = 0; s < kWidth; ++s) values[s] |= unflagged(words[s]);
  }

  // Waits until our FIFOs hold nothing of an earlier call.
  OX_INLINE void await_credit(Word128& credit, u32 first) const {
    for (SpinTimeout timeout(launch.wait); __any_sync(kAllLanes, credit.low < credit.high);) {
      const bool is_full = credit.low < credit.high;
      if (is_full) credit.low = load64(route.low + signals + kSignalsProgress);
      if (!timeout.is_due()) continue;
      if (__any_sync(kAllLanes, is_full && timeout.has_expired(kNoRoom, lane, operand(first).depth))) give_up(launch.wait);
    }
  }

  template <u32 kWidth> static OX_INLINE void store(const u64 (&values)[kWidth], const Words<kWidth>& sinks, u32 round, u64 flags) {
    if (round & kRoundOutboxes) {
#pragma unroll
      for (u32 s = 0; s < kWidth; ++s) store128_if(sinks.cells & 1 << s, sinks.addresses[s], flagged(values[s], flags));
    }
#pragma unroll
    for (u32 s = 0; s < kWidth; ++s) {
      if (kKeeps) store64_to_shared_if(sinks.buffers & 1 << s, sinks.addresses[s], values[s]);
      else store64_if(sinks.buffers & 1 << s, sinks.addresses[s], values[s]);
    }
  }
};

#ifndef OX_NORM
extern "C" __global__ void __launch_bounds__(kMaxThreads, 1) oxccl_short(const __grid_constant__ ShortLaunch launch) {
  __shared__ Slot slots[kMaxThreads];
  ShortBlock<Kernel> block(launch, slots);
  block.run_rounds();
  __syncthreads();
  block.leave();
  block.wipe_if_due();
}
#endif
