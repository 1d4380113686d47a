// What a block of a GEMM takes, and how it keeps that in shared memory.
#pragma once
#include "round.cuh"

struct Gemm {
    Ternary w;        // Its records are two-bit ones, from `first_expert` on.
    Rounded rounded;  // By group.
    Output out;
    const int* queues;  // For each expert, room for `jobs` jobs. Null if there are no experts.
    const int* queue_lengths;
    int jobs;
    int jobs_per_row;
    int first_expert;
    // The parts that the columns are cut into, so that a small product has blocks enough. Each part
    // has `jobs` rows of `out` to itself. The grid's z counts these, or else the experts.
    int splits;
    int is_expanded;  // Whether the kernel before writes the records.
    // If it is not zero, `token_scales` has so many terms for each row instead. Their sum is the
    // mean square of a norm, with its epsilon.
    int terms;

    DEVICE float token_scale(int row) const {
        if (terms == 0) return rounded.token_scales[row];
        float sum = 0;
        ROLLED for (int first = 0; first < terms; first += 8) {
            UNROLL for (int i = first; i < first + 8; ++i)
                sum += receive_if(i < terms, rounded.token_scales + row * terms + i);
        }
        return rsqrtf(sum);
    }
};

// A block takes `TILES` tiles and `JOBS` jobs. `ROW_WARPS` of its `WARPS` share the tiles, and such
// groups share the jobs.
//
// Each of its `STAGES` has a record of each tile, the two groups of each job's codes that go with
// that, and their scales.
template <int TILES_, int JOBS_, int WARPS_, int ROW_WARPS_, int STAGES_>
struct GemmShape {
    static constexpr int TILES = TILES_, JOBS = JOBS_, WARPS = WARPS_, ROW_WARPS = ROW_WARPS_;
    static constexpr int STAGES = STAGES_, THREADS = 32 * WARPS;
    // A warp's tiles, and its jobs in eights.
    static constexpr int WARP_TILES = TILES / ROW_WARPS, OCTETS = JOBS / 8 / (WARPS / ROW_WARPS);

    // The codes of all stages come first, since Hopper's products want them aligned.
    static constexpr int GROUP_BYTES = JOBS * GROUP, TILE_SCALE_BYTES = 128;
    static constexpr int JOB_SCALES_AT = TILES * TWO_BIT_RECORD;
    static constexpr int ROW_SCALES_AT = JOB_SCALES_AT + 2 * JOBS * sizeof(float);

    DEVICE static int first_own_tile() { return threadIdx.x / 32 % ROW_WARPS * WARP_TILES; }
    DEVICE static int first_own_job() { return threadIdx.x / 32 / ROW_WARPS * 8 * OCTETS; }
};

// Where a stage is in shared memory.
template <class Shape, bool HAS_SCALES>
struct StagePlace {
    static constexpr int REST_BYTES =
        HAS_SCALES ? Shape::ROW_SCALES_AT + Shape::TILES * Shape::TILE_SCALE_BYTES
                   : Shape::JOB_SCALES_AT;
    u32 memory;
    int index = 0;
    u32 lap = 0;  // Whether it has gone round an odd number of times.

    DEVICE u32 codes() const { return memory + index * 2 * Shape::GROUP_BYTES; }
    DEVICE u32 rest() const {
        return memory + Shape::STAGES * 2 * Shape::GROUP_BYTES + index * REST_BYTES;
    }

    DEVICE void advance() {
        if (++index == Shape::STAGES) index = 0, lap ^= 1;
    }
};

// A block's part of the product. Places past its edge repeat the last job or tile.
template <class Shape>
struct GemmBlock {
    const Gemm& p;
    int split = p.splits > 1 ? blockIdx.z : 0, expert = p.first_expert + blockIdx.z - split;
    int first_job = blockIdx.y * Shape::JOBS, jobs = p.jobs;
    int first_record = p.w.records_per_tile * split / p.splits;
    int records = p.w.records_per_tile * (split + 1) / p.splits - first_record;

    DEVICE int job_at(int place) const {
        place = min(first_job + place, jobs - 1);
        return p.queues ? p.queues[size_t(expert) * p.jobs + place] : place;
    }

    DEVICE int row_of(int job) const { return p.queues ? job / p.jobs_per_row : job; }

    // Counted over the experts from `first_expert` on.
    DEVICE size_t tile_at(int place, int first_expert = 0) const {
        int own = min(int(blockIdx.x) * Shape::TILES + place, p.w.tiles - 1);
        return size_t(expert - first_expert) * p.w.tiles + own;
    }

    DEVICE const char* weights_of(int place) const {
        size_t record = tile_at(place, p.first_expert) * p.w.records_per_tile + first_record;
        return p.w.records + record * TWO_BIT_RECORD;
    }

    DEVICE const char* scales_of(int place) const {
        size_t record = tile_at(place) * p.w.records_per_tile + first_record;
        return p.w.scales + record * p.w.scale_bytes;
    }

    // Where a row's group, counted from the block's first, is among all groups of all rows.
    DEVICE size_t group_of(int row, int group) const {
        return size_t(2 * first_record + group) * p.rounded.rows + row;
    }
};
