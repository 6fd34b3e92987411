// Network links. A kernel writes a local outbox, and tells the proxy thread what to send of it.

#define OX_NETWORK

// One thread's use of a mailbox. Whatever it posts must have been written before its last barrier.
class Poster {
 public:
  OX_INLINE Poster(u64 mailbox, const Watch& watch, u32 peer, u32 step)
      : mailbox(mailbox), watch(watch), peer(peer), step(step),
        posted(load64(mailbox + kMailboxPosted)), taken(acquire64(mailbox + kMailboxTaken)) {}

  // Offsets count from the start of the link.
  OX_INLINE void post_bytes(u64 offset, u64 bytes) { post(offset, bytes, 0); }
  OX_INLINE void post_word(u64 offset, u64 word) { post(offset, 0, word); }

  // Comes last. The peer sees the flag after all the bytes.
  OX_INLINE void post_flag(u64 offset, u64 flag) {
    post_word(offset, flag);
    release64(mailbox + kMailboxPosted, posted);
  }

 private:
  const u64 mailbox;
  const Watch& watch;
  const u32 peer, step;
  u64 posted, taken;

  // The proxy makes room whatever the peers do. After an abort it sends nothing, so notes may be lost.
  OX_INLINE void post(u64 offset, u64 bytes, u64 flag) {
    if (posted - taken >= kMailboxSlots) release64(mailbox + kMailboxPosted, posted);
    for (Patience patience(watch); posted - taken >= kMailboxSlots; taken = acquire64(mailbox + kMailboxTaken))
      if (patience.runs_out(kNoRoom, peer, step)) return;
    const u64 note = mailbox + kMailboxNotes + posted++ % kMailboxSlots * sizeof(Note);
    store64(note + kNoteOffset, offset);
    store64(note + kNoteBytes, bytes);
    store64(note + kNoteFlag, flag);
  }
};
