// Asks the host whether a graph's buffers are still those that its peers have mapped. One thread runs
// this ahead of the graph's calls, which veto unless the answer has come and is yes.

extern "C" __global__ void oxccl_check_graph(const GraphCheck check) {
  const u64 request = ((load64(check.request) >> 32) + 1) << 32 | 2 * check.graph;
  store64(check.request, request);
  u64 answer = 0;
  for (const u64 start = nanoseconds(); (answer | 1) != (request | 1) && nanoseconds() - start < check.limit_ns;)
    answer = load64(check.request + sizeof(u64));
  store64(check.stale_word, answer != request);
  // The next kernel reads the word before it waits for this one's stores.
  __threadfence_system();
}
