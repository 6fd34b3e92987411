// A short LL call, with one slice for each block and aligned buffers. Each thread takes one word of the
// slice through all of the rank's tasks, a round at a time. The links see what `Block` would do.
//
// Such a call is all latency, of which fetching code is a large part: processes that share a GPU each
// have their own copy. So all rounds run in one short loop.

// One source or sink of a round, in this block's slice. An absent one has no length.
struct __align__(16) Slot { u64 address; u32 length, round; };

constexpr u32 kRoundInboxes = (1 << kRoundOperands) - 1, kRoundOutboxes = kRoundInboxes << kRoundOperands;

// If it `kRelays`, the output is an epilogue's relay, and the block has more threads than words.
template <class Kernel, bool kRelays = false> class ShortBlock {
  static constexpr u32 kSlots = 2 * kRoundOperands;

 public:
  OX_INLINE ShortBlock(const ShortLaunch& launch, Slot* slots)
      : launch(launch), slots(slots), block(launch.first_block + blockIdx.x), lane(threadIdx.x % kWarp), offset(threadIdx.x * LL::kPack),
        route(lane < launch.ranks ? load128(launch.routes + lane * sizeof(Route)) : Word128{}) {}

  template <class Visit> OX_INLINE void run(Visit after_rounds) {
    const u64 state = launch.wait.states + block * sizeof(BlockState), signals = block * sizeof(Signals);
    const bool fills = launch.rounds.fills >> lane & 1;
    if (!kRelays) place();
    await_previous_kernel();
    const Word128 status = load128(state + kStateTicks), counts = load128(state + kStateLlSlices);
    const bool follows_failure = load64(state + kStateFailed) != 0;
    Word128 credit = fills ? load128(route.low + signals + kSignalsProgress) : Word128{};
    load_buffers(0);
    if (launch.admits_next == kAtEntry) admit_next_kernel();
    const u64 call_hash = status.high + launch.signature, flags = LL::flag(counts.low, call_hash);
    const bool has_words = !kRelays || offset - lane * LL::kPack < launch.slice_bytes;
#pragma unroll 1
    for (u32 first = 0; has_words && first < launch.rounds.slots; first += kSlots) {
      round = slots[first].round;
      if (round & kRoundInboxes) poll(first, flags);
      if (const u32 shape = round >> kRoundShapeShift; shape != kRoundOfCopies) {
        const auto sources = round_sources<typename Kernel::Op, kRoundOperands>(round, launch.scalar, [&](int s) { return Word128{values[s], 0}; });
        const u64 result = Kernel::reduce(shape, sources).row[0].low;
#pragma unroll
        for (u64& value : values) value = result;
      }
      if (follows_failure) give_up(launch.wait);
      if (round & kRoundOutboxes) await_credit(credit, route.low + signals, first);
      store(first + kRoundOperands, flags);
      if (first + kSlots < launch.rounds.slots) load_buffers(first + kSlots);
    }
    after_rounds();
    __syncthreads();
    const u64 end = status.low + launch.ticks, ll_slices = counts.low + 1;
    if (threadIdx.x < kWarp) {
      if (launch.rounds.needs_progress >> lane & 1) store64(route.high + signals + kSignalsProgress, end);
      if (fills) store64(route.low + signals + kSignalsEmptyAt, end);
    }
    if (threadIdx.x == blockDim.x - 1) {
      store128(state + kStateTicks, {end, call_hash * kHistoryFactor});
      store64(state + kStateLlSlices, ll_slices);
    }
    if (ll_slices - counts.high >= kWipeInterval && !wipe_flags(launch, block, launch.ticks, ll_slices)) give_up(launch.wait);
  }

  // A block that relays calls this ahead of `run`.
  OX_INLINE void begin() const { place(); }

 private:
  const ShortLaunch& launch;
  Slot* const slots;
  const u32 block, lane, offset;
  // The links with the rank that has this lane's number.
  const Word128 route;
  u32 round;
  u64 values[kRoundOperands];

  OX_INLINE RoundOperand operand(u32 slot) const { return round_operand(launch.rounds.operands, slot); }
  static OX_INLINE u32 peer_of(RoundOperand operand) { return operand.target / 4; }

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
      const u64 address = place >= kInbox ? (place == kInbox ? inbox : outbox) + cell : (place == kInput ? launch.input : launch.output) + in_buffer;
      const u32 length = ::min(::min(launch.run_bytes - within_run, launch.share_bytes - position), u64(launch.slice_bytes));
      if (slot < launch.rounds.slots) slots[slot] = {address, own.exists && position < launch.share_bytes ? length : 0, own.round};
    }
    __syncthreads();
  }

  OX_INLINE void load_buffers(u32 first) {
#pragma unroll
    for (u32 s = 0; s < kRoundOperands; ++s) {
      const Slot slot = slots[first + s];
      values[s] = 0;
      if (offset < slot.length && !(slot.round >> s & 1)) values[s] = load64(slot.address + offset);
    }
  }

  OX_INLINE void poll(u32 first, u64 flags) {
    Word128 words[kRoundOperands];
    u64 addresses[kRoundOperands];
    u32 cells = 0;
#pragma unroll
    for (u32 s = 0; s < kRoundOperands; ++s) {
      const Slot slot = slots[first + s];
      addresses[s] = slot.address + 2 * offset, words[s] = flagged(0, flags);
      cells |= u32(offset < slot.length) << s & round;
    }
    for (SpinTimeout timeout(launch.wait);;) {
#pragma unroll
      for (u32 s = 0; s < kRoundOperands; ++s)
        if (cells >> s & 1) words[s] = load128(addresses[s]);
      u32 wrong = 0;
#pragma unroll
      for (const Word128& word : words) wrong |= wrong_flags(word, flags);
      if (!__any_sync(kAllLanes, wrong != 0)) break;
      if (!timeout.is_due()) continue;
      u32 late = 0;
#pragma unroll
      for (u32 s = 1; s < kRoundOperands; ++s) late = __any_sync(kAllLanes, !has_flags(words[s], flags)) ? s : late;
      const RoundOperand source = operand(first + late);
      if (__any_sync(kAllLanes, timeout.has_expired(kNoData, peer_of(source), source.depth))) give_up(launch.wait);
    }
#pragma unroll
    for (u32 s = 0; s < kRoundOperands; ++s) values[s] |= unflagged(words[s]);
  }

  // Waits until our FIFOs hold nothing of an earlier call.
  OX_INLINE void await_credit(Word128& credit, u64 signals_in, u32 first) const {
    for (SpinTimeout timeout(launch.wait); __any_sync(kAllLanes, credit.low < credit.high);) {
      const bool is_full = credit.low < credit.high;
      if (is_full) credit.low = load64(signals_in + kSignalsProgress);
      if (!timeout.is_due()) continue;
      if (__any_sync(kAllLanes, is_full && timeout.has_expired(kNoRoom, lane, operand(first).depth))) give_up(launch.wait);
    }
  }

  OX_INLINE void store(u32 first, u64 flags) const {
#pragma unroll
    for (u32 s = 0; s < kRoundOperands; ++s) {
      const Slot slot = slots[first + s];
      const bool is_cell = round >> kRoundOperands >> s & 1;
      if ((offset < slot.length) & is_cell) store128(slot.address + 2 * offset, flagged(values[s], flags));
      // Ones alone would be a vacant word of the relay. With one bit less they are NaNs still.
      if ((offset < slot.length) & !is_cell) store64(slot.address + offset, kRelays ? ::min(values[s], ~1ull) : values[s]);
    }
  }
};

#ifndef OX_NORM
extern "C" __global__ void __launch_bounds__(kMaxThreads, 1) oxccl_short(const __grid_constant__ ShortLaunch launch) {
  __shared__ Slot slots[kMaxThreads];
  ShortBlock<Kernel>(launch, slots).run([] {});
}
#endif
