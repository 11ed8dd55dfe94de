/* Ignis behind NCCL's C interface. It is installed as <ignis/nccl.h>. Link with -lignis_nccl.
 * docs/nccl.md is the manual.
 *
 * A program compiled against NVIDIA's header links too. This one needs no CUDA toolkit, and
 * declares only what is of use with Ignis. Counts are elements, sizes are bytes. */
#ifndef NCCL_IGNIS_H_
#define NCCL_IGNIS_H_

#define NCCL_IGNIS 1

/* NVIDIA's header declares the same types, and C allows that only once. So if a file includes both
 * headers, the first one declares them. */
#ifndef NCCL_H_
#define NCCL_H_

#include <limits.h>
#include <stddef.h>
#include <stdint.h>

#define NCCL_MAJOR 2
#define NCCL_MINOR 32
#define NCCL_PATCH 0
#define NCCL_VERSION(major, minor, patch) \
    ((major) * ((major) <= 2 && (minor) <= 8 ? 1000 : 10000) + (minor) * 100 + (patch))
#define NCCL_VERSION_CODE 23200

#ifdef __cplusplus
extern "C" {
#endif

typedef struct CUstream_st *cudaStream_t;

typedef struct ncclComm *ncclComm_t;
#define NCCL_COMM_NULL NULL

typedef struct ncclWindow_vidmem *ncclWindow_t;

/* Holds the job's secret: pass it only to the job's ranks. */
#define NCCL_UNIQUE_ID_BYTES 128
typedef struct { char internal[NCCL_UNIQUE_ID_BYTES]; } ncclUniqueId;

typedef enum {
    ncclSuccess,
    ncclUnhandledCudaError,
    ncclSystemError,
    ncclInternalError,
    ncclInvalidArgument, /* nothing was sent */
    ncclInvalidUsage,    /* also: the ranks made different calls */
    ncclRemoteError,     /* a rank was lost, or aborted */
    ncclInProgress,
    ncclTimeout,
    ncclNumResults
} ncclResult_t;

typedef enum {
    ncclInt8, ncclUint8, ncclInt32, ncclUint32, ncclInt64, ncclUint64,
    ncclFloat16, ncclFloat32, ncclFloat64, ncclBfloat16,
    ncclFloat8e4m3, ncclFloat8e5m2,
    ncclNumTypes,
    ncclChar = ncclInt8, ncclInt = ncclInt32,
    ncclHalf = ncclFloat16, ncclFloat = ncclFloat32, ncclDouble = ncclFloat64
} ncclDataType_t;

typedef enum { ncclSum, ncclProd, ncclMax, ncclMin, ncclAvg, ncclNumOps, ncclMaxRedOp = INT_MAX } ncclRedOp_t;

/* Whether a scalar is read by each call that uses it, or once and at once. */
typedef enum { ncclScalarDevice, ncclScalarHostImmediate } ncclScalarResidence_t;

/* Ignis reads only `blocking`. The later fields are here so that programs which set them compile. */
typedef struct {
    size_t size;
    unsigned int magic, version;
    int blocking; /* 0: init, split, shrink and grow return ncclInProgress; poll ncclCommGetAsyncError */
    int cgaClusterSize, minCTAs, maxCTAs;
    const char *netName;
    int splitShare, trafficClass;
    const char *commName;
} ncclConfig_t;

#define NCCL_CONFIG_UNDEF_INT INT_MIN
#define NCCL_CONFIG_UNDEF_PTR NULL
#define NCCL_CONFIG_INITIALIZER \
    {sizeof(ncclConfig_t), 0xcafebeef, NCCL_VERSION_CODE, INT_MIN, INT_MIN, INT_MIN, INT_MIN, NULL, INT_MIN, INT_MIN, NULL}

#define NCCL_SPLIT_NOCOLOR (-1)
#define NCCL_SHRINK_DEFAULT 0
#define NCCL_SHRINK_ABORT 1
#define NCCL_REVOKE_DEFAULT 0
#define NCCL_SUSPEND_MEM 1
#define NCCL_WIN_DEFAULT 0
#define NCCL_WIN_COLL_SYMMETRIC 1
#define NCCL_WIN_STRICT_ORDERING 2
#define NCCL_WIN_REQUIRED_ALIGNMENT 4096

typedef enum {
    ncclStatGpuMemSuspend,   /* the bytes that suspending frees, which are 0 */
    ncclStatGpuMemSuspended, /* 1 between a suspend and a resume */
    ncclStatGpuMemPersist,   /* not counted: gives ncclInvalidUsage */
    ncclStatGpuMemTotal      /* not counted: gives ncclInvalidUsage */
} ncclCommMemStat_t;

typedef struct {
    size_t size;
    unsigned int magic, version;
    int rank, nRanks;
    int cudaDev; /* -1 if the rank has no GPU */
    int nvmlDev; /* always -1 */
    unsigned char deviceApiSupport, multimemSupport; /* always 0 */
} ncclCommProperties_t;

#define NCCL_COMM_PROPERTIES_INITIALIZER {sizeof(ncclCommProperties_t), 0xcafebeef, NCCL_VERSION_CODE, 0, 0, 0, 0, 0, 0}

/* Errors. The last error names the ranks and the remedy; `comm` may be NULL. Its text lasts until
 * this thread next asks for it. */
ncclResult_t ncclGetVersion(int *version);
const char *ncclGetErrorString(ncclResult_t result);
const char *ncclGetLastError(ncclComm_t comm);
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state);

/* Making communicators. The process that makes an id must live until its ranks have joined. */
ncclResult_t ncclGetUniqueId(ncclUniqueId *id);
ncclResult_t ncclCommInitRank(ncclComm_t *comm, int ranks, ncclUniqueId id, int rank);
ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int ranks, ncclUniqueId id, int rank, ncclConfig_t *config);
/* Every rank gives the same ids, and they meet at the first. */
ncclResult_t ncclCommInitRankScalable(ncclComm_t *comm, int ranks, int rank, int count, ncclUniqueId *ids,
                                      ncclConfig_t *config);
ncclResult_t ncclCommInitAll(ncclComm_t *comms, int ranks, const int *devices);
ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *made, ncclConfig_t *config);
/* The excluded ranks do not call it. Lost ranks are left out whether or not they are listed. */
ncclResult_t ncclCommShrink(ncclComm_t comm, int *excluded, int count, ncclComm_t *made, ncclConfig_t *config,
                            int flags);
/* Existing ranks give rank -1, and at least one of them the id. New ranks give a NULL `comm`. */
ncclResult_t ncclCommGetUniqueId(ncclComm_t comm, ncclUniqueId *id);
ncclResult_t ncclCommGrow(ncclComm_t comm, int ranks, const ncclUniqueId *id, int rank, ncclComm_t *made,
                          ncclConfig_t *config);
ncclResult_t ncclCommCount(const ncclComm_t comm, int *ranks);
ncclResult_t ncclCommUserRank(const ncclComm_t comm, int *rank);
ncclResult_t ncclCommCuDevice(const ncclComm_t comm, int *device);
ncclResult_t ncclCommQueryProperties(ncclComm_t comm, ncclCommProperties_t *properties);

/* Suspending waits for the calls on the GPU. It frees no memory. */
ncclResult_t ncclCommSuspend(ncclComm_t comm, int flags);
ncclResult_t ncclCommResume(ncclComm_t comm);
ncclResult_t ncclCommMemStats(ncclComm_t comm, ncclCommMemStat_t which, uint64_t *value);

/* Ending them. None waits for the peers to call it. Revoke and abort end calls on other threads.
 * The abort of an idle communicator gives the peers up to a second to finish this rank's last calls. */
ncclResult_t ncclCommFinalize(ncclComm_t comm);
ncclResult_t ncclCommDestroy(ncclComm_t comm);
ncclResult_t ncclCommRevoke(ncclComm_t comm, int flags);
ncclResult_t ncclCommAbort(ncclComm_t comm);

/* Shareable memory on the current GPU if there is a GPU, and otherwise host memory that the other ranks of
 * a host read where it lies. Any other memory works too. */
ncclResult_t ncclMemAlloc(void **memory, size_t size);
ncclResult_t ncclMemFree(void *memory);
ncclResult_t ncclCommRegister(const ncclComm_t comm, void *buffer, size_t size, void **handle);
ncclResult_t ncclCommDeregister(const ncclComm_t comm, void *handle);

/* These succeed with a NULL window and a NULL buffer, as NCCL's do where it has no symmetric memory. */
ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void *buffer, size_t size, ncclWindow_t *window, int flags);
ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t window);
ncclResult_t ncclWinGetUserPtr(ncclComm_t comm, ncclWindow_t window, void **buffer);

/* A sum of inputs that each rank first multiplies by its own scalar. */
ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t *op, void *scalar, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t comm);
ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm);

/* Collectives. `count` is one rank's block. In place, the smaller buffer is this rank's block of the
 * larger. With host memory, a call outside a group is complete when it returns. With GPU memory,
 * it returns once it is queued on the stream. */
ncclResult_t ncclAllReduce(const void *input, void *output, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclReduce(const void *input, void *output, size_t count, ncclDataType_t type, ncclRedOp_t op, int root,
                        ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclReduceScatter(const void *input, void *output, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclBroadcast(const void *input, void *output, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclBcast(void *buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream);
ncclResult_t ncclAllGather(const void *input, void *output, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream);
ncclResult_t ncclAlltoAll(const void *input, void *output, size_t count, ncclDataType_t type, ncclComm_t comm,
                          cudaStream_t stream);
ncclResult_t ncclGather(const void *input, void *output, size_t count, ncclDataType_t type, int root,
                        ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclScatter(const void *input, void *output, size_t count, ncclDataType_t type, int root,
                         ncclComm_t comm, cudaStream_t stream);

ncclResult_t ncclSend(const void *buffer, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream);
ncclResult_t ncclRecv(void *buffer, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream);

/* The calls between these run together at the outermost end, on any number of communicators. */
ncclResult_t ncclGroupStart(void);
ncclResult_t ncclGroupEnd(void);

#ifdef __cplusplus
}
#endif
#endif /* NCCL_H_ */
#endif /* NCCL_IGNIS_H_ */
