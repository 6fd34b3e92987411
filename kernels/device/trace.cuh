// Tracing. Each warp logs its first items of a call in a stretch of its own, and an empty event ends them.

#define OX_TRACE

class Log {
 public:
  OX_INLINE explicit Log(u64 events) {
    const u32 warps = blockDim.x / kWarp, room = kTraceEvents / (gridDim.x * warps);
    next = (Event*)events + (blockIdx.x * warps + threadIdx.x / kWarp) * room, end = next + room;
    if (threadIdx.x % kWarp == 0) *next = {};
    // The previous kernel's time must not count as this call's first wait.
    await_previous_kernel();
    since = nanoseconds();
  }

  // A work item lasts from the end of the warp's last one. It has waited until `admitted`, and `polled` more.
  OX_INLINE void add(u64 admitted, u32 polled, u32 task, u32 tick, bool is_vetoed) {
    const u64 now = nanoseconds();
    if (threadIdx.x % kWarp == 0 && next < end) {
      *next = {since, now, admitted - since + polled, task, tick, is_vetoed};
      if (++next < end) *next = {};
    }
    since = now;
  }

 private:
  Event *next, *end;
  u64 since;
};
