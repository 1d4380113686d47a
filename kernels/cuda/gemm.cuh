// Many vectors times a ternary matrix, on int8 tensor cores.
//
// A block takes some tiles and jobs through a pipeline of asynchronous copies. A kernel is a shape
// from `gemm_block.cuh`, a way to copy from `gemm_copies.cuh`, and a way to multiply from
// `gemm_stages.cuh`.
#pragma once
#include "bitcos.cuh"
#include "gemm_copies.cuh"
#include "gemm_stages.cuh"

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

// What the stores of a block's results need. It is fetched first, so that they need not wait.
template <class Shape>
struct __align__(16) GemmEpilogue {
    float2 row_scales[Shape::TILES * 8];
    float token_scales[Shape::JOBS];
    int jobs[Shape::JOBS];  // Negative past the last.

    // The rows' scales join the next stage's copies.
    DEVICE void fetch(const GemmBlock<Shape>& block) {
        const Gemm& p = block.p;
        int own = threadIdx.x;
        copy_async_if(own < Shape::TILES * 4, shared_address(row_scales) + own * 16,
                      p.w.row_scales + block.tile_at(own / 4) * 16 + own % 4 * 4);
        if (own < Shape::JOBS) {
            int job = block.job_at(own);
            token_scales[own] = p.token_scale(block.row_of(job));
            jobs[own] = block.first_job + own < block.jobs ? block.split * p.jobs + job : -1;
        }
    }

    template <class T>
    DEVICE void store(const Output& any_out, const Sums<Shape, T>& totals) const {
        await_copies<0>();
        __syncthreads();
        int g = lane() / 4, first_tile = Shape::first_own_tile();
        int first_place = Shape::first_own_job() + lane() % 4 * 2;
        float2 of_rows[Shape::WARP_TILES];
        UNROLL for (int m = 0; m < Shape::WARP_TILES; ++m)
            of_rows[m] = row_scales[(first_tile + m) * 8 + g];
        with_known_finish(any_out, [&](const Output& out) {
            UNROLL for (int k = 0; k < 2 * Shape::OCTETS; ++k) {
                int n = k / 2, i = k % 2, job = jobs[first_place + n * 8 + i];
                float token_scale = token_scales[first_place + n * 8 + i];
                UNROLL for (int m = 0; m < Shape::WARP_TILES; ++m) {
                    auto value = [&](int at, float row_scale) {
                        return float(totals[m][n][at]) * (TRIT_UNIT * row_scale) * token_scale;
                    };
                    OutputRows target(out, job, blockIdx.x * Shape::TILES + first_tile + m, g);
                    if (job < 0) target.room = 0;
                    target.store(out, value(i, of_rows[m].x), value(2 + i, of_rows[m].y));
                }
            }
        });
    }
};

template <template <class> class AnyWay, template <class, class> class AnyCopies, class Shape>
DEVICE void gemm(const Gemm& p) {
    using Way = AnyWay<Shape>;
    using Copies = AnyCopies<Shape, Way>;
    extern __shared__ __align__(1024) char pipeline[];
    __shared__ GemmEpilogue<Shape> epilogue;
    GemmBlock<Shape> block = {p};
    StagePlace<Shape, Way::HAS_SCALES> place = {shared_address(pipeline)};
    if (p.is_expanded) await_inputs();
    Copies::prepare(block, place.memory);
    await_inputs();
    // The next kernel may rely on this order, and take the same input without waiting.
    let_next_start();
    if (p.queues) block.jobs = p.queue_lengths[block.expert];
    if (block.first_job >= block.jobs) return;

    Copies copies(block, place.memory);
    epilogue.fetch(block);
    Way way = {block};
    // A block has at least one record. Hopper's products overlap only if the compiler knows that.
    int left = block.records;
    ROLLED do {
        copies.await();
        way.take({place.codes(), place.rest(), 0}, [&] { copies.start(); });
        way.take({place.codes() + Shape::GROUP_BYTES, place.rest(), 1}, [] {});
        place.advance();
    }
    while (--left > 0);
    way.end();
    epilogue.store(p.out, way.totals);
}

// `BLOCKS` of them fit a processor. The other numbers are those of `GemmShape`.
#define GEMM(name, Way, Copies, BLOCKS, TILES, JOBS, WARPS, ROW_WARPS, STAGES)  \
    KERNEL(32 * WARPS, BLOCKS) name(const __grid_constant__ Gemm p) {           \
        gemm<Way, Copies, GemmShape<TILES, JOBS, WARPS, ROW_WARPS, STAGES>>(p); \
    }

// `src/gpu/cuda/gemm_plan.rs` has the same numbers.
GEMM(gemm_16, ScaledGroups, ThreadCopies, 2, 8, 16, 8, 8, 6)
GEMM(gemm_32, ScaledGroups, ThreadCopies, 2, 8, 32, 8, 8, 4)
GEMM(gemm_64, ScaledGroups, ThreadCopies, 1, 12, 64, 8, 4, 3)
GEMM(gemm_padded, ScaledSteps, ThreadCopies, 1, 16, 64, 8, 4, 3)
GEMM(gemm_whole, WholeRows, ThreadCopies, 1, 16, 128, 8, 4, 2)
GEMM(gemm_hopper_16, ScaledGroupsOnHopper, WarpCopies, 3, 8, 16, 8, 8, 5)
GEMM(gemm_hopper_32, ScaledGroupsOnHopper, WarpCopies, 2, 8, 32, 8, 8, 6)
GEMM(gemm_hopper_64, ScaledGroupsOnHopper, WarpCopies, 2, 8, 64, 8, 8, 4)
GEMM(gemm_hopper_128, ScaledGroupsOnHopper, WarpCopies, 2, 8, 128, 4, 4, 2)
GEMM(gemm_hopper_tall, ScaledGroupsOnHopper, WarpCopies, 1, 12, 64, 12, 12, 6)
GEMM(gemm_hopper_experts, ScaledGroupsOnHopper, ThreadCopies, 2, 8, 64, 8, 8, 4)
GEMM(gemm_hopper_whole, WholeRowsOnHopper, WarpCopies, 1, 16, 128, 8, 8, 4)
