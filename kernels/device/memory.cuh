// Loads, stores and waits. Any address may be a peer's, so every access has system scope.

#define OX_INLINE __device__ __forceinline__

constexpr u32 kWarp = 32;
constexpr u32 kAllLanes = 0xffffffffu;

struct Word128 { u64 low, high; };

OX_INLINE u32 load32(u64 address) {
  u32 value;
  asm volatile("ld.relaxed.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  return value;
}

OX_INLINE u64 load64(u64 address) {
  u64 value;
  asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  return value;
}

OX_INLINE Word128 load128(u64 address) {
  Word128 value;
  asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(value.low), "=l"(value.high) : "l"(address) : "memory");
  return value;
}

OX_INLINE u64 acquire64(u64 address) {
  u64 value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  return value;
}

OX_INLINE void store64(u64 address, u64 value) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" :: "l"(address), "l"(value) : "memory");
}

OX_INLINE void store128(u64 address, Word128 value) {
  asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};"
               :: "l"(address), "l"(value.low), "l"(value.high) : "memory");
}

// These have predicates in place of branches.
OX_INLINE Word128 load128_if(u32 condition, u64 address) {
  Word128 value = {};
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0;\n@p ld.relaxed.sys.global.v2.u64 {%0, %1}, [%3]; }"
               : "+l"(value.low), "+l"(value.high) : "r"(condition), "l"(address) : "memory");
  return value;
}

OX_INLINE void store32_if(u32 condition, u64 address, u32 value) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0;\n@p st.relaxed.sys.global.u32 [%1], %2; }"
               :: "r"(condition), "l"(address), "r"(value) : "memory");
}

OX_INLINE void store64_if(u32 condition, u64 address, u64 value) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0;\n@p st.relaxed.sys.global.u64 [%1], %2; }"
               :: "r"(condition), "l"(address), "l"(value) : "memory");
}

OX_INLINE void store128_if(u32 condition, u64 address, Word128 value) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0;\n@p st.relaxed.sys.global.v2.u64 [%1], {%2, %3}; }"
               :: "r"(condition), "l"(address), "l"(value.low), "l"(value.high) : "memory");
}

OX_INLINE void release64(u64 address, u64 value) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" :: "l"(address), "l"(value) : "memory");
}

// How long the L2 cache keeps what an access touches.
struct CachePolicy { u64 bits; };

#if __CUDA_ARCH__ >= 800
// Marks lines to go `first`, or leaves their priority alone. `evict_normal` costs calls that just fit the cache 9%.
OX_INLINE CachePolicy evicts(bool first) {
  u64 soon, usual;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(soon));
  asm("createpolicy.fractional.L2::evict_unchanged.b64 %0;" : "=l"(usual));
  return {first ? soon : usual};
}

// For a store to lines that an earlier load had marked to go first.
OX_INLINE CachePolicy evicts_normally() {
  u64 normal;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
  return {normal};
}

OX_INLINE Word128 load128(u64 address, CachePolicy policy) {
  Word128 value;
  asm volatile("ld.relaxed.sys.global.L2::cache_hint.v2.u64 {%0, %1}, [%2], %3;"
               : "=l"(value.low), "=l"(value.high) : "l"(address), "l"(policy.bits) : "memory");
  return value;
}

OX_INLINE void store128(u64 address, Word128 value, CachePolicy policy) {
  asm volatile("st.relaxed.sys.global.L2::cache_hint.v2.u64 [%0], {%1, %2}, %3;"
               :: "l"(address), "l"(value.low), "l"(value.high), "l"(policy.bits) : "memory");
}
#else
OX_INLINE CachePolicy evicts(bool) { return {}; }
OX_INLINE CachePolicy evicts_normally() { return {}; }
OX_INLINE Word128 load128(u64 address, CachePolicy) { return load128(address); }
OX_INLINE void store128(u64 address, Word128 value, CachePolicy) { store128(address, value); }
#endif

// The first `bytes` of 16, at any alignment. The rest reads as zero.
__device__ __noinline__ Word128 load_ragged(u64 address, int bytes) {
  u32 words[4] = {};
  if (((address | bytes) & 3) == 0) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (4 * i < bytes) words[i] = ((const volatile u32*)address)[i];
  } else {
#pragma unroll
    for (int i = 0; i < 16; ++i)
      if (i < bytes) words[i / 4] |= u32(((const volatile u8*)address)[i]) << i % 4 * 8;
  }
  return {words[0] | u64(words[1]) << 32, words[2] | u64(words[3]) << 32};
}

__device__ __noinline__ void store_ragged(u64 address, int bytes, Word128 value) {
  const u32 words[4] = {u32(value.low), u32(value.low >> 32), u32(value.high), u32(value.high >> 32)};
  if (((address | bytes) & 3) == 0) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (4 * i < bytes) ((volatile u32*)address)[i] = words[i];
  } else {
#pragma unroll
    for (int i = 0; i < 16; ++i)
      if (i < bytes) ((volatile u8*)address)[i] = words[i / 4] >> i % 4 * 8;
  }
}

// The two 32-bit flags of a word. Each has the low bits of a count, which tell new data from old,
// then its half of the call hash's low bits, and a 1, so that zeros match no flag.
OX_INLINE u64 flags_of(u32 count, u32 call_hash = 0) {
  const auto flag = [&](u32 bits) { return count << kCountShift | bits % (1u << kCountShift) | 1; };
  return flag(call_hash << 1) | u64(flag(call_hash >> (kCountShift - 2))) << 32;
}

// A flagged word: 8 bytes of data, each half beside a flag. It needs only 8-byte stores to be atomic.
OX_INLINE Word128 flagged(u64 data, u64 flags) {
  return {u32(data) | flags << 32, data >> 32 | flags >> 32 << 32};
}
// Zero if the word has these flags.
OX_INLINE u32 wrong_flags(Word128 word, u64 flags) {
  return (u32(word.low >> 32) ^ u32(flags)) | (u32(word.high >> 32) ^ u32(flags >> 32));
}
OX_INLINE bool has_flags(Word128 word, u64 flags) { return wrong_flags(word, flags) == 0; }
OX_INLINE u64 unflagged(Word128 word) { return u32(word.low) | word.high << 32; }

// The stream may start a kernel before the one ahead of it has ended. Until this returns, only
// memory that never changes may be relied on.
OX_INLINE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

OX_INLINE void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Whether a graph has found other memory under its buffers than its peers have mapped.
OX_INLINE bool is_stale(u64 stale_word) { return stale_word != 0 && load64(stale_word) != 0; }

OX_INLINE u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// Ends a thread of a failed call, but only once the program has released the call. Until then the
// kernel keeps its stream's later work from running on an invalid result.
//
// If `peers_have_buffers`, those peers get time to finish before the program can reuse the buffers.
OX_INLINE void give_up(const WaitContext& wait, bool peers_have_buffers = false) {
#pragma unroll 1
  for (u32 block = 0; block < wait.blocks; ++block) store64(wait.states + block * sizeof(BlockState) + kStateFailed, 1);
  store64(wait.report + kReportGaveUp, 1);
  const u64 earliest = nanoseconds() + peers_have_buffers * kPeerAccessNs;
  while (load64(wait.report + kReportReleased) == 0 || nanoseconds() < earliest) __nanosleep(1000000);
  asm volatile("exit;");
}

// Whether a call has failed, for a thread block that has run a logical block and has another. A thread that
// has given up is gone, so the rest must then not go on.
OX_INLINE bool has_failed(u64 block_state) {
  __syncthreads();
  return __syncthreads_or(load64(block_state + kStateFailed));
}

// Tells `block` how many of the grid's blocks run.
OX_INLINE void tell_block(const WaitContext& wait, u32 block, u32 running) {
  store64(wait.states + block * sizeof(BlockState) + kStateRunningBlocks, running);
}

// Waits until this block has been told, or a call has failed.
OX_INLINE bool all_blocks_run(const WaitContext& wait) {
  const u64 state = wait.states + blockIdx.x * sizeof(BlockState);
  u64 running = 0;
  if (threadIdx.x == 0) {
    for (u64 failed = 0; (running | failed) == 0;) running = load64(state + kStateRunningBlocks), failed = load64(state + kStateFailed);
    store64(state + kStateRunningBlocks, 0);
  }
  return __syncthreads_or(running == gridDim.x);
}

// A large job's tables number only a rank's peers and its node, which are the call's members.
#ifdef OX_NETWORK
template <class AnyLaunch> OX_INLINE u32 members(const AnyLaunch& launch) { return launch.wait.members != 0 ? u32(launch.wait.members) : launch.ranks; }
OX_INLINE u32 rank_of(const WaitContext& wait, u32 member) { return wait.members != 0 ? u32(load64(wait.member_ranks + member * sizeof(u64))) : member; }
#else
template <class AnyLaunch> OX_INLINE u32 members(const AnyLaunch& launch) { return launch.ranks; }
OX_INLINE u32 rank_of(const WaitContext&, u32 member) { return member; }
#endif

// Polls the abort flag and the deadline for one spin wait.
class SpinTimeout {
 public:
  OX_INLINE explicit SpinTimeout(const WaitContext& wait) : wait(wait) {}

  // Whether the wait must end. Call it once for each poll that failed.
  OX_INLINE bool expires(u32 cause, u32 peer, u32 tick) { return is_due() && has_expired(cause, peer, tick); }

  // The abort flag is across PCIe, so it is read only now and then.
  OX_INLINE bool is_due() { return ++polls % kPollsPerCheck == 0; }

  // Sleeps after a failed poll of host memory, since many such polls crowd the data out of PCIe. The sleep
  // is an eighth of the wait so far, until all the rank's `pollers` together poll only every kHostPollNs.
  OX_INLINE void back_off(u32 pollers) {
    constexpr u32 kRoundTripNs = 1024, kHostPollNs = 384;
    const u32 skipped = ::min(polls / 8, pollers * kHostPollNs / kRoundTripNs);
    if (skipped == 0) return;
    __nanosleep(skipped * kRoundTripNs);
    polls += ::min(skipped, kPollsPerCheck - 1 - polls % kPollsPerCheck);
  }

  // A wait that is long or ends here is noted in the report, for the host's warnings and errors.
  // A short wait goes on after a peer's failure, since a rank may exit while others finish the last call.
  OX_INLINE bool has_expired(u32 cause, u32 peer, u32 tick) {
    const u64 now = nanoseconds();
    if (since == 0) since = now;
    const u64 waited = now - since;
    const bool is_short = waited < ::min(wait.timeout_ns, u64(kNoteworthyNs));
    if (is_short && (load64(wait.abort) == 0 || load64(wait.report + kReportReleased) == 0)) return false;
    if (load64(wait.report + kReportStalled) == 0) {
      store64(wait.report + kReportCall, wait.call[0]);
      store64(wait.report + kReportCall + 8, wait.call[1]);
      store64(wait.report + kReportCall + 16, wait.call[2]);
      store64(wait.report + kReportWait, encode(cause, peer, tick));
      store64(wait.report + kReportWaited, waited);
    }
    if (load64(wait.abort) == 0) {
      if (waited < wait.timeout_ns) return false;
      fail(cause, peer, tick);
    }
    store64(wait.report + kReportStalled, 1);
    return true;
  }

  // Reports a failure and aborts all ranks, unless they are already aborted for another cause.
  OX_INLINE void fail(u32 cause, u32 peer, u32 tick) const {
    if (load64(wait.abort) != 0) return;
    store64(wait.report + kReportFailure, encode(cause, peer, tick));
    release64(wait.abort, 1);
  }

  OX_INLINE void reset() { polls = 0, since = 0; }

 private:
  static constexpr u32 kPollsPerCheck = 2048;
  const WaitContext& wait;
  u32 polls = 0;
  u64 since = 0;

  OX_INLINE u64 encode(u32 cause, u32 peer, u32 tick) const { return u64(cause) << 56 | u64(rank_of(wait, peer)) << 32 | tick; }
};
