/* One timing loop for every contestant: f32 collectives on ordinary malloc'd buffers.
 *
 *   mpicc -O2 -DWITH_MPI race.c        any MPI, started by its mpirun
 *   cc -O2 race.c -lignis_nccl         the NCCL C ABI; forks RANKS processes itself
 *   -DSHARED_BUFFERS                   with that, takes the buffers from ncclMemAlloc
 *
 * Arguments: RANKS OP[,OP...] BYTES[,BYTES...], where BYTES is the larger of a rank's two buffers.
 * Prints "op bytes microseconds" lines: the median over rounds of the slowest rank's time.
 * Input is rewritten before every round, as a real program's is, and every result is checked. */
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

/* IN_PLACE and VARIED are all-reduces; VARIED changes its count at every call. EXCHANGE sends round a ring. */
enum op { ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, BROADCAST, ALL_TO_ALL, REDUCE, GATHER, SCATTER, EXCHANGE, IN_PLACE, VARIED, OPS };
static const char *const op_names[OPS] = {"all_reduce", "all_gather", "reduce_scatter", "broadcast", "all_to_all", "reduce",
                                          "gather", "scatter", "exchange", "in_place", "varied"};
static int rank, ranks;

static int next(void) { return (rank + 1) % ranks; }
static int previous(void) { return (rank + ranks - 1) % ranks; }

static void check(int status) {
    if (status) { fprintf(stderr, "rank %d: call failed with %d\n", rank, status); exit(1); }
}

#ifdef WITH_MPI
#include <mpi.h>
#define WORLD MPI_COMM_WORLD
static void start(void) { MPI_Init(0, 0); MPI_Comm_rank(WORLD, &rank); MPI_Comm_size(WORLD, &ranks); }
static int finish(void) { return MPI_Finalize(); }
static void max_over_ranks(double *v, int n) { check(MPI_Allreduce(MPI_IN_PLACE, v, n, MPI_DOUBLE, MPI_MAX, WORLD)); }
static void run(enum op op, float *in, float *out, size_t n) {
    int part = n / ranks;
    switch (op) {
    case ALL_REDUCE: case VARIED: check(MPI_Allreduce(in, out, n, MPI_FLOAT, MPI_SUM, WORLD)); break;
    case IN_PLACE: check(MPI_Allreduce(MPI_IN_PLACE, in, n, MPI_FLOAT, MPI_MAX, WORLD)); break;
    case REDUCE: check(MPI_Reduce(in, out, n, MPI_FLOAT, MPI_SUM, 0, WORLD)); break;
    case GATHER: check(MPI_Gather(in, part, MPI_FLOAT, out, part, MPI_FLOAT, 0, WORLD)); break;
    case SCATTER: check(MPI_Scatter(in, part, MPI_FLOAT, out, part, MPI_FLOAT, 0, WORLD)); break;
    case EXCHANGE: check(MPI_Sendrecv(in, n, MPI_FLOAT, next(), 0, out, n, MPI_FLOAT, previous(), 0, WORLD, MPI_STATUS_IGNORE)); break;
    case ALL_GATHER: check(MPI_Allgather(in, part, MPI_FLOAT, out, part, MPI_FLOAT, WORLD)); break;
    case REDUCE_SCATTER: check(MPI_Reduce_scatter_block(in, out, part, MPI_FLOAT, MPI_SUM, WORLD)); break;
    case BROADCAST: check(MPI_Bcast(rank ? out : in, n, MPI_FLOAT, 0, WORLD)); break;
    default: check(MPI_Alltoall(in, part, MPI_FLOAT, out, part, MPI_FLOAT, WORLD));
    }
}
#else
#include "nccl_abi.h"
static void *comm;
static void start(void) { rank = fork_ranks(ranks, &comm); }
static int finish(void) { return ncclCommDestroy(comm) | (rank ? 0 : reap_ranks()); }
static void max_over_ranks(double *v, int n) { check(ncclAllReduce(v, v, n, F64, MAX, comm, 0)); }
static void run(enum op op, float *in, float *out, size_t n) {
    size_t part = n / ranks;
    switch (op) {
    case ALL_REDUCE: case VARIED: check(ncclAllReduce(in, out, n, F32, SUM, comm, 0)); break;
    case IN_PLACE: check(ncclAllReduce(in, in, n, F32, MAX, comm, 0)); break;
    case REDUCE: check(ncclReduce(in, out, n, F32, SUM, 0, comm, 0)); break;
    case GATHER: check(ncclGather(in, out, part, F32, 0, comm, 0)); break;
    case SCATTER: check(ncclScatter(in, out, part, F32, 0, comm, 0)); break;
    case EXCHANGE:
        check(ncclGroupStart());
        check(ncclSend(in, n, F32, next(), comm, 0));
        check(ncclRecv(out, n, F32, previous(), comm, 0));
        check(ncclGroupEnd());
        break;
    case ALL_GATHER: check(ncclAllGather(in, out, part, F32, comm, 0)); break;
    case REDUCE_SCATTER: check(ncclReduceScatter(in, out, part, F32, SUM, comm, 0)); break;
    case BROADCAST: check(ncclBroadcast(rank ? out : in, rank ? out : in, n, F32, 0, comm, 0)); break;
    default: check(ncclAlltoAll(in, out, part, F32, comm, 0));
    }
}
#endif

#ifdef SHARED_BUFFERS
int ncclMemAlloc(void **, size_t);
int ncclMemFree(void *);
static float *allocate(size_t n) { void *memory; check(ncclMemAlloc(&memory, n * 4)); return memory; }
static void release(float *memory) { check(ncclMemFree(memory)); }
#else
static float *allocate(size_t n) { return calloc(n, 4); }
static void release(float *memory) { free(memory); }
#endif

static double now_us(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec * 1e6 + t.tv_nsec / 1e3;
}

static float value(int of_rank, size_t i, int round) { return (int)((i + round) & 1023) + of_rank * 7; }

static float summed(size_t i, int round) { return value(0, i, round) * ranks + 7 * ranks * (ranks - 1) / 2; }

static float expected(enum op op, size_t i, size_t part, int round) {
    switch (op) {
    case ALL_REDUCE: case REDUCE: case VARIED: return summed(i, round);
    case IN_PLACE: return value(ranks - 1, i, round);
    case SCATTER: return value(0, rank * part + i, round);
    case EXCHANGE: return value(previous(), i, round);
    case ALL_GATHER: case GATHER: return value(i / part, i % part, round);
    case REDUCE_SCATTER: return summed(rank * part + i, round);
    case BROADCAST: return value(0, i, round);
    default: return value(i / part, rank * part + i % part, round);
    }
}

static int ascending(const void *a, const void *b) { return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b); }

static void measure(enum op op, size_t bytes) {
    size_t part = bytes / 4 / ranks ? bytes / 4 / ranks : 1, n = part * ranks;
    float *in = allocate(n), *out = allocate(n);
    int batch = bytes <= 4096 ? 50 : 1, warm = 3, rounds = bytes > 4 << 20 ? 9 : 41;
    double times[64], fence = 0;
    for (int round = 0; round < warm + rounds; round++) {
        for (size_t i = 0; i < n; i++) in[i] = value(rank, i, round);
        max_over_ranks(&fence, 1);
        size_t count = n;
        double begun = now_us();
        for (int k = 0; k < batch; k++) run(op, in, out, count = op == VARIED ? n - (round * batch + k) % 41 % n : n);
        times[round] = (now_us() - begun) / batch;
        int gets_none = rank ? op == REDUCE || op == GATHER : op == BROADCAST;
        size_t results = gets_none ? 0 : op == REDUCE_SCATTER || op == SCATTER ? part : count;
        for (size_t i = 0; i < results; i += round == warm ? 1 : 13)
            if ((op == IN_PLACE ? in : out)[i] != expected(op, i, part, round)) { fprintf(stderr, "%s: wrong at %zu\n", op_names[op], i); exit(1); }
    }
    max_over_ranks(times + warm, rounds);
    qsort(times + warm, rounds, sizeof *times, ascending);
    if (!rank) { printf("%s %zu %.3f\n", op_names[op], bytes, times[warm + rounds / 2]); fflush(stdout); }
    release(in);
    release(out);
}

int main(int argc, char **argv) {
    if (argc != 4) return 2;
    ranks = atoi(argv[1]);
    start();
    for (char *name, *rest = argv[2]; (name = strsep(&rest, ","));) {
        enum op op = 0;
        while (op < OPS && strcmp(name, op_names[op])) op++;
        if (op == OPS) { fprintf(stderr, "no operation is named %s\n", name); return 2; }
        for (char *size = argv[3]; *size; size += *size == ',') measure(op, strtoull(size, &size, 10));
    }
    return finish();
}
