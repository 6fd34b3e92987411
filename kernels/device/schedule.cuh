// One block's part of a call: enter, run the ticks, and leave the links ready for the next.
//
// A short call is mostly latency. So each warp works out its next item before it waits, the first
// one while the previous kernel still runs, and the counters load alongside the first data.
//
// The call hash covers this call and the block's earlier ones. A receiver uses data only if the
// sender's hash equals its own. The hash is part of the flags, comes ahead of Simple's progress, or is
// compared in a direct call's handshake.

// One rank's addresses and scalar. The first four fields follow the order of an operand's places.
struct Peer { u64 input, output, inbox, outbox, scalar, signals_in, signals_out; };
#ifdef OX_NETWORK
static_assert(sizeof(RemotePeer) == sizeof(Peer));
#endif

// Clears one block's LL FIFOs, once they are empty. Otherwise a word that short calls never rewrite
// would match again when the count wraps. All of the block's remaining `threads` call it together.
template <class AnyLaunch> OX_INLINE bool wipe_flags(const AnyLaunch& launch, u32 block, u32 threads, u32 tick, u64 ll_slices) {
  bool empty = true;
  __syncthreads();
#pragma unroll 1
  for (u32 peer = threadIdx.x; peer < members(launch); peer += threads) {
    const u64 signals = load64(launch.routes + rank_of(launch.wait, peer) * sizeof(Route)) + block * sizeof(Signals);
    for (SpinTimeout timeout(launch.wait); empty && load64(signals + kSignalsProgress) < load64(signals + kSignalsEmptyAt);)
      empty = !timeout.expires(kNoRoom, peer, tick);
  }
  if (!__syncthreads_and(empty)) return false;
#pragma unroll 1
  for (u32 peer = 0; peer < members(launch); ++peer) {
    const Word128 route = load128(launch.routes + rank_of(launch.wait, peer) * sizeof(Route));
#ifdef OX_NETWORK
    // A network link has no flags.
    if (place_of(launch, rank_of(launch.wait, peer)) == kElsewhere) continue;
#endif
    const u64 fifo = route.high + launch.fifos + block * launch.fifo_bytes;
#pragma unroll 1
    for (u64 at = threadIdx.x * 16; at < launch.fifo_bytes; at += threads * 16) store128(fifo + at, {});
  }
  if (threadIdx.x == 0) store64(launch.wait.states + block * sizeof(BlockState) + kStateLlWiped, ll_slices);
  return true;
}

// A call's *logical blocks* run on consecutive blocks of the links, from `first_block`. A launch of one call
// has a thread block for each logical block, and one of a list of calls has one for each block of the links.
template <class Kernel, bool kListed = false> class Block {
  using Wire = typename Kernel::Wire;

 public:
  // Runs this thread block's logical blocks of a call. A long direct call has more thread blocks than it may
  // hold while it waits: if its peers are late, the upper ones leave, and the lower ones run theirs too.
  // It says whether the call was vetoed.
  static OX_INLINE bool run_alone(const Launch& launch, u8* shared) {
    for (u32 logical_block = blockIdx.x;; logical_block += launch.tiling.waiting_blocks)
      if (Block block(launch, shared, logical_block); !block.run()) return block.tiling != &launch.tiling;
  }

  // Runs this thread block's logical block of one call in a list.
  static OX_INLINE void run_listed(const Launch& launch, u8* shared) { Block(launch, shared, blockIdx.x - launch.first_block).run(); }

 private:
  OX_INLINE Block(const Launch& launch, u8* shared, u32 logical_block)
      : launch(launch), logical_block(logical_block), tiling(&launch.tiling), state(launch.wait.states + link_block() * sizeof(BlockState)),
        peers((Peer*)shared), table_copy(shared + (members(launch) * sizeof(Peer) + 15) / 16 * 16) {}

  // Says whether another thread block has left its logical block to this one.
  OX_INLINE bool run() {
    find_peers();
    Outcome outcome;
    do {
      fetch_table();
      outcome = run_ticks();
    } while (Kernel::kDirect && outcome == kVetoed);
    if (Kernel::kDirect && outcome == kHandedOver) return false;
    if (outcome != kDone || !leave()) give_up(launch.wait, Kernel::kDirect && !follows_failure);
    return Kernel::kDirect && !kListed && takes_over && logical_block + launch.tiling.waiting_blocks < gridDim.x && !has_failed(state);
  }

  enum Outcome { kDone, kVetoed, kHandedOver, kFailed };
  static constexpr bool kSendsCallHash = !Wire::kFlagged && !Kernel::kDirect;

  const Launch& launch;
  const u32 logical_block;
  const Tiling* tiling;
  const u64 state;
  Peer* const peers;
  u8* const table_copy;
  bool entered = false, takes_over = logical_block != blockIdx.x;
  u32 follows_failure = 0;
  // The counters when the call began: ticks and history, then LL's or the handshakes'.
  Word128 status, counts;
#ifdef OX_TRACE
  Log log{launch.events};
#endif
#ifdef OX_NETWORK
  // The address of a network link's cells is known only after entry, as that of a peer's buffer is.
  static constexpr bool kBindsLate = true;
  u32 first_slot = 0;

  OX_INLINE bool has_remotes() const { return launch.network.peers != 0; }
  // A veto changes `tiling` before the other table is fetched.
  OX_INLINE NetworkLinks remotes(const Tiling& fetched) const {
    const u8* table = Kernel::table_fits(launch) ? table_copy : (const u8*)fetched.table;
    return {launch, fetched, table, (RemotePeer*)peers, {launch.network, link_block(), first_slot}, ticks(), call_hash()};
  }
  OX_INLINE void announce_to_remotes(u32 progress) const {
    if (!has_remotes()) return;
    const auto piece_bytes = [&](u32 slice) { return ::min(launch.run_bytes - stretch_of({}, slice).within_run, u64(tiling->slice_bytes)); };
    remotes(*tiling).announce(progress, tiling->slices - (stretch_of({}, tiling->slices - 1).position >= launch.share_bytes), piece_bytes);
  }
  // Only the threads that look after a remote peer need it.
  OX_INLINE u64 series() const { return threadIdx.x + launch.network.peers >= blockDim.x ? load_series(launch.wait) : 0; }
  OX_INLINE bool await_sent(u64 series) const { return !has_remotes() || remotes(*tiling).await_sent(series); }
  // Only the ranks of a node shake hands.
  OX_INLINE bool is_partner(u32 peer) const { return peer != launch.rank && peers[peer].signals_out != 0; }
#else
  static constexpr bool kBindsLate = Kernel::kDirect;

  OX_INLINE bool has_remotes() const { return false; }
  OX_INLINE void announce_to_remotes(u32) const {}
  OX_INLINE u64 series() const { return 0; }
  OX_INLINE bool await_sent(u64) const { return true; }
  OX_INLINE bool is_partner(u32 peer) const { return peer != launch.rank; }
#endif

  OX_INLINE u32 index() const { return Kernel::kDirect || kListed ? logical_block : blockIdx.x; }
  OX_INLINE u32 logical_blocks() const { return kListed ? launch.blocks : gridDim.x; }
  OX_INLINE u32 link_block() const { return kListed ? blockIdx.x : launch.first_block + index(); }
  OX_INLINE u64 ticks() const { return status.low; }
  OX_INLINE u64 call_hash() const { return status.high + launch.signature; }
  OX_INLINE const u8* table() const { return Kernel::table_fits(launch) ? table_copy : (const u8*)tiling->table; }
  OX_INLINE Neighbour neighbour(u32 peer) const { return ((const Neighbour*)table())[peer]; }
  OX_INLINE Task task_at(u32 index) const { return ((const Task*)(table() + tiling->tasks_at))[index]; }
  OX_INLINE const Operand* operands_of(Task task) const { return (const Operand*)(table() + tiling->operands_at) + task.operands; }

  // The tasks that have a slice in the tick before `next_tick`.
  struct Tasks { u32 first, count; };
  OX_INLINE Tasks tasks_before(u32 next_tick) const {
    const u32* starts = (const u32*)(table() + tiling->starts_at);
    const u32 first = starts[::min(next_tick - ::min(next_tick, tiling->slices), tiling->end_depth)];
    return {first, starts[::min(next_tick, tiling->end_depth)] - first};
  }

  // Where in a share a task's class has one of this block's slices, which may be past the end.
  struct Stretch { u64 within_run, position; };
  OX_INLINE Stretch stretch_of(Task task, u32 slice) const {
    const u32 unit = slice * logical_blocks() + index(), repeat = unit < tiling->pieces ? 0 : unit / tiling->pieces;
    const u64 within_run = u64(unit - repeat * tiling->pieces) * tiling->slice_bytes;
    return {within_run, repeat * launch.period_bytes + task.class_index * launch.run_bytes + within_run};
  }
  OX_INLINE u32 length_of(Stretch stretch) const {
    return ::min(::min(launch.run_bytes - stretch.within_run, launch.share_bytes - stretch.position), u64(tiling->slice_bytes));
  }
  OX_INLINE u64 cell_offset(Operand operand, u32 slice) const {
    return u64((slice & (tiling->frames - 1)) * tiling->frame_cells + operand.index) * tiling->cell_bytes;
  }

  template <class Visit> OX_INLINE void for_my_peers(Visit visit) const {
#pragma unroll 1
    for (u32 peer = threadIdx.x; peer < members(launch); peer += blockDim.x) visit(peer);
  }

  // Where the rank in this `place` of our node sees one of our buffers. Another process has it mapped elsewhere.
  static OX_INLINE u64 seen_by(u32 place, u64 buffer, u64 views) {
    return buffer + (Kernel::kDirect && views != 0 ? load64(views + place * sizeof(u64)) : 0);
  }

  OX_INLINE u64 own_scalar() const {
    if (!Kernel::scales(launch) || launch.scalar_at == 0) return launch.scalar;
    await_previous_kernel();
    return launch.scalar * load_ragged(launch.scalar_at, launch.scalar_bytes).low;
  }

  // Until the handshake, each peer's entry holds the values that this rank will send it.
  OX_INLINE void find_peers() {
    const u64 fifo = launch.fifos + link_block() * launch.fifo_bytes, signals = link_block() * sizeof(Signals);
    // The block's last threads load the routes, while its first ones fetch the table.
#pragma unroll 1
    for (u32 peer = blockDim.x - 1 - threadIdx.x; peer < members(launch); peer += blockDim.x) {
      const u32 rank = rank_of(launch.wait, peer);
      const Word128 route = load128(launch.routes + rank * sizeof(Route));
#ifdef OX_NETWORK
      const Word128 fifos = load128(launch.routes + (launch.ranks + rank) * sizeof(Route));
      const u64 place = place_of(launch, rank), states = remote_states_of(launch, rank);
      if (place == kElsewhere) {
        peers[peer] = {states + link_block() * sizeof(RemoteState), 0, fifos.low, fifos.high, 0, route.low + signals, 0};
        continue;
      }
#else
      const u32 place = peer;
#endif
      const bool vetoes = Kernel::kDirect && peer != launch.rank && (launch.vetoes || is_stale(launch.stale_word));
      peers[peer] = {vetoes ? kVeto : seen_by(place, launch.input, launch.views[0]), seen_by(place, launch.output, launch.views[1]),
                     route.low + fifo, route.high + fifo, own_scalar(), route.low + signals, route.high + signals};
    }
  }

  OX_INLINE void fetch_table() {
#pragma unroll 1
    for (u32 at = threadIdx.x * 16; Kernel::table_fits(launch) && at < tiling->table_bytes; at += blockDim.x * 16)
      *(Word128*)(table_copy + at) = load128(tiling->table + at);
    __syncthreads();
  }

  OX_INLINE bool await_progress(u32 peer, u64 progress, u32 cause, u32 tick) const {
    const u64 address = peers[peer].signals_in + kSignalsProgress;
    // Flagged data needs no ordering from here, and a store cannot pass the branch on this load.
    for (SpinTimeout timeout(launch.wait); (Wire::kFlagged ? load64(address) : acquire64(address)) < progress;)
      if (timeout.expires(cause, peer, tick)) return false;
    return true;
  }

  // Frames change size from call to call, so a FIFO must be empty before a new call fills it.
  OX_INLINE bool await_empty_fifo(u32 peer, u32 tick) const {
    const Word128 credit = load128(peers[peer].signals_in + kSignalsProgress);
    return credit.low >= credit.high || await_progress(peer, credit.high, kNoRoom, tick);
  }

  // Whether the tick that comes before `progress` is the first to fill cells for `peer`.
  OX_INLINE bool call_hash_is_due(u32 peer, u32 progress) const {
    const Neighbour n = neighbour(peer);
    return kSendsCallHash && n.fills_to > 0 && ::min(progress, tiling->end_tick) == n.fills_from + 1;
  }

  OX_INLINE bool check_call_hash(u32 peer, u32 tick) const {
    const bool is_ours = load64(peers[peer].signals_in + kSignalsCallHash) == call_hash();
    if (!is_ours) SpinTimeout(launch.wait).fail(kWrongCall, peer, tick);
    return is_ours;
  }

  OX_INLINE void announce(u32 tick) const {
    for_my_peers([&](u32 peer) {
      if (!neighbour(peer).needs_progress) return;
      if (call_hash_is_due(peer, tick)) store64(peers[peer].signals_out + kSignalsCallHash, call_hash());
      // With flagged data, progress only frees cells, whose loads have returned before the last barrier.
      if (Wire::kFlagged) store64(peers[peer].signals_out + kSignalsProgress, ticks() + tick);
      else release64(peers[peer].signals_out + kSignalsProgress, ticks() + tick);
    });
  }

  OX_INLINE Outcome enter() {
    entered = true;
    await_previous_kernel();
    status = load128(state + kStateTicks);
    counts = load128(state + (Kernel::kDirect ? kStateHandshakes : kStateLlSlices));
    follows_failure = load64(state + kStateFailed);
#ifdef OX_NETWORK
    first_slot = FifoSlots::first_from(launch.network, load64(state + kStateNextSlot));
#endif
    if (Kernel::kDirect && !kListed && blockIdx.x >= launch.tiling.waiting_blocks && !all_blocks_run(launch.wait)) return kHandedOver;
    if (launch.admits_next == kAtEntry) admit_next_kernel();
    // After a failed call the counters differ between ranks, and only flagged protocols are then safe.
    // Another block of this call may set the word meanwhile, so the threads vote.
    if (!Wire::kFlagged && (Kernel::kDirect || !has_remotes()) && __syncthreads_or(follows_failure)) return kFailed;
    Outcome outcome = kDone;
    if constexpr (Kernel::kDirect) outcome = handshake(counts.low, counts.high);
#ifdef OX_NETWORK
    // A logical block that has been handed over is late already.
    const u32 turn = kListed || index() == blockIdx.x ? index() : 0;
    if (outcome != kFailed && has_remotes() && !__syncthreads_and(remotes(launch.tiling).open(follows_failure, turn))) return kFailed;
#endif
    return outcome;
  }

  // Takes back the buffers' addresses after a failure, since the caller may now free the buffers.
  OX_INLINE void withdraw(u64 handshakes) const {
    for_my_peers([&](u32 peer) {
      if (is_partner(peer)) store128(peers[peer].signals_out + handshake_offset(handshakes), flagged(kVeto, flags_of(handshakes)));
    });
  }

  // Whether all peers begin this handshake soon.
  OX_INLINE bool peers_arrive(u32 words, u64 flags) const {
    for (const u64 start = nanoseconds();;) {
      bool are_here = true;
      for_my_peers([&](u32 peer) { are_here &= !is_partner(peer) || has_flags(load128(peers[peer].signals_in + words), flags); });
      if (__syncthreads_and(are_here)) return true;
      if (__syncthreads_or(nanoseconds() - start > kLatePeerNs)) return false;
    }
  }

  // Swaps buffer addresses with every rank of the node. A peer's words also say that its earlier kernels have
  // ended, so its input is complete and our FIFOs to it are empty. One veto makes all those ranks stage.
  OX_INLINE Outcome handshake(u64 handshakes, u64 vetoes) {
    const u64 flags = flags_of(handshakes + 1);
    const u32 words = handshake_offset(handshakes);
    for_my_peers([&](u32 peer) {
      if (!is_partner(peer)) return;
      const Peer ours = peers[peer];
      send_handshake(ours.signals_out + words, flags, ours.input, ours.output, ours.scalar, call_hash());
    });
    if (const u32 lower = launch.tiling.waiting_blocks; !kListed && index() < lower && index() + lower < gridDim.x) {
      takes_over = !peers_arrive(words, flags);
      const u32 upper = index() + (threadIdx.x + 1) * lower;
      if (upper < gridDim.x) tell_block(launch.wait, upper, takes_over ? lower : gridDim.x);
    }
    bool met = true, vetoed = launch.vetoes;
    for_my_peers([&](u32 peer) {
      const u64 address = peers[peer].signals_in + words;
      for (SpinTimeout timeout(launch.wait); met && is_partner(peer);) {
        const Word128 input = load128(address), output = load128(address + 16);
        const Word128 scalar = load128(address + 32), their_hash = load128(address + 48);
        if (has_flags(input, flags) & has_flags(output, flags) & has_flags(scalar, flags) & has_flags(their_hash, flags)) {
          // The buffers of another call could be shorter than ours.
          met = unflagged(their_hash) == call_hash();
          if (!met) timeout.fail(kWrongCall, peer, 0);
          vetoed |= peers[peer].input == kVeto || unflagged(input) == kVeto;
          peers[peer].input = unflagged(input), peers[peer].output = unflagged(output);
          peers[peer].scalar = unflagged(scalar);
          break;
        }
        met = !timeout.expires(kNoEntry, peer, 0);
      }
    });
    const bool agreed = __syncthreads_and(met && !vetoed);
    if (!agreed && !__syncthreads_and(met)) {
      withdraw(handshakes);
      return kFailed;
    }
    if (launch.admits_next == kAfterHandshake) admit_next_kernel();
    if (threadIdx.x == 0) store128(state + kStateHandshakes, {handshakes + 1, vetoes + (!agreed && index() == 0)});
    if (agreed) return kDone;
    if (threadIdx.x == 0 && index() == 0) store64(launch.wait.report + kReportVetoes + link_block() * sizeof(u64), vetoes + 1);
    tiling = &launch.fallback;
    return kVetoed;
  }

  // Waits for all that must happen before a tick may touch data. All threads call it together.
  OX_INLINE Outcome admit(u32 tick) {
    const u32 slices = tiling->slices, frames = tiling->frames;
    if (tick == tiling->first_tick) {
      if (const Outcome outcome = entered ? kDone : enter(); outcome != kDone) return outcome;
      if (tick > 0 && slices > frames) announce(tick);
    }
    bool ready = true;
#ifdef OX_NETWORK
    if (has_remotes()) ready = remotes(*tiling).admit(tick);
    if (has_remotes() && !tiling->paced) return __syncthreads_and(ready) ? kDone : kFailed;
#endif
    if (!tiling->paced || (tick == 0 && !kSendsCallHash)) return kDone;
    for_my_peers([&](u32 peer) {
      const Neighbour n = neighbour(peer);
      const bool awaits = !Wire::kFlagged && n.awaits_to > 0 && n.awaits_from <= tick && tick < n.awaits_to + slices - 1;
      const bool refills = n.fills_to > 0 && slices > frames && n.fills_from + frames <= tick && tick < n.fills_to + slices - 1;
      const u32 data = awaits ? tick + 1 - n.lag : 0, room = refills ? tick + 1 + n.hold - frames : 0;
      if (awaits | refills) ready &= await_progress(peer, ticks() + ::max(data, room), data >= room ? kNoData : kNoRoom, tick);
      if (kSendsCallHash && n.fills_to > 0 && tick == tiling->first_tick) ready &= await_empty_fifo(peer, tick);
      if (kSendsCallHash && ready && awaits && tick == n.awaits_from) ready = check_call_hash(peer, tick);
    });
    return __syncthreads_and(ready) ? kDone : kFailed;
  }

  // Each tick's tasks are cut into as many items as keep the warps busy, and go to the warps in turn.
  // The rotation goes on from tick to tick, so that with flags an idle warp already polls for the next hop.
  OX_INLINE Outcome run_ticks() {
    const u32 warps = blockDim.x / kWarp;
    u32 next = threadIdx.x / kWarp;
    for (u32 tick = tiling->first_tick;; ++tick) {
      const Tasks tasks = tasks_before(tick + 1);
      const int idle = __clz(tasks.count - 1) - __clz(warps - 1);
      const u32 least = ::min(::max(idle, int(tiling->least_spread)), int(tiling->most_spread)), end = tasks.first + tasks.count;
      u32 task = tasks.first, spread = least;
      // Moves on to the task that has item `next`. A staged tick without flags ends with its slowest warp, so
      // there a task has more items the more sources it has. Direct tasks are dealt evenly, which is 5 to 7% faster for a ring.
      const auto seek = [&] {
        if (Wire::kFlagged || (Kernel::kDirect && tiling == &launch.tiling) || least == tiling->most_spread) {
          const u32 passed = ::min(next >> least, end - task);
          task += passed, next -= passed << least;
          return task < end;
        }
        for (; task < end; ++task, next -= 1 << spread) {
          spread = ::min(::max(least, tiling->least_spread + 32 - __clz(task_at(task).sources - 1)), tiling->most_spread);
          if (next >> spread == 0) return true;
        }
        return false;
      };
      bool admitted = false, is_dealt = seek();
      do {
        WorkItem item;
        Placed placed;
        bool has_work = is_dealt && place(item, placed, task_at(task), tick, next, spread);
        if (!kBindsLate && has_work) has_work = bind(item, placed);
        if (!admitted) {
          if (const Outcome outcome = admit(tick); outcome != kDone) return outcome;
          admitted = true;
        }
        if (kBindsLate && has_work) has_work = bind(item, placed);
#ifdef OX_TRACE
        const u64 start = nanoseconds();
#endif
        if (has_work) run_item(item);
#ifdef OX_TRACE
        if (has_work) log.add(start, item.polled, task, tick, tiling != &launch.tiling);
#endif
        if (is_dealt) next += warps, is_dealt = seek();
      } while (is_dealt);
      if (tick + 1 >= tiling->end_tick) return kDone;
      if (tiling->paced | tiling->ordered | has_remotes()) __syncthreads();
      announce_to_remotes(tick + 1);
      if (tiling->paced) announce(tick + 1);
    }
  }

  // A work item whose addresses are still offsets, since a peer's buffers are known only after the handshake.
  struct Placed {
    u32 source_target, sink_target;
    bool has_sink, is_copy, is_short;
  };

  OX_INLINE bool place(WorkItem& item, Placed& placed, const Task task, u32 tick, u32 number, u32 spread) const {
    const u32 slice = tick - task.depth;
    const Stretch stretch = stretch_of(task, slice);
    if (stretch.position >= launch.share_bytes) return false;

    item.length = length_of(stretch);
    item.warps = 1 << spread, item.number = number & (item.warps - 1), item.bands = (tiling->bands + item.warps - 1) >> spread;
    item.lane = threadIdx.x % kWarp, item.tick = tick, item.slice = slice;
    item.shape = task.shape, item.completes = task.completes;
    if (Kernel::kGeneral) item.terms = load64(launch.shapes + task.shape * sizeof(u64));
    // A spare lane repeats the first operand.
    const Operand* operands = operands_of(task);
    const bool has_source = item.lane < task.sources, has_sink = item.lane < task.sinks;
    Operand source = operands[has_source ? item.lane : 0], sink = operands[has_sink ? task.sources + item.lane : 0];
    item.is_unreduced = source.target >= kUnreduced, source.target %= kUnreduced;
#ifdef OX_NETWORK
    // A network link's cells are plain bytes, as buffers are.
    const u32 source_marks = source.target, sink_marks = sink.target;
    source.target %= 1 << kFrameOffsetShift, sink.target %= 1 << kFrameOffsetShift;
#endif
    const auto offset_of = [&](Operand operand, u32& room) {
      const bool is_cell = operand.target % 4 >= kInbox;
      const u64 start = operand.index * launch.share_bytes + stretch.position;
      room = item.length;
      if (Kernel::kPadded && !is_cell) room = ::min(launch.buffer_bytes - ::min(start, launch.buffer_bytes), u64(room));
      return is_cell ? cell_offset(operand, slice) : start;
    };
    item.source = offset_of(source, item.source_room), item.sink = offset_of(sink, item.sink_room);
    item.source_peer = source.target / 4, item.sink_peer = sink.target / 4;
    item.staged_sources = __ballot_sync(kAllLanes, has_source && source.target % 4 == kInbox);
    item.staged_sinks = __ballot_sync(kAllLanes, has_sink && sink.target % 4 == kOutbox);
#ifdef OX_NETWORK
    if (source_marks & kRemote) item.source = NetworkLinks::cell_offset(launch, *tiling, slice + (source_marks >> kFrameOffsetShift), source.index);
    if (sink_marks & kRemote) item.sink = NetworkLinks::cell_offset(launch, *tiling, slice + (sink_marks >> kFrameOffsetShift), sink.index);
    item.staged_sources &= ~__ballot_sync(kAllLanes, source_marks & kRemote);
    item.staged_sinks &= ~__ballot_sync(kAllLanes, sink_marks & kRemote);
#endif
    if (Kernel::scales(launch)) item.input_sources = __ballot_sync(kAllLanes, has_source && source.target % 4 == kInput);
    placed = {source.target, sink.target, has_sink, task.sources == 1, ::min(item.source_room, item.sink_room) < item.length};
    return true;
  }

  OX_INLINE bool bind(WorkItem& item, const Placed& placed) const {
    item.source += ((const u64*)&peers[item.source_peer])[placed.source_target % 4];
    item.sink += ((const u64*)&peers[item.sink_peer])[placed.sink_target % 4];
    if (Kernel::scales(launch)) item.scalar = peers[item.source_peer].scalar;
    // Without flags the whole block has waited for the FIFO, and later slices are paced.
    const bool needs_credit = Wire::kFlagged && (item.staged_sinks >> item.lane & 1) && item.slice < tiling->frames;
    item.credit_address = needs_credit ? peers[item.sink_peer].signals_in + kSignalsProgress : 0;
    const u64 first_source = __shfl_sync(kAllLanes, item.source, 0);
    const bool onto_itself = !Kernel::scales(launch) && placed.is_copy && item.sink == first_source;
    item.sinks = __ballot_sync(kAllLanes, placed.has_sink && !onto_itself);
    const bool irregular = ((item.source | item.sink) % Wire::kPack != 0) | placed.is_short;
    const u32 whole = item.length % Wire::kPack == 0 ? item.length : item.length / Wire::kBand * Wire::kBand;
    item.regular = __any_sync(kAllLanes, irregular) ? 0 : whole;
    return (item.sinks | item.staged_sources) != 0;
  }

  OX_INLINE void run_item(WorkItem& item) const {
    item.credit = {};
    if (item.credit_address != 0) item.credit = load128(item.credit_address);
    item.count = Wire::kFlagsWrap ? counts.low : ticks(), item.history = status.high;
    item.follows_failure = follows_failure;
    run_bands<Kernel>(launch, item);
  }

  OX_INLINE bool leave() const {
    const u64 latest_series = series();
    __syncthreads();
    const u64 end = ticks() + tiling->ticks, ll_slices = counts.low + tiling->slices;
    announce_to_remotes(tiling->ticks);
    announce(tiling->ticks);
    for_my_peers([&](u32 peer) { if (neighbour(peer).fills_to > 0) store64(peers[peer].signals_in + kSignalsEmptyAt, end); });
    if (threadIdx.x == blockDim.x - 1) {
      store128(state + kStateTicks, {end, call_hash() * kHistoryFactor});
      if (Wire::kFlagsWrap) store64(state + kStateLlSlices, ll_slices);
#ifdef OX_NETWORK
      store64(state + kStateNextSlot, first_slot + launch.network.slots);
#endif
    }
    bool left = await_sent(latest_series);
    if (Wire::kFlagsWrap && ll_slices - counts.high >= kWipeInterval) return wipe_flags(launch, link_block(), blockDim.x, tiling->ticks, ll_slices) && left;
    if constexpr (Kernel::kDirect)
      for_my_peers([&](u32 peer) { if (neighbour(peer).accesses_us) left &= await_progress(peer, end, kNoExit, tiling->ticks); });
    return left;
  }
};
