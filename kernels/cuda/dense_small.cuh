// A few rows of floats times a vector, such as a router or a delta-net's rates, as a step of a
// pass.
//
// Such a product is all latency. So a work item takes just two rows, with a thread for each sixteen
// columns, and has its weights in registers before its input is there.
#pragma once
#include "dense.cuh"

struct DenseSmall {
    Dense w;  // Of floats. Its columns are whole fours, and no more than the workers take at once.
    Input in;
    Output out;
};

// `x` counts the pairs of rows g and g + 8, and `y` the jobs.
DEVICE void dense_small(const DenseSmall& p, const WorkItem& item) {
    const Dense& w = p.w;
    int tile = item.x / 8, g = item.x % 8, first = thread() * 16;
    float weights[2][16] = {};
    float4 norm[4];
    UNROLL for (int i = 0; i < 4; ++i) norm[i] =
        load_if(p.in.norm && first + 4 * i < w.columns, p.in.norm + first + 4 * i, 1);
    UNROLL for (int half = 0; half < 2; ++half) {
        const char* row = w.rows + (tile * 16 + half * 8 + g) * w.row_bytes;
        if (first >= w.columns) continue;
        if (w.encoding == F32) decode<F32>(row, w.columns, thread(), weights[half]);
        else if (w.encoding == F16) decode<F16>(row, w.columns, thread(), weights[half]);
        else decode<BF16>(row, w.columns, thread(), weights[half]);
    }
    MailboxRows target(p.out, item.y, tile, g);
    if (thread() > 0) target.room = 0;
    const float* input = item.mailbox.source(p.in.values + size_t(item.y) * w.columns);
    item.await();

    target.read_before(p.out);
    float4 x[4];
    UNROLL for (int i = 0; i < 4; ++i)
        x[i] = load_four<true>(input, first + 4 * i, w.columns);
    item.mailbox.complete(x, input + first, 4);
    float sums[2] = {}, squares = 0;
    UNROLL for (int i = 0; i < 4; ++i) {
        squares += dot(x[i], x[i]);
        UNROLL for (int half = 0; half < 2; ++half) {
            const float* own = weights[half] + 4 * i;
            sums[half] += dot(x[i] * norm[i], {own[0], own[1], own[2], own[3]});
        }
    }
    float4* of_warp = reinterpret_cast<float4*>(item.scratch);
    of_warp[warp()] = {sum_lanes(sums[0]), sum_lanes(sums[1]), sum_lanes(squares), 0};
    sync_workers();
    if (item.warp > 0) return;
    float4 part = of_warp[lane() % WORKER_WARPS];
    float gain = norm_gain(p.in, sum_lanes<WORKER_WARPS>(part.z));
    target.send(p.out, item.mailbox, sum_lanes<WORKER_WARPS>(part.x) * gain,
                sum_lanes<WORKER_WARPS>(part.y) * gain);
}
