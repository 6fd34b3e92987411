/* A user's program on a machine with no GPU. It exits with the number of checks that failed. */
#include <nccl.h>
#include <stdio.h>
#include <string.h>

#define LIES_AT(type, field, offset) _Static_assert(offsetof(type, field) == offset, #field)
LIES_AT(ncclConfig_t, magic, 8);
LIES_AT(ncclConfig_t, version, 12);
LIES_AT(ncclConfig_t, blocking, 16);
LIES_AT(ncclConfig_t, minCTAs, 24);
LIES_AT(ncclConfig_t, maxCTAs, 28);
LIES_AT(ncclConfig_t, netName, 32);
LIES_AT(ncclConfig_t, trafficClass, 44);
LIES_AT(ncclConfig_t, commName, 48);
LIES_AT(ncclConfig_t, CTAPolicy, 60);
LIES_AT(ncclConfig_t, nvlinkCentricSched, 76);
LIES_AT(ncclConfig_t, nvlsHostMode, 112);
LIES_AT(ncclCollConfig_t, maxCTAs, 28);
LIES_AT(ncclCollConfig_t, algSelection, 40);
LIES_AT(ncclCollConfig_t, launchCompletionEvent, 64);
LIES_AT(ncclEncryptionConfig_t, psk, 24);
LIES_AT(ncclSimInfo_t, estimatedTime, 16);
_Static_assert(sizeof(ncclConfig_t) == 120 && sizeof(ncclSimInfo_t) == 24 && sizeof(ncclUniqueId) == 128, "sizes");
_Static_assert(sizeof(ncclResult_t) == 4 && sizeof(ncclDataType_t) == 4 && sizeof(ncclRedOp_t) == 4, "enums");
_Static_assert(ncclInvalidArgument == 4 && ncclInProgress == 7 && ncclAvg == 4, "values");
_Static_assert(ncclHalf == 6 && ncclFloat == 7 && ncclBfloat16 == 9 && ncclFloat8e5m2 == 11, "types");

/* From NCCL's device API, which our header leaves out. */
ncclResult_t ncclDevCommCreate(ncclComm_t comm, const void* requirements, void* result);

static int failures;

static void check(int holds, const char* what) {
  if (!holds) printf("%s does not hold; the last error is: %s\n", what, ncclGetLastError(NULL));
  failures += !holds;
}

#define CHECK(condition) check(condition, #condition)
#define FAILS(call, code, words) CHECK((call) == code && strstr(ncclGetLastError(NULL), words))

static void bad_arguments(ncclUniqueId id) {
  ncclComm_t comm = NULL;
  ncclUniqueId blank = {{0}};
  long foreign[4] = {0};
  int number;
  FAILS(ncclGetVersion(NULL), ncclInvalidArgument, "null");
  FAILS(ncclGetUniqueId(NULL), ncclInvalidArgument, "null");
  FAILS(ncclCommInitRank(NULL, 1, id, 0), ncclInvalidArgument, "null");
  FAILS(ncclCommInitRank(&comm, 2, id, 2), ncclInvalidArgument, "rank 2 is not one of 2");
  FAILS(ncclCommInitRank(&comm, 1, blank, 0), ncclInvalidArgument, "unique id");
  FAILS(ncclCommInitRankScalable(&comm, 1, 0, 0, &id, NULL), ncclInvalidArgument, "no id");
  FAILS(ncclCommInitAll(&comm, -1, NULL), ncclInvalidArgument, "-1");
  FAILS(ncclCommCount(NULL, &number), ncclInvalidArgument, "communicator is null");
  FAILS(ncclCommCount((ncclComm_t)foreign, &number), ncclInvalidArgument, "not oxccl's");
  FAILS(ncclAllReduce(foreign, foreign, 1, ncclInt, ncclSum, NULL, NULL), ncclInvalidArgument, "ncclAllReduce");
  FAILS(ncclCommSplit(NULL, 0, 0, &comm, NULL), ncclInvalidArgument, "communicator is null");
  FAILS(ncclMemFree(foreign), ncclInvalidArgument, "ncclMemAlloc");
  FAILS(ncclDevCommCreate(NULL, NULL, NULL), ncclInvalidUsage, "ncclDevCommCreate: oxccl does not offer");
}

static void bad_configs(ncclUniqueId id) {
  const ncclConfig_t fresh = NCCL_CONFIG_INITIALIZER;
  ncclConfig_t config = fresh;
  ncclComm_t comm;
  config.magic = 0;
  FAILS(ncclCommInitRankConfig(&comm, 1, id, 0, &config), ncclInvalidArgument, "NCCL_CONFIG_INITIALIZER");
  config = fresh, config.blocking = 2;
  FAILS(ncclCommInitRankConfig(&comm, 1, id, 0, &config), ncclInvalidArgument, "blocking cannot be 2");
  config = fresh, config.minCTAs = 9, config.maxCTAs = 8;
  FAILS(ncclCommInitRankConfig(&comm, 1, id, 0, &config), ncclInvalidArgument, "minCTAs cannot be 9");

  ncclCollConfig_t call = NCCL_COLLCONFIG_INITIALIZER;
  FAILS(ncclGatherConfig(NULL, NULL, 0, ncclInt, 0, NULL, NULL, &call), ncclInvalidArgument, "ncclGatherConfig");
  ncclEncryptionConfig_t encryption = NCCL_ENCRYPTION_CONFIG_INITIALIZER;
  CHECK(ncclSetEncryption(&encryption) == ncclSuccess);
  encryption.mode = NCCL_ENCRYPTION_MODE_PSK, encryption.psk = "sesame";
  FAILS(ncclSetEncryption(&encryption), ncclInvalidUsage, "does not offer encryption");
}

static void groups(void) {
  ncclSimInfo_t info = NCCL_SIM_INFO_INITIALIZER;
  FAILS(ncclGroupEnd(), ncclInvalidUsage, "no group is open");
  CHECK(ncclGroupStart() == ncclSuccess && ncclGroupStart() == ncclSuccess);
  FAILS(ncclSend(NULL, 0, ncclInt, 0, NULL, NULL), ncclInvalidArgument, "ncclSend");
  CHECK(ncclGroupEnd() == ncclSuccess);
  FAILS(ncclGroupEnd(), ncclInvalidArgument, "a call in the group has failed");
  CHECK(ncclGroupStart() == ncclSuccess && ncclGroupSimulateEnd(&info) == ncclSuccess && info.estimatedTime == 0);
}

static void no_gpu(ncclUniqueId id) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  ncclComm_t comm = (ncclComm_t)&config;
  void* buffer;
  FAILS(ncclCommInitRankConfig(&comm, 1, id, 0, &config), ncclUnhandledCudaError, "NVIDIA driver");
  CHECK(comm == NULL && ncclCommDestroy(comm) == ncclSuccess && ncclCommAbort(comm) == ncclSuccess);
  FAILS(ncclCommInitAll(&comm, 1, NULL), ncclUnhandledCudaError, "NVIDIA driver");
  FAILS(ncclMemAlloc(&buffer, 1), ncclUnhandledCudaError, "NVIDIA driver");
}

int main(void) {
  ncclUniqueId id;
  int version;
  CHECK(ncclGetVersion(&version) == ncclSuccess && version == NCCL_VERSION_CODE);
  CHECK(NCCL_VERSION(NCCL_MAJOR, NCCL_MINOR, NCCL_PATCH) == NCCL_VERSION_CODE);
  CHECK(!strcmp(ncclGetErrorString(ncclInvalidUsage), "invalid usage") && ncclGetErrorString((ncclResult_t)-1));
  CHECK(ncclGetUniqueId(&id) == ncclSuccess);
  bad_arguments(id);
  bad_configs(id);
  groups();
  no_gpu(id);
  return failures;
}
