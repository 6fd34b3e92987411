// Tells whether any other kernel is on the GPU. The grid fills every SM, so its blocks all run at once
// only if none is. It gives up after microseconds, so it holds up nothing.

constexpr unsigned long long kPatienceNs = 25000;

__device__ volatile unsigned arrived, left, is_late;

__device__ unsigned long long nanoseconds() {
  unsigned long long now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

extern "C" __global__ void oxccl_probe(volatile unsigned* verdict, unsigned alone, unsigned not_alone) {
  if (threadIdx.x == 0) {
    atomicAdd((unsigned*)&arrived, 1);
    for (const unsigned long long start = nanoseconds(); arrived < gridDim.x && !is_late; __nanosleep(500))
      if (nanoseconds() - start > kPatienceNs && arrived < gridDim.x) is_late = 1;
    __threadfence();
    if (atomicAdd((unsigned*)&left, 1) == gridDim.x - 1) {
      __threadfence();
      const unsigned outcome = is_late ? not_alone : alone;
      arrived = 0, left = 0, is_late = 0;
      __threadfence_system();
      *verdict = outcome;
    }
  }
  __syncthreads();
}
