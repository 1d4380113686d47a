// The sums of a GEMM whose columns were cut into parts.
//
// `add_parts` ends such a product. Where it can, the kernel that takes the results does that
// instead, with the same operations in the same order.
#pragma once
#include "operands.cuh"

constexpr int MOST_SPLITS = 8;

struct Parts {
    const float* sums;  // By part, job and row, in whole tiles.
    Output out;
    int tiles;
    int splits;
    int jobs;

    // The sum of a float or a float4 of the first part, and the same of all others.
    template <class T>
    DEVICE T total(const T* first) const {
        u32 stride = jobs * tiles * 16 * sizeof(float) / sizeof(T);
        T parts[MOST_SPLITS] = {};
        UNROLL for (int i = 0; i < MOST_SPLITS; ++i)
            if (i < splits) parts[i] = __ldcg(first + i * stride);
        UNROLL for (int i = 1; i < MOST_SPLITS; ++i)
            parts[0] = parts[0] + parts[i];
        return parts[0];
    }

    // Stores four results of a job from `column` on, and returns them. Rows must be whole fours.
    DEVICE float4 finish_four(int job, int column) const {
        const float4* row = reinterpret_cast<const float4*>(sums + job * tiles * 16);
        float4* place = reinterpret_cast<float4*>(out.values + job * out.stride + column);
        if (out.finish >= SILU_GATE) {
            const float4* own = row + column / 8 * 4 + column / 4 % 2;
            float4 a = total(own), b = total(own + 2);
            return *place = {gated(out, a.x, b.x), gated(out, a.y, b.y), gated(out, a.z, b.z),
                             gated(out, a.w, b.w)};
        }
        float4 before = out.finish == ADD ? __ldcg(place) : float4{}, x = total(row + column / 4);
        auto scaled = [&](float sum) { return __fmul_rn(sum, out.factor); };
        return *place = before + float4{scaled(x.x), scaled(x.y), scaled(x.z), scaled(x.w)};
    }
};

// A thread takes rows g and g + 8 of a tile for one job.
KERNEL(256) add_parts(const __grid_constant__ Parts p) {
    let_next_start();
    await_inputs();
    int tile = blockIdx.x * 32 + threadIdx.x / 8, g = threadIdx.x % 8, job = blockIdx.y;
    if (tile >= p.tiles) return;
    const float* own = p.sums + (job * p.tiles + tile) * 16 + g;
    store_rows(p.out, job, tile, g, p.total(own), p.total(own + 8));
}
