// Hopper's asynchronous products, in which four warps multiply a tile each with many jobs. The
// older instruction reaches only 60% of these cards' rate.
//
// The loader removes the `//sm_90a` marks on compute capability 9.0, and no other card is given
// the kernel that uses them.
#pragma once
#include "device.cuh"

// Lets the products and the copy engine see what this thread has written to shared memory.
DEVICE void publish_copies() {
    asm volatile("//sm_90a fence.proxy.async.shared::cta;" ::: "memory");
}

// Whether this is the one lane of its warp that the compiler lets use the warp's own registers.
DEVICE bool is_elected() {
    u32 elected = 0;
    asm volatile("//sm_90a { .reg .pred p; elect.sync _|p, -1; selp.u32 %0, 1, 0, p; }"
                 : "+r"(elected));
    return elected;
}

// Has the copy engine start on `bytes`, which count towards a barrier's phase.
DEVICE void copy_bulk(u32 shared, const void* global, u32 bytes, u32 barrier) {
    asm volatile(
        "//sm_90a cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes "
        "[%0], [%1], %2, [%3];" ::"r"(shared),
        "l"(global), "r"(bytes), "r"(barrier)
        : "memory");
}

// Arrives at a barrier, whose phase then also waits for so many bytes.
DEVICE void arrive_expecting(u32 barrier, u32 bytes) {
    asm volatile("//sm_90a mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier),
                 "r"(bytes)
                 : "memory");
}

// Waits for all commits of products but the latest `PENDING`.
template <int PENDING = 0>
DEVICE void await_products() {
    asm volatile("//sm_90a wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

#define OCTET(n) "+r"(c[n][0]), "+r"(c[n][1]), "+r"(c[n][2]), "+r"(c[n][3])
#define FOUR_OCTETS(n) OCTET(n), OCTET(n + 1), OCTET(n + 2), OCTET(n + 3)

// Where a step's codes are. `codes` has a row of 128 bytes for each job, is aligned to 1024, and
// has piece c of row j at c ^ (j % 8).
DEVICE u64 describe_codes(u32 codes, int step) {
    // From the top: that swizzle, 1024 bytes between each eight rows, and the address.
    u64 descriptor;
    asm("mov.b64 %0, {%1, %2};"
        : "=l"(descriptor)
        : "r"((1 << 16) + codes / 16 + step * (32 / 16)), "r"(1 << 30 | 1024 / 16));
    return descriptor;
}

// Keeps the compiler from moving what computes or reads these registers past this place.
template <class T, int ROWS>
DEVICE void hold(T (&registers)[ROWS][4]) {
    UNROLL for (int i = 0; i < 4 * ROWS; ++i) asm volatile("" : "+r"(registers[i / 4][i % 4]));
}

// Starts a step of one tile and 16 to 128 jobs. It replaces `c`, unless it `adds` to it.
DEVICE void start_step(int (&c)[2][4], const u32 (&a)[4], u64 codes, bool adds) {
    asm volatile(
        "{ .reg .pred adds; setp.ne.u32 adds, %13, 0;\n"
        "//sm_90a wgmma.mma_async.sync.aligned.m64n16k32.s32.s8.s8 "
        "{%0, %1, %2, %3, %4, %5, %6, %7}, {%8, %9, %10, %11}, %12, adds;\n}"
        : OCTET(0), OCTET(1)
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(codes), "r"(u32(adds)));
}

DEVICE void start_step(int (&c)[4][4], const u32 (&a)[4], u64 codes, bool adds) {
    asm volatile(
        "{ .reg .pred adds; setp.ne.u32 adds, %21, 0;\n"
        "//sm_90a wgmma.mma_async.sync.aligned.m64n32k32.s32.s8.s8 {"
        "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
        "}, {%16, %17, %18, %19}, %20, adds;\n}"
        : FOUR_OCTETS(0)
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(codes), "r"(u32(adds)));
}

DEVICE void start_step(int (&c)[8][4], const u32 (&a)[4], u64 codes, bool adds) {
    asm volatile(
        "{ .reg .pred adds; setp.ne.u32 adds, %37, 0;\n"
        "//sm_90a wgmma.mma_async.sync.aligned.m64n64k32.s32.s8.s8 {"
        "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
        "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
        "}, {%32, %33, %34, %35}, %36, adds;\n}"
        : FOUR_OCTETS(0), FOUR_OCTETS(4)
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(codes), "r"(u32(adds)));
}

DEVICE void start_step(int (&c)[16][4], const u32 (&a)[4], u64 codes, bool adds) {
    asm volatile(
        "{ .reg .pred adds; setp.ne.u32 adds, %69, 0;\n"
        "//sm_90a wgmma.mma_async.sync.aligned.m64n128k32.s32.s8.s8 {"
        "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
        "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, "
        "%30, %31, %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, "
        "%44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, "
        "%58, %59, %60, %61, %62, %63 "
        "}, {%64, %65, %66, %67}, %68, adds;\n}"
        : FOUR_OCTETS(0), FOUR_OCTETS(4), FOUR_OCTETS(8), FOUR_OCTETS(12)
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(codes), "r"(u32(adds)));
}

DEVICE void begin_products() { asm volatile("//sm_90a wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() {
    asm volatile("//sm_90a wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Starts adding four steps of two tiles to `sums`, which are laid out as by `mma`.
DEVICE void start_adding(int (&sums)[2][16][4], u32 (&weights)[2][4][4], u32 codes) {
    hold(weights[0]), hold(weights[1]);
    begin_products();
    UNROLL for (int i = 0; i < 8; ++i)
        start_step(sums[i % 2], weights[i % 2][i / 2], describe_codes(codes, i / 2), true);
    commit_products();
}

// Starts replacing `sums` by the products of four steps of one tile.
template <int OCTETS>
DEVICE void start_afresh(int (&sums)[OCTETS][4], u32 (&weights)[4][4], u32 codes) {
    hold(sums);
    begin_products();
    UNROLL for (int step = 0; step < 4; ++step)
        start_step(sums, weights[step], describe_codes(codes, step), step > 0);
    commit_products();
}
