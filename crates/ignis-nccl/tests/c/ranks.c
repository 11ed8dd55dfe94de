/* The library as a C program sees it. Needs no threads or fork, so it runs on Windows too.
 *
 *   ranks           one thread drives four ranks
 *   ranks ID-FILE   one rank of `ignis run --keep-going`: the last rank dies, and the rest go on */
#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define REQUIRE(condition) require(condition, #condition, __LINE__)
#define CHECK(call) REQUIRE((call) == ncclSuccess)
#define EACH(index, limit) for (int index = 0; index < (limit); index++)
enum { RANKS = 4, COUNT = 100003 };

static void require(int holds, const char *what, int line) {
    if (holds) return;
    fprintf(stderr, "line %d: %s: %s\n", line, what, ncclGetLastError(NULL));
    exit(1);
}

static void one_thread(void) {
    ncclUniqueId id;
    ncclComm_t comms[RANKS];
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ncclRedOp_t weighted[RANKS];
    float *sums[RANKS], *passed[RANKS];
    int version;
    CHECK(ncclGetVersion(&version));
    REQUIRE(version / 100 == NCCL_VERSION(2, 32, 0) / 100);
    CHECK(ncclGetUniqueId(&id));
    REQUIRE(ncclCommInitRank(comms, RANKS, id, RANKS) == ncclInvalidArgument);
    REQUIRE(strstr(ncclGetLastError(NULL), "rank is 4") != NULL);

    config.blocking = 0;
    CHECK(ncclGroupStart());
    EACH(rank, RANKS) CHECK(ncclCommInitRankConfig(&comms[rank], RANKS, id, rank, &config));
    REQUIRE(ncclGroupEnd() == ncclInProgress);
    EACH(rank, RANKS) {
        ncclResult_t state = ncclInProgress;
        float weight = rank + 1;
        for (; state == ncclInProgress; usleep(1000)) CHECK(ncclCommGetAsyncError(comms[rank], &state));
        CHECK(state);
        CHECK(ncclRedOpCreatePreMulSum(&weighted[rank], &weight, ncclFloat, ncclScalarHostImmediate, comms[rank]));
        CHECK(ncclMemAlloc((void **)&sums[rank], COUNT * sizeof(float)));
        passed[rank] = (float *)malloc(COUNT * sizeof(float));
        EACH(i, COUNT) sums[rank][i] = i;
    }

    CHECK(ncclGroupStart());
    EACH(rank, RANKS) CHECK(ncclAllReduce(sums[rank], sums[rank], COUNT, ncclFloat, weighted[rank], comms[rank], NULL));
    CHECK(ncclGroupEnd());
    EACH(rank, RANKS) sums[rank][0] = rank;
    CHECK(ncclGroupStart());
    EACH(rank, RANKS) {
        CHECK(ncclSend(sums[rank], COUNT, ncclFloat, (rank + 1) % RANKS, comms[rank], NULL));
        CHECK(ncclRecv(passed[rank], COUNT, ncclFloat, (rank + RANKS - 1) % RANKS, comms[rank], NULL));
    }
    CHECK(ncclGroupEnd());
    EACH(rank, RANKS) {
        EACH(i, COUNT) REQUIRE(passed[rank][i] == (i ? 10 * i : (rank + RANKS - 1) % RANKS));
        CHECK(ncclCommDestroy(comms[rank]));
        CHECK(ncclMemFree(sums[rank]));
        free(passed[rank]);
    }
}

static ncclUniqueId share_id(const char *path, int rank) {
    ncclUniqueId id;
    if (rank == 0) CHECK(ncclGetUniqueId(&id));
    EACH(attempt, 6000) {
        FILE *file = fopen(path, rank ? "rb" : "wb");
        size_t moved = !file ? 0 : rank ? fread(&id, sizeof id, 1, file) : fwrite(&id, sizeof id, 1, file);
        if (file) fclose(file);
        if (moved) return id;
        usleep(10000);
    }
    exit(1);
}

static void one_process(const char *path) {
    int rank = atoi(getenv("RANK")), ranks = atoi(getenv("WORLD_SIZE")), last = ranks - 1, one = 1, total = 0;
    char name[32];
    ncclComm_t comm, survivors;
    ncclResult_t result = ncclSuccess;
    CHECK(ncclCommInitRank(&comm, ranks, share_id(path, rank), rank));
    for (int step = 0; result == ncclSuccess; step++) {
        if (rank == last && step == 10) _exit(9);
        result = ncclAllReduce(&one, &total, 1, ncclInt, ncclSum, comm, NULL);
        REQUIRE(result == ncclSuccess ? total == ranks : result == ncclRemoteError);
    }
    snprintf(name, sizeof name, "rank %d", last);
    REQUIRE(strstr(ncclGetLastError(comm), name) != NULL);
    CHECK(ncclCommShrink(comm, &last, 1, &survivors, NULL, NCCL_SHRINK_ABORT));
    CHECK(ncclCommDestroy(comm));
    CHECK(ncclAllReduce(&one, &total, 1, ncclInt, ncclSum, survivors, NULL));
    REQUIRE(total == last);
    CHECK(ncclCommDestroy(survivors));
}

int main(int argc, char **argv) {
    if (argc > 1) one_process(argv[1]); else one_thread();
    puts("passed");
    return 0;
}
