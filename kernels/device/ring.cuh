// A warp's copies, and the rings of plain bytes that sends and all-to-all-v stage their messages in.

constexpr u32 kBatchBands = kBatchBytes / kWireBand;

// How far a subqueue has come. Lanes that write it together write the same values.
struct Subqueue { u64 done; u32 message, channel, stage, unused; };
enum Stage : u32 { kFresh, kPosted, kStreaming, kAddressSent };
enum Outcome { kMoved, kStuck, kMismatched };

OX_INLINE bool is_remote(const Message& message) {
#ifdef OX_NETWORK
  return message.is_remote;
#else
  return false;
#endif
}

// Copies as many whole words as `bytes` holds, with a whole warp, and says how many bytes those are.
template <class Word> __device__ __noinline__ u64 copy_words(u64 to, u64 from, u64 bytes) {
  constexpr u32 kLoads = 32;
  const u64 words = bytes / sizeof(Word);
  for (u64 at = threadIdx.x % kWarp; at < words; at += kLoads * kWarp) {
    const u32 left = ::min(words - at, u64(kLoads * kWarp));
    u32 values[kLoads] = {};
#pragma unroll
    for (u32 i = 0; i < kLoads; ++i)
      if (i * kWarp < left) values[i] = ((const volatile Word*)from + at)[i * kWarp];
#pragma unroll
    for (u32 i = 0; i < kLoads; ++i)
      if (i * kWarp < left) ((volatile Word*)to + at)[i * kWarp] = values[i];
  }
  return words * sizeof(Word);
}

// Copies with a whole warp, in the widest words that both addresses allow.
OX_INLINE void copy(u64 to, u64 from, u64 bytes, CachePolicy stores = evicts(false), CachePolicy loads = evicts(false)) {
  u64 regular = 0;
  if ((to | from) % 16 == 0) {
    regular = bytes / 16 * 16;
    for (u64 at = threadIdx.x % kWarp * 16; at < regular; at += kBatchBands * kWireBand) {
      const u32 left = ::min(regular - at, u64(kBatchBands * kWireBand));
      Word128 packs[kBatchBands] = {};
#pragma unroll
      for (u32 i = 0; i < kBatchBands; ++i)
        if (i * kWireBand < left) packs[i] = load128(from + at + i * kWireBand, loads);
#pragma unroll
      for (u32 i = 0; i < kBatchBands; ++i)
        if (i * kWireBand < left) store128(to + at + i * kWireBand, packs[i], stores);
    }
  } else if ((to | from) % 4 == 0) {
    regular = copy_words<u32>(to, from, bytes);
  } else if ((to | from) % 2 == 0) {
    regular = copy_words<u16>(to, from, bytes);
  }
  if (regular < bytes) copy_words<u8>(to + regular, from + regular, bytes - regular);
}

// Moves the next stretch of a fragment through its ring, with a whole warp. The fragment is `bytes` of the message from `start` on.
template <class AnyGroup>
OX_INLINE Outcome advance_ring(const AnyGroup& group, const Message& message, Subqueue& subqueue, u64 start, u64 bytes) {
  const u32 thread = threadIdx.x % kWarp;
  const u64 ours = message.inbox + group.channels + subqueue.channel * sizeof(Channel);
  const u64 theirs = message.outbox + group.channels + subqueue.channel * sizeof(Channel);
  const u32 head = subqueue.stage == kFresh ? kLineBytes : 0, ring_bytes = message.ring_bytes;
  const bool sends = message.sends;
  const u32 counter = sends ? kChannelSent : kChannelReceived, told = sends ? kChannelFilled : kChannelEmptied;
  const u32 first_ring = is_remote(message) ? 0 : group.first_ring;
  const u64 to_ring = first_ring * sizeof(Channel), counters = ours + to_ring;
#ifdef OX_NETWORK
  // A network link's words are across PCIe, so each load is issued as soon as its address is known.
  const u64 mailboxes = message.is_remote ? load64(ours + kChannelMailboxes) : 0;
#endif
  const u64 lines = ring_bytes / kLineBytes, moved = load64(counters + counter);
  const u64 limit = acquire64(counters + (sends ? kChannelEmptied : kChannelFilled)) + (sends ? lines : 0);
  const u64 ready = __shfl_sync(kAllLanes, limit - moved, 0) * kLineBytes, within_ring = moved % lines * kLineBytes;
  // Moving only some of the ring at a time lets both ends work at once. A proxy pays for each stretch.
  const u64 most = ::max(ring_bytes / (is_remote(message) ? 2 : 4), kBatchBytes);
  const u64 length = ::min(::min(ready, most), ::min(ring_bytes - within_ring, head + bytes - subqueue.done));
  if (length == 0) return kStuck;
  const u64 offset = group.channel_fifos + first_ring * kChannelBytes + subqueue.channel * ring_bytes + within_ring;
  const u64 ring = (sends || is_remote(message) ? message.outbox : message.inbox) + offset, buffer = message.address + start + subqueue.done;
  __syncwarp();
  if (head != 0 && sends && thread == 0) store64(ring, message.bytes);
  const u64 sent_bytes = head != 0 && !sends ? load64(ring) : message.bytes;
#ifdef OX_NETWORK
  const u64 mailbox = mailboxes + sends * sizeof(Mailbox);
  static_assert(kMailboxTaken == kMailboxPosted + sizeof(u64));
  const Word128 counts = load128_if(message.is_remote, mailbox + kMailboxPosted);
#endif
  const CachePolicy loads = evicts(group.is_long), stores = group.is_long && sends ? evicts_normally() : loads;
  copy(sends ? ring + head : buffer, sends ? buffer : ring + head, length - head, stores, loads);
  if (__any_sync(kAllLanes, sent_bytes != message.bytes)) return kMismatched;
  __syncwarp();
  if (thread == 0) {
    const u64 next = moved + (length + kLineBytes - 1) / kLineBytes;
    store64(counters + counter, next);
#ifdef OX_NETWORK
    if (message.is_remote) {
      MailboxWriter writer = {mailbox, u32(counts.low), u32(counts.high)};
      // The sender has the rest of the ring to go on with.
      const bool may_hold = !sends && length <= ring_bytes / 8;
      writer.post({may_hold ? kHold : offset, sends ? length : 0, ours - message.inbox + told, next, 0, 0}, group.wait, message.peer, message.position);
      store64(mailbox + kMailboxPosted, writer.posted);
    } else
#endif
    // A receiver needs no fence: its loads from the ring have returned, since it has stored their values.
    if (sends) release64(theirs + to_ring + told, next);
    else store64(theirs + to_ring + told, next);
  }
  __syncwarp();
  subqueue.done += length - head, subqueue.stage = kStreaming;
  return kMoved;
}

// Whether a whole warp may leave this `channel` of the message's queue. The network must have all that it has posted.
template <class AnyGroup> OX_INLINE bool is_sent(const AnyGroup& group, const Message& message, u32 channel) {
#ifdef OX_NETWORK
  if (message.is_remote && message.sends) {
    const u64 mailbox = load64(message.inbox + group.channels + channel * sizeof(Channel) + kChannelMailboxes) + sizeof(Mailbox);
    return __all_sync(kAllLanes, covers(load64(mailbox + kMailboxSent), load64(mailbox + kMailboxPosted)));
  }
#endif
  return true;
}
