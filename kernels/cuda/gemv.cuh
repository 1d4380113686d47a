// One vector times a ternary matrix, with the norm, the rounding and the delivery in one launch.
//
// Each warp streams a stretch of one tile through its own ring in shared memory. The ring is
// filled before the input is awaited, so that in a small matrix all weights arrive while the
// kernel before still runs. Tensor cores do the sums: seven of their eight columns are wasted, but
// one instruction still takes four times the weights of a `dp4a`.
#pragma once
#include "layouts.cuh"
#include "operands.cuh"

constexpr int GEMV_WARPS = 16;
// Records in flight for a warp. Five hold all of a 2B model's largest matrix on 132 processors.
constexpr int RING = 5;

struct Gemv {
    Ternary w;
    Input in;
    Output out;
    const int* experts;  // The expert of each job, or null.
    int tiles_per_block;
    int warps_per_tile;
};

// Where a code goes so that lane 4g + t finds its 32 of every 128 side by side.
DEVICE int lane_order(int slot) { return (slot & ~124) | (slot & 12) << 3 | (slot & 112) >> 2; }

// A record has `SEGMENTS` scales for each row.
template <class Layout, int SEGMENTS>
DEVICE void gemv(const Gemv& p) {
    extern __shared__ __align__(16) char memory[];
    __shared__ float2 partial[GEMV_WARPS][8];
    const Ternary& w = p.w;
    let_next_start();

    int stage_bytes = w.scale_bytes + w.largest_record;
    char* table = memory;
    char* ring = table + Layout::TABLE_BYTES + warp() * RING * stage_bytes;
    char* codes = table + Layout::TABLE_BYTES + blockDim.x / 32 * RING * stage_bytes;
    float* group_scales = reinterpret_cast<float*>(codes + w.records_per_tile * RECORD_COLUMNS);

    int job = blockIdx.y, g = lane() / 4, share = warp() % p.warps_per_tile;
    int tile = blockIdx.x * p.tiles_per_block + warp() / p.warps_per_tile;
    bool busy = warp() / p.warps_per_tile < p.tiles_per_block && tile < w.tiles;
    int first = share * w.records_per_tile / p.warps_per_tile;
    int end = busy ? (share + 1) * w.records_per_tile / p.warps_per_tile : first;
    size_t stored_tile = busy ? tile : 0;
    if (p.experts) {
        await_inputs();
        stored_tile += size_t(p.experts[job]) * w.tiles;
    }

    // A record's end is looked up a turn before it is needed.
    size_t record = stored_tile * w.records_per_tile + first;
    size_t from = Layout::start(w, record), to = Layout::start(w, record + 1);
    auto fetch = [&](int index, char* stage) {
        if (index < end) {
            u32 place = shared_address(stage) + lane() * 16;
            const char* source = w.records + from + lane() * 16;
            if (lane() * 16 < w.scale_bytes) copy_async(place, w.scales + record * w.scale_bytes + lane() * 16);
            copy_async(place + w.scale_bytes, source);
            if (512 + lane() * 16 < int(to - from)) copy_async(place + w.scale_bytes + 512, source + 512);
            from = to, to = Layout::start(w, ++record + 1);
        }
        commit_copies();
    };
    UNROLL for (int i = 0; i < RING; ++i) fetch(first + i, ring + i * stage_bytes);
    float2 row_scales = row_scale_pair(w, stored_tile, g);
    if (p.in.norm && threadIdx.x * 32 < p.in.columns) prefetch(p.in.norm + threadIdx.x * 32);
    Layout::fill_table(table);

    await_inputs();
    const int* slots = SEGMENTS == STEPS ? w.slots : nullptr;
    float token_scale = round_row<SEGMENTS != STEPS>(p.in, job / p.in.jobs_per_row, slots, codes, group_scales, lane_order);
    __syncthreads();

    float2 total = {};
    char* stage = ring;
    for (int index = first; index < end; ++index) {
        await_copies<RING - 1>();
        __syncwarp();
        u32 weights[STEPS][4];
        Layout::unpack(stage + w.scale_bytes, table, weights);
        const uint4* x = reinterpret_cast<const uint4*>(codes + index * RECORD_COLUMNS) + lane() % 4 * 2;
        UNROLL for (int segment = 0; segment < SEGMENTS; ++segment) {
            int sums[4] = {};
            UNROLL for (int i = 0; i < STEPS / SEGMENTS; ++i) {
                int step = segment * (STEPS / SEGMENTS) + i;
                uint4 two_steps = x[step / 4 * 8 + step / 2 % 2];
                mma(sums, weights[step], word(two_steps, step % 2 * 2), word(two_steps, step % 2 * 2 + 1));
            }
            int group = index * SEGMENTS + segment;
            float scale = group_scales[SEGMENTS == STEPS ? __ldg(w.step_groups + group) : group];
            float2 scales = scale_pair(w, stage, segment, g);
            total.x += float(sums[0]) * (scales.x * scale);
            total.y += float(sums[2]) * (scales.y * scale);
        }
        __syncwarp();
        fetch(index + RING, stage);
        stage = stage == ring + (RING - 1) * stage_bytes ? ring : stage + stage_bytes;
    }

    if (lane() % 4 == 0) partial[warp()][g] = total;
    __syncthreads();
    if (!busy || share != 0) return;
    // The four lanes of a row add up a quarter of the warps each.
    total = {};
    for (int other = lane() % 4; other < p.warps_per_tile; other += 4) {
        total.x += partial[warp() + other][g].x, total.y += partial[warp() + other][g].y;
    }
    float low = sum_lanes<4>(total.x) * TRIT_UNIT * row_scales.x * token_scale;
    float high = sum_lanes<4>(total.y) * TRIT_UNIT * row_scales.y * token_scale;
    if (lane() % 4 == 0) deliver(p.out, job, tile, g, low, high);
}

// Two blocks fit a processor: one of this launch and one of the next.
#define GEMV(name, Layout, SEGMENTS) \
    KERNEL(GEMV_WARPS * 32, 2) name(const __grid_constant__ Gemv p) { gemv<Layout, SEGMENTS>(p); }

GEMV(gemv_two_bit, TwoBit, 2)
GEMV(gemv_two_bit_padded, TwoBit, STEPS)
GEMV(gemv_bitcos, Bitcos<TablePerLane>, 2)
GEMV(gemv_bitcos_padded, Bitcos<TablePerLane>, STEPS)
GEMV(gemv_bitcos_one_table, Bitcos<OneTable>, 2)
GEMV(gemv_bitcos_no_table, Bitcos<NoTable>, 2)
