// Attention for the one new token of some sequences, with its norms, rope and cache entry.
//
// A work item takes one KV head with up to eight of its query heads, which so share every load,
// over one span of the positions. Keys and values come through the ring, a round at a time. For the
// scores each warp takes sixteen positions of the round, and for the sums sixteen columns of the
// head, so warps have nothing to add up. The work item that finishes last merges the spans, in a
// fixed order.
#pragma once
#include "heads.cuh"
#include "ring.cuh"

constexpr int LARGEST_HEAD = 16 * WORKER_WARPS;
constexpr int QUERIES = 8;
constexpr int ROUND = 16 * WORKER_WARPS;

// A thread's part of a span's result, for queries 2t and 2t + 1.
struct SpanResult {
    float4 means;    // Of the warp's columns g and g + 8, as `mma` has them.
    float2 weights;  // The logarithm of each query's mass.
};

struct AttendOne {
    Attention shared;
    SpanResult* results;  // By sequence, set of queries, span and thread.
    u32* arrivals;        // By sequence and set: the spans that are done. Zero between uses.
    Divisor sets;         // Of up to eight queries, in all KV heads.
    Divisor sets_per_kv_head;
    int queries_per_kv_head;
    int stage_rows;  // A power of two from 32 to ROUND.
    int most_spans;
    Cache caches[MOST_SEQUENCES];
};

// What the work item at a place in the grid takes.
struct Span {
    const Cache& cache;
    int index;  // Among the spans of its set.
    int set, kv_head, first_head, queries;
    int first,
        end;  // Its positions. A sequence that needs fewer spans than another has empty ones.

    DEVICE Span(const AttendOne& all, int x, int y) : cache(all.caches[y]) {
        auto [span, own_set] = all.sets.divide(x);
        auto [own_kv_head, earlier_sets] = all.sets_per_kv_head.divide(own_set);
        index = span, set = own_set, kv_head = own_kv_head;
        first_head = kv_head * all.queries_per_kv_head + earlier_sets * QUERIES;
        queries = min(QUERIES, all.queries_per_kv_head - earlier_sets * QUERIES);
        first = max(cache.position + 1 - cache.window, 0) + span * cache.span_length;
        end = min(first + cache.span_length, cache.position + 1);
    }

    // Its key, its value and then its queries, among the heads that a token has.
    DEVICE int head_at(const Attention& p, int place) const {
        return place >= 2 ? first_head + place - 2 : p.heads + place * p.kv_heads + kv_head;
    }
};

// Has one warp bring a work item's keys and values into the ring. Earlier kernels wrote them all.
DEVICE void produce_cache(const AttendOne& all, int x, int y, RingProducer& ring) {
    Span span(all, x, y);
    const Cache& cache = span.cache;
    ROLLED for (int base = span.first; base < span.end; base += ROUND) {
        ROLLED for (int plane = 0; plane < 2; ++plane) {
            ROLLED for (int at = base; at < min(base + ROUND, span.end); at += all.stage_rows) {
                const u16* from = (plane == 0 ? cache.keys : cache.values) +
                                  cache_row(all.shared, cache, span.kv_head, at);
                int rows = min(all.stage_rows, min(span.end, cache.position) - at);
                ring.await_empty();
                ring.copy(ring.bytes(), from, rows * all.shared.stride * sizeof(u16));
                ring.commit();
            }
        }
    }
}

constexpr int ATTENTION_SCRATCH_BYTES = 10 << 10;

// The shared memory of a work item.
struct AttentionScratch {
    // The new token's key, value and queries. The padding spreads a column over all banks.
    u16 fresh[2 + QUERIES][LARGEST_HEAD + 8];
    float tops[QUERIES][WORKER_WARPS];  // Each warp's largest score in this round.
    uint2 weights[WORKER_WARPS][32];    // Each warp's, as a right operand of `mma`.
    bool is_last;
};

// A warp's part in going through a span. All that needs no input is worked out when it is made.
struct Gatherer {
    const AttendOne& all;
    AttentionScratch& scratch;
    Ring& ring;
    int own_warp;
    u32 own_lane;
    float factor;
    // For `ldmatrix` a lane names a row among sixteen positions, and one of two pieces of it. The
    // new token stands in for the positions that are not in the ring, which get no weight.
    int row_bytes;
    u32 own_row, cached_swizzle, fresh_swizzle;
    int cached;  // The positions from this lane's first in the round on that are in the ring.
    u32 query;
    // The largest score of query g so far. It starts finite, so that no difference is a NaN.
    float top = -1e30f;
    float sums[4] = {}, masses[4] = {};

    DEVICE Gatherer(const AttendOne& all, const Span& span, AttentionScratch& scratch, Ring& ring,
                    int own_warp)
        : all(all),
          scratch(scratch),
          ring(ring),
          own_warp(own_warp),
          own_lane(pinned(lane())),
          factor(pinned(score_factor(all.shared))),
          row_bytes(all.shared.stride * sizeof(u16)) {
        int row = own_lane / 16 * 8 + own_lane % 8, position = span.cache.position;
        auto swizzle = [&](int at) {
            return pinned((own_lane & 8 ^ swizzle_of(all.shared, at)) * 2);
        };
        own_row = pinned(row * row_bytes);
        cached_swizzle = swizzle(span.first + row), fresh_swizzle = swizzle(position);
        cached = pinned(min(span.end, position) - span.first - row);
        const u16* own_query = scratch.fresh[2 + min(int(own_lane % 8), span.queries - 1)];
        query = pinned(shared_address(own_query + own_lane / 16 * 8));
    }

    // Leaves the weights of a round of `count` positions in scratch memory, and fades the sums to
    // match.
    DEVICE void weigh(int count) {
        // The odd steps have sums of their own, which halves the chain.
        float scores[2][2][4] = {};
        int first = own_warp * 16, row = 0;
        bool is_cached = first < cached;
        u32 swizzle = is_cached ? cached_swizzle : fresh_swizzle;
        ROLLED do {
            ring.await_full();
            if (u32(first - row) < all.stage_rows) {
                u32 keys = is_cached ? ring.bytes() + (first - row) * row_bytes + own_row
                                     : shared_address(scratch.fresh[0]);
                // The queries have zeros past the end of a row, so any keys will do there.
                ROLLED for (int column = 0; column < row_bytes; column += 256) {
                    UNROLL for (int step = 0; step < 8; ++step) {
                        int at = column + step * 32;
                        u32 q[4], k[4];
                        load_matrices(q, query + at);
                        load_matrices(k, keys + (min(at, row_bytes - 32) ^ swizzle));
                        mma(scores[step % 2][0], q, k[0], k[1]);
                        mma(scores[step % 2][1], q, k[2], k[3]);
                    }
                }
            }
            ring.release();
        }
        while ((row += all.stage_rows) < count);

        int g = own_lane / 4, t = own_lane % 4;
        float own[4];
        UNROLL for (int i = 0; i < 4; ++i) {
            bool is_seen = i / 2 * 8 + i % 2 < count - first - 2 * t;
            float score = scores[0][i / 2][i % 2] + scores[1][i / 2][i % 2];
            own[i] = is_seen ? score * factor : minus_infinity();
        }
        scratch.tops[g][own_warp] =
            max_lanes<4>(fmaxf(fmaxf(own[0], own[1]), fmaxf(own[2], own[3])));
        sync_workers();

        float4 some = reinterpret_cast<const float4*>(scratch.tops[g])[t];
        float new_top =
            fmaxf(top, max_lanes<4>(fmaxf(fmaxf(some.x, some.y), fmaxf(some.z, some.w))));
        auto weight = [&](int i) { return exp2f(own[i] - new_top); };
        scratch.weights[own_warp][own_lane] = {to_halves(weight(0), weight(1)),
                                               to_halves(weight(2), weight(3))};
        float2 fades = of_own_queries(exp2f(top - new_top), own_lane);
        top = new_top;
        UNROLL for (int i = 0; i < 4; ++i) {
            float fade = i % 2 ? fades.y : fades.x;
            sums[i] *= fade, masses[i] *= fade;
        }
        sync_workers();
    }

    // Adds the round's values, `SIXTEENS` times sixteen at a time, and moves on to the next round.
    template <int SIXTEENS>
    DEVICE void add_values(int count) {
        constexpr u32 ONES = 0x3c003c00;
        u32 fresh = shared_address(scratch.fresh[1]) + (own_warp * 32 ^ fresh_swizzle);
        u32 in_stage = own_row + (own_warp * 32 ^ cached_swizzle);
        int row = 0;
        ROLLED do {
            ring.await_full();
            int end = own_warp * 32 < row_bytes ? min(row + all.stage_rows, count) : 0;
            u32 from = ring.bytes() + in_stage;
            ROLLED for (int at = row; at < end; at += 16 * SIXTEENS) {
                u32 values[SIXTEENS][4];
                uint2 weights[SIXTEENS];
                UNROLL for (int i = 0; i < SIXTEENS; ++i) {
                    load_transposed(values[i],
                                    at + 16 * i < cached ? from + 16 * i * row_bytes : fresh);
                    weights[i] = scratch.weights[u32(at) / 16 + i][own_lane];
                }
                UNROLL for (int i = 0; i < SIXTEENS; ++i) {
                    mma(sums, values[i], weights[i].x, weights[i].y);
                    mma(masses, {ONES, ONES, ONES, ONES}, weights[i].x, weights[i].y);
                }
                from += 16 * SIXTEENS * row_bytes;
            }
            ring.release();
        }
        while ((row += all.stage_rows) < count);
        cached -= ROUND;
    }

    DEVICE float4 means() const {
        auto mean = [&](int i) { return __fdividef(sums[i], masses[i % 2]); };
        return {mean(0), mean(1), mean(2), mean(3)};
    }

    DEVICE SpanResult result() const {
        float2 tops = of_own_queries(top, own_lane);
        return {means(), {tops.x + __log2f(masses[0]), tops.y + __log2f(masses[1])}};
    }
};

// Has a warp put the new key or value in the cache, in the one work item whose job that is.
DEVICE void store_fresh(const AttendOne& all, const Span& span, const u16* fresh, int plane) {
    const Cache& cache = span.cache;
    bool is_first_set = span.first_head == span.kv_head * all.queries_per_kv_head;
    if (span.end <= cache.position || !is_first_set || lane() * 8 >= all.shared.stride) return;
    u16* row = (plane == 0 ? cache.keys : cache.values) +
               cache_row(all.shared, cache, span.kv_head, cache.position);
    reinterpret_cast<uint4*>(row)[lane()] = reinterpret_cast<const uint4*>(fresh)[lane()];
}

// Whether this block is the last of `spans` to have written its results.
DEVICE bool is_last_span(u32* arrivals, int spans, AttentionScratch& scratch) {
    sync_workers();
    if (thread() == 0) {
        // The barrier orders the block's writes before this release. The count wraps to zero.
        u32 before;
        asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                     : "=r"(before)
                     : "l"(arrivals), "r"(spans - 1)
                     : "memory");
        scratch.is_last = before == spans - 1;
    }
    sync_workers();
    return __any_sync(ALL_LANES, scratch.is_last);
}

// Joins a thread's results of all spans, six independent loads at a time.
DEVICE float4 merge_spans(const SpanResult* results, int spans) {
    float2 top = {-1e30f, -1e30f}, mass = {};
    float4 sum = {};
    ROLLED for (int base = 0; base < spans; base += 6) {
        SpanResult parts[6];
        UNROLL for (int i = 0; i < 6; ++i) {
            const SpanResult& part = results[min(base + i, spans - 1) * WORKERS];
            parts[i] = {__ldcg(&part.means), __ldcg(&part.weights)};
        }
        UNROLL for (int i = 0; i < 6; ++i) {
            auto join = [&](float& top, float& mass, float& low, float& high, float logarithm,
                            float own_low, float own_high) {
                float new_top = fmaxf(top, logarithm), fade = exp2f(top - new_top);
                float weight = base + i < spans ? exp2f(logarithm - new_top) : 0;
                top = new_top, mass = mass * fade + weight;
                low = low * fade + own_low * weight, high = high * fade + own_high * weight;
            };
            auto [means, weights] = parts[i];
            join(top.x, mass.x, sum.x, sum.z, weights.x, means.x, means.z);
            join(top.y, mass.y, sum.y, sum.w, weights.y, means.y, means.w);
        }
    }
    return {__fdividef(sum.x, mass.x), __fdividef(sum.y, mass.y), __fdividef(sum.z, mass.x),
            __fdividef(sum.w, mass.y)};
}

// `x` counts the sets of queries within each span, and `y` the sequences.
DEVICE void attend_one(const AttendOne& all, const WorkItem& item, Ring& ring) {
    const Attention& p = all.shared;
    AttentionScratch& scratch = *reinterpret_cast<AttentionScratch*>(item.scratch);
    Span span(all, item.x, item.y);
    const Cache& cache = span.cache;
    if (span.first >= span.end) return item.await();

    // A thread will have two columns of two queries, as in a `SpanResult`.
    Gatherer gatherer(all, span, scratch, ring, item.warp);
    int query = lane() % 4 * 2, column = item.warp * 16 + lane() / 4,
        head = span.first_head + query;
    int queries_left = pinned(span.queries - query), columns_left = pinned(p.head_size - column);
    auto is_there = [&](int i) { return i % 2 < queries_left && i / 2 * 8 < columns_left; };
    float* out = pinned(p.out + (size_t(cache.first_row) * p.heads + head) * p.head_size + column);

    // The first warps prepare the key, the value and the queries, one each.
    if (item.warp < 2 + span.queries) {
        bool is_query = item.warp >= 2;
        int own_head = span.head_at(p, item.warp);
        int swizzle = pinned(is_query ? 0 : swizzle_of(p, cache.position));
        auto prepare = [&](auto own) {
            own.pin();
            item.await();
            own.write(scratch.fresh[item.warp], LARGEST_HEAD, swizzle);
        };
        int position = cache.position, token = cache.first_row;
        if (p.head_size <= 128)
            prepare(Head<128>(p, cache, own_head, position, token, item.mailbox));
        else prepare(Head<LARGEST_HEAD>(p, cache, own_head, position, token, item.mailbox));
    } else {
        item.await();
    }
    sync_workers();
    float gates[4] = {};
    auto receive_gates = [&] {
        const float* own = projected_head(p, cache.first_row, head) + p.head_size + column;
        own = item.mailbox.source(own);
        UNROLL for (int i = 0; i < 4; ++i)
            gates[i] = receive_if(is_there(i), own + i % 2 * 2 * p.head_size + i / 2 * 8);
    };
    if (p.gated) receive_gates();
    ROLLED for (int left = span.end - span.first; left > 0; left -= ROUND) {
        gatherer.weigh(min(ROUND, left));
        if (all.stage_rows >= 64) gatherer.add_values<4>(min(ROUND, left));
        else gatherer.add_values<2>(min(ROUND, left));
    }
    if (item.warp >= WORKER_WARPS - 2)
        store_fresh(all, span, scratch.fresh[item.warp % 2], item.warp % 2);
    while (p.gated && item.mailbox.lacks(gates)) receive_gates();

    float4 means = gatherer.means();
    if (cache.spans > 1) {
        int set = item.y * all.sets.value + span.set;
        SpanResult* results = all.results + set * all.most_spans * WORKERS + thread();
        SpanResult own = gatherer.result();
        if (is_there(0)) results[span.index * WORKERS] = own;
        if (!is_last_span(all.arrivals + set, cache.spans, scratch)) return;
        if (is_there(0)) means = merge_spans(results, cache.spans);
    }
    float values[4] = {means.x, means.y, means.z, means.w};
    UNROLL for (int i = 0; i < 4; ++i) {
        if (p.gated) values[i] *= sigmoid(gates[i]);
        item.mailbox.send_if(is_there(i), out + i % 2 * p.head_size + i / 2 * 8, values[i]);
    }
}
