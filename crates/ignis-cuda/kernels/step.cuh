// The kernels of calls that the host drives. src/step.rs declares the same layouts.
#pragma once

#include "loops.cuh"

struct Span { u64 from, to, len; };
struct Step {
    u64 number;
    Operator op;
    Format format;
    u32 span_count, divisor;
    u64 factor;
    Span spans[16];
};

INLINE Team whole_grid() { return {u64(blockIdx.x) * THREADS + threadIdx.x, u64(gridDim.x) * THREADS}; }

// Copies or reduces, as the Step at `address` says.
extern "C" __global__ void __launch_bounds__(THREADS, 2) ignis_step(u64 address, u64 number) {
    __shared__ Step step;
    // The step lies in host memory, so each block fetches it only once. It was written before the stream's wait ended,
    // so the loads may be cached. Volatile loads would cross the bus one block at a time, in more than 1 µs each.
    if (threadIdx.x < sizeof(Step) / 8) {
        reinterpret_cast<u64 *>(&step)[threadIdx.x] = at<u64>(address, threadIdx.x);
    }
    __syncthreads();
    if (step.number != number) return;

    if (step.op == Copy) {
#pragma unroll 1
        for (u32 i = 0; i < step.span_count; i++) {
            const Span span = step.spans[i];
            copy<CachedLoads>(span.from, span.to, span.len, whole_grid());
        }
        return;
    }
    const auto source = [&](u32 index) { return step.spans[index].from; };
    const Reduction<decltype(source)> job{
        source, step.span_count, step.op, step.format, step.divisor,
        step.factor != 0, step.factor, 0, step.spans[0].to, 0, step.spans[0].len, 0,
    };
    reduce<CachedLoads, true>(job, whole_grid());
}

struct Outputs {
    u64 first_failed, number;
    struct { u64 address, bytes; } parts[16];
};

// Poisons the outputs of the call that ends with stage `number`, if the host has said that the call failed.
extern "C" __global__ void __launch_bounds__(THREADS) ignis_poison(const Outputs outputs) {
    __shared__ u64 first_failed;
    if (threadIdx.x == 0) first_failed = at<u64>(outputs.first_failed);
    __syncthreads();
    if (first_failed == 0 || outputs.number < first_failed) return;
    EACH(i, 16) poison(outputs.parts[i].address, outputs.parts[i].bytes, whole_grid());
}
