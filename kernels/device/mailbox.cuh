// Network links. A kernel writes a local outbox, and tells the proxy thread what to send of it.

// Whether a mailbox's count of `sent` ops has reached `count`, by their low bits.
OX_INLINE bool covers(u32 sent, u32 count) { return int(sent - count) >= 0; }

// Whether a call of the `series` has been launched after that with this `number`. It waits for the network in that one's place.
OX_INLINE bool is_followed(u32 number, u64 series) {
  const u32 first = series >> 32;
  return number - first < u32(series) - first;
}

// One thread's use of a mailbox, with the low bits of its counts. `taken` may lag behind the proxy's.
struct MailboxWriter {
  u64 mailbox;
  u32 posted, taken;

  // The op's bytes must have been written before the thread's last barrier. If it has none, it may only
  // give credit for loads that have returned.
  //
  // The proxy makes room whatever the peers do. After an abort it sends nothing, so ops may be dropped.
  OX_INLINE void post(ProxyOp op, const WaitContext& wait, u32 peer, u32 tick) {
    // The counts' loads may still be on their way, and then overlap with the fence.
    if (op.bytes != 0) asm volatile("fence.acq_rel.sys;" ::: "memory");
    for (SpinTimeout timeout(wait); posted - taken >= kMailboxSlots; taken = acquire64(mailbox + kMailboxTaken))
      if (timeout.expires(kNoRoom, peer, tick)) return;
    const u64 slot = mailbox + kMailboxOps + posted % kMailboxSlots * sizeof(ProxyOp), mark = ~posted / kMailboxSlots & 1;
    store128(slot, {2 * op.offset + mark, 2 * op.bytes + mark});
    store128(slot + sizeof(Word128), {2 * op.flag_offset + mark, 2 * op.flag + mark});
    store128(slot + 2 * sizeof(Word128), {2 * op.hash_offset + mark, 2 * op.call_hash + mark});
    ++posted;
  }
};
