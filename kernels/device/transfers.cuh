// Grouped sends and receives.
//
// A message is spread over lanes, by its length alone, so both ends agree. One lane of the messages
// to or from one peer is a strand. Warps take turns at their strands and never wait inside one, so
// a group finishes in whatever order it was written. A short message goes through the lane's FIFO
// as flagged words. For a long one the receiver offers its buffer, and the sender fills it.
// The flags, or the offer, hold the message's length.
//
// A wide group whose peers are late goes on with few blocks, so that its wait leaves the SMs to others.
//
// In a communicator with network links every lane is a ring of plain bytes instead, with a fence
// before each count and the length ahead of each part. A network link has one such lane.

constexpr u32 kSlotRows = kSlotBytes / LL::kRow, kSlotWire = kSlotRows * kWireRow;

// How far a strand has come. All lanes of its warp write the same values.
struct Strand { u64 done; u32 message, lane, stage, unused; };
enum Stage : u32 { kFresh, kPosted, kStreaming, kOffered };
enum Outcome { kMoved, kStuck, kMismatched };

// Each end of a long message says that it is posted, by its number among the long ones of its queue.
OX_INLINE u64 number_of(const Group& group, const Message& message) {
  return load64(message.inbox + group.lanes + (message.sends ? kLaneOffersTaken : kLaneOffersMade)) + 1;
}
OX_INLINE void announce_posted(const Group& group, const Message& message) {
  store64(message.outbox + group.lanes + kLanePosted + message.sends * sizeof(u64), number_of(group, message));
}
OX_INLINE bool has_other_end(const Group& group, const Message& message) {
  return load64(message.inbox + group.lanes + kLanePosted + !message.sends * sizeof(u64)) >= number_of(group, message);
}

// One lane's part of one message.
class Part {
 public:
  OX_INLINE Part(const Group& group, const Message& message, Strand& strand)
      : message(message), strand(strand), thread(threadIdx.x % kWarp),
        ours(message.inbox + group.lanes + strand.lane * sizeof(Lane)),
        theirs(message.outbox + group.lanes + strand.lane * sizeof(Lane)),
        fifo((message.sends ? message.outbox : message.inbox) + group.lane_fifos + strand.lane * kLaneBytes),
        start(strand.lane * message.part_bytes),
        bytes(::min(message.part_bytes, message.bytes - ::min(start, message.bytes))) {}

  OX_INLINE bool is_done() const { return strand.done == bytes; }

#ifdef OX_NETWORK
  OX_INLINE Outcome advance_ring(const Group& group) {
    // Counts advance by whole lines, so that neither a length nor a ragged message misaligns the ring.
    constexpr u32 kLine = 128;
    const u32 head = strand.stage == kFresh ? kLine : 0;
    const bool sends = message.sends;
    const u32 counter = sends ? kLaneSent : kLaneReceived, told = sends ? kLaneFilled : kLaneEmptied;
    const u64 ring_bytes = message.ring_bytes, moved = load64(ours + counter);
    const u64 limit = acquire64(ours + (sends ? kLaneEmptied : kLaneFilled)) + (sends ? ring_bytes : 0);
    const u64 ready = __shfl_sync(kAllLanes, limit - moved, 0), within_ring = moved % ring_bytes;
    // A quarter at a time lets both ends work at once.
    const u64 length = ::min(::min(ready, ring_bytes / 4), ::min(ring_bytes - within_ring, head + bytes - strand.done));
    if (length == 0) return kStuck;
    const u64 offset = group.lane_fifos + strand.lane * ring_bytes + within_ring, buffer = message.address + start + strand.done;
    const u64 ring = (sends ? message.outbox : message.inbox) + offset;
    __syncwarp();
    if (head != 0 && sends && thread == 0) store64(ring, message.bytes);
    if (head != 0 && !sends && __any_sync(kAllLanes, load64(ring) != message.bytes)) return kMismatched;
    copy(sends ? ring + head : buffer, sends ? buffer : ring + head, length - head);
    __syncwarp();
    if (thread == 0) {
      const u64 next = moved + (length + kLine - 1) / kLine * kLine;
      store64(ours + counter, next);
      if (const u64 mailboxes = load64(ours + kLaneMailboxes)) {
        Poster poster(mailboxes + sends * sizeof(Mailbox), group.watch, message.peer, message.position);
        if (sends) poster.post_bytes(offset, length);
        poster.post_flag(group.lanes + told, next);
      } else {
        release64(theirs + told, next);
      }
    }
    __syncwarp();
    strand.done += length - head, strand.stage = kStreaming;
    return kMoved;
  }
#endif

  OX_INLINE Outcome advance(const Group& group) {
    if (strand.stage == kStreaming || !message.by_offer) return message.sends ? send_slot() : receive_slot();
    if (strand.stage == kFresh) {
      if (strand.lane == 0 && thread == 0) announce_posted(group, message);
      strand.stage = kPosted;
    }
    if (message.sends) return take_offer();
    return strand.stage == kPosted ? make_offer() : await_fill();
  }

 private:
  const Message& message;
  Strand& strand;
  const u32 thread;
  const u64 ours, theirs, fifo, start, bytes;

  OX_INLINE u32 slot_bytes() const { return ::min(bytes - strand.done, u64(kSlotBytes)); }
  OX_INLINE u64 slot(u64 count) const { return fifo + count % kSlots * kSlotWire + thread * 16; }
  OX_INLINE u64 slot_flags(u64 count) const { return flags_of(count, message.by_offer ? 0 : message.bytes); }

  // Counts one more in our own `field`. The warp may read it next.
  OX_INLINE void count(u32 field, u64 value) const {
    __syncwarp();
    if (thread == 0) store64(ours + field, value + 1);
    __syncwarp();
  }

  OX_INLINE Outcome send_slot() {
    const u64 sent = load64(ours + kLaneSent), emptied = load64(ours + kLaneEmptied);
    const Word128 wipes_due = load128(ours + kLaneWipesDue);
    const u64 from = message.address + start + strand.done;
    const u32 length = slot_bytes();
    u64 data[kSlotRows] = {};
    if ((from | length) % 8 == 0) {
#pragma unroll
      for (u32 i = 0; i < kSlotRows; ++i)
        if (const u32 at = i * LL::kRow + thread * 8; at < length) data[i] = load64(from + at);
    } else {
#pragma unroll
      for (u32 i = 0; i < kSlotRows; ++i)
        if (const u32 at = i * LL::kRow + thread * 8; at < length) data[i] = load_ragged(from + at, ::min(length - at, 8u)).low;
    }
    if (__any_sync(kAllLanes, sent - emptied >= kSlots)) return kStuck;
    // Now and then a slot is written in full, so that no word lives to see its flag come round again.
    static_assert(kSlots == 2);
    const bool wipes = sent >= (sent % kSlots ? wipes_due.high : wipes_due.low);
    const u32 written = wipes ? kSlotBytes : length;
#pragma unroll
    for (u32 i = 0; i < kSlotRows; ++i)
      if (i * LL::kRow + thread * 8 < written) store128(slot(sent) + i * kWireRow, flagged(data[i], slot_flags(sent)));
    if (wipes) count(kLaneWipesDue + sent % kSlots * 8, sent + kWipeInterval);
    count(kLaneSent, sent);
    strand.done += length;
    return kMoved;
  }

  OX_INLINE Outcome receive_slot() {
    const u64 received = load64(ours + kLaneReceived), to = message.address + start + strand.done;
    const u32 length = slot_bytes();
    Word128 words[kSlotRows] = {};
    // A few polls in a row save loading the counter again.
    for (int polls = 0;; ++polls) {
      if (polls == 4) return kStuck;
      bool ready = true;
#pragma unroll
      for (u32 i = 0; i < kSlotRows; ++i)
        if (i * LL::kRow + thread * 8 < length) words[i] = load128(slot(received) + i * kWireRow);
#pragma unroll
      for (u32 i = 0; i < kSlotRows; ++i) ready &= (i * LL::kRow + thread * 8 >= length) | has_flags(words[i], slot_flags(received));
      if (__all_sync(kAllLanes, ready)) break;
    }
    if (thread == 0) store64(theirs + kLaneEmptied, received + 1);
#pragma unroll
    for (u32 i = 0; i < kSlotRows; ++i) {
      const u32 at = i * LL::kRow + thread * 8;
      if (at >= length) continue;
      if ((to | length) % 8 == 0) store64(to + at, unflagged(words[i]));
      else store_ragged(to + at, ::min(length - at, 8u), {unflagged(words[i]), 0});
    }
    count(kLaneReceived, received);
    strand.done += length;
    return kMoved;
  }

  OX_INLINE Outcome make_offer() {
    const u64 made = load64(ours + kLaneOffersMade);
    const u64 word = thread == 1 ? message.bytes : message.offer;
    if (thread < 2) store128(theirs + kLaneOffer + thread * 16, flagged(word, flags_of(made + 1)));
    count(kLaneOffersMade, made);
    strand.stage = message.offer == kVeto ? kStreaming : kOffered;
    return kMoved;
  }

  OX_INLINE Outcome await_fill() {
    const u64 made = load64(ours + kLaneOffersMade);
    if (__any_sync(kAllLanes, acquire64(ours + kLaneFilled) < made)) return kStuck;
    strand.done = bytes;
    return kMoved;
  }

  OX_INLINE Outcome take_offer() {
    const u64 taken = load64(ours + kLaneOffersTaken);
    const Word128 address = load128(ours + kLaneOffer), length = load128(ours + kLaneOffer + 16);
    if (!__all_sync(kAllLanes, has_flags(address, flags_of(taken + 1)) & has_flags(length, flags_of(taken + 1)))) return kStuck;
    if (unflagged(length) != message.bytes) return kMismatched;
    count(kLaneOffersTaken, taken);
    if (unflagged(address) == kVeto) {
      strand.stage = kStreaming;
      return kMoved;
    }
    copy(unflagged(address) + start, message.address + start, bytes);
    __syncwarp();
    if (thread == 0) release64(theirs + kLaneFilled, taken + 1);
    strand.done = bytes;
    return kMoved;
  }

  OX_INLINE void copy(u64 to, u64 from, u64 bytes) const {
    const u64 regular = (to | from) % 16 == 0 ? bytes / 16 * 16 : 0;
    for (u64 at = thread * 16; at < regular; at += Simple::kLoadsInFlight * kWireRow) {
      Word128 packs[Simple::kLoadsInFlight] = {};
#pragma unroll
      for (u32 i = 0; i < Simple::kLoadsInFlight; ++i)
        if (at + i * kWireRow < regular) packs[i] = load128(from + at + i * kWireRow);
#pragma unroll
      for (u32 i = 0; i < Simple::kLoadsInFlight; ++i)
        if (at + i * kWireRow < regular) store128(to + at + i * kWireRow, packs[i]);
    }
    for (u64 at = regular + thread * 16; at < bytes; at += kWireRow) {
      const int length = ::min(bytes - at, 16ull);
      store_ragged(to + at, length, load_ragged(from + at, length));
    }
  }
};

// Our caller may now free the buffer, so a sender that comes late must not find it on offer.
// Says whether it was.
OX_INLINE bool withdraw(const Group& group, const Message* messages, const Strand& strand) {
  if (strand.stage != kOffered) return false;
  const u64 lane = group.lanes + strand.lane * sizeof(Lane);
  const u64 made = load64(messages[strand.message].inbox + lane + kLaneOffersMade);
  store128(messages[strand.message].outbox + lane + kLaneOffer, flagged(kVeto, flags_of(made - 1)));
  return true;
}

// The first message of the queue that a strand belongs to. Queues are in order of their strands.
OX_INLINE u32 queue_of(const Message* messages, u32 count, u32 strand) {
  u32 low = 0;
  for (u32 high = count; high - low > 1;) {
    const u32 middle = (low + high) / 2;
    if (messages[middle].first_strand <= strand) low = middle;
    else high = middle;
  }
  return messages[low].first_of_queue;
}

// Whether the first message of any queue soon has its other end posted. One warp calls this.
OX_INLINE bool a_peer_comes(const Group& group, const Message* messages) {
  for (u32 index = threadIdx.x; index < group.count; index += kWarp)
    if (messages[index].first_of_queue == index) announce_posted(group, messages[index]);
  for (const u64 start = nanoseconds();;) {
    bool has_come = false;
    for (u32 index = threadIdx.x; index < group.count; index += kWarp)
      has_come |= messages[index].first_of_queue == index && has_other_end(group, messages[index]);
    if (__any_sync(kAllLanes, has_come)) return true;
    if (__any_sync(kAllLanes, nanoseconds() - start > kLatePeerNs)) return false;
  }
}

// How many blocks serve the group. The first decides, and leaves each block a word to take.
OX_INLINE u32 agree_on_blocks(const Group& group, const Message* messages) {
  if (group.waiting_blocks == gridDim.x) return gridDim.x;
  const auto word_of = [&](u32 block) { return group.watch.states + block * sizeof(BlockState) + kStateGroupBlocks; };
  if (blockIdx.x == 0 && threadIdx.x < kWarp) {
    const u32 blocks = a_peer_comes(group, messages) ? gridDim.x : group.waiting_blocks;
    for (u32 block = threadIdx.x; block < gridDim.x; block += kWarp) store64(word_of(block), blocks);
  }
  u64 blocks = 0;
  if (threadIdx.x == 0) {
    while (blocks == 0) blocks = load64(word_of(blockIdx.x));
    store64(word_of(blockIdx.x), 0);
  }
  return __syncthreads_or(blocks == gridDim.x) ? gridDim.x : group.waiting_blocks;
}

extern "C" __global__ void __launch_bounds__(kMaxThreads) oxccl_transfers(const __grid_constant__ Group group) {
  extern __shared__ Strand strands[];
  constexpr u32 kFinished = ~0u;
  await_previous_kernel();
  const u64 failed = load64(group.watch.states + kStateFailed);
  const Message* messages = group.overflow ? (const Message*)group.overflow : group.messages;
  const u32 blocks = agree_on_blocks(group, messages);
  if (blockIdx.x >= blocks) return;
  // The next kernel would take the SMs that a waiting group has left.
  if (group.admits_early && blocks == gridDim.x) admit_next_kernel();
  const u32 warps = blockDim.x / kWarp, workers = blocks * warps;
  Strand* const first = strands + threadIdx.x / kWarp;
  u32 mine = 0;
  for (u32 index = threadIdx.x / kWarp * blocks + blockIdx.x; index < group.strands; index += workers) {
    const u32 message = queue_of(messages, group.count, index);
    first[mine++ * warps] = {0, message, index - messages[message].first_strand, kFresh, 0};
  }
  if (__any_sync(kAllLanes, failed != 0)) give_up(group.watch);

  Patience patience(group.watch);
  for (u32 unfinished = mine, turn = 0; unfinished > 0; turn = turn + 1 == mine ? 0 : turn + 1) {
    __syncwarp();
    Strand strand = first[turn * warps];
    if (strand.message == kFinished) continue;
    const Message message = messages[strand.message];
    Part part(group, message, strand);
#ifdef OX_NETWORK
    const Outcome outcome = part.is_done() ? kMoved : part.advance_ring(group);
#else
    const Outcome outcome = part.is_done() ? kMoved : part.advance(group);
#endif
    if (outcome == kMoved) patience.renew();
    if (outcome == kMismatched) patience.fail(kWrongLength, message.peer, message.position);
    const u32 cause = message.sends ? kNoRoom : kNoData;
    if (outcome == kMismatched ||
        (outcome == kStuck && __any_sync(kAllLanes, patience.runs_out(cause, message.peer, message.position)))) {
      bool was_on_offer = false;
      for (u32 index = 0; index < mine; ++index) was_on_offer |= withdraw(group, messages, first[index * warps]);
      give_up(group.watch, was_on_offer);
    }
    if (part.is_done()) {
      strand = {0, message.ends_queue ? kFinished : strand.message + 1, strand.lane, kFresh, 0};
      unfinished -= message.ends_queue;
    }
    __syncwarp();
    first[turn * warps] = strand;
  }
}

// Carries messages that do not fit into one launch's arguments to where `oxccl_transfers` reads them.
extern "C" __global__ void oxccl_post_messages(const __grid_constant__ Group group) {
  if (threadIdx.x < group.count) ((Message*)group.overflow)[threadIdx.x] = group.messages[threadIdx.x];
}
