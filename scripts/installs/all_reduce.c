/* A user's first C program: one thread drives two ranks. */
#include <ignis/nccl.h>
#include <stdio.h>

int main(void) {
    ncclUniqueId id;
    ncclComm_t comms[2];
    float data[2] = {1, 2};
    int failed = ncclGetUniqueId(&id) || ncclGroupStart();
    for (int rank = 0; rank < 2; rank++) failed = failed || ncclCommInitRank(&comms[rank], 2, id, rank);
    failed = failed || ncclGroupEnd() || ncclGroupStart();
    for (int rank = 0; rank < 2; rank++)
        failed = failed || ncclAllReduce(&data[rank], &data[rank], 1, ncclFloat, ncclSum, comms[rank], NULL);
    if (failed || ncclGroupEnd() || ncclCommDestroy(comms[0]) || ncclCommDestroy(comms[1])) {
        fprintf(stderr, "%s\n", ncclGetLastError(NULL));
        return 1;
    }
    printf("the sums are %g and %g\n", data[0], data[1]);
    return data[0] != 3 || data[1] != 3;
}
