// One vector times a ternary matrix, with the norm, the rounding and the delivery in one launch.
//
// Each warp streams a stretch of one tile through its own ring in shared memory. The ring is
// filled before the input is awaited, so that in a small matrix all weights arrive while the
// kernel before still runs. Tensor cores do the sums: most of their eight columns are wasted, but
// one instruction still takes four times the weights of a `dp4a`.
#pragma once
#include "layouts.cuh"
#include "operands.cuh"

// The most in a block. Small matrices get half, so that the next launch finds room beside them.
constexpr int GEMV_WARPS = 32;
// Records in flight for a warp. With four, two small blocks of either layout fit on an H100.
constexpr int RING = 4;

struct Gemv {
    Ternary w;
    Input in;
    Output out;
    const int* experts;   // The expert of each job, or null.
    int tiles_per_block;  // The last blocks have one fewer.
    int split;            // Two to this power warps share a tile.
};

// Where a code goes so that lane 4g + t finds its 32 of every 128 side by side.
DEVICE int lane_order(int slot) { return (slot & ~124) | (slot & 12) << 3 | (slot & 112) >> 2; }

// A record has `SEGMENTS` scales for each row. With none, the sums stay integers.
template <class Layout, int SEGMENTS>
DEVICE void gemv(const Gemv& p) {
    constexpr bool PADDED = SEGMENTS == STEPS;
    constexpr int CHAINS = PADDED ? STEPS : 2;
    extern __shared__ __align__(16) char memory[];
    __shared__ float2 partial[GEMV_WARPS][8];
    const Ternary& w = p.w;
    let_next_start();
    // The shuffle shows the compiler that a warp agrees on this, which frees registers and ALU
    // time.
    int own_warp = __shfl_sync(ALL_LANES, warp(), 0);
    // A block without tiles keeps its place, or the next launch would put two blocks here.
    int full_blocks = w.tiles - (p.tiles_per_block - 1) * gridDim.x, block = blockIdx.x;
    int teams = p.tiles_per_block - (block >= full_blocks);
    if (teams == 0) return await_inputs();

    int scale_bytes = SEGMENTS > 0 ? w.scale_bytes : 0;
    int stage_bytes = scale_bytes + w.largest_record;
    char* table =
        memory + (Layout::TABLE_BYTES > 0 ? -shared_address(memory) % TABLE_ALIGNMENT : 0);
    char* ring = table + Layout::TABLE_BYTES + own_warp * RING * stage_bytes;
    char* codes = table + Layout::TABLE_BYTES + blockDim.x / 32 * RING * stage_bytes;
    float* group_scales = reinterpret_cast<float*>(codes + w.records_per_tile * RECORD_COLUMNS);

    int job = blockIdx.y, g = lane() / 4;
    int team = own_warp >> p.split, share = own_warp - (team << p.split);
    int tile = block * (p.tiles_per_block - 1) + min(block, full_blocks) + team;
    bool busy = team < teams;
    int first = share * w.records_per_tile >> p.split;
    int count = busy ? ((share + 1) * w.records_per_tile >> p.split) - first : 0;
    u32 stored_tile = busy ? tile : 0, row = job;
    if (p.experts) {
        await_inputs();
        stored_tile += p.experts[job] * w.tiles, row /= p.in.jobs_per_row;
    }

    size_t record = size_t(stored_tile) * w.records_per_tile + first;
    int own = lane() * 16;
    typename Layout::Walk walk(w, record, own);
    const char* next_scales = w.scales + record * scale_bytes + own;
    u32 own_ring = shared_address(ring) + own;
    // Every copy has the largest record's size. The excess is the next record, so is not wasted.
    auto fetch = [&](int i, int stage) {
        if (i < count) {
            const char* from = walk.next();
            u32 to = own_ring + stage;
            if (SEGMENTS > 0) copy_async_if(own < scale_bytes, to, next_scales);
            copy_async(to + scale_bytes, from);
            copy_async_if(own + 512 < w.largest_record, to + scale_bytes + 512, from + 512);
            next_scales += scale_bytes;
        }
        commit_copies();
    };
    UNROLL for (int i = 0; i < RING; ++i)
        fetch(i, i * stage_bytes);
    Layout::fill_table(table);
    float2 row_scales = row_scale_pair(w, stored_tile, g);
    Row<!PADDED> input(p.in, row, w.records_per_tile * RECORD_COLUMNS);

    await_inputs();
    float token_scale = input.round(PADDED ? w.slots : nullptr, codes, group_scales, lane_order);
    row_scales = {row_scales.x * token_scale, row_scales.y * token_scale};
    __syncthreads();

    float2 total = {};
    int sums[CHAINS][4] = {};
    // Only two columns of the product are read. Column 0 has the codes of a record's first half,
    // and its sums end up in lanes 4g; column 2 has those of the second, and lanes 4g + 1.
    bool has_codes = g == 0 || g == 2, second_half = lane() % 2;
    const uint4* x = reinterpret_cast<const uint4*>(codes + first * RECORD_COLUMNS) + (g & 2) * 4 +
                     lane() % 4 * 2;
    uint4 own_codes[2] = {};
    auto own_sum = [&](int chain, int k) {
        return second_half ? sums[CHAINS / 2 + chain][k] : sums[chain][k];
    };
    ROLLED for (int i = 0; i < count; ++i, x += RECORD_COLUMNS / 16) {
        await_copies<RING - 1>();
        __syncwarp();
        int stage = u32(i) % RING * stage_bytes;
        u32 weights[STEPS][4];
        Layout::unpack(ring + stage + scale_bytes, table, weights);
        if (has_codes) own_codes[0] = x[0], own_codes[1] = x[1];
        UNROLL for (int step = 0; step < STEPS; ++step) {
            const uint4& two_steps = own_codes[step / 2 % 2];
            int half = step % 2 * 2;
            mma(sums[step * CHAINS / STEPS], weights[step], word(two_steps, half),
                word(two_steps, half + 1));
        }
        UNROLL for (int chain = 0; chain < SEGMENTS / 2; ++chain) {
            int segment = second_half * (SEGMENTS / 2) + chain;
            int group = (first + i) * SEGMENTS + segment;
            float scale = group_scales[PADDED ? __ldg(w.step_groups + group) : group];
            float2 scales = scale_pair(w, ring + stage, segment, g);
            total.x += float(own_sum(chain, 0)) * (scales.x * scale);
            total.y += float(own_sum(chain, 2)) * (scales.y * scale);
        }
        UNROLL for (int k = 0; k < 4 * SEGMENTS; ++k)
            sums[k / 4][k % 4] = 0;
        __syncwarp();
        fetch(i + RING, stage);
    }

    if (SEGMENTS == 0) total = {float(own_sum(0, 0)), float(own_sum(0, 2))};
    total = {sum_lanes<2>(total.x), sum_lanes<2>(total.y)};
    if (lane() % 4 == 0) partial[own_warp][g] = total;
    __syncthreads();
    if (!busy || share != 0) return;
    // The four lanes of a row add up a quarter of the warps each.
    total = {};
    ROLLED for (int other = lane() % 4; other < 1 << p.split; other += 4) {
        float2 part = partial[own_warp + other][g];
        total.x += part.x, total.y += part.y;
    }
    float low = sum_lanes<4>(total.x) * TRIT_UNIT * row_scales.x;
    float high = sum_lanes<4>(total.y) * TRIT_UNIT * row_scales.y;
    if (lane() % 4 == 0) deliver(p.out, job, tile, g, low, high);
}

#define GEMV(name, Layout, SEGMENTS) \
    KERNEL(GEMV_WARPS * 32, 1) name(const __grid_constant__ Gemv p) { gemv<Layout, SEGMENTS>(p); }

GEMV(gemv_two_bit_whole, TwoBit, 0)
GEMV(gemv_two_bit_grouped, TwoBit, 2)
GEMV(gemv_two_bit_padded, TwoBit, STEPS)
GEMV(gemv_bitcos_whole, Bitcos<TablePerLane>, 0)
GEMV(gemv_bitcos_grouped, Bitcos<TablePerLane>, 2)
GEMV(gemv_bitcos_padded, Bitcos<TablePerLane>, STEPS)
GEMV(gemv_bitcos_one_table, Bitcos<OneTable>, 2)
GEMV(gemv_bitcos_no_table, Bitcos<NoTable>, 2)
