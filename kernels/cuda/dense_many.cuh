// Many vectors times a matrix that is not ternary, on TF32 tensor cores.
#pragma once
#include "dense.cuh"
#include "tf32.cuh"

constexpr int MANY_TILES = 2, MANY_OCTETS = 4, MANY_WARPS = 8;

// Neighbouring blocks share their tiles. A block's warps take 64 columns in turn, of which lane
// 4g + t has sixteen: in rows g and g + 8 of each tile, and in job g of each octet.
template <Encoding ENCODING>
DEVICE void dense_many(const DenseProduct& p) {
    constexpr bool WEIGHTS_HAVE_REST = ENCODING != F16 && ENCODING != BF16;
    __shared__ float4 parts[MANY_WARPS][MANY_TILES * MANY_OCTETS][32];
    const Dense& w = p.w;
    let_next_start();
    await_inputs();
    int batches = (p.jobs + 8 * MANY_OCTETS - 1) / (8 * MANY_OCTETS);
    int first_tile = blockIdx.x / batches * MANY_TILES,
        first_job = blockIdx.x % batches * 8 * MANY_OCTETS;
    int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, sweeps = (w.columns + SWEEP - 1) / SWEEP;
    int sixteens = (w.columns + 15) / 16;

    float totals[MANY_TILES][MANY_OCTETS][4] = {};
    ROLLED for (int first = warp() * 4; first < sixteens; first += MANY_WARPS * 4) {
        // Past the last column the inputs are zeros.
        int own = first + t;
        float4 inputs[MANY_OCTETS][4];
        UNROLL for (int k = 0; k < 4 * MANY_OCTETS; ++k) {
            size_t job = min(first_job + k / 4 * 8 + g, p.jobs - 1);
            inputs[k / 4][k % 4] =
                p.staged[(job * sweeps + own / 32) * 128 + k % 4 * 32 + own % 32];
        }
        float values[MANY_TILES][2][16], factors[MANY_TILES][2];
        UNROLL for (int k = 0; k < 2 * MANY_TILES; ++k) {
            size_t row = min(first_tile + k / 2, w.tiles - 1) * 16 + k % 2 * 8 + g;
            factors[k / 2][k % 2] = decode<ENCODING>(w.rows + row * w.row_bytes, w.columns,
                                                     min(own, sixteens - 1), values[k / 2][k % 2]);
        }
        // The tensor cores round their sums towards zero, so theirs are kept short.
        float sums[MANY_TILES][MANY_OCTETS][4] = {};
        UNROLL for (int pair = 0; pair < 8; ++pair) {
            Split a[MANY_TILES][4];
            UNROLL for (int k = 0; k < 4 * MANY_TILES; ++k)
                a[k / 4][k % 4] =
                    Split::of(values[k / 4][k % 2][2 * pair + k / 2 % 2] * factors[k / 4][k % 2]);
            UNROLL for (int k = 0; k < MANY_TILES * MANY_OCTETS; ++k) {
                int m = k % MANY_TILES, n = k / MANY_TILES;
                float4 four = inputs[n][pair / 2];
                Split b0 = Split::of(pair % 2 ? four.z : four.x),
                      b1 = Split::of(pair % 2 ? four.w : four.y);
                mma_split<WEIGHTS_HAVE_REST>(sums[m][n], sums[m][n], sums[m][n], a[m], b0, b1);
            }
        }
        UNROLL for (int k = 0; k < 4 * MANY_TILES * MANY_OCTETS; ++k)
            totals[k / 4 / MANY_OCTETS][k / 4 % MANY_OCTETS][k % 4] +=
                sums[k / 4 / MANY_OCTETS][k / 4 % MANY_OCTETS][k % 4];
    }

    UNROLL for (int k = 0; k < MANY_TILES * MANY_OCTETS; ++k) {
        const float (&own)[4] = totals[k / MANY_OCTETS][k % MANY_OCTETS];
        parts[warp()][k][lane()] = {own[0], own[1], own[2], own[3]};
    }
    __syncthreads();
    ROLLED for (int k = warp(); k < MANY_TILES * MANY_OCTETS; k += MANY_WARPS) {
        float4 sum = {};
        UNROLL for (int part = 0; part < MANY_WARPS; ++part) sum = sum + parts[part][k][lane()];
        int tile = first_tile + k / MANY_OCTETS, job = first_job + k % MANY_OCTETS * 8 + 2 * t;
        if (job < p.jobs) store_rows(p.out, job, tile, g, sum.x, sum.z);
        if (job + 1 < p.jobs) store_rows(p.out, job + 1, tile, g, sum.y, sum.w);
    }
}

#define DENSE(ENCODING)                                                         \
    KERNEL(128) dense_one_##ENCODING(const __grid_constant__ DenseProduct p) {  \
        dense_product<ENCODING, 1>(p);                                          \
    }                                                                           \
    KERNEL(128) dense_four_##ENCODING(const __grid_constant__ DenseProduct p) { \
        dense_product<ENCODING, 4>(p);                                          \
    }                                                                           \
    KERNEL(256) dense_many_##ENCODING(const __grid_constant__ DenseProduct p) { \
        dense_many<ENCODING>(p);                                                \
    }

DENSE(F32)
DENSE(F16)
DENSE(BF16)
DENSE(Q8_0)
DENSE(Q4_K)
DENSE(Q6_K)
