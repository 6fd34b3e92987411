// What the kernels for short calls share.

OX_INLINE RoundOperand round_operand(u64 operands, u32 slot) {
  const Word128 bits = load128(operands + slot * sizeof(RoundOperand));
  RoundOperand operand;
  memcpy(&operand, &bits, sizeof(operand));
  return operand;
}

// A thread's packs of a round's sources, as a shape's code asks for them. `word` is the round's.
template <class Op> struct RoundSources {
  Word128 packs[kRoundOperands];
  u32 word, weight;

  template <int kSources, int kCount> OX_INLINE auto terms(int) const {
    typename Strip<Simple, Op, 1, false>::template Terms<kSources, kCount> terms;
#pragma unroll
    for (int s = 0; s < kCount; ++s) {
      terms.loaded.value[s].band[0] = packs[s];
      terms.weights[s] = word >> 2 * kRoundOperands >> s & 1 ? __uint_as_float(weight) : 1.0f;
    }
    return terms;
  }
  template <class Reduce> OX_INLINE Packs<1> by_bands(Reduce reduce) const { return {{reduce(0).rounded()}}; }
  OX_INLINE Packs<1> zeros() const { return {}; }
};

// `pack` gives each of the first `kCount` sources.
template <class Op, int kCount, class Pack> OX_INLINE RoundSources<Op> round_sources(u32 word, u64 scalar, Pack pack) {
  RoundSources<Op> sources = {{}, word, u32(scalar)};
#pragma unroll
  for (int s = 0; s < kCount; ++s) sources.packs[s] = pack(s);
  return sources;
}
