// The ways for a warp to multiply the stages of a GEMM. Weights stay at two bits until they are in
// a register, where each unpacked step serves all of the warp's jobs.
//
// Each way takes half a stage at a time, and calls `meanwhile` once the tensor cores have work to
// hide it. Its `totals` are laid out as by `mma`, and valid after `end`. `KEPT` is how many stages
// it still reads after it has taken them.
#pragma once
#include "gemm_block.cuh"
#include "hopper.cuh"

// Half a stage, which has one group of codes, as a warp sees it.
template <class Shape>
struct HalfStage {
    u32 codes, rest;
    int half;

    // The four steps of the warp's tile `m`.
    DEVICE void unpack(int m, u32 (&weights)[4][4]) const {
        int piece = (Shape::first_own_tile() + m) * 64 + half * 32 + threadIdx.x % 32;
        uint4 packed = shared_at<uint4>(rest + piece * 16);
        UNROLL for (int step = 0; step < 4; ++step) unpack_step(packed, step, weights[step]);
    }

    // The same of its octet `n`: two words for each step.
    DEVICE void load_codes(int n, u32 (&to)[2][4]) const {
        u32 own = threadIdx.x % 32, job = Shape::first_own_job() + n * 8 + own % 8;
        UNROLL for (int i = 0; i < 2; ++i)
            load_matrices(to[i], codes + job * GROUP + ((i * 4 + own / 8) ^ own % 8) * 16);
    }

    DEVICE float2 row_scales(const Ternary& w, int m) const {
        u32 own =
            rest + Shape::ROW_SCALES_AT + (Shape::first_own_tile() + m) * Shape::TILE_SCALE_BYTES;
        // Both kinds are read, which costs less than a branch.
        u32 pair = half * 8 + threadIdx.x % 32 / 4;
        float2 wide = shared_at<float2>(own + pair * 8),
               narrow = from_halves(shared_at<u32>(own + pair * 4));
        return w.scale_bytes == 0 ? float2{1, 1} : w.half_scales ? narrow : wide;
    }

    DEVICE float2 job_scales(int n) const {
        int job = half * Shape::JOBS + Shape::first_own_job() + n * 8 + threadIdx.x % 4 * 2;
        return shared_at<float2>(rest + Shape::JOB_SCALES_AT + job * sizeof(float));
    }
};

template <class Shape, class T>
using Sums = T[Shape::WARP_TILES][Shape::OCTETS][4];

DEVICE void multiply_step(int (&sums)[4], const u32 (&weights)[4][4], const u32 (&codes)[2][4],
                          int step) {
    mma(sums, weights[step], codes[step / 2][step % 2 * 2], codes[step / 2][step % 2 * 2 + 1]);
}

// Where no scale changes along a row, its sums stay integers to the end.
template <class Shape>
struct WholeRows {
    static constexpr bool HAS_SCALES = false, IS_HOPPER = false;
    static constexpr int KEPT = 0;
    const GemmBlock<Shape>& block;
    Sums<Shape, int> totals = {};

    template <class Meanwhile>
    DEVICE void take(HalfStage<Shape> stage, Meanwhile meanwhile) {
        u32 weights[Shape::WARP_TILES][4][4];
        UNROLL for (int m = 0; m < Shape::WARP_TILES; ++m) stage.unpack(m, weights[m]);
        UNROLL for (int n = 0; n < Shape::OCTETS; ++n) {
            u32 codes[2][4];
            stage.load_codes(n, codes);
            UNROLL for (int k = 0; k < 4 * Shape::WARP_TILES; ++k) {
                int m = k % Shape::WARP_TILES;
                multiply_step(totals[m][n], weights[m], codes, k / Shape::WARP_TILES);
            }
            if (n == 0) meanwhile();
        }
    }

    DEVICE void end() {}
};

// With a scale for each row and job in each group.
//
// The sums start from the bits of 1.5 x 2^23, and so are floats without a conversion. The
// multiplication by a row's scale takes that offset off again, exactly if the scale has 22 bits.
template <class Shape>
struct ScaledGroups {
    static constexpr bool HAS_SCALES = true, IS_HOPPER = false;
    static constexpr int KEPT = 0;
    const GemmBlock<Shape>& block;
    Sums<Shape, float> totals = {};

    template <class Meanwhile>
    DEVICE void take(HalfStage<Shape> stage, Meanwhile meanwhile) {
        constexpr float OFFSET = 12582912;
        u32 codes[Shape::OCTETS][2][4];
        float2 of_jobs[Shape::OCTETS];
        UNROLL for (int n = 0; n < Shape::OCTETS; ++n)
            stage.load_codes(n, codes[n]), of_jobs[n] = stage.job_scales(n);
        UNROLL for (int m = 0; m < Shape::WARP_TILES; ++m) {
            u32 weights[4][4];
            stage.unpack(m, weights);
            float2 pair = stage.row_scales(block.p.w, m);
            auto shortened = [](float scale) { return __int_as_float(__float_as_int(scale) & ~3); };
            float of_rows[2] = {shortened(pair.x), shortened(pair.y)};
            UNROLL for (int n = 0; n < Shape::OCTETS; ++n) {
                int start = __float_as_int(OFFSET), sums[4] = {start, start, start, start};
                UNROLL for (int step = 0; step < 4; ++step)
                    multiply_step(sums, weights, codes[n], step);
                UNROLL for (int i = 0; i < 4; ++i) {
                    float of_row = of_rows[i / 2], of_job = i % 2 ? of_jobs[n].y : of_jobs[n].x;
                    totals[m][n][i] +=
                        fmaf(__int_as_float(sums[i]), of_row, -OFFSET * of_row) * of_job;
                }
            }
        }
        meanwhile();
    }

    DEVICE void end() {}
};

// A padded matrix has scales for every step, which are read where they lie.
template <class Shape>
struct ScaledSteps {
    static constexpr bool HAS_SCALES = false, IS_HOPPER = false;
    static constexpr int KEPT = 0;
    const GemmBlock<Shape>& block;
    Sums<Shape, float> totals = {};
    int record = 0;

    template <class Meanwhile>
    DEVICE void take(HalfStage<Shape> stage, Meanwhile meanwhile) {
        const Ternary& w = block.p.w;
        const Rounded& rounded = block.p.rounded;
        meanwhile();
        u32 weights[Shape::WARP_TILES][4][4];
        float2 of_rows[Shape::WARP_TILES][4];
        UNROLL for (int m = 0; m < Shape::WARP_TILES; ++m) {
            stage.unpack(m, weights[m]);
            const char* scales =
                block.scales_of(Shape::first_own_tile() + m) + record * w.scale_bytes;
            UNROLL for (int step = 0; step < 4; ++step)
                of_rows[m][step] = scale_pair(w, scales, stage.half * 4 + step);
        }
        const int* groups = w.step_groups + (block.first_record + record) * STEPS + stage.half * 4;
        record += stage.half;
        UNROLL for (int n = 0; n < Shape::OCTETS; ++n) {
            u32 codes[2][4];
            stage.load_codes(n, codes);
            int first = Shape::first_own_job() + n * 8 + threadIdx.x % 4 * 2;
            int rows[2] = {block.row_of(block.job_at(first)),
                           block.row_of(block.job_at(first + 1))};
            UNROLL for (int k = 0; k < 4 * Shape::WARP_TILES; ++k) {
                int m = k / 4, step = k % 4, sums[4] = {};
                multiply_step(sums, weights[m], codes, step);
                const float* of_jobs =
                    rounded.group_scales + size_t(__ldg(groups + step)) * rounded.rows;
                UNROLL for (int i = 0; i < 4; ++i) {
                    float of_row = i < 2 ? of_rows[m][step].x : of_rows[m][step].y;
                    totals[m][n][i] += float(sums[i]) * (of_row * of_jobs[rows[i % 2]]);
                }
            }
        }
    }

    DEVICE void end() {}
};

// `WholeRows` with Hopper's products, which read the codes straight from shared memory.
template <class Shape>
struct WholeRowsOnHopper {
    static constexpr bool HAS_SCALES = false, IS_HOPPER = true;
    static constexpr int KEPT = 1;
    const GemmBlock<Shape>& block;
    Sums<Shape, int> totals = {};

    template <class Meanwhile>
    DEVICE void take(HalfStage<Shape> stage, Meanwhile meanwhile) {
        // The half before runs until here: its products hold the registers of their weights.
        meanwhile();
        await_products();
        u32 weights[2][4][4];
        stage.unpack(0, weights[0]), stage.unpack(1, weights[1]);
        start_adding(totals, weights, stage.codes);
    }

    DEVICE void end() { await_products(), hold(totals[0]), hold(totals[1]); }
};

// `ScaledGroups` with Hopper's products, which leave no place to put an offset.
template <class Shape>
struct ScaledGroupsOnHopper {
    static constexpr bool HAS_SCALES = true, IS_HOPPER = true;
    static constexpr int KEPT = 0;
    // Whether there are registers to multiply a stage's second half while its first is scaled.
    static constexpr bool OVERLAPS = Shape::OCTETS < 8 || Shape::WARPS == 12;
    static_assert(!OVERLAPS || Shape::WARP_TILES == 1);
    const GemmBlock<Shape>& block;
    Sums<Shape, float> totals = {};
    int sums[1 + OVERLAPS][Shape::OCTETS][4] = {};
    u32 weights[1 + OVERLAPS][4][4];

    template <class Meanwhile>
    DEVICE void take(HalfStage<Shape> stage, Meanwhile meanwhile) {
        int own = OVERLAPS * stage.half;
        UNROLL for (int m = 0; m < Shape::WARP_TILES; ++m) {
            stage.unpack(m, weights[own]);
            hold(weights[own]);
            start_afresh(sums[own], weights[own], stage.codes);
            if (m == 0) meanwhile();
            if (OVERLAPS && stage.half == 0) return;
            if (OVERLAPS) scale<1>({stage.codes, stage.rest, 0}, m, 0);
            scale<0>(stage, m, own);
        }
    }

    // Adds some `sums` to the totals, once only so many later products are `PENDING`.
    template <int PENDING>
    DEVICE void scale(HalfStage<Shape> stage, int m, int own) {
        float2 of_rows = stage.row_scales(block.p.w, m);
        await_products<PENDING>();
        hold(sums[own]), hold(weights[own]);
        UNROLL for (int n = 0; n < Shape::OCTETS; ++n) {
            float2 of_jobs = stage.job_scales(n);
            UNROLL for (int i = 0; i < 4; ++i) {
                float of_row = i < 2 ? of_rows.x : of_rows.y,
                      of_job = i % 2 ? of_jobs.y : of_jobs.x;
                totals[m][n][i] += float(sums[own][n][i]) * of_row * of_job;
            }
        }
    }

    DEVICE void end() {}
};
