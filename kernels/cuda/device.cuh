// The few instructions that C++ has no words for, and sums over lanes. No toolkit header is used,
// so the PTX depends on nothing but the compiler's version.
#pragma once

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

#define DEVICE __device__ __forceinline__
#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

constexpr u32 ALL_LANES = ~0u;

// The most sequences that one launch of a mixer serves: with one token each, and with several.
constexpr int MOST_SEQUENCES = 64;
constexpr int MOST_CHUNKS = 16;

// A chunk is a sequence's several tokens, which blocks take a tile at a time. The `first_tile` of
// an unused chunk is past all tiles.
template <class Chunk>
DEVICE const Chunk& chunk_of_tile(const Chunk (&chunks)[MOST_CHUNKS], int tile) {
    int index = 0;
    UNROLL for (int gap = MOST_CHUNKS / 2; gap > 0; gap /= 2)
        index += chunks[index + gap].first_tile <= tile ? gap : 0;
    return chunks[index];
}

// This is `threadIdx.x`, but read where it is used. The compiler would otherwise work out all that
// follows from it before a pass begins, for every kind of step, and have no registers left.
DEVICE u32 thread() {
    u32 index;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
    __builtin_assume(index < 1024);
    return index;
}

DEVICE int lane() { return thread() % 32; }
DEVICE int warp() { return thread() / 32; }

// The shuffle shows the compiler that a warp agrees on this, which makes branches on it cheap.
DEVICE int uniform_warp() { return __shfl_sync(ALL_LANES, warp(), 0); }

// The same value, worked out by here and kept. The compiler would otherwise leave that until its
// use, which may be after a wait or in every lap of a loop. It cannot do so with a shuffle's
// result.
template <class T>
DEVICE T pinned(T value) {
    return __shfl_sync(ALL_LANES, value, lane());
}

// The compiler forgets that the result is global, so use it with `__ldca` or the functions below.
template <class T>
DEVICE T* pinned(T* global) {
    return reinterpret_cast<T*>(pinned(reinterpret_cast<u64>(global)));
}

// These touch global memory if `wanted`, without the cost of a branch.
DEVICE float4 load_if(bool wanted, const float* global, float otherwise = 0) {
    float4 x = {otherwise, otherwise, otherwise, otherwise};
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.v4.f32 {%0,%1,%2,%3}, [%4]; }"
                 : "+f"(x.x), "+f"(x.y), "+f"(x.z), "+f"(x.w)
                 : "l"(global), "r"(u32(wanted))
                 : "memory");
    return x;
}

DEVICE void store_if(bool wanted, float* global, float value) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.f32 [%0], %1; }" ::"l"(global),
                 "f"(value), "r"(u32(wanted))
                 : "memory");
}

DEVICE void add_if(bool wanted, float* global, float value) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %2, 0; @p red.global.add.f32 [%0], %1; }" ::"l"(global),
        "f"(value), "r"(u32(wanted))
        : "memory");
}

// A division in two multiplications. It is exact while a number times `value` is under 2^31.
struct Divisor {
    int value;
    u32 inverse;  // 2^31 / value, rounded up.

    // The quotient and the remainder.
    DEVICE int2 divide(int number) const {
        int quotient = __umulhi(2 * number, inverse);
        return {quotient, number - quotient * value};
    }
};

// From sm_90 on, a kernel may start while the one before it still runs. Until it calls
// `await_inputs` it must only read what no kernel writes, such as weights, or the input of a GEMM
// just before it. Every kernel but a pass calls both. The loader removes the `//sm_90` marks on
// such cards, so one PTX serves old and new.
DEVICE void let_next_start() { asm volatile("//sm_90 griddepcontrol.launch_dependents;"); }
DEVICE void await_inputs() { asm volatile("//sm_90 griddepcontrol.wait;" ::: "memory"); }

DEVICE void prefetch(const void* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }

// Has one warp of every block ask for its share of some memory that is about to be read.
DEVICE void prefetch_shared_out(const void* global, u32 bytes) {
    ROLLED for (u32 at = (lane() * gridDim.x + blockIdx.x) * 128; global && at < bytes;
                at += gridDim.x * 32 * 128)
        prefetch(static_cast<const char*>(global) + at);
}

DEVICE u32 shared_address(const void* shared) { return u32(__cvta_generic_to_shared(shared)); }

template <class T>
DEVICE T& shared_at(u32 address) {
    return *static_cast<T*>(__cvta_shared_to_generic(address));
}

// Four floats of shared memory if `wanted`, and otherwise zeros, without the cost of a branch.
DEVICE float4 load_shared_if(bool wanted, u32 shared) {
    float4 x = {};
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.shared.v4.f32 {%0,%1,%2,%3}, [%4]; }"
                 : "+f"(x.x), "+f"(x.y), "+f"(x.z), "+f"(x.w)
                 : "r"(shared), "r"(u32(wanted))
                 : "memory");
    return x;
}

// Starts copying 16 bytes to shared memory, or zeros if they are not `present`.
DEVICE void copy_async(u32 shared, const void* global, bool present = true) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared), "l"(global),
                 "r"(present ? 16 : 0)
                 : "memory");
}

// The same if `wanted`, and otherwise nothing, without the cost of a branch.
DEVICE void copy_async_if(bool wanted, u32 shared, const void* global) {
    asm volatile(
        "{ .reg .pred wanted; setp.ne.u32 wanted, %2, 0;"
        "@wanted cp.async.cg.shared.global [%0], [%1], 16; }" ::"r"(shared),
        "l"(global), "r"(u32(wanted))
        : "memory");
}

// The same for four bytes.
DEVICE void copy_word_async_if(bool wanted, u32 shared, const void* global) {
    asm volatile(
        "{ .reg .pred wanted; setp.ne.u32 wanted, %2, 0;"
        "@wanted cp.async.ca.shared.global [%0], [%1], 4; }" ::"r"(shared),
        "l"(global), "r"(u32(wanted))
        : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's commits but the latest `PENDING`.
template <int PENDING>
DEVICE void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// A barrier in shared memory. Each of its phases ends when `count` threads have arrived.
DEVICE void set_up_barrier(u32 barrier, u32 count) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(count) : "memory");
}

DEVICE void arrive_if(bool wanted, u32 barrier) {
    asm volatile(
        "{ .reg .pred p; .reg .b64 state; setp.ne.u32 p, %1, 0;"
        "@p mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(barrier),
        "r"(u32(wanted))
        : "memory");
}

// Waits for the phase of a barrier that has this parity. From sm_90 on the warp sleeps meanwhile.
DEVICE void await_phase(u32 barrier, u32 parity) {
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.test_wait.parity.shared.b64 done, [%0], %1;\n"
        "//sm_90 mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again; }" ::"r"(barrier),
        "r"(parity)
        : "memory");
}

// Four matrices of 8 rows of 16 bytes. Each lane names a row and gets a word of every matrix.
DEVICE void load_matrices(u32 (&to)[4], u32 row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(row)
                 : "memory");
}

DEVICE void load_transposed(u32 (&to)[4], u32 row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(row)
                 : "memory");
}

// The bits of `a` where `mask` is set, and those of `b` elsewhere.
DEVICE u32 merge(u32 a, u32 b, u32 mask) {
    u32 merged;
    asm("lop3.b32 %0, %1, %2, %3, 0xe4;" : "=r"(merged) : "r"(a), "r"(b), "r"(mask));
    return merged;
}

// Tensor-core products c += a b, of 16 x 32 by 32 x 8 in int8 and 16 x 16 by 16 x 8 in F16. Lane
// 4g + t holds columns 2t and 2t + 1 of c: of row g in c[0] and c[1], of row g + 8 in the others.
DEVICE void mma(int (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

DEVICE void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// The same for 16 x 256 by 256 x 8 bits. Cards after Hopper would emulate it slowly, so the loader
// leaves it out for them.
DEVICE void mma_bits(int (&c)[4], const uint4& a, u32 b0, u32 b1) {
    asm("//bits mma.sync.aligned.m16n8k256.row.col.s32.b1.b1.s32.and.popc "
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

DEVICE float from_half(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

DEVICE float2 from_halves(u32 bits) { return {from_half(u16(bits)), from_half(u16(bits >> 16))}; }

DEVICE u32 to_halves(float low, float high) {
    u32 bits;
    asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
}

DEVICE u16 to_half(float value) { return u16(to_halves(value, 0)); }

DEVICE float dot(float4 a, float4 b) { return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }

DEVICE float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

DEVICE float minus_infinity() { return __uint_as_float(0xff800000); }

// A key that orders as the value does. The addition makes the two zeros one.
DEVICE u32 ordered(float value) {
    u32 bits = __float_as_uint(__fadd_rn(value, 0));
    return bits ^ (u32(int(bits) >> 31) | 1u << 31);
}

DEVICE float unordered(u32 key) { return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key); }

DEVICE u32 word(const uint4& words, int i) {
    return i == 0 ? words.x : i == 1 ? words.y : i == 2 ? words.z : words.w;
}

// The sum over each `LANES` neighbouring lanes, which all of them get.
template <int LANES = 32>
DEVICE float sum_lanes(float value) {
    UNROLL for (int gap = LANES / 2; gap > 0; gap /= 2) {
        value += __shfl_xor_sync(ALL_LANES, value, gap);
    }
    return value;
}

DEVICE u32 sum_of_lower_lanes(u32 own) {
    u32 sum = own;
    UNROLL for (int gap = 1; gap < 32; gap *= 2) {
        // The shuffle says whether there is such a lane, which saves a comparison and a choice.
        asm volatile(
            "{ .reg .pred there; .reg .u32 lower; shfl.sync.up.b32 lower|there, %0, %1, 0, -1;"
            "@there add.u32 %0, %0, lower; }"
            : "+r"(sum)
            : "r"(gap));
    }
    return sum - own;
}

template <int LANES = 32>
DEVICE float max_lanes(float value) {
    UNROLL for (int gap = LANES / 2; gap > 0; gap /= 2) {
        value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, gap));
    }
    return value;
}

// A maximum that keeps a NaN, which must not vanish in the rounding to int8.
DEVICE float larger(float a, float b) {
    float most;
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(most) : "f"(a), "f"(b));
    return most;
}

// Magnitudes order as their bits do, NaNs on top, and integers reduce in one instruction.
DEVICE float max_magnitude(float magnitude) {
    return __uint_as_float(__reduce_max_sync(ALL_LANES, __float_as_uint(magnitude)));
}
