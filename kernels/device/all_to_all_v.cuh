// All-to-all-v whose counts are in GPU memory.
//
// Each block shakes hands as in a direct call, and tells each peer how many rows it has for it, and where.
// Then every block knows the whole output. The receiver reads those rows, so it needs no second round to
// announce its offsets, no fence before it leaves, and only its own checks guard its output. The warps
// share those reads by bytes, whichever peers they come from.
//
// Rows that the receiver cannot reach go through the rings of sends and receives. On a network link the count
// goes ahead of them, through the first ring, and the warp that receives it tells all blocks.

// What a block knows of one rank. The arrays are for receiving and for sending.
struct PeerRows {
  u64 rows[2], first_row[2];
  // Where we see the rows that it sends, or a veto.
  u64 source;
  // How many rows we read from it and from the ranks before it.
  u64 pulled_end;
  // How many rings carry its rows.
  u16 fragments[2];
  u32 is_remote;
};
// A `Subqueue` of one message, packed.
struct StagedFragment { u64 done; u16 peer, sends, channel, stage; };
static_assert(sizeof(PeerRows) == kPeerBytes && sizeof(StagedFragment) == kStagedFragmentBytes);

constexpr u32 kWarps = kMaxThreads / kWarp;

// Consecutive warps of the grid are in different blocks, so that even a short call uses many SMs.
OX_INLINE u32 worker() { return threadIdx.x / kWarp * gridDim.x + blockIdx.x; }
OX_INLINE u32 workers() { return kWarps * gridDim.x; }
// What each warp reads of so many bytes, in the order of their numbers.
template <class Bytes> OX_INLINE Bytes warp_share(Bytes total) { return ((total + kWireBand - 1) / kWireBand + workers() - 1) / workers() * kWireBand; }

OX_INLINE void offer_rows(u64 signals, u64 handshakes, u64 source, u64 rows, u64 call_hash) {
  send_handshake(signals + handshake_offset(handshakes), flags_of(handshakes + 1), source, rows, 0, call_hash);
}

// One block's part of the call. Each thread looks after the rank of its number.
class AllToAllVBlock {
 public:
  OX_INLINE AllToAllVBlock(const AllToAllVLaunch& launch, PeerRows* peers)
      : launch(launch), peers(peers), peer(threadIdx.x), state(launch.wait.states + blockIdx.x * sizeof(BlockState)) {}

  OX_INLINE void run() {
    const bool exists = peer < launch.ranks;
    const Word128 route = exists ? load128(launch.routes + peer * sizeof(Route)) : Word128{};
    const u64 place = exists && launch.has_network ? load64(launch.routes + 2 * launch.ranks * sizeof(Route) + peer * sizeof(u64)) : peer;
    const bool is_remote = place == kElsewhere, is_partner = exists && !is_remote && peer != launch.rank;
    const u64 view = is_partner && launch.views != 0 ? load64(launch.views + place * sizeof(u64)) : 0;
    signals_in = route.low + blockIdx.x * sizeof(Signals), signals_out = route.high + blockIdx.x * sizeof(Signals);

    await_previous_kernel();
    const u64 sent = exists ? load64(launch.send_counts + peer * sizeof(u64)) : 0;
    const Word128 status = load128(state + kStateTicks), counts = load128(state + kStateHandshakes);
    const u64 failed = load64(state + kStateFailed);
    const bool vetoes = launch.vetoes | is_stale(launch.stale_word);
    handshakes = counts.low, call_hash = status.high + launch.signature;
    if (exists) peers[peer].rows[1] = sent, peers[peer].is_remote = is_remote;
    if (__syncthreads_or(failed != 0) || !__syncthreads_and(!exists || place_rows<true>())) return fail(is_partner, launch.may_be_short);

    bool met = true;
    const u64 offered = exists ? launch.input + view + peers[peer].first_row[1] * launch.row_bytes : 0;
    if (is_partner) offer_rows(signals_out, handshakes, vetoes ? kVeto : offered, sent, call_hash);
    if (peer == launch.rank) peers[peer].rows[0] = sent, peers[peer].source = offered;
    if (launch.has_network) met = relay_counts();
    if (met && is_partner) met = receive_handshake();
    if (met && is_remote) met = await_relay();
    if (!__syncthreads_and(met) || !__syncthreads_and(!exists || place_rows<false>())) return fail(is_partner, true);
    if (launch.admits_early) admit_next_kernel();

    pull();
    const bool stages_in = exists && peers[peer].source == kVeto, stages_out = is_remote || (is_partner && vetoes);
    const bool stages = __syncthreads_or(stages_in | stages_out);
    // The loads from the peer have returned, since their values were stored before the barrier.
    if (is_partner && !stages_in && peers[peer].rows[0] != 0) store64(signals_out + kSignalsProgress, status.low + 1);
    if (exists && blockIdx.x == 0) {
      store64(launch.recv_counts + peer * sizeof(u64), peers[peer].rows[0]);
      store64(launch.recv_offsets + peer * sizeof(u64), peers[peer].first_row[0]);
    }
    if (peer == 0) {
      store128(state + kStateTicks, {status.low + 1, call_hash * kHistoryFactor});
      store64(state + kStateHandshakes, handshakes + 1);
    }
    if (stages) {
      if (exists) peers[peer].fragments[0] = stages_in ? fragments_of(peer, false) : 0, peers[peer].fragments[1] = stages_out ? fragments_of(peer, true) : 0;
      const bool is_vetoed = __syncthreads_or(is_partner && (stages_in | stages_out));
      if (is_vetoed && launch.expects_direct && blockIdx.x == 0 && peer == 0) {
        store64(state + kStateVetoes, counts.high + 1);
        store64(launch.wait.report + kReportVetoes, counts.high + 1);
      }
      stage();
    }
    if (!is_partner || stages_out || sent == 0) return;
    for (SpinTimeout timeout(launch.wait); acquire64(signals_in + kSignalsProgress) <= status.low;)
      if (timeout.expires(kNoExit, peer, 1)) give_up(launch.wait, true);
  }

 private:
  const AllToAllVLaunch& launch;
  PeerRows* const peers;
  const u32 peer;
  const u64 state;
  u64 signals_in, signals_out, handshakes, call_hash;

  // The caller may now free the input, so a peer that comes late must not find an address that we `may_have_sent`.
  OX_INLINE void fail(bool is_partner, bool may_have_sent) const {
    if (is_partner && may_have_sent) store128(signals_out + handshake_offset(handshakes), flagged(kVeto, flags_of(handshakes)));
    give_up(launch.wait, may_have_sent);
  }

  // Puts the peer's rows behind those of the lower ranks, and says whether they fit. A negative count is a huge one.
  template <bool kSends> OX_INLINE bool place_rows() const {
    const u64 room = kSends ? launch.input_rows : launch.output_rows;
    u64 first = 0, end = 0, pulled = 0;
#pragma unroll 1
    for (u32 other = 0; other <= peer; ++other) {
      const u64 rows = ::min(peers[other].rows[kSends], room + 1);
      first = end, end += rows;
      if (!kSends && peers[other].source != kVeto) pulled += rows;
    }
    peers[peer].first_row[kSends] = first;
    if (!kSends) peers[peer].pulled_end = pulled;
    // Only the first count that does not fit is reported.
    if (first <= room && room < end) {
      store64(launch.wait.report + kReportBadCount, peers[peer].rows[kSends]);
      store64(launch.wait.report + kReportBadCount + 8, first);
      store64(launch.wait.report + kReportBadCount + 16, room);
      __threadfence_system();
      SpinTimeout(launch.wait).fail(kSends ? kBadSendCount : kBadRecvCount, peer, 0);
    }
    return end <= room;
  }

  OX_INLINE bool receive_handshake() const {
    const u64 words = signals_in + handshake_offset(handshakes), flags = flags_of(handshakes + 1);
    for (SpinTimeout timeout(launch.wait);;) {
      const Word128 source = load128(words), rows = load128(words + 16), their_hash = load128(words + 48);
      if (has_flags(source, flags) & has_flags(rows, flags) & has_flags(their_hash, flags)) {
        peers[peer].source = unflagged(source), peers[peer].rows[0] = unflagged(rows);
        if (unflagged(their_hash) != call_hash) timeout.fail(kWrongCall, peer, 0);
        return unflagged(their_hash) == call_hash;
      }
      if (timeout.expires(kNoEntry, peer, 0)) return false;
    }
  }

  // Swaps counts with the warp's share of the ranks on other nodes. Both ends of a link choose the same block,
  // so their call hashes agree.
  OX_INLINE bool relay_counts() const {
    const u32 lane = threadIdx.x % kWarp;
    __syncwarp();
#pragma unroll 1
    for (int sends = 1; sends >= 0; --sends)
#pragma unroll 1
      for (u32 other = (worker() + workers() - launch.rank % workers()) % workers(); other < launch.ranks; other += workers()) {
        if (!peers[other].is_remote) continue;
        Message message = message_of(other, sends);
        // A network link has no other use for these words.
        message.address = message.inbox + blockIdx.x * sizeof(Signals) + kSignalsHandshakeWords, message.bytes = kCountMark;
        if (sends && lane == 0) store128(message.address, {peers[other].rows[1], call_hash});
        Subqueue subqueue = {0, 0, 0, kFresh, 0};
        for (SpinTimeout timeout(launch.wait); subqueue.done < sizeof(Word128);) {
          const Outcome outcome = advance_ring(launch, message, subqueue, 0, sizeof(Word128));
          if (!goes_on(outcome, timeout, sends ? kNoRoom : kNoEntry, other)) return false;
        }
        if (sends) continue;
        const Word128 heard = load128(message.address);
        if (__any_sync(kAllLanes, heard.high != call_hash)) return SpinTimeout(launch.wait).fail(kWrongCall, other, 0), false;
        // The release also hands the first ring's counters and mailboxes on to other warps.
        if (lane < gridDim.x) release64(message.inbox + lane * sizeof(Signals) + kSignalsRelayedRows, ::min(heard.low, ~0ull - 1) + 1);
      }
    return true;
  }

  OX_INLINE bool await_relay() const {
    u64 word;
    for (SpinTimeout timeout(launch.wait); (word = acquire64(signals_in + kSignalsRelayedRows)) == 0; timeout.back_off(gridDim.x * launch.ranks))
      if (timeout.expires(kNoEntry, peer, 0)) return false;
    store64(signals_in + kSignalsRelayedRows, 0);
    peers[peer].source = kVeto, peers[peer].rows[0] = word - 1;
    return true;
  }

  // Copies the warp's share of all the rows that the rank can reach.
  OX_INLINE void pull() const {
    const u64 total = peers[launch.ranks - 1].pulled_end * launch.row_bytes;
    const u64 each = warp_share(total), end = ::min(total, (worker() + 1) * each);
    u64 at = worker() * each, first = 0;
#pragma unroll 1
    for (const PeerRows* from = peers; at < end; ++from) {
      const u64 last = from->pulled_end * launch.row_bytes, stop = ::min(end, last);
      if (at < stop) {
        copy(launch.output + from->first_row[0] * launch.row_bytes + (at - first), from->source + (at - first), stop - at);
        at = stop;
      }
      first = last;
    }
  }

  OX_INLINE u64 fragment_bytes(u32 other, bool sends) const {
    const bool is_remote = peers[other].is_remote;
    const u32 rings = is_remote ? launch.remote.rings : launch.local.rings;
    const u64 least = is_remote ? launch.remote.least_fragment_bytes : launch.local.least_fragment_bytes;
    return (::max((peers[other].rows[sends] * launch.row_bytes + rings - 1) / rings, least) + kWireBand - 1) / kWireBand * kWireBand;
  }

  OX_INLINE u32 fragments_of(u32 other, bool sends) const {
    const u64 each = fragment_bytes(other, sends);
    // Even without rows, a warp must see that the count has been sent.
    return ::max((peers[other].rows[sends] * launch.row_bytes + each - 1) / each, u64(sends && peers[other].is_remote));
  }

  OX_INLINE Message message_of(u32 other, bool sends) const {
    const Word128 fifos = load128(launch.routes + (launch.ranks + other) * sizeof(Route));
    Message message = {};
    message.inbox = load64(launch.routes + other * sizeof(Route));
    message.address = (sends ? launch.input : launch.output) + peers[other].first_row[sends] * launch.row_bytes;
    message.bytes = peers[other].rows[sends] * launch.row_bytes;
    message.peer = other, message.sends = sends, message.is_remote = peers[other].is_remote;
    message.outbox = message.is_remote && !sends ? fifos.low : fifos.high;
    message.ring_bytes = message.is_remote ? launch.remote.ring_bytes : launch.local.ring_bytes;
    return message;
  }

  // Whether a warp may take another turn after this outcome of one.
  static OX_INLINE bool goes_on(Outcome outcome, SpinTimeout& timeout, u32 cause, u32 other) {
    if (outcome == kMoved) timeout.reset();
    if (outcome == kMismatched) timeout.fail(kUnreceivedSend, other, 0);
    return outcome == kMoved || (outcome == kStuck && !__any_sync(kAllLanes, timeout.expires(cause, other, 0)));
  }

  // Deals the fragments of the staged messages to the warps, which take turns at theirs and never wait inside one.
  OX_INLINE void stage() const {
    constexpr u16 kFinished = 0xffff;
    StagedFragment* const own = (StagedFragment*)(peers + launch.ranks) + threadIdx.x / kWarp;
    u32 mine = 0;
#pragma unroll 1
    for (u32 queue = 0, first = 0, next = worker(); queue < 2 * launch.ranks; ++queue) {
      const u16 sends = queue < launch.ranks, other = (launch.rank + queue) % launch.ranks;
      const u32 end = first + peers[other].fragments[sends];
      // Within a node the handshake has settled the length, so the fragments need no head.
      const u16 stage = peers[other].is_remote ? kFresh : kStreaming;
#pragma unroll 1
      for (; next < end; next += workers()) own[mine++ * kWarps] = {0, other, sends, u16(next - first), stage};
      first = end;
    }
    SpinTimeout timeout(launch.wait);
    for (u32 unfinished = mine, turn = 0; unfinished > 0; turn = turn + 1 == mine ? 0 : turn + 1) {
      __syncwarp();
      StagedFragment fragment = own[turn * kWarps];
      if (fragment.stage == kFinished) continue;
      const Message message = message_of(fragment.peer, fragment.sends);
      const u64 each = fragment_bytes(fragment.peer, fragment.sends), start = fragment.channel * each, bytes = ::min(each, message.bytes - start);
      Subqueue subqueue = {fragment.done, 0, fragment.channel, fragment.stage, 0};
      Outcome outcome = subqueue.done == bytes ? kMoved : advance_ring(launch, message, subqueue, start, bytes);
      const bool is_over = subqueue.done == bytes && is_sent(launch, message, fragment.channel);
      if (subqueue.done == bytes && !is_over) outcome = kStuck;
      if (!goes_on(outcome, timeout, fragment.sends ? kNoRoom : kNoData, fragment.peer)) give_up(launch.wait, true);
      if (outcome == kStuck && is_remote(message)) timeout.back_off(workers());
      fragment.done = subqueue.done, fragment.stage = is_over ? kFinished : subqueue.stage;
      unfinished -= is_over;
      __syncwarp();
      own[turn * kWarps] = fragment;
    }
  }
};
