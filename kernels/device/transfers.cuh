// Grouped sends and receives.
//
// A message is cut into *fragments*, one for each channel, by its length alone, so both ends agree. A queue
// is the messages to or from one peer, and a subqueue is one channel's fragments of them. Warps take turns
// at their subqueues and never wait inside one, so a group finishes in whatever order it was written.
//
// A short message goes through the channel's slots as flagged words, whose flags hold its length. For
// a long one the receiver sends its buffer's address and length, and the sender fills the buffer. If
// the address is a veto, the first channels carry the long message through a ring each: plain bytes,
// with a fence before each count. Plain bytes could pass for flags, so rings lie apart from the slots,
// in the FIFOs of the channels that no short message uses. They have those channels' counters too.
//
// In a group with batch counters, the channels of a queue's only message share its copying by batches, whatever their fragments.
//
// A wide group whose peers are late goes on with few blocks, so that its wait leaves the SMs to others.
//
// A network link has only rings, each with mailboxes of its own. All its messages go through them, with
// the length ahead of each fragment.

constexpr u32 kSlotBands = kSlotBytes / LL::kBand, kSlotWire = kSlotBands * kWireBand;

// Each end of a long message says that it is posted, by its number among the long ones of its queue.
OX_INLINE u64 number_of(const Group& group, const Message& message) {
  return load64(message.inbox + group.channels + (message.sends ? kChannelAddressesTaken : kChannelAddressesSent)) + 1;
}
OX_INLINE void announce_posted(const Group& group, const Message& message) {
  store64(message.outbox + group.channels + kChannelPosted + message.sends * sizeof(u64), number_of(group, message));
}
OX_INLINE bool is_peer_posted(const Group& group, const Message& message) {
  return load64(message.inbox + group.channels + kChannelPosted + !message.sends * sizeof(u64)) >= number_of(group, message);
}

// One channel's fragment of one message.
class Fragment {
 public:
  OX_INLINE Fragment(const Group& group, const Message& message, Subqueue& subqueue)
      : message(message), subqueue(subqueue), thread(threadIdx.x % kWarp),
        ours(message.inbox + group.channels + subqueue.channel * sizeof(Channel)),
        theirs(message.outbox + group.channels + subqueue.channel * sizeof(Channel)),
        fifo((message.sends ? message.outbox : message.inbox) + group.channel_fifos + subqueue.channel * kChannelBytes),
        fragment_bytes(subqueue.stage == kStreaming ? message.ring_fragment_bytes : message.fragment_bytes),
        start(subqueue.channel * fragment_bytes), bytes(::min(fragment_bytes, message.bytes - ::min(start, message.bytes))) {}

  OX_INLINE bool is_done() const { return subqueue.done == bytes; }

  OX_INLINE Outcome advance(const Group& group, bool admits) {
    if (subqueue.stage == kStreaming || is_remote(message)) return advance_ring(group, message, subqueue, start, bytes);
    if (!message.is_long) return message.sends ? send_slot() : receive_slot();
    if (subqueue.stage == kFresh) {
      if (subqueue.channel == 0 && thread == 0) announce_posted(group, message);
      subqueue.stage = kPosted;
    }
    if (message.sends) return take_address(group, admits);
    return subqueue.stage == kPosted ? send_address(group) : await_sender();
  }

 private:
  const Message& message;
  Subqueue& subqueue;
  const u32 thread;
  const u64 ours, theirs, fifo, fragment_bytes, start, bytes;

  OX_INLINE u32 slot_bytes() const { return ::min(bytes - subqueue.done, u64(kSlotBytes)); }
  OX_INLINE u64 slot(u64 count) const { return fifo + count % kSlots * kSlotWire + thread * 16; }
  OX_INLINE u64 slot_flags(u64 count) const { return flags_of(count, message.bytes); }

  // Stores `value` + 1 in this rank's counter `field`, where the whole warp may read it next.
  OX_INLINE void count(u32 field, u64 value) const {
    __syncwarp();
    if (thread == 0) store64(ours + field, value + 1);
    __syncwarp();
  }

  OX_INLINE Outcome send_slot() {
    const u64 sent = load64(ours + kChannelSent), emptied = load64(ours + kChannelEmptied);
    const Word128 wipes_due = load128(ours + kChannelWipesDue);
    const u64 from = message.address + start + subqueue.done;
    const u32 length = slot_bytes();
    u64 data[kSlotBands] = {};
    if ((from | length) % 8 == 0) {
#pragma unroll
      for (u32 i = 0; i < kSlotBands; ++i)
        if (const u32 at = i * LL::kBand + thread * 8; at < length) data[i] = load64(from + at);
    } else {
#pragma unroll
      for (u32 i = 0; i < kSlotBands; ++i)
        if (const u32 at = i * LL::kBand + thread * 8; at < length) data[i] = load_ragged(from + at, ::min(length - at, 8u)).low;
    }
    if (__any_sync(kAllLanes, sent - emptied >= kSlots)) return kStuck;
    // Now and then a slot is written in full, so that no word keeps its flag until the count wraps.
    static_assert(kSlots == 2);
    const bool wipes = sent >= (sent % kSlots ? wipes_due.high : wipes_due.low);
    const u32 written = wipes ? kSlotBytes : length;
#pragma unroll
    for (u32 i = 0; i < kSlotBands; ++i)
      if (i * LL::kBand + thread * 8 < written) store128(slot(sent) + i * kWireBand, flagged(data[i], slot_flags(sent)));
    if (wipes) count(kChannelWipesDue + sent % kSlots * 8, sent + kWipeInterval);
    count(kChannelSent, sent);
    subqueue.done += length;
    return kMoved;
  }

  OX_INLINE Outcome receive_slot() {
    const u64 received = load64(ours + kChannelReceived), to = message.address + start + subqueue.done;
    const u32 length = slot_bytes();
    Word128 words[kSlotBands] = {};
    // A few polls in a row save loading the counter again.
    for (int polls = 0;; ++polls) {
      if (polls == 4) return kStuck;
      bool ready = true;
#pragma unroll
      for (u32 i = 0; i < kSlotBands; ++i)
        if (i * LL::kBand + thread * 8 < length) words[i] = load128(slot(received) + i * kWireBand);
#pragma unroll
      for (u32 i = 0; i < kSlotBands; ++i) ready &= (i * LL::kBand + thread * 8 >= length) | has_flags(words[i], slot_flags(received));
      if (__all_sync(kAllLanes, ready)) break;
    }
    if (thread == 0) store64(theirs + kChannelEmptied, received + 1);
#pragma unroll
    for (u32 i = 0; i < kSlotBands; ++i) {
      const u32 at = i * LL::kBand + thread * 8;
      if (at >= length) continue;
      if ((to | length) % 8 == 0) store64(to + at, unflagged(words[i]));
      else store_ragged(to + at, ::min(length - at, 8u), {unflagged(words[i]), 0});
    }
    count(kChannelReceived, received);
    subqueue.done += length;
    return kMoved;
  }

  // Whether this channel carries some of the message through its ring, once the receiver has sent `address`.
  // After a veto the other channels still answer, or the next address could replace one that is unread.
  OX_INLINE bool takes_ring(u64 address) const { return address == kVeto && subqueue.channel * message.ring_fragment_bytes < message.bytes; }

  OX_INLINE Outcome send_address(const Group& group) {
    const u64 made = load64(ours + kChannelAddressesSent);
    const u64 address = is_stale(group.stale_word) ? kVeto : message.recv_address, word = thread == 1 ? message.bytes : address;
    if (thread < 2) store128(theirs + kChannelRecvAddress + thread * 16, flagged(word, flags_of(made + 1)));
    count(kChannelAddressesSent, made);
    subqueue.stage = takes_ring(address) ? kStreaming : kAddressSent;
    return kMoved;
  }

  OX_INLINE Outcome await_sender() {
    const u64 made = load64(ours + kChannelAddressesSent);
    if (__any_sync(kAllLanes, acquire64(ours + kChannelAddressesDone) < made)) return kStuck;
    subqueue.done = bytes;
    return kMoved;
  }

  OX_INLINE Outcome take_address(const Group& group, bool admits) {
    const u64 taken = load64(ours + kChannelAddressesTaken);
    const Word128 address = load128(ours + kChannelRecvAddress), length = load128(ours + kChannelRecvAddress + 16);
    if (!__all_sync(kAllLanes, has_flags(address, flags_of(taken + 1)) & has_flags(length, flags_of(taken + 1)))) return kStuck;
    if (unflagged(length) != message.bytes) return kMismatched;
    if (admits) admit_next_kernel();
    count(kChannelAddressesTaken, taken);
    if (takes_ring(unflagged(address))) {
      subqueue.stage = kStreaming;
      return kMoved;
    }
    if (unflagged(address) == kVeto) {
      if (thread == 0) store64(theirs + kChannelAddressesDone, taken + 1);
    } else {
      // Equally long messages of one queue may have the same buffer, where the later one must win.
      const bool draws = group.batch_counters != 0 && message.first_of_queue == subqueue.message && message.ends_queue;
      if (!draws) copy(unflagged(address) + start, message.address + start, bytes);
      else if (!copy_batches(unflagged(address), group.batch_counters + subqueue.message * sizeof(u32), flags_of(taken + 1))) return kStuck;
      __syncwarp();
      if (thread == 0) release64(theirs + kChannelAddressesDone, taken + 1);
    }
    subqueue.done = bytes;
    return kMoved;
  }

  // Copies the message's next batch until none is left, in place of this channel's fragment. All channels then move through
  // memory together, which took 3 to 4% less on an H100. Fails if the receiver withdraws the address that had these `flags`.
  OX_INLINE bool copy_batches(u64 to, u64 counter, u64 flags) const {
    const u32 batches = (message.bytes - 1) / kBatchBytes + 1, channels = (message.bytes - 1) / fragment_bytes + 1;
    // Each channel draws one number too many, and the last of those returns the counter to 0.
    const auto draw = [&] { return thread == 0 ? atomicInc((u32*)counter, batches + channels - 1) : 0; };
    for (u32 next = draw();;) {
      const u64 at = u64(__shfl_sync(kAllLanes, next, 0)) * kBatchBytes;
      if (at >= message.bytes) return true;
      next = draw();
      const Word128 address = load128(ours + kChannelRecvAddress);
      copy(to + at, message.address + at, ::min(message.bytes - at, u64(kBatchBytes)));
      if (!__all_sync(kAllLanes, has_flags(address, flags))) return false;
    }
  }
};

// Takes back a receive address after a failure, since the caller may now free the buffer. Says whether
// one was out.
OX_INLINE bool withdraw(const Group& group, const Message* messages, const Subqueue& subqueue) {
  if (subqueue.stage != kAddressSent) return false;
  const u64 channel = group.channels + subqueue.channel * sizeof(Channel);
  const u64 made = load64(messages[subqueue.message].inbox + channel + kChannelAddressesSent);
  store128(messages[subqueue.message].outbox + channel + kChannelRecvAddress, flagged(kVeto, flags_of(made - 1)));
  return true;
}

// The first message of the queue that a subqueue belongs to. Queues are in order of their subqueues.
OX_INLINE u32 queue_of(const Message* messages, u32 count, u32 subqueue) {
  u32 low = 0;
  for (u32 high = count; high - low > 1;) {
    const u32 middle = (low + high) / 2;
    if (messages[middle].first_subqueue <= subqueue) low = middle;
    else high = middle;
  }
  return messages[low].first_of_queue;
}

// Whether the first message of any queue soon has its other end posted. One warp calls this.
OX_INLINE bool any_peer_posts(const Group& group, const Message* messages) {
  for (u32 index = threadIdx.x; index < group.count; index += kWarp)
    if (messages[index].first_of_queue == index) announce_posted(group, messages[index]);
  for (const u64 start = nanoseconds();;) {
    bool has_come = false;
    for (u32 index = threadIdx.x; index < group.count; index += kWarp)
      has_come |= messages[index].first_of_queue == index && is_peer_posted(group, messages[index]);
    if (__any_sync(kAllLanes, has_come)) return true;
    if (__any_sync(kAllLanes, nanoseconds() - start > kLatePeerNs)) return false;
  }
}

// How many blocks serve the group. Block 0 decides, and writes the answer into each block's state.
OX_INLINE u32 agree_on_blocks(const Group& group, const Message* messages) {
  if (group.waiting_blocks == gridDim.x) return gridDim.x;
  if (blockIdx.x == 0 && threadIdx.x < kWarp) {
    const u32 blocks = any_peer_posts(group, messages) ? gridDim.x : group.waiting_blocks;
    for (u32 block = threadIdx.x; block < gridDim.x; block += kWarp) tell_block(group.wait, block, blocks);
  }
  return all_blocks_run(group.wait) ? gridDim.x : group.waiting_blocks;
}

// Whether a whole warp may leave a subqueue that has moved all its messages.
//
// Loads of one word in host memory take a microsecond each, one after another. So only a queue's first
// channel reads the series there, and keeps a copy on the GPU. An old copy is still true.
OX_INLINE bool may_leave(const Group& group, const Message& message, u32 channel) {
#ifdef OX_NETWORK
  if (message.is_remote && message.sends) {
    const u64 copy = group.wait.states + kStateGroupSeries;
    if (__any_sync(kAllLanes, is_followed(group.number, load64(copy)))) return true;
    const u64 series = channel == 0 ? load64(group.wait.report + kReportGroupSeries) : 0;
    const bool has_left = is_sent(group, message, channel);
    if (channel == 0) store64(copy, series);
    return has_left;
  }
#endif
  return true;
}

extern "C" __global__ void __launch_bounds__(kMaxThreads, 1) oxccl_transfers(const __grid_constant__ Group group) {
  extern __shared__ Subqueue subqueues[];
  constexpr u32 kFinished = ~0u;
  // The deal of subqueues overlaps with the previous kernel if it can, and otherwise with the load of `failed`.
  const bool deals_early = group.admits_early && group.overflow == 0 && group.waiting_blocks == gridDim.x;
  if (!deals_early) await_previous_kernel();
  const Message* messages = group.overflow ? (const Message*)group.overflow : group.messages;
  const u32 blocks = agree_on_blocks(group, messages);
  if (blockIdx.x >= blocks) return;
  // The next kernel would take the SMs that a waiting group has left.
  const bool admits = group.admits_early && blocks == gridDim.x;
  u64 failed = 0;
  const auto enter = [&] {
    await_previous_kernel();
    failed = load64(group.wait.states + blockIdx.x * sizeof(BlockState) + kStateFailed);
    if (admits && !group.admits_after_address) admit_next_kernel();
  };
  if (!deals_early) enter();
  const u32 warps = blockDim.x / kWarp, workers = blocks * warps;
  Subqueue* const first = subqueues + threadIdx.x / kWarp;
  u32 mine = 0;
  // Each lane takes a round of the deal. Only the first channels of a queue have rings, so each round is shifted by that many.
  for (u32 round = threadIdx.x % kWarp; round - threadIdx.x % kWarp == mine; round += kWarp) {
    const u32 index = round * workers + (threadIdx.x / kWarp * blocks + blockIdx.x + round * group.rings) % workers;
    if (index < group.subqueues) {
      const u32 message = queue_of(messages, group.count, index);
      first[round * warps] = {0, message, index - messages[message].first_subqueue, kFresh, 0};
    }
    mine += __popc(__ballot_sync(kAllLanes, index < group.subqueues));
  }
  if (deals_early) enter();
  if (__any_sync(kAllLanes, failed != 0)) give_up(group.wait);

  SpinTimeout timeout(group.wait);
  for (u32 unfinished = mine, turn = 0; unfinished > 0; turn = turn + 1 == mine ? 0 : turn + 1) {
    __syncwarp();
    Subqueue subqueue = first[turn * warps];
    if (subqueue.message == kFinished) continue;
    const Message message = messages[subqueue.message];
    Fragment fragment(group, message, subqueue);
    Outcome outcome = fragment.is_done() ? kMoved : fragment.advance(group, admits);
    const bool is_over = fragment.is_done() && (!message.ends_queue || may_leave(group, message, subqueue.channel));
    if (fragment.is_done() && !is_over) outcome = kStuck;
    if (outcome == kMoved) timeout.reset();
    if (outcome == kMismatched) timeout.fail(kWrongLength, message.peer, message.position);
    const u32 cause = message.sends ? kNoRoom : kNoData;
    if (outcome == kMismatched ||
        (outcome == kStuck && __any_sync(kAllLanes, timeout.expires(cause, message.peer, message.position)))) {
      bool had_sent_address = false;
      for (u32 index = 0; index < mine; ++index) had_sent_address |= withdraw(group, messages, first[index * warps]);
      give_up(group.wait, had_sent_address);
    }
    if (outcome == kStuck && is_remote(message)) timeout.back_off(::min(workers, group.subqueues));
    if (is_over) {
      subqueue = {0, message.ends_queue ? kFinished : subqueue.message + 1, subqueue.channel, kFresh, 0};
      unfinished -= message.ends_queue;
    }
    __syncwarp();
    first[turn * warps] = subqueue;
  }
}

// Carries messages that do not fit into one launch's arguments to where `oxccl_transfers` reads them.
extern "C" __global__ void oxccl_post_messages(const __grid_constant__ Group group) {
  if (threadIdx.x < group.count) ((Message*)group.overflow)[threadIdx.x] = group.messages[threadIdx.x];
}
