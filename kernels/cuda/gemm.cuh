// Many vectors times a ternary matrix, on int8 tensor cores.
//
// A block takes 256 rows, or 64 of a small batch, through a pipeline of asynchronous copies, 128
// columns a stage. Weights stay at two bits until they are in a register, where each unpacked step
// serves all of a warp's jobs.
#pragma once
#include "bitcos.cuh"
#include "hopper.cuh"
#include "round.cuh"

struct Expand {
    Ternary w;
    uint4* two_bit;
    u64 first_record;
    u64 records;
};

// BITCOS records as two-bit ones. Once for all jobs, this costs less than unpacking in each block.
KERNEL(256) expand_bitcos(const __grid_constant__ Expand p) {
    using Layout = Bitcos<OneTable>;
    __shared__ __align__(16) char table[Layout::TABLE_BYTES];
    let_next_start();
    Layout::fill_table(table);
    __syncthreads();
    await_inputs();
    size_t record = size_t(blockIdx.x) * 8 + warp();
    if (record >= p.records) return;
    size_t start = Layout::start(p.w, p.first_record + record);
    Weights weights = Layout::read(p.w.records + (start + lane()) * 16, table);
    p.two_bit[record * 64 + lane()] = weights.halves[0];
    p.two_bit[record * 64 + 32 + lane()] = weights.halves[1];
}

struct Gemm {
    Ternary w;  // Its records are two-bit ones, from `first_expert` on.
    Rounded rounded;
    Output out;
    const int* queues;  // For each expert, room for `jobs` jobs. Null if there are no experts.
    const int* queue_lengths;
    int jobs;
    int jobs_per_row;
    int first_expert;
};

constexpr int HALF_RECORD = TWO_BIT_RECORD / 2;
// Room in a stage for the scales of its weights, and as much again for those of its codes.
constexpr int STAGE_SCALES = 1024;

// A block takes `TILES` tiles and `JOBS` jobs. A stage has `SEGMENTS` scales for each row; with
// none, the sums stay integers to the end. Four warps share the rows and two the jobs, except on
// `HOPPER`, whose products read the codes of all jobs straight from shared memory.
template <int TILES, int JOBS, int SEGMENTS, int STAGES, bool HOPPER = false>
DEVICE void gemm(const Gemm& p) {
    constexpr int ROW_WARPS = HOPPER ? 8 : 4, WARP_TILES = TILES / ROW_WARPS;
    constexpr int OCTETS = JOBS / 8 / (8 / ROW_WARPS), COPIED_TILES = (TILES + 7) / 8;
    // The smallest block has too few warps to hide the latency of one stage, so it takes two.
    constexpr int AT_A_TIME = JOBS == 32 ? 2 : 1;
    // Hopper's products of whole rows are still reading one stage when the next begins.
    constexpr int AHEAD = STAGES - (HOPPER && SEGMENTS == 0 ? 2 : AT_A_TIME);
    constexpr int WEIGHT_BYTES = TILES * HALF_RECORD, SCALES_AT = WEIGHT_BYTES + JOBS * GROUP;
    constexpr int STAGE_BYTES = SCALES_AT + (SEGMENTS == 1 ? 2 * STAGE_SCALES : 0);
    extern __shared__ __align__(1024) char pipeline[];
    const Ternary& w = p.w;
    let_next_start();
    await_inputs();

    int expert = p.first_expert + blockIdx.z, first_job = blockIdx.y * JOBS;
    int jobs = p.queues ? p.queue_lengths[expert] : p.jobs;
    if (first_job >= jobs) return;
    // Places past the edge repeat the last job or tile, and are not stored.
    auto job_at = [&](int place) {
        place = min(first_job + place, jobs - 1);
        return p.queues ? p.queues[size_t(expert) * p.jobs + place] : place;
    };
    auto row_of = [&](int job) { return p.queues ? job / p.jobs_per_row : job; };
    auto tile_at = [&](int place) {
        return min(int(blockIdx.x) * TILES + place, w.tiles - 1);
    };

    const char *weights_from[COPIED_TILES], *codes_from[JOBS / 32];
    UNROLL for (int i = 0; i < COPIED_TILES; ++i) {
        size_t tile = size_t(blockIdx.z) * w.tiles + tile_at(i * 8 + warp());
        weights_from[i] = w.records + tile * w.records_per_tile * TWO_BIT_RECORD + lane() * 16;
    }
    UNROLL for (int i = 0; i < JOBS / 32; ++i) {
        size_t row = row_of(job_at(i * 32 + threadIdx.x / 8));
        codes_from[i] = p.rounded.codes + row * p.rounded.codes_per_row + threadIdx.x % 8 * 16;
    }
    // Piece c of job j is kept at piece c ^ (j % 8), so that a column of pieces spans all banks.
    u32 base = shared_address(pipeline);
    u32 codes_to =
        WEIGHT_BYTES + threadIdx.x / 8 * GROUP + ((threadIdx.x ^ threadIdx.x / 8) % 8) * 16;
    // The first threads fetch the scale of a job each, and the last ones 16 bytes of a tile's.
    int scale_piece = 255 - threadIdx.x;
    bool has_weight_scales = scale_piece < 4 * TILES && scale_piece % 4 * 32 < w.scale_bytes;
    size_t scaled_tile = size_t(expert) * w.tiles + tile_at(scale_piece / 4);
    const char* scales_from =
        w.scales + scaled_tile * w.records_per_tile * w.scale_bytes + scale_piece % 4 * 16;
    if (threadIdx.x < JOBS) {
        size_t row = row_of(job_at(threadIdx.x));
        scales_from =
            reinterpret_cast<const char*>(p.rounded.group_scales + row * p.rounded.groups_per_row);
    }
    int stages = 2 * w.records_per_tile;
    bool has_weights = warp() < TILES;
    auto next_offset = [](int offset) {
        return offset + STAGE_BYTES == STAGES * STAGE_BYTES ? 0 : offset + STAGE_BYTES;
    };
    int fetch_offset = 0;
    auto fetch = [&](int stage) {
        u32 to = base + fetch_offset;
        fetch_offset = next_offset(fetch_offset);
        if (stage < stages) {
            UNROLL for (int i = 0; i < COPIED_TILES; ++i) {
                copy_async_if(TILES >= 8 || has_weights,
                              to + i * 8 * HALF_RECORD + threadIdx.x * 16,
                              weights_from[i] + stage * HALF_RECORD);
            }
            UNROLL for (int i = 0; i < JOBS / 32; ++i) {
                copy_async(to + codes_to + i * 32 * GROUP, codes_from[i] + stage * GROUP);
            }
            if (SEGMENTS == 1) {
                copy_async_if(has_weight_scales, to + SCALES_AT + scale_piece * 16,
                              scales_from + stage * (u32(w.scale_bytes) / 2));
                if (threadIdx.x < JOBS)
                    copy_word_async(to + SCALES_AT + STAGE_SCALES + threadIdx.x * 4,
                                    scales_from + stage * 4);
            }
        }
        commit_copies();
    };
    UNROLL for (int stage = 0; stage < AHEAD; ++stage)
        fetch(stage);

    int g = lane() / 4, own_tiles = warp() % ROW_WARPS * WARP_TILES,
        own_jobs = warp() / ROW_WARPS * 8 * OCTETS;
    u32 own_lane = lane(), own_packed = own_tiles * 32 + own_lane;
    int first_own_job = own_jobs + lane() % 4 * 2;
    auto own_job = [&](int octet, int i) { return first_own_job + octet * 8 + i; };
    auto stored_tile = [&](int m) { return size_t(expert) * w.tiles + tile_at(own_tiles + m); };
    // With scales, Hopper has registers for two of four quarters: a tile with half the jobs.
    constexpr bool IN_QUARTERS = HOPPER && SEGMENTS == 1;
    constexpr int SUMMED = IN_QUARTERS ? OCTETS / 2 : OCTETS;
    int sums[WARP_TILES][SUMMED][4] = {};
    float totals[WARP_TILES][OCTETS][4] = {};
    int rows[OCTETS][2];
    UNROLL for (int i = 0; i < 2 * OCTETS; ++i) {
        if (SEGMENTS == 4) rows[i / 2][i % 2] = row_of(job_at(own_job(i / 2, i % 2)));
    }

    auto take_stage = [&](int stage, int offset) __attribute__((always_inline)) {
        uint4 packed[WARP_TILES];
        UNROLL for (int m = 0; m < WARP_TILES; ++m) {
            packed[m] =
                reinterpret_cast<const uint4*>(pipeline + offset)[own_packed + m * 32];
        }
        const char* scales = pipeline + offset + SCALES_AT;
        float2 row_pairs[WARP_TILES] = {};
        UNROLL for (int m = 0; SEGMENTS == 1 && m < WARP_TILES; ++m)
            row_pairs[m] = scale_pair(w, scales + (own_tiles + m) * 64, 0, g);
        // Adds a tile's sums for this stage, from octet `first` on, to its totals, times their
        // scales.
        auto add_scaled = [&](int m, int first, const int(&own)[SUMMED][4]) {
            float2 of_rows = row_pairs[m];
            const float2* of_jobs =
                reinterpret_cast<const float2*>(scales + STAGE_SCALES + own_job(first, 0) * 4);
            UNROLL for (int n = 0; n < SUMMED; ++n) {
                float2 pair = of_jobs[4 * n];
                UNROLL for (int i = 0; i < 4; ++i) {
                    float scale = (i < 2 ? of_rows.x : of_rows.y) * (i % 2 ? pair.y : pair.x);
                    totals[m][first + n][i] += float(own[n][i]) * scale;
                }
            }
        };
        auto unpack = [&](int m, u32(&weights)[4][4]) {
            UNROLL for (int step = 0; step < 4; ++step)
                unpack_step(packed[m], step, weights[step]);
        };
        u32 stage_codes = base + offset + WEIGHT_BYTES;
        if constexpr (HOPPER && SEGMENTS == 0) {
            // The stage before runs until here: its products hold the registers of their weights.
            fetch(stage + AHEAD);
            await_products();
            u32 weights[2][4][4];
            unpack(0, weights[0]), unpack(1, weights[1]);
            start_adding(sums, weights, stage_codes);
        } else if constexpr (IN_QUARTERS) {
            // The tensor cores work on one quarter while the one before is scaled.
            u32 weights[2][4][4];
            UNROLL for (int quarter = 0; quarter <= 4; ++quarter) {
                int m = quarter / 2, half = quarter % 2;
                if (quarter < 4) {
                    if (half == 0) unpack(m, weights[m]), hold(weights[m]);
                    start_afresh(sums[half], weights[m], stage_codes + half * JOBS / 2 * GROUP);
                }
                if (quarter == 0) continue;
                if (quarter == 1) fetch(stage + AHEAD);
                quarter < 4 ? await_products<1>() : await_products<0>();
                hold(sums[1 - half]);
                add_scaled((quarter - 1) / 2, (1 - half) * SUMMED, sums[1 - half]);
            }
        } else {
            UNROLL for (int step = 0; step < 4; ++step) {
                if (SEGMENTS == 4 || (SEGMENTS == 1 && step == 0)) {
                    UNROLL for (int k = 0; k < WARP_TILES * OCTETS * 4; ++k)
                        sums[k / (OCTETS * 4)][k / 4 % OCTETS][k % 4] = 0;
                }
                u32 codes[OCTETS / 2][4];
                UNROLL for (int n = 0; n < OCTETS / 2; ++n) {
                    int job = own_jobs + n * 16 + own_lane / 16 * 8 + own_lane % 8;
                    int piece = (step * 2 + own_lane / 8 % 2) ^ own_lane % 8;
                    load_matrices(codes[n],
                                  stage_codes + job * GROUP + piece * 16);
                }
                UNROLL for (int m = 0; m < WARP_TILES; ++m) {
                    u32 weights[4];
                    unpack_step(packed[m], step, weights);
                    UNROLL for (int n = 0; n < OCTETS; ++n) {
                        mma(sums[m][n], weights, codes[n / 2][n % 2 * 2],
                            codes[n / 2][n % 2 * 2 + 1]);
                    }
                }
                // Here the tensor cores have work to hide the copies' address arithmetic.
                if (step == 0) fetch(stage + AHEAD);
                UNROLL for (int m = 0; m < WARP_TILES; ++m) {
                    if (SEGMENTS == 1 && step == 3) add_scaled(m, 0, sums[m]);
                    if (SEGMENTS < 4) continue;
                    // A padded matrix has scales for every step, which are read where they lie.
                    size_t record = stored_tile(m) * w.records_per_tile + stage / 2;
                    float2 of_rows =
                        scale_pair(w, w.scales + record * w.scale_bytes, stage % 2 * 4 + step);
                    const float* of_jobs =
                        p.rounded.group_scales + __ldg(w.step_groups + stage * 4 + step);
                    UNROLL for (int k = 0; k < OCTETS * 4; ++k) {
                        float of_job =
                            of_jobs[size_t(rows[k / 4][k % 2]) * p.rounded.groups_per_row];
                        totals[m][k / 4][k % 4] += float(sums[m][k / 4][k % 4]) *
                                                   ((k % 4 < 2 ? of_rows.x : of_rows.y) * of_job);
                    }
                }
            }
        }
    };
    for (int stage = 0, offset = 0; stage < stages;) {
        await_copies<AHEAD - AT_A_TIME>();
        if (HOPPER) publish_copies();
        __syncthreads();
        UNROLL for (int i = 0; i < AT_A_TIME; ++i, ++stage, offset = next_offset(offset))
            take_stage(stage, offset);
    }

    if constexpr (HOPPER && SEGMENTS == 0) await_products(), hold(sums[0]), hold(sums[1]);
    float2 row_scales[WARP_TILES];
    UNROLL for (int m = 0; m < WARP_TILES; ++m)
        row_scales[m] = row_scale_pair(w, stored_tile(m), g);
    // All loads come before the first store, or each would have to wait for it.
    int own[2 * OCTETS];
    float token_scales[2 * OCTETS];
    UNROLL for (int k = 0; k < 2 * OCTETS; ++k)
        own[k] = job_at(own_job(k / 2, k % 2));
    UNROLL for (int k = 0; k < 2 * OCTETS; ++k)
        token_scales[k] = p.rounded.token_scales[row_of(own[k])];
    with_known_finish(p.out, [&](const Output& out) {
        UNROLL for (int k = 0; k < 2 * OCTETS; ++k) {
            int n = k / 2, i = k % 2;
            if (first_job + own_job(n, i) >= jobs) continue;
            UNROLL for (int m = 0; m < WARP_TILES; ++m) {
                auto value = [&](int at, float row_scale) {
                    float sum = totals[m][n][at];
                    if constexpr (SEGMENTS == 0) sum = float(sums[m][n][at]);
                    return sum * (TRIT_UNIT * row_scale) * token_scales[k];
                };
                int tile = blockIdx.x * TILES + own_tiles + m;
                store_rows(out, own[k], tile, g, value(i, row_scales[m].x),
                        value(2 + i, row_scales[m].y));
            }
        }
    });
}

#define GEMM(name, BLOCKS, ...) \
    KERNEL(256, BLOCKS) name(const __grid_constant__ Gemm p) { gemm<__VA_ARGS__>(p); }

// `src/gpu/cuda/gemm.rs` has the same shapes.
GEMM(gemm_whole, 1, 16, 128, 0, 4)
GEMM(gemm_whole_hopper, 1, 16, 128, 0, 6, true)
GEMM(gemm_grouped, 1, 16, 64, 1, 4)
GEMM(gemm_grouped_hopper, 1, 16, 128, 1, 5, true)
GEMM(gemm_small, 3, 4, 64, 1, 5)
GEMM(gemm_smallest, 2, 4, 32, 1, 8)
GEMM(gemm_padded, 1, 16, 64, 4, 4)
