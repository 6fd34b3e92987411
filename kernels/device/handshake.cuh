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
