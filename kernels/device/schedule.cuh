// One block's part of a call: meet the peers, run the ticks, and leave the links ready for the next.
//
// A short call is mostly latency. So each warp works out its next job before it waits, the first
// one while the previous kernel still runs, and the counters load alongside the first data.

// What a block knows of one rank. The first four follow the order of an operand's places.
struct Peer { u64 input, output, inbox, outbox, scalar, hears, tells; };

template <class Kernel> class Block {
  using Wire = typename Kernel::Wire;
  using Op = typename Kernel::Op;

 public:
  OX_INLINE Block(const Launch& launch, u8* shared)
      : launch(launch), tiling(&launch.tiling), state(launch.states + blockIdx.x * sizeof(BlockState)),
        peers((Peer*)shared), table_copy(shared + (launch.ranks * sizeof(Peer) + 15) / 16 * 16) {}

  OX_INLINE void run() {
    find_peers();
    Outcome outcome;
    do {
      fetch_table();
      outcome = run_ticks();
    } while (Kernel::kDirect && outcome == kVetoed);
    if (outcome != kDone || !leave()) store64(state + kStateFailed, 1);
  }

 private:
  enum Outcome { kDone, kVetoed, kFailed };

  const Launch& launch;
  const Tiling* tiling;
  const u64 state;
  Peer* const peers;
  u8* const table_copy;
  bool entered = false;
  // The counters when the call began: ticks and failure, then LL's or the meetings'.
  Word128 status, counts;
#ifdef OX_TRACE
  Log log{launch.events};
#endif

  OX_INLINE u64 ticks() const { return status.low; }
  OX_INLINE const u8* table() const { return Kernel::kTableFits ? table_copy : (const u8*)tiling->table; }
  OX_INLINE Neighbour neighbour(u32 peer) const { return ((const Neighbour*)table())[peer]; }

  template <class Visit> OX_INLINE void for_my_peers(Visit visit) const {
#pragma unroll 1
    for (u32 peer = threadIdx.x; peer < launch.ranks; peer += blockDim.x) visit(peer);
  }

  // Where `peer` sees one of our buffers. A peer in another process has it mapped elsewhere.
  static OX_INLINE u64 seen_by(u32 peer, u64 buffer, u64 views) {
    return buffer + (Kernel::kDirect && views != 0 ? load64(views + peer * sizeof(u64)) : 0);
  }

  OX_INLINE u64 own_scalar() const {
    if (!Op::kScales || launch.scalar_at == 0) return launch.scalar;
    await_previous_kernel();
    return launch.scalar * load_ragged(launch.scalar_at, launch.scalar_bytes).low;
  }

  // Until the meeting, each peer's entry holds what we will tell it.
  OX_INLINE void find_peers() {
    const u64 fifo = launch.fifos + blockIdx.x * launch.fifo_bytes, signals = blockIdx.x * sizeof(Signals);
    // The last threads do this, while the first fetch the table.
#pragma unroll 1
    for (u32 peer = blockDim.x - 1 - threadIdx.x; peer < launch.ranks; peer += blockDim.x) {
      const Word128 route = load128(launch.routes + peer * sizeof(Route));
#ifdef OX_NETWORK
      const Word128 cells = load128(launch.routes + (launch.ranks + peer) * sizeof(Route));
#else
      const Word128 cells = route;
#endif
      peers[peer] = {seen_by(peer, launch.input, launch.views[0]), seen_by(peer, launch.output, launch.views[1]),
                     cells.low + fifo, cells.high + fifo, own_scalar(), route.low + signals, route.high + signals};
    }
  }

  OX_INLINE void fetch_table() {
#pragma unroll 1
    for (u32 at = threadIdx.x * 16; Kernel::kTableFits && at < tiling->table_bytes; at += blockDim.x * 16)
      *(Word128*)(table_copy + at) = load128(tiling->table + at);
    __syncthreads();
  }

  OX_INLINE bool await_progress(u32 peer, u64 progress, u32 cause, u32 tick) const {
    const u64 address = peers[peer].hears + kSignalsProgress;
    // Flagged data needs no ordering from here, and a store cannot pass the branch on this load.
    for (Patience patience(launch.watch); (Wire::kFlagged ? load64(address) : acquire64(address)) < progress;)
      if (patience.runs_out(cause, peer, tick)) return false;
    return true;
  }

#ifdef OX_NETWORK
  // Has the proxy send the cells that our latest tick filled for `peer`, and then our progress.
  // Simple announces every tick that fills a cell.
  OX_INLINE void post_progress(u64 mailbox, u32 peer, u32 progress) const {
    Poster poster(mailbox, launch.watch, peer, progress);
    const u32* stages = (const u32*)(table() + tiling->stages_at);
    const u32 worked = ::min(progress, tiling->end_tick);
    const u32 first = stages[::min(worked - ::min(worked, tiling->slices), tiling->last_stage)];
    const u32 end = stages[::min(worked, tiling->last_stage)];
#pragma unroll 1
    for (u32 index = first; index < end; ++index) {
      const Step step = ((const Step*)(table() + tiling->steps_at))[index];
      const u32 slice = worked - 1 - step.depth, unit = slice * gridDim.x + blockIdx.x;
      const u64 within_run = u64(unit % tiling->pieces) * tiling->slice_bytes;
      const u64 position = unit / tiling->pieces * launch.period_bytes + step.class_index * launch.run_bytes + within_run;
      if (position >= launch.share_bytes) continue;
      const u64 length = ::min(::min(launch.run_bytes - within_run, launch.share_bytes - position), u64(tiling->slice_bytes));
      const u32 frame = (slice & (tiling->frames - 1)) * tiling->frame_cells;
      const Operand* sinks = (const Operand*)(table() + tiling->operands_at) + step.operands + step.sources;
#pragma unroll 1
      for (u32 sink = 0; sink < step.sinks; ++sink) {
        if (sinks[sink].target != peer * 4 + kOutbox) continue;
        const u64 cell = u64(frame + sinks[sink].index) * tiling->cell_bytes;
        poster.post_bytes(launch.fifos + blockIdx.x * launch.fifo_bytes + cell, length);
      }
    }
    poster.post_flag(blockIdx.x * sizeof(Signals) + kSignalsProgress, ticks() + progress);
  }
#endif

  OX_INLINE void announce(u32 tick) const {
    for_my_peers([&](u32 peer) {
      if (!neighbour(peer).listens) return;
#ifdef OX_NETWORK
      if (const u64 mailbox = load64(peers[peer].hears + kSignalsMailbox)) return post_progress(mailbox, peer, tick);
#endif
      // With flagged data this only frees cells, whose loads have returned before the last barrier.
      if (Wire::kFlagged) store64(peers[peer].tells + kSignalsProgress, ticks() + tick);
      else release64(peers[peer].tells + kSignalsProgress, ticks() + tick);
    });
  }

  OX_INLINE Outcome enter() {
    entered = true;
    await_previous_kernel();
    status = load128(state + kStateTicks);
    counts = load128(state + (Kernel::kDirect ? kStateMeetings : kStateLlSlices));
    // A link that opens late has missed the wipes and is all zeros, so no slice may have the flag 0.
    if (Wire::kFlagsWrap && u32(counts.low) + tiling->slices < u32(counts.low)) counts.low = (counts.low | 0xffffffffu) + 1;
    if (launch.admits_early) admit_next_kernel();
    if constexpr (Kernel::kDirect) return status.high == 0 ? meet(counts.low, counts.high) : kFailed;
    return kDone;
  }

  static OX_INLINE u32 greeting_of(u64 meetings) {
    return kSignalsGreetings + meetings % 2 * sizeof(Signals::greetings[0]);
  }

  // Our caller may now free the buffers, so a peer that comes late must not find them on offer.
  OX_INLINE void withdraw(u64 meetings) const {
    for_my_peers([&](u32 peer) { store128(peers[peer].tells + greeting_of(meetings), flagged(kVeto, meetings)); });
  }

  // Swaps buffers with every rank. A greeting also says that its rank's earlier kernels have ended,
  // so its input is complete and our FIFOs to it are empty. One veto makes all ranks stage.
  OX_INLINE Outcome meet(u64 meetings, u64 vetoes) {
    const u32 flag = meetings + 1, greeting = greeting_of(meetings);
    // Ranks whose counters differ have disagreed about an earlier call.
    const u64 own_signature = launch.signature + ticks();
    for_my_peers([&](u32 peer) {
      if (peer == launch.rank) return;
      const Peer ours = peers[peer];
      store128(ours.tells + greeting, flagged(launch.vetoes ? kVeto : ours.input, flag));
      store128(ours.tells + greeting + 16, flagged(ours.output, flag));
      store128(ours.tells + greeting + 32, flagged(ours.scalar, flag));
      store128(ours.tells + greeting + 48, flagged(own_signature, flag));
    });
    bool met = true, vetoed = launch.vetoes;
    for_my_peers([&](u32 peer) {
      const u64 address = peers[peer].hears + greeting;
      for (Patience patience(launch.watch); met && peer != launch.rank;) {
        const Word128 input = load128(address), output = load128(address + 16);
        const Word128 scalar = load128(address + 32), signature = load128(address + 48);
        if (has_flag(input, flag) & has_flag(output, flag) & has_flag(scalar, flag) & has_flag(signature, flag)) {
          // The buffers of another call could be shorter than ours.
          met = unflagged(signature) == own_signature;
          if (!met) patience.fail(kWrongCall, peer, 0);
          peers[peer].input = unflagged(input), peers[peer].output = unflagged(output);
          peers[peer].scalar = unflagged(scalar);
          vetoed |= unflagged(input) == kVeto;
          break;
        }
        met = !patience.runs_out(kNoEntry, peer, 0);
      }
    });
    const bool agreed = __syncthreads_and(met && !vetoed);
    if (!agreed && !__syncthreads_and(met)) {
      withdraw(meetings);
      return kFailed;
    }
    if (threadIdx.x == 0) store128(state + kStateMeetings, {meetings + 1, vetoes + !agreed});
    if (agreed) return kDone;
    if (threadIdx.x == 0 && blockIdx.x == 0) store64(launch.watch.report + kReportVetoes, vetoes + 1);
    tiling = &launch.fallback;
    return kVetoed;
  }

  // Everything that must have happened before a tick may touch data. All threads pass it together.
  OX_INLINE Outcome admit(u32 tick) {
    const u32 slices = tiling->slices, frames = tiling->frames;
    if (tick == tiling->first_tick) {
      if (const Outcome outcome = entered ? kDone : enter(); outcome != kDone) return outcome;
      if (tick > 0 && slices > frames) announce(tick);
    }
    if (!tiling->paced || tick == 0) return kDone;
    bool ready = true;
    for_my_peers([&](u32 peer) {
      const Neighbour n = neighbour(peer);
      const bool awaits = !Wire::kFlagged && n.awaits_to > 0 && n.awaits_from <= tick && tick < n.awaits_to + slices - 1;
      const bool refills = n.fills_to > 0 && slices > frames && n.fills_from + frames <= tick && tick < n.fills_to + slices - 1;
      const u32 data = awaits ? tick + 1 - n.lag : 0, room = refills ? tick + 1 + n.hold - frames : 0;
      if (awaits | refills) ready &= await_progress(peer, ticks() + ::max(data, room), data >= room ? kNoData : kNoRoom, tick);
    });
    return __syncthreads_and(ready) ? kDone : kFailed;
  }

  // Each tick's tasks are cut into as many jobs as keeps the warps busy, and dealt round the warps.
  // The deal goes on from tick to tick, so that with flags an idle warp already polls for the next hop.
  OX_INLINE Outcome run_ticks() {
    const u32* stages = (const u32*)(table() + tiling->stages_at);
    const Step* steps = (const Step*)(table() + tiling->steps_at);
    const u32 warps = blockDim.x / kWarp;
    u32 next = threadIdx.x / kWarp;
    for (u32 tick = tiling->first_tick;; ++tick) {
      const u32 first = stages[::min(tick + 1 - ::min(tick + 1, tiling->slices), tiling->last_stage)];
      const u32 count = stages[::min(tick + 1, tiling->last_stage)] - first;
      const int idle = __clz(count - 1) - __clz(warps - 1);
      const u32 spread = ::min(::max(idle, int(tiling->least_spread)), int(tiling->most_spread)), jobs = count << spread;
      bool admitted = false;
      do {
        Job job;
        Placed placed;
        const bool is_dealt = next < jobs;
        bool has_work = is_dealt && place(job, placed, steps[first + (next >> spread)], tick, next, spread);
        if (!Kernel::kDirect && has_work) has_work = bind(job, placed);
        if (!admitted) {
          if (const Outcome outcome = admit(tick); outcome != kDone) return outcome;
          admitted = true;
        }
        if (Kernel::kDirect && has_work) has_work = bind(job, placed);
#ifdef OX_TRACE
        const u64 start = nanoseconds();
#endif
        if (has_work) run_job(job);
#ifdef OX_TRACE
        if (has_work) log.add(start, job.polled, first + (next >> spread), tick, tiling != &launch.tiling);
#endif
        if (is_dealt) next += warps;
      } while (next < jobs);
      next -= jobs;
      if (tick + 1 >= tiling->end_tick) return kDone;
      if (tiling->paced | tiling->ordered) __syncthreads();
      if (tiling->paced) announce(tick + 1);
    }
  }

  // A job whose addresses are still offsets, since a peer's buffers are known only after the meeting.
  struct Placed {
    u32 source_target, sink_target;
    bool has_sink, is_copy, is_short;
  };

  OX_INLINE bool place(Job& job, Placed& placed, const Step step, u32 tick, u32 number, u32 spread) const {
    const u32 slice = tick - step.depth, unit = slice * gridDim.x + blockIdx.x;
    const u32 repeat = unit < tiling->pieces ? 0 : unit / tiling->pieces;
    const u64 within_run = u64(unit - repeat * tiling->pieces) * tiling->slice_bytes;
    const u64 position = repeat * launch.period_bytes + step.class_index * launch.run_bytes + within_run;
    if (position >= launch.share_bytes) return false;

    job.length = ::min(::min(launch.run_bytes - within_run, launch.share_bytes - position), u64(tiling->slice_bytes));
    job.parts = 1 << spread, job.part = number & (job.parts - 1), job.rows = (tiling->rows + job.parts - 1) >> spread;
    job.lane = threadIdx.x % kWarp, job.tick = tick, job.slice = slice;
    job.shape = step.shape, job.completes = step.completes;
    // A spare lane repeats the first operand.
    const Operand* operands = (const Operand*)(table() + tiling->operands_at) + step.operands;
    const bool has_source = job.lane < step.sources, has_sink = job.lane < step.sinks;
    const Operand source = operands[has_source ? job.lane : 0], sink = operands[has_sink ? step.sources + job.lane : 0];
    const u32 frame = (slice & (tiling->frames - 1)) * tiling->frame_cells;
    const auto offset_of = [&](Operand operand, u32& room) {
      const bool is_cell = operand.target % 4 >= kInbox;
      const u64 start = operand.index * launch.share_bytes + position;
      room = job.length;
      if (Kernel::kPadded && !is_cell) room = ::min(launch.buffer_bytes - ::min(start, launch.buffer_bytes), u64(room));
      return is_cell ? u64(frame + operand.index) * tiling->cell_bytes : start;
    };
    job.source = offset_of(source, job.source_room), job.sink = offset_of(sink, job.sink_room);
    job.source_peer = source.target / 4, job.sink_peer = sink.target / 4;
    job.staged_sources = __ballot_sync(kAllLanes, has_source && source.target % 4 == kInbox);
    job.staged_sinks = __ballot_sync(kAllLanes, has_sink && sink.target % 4 == kOutbox);
    if (Op::kScales) job.input_sources = __ballot_sync(kAllLanes, has_source && source.target % 4 == kInput);
    placed = {source.target, sink.target, has_sink, step.sources == 1, ::min(job.source_room, job.sink_room) < job.length};
    return true;
  }

  OX_INLINE bool bind(Job& job, const Placed& placed) const {
    job.source += ((const u64*)&peers[job.source_peer])[placed.source_target % 4];
    job.sink += ((const u64*)&peers[job.sink_peer])[placed.sink_target % 4];
    if (Op::kScales) job.scalar = peers[job.source_peer].scalar;
    // A direct call has met its peers, and later slices are paced.
    const bool needs_credit = !Kernel::kDirect && (job.staged_sinks >> job.lane & 1) && job.slice < tiling->frames;
    job.credit_address = needs_credit ? peers[job.sink_peer].hears + kSignalsProgress : 0;
    const u64 first_source = __shfl_sync(kAllLanes, job.source, 0);
    const bool onto_itself = !Op::kScales && placed.is_copy && job.sink == first_source;
    job.sinks = __ballot_sync(kAllLanes, placed.has_sink && !onto_itself);
    const bool irregular = ((job.source | job.sink) % Wire::kPack != 0) | placed.is_short;
    const u32 whole = job.length % Wire::kPack == 0 ? job.length : job.length / Wire::kRow * Wire::kRow;
    job.regular = __any_sync(kAllLanes, irregular) ? 0 : whole;
    return (job.sinks | job.staged_sources) != 0;
  }

  OX_INLINE void run_job(Job& job) const {
    job.credit = {};
    if (!Kernel::kDirect && job.credit_address != 0) job.credit = load128(job.credit_address);
    job.flag_base = Wire::kFlagsWrap ? counts.low : ticks();
    run_rows<Kernel>(launch, job);
  }

  OX_INLINE bool leave() const {
    __syncthreads();
    const u64 end = ticks() + tiling->ticks, ll_slices = counts.low + tiling->slices;
    announce(tiling->ticks);
    for_my_peers([&](u32 peer) { if (neighbour(peer).fills_to > 0) store64(peers[peer].hears + kSignalsOwed, end); });
    if (threadIdx.x == blockDim.x - 1) {
      store64(state + kStateTicks, end);
      if (Wire::kFlagsWrap) store64(state + kStateLlSlices, ll_slices);
    }
    if (Wire::kFlagsWrap && ll_slices - counts.high >= kWipeInterval) return wipe_flags(ll_slices);
    bool left = true;
    if constexpr (Kernel::kDirect)
      for_my_peers([&](u32 peer) { if (neighbour(peer).visits) left &= await_progress(peer, end, kNoExit, tiling->ticks); });
    return left;
  }

  // A word that short calls leave alone must not live to see its flag come round again.
  OX_INLINE bool wipe_flags(u64 ll_slices) const {
    bool empty = true;
    for_my_peers([&](u32 peer) {
      empty &= await_progress(peer, load64(peers[peer].hears + kSignalsOwed), kNoRoom, tiling->ticks);
    });
    if (!__syncthreads_and(empty)) return false;
#pragma unroll 1
    for (u32 peer = 0; peer < launch.ranks; ++peer)
#pragma unroll 1
      for (u64 at = threadIdx.x * 16; at < launch.fifo_bytes; at += blockDim.x * 16)
        store128(peers[peer].outbox + at, flagged(0, ll_slices));
    if (threadIdx.x == 0) store64(state + kStateLlWiped, ll_slices);
    return true;
  }
};
