// The one kernel of Ignis: it copies or reduces, as the Step that it is pointed at says.
// src/step.rs declares the same layout. Run scripts/build-ptx after any change here.
//
// Results have the same bits as ignis-reduce gives on the CPU: sources are combined in order,
// f16 and bf16 accumulate in f32, integers wrap, and every NaN comes out canonical.

typedef unsigned char u8;
typedef signed char i8;
typedef unsigned short u16;
typedef short i16;
typedef unsigned u32;
typedef int i32;
typedef unsigned long long u64;
typedef long long i64;

#define INLINE __device__ __forceinline__

enum Operator : u32 { Copy, Sum, Product, Min, Max, And, Or, Xor };
enum Format : u32 {
    U8, I8, U16, I16, U32, I32, U64, I64, F16, Bf16, F32, F64,
    F16ToF32, Bf16ToF32, F32ToF16, F32ToBf16,
};

constexpr u32 THREADS = 512;

struct Span { u64 from, to, len; };
struct Step {
    u64 number;
    Operator op;
    Format format;
    u32 span_count, divisor;
    u64 factor;
    Span spans[16];
};

__shared__ Step step;

// How each kind of element is stored, accumulated and rounded.

template <class T> struct Integer {
    typedef T Stored;
    typedef T Wide;
    static INLINE T widen(T x) { return x; }
    static INLINE T narrow(T x) { return x; }
};
struct Double {
    typedef double Stored;
    typedef double Wide;
    static INLINE double widen(double x) { return x; }
    static INLINE double narrow(double x) { return x == x ? x : __longlong_as_double(0x7ff8ull << 48); }
};
struct Single {
    typedef float Stored;
    typedef float Wide;
    static INLINE float widen(float x) { return x; }
    static INLINE float narrow(float x) { return x == x ? x : __uint_as_float(0x7fc00000); }
};
struct Half {
    typedef u16 Stored;
    typedef float Wide;
    static INLINE float widen(u16 x) {
        float wide;
        asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x));
        return wide;
    }
    static INLINE u16 narrow(float x) {
        u16 bits;
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
        return x == x ? bits : 0x7e00;
    }
};
struct Brain {
    typedef u16 Stored;
    typedef float Wide;
    static INLINE float widen(u16 x) { return __uint_as_float(u32(x) << 16); }
    // By hand, since the instruction needs sm_80.
    static INLINE u16 narrow(float x) {
        u32 bits = __float_as_uint(x);
        return x == x ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fc0;
    }
};

// Arithmetic on one element. Integers go through u64 because signed overflow is undefined.

INLINE u32 bits_of(float x) { return __float_as_uint(x); }
INLINE u64 bits_of(double x) { return __double_as_longlong(x); }
INLINE float from_bits(u32 bits) { return __uint_as_float(bits); }
INLINE double from_bits(u64 bits) { return __longlong_as_double(bits); }

template <class T, bool = T(0.5) == T(0)> struct Math {
    static constexpr bool is_integer = true;
    static INLINE T apply(Operator op, T a, T b) {
        switch (op) {
        case Sum: return u64(a) + u64(b);
        case Product: return u64(a) * u64(b);
        case Min: return a < b ? a : b;
        case Max: return a < b ? b : a;
        case And: return a & b;
        case Or: return a | b;
        default: return a ^ b;
        }
    }
    // A divisor is a count of ranks, so it fits an i32 but perhaps not a T.
    static INLINE T divide(T a, u32 n) { return a / i32(n); }
};
template <class T> struct Math<T, false> {
    static constexpr bool is_integer = false;
    // Equal values differ at most in the sign of zero. The sum is there to pass a NaN on.
    static INLINE T apply(Operator op, T a, T b) {
        switch (op) {
        case Sum: return a + b;
        case Product: return a * b;
        case Min: return a < b ? a : b < a ? b : a == b ? from_bits(bits_of(a) | bits_of(b)) : a + b;
        default: return a < b ? b : b < a ? a : a == b ? from_bits(bits_of(a) & bits_of(b)) : a + b;
        }
    }
    static INLINE T divide(T a, u32 n) { return a / T(n); }
};

// N elements that are loaded and stored together, in accesses of up to 16 bytes.

template <class T, u32 N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack { T lane[N]; };

template <class P> INLINE P &at(u64 address, u64 index) {
    return *static_cast<P *>(__cvta_global_to_generic(address + index * sizeof(P)));
}

INLINE u64 first_index() { return u64(blockIdx.x) * THREADS + threadIdx.x; }
INLINE u64 stride() { return u64(gridDim.x) * THREADS; }

#define EACH_LANE _Pragma("unroll") for (u32 lane = 0; lane < N; lane++)

template <Operator op, class In, u32 N>
INLINE void combine(typename In::Wide (&total)[N], const Pack<typename In::Stored, N> &next) {
    EACH_LANE total[lane] = Math<typename In::Wide>::apply(op, total[lane], In::widen(next.lane[lane]));
}

template <class In, u32 N>
INLINE void combine(Operator op, typename In::Wide (&total)[N], const Pack<typename In::Stored, N> &next) {
    if (op == Sum) return combine<Sum, In>(total, next);
    if (op == Product) return combine<Product, In>(total, next);
    if (op == Min) return combine<Min, In>(total, next);
    if (op == Max || !Math<typename In::Wide>::is_integer) return combine<Max, In>(total, next);
    if (op == And) return combine<And, In>(total, next);
    if (op == Or) return combine<Or, In>(total, next);
    combine<Xor, In>(total, next);
}

// Reduces the packs from `begin` to `end`.
template <class In, class Out, u32 N> INLINE void reduce_packs(u64 begin, u64 end) {
    typedef Pack<typename In::Stored, N> Source;
    typedef Pack<typename Out::Stored, N> Result;
    const Operator op = step.op;
    const u32 divisor = step.divisor, operands = step.factor ? 2 : step.span_count;
#pragma unroll 1
    for (u64 i = begin + first_index(); i < end; i += stride()) {
        // Each source is loaded a turn ahead of its use, which keeps two loads in flight.
        Source first = at<Source>(step.spans[0].from, i), next = first;
        if (step.factor) {
            typename In::Stored factor = at<typename In::Stored>(step.factor, 0);
            EACH_LANE next.lane[lane] = factor;
        } else if (operands > 1) {
            next = at<Source>(step.spans[1].from, i);
        }
        typename In::Wide total[N];
        EACH_LANE total[lane] = In::widen(first.lane[lane]);
#pragma unroll 1
        for (u32 following = 2; following <= operands; following++) {
            Source current = next;
            if (following < operands) next = at<Source>(step.spans[following].from, i);
            combine<In>(op, total, current);
        }
        if (divisor != 1) {
            EACH_LANE total[lane] = Math<typename In::Wide>::divide(total[lane], divisor);
        }
        Result result;
        EACH_LANE result.lane[lane] = Out::narrow(total[lane]);
        at<Result>(step.spans[0].to, i) = result;
    }
}

template <class In, class Out = In> INLINE void reduce(bool aligned) {
    constexpr u32 in = sizeof(typename In::Stored), out = sizeof(typename Out::Stored);
    constexpr u32 N = 16 / (in < out ? in : out);
    const u64 count = step.spans[0].len, packs = aligned ? count / N : 0;
    reduce_packs<In, Out, N>(0, packs);
    reduce_packs<In, Out, 1>(packs * N, count);
}

// Copies as many whole words as follow `done` bytes, and returns how many bytes are done then.
template <class Word> INLINE u64 copy_words(const Span &span, u64 done) {
    if ((span.from | span.to) % sizeof(Word)) return done;
    const u64 from = span.from, to = span.to, end = span.len / sizeof(Word);
#pragma unroll 1
    for (u64 i = done / sizeof(Word) + first_index(); i < end; i += 2 * stride()) {
        const u64 j = i + stride();
        Word first = at<Word>(from, i), second = first;
        if (j < end) second = at<Word>(from, j);
        at<Word>(to, i) = first;
        if (j < end) at<Word>(to, j) = second;
    }
    return end * sizeof(Word);
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) ignis_step(u64 address, u64 number) {
    // The step lies in host memory, so each block fetches it only once.
    if (threadIdx.x < sizeof(Step) / 8) {
        reinterpret_cast<u64 *>(&step)[threadIdx.x] = at<volatile u64>(address, threadIdx.x);
    }
    __syncthreads();
    if (step.number != number) return;

    if (step.op == Copy) {
#pragma unroll 1
        for (u32 i = 0; i < step.span_count; i++) {
            const Span span = step.spans[i];
            copy_words<u8>(span, copy_words<u32>(span, copy_words<Pack<u32, 4>>(span, 0)));
        }
        return;
    }

    u64 address_bits = step.spans[0].to;
#pragma unroll 1
    for (u32 i = 0; i < step.span_count; i++) address_bits |= step.spans[i].from;
    const bool aligned = address_bits % 16 == 0;
    switch (step.format) {
    case U8: return reduce<Integer<u8>>(aligned);
    case I8: return reduce<Integer<i8>>(aligned);
    case U16: return reduce<Integer<u16>>(aligned);
    case I16: return reduce<Integer<i16>>(aligned);
    case U32: return reduce<Integer<u32>>(aligned);
    case I32: return reduce<Integer<i32>>(aligned);
    case U64: return reduce<Integer<u64>>(aligned);
    case I64: return reduce<Integer<i64>>(aligned);
    case F16: return reduce<Half>(aligned);
    case Bf16: return reduce<Brain>(aligned);
    case F32: return reduce<Single>(aligned);
    case F64: return reduce<Double>(aligned);
    case F16ToF32: return reduce<Half, Single>(aligned);
    case Bf16ToF32: return reduce<Brain, Single>(aligned);
    case F32ToF16: return reduce<Single, Half>(aligned);
    case F32ToBf16: return reduce<Single, Brain>(aligned);
    }
}
