// Tells whether any other kernel is on the GPU. The grid fills every SM, so its blocks all run at once
// only if none is. It gives up after microseconds, so it holds up nothing.

constexpr u64 kPatienceNs = 25000;

__device__ volatile u32 arrived, left, is_late;

extern "C" __global__ void oxccl_probe(volatile u32* verdict, u32 alone, u32 not_alone) {
  if (threadIdx.x == 0) {
    atomicAdd((u32*)&arrived, 1);
    for (const u64 start = nanoseconds(); arrived < gridDim.x && !is_late; __nanosleep(500))
      if (nanoseconds() - start > kPatienceNs && arrived < gridDim.x) is_late = 1;
    __threadfence();
    if (atomicAdd((u32*)&left, 1) == gridDim.x - 1) {
      __threadfence();
      const u32 outcome = is_late ? not_alone : alone;
      arrived = 0, left = 0, is_late = 0;
      __threadfence_system();
      *verdict = outcome;
    }
  }
  __syncthreads();
}
