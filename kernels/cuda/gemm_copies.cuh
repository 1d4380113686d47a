// Two ways to bring the stages of a GEMM into shared memory.
//
// `prepare` does what needs no input, and the constructor starts the first stages. `start` begins
// on the next, if there is one. After `await`, the oldest stage that has not been awaited is there.
#pragma once
#include "gemm_block.cuh"
#include "hopper.cuh"

// Each thread copies pieces of 16 bytes, so the jobs may be any rows, as an expert's are.
template <class Shape, class Way>
struct ThreadCopies {
    static constexpr int AHEAD = Shape::STAGES - 1 - Way::KEPT;
    static constexpr int THREADS = Shape::THREADS, TILES = Shape::TILES, JOBS = Shape::JOBS;
    static constexpr int WEIGHT_COPIES = 64 * TILES / THREADS;
    static constexpr int CODE_COPIES = (8 * JOBS + THREADS - 1) / THREADS;
    static_assert(64 * TILES % THREADS == 0 &&
                  (!Way::HAS_SCALES || 2 * JOBS + 8 * TILES <= THREADS));

    const Gemm& p;
    StagePlace<Shape, Way::HAS_SCALES> place;
    const char *weights[WEIGHT_COPIES], *codes[CODE_COPIES], *scales;
    int left;

    // Asks for the first weights.
    DEVICE static void prepare(const GemmBlock<Shape>& block, u32) {
        constexpr int MOST_RECORDS = 8;
        if (block.p.queues || blockIdx.y > 0) return;
        int count = min(block.records, MOST_RECORDS), own = lane() * 128;
        ROLLED for (int place = warp(); place < TILES; place += Shape::WARPS) {
            ROLLED for (int at = own; at < count * TWO_BIT_RECORD; at += 32 * 128)
                prefetch(block.weights_of(place) + at);
            if (own < count * block.p.w.scale_bytes) prefetch(block.scales_of(place) + own);
        }
    }

    DEVICE ThreadCopies(const GemmBlock<Shape>& block, u32 memory)
        : p(block.p), place{memory}, left(block.records) {
        int own = threadIdx.x;
        UNROLL for (int i = 0; i < WEIGHT_COPIES; ++i)
            weights[i] = block.weights_of((i * THREADS + own) / 64) + own % 64 * 16;
        UNROLL for (int i = 0; i < CODE_COPIES; ++i) {
            // The pieces are swizzled by their row there, and by their place here.
            int job = (i * THREADS + own) / 8, row = block.row_of(block.job_at(job));
            codes[i] =
                p.rounded.codes + block.group_of(row, 0) * GROUP + (own ^ job ^ row) % 8 * 16;
        }
        // The first threads fetch a scale of a job each, and the last ones 16 bytes of a tile's.
        scales = block.scales_of(scale_piece() / 8) + scale_piece() % 8 * 16;
        if (own < 2 * JOBS) {
            size_t group = block.group_of(block.row_of(block.job_at(own % JOBS)), own / JOBS);
            scales = reinterpret_cast<const char*>(p.rounded.group_scales + group);
        }
        ROLLED for (int stage = 0; stage < AHEAD; ++stage)
            start();
    }

    DEVICE static int scale_piece() { return THREADS - 1 - threadIdx.x; }

    DEVICE void start() {
        u32 own = threadIdx.x, rest = place.rest();
        bool is_there = left-- > 0;
        UNROLL for (int i = 0; i < WEIGHT_COPIES; ++i) {
            copy_async_if(is_there, rest + (i * THREADS + own) * 16, weights[i]);
            weights[i] += TWO_BIT_RECORD;
        }
        UNROLL for (int k = 0; k < 2 * CODE_COPIES; ++k) {
            int i = k / 2, piece = i * THREADS + own;
            bool is_own = (i + 1) * THREADS <= 8 * JOBS || piece < 8 * JOBS;
            copy_async_if(is_there && is_own,
                          place.codes() + k % 2 * Shape::GROUP_BYTES + piece * 16, codes[i]);
            codes[i] += size_t(p.rounded.rows) * GROUP;
        }
        if (Way::HAS_SCALES) {
            int piece = scale_piece();
            bool is_of_tile = piece < 8 * TILES && piece % 8 * 16 < p.w.scale_bytes;
            copy_async_if(is_there && is_of_tile, rest + Shape::ROW_SCALES_AT + piece * 16, scales);
            copy_word_async_if(is_there && own < 2 * JOBS, rest + Shape::JOB_SCALES_AT + own * 4,
                               scales);
            scales += own < 2 * JOBS ? 2 * sizeof(float) * p.rounded.rows : p.w.scale_bytes;
        }
        commit_copies();
        place.advance();
    }

    DEVICE void await() {
        await_copies<AHEAD - 1>();
        if (Way::IS_HOPPER) publish_copies();
        __syncthreads();
    }
};

// Each warp copies its own weights, and the warps take turns to have Hopper's copy engine fetch the
// codes. None waits for the others unless it is stages ahead, so some scale while others multiply.
// The jobs must be neighbouring rows.
template <class Shape, class Way>
struct WarpCopies {
    static constexpr int STAGES = Shape::STAGES, TILES = Shape::WARP_TILES;
    // A long pipeline keeps one stage for the warps that lag.
    static constexpr int AHEAD = STAGES - 1 - Way::KEPT - (STAGES > 4);
    static_assert(Shape::ROW_WARPS == Shape::WARPS && AHEAD <= Shape::WARPS);
    using Place = StagePlace<Shape, Way::HAS_SCALES>;

    // A lane's pieces of its warp's records and their scales.
    struct Weights {
        const char *records[TILES], *scales[TILES];
        u32 to_records, to_scales, scale_bytes;
        bool has_scales;

        DEVICE Weights(const GemmBlock<Shape>& block, int first_record)
            : scale_bytes(Way::HAS_SCALES ? block.p.w.scale_bytes : 0) {
            u32 own = threadIdx.x % 32 * 16, tile = Shape::first_own_tile();
            UNROLL for (int m = 0; m < TILES; ++m) {
                records[m] = block.weights_of(tile + m) + first_record * TWO_BIT_RECORD + own;
                scales[m] = block.scales_of(tile + m) + first_record * scale_bytes + own;
            }
            to_records = tile * TWO_BIT_RECORD + own;
            to_scales = Shape::ROW_SCALES_AT + tile * Shape::TILE_SCALE_BYTES + own;
            has_scales = own < scale_bytes;
        }

        DEVICE void start(bool is_there, u32 rest) {
            UNROLL for (int m = 0; m < TILES; ++m) {
                UNROLL for (int at = 0; at < TWO_BIT_RECORD; at += 32 * 16)
                    copy_async_if(is_there, rest + to_records + m * TWO_BIT_RECORD + at,
                                  records[m] + at);
                if (Way::HAS_SCALES)
                    copy_async_if(is_there && has_scales,
                                  rest + to_scales + m * Shape::TILE_SCALE_BYTES, scales[m]);
                records[m] += TWO_BIT_RECORD, scales[m] += scale_bytes;
            }
            commit_copies();
        }
    };

    const GemmBlock<Shape>& block;
    u32 own_warp = uniform_warp(), barriers = first_barrier();
    Weights weights;
    // The next stages to be started, awaited and released, and the record of the first.
    Place started, awaited, released;
    int record = AHEAD;

    // A stage's first barrier completes when its codes are there, and its second when all warps
    // have read them.
    DEVICE static u32 first_barrier() {
        __shared__ u64 barriers[2 * STAGES];
        return __shfl_sync(ALL_LANES, shared_address(barriers), 0);
    }
    DEVICE u32 full(const Place& stage) const { return barriers + 8 * stage.index; }
    DEVICE u32 empty(const Place& stage) const { return full(stage) + 8 * STAGES; }

    DEVICE static void prepare(const GemmBlock<Shape>& block, u32 memory) {
        Weights first(block, 0);
        UNROLL for (int stage = 0; stage < AHEAD; ++stage)
            first.start(stage < block.records, Place{memory, stage}.rest());
        u32 barrier = first_barrier() + 8 * threadIdx.x;
        if (threadIdx.x < 2 * STAGES)
            set_up_barrier(barrier, threadIdx.x < STAGES ? 1 : Shape::WARPS);
        publish_copies();
        __syncthreads();
    }

    DEVICE WarpCopies(const GemmBlock<Shape>& block, u32 memory)
        : block(block),
          weights(block, AHEAD),
          started{memory, AHEAD},
          awaited{memory},
          released{memory, STAGES - 1 - Way::KEPT} {
        if (own_warp < min(AHEAD, block.records)) start_codes(own_warp, {memory, int(own_warp)});
    }

    DEVICE void start_codes(int wanted, const Place& place) {
        constexpr u32 SCALE_BYTES = Way::HAS_SCALES * Shape::JOBS * sizeof(float);
        const Rounded& rounded = block.p.rounded;
        if (is_elected()) {
            u32 barrier = full(place);
            arrive_expecting(barrier, 2 * (Shape::GROUP_BYTES + SCALE_BYTES));
            UNROLL for (int half = 0; half < 2; ++half) {
                size_t group = block.group_of(block.first_job, 2 * wanted + half);
                copy_bulk(place.codes() + half * Shape::GROUP_BYTES, rounded.codes + group * GROUP,
                          Shape::GROUP_BYTES, barrier);
                if (Way::HAS_SCALES)
                    copy_bulk(place.rest() + Shape::JOB_SCALES_AT + half * SCALE_BYTES,
                              rounded.group_scales + group, SCALE_BYTES, barrier);
            }
        }
        __syncwarp();
    }

    DEVICE void start() {
        bool is_there = record < block.records;
        weights.start(is_there, started.rest());
        if (is_there && own_warp == record % 4) {
            // In the first lap this waits for the phase before the first, which counts as complete.
            await_phase(empty(started), started.lap ^ 1);
            start_codes(record, started);
        }
        started.advance(), record += 1;
    }

    DEVICE void await() {
        await_copies<AHEAD - 1>();
        __syncwarp();
        arrive_if(threadIdx.x % 32 == 0 && record > AHEAD + Way::KEPT, empty(released));
        await_phase(full(awaited), awaited.lap);
        released.advance(), awaited.advance();
    }
};
