// Attention for the one new token of many sequences, as a kernel of its own.
//
// A block takes all the positions of one set of queries. It has few warps, so that the blocks of a
// batch are resident together and wait for memory together. Each warp takes sixteen positions in
// turn through a pipeline of its own, and the warps meet only at the end.
#pragma once
#include "attend_one.cuh"
#include "round_groups.cuh"

struct AttendEach {
    AttendOne all;    // Each sequence has a single span.
    Parts parts;      // Of the projected values, whose first part `all` names. There may be one.
    Rounded rounded;  // Where the output goes as codes too, if it is not null.
};

// A stage has the keys or the values of sixteen positions.
constexpr int WARP_STAGES = 3;

// A warp's keys and values, on their way to shared memory.
struct CachePipeline {
    const char *keys, *values;  // This lane's first piece of the next sixteen.
    u32 memory;
    int row_bytes, stride;
    int left;  // The cached positions from those on.
    int started = 0, awaited = 0;

    DEVICE int stage_bytes() const { return 16 * row_bytes; }

    // Asks for the values of the keys that were last started, which have no stage yet.
    DEVICE void prefetch_values() const {
        ROLLED for (int at = lane() * 128; at < min(left, 16) * row_bytes; at += 32 * 128)
            prefetch(values + at - lane() * 16);
    }

    // Rows past the last become zeros.
    DEVICE void start() {
        const char* from = started % 2 ? values : keys;
        u32 to = memory + started % WARP_STAGES * stage_bytes() + lane() * 16;
        int end = min(left, 16) * row_bytes - lane() * 16;
        _Pragma("unroll 4") for (int at = 0; left > 0 && at < stage_bytes(); at += 32 * 16)
            copy_async(to + at, from + (at < end ? at : -lane() * 16), at < end);
        commit_copies();
        if (started++ % 2) keys += stride * row_bytes, values += stride * row_bytes, left -= stride;
    }

    DEVICE u32 await() {
        await_copies<WARP_STAGES - 1>();
        __syncwarp();
        return memory + awaited++ % WARP_STAGES * stage_bytes();
    }

    // The warp has read the stage that it last awaited.
    DEVICE void release() { __syncwarp(), start(); }
};

// A warp's online softmax. Lane 4g + t weighs for query g, and sums for queries 2t and 2t + 1.
template <int SIZE>
struct WarpSoftmax {
    int row_bytes;
    float factor;
    u32 query;  // This lane's row for `ldmatrix`.
    float top = -1e30f, mass = 0;
    float sums[SIZE / 16][4] = {};

    // The weights of the first `count` of sixteen positions. This lane names the row `keys`.
    DEVICE uint2 weigh(u32 keys, u32 swizzle, int count) {
        float scores[2][4] = {};
        UNROLL for (int at = 0; at < 2 * SIZE; at += 32) {
            if (at >= row_bytes) break;
            u32 q[4], k[4];
            load_matrices(q, query + at), load_matrices(k, keys + (at ^ swizzle));
            mma(scores[0], q, k[0], k[1]), mma(scores[1], q, k[2], k[3]);
        }
        float own[4];
        UNROLL for (int i = 0; i < 4; ++i) {
            bool is_seen = i / 2 * 8 + i % 2 + threadIdx.x % 4 * 2 < count;
            own[i] = is_seen ? scores[i / 2][i % 2] * factor : minus_infinity();
        }
        float new_top =
            fmaxf(top, max_lanes<4>(fmaxf(fmaxf(own[0], own[1]), fmaxf(own[2], own[3]))));
        float fade = exp2f(top - new_top);
        float2 fades = of_own_queries(fade, threadIdx.x);
        UNROLL for (int i = 0; i < SIZE / 4; ++i)
            sums[i / 4][i % 4] *= i % 2 ? fades.y : fades.x;
        auto weight = [&](int i) { return exp2f(own[i] - new_top); };
        uint2 weights = {to_halves(weight(0), weight(1)), to_halves(weight(2), weight(3))};
        float2 pairs = from_halves(weights.x) + from_halves(weights.y);
        top = new_top, mass = mass * fade + pairs.x + pairs.y;
        return weights;
    }

    DEVICE void add_values(u32 values, u32 swizzle, uint2 weights) {
        UNROLL for (int at = 0; at < 2 * SIZE; at += 32) {
            if (at >= row_bytes) break;
            u32 columns[4];
            load_transposed(columns, values + (at ^ swizzle));
            mma(sums[at / 32], columns, weights.x, weights.y);
        }
    }

    // Leaves each query's top and mass, and then its sums.
    DEVICE void store(u32 to) const {
        int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
        shared_at<float2>(to + g * sizeof(float2)) = {top, sum_lanes<4>(mass)};
        UNROLL for (int i = 0; i < SIZE / 4; ++i) {
            int column = i / 4 * 16 + i / 2 % 2 * 8 + g;
            if (column * 2 < row_bytes)
                shared_at<float>(sums_of(to, 2 * t + i % 2) + column * 4) = sums[i / 4][i % 4];
        }
    }

    // The padding spreads the queries over the banks.
    DEVICE u32 sums_of(u32 stored, int query) const {
        return stored + QUERIES * sizeof(float2) + query * (2 * row_bytes + 16);
    }

    // Four values of a query from `column` on, over what the block's warps have stored.
    DEVICE float4 merge(u32 stored, int stride, int query, int column) const {
        int warps = blockDim.x / 32;
        u32 own = stored + min(lane(), warps - 1) * stride;
        float2 of_warp = shared_at<float2>(own + query * sizeof(float2));
        float highest = max_lanes(of_warp.x),
              fade = lane() < warps ? exp2f(of_warp.x - highest) : 0;
        float share = __fdividef(fade, sum_lanes(fade * of_warp.y));
        float4 mean = {};
        ROLLED for (int other = 0; other < warps; ++other) {
            u32 from = sums_of(stored + other * stride, query) + column * 4;
            mean = mean + load_shared_if(column * 2 < row_bytes, from) *
                              __shfl_sync(ALL_LANES, share, other);
        }
        return mean;
    }
};

// The grid's x counts the sets of queries, and its y the sequences.
template <int SIZE>
DEVICE void attend_each(const AttendEach& each) {
    extern __shared__ __align__(128) char pipelines[];
    // The new token's key, value and queries. The padding spreads a column over all banks.
    __shared__ __align__(16) u16 fresh[2 + QUERIES][SIZE + 8];
    const Attention& p = each.all.shared;
    let_next_start();
    Span span(each.all, blockIdx.x, blockIdx.y);
    const Cache& cache = span.cache;
    int own_warp = uniform_warp(), warps = blockDim.x / 32, row_bytes = p.stride * sizeof(u16);
    int first = span.first + own_warp * 16, warp_bytes = WARP_STAGES * 16 * row_bytes;
    auto first_piece = [&](const u16* plane) {
        return reinterpret_cast<const char*>(plane + cache_row(p, cache, span.kv_head, first)) +
               lane() * 16;
    };
    CachePipeline pipeline = {first_piece(cache.keys),
                              first_piece(cache.values),
                              shared_address(pipelines) + own_warp * warp_bytes,
                              row_bytes,
                              warps * 16,
                              cache.position - first};
    // Earlier batches wrote these positions, so they need not be awaited.
    ROLLED for (int stage = 0; stage < WARP_STAGES; ++stage)
        pipeline.start();
    pipeline.prefetch_values();

    MailboxOffsets no_mailbox = {};
    ROLLED for (int place = own_warp; place < 2 + span.queries; place += warps) {
        Head<SIZE> head(p, cache, span.head_at(p, place), cache.position, cache.first_row,
                        no_mailbox);
        await_inputs();
        float2 x[SIZE / 64];
        UNROLL for (int i = 0; i < SIZE / 64; ++i)
            x[i] = {each.parts.total(head.sources[i][0]), each.parts.total(head.sources[i][1])};
        head.write(x, fresh[place], SIZE, place < 2 ? swizzle_of(p, cache.position) : 0);
    }
    await_inputs();
    __syncthreads();

    // For `ldmatrix` a lane names a row among sixteen positions, and one of two pieces of it.
    int row = lane() / 16 * 8 + lane() % 8;
    auto swizzle_at = [&](int position) { return (lane() & 8 ^ swizzle_of(p, position)) * 2; };
    const u16* query = fresh[2 + min(lane() % 8, span.queries - 1)] + lane() / 16 * 8;
    WarpSoftmax<SIZE> softmax = {row_bytes, score_factor(p), shared_address(query)};
    if (own_warp == warps - 1) {
        // The new token stands in all sixteen rows, and counts once.
        u32 swizzle = swizzle_at(cache.position);
        uint2 weights = softmax.weigh(shared_address(fresh[0]), swizzle, 1);
        softmax.add_values(shared_address(fresh[1]), swizzle, weights);
        UNROLL for (int plane = 0; plane < 2; ++plane)
            store_fresh(each.all, span, fresh[plane], plane);
    }
    u32 swizzle = swizzle_at(first + row);
    ROLLED for (int left = cache.position - first; left > 0; left -= warps * 16) {
        uint2 weights = softmax.weigh(pipeline.await() + row * row_bytes, swizzle, left);
        pipeline.release();
        softmax.add_values(pipeline.await() + row * row_bytes, swizzle, weights);
        pipeline.release();
    }
    softmax.store(pipeline.memory);
    __syncthreads();

    constexpr int GROUPS = (SIZE + GROUP - 1) / GROUP;
    ROLLED for (int place = own_warp; place < span.queries * GROUPS; place += warps) {
        int head = span.first_head + place / GROUPS, column = place % GROUPS * GROUP + lane() * 4;
        float4 mean = softmax.merge(shared_address(pipelines), warp_bytes, place / GROUPS, column);
        float* out = p.out + (size_t(cache.first_row) * p.heads + head) * p.head_size + column;
        const float* gates = projected_head(p, cache.first_row, head) + p.head_size + column;
        if (p.gated) {
            auto gate = [&](int i) {
                return each.parts.total(gates + min(i, p.head_size - 1 - column));
            };
            float4 own = {gate(0), gate(1), gate(2), gate(3)};
            mean = mean * float4{sigmoid(own.x), sigmoid(own.y), sigmoid(own.z), sigmoid(own.w)};
        }
        UNROLL for (int i = 0; i < 4; ++i)
            store_if(column + i < p.head_size, out + i, (&mean.x)[i]);
        if (!each.rounded.codes) continue;
        RoundedPlaces to = RoundedPlaces::of(each.rounded, cache.first_row);
        round_group(to, head * SIZE + column, mean, false);
        each.rounded.token_scales[cache.first_row] = 1;
    }
}

#define ATTEND_EACH(SIZE, WARPS)                                                     \
    KERNEL(32 * WARPS, 1) attend_each_##SIZE(const __grid_constant__ AttendEach p) { \
        attend_each<SIZE>(p);                                                        \
    }

ATTEND_EACH(64, 16)
ATTEND_EACH(128, 16)
ATTEND_EACH(256, 8)
