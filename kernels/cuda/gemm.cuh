// Many vectors times a ternary matrix, on int8 tensor cores.
//
// A block takes 256 rows through a pipeline of asynchronous copies, 128 columns a stage. Weights
// stay at two bits until they are in a register, where each unpacked step serves all of a warp's
// jobs. Rounding is a launch of its own, since every block of rows reads the same codes.
#pragma once
#include "hopper.cuh"
#include "layouts.cuh"
#include "operands.cuh"

// Rounded activations, a row after another.
struct Rounded {
    char* codes;
    float* group_scales;
    float* token_scales;
    int codes_per_row;
    int groups_per_row;
};

struct Round {
    Input in;
    Rounded rounded;
    const int* slots;
};

KERNEL(256) round_rows(const __grid_constant__ Round p) {
    let_next_start();
    size_t row = blockIdx.x;
    const Rounded& to = p.rounded;
    Row<false> input(p.in, row, to.codes_per_row);
    await_inputs();
    float scale =
        input.round(p.slots, to.codes + row * to.codes_per_row,
                    to.group_scales + row * to.groups_per_row, [](int slot) { return slot; });
    if (threadIdx.x == 0) to.token_scales[row] = scale;
}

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
    u32 steps[STEPS][4];
    Layout::unpack(Layout::Walk(p.w, p.first_record + record, 0).next(), table, steps);
    auto codes = [&](int i) {
        return steps[i][0] | steps[i][1] >> 2 | steps[i][2] >> 4 | steps[i][3] >> 6;
    };
    p.two_bit[record * 64 + lane()] = {codes(0), codes(1), codes(2), codes(3)};
    p.two_bit[record * 64 + 32 + lane()] = {codes(4), codes(5), codes(6), codes(7)};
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

constexpr int GEMM_TILES = 16;
constexpr int HALF_RECORD = TWO_BIT_RECORD / 2;

// A block takes `JOBS` jobs. A stage has `SEGMENTS` scales for each row; with none, the sums stay
// integers to the end. Four warps share the rows and two the jobs, except on `HOPPER`, whose
// products read the codes of all jobs straight from shared memory.
template <int JOBS, int SEGMENTS, bool HOPPER = false>
DEVICE void gemm(const Gemm& p) {
    constexpr int ROW_WARPS = HOPPER ? 8 : 4, WARP_TILES = GEMM_TILES / ROW_WARPS;
    constexpr int OCTETS = JOBS / 8 / (8 / ROW_WARPS);
    // Hopper's products are still reading one stage when the next begins.
    constexpr int STAGES = HOPPER ? 6 : 4, AHEAD = HOPPER ? 4 : 3;
    constexpr int WEIGHT_BYTES = GEMM_TILES * HALF_RECORD,
                  STAGE_BYTES = WEIGHT_BYTES + JOBS * GROUP;
    extern __shared__ __align__(1024) char pipeline[];
    const Ternary& w = p.w;
    let_next_start();
    await_inputs();

    int expert = p.first_expert + blockIdx.z, first_job = blockIdx.y * JOBS;
    int jobs = p.queues ? p.queue_lengths[expert] : p.jobs;
    if (first_job >= jobs) return;
    // Places past the edge repeat the last job or tile, and are not delivered.
    auto job_at = [&](int place) {
        place = min(first_job + place, jobs - 1);
        return p.queues ? p.queues[size_t(expert) * p.jobs + place] : place;
    };
    auto row_of = [&](int job) { return p.queues ? job / p.jobs_per_row : job; };
    auto tile_at = [&](int place) {
        return min(int(blockIdx.x) * GEMM_TILES + place, w.tiles - 1);
    };

    const char *weights_from[2], *codes_from[JOBS / 32];
    UNROLL for (int i = 0; i < 2; ++i) {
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
    int stages = 2 * w.records_per_tile;
    auto fetch = [&](int stage) {
        if (stage < stages) {
            u32 to = base + stage % STAGES * STAGE_BYTES;
            UNROLL for (int i = 0; i < 2; ++i) {
                copy_async(to + i * 8 * HALF_RECORD + threadIdx.x * 16,
                           weights_from[i] + stage * HALF_RECORD);
            }
            UNROLL for (int i = 0; i < JOBS / 32; ++i) {
                copy_async(to + codes_to + i * 32 * GROUP, codes_from[i] + stage * GROUP);
            }
        }
        commit_copies();
    };
    UNROLL for (int stage = 0; stage < AHEAD; ++stage)
        fetch(stage);

    int g = lane() / 4, own_tiles = warp() % ROW_WARPS * WARP_TILES,
        own_jobs = warp() / ROW_WARPS * 8 * OCTETS;
    auto own_job = [&](int octet, int i) { return own_jobs + octet * 8 + lane() % 4 * 2 + i; };
    auto stored_tile = [&](int m) { return size_t(expert) * w.tiles + tile_at(own_tiles + m); };
    int sums[WARP_TILES][OCTETS][4] = {};
    float totals[WARP_TILES][OCTETS][4] = {};
    int rows[OCTETS][2];
    UNROLL for (int i = 0; i < 2 * OCTETS; ++i) {
        if (SEGMENTS > 0) rows[i / 2][i % 2] = row_of(job_at(own_job(i / 2, i % 2)));
    }

    for (int stage = 0; stage < stages; ++stage) {
        await_copies<AHEAD - 1>();
        if (HOPPER) publish_copies();
        __syncthreads();
        int offset = stage % STAGES * STAGE_BYTES;
        uint4 packed[WARP_TILES];
        UNROLL for (int m = 0; m < WARP_TILES; ++m) {
            packed[m] =
                reinterpret_cast<const uint4*>(pipeline + offset)[(own_tiles + m) * 32 + lane()];
        }
        if constexpr (HOPPER) {
            // The stage before runs until here: its products hold the registers of their weights.
            fetch(stage + AHEAD);
            await_products();
            u32 weights[4][WARP_TILES][4];
            UNROLL for (int i = 0; i < 4 * WARP_TILES; ++i) {
                TwoBit::unpack_step(word(packed[i % 2], i / 2), weights[i / 2][i % 2]);
            }
            start_products(sums, weights, base + offset + WEIGHT_BYTES);
        } else {
            float2 weight_scales[WARP_TILES];
            float code_scales[OCTETS][2];
            UNROLL for (int step = 0; step < 4; ++step) {
                if (SEGMENTS == 4 || (SEGMENTS == 1 && step == 0)) {
                    int group = SEGMENTS == 4 ? __ldg(w.step_groups + stage * 4 + step) : stage;
                    UNROLL for (int m = 0; m < WARP_TILES; ++m) {
                        size_t record = stored_tile(m) * w.records_per_tile + stage / 2;
                        weight_scales[m] = scale_pair(w, w.scales + record * w.scale_bytes,
                                                      stage % 2 * SEGMENTS + step, g);
                    }
                    UNROLL for (int i = 0; i < 2 * OCTETS; ++i) {
                        size_t row = rows[i / 2][i % 2];
                        code_scales[i / 2][i % 2] =
                            p.rounded.group_scales[row * p.rounded.groups_per_row + group];
                    }
                }
                u32 codes[OCTETS / 2][4];
                UNROLL for (int n = 0; n < OCTETS / 2; ++n) {
                    int job = own_jobs + n * 16 + lane() / 16 * 8 + lane() % 8;
                    int piece = (step * 2 + lane() / 8 % 2) ^ lane() % 8;
                    load_matrices(codes[n],
                                  base + offset + WEIGHT_BYTES + job * GROUP + piece * 16);
                }
                UNROLL for (int m = 0; m < WARP_TILES; ++m) {
                    u32 weights[4];
                    TwoBit::unpack_step(word(packed[m], step), weights);
                    UNROLL for (int n = 0; n < OCTETS; ++n) {
                        mma(sums[m][n], weights, codes[n / 2][n % 2 * 2],
                            codes[n / 2][n % 2 * 2 + 1]);
                    }
                }
                // Here the tensor cores have work to hide the copies' address arithmetic.
                if (step == 0) fetch(stage + AHEAD);
                if (SEGMENTS == 4 || (SEGMENTS == 1 && step == 3)) {
                    UNROLL for (int k = 0; k < WARP_TILES * OCTETS * 4; ++k) {
                        int m = k / (OCTETS * 4), n = k / 4 % OCTETS, i = k % 4;
                        float scale = (i < 2 ? weight_scales[m].x : weight_scales[m].y) *
                                      code_scales[n][i % 2];
                        totals[m][n][i] += float(sums[m][n][i]) * scale;
                        sums[m][n][i] = 0;
                    }
                }
            }
        }
    }

    if constexpr (HOPPER) finish_products(sums);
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
    UNROLL for (int k = 0; k < 2 * OCTETS; ++k) {
        int n = k / 2, i = k % 2;
        if (first_job + own_job(n, i) >= jobs) continue;
        UNROLL for (int m = 0; m < WARP_TILES; ++m) {
            auto value = [&](int at, float row_scale) {
                float sum = SEGMENTS > 0 ? totals[m][n][at] : float(sums[m][n][at]);
                return sum * TRIT_UNIT * row_scale * token_scales[k];
            };
            int tile = blockIdx.x * GEMM_TILES + own_tiles + m;
            deliver(p.out, own[k], tile, g, value(i, row_scales[m].x),
                    value(2 + i, row_scales[m].y));
        }
    }
}

KERNEL(256, 1) gemm_whole(const __grid_constant__ Gemm p) { gemm<128, 0>(p); }
KERNEL(256, 1) gemm_whole_hopper(const __grid_constant__ Gemm p) { gemm<128, 0, true>(p); }
KERNEL(256, 1) gemm_grouped(const __grid_constant__ Gemm p) { gemm<64, 1>(p); }
KERNEL(256, 1) gemm_padded(const __grid_constant__ Gemm p) { gemm<64, 4>(p); }
