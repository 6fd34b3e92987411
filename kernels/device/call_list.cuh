// Several collectives in one launch. Each thread block runs its logical block of each call that has one
// for it, in the calls' order. The list's layout is described in `launch/call_list.rs`.

struct CallList { u32 words[kListWords]; };

// Rebuilds one call's `Launch` from the first call's and the words in which it differs.
OX_INLINE void unpack(Launch& launch, const CallList& list, u32 changes_at) {
#pragma unroll 1
  for (u32 word = threadIdx.x; word < kLaunchWords; word += blockDim.x) {
    const u32 mask = list.words[changes_at + word / 32], bit = 1u << word % 32;
    u32 at = changes_at + kChangeMasks + __popc(mask & (bit - 1));
#pragma unroll
    for (u32 earlier = 0; earlier < kChangeMasks; ++earlier) at += earlier < word / 32 ? __popc(list.words[changes_at + earlier]) : 0;
    ((u32*)&launch)[word] = list.words[mask & bit ? at : kFirstLaunchAt + word];
  }
  __syncthreads();
}

template <class Run> OX_INLINE void run_calls(const CallList& list, Run run) {
  __shared__ Launch launch;
  const u32 calls = list.words[0];
  bool is_first = true;
#pragma unroll 1
  for (u32 from = 0; from < calls; from += 32) {
#pragma unroll 1
    for (u32 ours = list.words[kOffsetsAt + calls + from / 32 * gridDim.x + blockIdx.x]; ours != 0; ours &= ours - 1) {
      if (!is_first && has_failed(launch.wait.states + blockIdx.x * sizeof(BlockState))) give_up(launch.wait);
      is_first = false;
      unpack(launch, list, list.words[kOffsetsAt + from + __ffs(ours) - 1]);
      run(launch);
    }
  }
}
