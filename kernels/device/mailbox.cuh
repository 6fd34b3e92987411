// Network links. A kernel writes a local outbox, and tells the proxy thread what to send of it.

// One thread's use of a mailbox. The bytes that it posts must have been written before its last barrier.
class MailboxWriter {
 public:
  OX_INLINE MailboxWriter(u64 mailbox, const WaitContext& wait, u32 peer, u32 tick)
      : MailboxWriter(mailbox, load64(mailbox + kMailboxPosted), acquire64(mailbox + kMailboxTaken), wait, peer, tick) {}

  // Goes on from the counts of an earlier writer, which saves reading them across PCIe.
  OX_INLINE MailboxWriter(u64 mailbox, u64 posted, u64 taken, const WaitContext& wait, u32 peer, u32 tick)
      : posted(posted), taken(taken), mailbox(mailbox), wait(wait), peer(peer), tick(tick) {}

  u64 posted, taken;

  // Offsets count from the start of the link.
  OX_INLINE void post_bytes(u64 offset, u64 bytes) { post(offset, bytes, 0); }

  // Posts the last op and publishes all. The peer sees the flag after all the bytes.
  OX_INLINE void post_flag(u64 offset, u64 flag) {
    post(offset, 0, flag);
    release64(mailbox + kMailboxPosted, posted);
  }

 private:
  const u64 mailbox;
  const WaitContext& wait;
  const u32 peer, tick;

  // The proxy makes room whatever the peers do. After an abort it sends nothing, so ops may be dropped.
  OX_INLINE void post(u64 offset, u64 bytes, u64 flag) {
    if (posted - taken >= kMailboxSlots) release64(mailbox + kMailboxPosted, posted);
    for (SpinTimeout timeout(wait); posted - taken >= kMailboxSlots; taken = acquire64(mailbox + kMailboxTaken))
      if (timeout.expires(kNoRoom, peer, tick)) return;
    const u64 op = mailbox + kMailboxOps + posted++ % kMailboxSlots * sizeof(ProxyOp);
    store64(op + kProxyOpOffset, offset);
    store64(op + kProxyOpBytes, bytes);
    store64(op + kProxyOpFlag, flag);
  }
};
