/* A CUDA program as NCCL's users write them, compiled against NVIDIA's own nccl.h and cuda.h.
 * It uses the driver API, so that it runs on the stand-in driver. .ci/suites/cuda builds it. */
#include <cuda.h>
#include <nccl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { RANKS = 4, COUNT = 1000, BYTES = COUNT * sizeof(float) };

#define CHECK(condition)                                                                         \
    do {                                                                                         \
        if (!(condition)) {                                                                      \
            fprintf(stderr, "line %d: %s; %s\n", __LINE__, #condition, ncclGetLastError(NULL)); \
            exit(1);                                                                             \
        }                                                                                        \
    } while (0)
#define OK(call) CHECK((int)(call) == 0)
#define EACH_RANK for (int rank = 0; rank < RANKS; rank++)

struct gpu {
    CUcontext context;
    CUstream stream;
    float *input, *output;
};

static struct gpu open_gpu(int number) {
    struct gpu gpu;
    CUdevice device;
    int count;
    OK(cuInit(0));
    OK(cuDeviceGetCount(&count));
    OK(cuDeviceGet(&device, number % count));
    OK(cuDevicePrimaryCtxRetain(&gpu.context, device));
    OK(cuCtxSetCurrent(gpu.context));
    OK(cuStreamCreate(&gpu.stream, CU_STREAM_NON_BLOCKING));
    OK(cuMemAlloc((CUdeviceptr *)&gpu.input, RANKS * BYTES));
    OK(ncclMemAlloc((void **)&gpu.output, RANKS * BYTES));
    return gpu;
}

static void fill(struct gpu *gpu, float value) {
    static float values[RANKS * COUNT];
    for (int i = 0; i < RANKS * COUNT; i++) values[i] = value;
    OK(cuCtxSetCurrent(gpu->context));
    OK(cuMemcpyHtoDAsync((CUdeviceptr)gpu->input, values, sizeof values, gpu->stream));
    OK(cuStreamSynchronize(gpu->stream));
}

static int is_poisoned(struct gpu *gpu) {
    unsigned char bytes[BYTES];
    OK(cuMemcpyDtoHAsync(bytes, (CUdeviceptr)gpu->output, BYTES, gpu->stream));
    OK(cuStreamSynchronize(gpu->stream));
    for (int i = 0; i < BYTES; i++)
        if (bytes[i] != 0xff) return 0;
    return 1;
}

static int block_is(struct gpu *gpu, int block, float value) {
    float values[COUNT];
    OK(cuCtxSetCurrent(gpu->context));
    OK(cuMemcpyDtoHAsync(values, (CUdeviceptr)(gpu->output + block * COUNT), BYTES, gpu->stream));
    OK(cuStreamSynchronize(gpu->stream));
    for (int i = 0; i < COUNT; i++)
        if (values[i] != value) return 0;
    return 1;
}

/* Makes one call for each rank in one group. It sees `rank`, `in`, `out`, `comm` and `stream`. */
#define GROUPED(call)                                             \
    do {                                                          \
        OK(ncclGroupStart());                                     \
        EACH_RANK {                                               \
            float *in = gpus[rank].input, *out = gpus[rank].output; \
            ncclComm_t comm = comms[rank];                        \
            cudaStream_t stream = gpus[rank].stream;              \
            OK(call);                                             \
        }                                                         \
        OK(ncclGroupEnd());                                       \
    } while (0)

static void *open_later(void *gate) {
    usleep(100000);
    *(volatile unsigned *)gate = 1;
    return NULL;
}

/* Rank 0's stream is held up before it copies its value in, so a call that ignored the stream would add 0. */
static void pinned_pointers_follow_stream_order(struct gpu *gpus, ncclComm_t *comms) {
    float *pinned;
    pthread_t opener;
    OK(cuCtxSetCurrent(gpus[0].context));
    OK(cuMemHostAlloc((void **)&pinned, BYTES, CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP));
    memset(pinned, 0, BYTES);
    EACH_RANK pinned[rank] = 10 * rank;
    OK(cuStreamWaitValue32(gpus[0].stream, (CUdeviceptr)&pinned[RANKS], 1, CU_STREAM_WAIT_VALUE_GEQ));
    OK(cuMemcpyDtoHAsync(pinned, (CUdeviceptr)gpus[0].input, sizeof *pinned, gpus[0].stream));
    OK(pthread_create(&opener, NULL, open_later, &pinned[RANKS]));
    GROUPED(ncclAllReduce(&pinned[rank], &pinned[rank], 1, ncclFloat, ncclSum, comm, stream) || in == out);
    EACH_RANK CHECK(pinned[rank] == 61);
    OK(pthread_join(opener, NULL));

    /* One side of a call may be pinned, and the other on the GPU. */
    for (int i = 0; i < COUNT; i++) pinned[i] = 5;
    GROUPED(ncclAllReduce(pinned, out, COUNT, ncclFloat, ncclSum, comm, stream) || !in);
    EACH_RANK CHECK(block_is(&gpus[rank], 0, 20));
}

static void captured_calls_replay(struct gpu *gpus, ncclComm_t *comms) {
    CUgraph captured[RANKS];
    CUgraphExec graphs[RANKS];
    EACH_RANK {
        OK(cuCtxSetCurrent(gpus[rank].context));
        OK(cuStreamBeginCapture(gpus[rank].stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    }
    GROUPED(ncclSend(in, COUNT, ncclFloat, (rank + 1) % RANKS, comm, stream) ||
            ncclRecv(out, COUNT, ncclFloat, (rank + 3) % RANKS, comm, stream));
    GROUPED(ncclAllReduce(out, out, COUNT, ncclFloat, ncclSum, comm, stream) || !in);
    EACH_RANK OK(cuCtxSetCurrent(gpus[rank].context) || cuStreamEndCapture(gpus[rank].stream, &captured[rank]));
    /* The driver instantiates no graph while this thread is still capturing another. */
    EACH_RANK {
        OK(cuCtxSetCurrent(gpus[rank].context));
        OK(cuGraphInstantiateWithFlags(&graphs[rank], captured[rank], 0));
        OK(cuGraphDestroy(captured[rank]));
    }
    /* The last turn leaves each rank's input as it was. */
    for (int turn = 3; turn >= 1; turn--) {
        EACH_RANK fill(&gpus[rank], turn * (rank + 1));
        EACH_RANK OK(cuCtxSetCurrent(gpus[rank].context) || cuGraphLaunch(graphs[rank], gpus[rank].stream));
        EACH_RANK CHECK(block_is(&gpus[rank], 0, turn * 10));
    }
    EACH_RANK OK(cuGraphExecDestroy(graphs[rank]));
}

/* Only the last rank's call is bad, so any other that was queued would meet that rank's next call. */
static void a_bad_argument_rejects_its_whole_group(struct gpu *gpus, ncclComm_t *comms) {
    int count;
    OK(cuDeviceGetCount(&count));
    for (int has_bad_stream = 0; has_bad_stream <= (count >= RANKS); has_bad_stream++) {
        OK(ncclGroupStart());
        EACH_RANK {
            const int is_bad = rank == RANKS - 1;
            const char *in = (char *)gpus[rank].input + (is_bad && !has_bad_stream);
            CUstream stream = gpus[is_bad && has_bad_stream ? 0 : rank].stream;
            OK(ncclAllReduce(in, gpus[rank].output, COUNT, ncclFloat, ncclMax, comms[rank], stream));
        }
        CHECK(ncclGroupEnd() == ncclInvalidArgument);
        GROUPED(ncclAllReduce(in, out, COUNT, ncclFloat, ncclSum, comm, stream));
        EACH_RANK CHECK(block_is(&gpus[rank], 0, 10));
    }
}

static void one_thread_drives_four_devices(void) {
    struct gpu gpus[RANKS];
    ncclComm_t comms[RANKS];
    ncclRedOp_t scaled[RANKS];
    int devices[RANKS], device;
    EACH_RANK {
        gpus[rank] = open_gpu(rank);
        OK(cuCtxGetDevice(&devices[rank]));
        fill(&gpus[rank], rank + 1);
    }
    OK(ncclCommInitAll(comms, RANKS, devices));
    OK(ncclCommCuDevice(comms[2], &device));
    CHECK(device == devices[2]);

    /* The last stream is blocked until the group has ended, so a call that waited for it would hang. */
    volatile unsigned *gate;
    OK(cuMemHostAlloc((void **)&gate, sizeof *gate, CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP));
    *gate = 0;
    OK(cuStreamWaitValue32(gpus[RANKS - 1].stream, (CUdeviceptr)gate, 1, CU_STREAM_WAIT_VALUE_GEQ));
    GROUPED(ncclAllReduce(in, out, COUNT, ncclFloat, ncclSum, comm, stream));
    GROUPED(ncclAllReduce(NULL, NULL, 0, ncclFloat, ncclSum, comm, stream) || in == out);
    CHECK(cuStreamQuery(gpus[RANKS - 1].stream) == CUDA_ERROR_NOT_READY);
    *gate = 1;
    EACH_RANK CHECK(block_is(&gpus[rank], 0, 10));

    GROUPED(ncclAllGather(in, out, COUNT, ncclFloat, comm, stream));
    EACH_RANK CHECK(block_is(&gpus[1], rank, rank + 1));
    GROUPED(ncclReduceScatter(in, out, COUNT, ncclFloat, ncclMax, comm, stream));
    EACH_RANK CHECK(block_is(&gpus[rank], 0, 4));
    GROUPED(ncclBroadcast(in, out, COUNT, ncclFloat, 2, comm, stream));
    EACH_RANK CHECK(block_is(&gpus[rank], 0, 3));
    GROUPED(ncclReduce(in, rank == 1 ? out : NULL, COUNT, ncclFloat, ncclAvg, 1, comm, stream));
    CHECK(block_is(&gpus[1], 0, 2.5));
    GROUPED(ncclScatter(in, out, COUNT, ncclFloat, 1, comm, stream));
    EACH_RANK CHECK(block_is(&gpus[rank], 0, 2));
    GROUPED(ncclGather(in, out, COUNT, ncclFloat, 0, comm, stream));
    EACH_RANK CHECK(block_is(&gpus[0], rank, rank + 1));
    GROUPED(ncclAlltoAll(in, out, COUNT, ncclFloat, comm, stream));
    EACH_RANK CHECK(block_is(&gpus[3], rank, rank + 1));
    GROUPED(ncclSend(NULL, 0, ncclFloat, rank ^ 1, comm, stream) ||
            ncclRecv(NULL, 0, ncclFloat, rank ^ 1, comm, stream) ||
            ncclSend(in, COUNT, ncclFloat, (rank + 1) % RANKS, comm, stream) ||
            ncclRecv(out, COUNT, ncclFloat, (rank + 3) % RANKS, comm, stream));
    EACH_RANK CHECK(block_is(&gpus[rank], 0, (rank + 3) % RANKS + 1));

    /* Each rank's factor is in its GPU's memory, and equals its input. */
    EACH_RANK OK(ncclRedOpCreatePreMulSum(&scaled[rank], gpus[rank].input, ncclFloat, ncclScalarDevice, comms[rank]));
    GROUPED(ncclAllReduce(in, out, COUNT, ncclFloat, scaled[rank], comm, stream));

    /* Host pointers on the same communicators take their turn, and are complete on return. */
    int on_host[RANKS] = {1, 2, 3, 4};
    GROUPED(ncclAllReduce(&on_host[rank], &on_host[rank], 1, ncclInt, ncclProd, comm, stream) || in == out);
    EACH_RANK CHECK(on_host[rank] == 24 && block_is(&gpus[rank], 0, 30));

    pinned_pointers_follow_stream_order(gpus, comms);
    captured_calls_replay(gpus, comms);
    a_bad_argument_rejects_its_whole_group(gpus, comms);

    ncclComm_t halves[RANKS];
    OK(ncclGroupStart());
    EACH_RANK OK(ncclCommSplit(comms[rank], rank / 2, 0, &halves[rank], NULL));
    OK(ncclGroupEnd());
    GROUPED(ncclAllReduce(in, out, COUNT, ncclFloat, ncclSum, halves[rank], stream) || !comm);
    EACH_RANK CHECK(block_is(&gpus[rank], 0, rank < 2 ? 3 : 7));

    EACH_RANK {
        OK(ncclCommDestroy(halves[rank]));
        OK(ncclCommDestroy(comms[rank]));
        OK(ncclMemFree(gpus[rank].output));
    }
}

/* Each rank chooses its GPU before it joins, except the one that is `late`. Rank 1 dies after the first call. */
static void one_of_two_processes(int rank, const int id_pipe[2], const int turn_pipe[2], int late) {
    ncclUniqueId id;
    ncclComm_t comm;
    ncclResult_t state;
    struct gpu gpu;
    char turn = 0;
    if (rank == 0) {
        OK(ncclGetUniqueId(&id));
        CHECK(write(id_pipe[1], &id, sizeof id) == sizeof id);
    } else {
        CHECK(read(id_pipe[0], &id, sizeof id) == sizeof id);
    }
    if (rank == late) {
        int device, count;
        OK(ncclCommInitRank(&comm, 2, id, rank));
        OK(ncclCommCuDevice(comm, &device));
        CHECK(device == 0);
        gpu = open_gpu(rank);
        OK(cuDeviceGetCount(&count));
        /* A rank that has taken the first GPU is ready for a capture, unlike one that has yet to choose. */
        if (rank == 0 && count > 1) {
            CUgraph graph;
            OK(cuStreamBeginCapture(gpu.stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
            OK(ncclSend(gpu.input, 1, ncclFloat, 1, comm, gpu.stream));
            OK(cuStreamEndCapture(gpu.stream, &graph) || cuGraphDestroy(graph));
        }
    } else {
        gpu = open_gpu(rank);
        OK(ncclCommInitRank(&comm, 2, id, rank));
    }
    fill(&gpu, rank + 1);
    OK(ncclAllReduce(gpu.input, gpu.output, COUNT, ncclFloat, ncclSum, comm, gpu.stream));
    CHECK(block_is(&gpu, 0, 3));
    if (rank == 1) _exit(read(turn_pipe[0], &turn, 1) != 1);

    OK(ncclAllReduce(gpu.input, gpu.output, COUNT, ncclFloat, ncclMin, comm, gpu.stream));
    CHECK(write(turn_pipe[1], &turn, 1) == 1);
    CHECK(is_poisoned(&gpu));
    OK(ncclCommGetAsyncError(comm, &state));
    CHECK(state == ncclRemoteError && strstr(ncclGetLastError(comm), "rank 1"));
    OK(ncclCommAbort(comm));
    exit(0);
}

static void two_processes(int late) {
    int id_pipe[2], turn_pipe[2], status;
    CHECK(pipe(id_pipe) == 0 && pipe(turn_pipe) == 0);
    for (int rank = 0; rank < 2; rank++) {
        if (fork() == 0) {
            alarm(200);
            one_of_two_processes(rank, id_pipe, turn_pipe, late);
        }
    }
    for (int rank = 0; rank < 2; rank++) CHECK(wait(&status) > 0 && status == 0);
}

int main(void) {
    alarm(250);
    for (int late = -1; late < 2; late++) two_processes(late);
    one_thread_drives_four_devices();
    puts("NCCL calls on device pointers: ok");
    return 0;
}
