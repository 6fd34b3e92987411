/* oxccl's header for the C interface of NCCL 2.32, with MSCCL's additions. Link with -lnccl.
 *
 * It needs no CUDA header. Counts are in elements, and sizes in bytes. A function that fails prints
 * why to standard error. docs/drop-in.md lists what differs from NCCL, and what is left out here
 * because it is not offered. For profilers, each of NCCL's functions is also exported as pncclNAME. */
#ifndef NCCL_H_
#define NCCL_H_

#include <limits.h>
#include <stddef.h>
#include <stdint.h>

#define NCCL_MAJOR 2
#define NCCL_MINOR 32
#define NCCL_PATCH 7
#define NCCL_SUFFIX ""
#define NCCL_VERSION(major, minor, patch) \
  ((major) * ((major) <= 2 && (minor) <= 8 ? 1000 : 10000) + (minor) * 100 + (patch))
#define NCCL_VERSION_CODE 23207

#ifdef __cplusplus
extern "C" {
#endif

/* The same types as in CUDA's headers. */
typedef struct CUstream_st* cudaStream_t;
typedef struct CUevent_st* cudaEvent_t;

typedef struct ncclComm* ncclComm_t;
typedef struct ncclWindow_vidmem* ncclWindow_t;
#define NCCL_COMM_NULL NULL

#define NCCL_UNIQUE_ID_BYTES 128
typedef struct {
  char internal[NCCL_UNIQUE_ID_BYTES];
} ncclUniqueId;

typedef enum {
  ncclSuccess,
  ncclUnhandledCudaError, /* There is no driver, or no such GPU. */
  ncclSystemError,        /* The driver, NVRTC or the system refused something. */
  ncclInternalError,
  ncclInvalidArgument,
  ncclInvalidUsage, /* Also a bad setting or schedule, and ranks that make different calls. */
  ncclRemoteError,  /* A peer has ended, has aborted, or has let OXCCL_TIMEOUT pass. */
  ncclInProgress,   /* A communicator with blocking = 0 is being made, split or shrunk. */
  ncclTimeout,      /* Never given. */
  ncclNumResults
} ncclResult_t;

typedef enum {
  ncclInt8,
  ncclUint8,
  ncclInt32,
  ncclUint32,
  ncclInt64,
  ncclUint64,
  ncclFloat16,
  ncclFloat32,
  ncclFloat64,
  ncclBfloat16,
  ncclFloat8e4m3,
  ncclFloat8e5m2,
  ncclNumTypes,
  ncclChar = ncclInt8,
  ncclInt = ncclInt32,
  ncclHalf = ncclFloat16,
  ncclFloat = ncclFloat32,
  ncclDouble = ncclFloat64
} ncclDataType_t;

/* Created operators are numbered from ncclNumOps on. */
typedef enum { ncclSum, ncclProd, ncclMax, ncclMin, ncclAvg, ncclNumOps, ncclMaxRedOp = INT_MAX } ncclRedOp_t;

typedef enum {
  ncclScalarDevice,       /* Read when a collective runs. */
  ncclScalarHostImmediate /* Read when the operator is created. */
} ncclScalarResidence_t;

/* ---- Versions and errors ---- */

/* The release of NCCL whose interface this is. */
ncclResult_t ncclGetVersion(int* version);
/* oxccl's own version. NCCL lacks this name, so dlsym tells the two apart. */
const char* ncclOxcclVersion(void);
const char* ncclGetErrorString(ncclResult_t result);
/* The process's latest error in words, valid until this thread asks again. comm may be null. */
const char* ncclGetLastError(ncclComm_t comm);

/* ---- Making communicators ---- */

#define NCCL_CONFIG_UNDEF_INT INT_MIN
#define NCCL_CONFIG_UNDEF_PTR NULL
#define NCCL_CTA_POLICY_DEFAULT 0
#define NCCL_CTA_POLICY_EFFICIENCY 1
#define NCCL_CTA_POLICY_ZERO 2

/* Start from NCCL_CONFIG_INITIALIZER. Each variable named here overrides its field. Fields without
 * a comment tune parts of NCCL that oxccl lacks, and have no effect. The structs of older and
 * newer releases are taken too. */
typedef struct {
  size_t size;
  unsigned int magic;
  unsigned int version;
  int blocking; /* With 0, making, splitting and shrinking it give ncclInProgress: poll ncclCommGetAsyncError. */
  int cgaClusterSize;
  int minCTAs;         /* NCCL_MIN_CTAS */
  int maxCTAs;         /* NCCL_MAX_CTAS */
  const char* netName; /* NCCL_NET */
  int splitShare;
  int trafficClass;     /* NCCL_IB_TC, and NCCL_IB_SL if it is below 16 */
  const char* commName; /* For the log. */
  int collnetEnable;
  int CTAPolicy;
  int shrinkShare;
  int nvlsCTAs;
  int nChannelsPerNetPeer;
  int nvlinkCentricSched;
  int graphUsageMode;
  int numRmaCtx;
  int maxP2pPeers;
  int graphStreamOrdering;
  int launchOrderImplicit;
  int numRmaSig;
  int rmaEagerInit;
  int hostCftMode;
  int nvlsHostMode;
} ncclConfig_t;

#define NCCL_CONFIG_INITIALIZER                                                                    \
  {sizeof(ncclConfig_t), 0xcafebeef, NCCL_VERSION_CODE, INT_MIN, INT_MIN, INT_MIN, INT_MIN, NULL, \
   INT_MIN, INT_MIN, NULL, INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN,         \
   INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN}

/* Only NCCL_ENCRYPTION_MODE_NONE succeeds: oxccl encrypts nothing. */
typedef enum { NCCL_ENCRYPTION_MODE_NONE, NCCL_ENCRYPTION_MODE_PSK } ncclEncryptionMode_t;
typedef struct {
  size_t size;
  unsigned int magic;
  unsigned int version;
  int mode;
  const char* psk;
} ncclEncryptionConfig_t;
#define NCCL_ENCRYPTION_CONFIG_INITIALIZER \
  {sizeof(ncclEncryptionConfig_t), 0xcafebeef, NCCL_VERSION_CODE, NCCL_ENCRYPTION_MODE_NONE, NULL}
ncclResult_t ncclSetEncryption(const ncclEncryptionConfig_t* config);

/* One process makes an id for each communicator, gives it to all ranks, and lives until they have joined. */
ncclResult_t ncclGetUniqueId(ncclUniqueId* id);

/* Each makes one rank on the thread's current GPU, and waits for all others. A thread that makes
 * several puts the calls in a group. config may be null. */
ncclResult_t ncclCommInitRank(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank);
ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank, ncclConfig_t* config);
ncclResult_t ncclCommInitRankScalable(ncclComm_t* comm, int ranks, int rank, int idCount, ncclUniqueId* ids,
                                      ncclConfig_t* config);

/* Makes all ranks, on the listed GPUs or else on the first. Ranks that share a GPU need a stream each. */
ncclResult_t ncclCommInitAll(ncclComm_t* comms, int ranks, const int* gpus);

/* All ranks call it. Those of one color get a communicator, in order of key and then of rank. A null
 * config means the parent's. */
#define NCCL_SPLIT_NOCOLOR -1
ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t* comm, ncclConfig_t* config);

/* All ranks call it but the excluded, which may be dead. NCCL_SHRINK_ABORT revokes the parent first. */
#define NCCL_SHRINK_DEFAULT 0
#define NCCL_SHRINK_ABORT 1
ncclResult_t ncclCommShrink(ncclComm_t parent, int* excluded, int count, ncclComm_t* comm, ncclConfig_t* config,
                            int flags);

/* ---- Asking them ---- */

ncclResult_t ncclCommCount(const ncclComm_t comm, int* ranks);
ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank);
ncclResult_t ncclCommCuDevice(const ncclComm_t comm, int* gpu);
/* Whether a call has failed. Any thread may ask at any time, and it makes no CUDA call. */
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error);

typedef enum {
  ncclStatGpuMemSuspend,   /* The bytes that suspending gives back. */
  ncclStatGpuMemSuspended, /* 1 while suspended, or else 0. */
  ncclStatGpuMemPersist,   /* The bytes that stay, with links in host memory. */
  ncclStatGpuMemTotal
} ncclCommMemStat_t;
ncclResult_t ncclCommMemStats(ncclComm_t comm, ncclCommMemStat_t stat, uint64_t* bytes);

/* ---- Suspending them. All ranks must make both calls, and repeating either is ncclInvalidUsage. ---- */

#define NCCL_SUSPEND_MEM 0x01
/* Waits for the rank's calls, and gives its links' GPU memory back. Calls are then ncclInvalidUsage,
 * and launching a graph ends in a CUDA error. */
ncclResult_t ncclCommSuspend(ncclComm_t comm, int flags);
/* Restores the memory at the same addresses, so graphs work again. If a rank has too little free
 * memory, all stay suspended and may try again. */
ncclResult_t ncclCommResume(ncclComm_t comm);

/* ---- Ending them. All four accept null. A rank that has ended may be destroyed or aborted again, and
 * any other use of it is ncclInvalidUsage. ---- */

/* Waits for the rank's calls, and says whether one has failed. */
ncclResult_t ncclCommFinalize(ncclComm_t comm);
/* Frees the rank, without waiting for others to be destroyed. */
ncclResult_t ncclCommDestroy(ncclComm_t comm);
/* Stops the rank's calls and frees it. Any thread may call it at any time. */
ncclResult_t ncclCommAbort(ncclComm_t comm);
/* Stops the calls of all ranks. The communicator can then only be shrunk or ended. */
#define NCCL_REVOKE_DEFAULT 0
ncclResult_t ncclCommRevoke(ncclComm_t comm, int flags);

/* ---- Memory. Calls between processes can be direct on these buffers, and are staged on others. ---- */

ncclResult_t ncclMemAlloc(void** buffer, size_t size);
ncclResult_t ncclMemFree(void* buffer);
ncclResult_t ncclCommRegister(const ncclComm_t comm, void* buffer, size_t size, void** handle);
ncclResult_t ncclCommDeregister(const ncclComm_t comm, void* handle);

/* A window is a registration, whatever its flags. */
#define NCCL_WIN_DEFAULT 0
#define NCCL_WIN_COLL_SYMMETRIC 1
#define NCCL_WIN_STRICT_ORDERING 2
#define NCCL_WIN_REQUIRED_ALIGNMENT 4096
ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void* buffer, size_t size, ncclWindow_t* window, int flags);
ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t window);

/* ---- Operators ---- */

/* The sum of each rank's input times its own scalar. It may be destroyed as soon as a call has returned. */
ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* scalar, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t comm);
ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm);

/* ---- Calls. Each enqueues and returns. Where a buffer has a share for each rank, count is one share. ---- */

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op, int root,
                        ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream);
ncclResult_t ncclAlltoAll(const void* from, void* to, size_t count, ncclDataType_t type, ncclComm_t comm,
                          cudaStream_t stream);
ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                           cudaStream_t stream);
ncclResult_t ncclBcast(void* buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream);
ncclResult_t ncclGather(const void* from, void* to, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                        cudaStream_t stream);
ncclResult_t ncclScatter(const void* from, void* to, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                         cudaStream_t stream);

/* What one call asks for. Start from NCCL_COLLCONFIG_INITIALIZER. All ranks must give the same. NCCL_ALGO,
 * NCCL_PROTO and the communicator's maxCTAs come first. Fields without a comment have no effect. */
typedef struct {
  size_t size;
  unsigned int magic;
  unsigned int version;
  struct ncclConfigExt* ext;
  int minCTAs; /* The fewest blocks. */
  int maxCTAs; /* The most. */
  int nvlsCTAs;
  int cgaClusterSize;
  const char* algSelection; /* Such as "RING" or "TREE_LL,RING+^RING_SIMPLE". */
  int forceAlgSelection;    /* Whether it is an error if that leaves only what oxccl lacks, such as NVLS. */
  int CTAPolicy;
  uint64_t userProfilerTag;
  cudaEvent_t launchCompletionEvent; /* Recorded on the stream just ahead of the launch. */
} ncclCollConfig_t;

#define NCCL_COLLCONFIG_INITIALIZER                                                                       \
  {sizeof(ncclCollConfig_t), 0xcafebeef, NCCL_VERSION_CODE, NULL, INT_MIN, INT_MIN, INT_MIN, INT_MIN, NULL, \
   1, INT_MIN, 0, NULL}

/* The same collectives with a config, which may be null. */
ncclResult_t ncclAllReduceConfig(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op,
                                 ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t* config);
ncclResult_t ncclReduceScatterConfig(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op,
                                     ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t* config);
ncclResult_t ncclReduceConfig(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op, int root,
                              ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t* config);
ncclResult_t ncclAllGatherConfig(const void* from, void* to, size_t count, ncclDataType_t type, ncclComm_t comm,
                                 cudaStream_t stream, const ncclCollConfig_t* config);
ncclResult_t ncclAlltoAllConfig(const void* from, void* to, size_t count, ncclDataType_t type, ncclComm_t comm,
                                cudaStream_t stream, const ncclCollConfig_t* config);
ncclResult_t ncclBroadcastConfig(const void* from, void* to, size_t count, ncclDataType_t type, int root,
                                 ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t* config);
ncclResult_t ncclGatherConfig(const void* from, void* to, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                              cudaStream_t stream, const ncclCollConfig_t* config);
ncclResult_t ncclScatterConfig(const void* from, void* to, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                               cudaStream_t stream, const ncclCollConfig_t* config);

/* Those between two ranks pair up in order. Those in one group make progress together. */
ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream);
ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream);

/* oxccl's all-to-all with counts in GPU memory, which it reads when it runs. Both buffers hold rows of rowElements, packed
 * in rank order, and have room for fromRows and toRows. Rank r gets the next sendCounts[r] rows. Those from rank r are
 * recvCounts[r] rows, from row recvOffsets[r] on. A count that is negative or does not fit is an asynchronous
 * ncclInvalidUsage. In a group the call follows the other collectives. */
ncclResult_t ncclOxcclAllToAllv(const void* from, size_t fromRows, const int64_t* sendCounts, void* to, size_t toRows,
                                int64_t* recvCounts, int64_t* recvOffsets, size_t rowElements, ncclDataType_t type,
                                ncclComm_t comm, cudaStream_t stream);

/* MSCCL's name for ncclAlltoAll. */
ncclResult_t ncclAllToAll(const void* from, void* to, size_t count, ncclDataType_t type, ncclComm_t comm,
                          cudaStream_t stream);
/* Runs the first loaded schedule of coll="custom" that matches. As in MSCCL, index has no effect. */
ncclResult_t ncclCustomCollective(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op,
                                  int index, ncclComm_t comm, cudaStream_t stream);

/* Only oxccl has this: an all-reduce that sums, adds a residual and normalises each row, in one kernel.
 * With T for the type, which is half, bfloat16 or float, and arithmetic in float:
 *     r = T(T(sum) + residual);  to = T((r / sqrt(mean(r * r) + epsilon)) * (weightBias + weight))
 * Ranks must agree on rowLength, which divides count. All pointers but weight may be null. */
typedef struct {
  size_t rowLength;
  const void* weight;
  float weightBias;
  float epsilon;
  const void* residual;
  void* residualOut;  /* Gets r. It may be residual, or from if that is not to. */
  void* fp8Out;       /* Gets the result as e4m3, divided by one of these two in device memory: */
  const float* scale; /* one scale, */
  float* scalesOut;   /* or each row's largest magnitude over 448, which is stored here. */
} ncclOxcclNorm_t;
ncclResult_t ncclOxcclAllReduceNorm(const void* from, void* to, size_t count, ncclDataType_t type,
                                    const ncclOxcclNorm_t* norm, ncclComm_t comm, cudaStream_t stream);

/* ---- Groups. They belong to a thread and nest. Nothing starts before the outermost end. ---- */

ncclResult_t ncclGroupStart(void);
ncclResult_t ncclGroupEnd(void);

#define NCCL_UNDEF_FLOAT -1.0f
typedef struct {
  size_t size;
  unsigned int magic;
  unsigned int version;
  float estimatedTime; /* In microseconds. */
} ncclSimInfo_t;
#define NCCL_SIM_INFO_INITIALIZER {sizeof(ncclSimInfo_t), 0x74685283, NCCL_VERSION_CODE, NCCL_UNDEF_FLOAT}

/* Ends a group with the cost model's time for its calls, and does not run them. */
ncclResult_t ncclGroupSimulateEnd(ncclSimInfo_t* info);

#ifdef __cplusplus
}
#endif

#endif
