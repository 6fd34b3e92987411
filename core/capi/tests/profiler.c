/* A profiler in a program: it wraps one function, and reaches the library's by its second name. */
#include <nccl.h>

ncclResult_t pncclGetVersion(int* version);

static int calls;

ncclResult_t ncclGetVersion(int* version) {
  return ++calls == 1 ? pncclGetVersion(version) : ncclInternalError;
}

int main(void) {
  int version = 0;
  return ncclGetVersion(&version) != ncclSuccess || version != NCCL_VERSION_CODE;
}
