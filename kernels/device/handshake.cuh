// The handshake with which a direct call or an all-to-all-v begins: four flagged words for each peer.

OX_INLINE u32 handshake_offset(u64 handshakes) {
  return kSignalsHandshakeWords + handshakes % 2 * sizeof(Signals::handshake_words[0]);
}

// The last word is the call hash in any call, so a peer that is in another kind finds the wrong one.
OX_INLINE void send_handshake(u64 words, u64 flags, u64 first, u64 second, u64 third, u64 call_hash) {
  store128(words, flagged(first, flags));
  store128(words + 16, flagged(second, flags));
  store128(words + 32, flagged(third, flags));
  store128(words + 48, flagged(call_hash, flags));
}

// Polls briefly for a peer's first two words, and says whether they came with our `call_hash`.
OX_INLINE bool poll_handshake(const WaitContext& wait, u64 words, u64 flags, u64 call_hash, u64& first, u64& second) {
  SpinTimeout timeout(wait);
  bool agreed;
#pragma unroll 1
  do {
    const Word128 their_first = load128(words), their_second = load128(words + 16), their_hash = load128(words + 48);
    agreed = has_flags(their_first, flags) & has_flags(their_second, flags) & has_flags(their_hash, flags) & (unflagged(their_hash) == call_hash);
    first = unflagged(their_first), second = unflagged(their_second);
  } while (!agreed && !timeout.is_due());
  return agreed;
}
