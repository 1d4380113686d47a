// Reads memory and does nothing else: the limit that benchmarks compare the products with.
#pragma once
#include "device.cuh"

struct Probe {
    const uint4* pieces;
    u32* checksum;
};

// A block reads 32 KiB.
KERNEL(256) read_memory(const __grid_constant__ Probe p) {
    let_next_start();
    await_inputs();
    u32 sum = 0;
    UNROLL for (int i = 0; i < 8; ++i) {
        uint4 piece = __ldcs(p.pieces + (size_t(blockIdx.x) * 8 + i) * 256 + threadIdx.x);
        sum |= piece.x | piece.y | piece.z | piece.w;
    }
    // The compiler cannot know that this is rare, so the loads stay.
    if (sum == 0x5eed) *p.checksum = sum;
}
