// One block's network link with one peer, in a call. It carries plain bytes and a counter, whatever the
// protocol within the node, so nothing depends on the order in which bytes land.
//
// A call takes some slots of each FIFO, and puts its call hash into the first one's entry in `Signals::slot_hashes`.
// So short calls follow each other without waiting for a round trip.

// The route table's words that follow the routes: each rank's place on our node, then its states.
template <class AnyLaunch> OX_INLINE u64 word_after_routes(const AnyLaunch& launch, u32 index) {
  return load64(launch.routes + 2 * launch.ranks * sizeof(Route) + index * sizeof(u64));
}
template <class AnyLaunch> OX_INLINE u64 place_of(const AnyLaunch& launch, u32 rank) { return word_after_routes(launch, rank); }
template <class AnyLaunch> OX_INLINE u64 remote_states_of(const AnyLaunch& launch, u32 rank) { return word_after_routes(launch, launch.ranks + rank); }

// This load crosses PCIe, so it is issued early.
OX_INLINE u64 load_series(const WaitContext& wait) { return load64(wait.report + kReportSeries); }

// A call's slots in one block's FIFOs.
struct FifoSlots {
  const NetworkTiling& network;
  u32 block, first;

  // The first slot of a call, given the one that follows those of the call before.
  static OX_INLINE u32 first_from(const NetworkTiling& network, u32 next) { return next + network.slots <= kFifoSlots ? next : 0; }

  // Where in a link the call's frames start.
  OX_INLINE u64 frames_at() const { return network.fifos + u64(block * kFifoSlots + first) * network.slot_bytes; }

  // Where in the block's signals the call's hash lies.
  OX_INLINE u32 hash_at() const { return kSignalsSlotHashes + first * sizeof(u64); }
};

// It can take the place of a `Peer`, whose cells and signals it has in the same places. Until it is open it has
// only its state, the bases of its FIFOs and its signals, and the rest is 0. From then on `is_partner` cannot tell it from one.
struct RemotePeer {
  u64 state, mailbox, inbox, outbox, progress, signals_in;
  u32 posted, taken;

  // Gives the peer's progress at which earlier calls have left the `slots`.
  OX_INLINE u64 open(FifoSlots slots) {
    // No address depends on another load, so all are in flight together with those of the block's own state.
    const Word128 counts = load128(state + kRemotePosted), known = load128(state + kRemoteProgress);
    u64 empty_at = 0;
#pragma unroll
    for (u32 slot = 0; slot < kFifoSlots; slot += 2) {
      const Word128 words = load128(state + kRemoteSlotsEmptyAt + slot * sizeof(u64));
      if (slot - slots.first < slots.network.slots) empty_at = ::max(empty_at, words.low);
      if (slot + 1 - slots.first < slots.network.slots) empty_at = ::max(empty_at, words.high);
    }
    *this = {state, known.high, inbox + slots.frames_at(), outbox + slots.frames_at(), known.low, signals_in, u32(counts.low), u32(counts.high)};
    return empty_at;
  }

  // For a call that reads from the peer. One of several slots may need those whose credit the proxy holds.
  OX_INLINE void hasten_credit(FifoSlots slots, const WaitContext& wait, u32 peer) {
    if (slots.network.slots > 1) post(slots, {kSendHeld}, wait, peer, 0);
  }

  // Keeps what the next call needs. Slots that the call `has_filled` are empty once the peer has reached its `end`.
  OX_INLINE void close(FifoSlots slots, bool has_filled, u64 end) const {
    store128(state + kRemotePosted, {posted, taken});
    store64(state + kRemoteProgress, progress);
#pragma unroll 1
    for (u32 slot = 0; has_filled && slot < slots.network.slots; ++slot) store64(state + kRemoteSlotsEmptyAt + (slots.first + slot) * sizeof(u64), end);
  }

  // Waits until the peer has `reached` so far, and if it `checks`, compares the hash that came with the peer's data.
  // The counter is across PCIe, so it is read only if its last value is too low.
  OX_INLINE bool await(FifoSlots slots, u64 reached, bool checks, u64 call_hash, const WaitContext& wait, u32 cause, u32 peer, u32 tick) {
    // A mailbox drops the top bit.
    const u64 expected = call_hash << 1 >> 1;
    u64 hash = ~expected;
    SpinTimeout timeout(wait);
    while (progress < reached) {
      // Loading the hash beside each poll mostly saves a round trip.
      if (checks) hash = load64(signals_in + slots.hash_at());
      if ((progress = acquire64(signals_in + kSignalsProgress)) >= reached) break;
      if (timeout.expires(cause, peer, tick)) return false;
      timeout.back_off(gridDim.x * slots.network.peers);
    }
    if (!checks || hash == expected || load64(signals_in + slots.hash_at()) == expected) return true;
    timeout.fail(kWrongCall, peer, tick);
    return false;
  }

  // Has the proxy send so many `bytes` of the frames from `start` on, and then our progress, which has `reached` so far.
  // The call's first cells go with the `call_hash`. Unless the peer's call `is_waiting` for the progress, there are
  // no bytes. A barrier must precede this.
  OX_INLINE void announce(FifoSlots slots, u64 start, u64 bytes, bool is_waiting, bool is_first, u64 call_hash, u64 reached,
                          const WaitContext& wait, u32 peer, u32 tick) {
    // The peer has other slots to go on with.
    const u64 offset = !is_waiting && slots.network.slots == 1 ? kHold : slots.frames_at() + start;
    const u64 hash_offset = is_first ? slots.block * sizeof(Signals) + slots.hash_at() : 0;
    post(slots, {offset, bytes, 0, reached, hash_offset, call_hash}, wait, peer, tick);
  }

  OX_INLINE u32 load_sent() const { return load64(mailbox + kMailboxSent); }

  // Waits until the network has the first `count` ops, of which it is known to have `sent`.
  OX_INLINE bool await_sent(FifoSlots slots, u32 count, u32 sent, const WaitContext& wait, u32 peer, u32 tick) const {
    for (SpinTimeout timeout(wait); !covers(sent, count); sent = load_sent()) {
      if (timeout.expires(kNoRoom, peer, tick)) return false;
      timeout.back_off(gridDim.x * slots.network.peers);
    }
    return true;
  }

  // The `op`'s flag is the block's progress.
  OX_INLINE void post(FifoSlots slots, ProxyOp op, const WaitContext& wait, u32 peer, u32 tick) {
    MailboxWriter writer = {mailbox, posted, taken};
    op.flag_offset = slots.block * sizeof(Signals) + kSignalsProgress + slots.network.device_subset;
    writer.post(op, wait, peer, tick);
    posted = writer.posted, taken = writer.taken;
  }
};
