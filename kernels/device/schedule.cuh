// One block's part of a call: meet the peers, run the ticks, and leave the links ready for the next.

// What a block knows of one rank. The first four follow the order of an operand's places.
struct Peer { u64 input, output, inbox, outbox, scalar, hears, tells; };

template <class Wire, class Op, class Shapes, bool kDirect> class Block {
 public:
  OX_INLINE Block(const Launch& launch, u8* shared)
      : launch(launch), tiling(&launch.tiling), peers((Peer*)shared),
        table_copy(shared + (launch.ranks * sizeof(Peer) + 15) / 16 * 16) {}

  OX_INLINE void run() {
    fetch_table();
    find_peers();
    await_previous_kernel();
    if (launch.admits_early) admit_next_kernel();
    const u64 state = launch.states + blockIdx.x * sizeof(BlockState);
    if (!(enter(state) && run_ticks() && leave(state))) store64(state + kStateFailed, 1);
  }

 private:
  const Launch& launch;
  const Tiling* tiling;
  Peer* const peers;
  u8* const table_copy;
  const u8* table;
  // The counters when the call began.
  u64 ticks, first_flag;

  template <class Visit> OX_INLINE void for_my_peers(Visit visit) const {
#pragma unroll 1
    for (u32 peer = threadIdx.x; peer < launch.ranks; peer += blockDim.x) visit(peer);
  }

  OX_INLINE Neighbour neighbour(u32 peer) const { return ((const Neighbour*)table)[peer]; }

  OX_INLINE void fetch_table() {
    table = tiling->table_fits ? table_copy : (const u8*)tiling->table;
    if (!tiling->table_fits) return;
#pragma unroll 1
    for (u32 at = threadIdx.x * 16; at < tiling->table_bytes; at += blockDim.x * 16)
      *(Word128*)(table_copy + at) = load128(tiling->table + at);
  }

  OX_INLINE void find_peers() {
    const u64 fifo = launch.fifos + blockIdx.x * launch.fifo_bytes, signals = blockIdx.x * sizeof(Signals);
    for_my_peers([&](u32 peer) {
      const Word128 route = load128(launch.routes + peer * sizeof(Route));
      peers[peer] = {launch.input, launch.output, route.low + fifo, route.high + fifo,
                     launch.scalar, route.low + signals, route.high + signals};
    });
  }

  OX_INLINE bool await_progress(u32 peer, u64 progress, u32 cause, u32 tick) const {
    const u64 address = peers[peer].hears + kSignalsProgress;
    // Flagged data needs no ordering from here, and a store cannot pass the branch on this load.
    for (Patience patience(launch.watch); (Wire::kFlagged ? load64(address) : acquire64(address)) < progress;)
      if (patience.runs_out(cause, peer, tick)) return false;
    return true;
  }

  OX_INLINE void announce(u32 peer, u32 tick) const {
    // With flagged data this only frees cells, whose loads have returned before the last barrier.
    if (Wire::kFlagged) store64(peers[peer].tells + kSignalsProgress, ticks + tick);
    else release64(peers[peer].tells + kSignalsProgress, ticks + tick);
  }

  OX_INLINE bool enter(u64 state) {
    const Word128 status = load128(state + kStateTicks);
    const Word128 counts = load128(state + (kDirect ? kStateMeetings : kStateLlSlices));
    ticks = status.low;
    first_flag = 1 + (Wire::kFlagsWrap ? counts.low : ticks);
    if constexpr (kDirect) return status.high == 0 && meet(state, counts.low, counts.high);

    // Frames change size from call to call, so a FIFO must be empty before it is filled again.
    bool ready = true;
    for_my_peers([&](u32 peer) {
      const Word128 heard = load128(peers[peer].hears + kSignalsProgress);
      if (heard.low < heard.high) ready &= await_progress(peer, heard.high, kNoRoom, 0);
    });
    if (!__syncthreads_and(ready && status.high == 0)) return false;
    if (Wire::kFlagsWrap && counts.low - counts.high >= kWipeInterval) wipe_flags(state, counts.low);
    return true;
  }

  // A word that short calls leave alone must not live to see its flag come round again.
  OX_INLINE void wipe_flags(u64 state, u64 slices) const {
#pragma unroll 1
    for (u32 peer = 0; peer < launch.ranks; ++peer)
#pragma unroll 1
      for (u64 at = threadIdx.x * 16; at < launch.fifo_bytes; at += blockDim.x * 16)
        store128(peers[peer].outbox + at, flagged(0, slices));
    if (threadIdx.x == 0) store64(state + kStateLlWiped, slices);
    __threadfence_system();
    __syncthreads();
  }

  // Swaps buffers with every rank. A greeting also says that its rank's earlier kernels have ended,
  // so its input is complete and our FIFOs to it are empty. One veto makes all ranks stage.
  OX_INLINE bool meet(u64 state, u64 meetings, u64 vetoes) {
    const u32 flag = meetings + 1, greeting = kSignalsGreetings + meetings % 2 * 48;
    for_my_peers([&](u32 peer) {
      if (peer == launch.rank) return;
      store128(peers[peer].tells + greeting, flagged(launch.vetoes ? kVeto : launch.input, flag));
      store128(peers[peer].tells + greeting + 16, flagged(launch.output, flag));
      store128(peers[peer].tells + greeting + 32, flagged(launch.scalar, flag));
    });
    bool met = true, vetoed = launch.vetoes;
    for_my_peers([&](u32 peer) {
      const u64 address = peers[peer].hears + greeting;
      for (Patience patience(launch.watch); met && peer != launch.rank;) {
        const Word128 input = load128(address), output = load128(address + 16), scalar = load128(address + 32);
        if (has_flag(input, flag) & has_flag(output, flag) & has_flag(scalar, flag)) {
          peers[peer].input = unflagged(input), peers[peer].output = unflagged(output);
          peers[peer].scalar = unflagged(scalar);
          vetoed |= unflagged(input) == kVeto;
          break;
        }
        met = !patience.runs_out(kNoEntry, peer, 0);
      }
    });
    if (!__syncthreads_and(met && !vetoed)) {
      if (!__syncthreads_and(met)) return false;
      tiling = &launch.fallback;
      fetch_table();
      ++vetoes;
      if (threadIdx.x == 0 && blockIdx.x == 0) store64(launch.watch.report + kReportVetoes, vetoes);
      __syncthreads();
    }
    if (threadIdx.x == 0) store128(state + kStateMeetings, {meetings + 1, vetoes});
    return true;
  }

  OX_INLINE bool run_ticks() const {
    const u32 first = tiling->first_tick, end = tiling->end_tick;
    const auto announce_to_all = [&](u32 tick) {
      for_my_peers([&](u32 peer) { if (neighbour(peer).listens) announce(peer, tick); });
    };
    if (first > 0 && tiling->slices > tiling->frames) announce_to_all(first);
    u32 next_job = threadIdx.x / kWarp;
    for (u32 tick = first; tick < end; ++tick) {
      if (tiling->paced && tick > 0 && !await_tick(tick)) return false;
      next_job = run_tick(tick, next_job);
      if (tick + 1 == end) break;
      if (tiling->paced | tiling->ordered) __syncthreads();
      if (tiling->paced) announce_to_all(tick + 1);
    }
    return true;
  }

  OX_INLINE bool await_tick(u32 tick) const {
    const u32 slices = tiling->slices, frames = tiling->frames;
    bool ready = true;
    for_my_peers([&](u32 peer) {
      const Neighbour n = neighbour(peer);
      const bool awaits = !Wire::kFlagged && n.awaits_to > 0 && n.awaits_from <= tick && tick < n.awaits_to + slices - 1;
      const bool refills = n.fills_to > 0 && slices > frames && n.fills_from + frames <= tick && tick < n.fills_to + slices - 1;
      const u32 data = awaits ? tick + 1 - n.lag : 0, room = refills ? tick + 1 + n.hold - frames : 0;
      if (awaits | refills) ready &= await_progress(peer, ticks + ::max(data, room), data >= room ? kNoData : kNoRoom, tick);
    });
    return __syncthreads_and(ready);
  }

  // Deals the tick's tasks, each cut into as many jobs as keeps the warps busy, round the warps.
  // The deal goes on from tick to tick, so that with flags an idle warp already polls for the next hop.
  OX_INLINE u32 run_tick(u32 tick, u32 next_job) const {
    const u32* stages = (const u32*)(table + tiling->stages_at);
    const u32 first = stages[::min(tick + 1 - ::min(tick + 1, tiling->slices), tiling->last_stage)];
    const u32 steps = stages[::min(tick + 1, tiling->last_stage)] - first, warps = blockDim.x / kWarp;
    const int idle = __clz(steps - 1) - __clz(warps - 1);
    const u32 spread = ::min(::max(idle, int(tiling->least_spread)), int(tiling->most_spread));
    for (; next_job < steps << spread; next_job += warps) {
      const Step step = ((const Step*)(table + tiling->steps_at))[first + (next_job >> spread)];
      run_job(step, tick, next_job & ((1u << spread) - 1), 1u << spread);
    }
    return next_job - (steps << spread);
  }

  OX_INLINE void run_job(const Step step, u32 tick, u32 first_row, u32 stride) const {
    const u32 slice = tick - step.depth, unit = slice * gridDim.x + blockIdx.x;
    const u32 repeat = unit < tiling->pieces ? 0 : unit / tiling->pieces;
    const u64 within_run = u64(unit - repeat * tiling->pieces) * tiling->slice_bytes;
    const u64 position = repeat * launch.period_bytes + step.class_index * launch.run_bytes + within_run;
    if (position + first_row * Wire::kRow >= launch.share_bytes) return;

    Job job;
    job.length = ::min(::min(launch.run_bytes - within_run, launch.share_bytes - position), u64(tiling->slice_bytes));
    job.lane = threadIdx.x % kWarp, job.tick = tick, job.flag = first_flag + slice, job.completes = step.completes;
    const Operand* operands = (const Operand*)(table + tiling->operands_at) + step.operands;
    const bool has_source = job.lane < step.sources, has_sink = job.lane < step.sinks;
    const Operand source = operands[has_source ? job.lane : 0], sink = operands[has_sink ? step.sources + job.lane : 0];

    bool irregular = false;
    const u32 frame = (slice & (tiling->frames - 1)) * tiling->frame_cells;
    const auto resolve = [&](Operand operand, u32& room) {
      const u64 base = ((const u64*)&peers[operand.target / 4])[operand.target % 4];
      const bool is_cell = operand.target % 4 >= kInbox;
      const u64 start = operand.index * launch.share_bytes + position;
      room = is_cell ? job.length : ::min(launch.buffer_bytes - ::min(start, launch.buffer_bytes), u64(job.length));
      const u64 address = base + (is_cell ? u64(frame + operand.index) * tiling->cell_bytes : start);
      irregular |= (address % Wire::kPack != 0) | (room < job.length);
      return address;
    };
    job.source = resolve(source, job.source_room), job.sink = resolve(sink, job.sink_room);
    job.source_peer = source.target / 4;
    job.staged_sources = __ballot_sync(kAllLanes, has_source && source.target % 4 == kInbox);
    job.staged_sinks = __ballot_sync(kAllLanes, has_sink && sink.target % 4 == kOutbox);
    if constexpr (Op::kScales) {
      job.scalar = peers[source.target / 4].scalar;
      job.input_sources = __ballot_sync(kAllLanes, has_source && source.target % 4 == kInput);
    }
    const u64 first_source = __shfl_sync(kAllLanes, job.source, 0);
    const bool onto_itself = !Op::kScales && step.sources == 1 && job.sink == first_source;
    job.sinks = __ballot_sync(kAllLanes, has_sink && !onto_itself);
    if ((job.sinks | job.staged_sources) == 0) return;

    const u32 whole = job.length % Wire::kPack == 0 ? job.length : job.length / Wire::kRow * Wire::kRow;
    const u32 regular = __any_sync(kAllLanes, irregular) ? 0 : whole;
    Shapes::template run<Wire, Op>(step.shape, Rows{launch, job, first_row, stride, regular});
  }

  OX_INLINE bool leave(u64 state) const {
    __syncthreads();
    const u64 end = ticks + tiling->ticks;
    for_my_peers([&](u32 peer) {
      const Neighbour n = neighbour(peer);
      if (n.listens) announce(peer, tiling->ticks);
      if (n.fills_to > 0) store64(peers[peer].hears + kSignalsOwed, end);
    });
    if (threadIdx.x == blockDim.x - 1) {
      store64(state + kStateTicks, end);
      if (Wire::kFlagsWrap) store64(state + kStateLlSlices, first_flag - 1 + tiling->slices);
    }
    bool left = true;
    if constexpr (kDirect)
      for_my_peers([&](u32 peer) { if (neighbour(peer).visits) left &= await_progress(peer, end, kNoExit, tiling->ticks); });
    return left;
  }
};
