// Answers a query about each row of logits. `src/sample/` is the specification, and
// `src/gpu/queries.rs` describes the table.
//
// A block takes a row, and goes through it once for each thing that it must know of all of it. The
// row stays in the L2 cache, so each time takes a few microseconds.
#pragma once
#include "device.cuh"

constexpr int SAMPLERS = 1024;
constexpr u32 TO_BE_DRAWN = ~0u;
constexpr float LOWEST = -3.4028234e38f;

struct Query {
    u32 token, top, top_count, adjustments, adjustment_count, mask;
    float scale;
    u32 top_k;
    float top_p, widest_gap;
    u32 seed[2];
    float logit, max, total;
    u32 is_finite;
};

struct Adjustment {
    u32 token;
    float bias;  // Once it is applied, the logit as it was.
    float repetition, penalty;
};

struct Sample {
    float* logits;
    u32* table;
    const u32* overflow;
    u32* overflow_copy;  // Where the host reads it together with the answers.
    u64 vocabulary;
};

// The first of the largest values that it has been shown, in the order of their tokens.
struct Best {
    float value = minus_infinity();
    u32 token = 0;

    DEVICE void show(u32 own_token, float own) {
        if (own > value) value = own, token = own_token;
    }

    DEVICE Best of_warp() const {
        u32 key = __reduce_max_sync(ALL_LANES, ordered(value));
        return {unordered(key), __reduce_min_sync(ALL_LANES, ordered(value) == key ? token : ~0u)};
    }
};

// Joins every thread's `own` by a function that joins those of a warp.
template <class T, class Join>
DEVICE T of_block(T own, Join join) {
    __shared__ u64 memory[SAMPLERS / 32];
    T* of_warps = reinterpret_cast<T*>(memory);
    own = join(own);
    __syncthreads();
    of_warps[warp()] = own;
    __syncthreads();
    return join(of_warps[lane()]);
}

DEVICE Best best_of_block(Best own) {
    return of_block(own, [](Best best) { return best.of_warp(); });
}

struct Row {
    float* logits;
    u32 count;
    const u32* mask;

    // Calls `take` with each of this thread's tokens, in order, and its logit. Those below `floor`
    // are passed over, many at a time. A token that is masked or past the end has minus infinity.
    template <class Take>
    DEVICE void for_each(float floor, Take take) const {
        constexpr int AT_A_TIME = 10;
        ROLLED for (u32 first = threadIdx.x; first < count; first += AT_A_TIME * SAMPLERS) {
            float own[AT_A_TIME], top = minus_infinity();
            bool is_plain = !mask && first + (AT_A_TIME - 1) * SAMPLERS < count;
            if (is_plain) {
                UNROLL for (int i = 0; i < AT_A_TIME; ++i) own[i] = logits[first + i * SAMPLERS];
            } else {
                UNROLL for (int i = 0; i < AT_A_TIME; ++i) {
                    u32 token = min(first + i * SAMPLERS, count - 1);
                    float logit = logits[token];
                    bool is_allowed = !mask || mask[token / 32] >> token % 32 & 1;
                    own[i] = is_allowed && token == first + i * SAMPLERS ? logit : minus_infinity();
                }
            }
            UNROLL for (int i = 0; i < AT_A_TIME; ++i) top = larger(top, own[i]);
            if (top < floor) continue;
            UNROLL for (int i = 0; i < AT_A_TIME; ++i) {
                if (!(own[i] < floor)) take(first + i * SAMPLERS, own[i]);
            }
        }
    }

    DEVICE Best own_likeliest() const {
        Best own;
        for_each(LOWEST, [&](u32 token, float logit) { own.show(token, logit); });
        return own;
    }

    // The sum of the weights of the logits from `floor` up.
    DEVICE float total(float floor, float max, float scale) const {
        float own = 0;
        for_each(floor, [&](u32, float logit) { own += __expf((logit - max) * scale); });
        return of_block(own, [](float sum) { return sum_lanes(sum); });
    }

    // Writes the `wanted` likeliest tokens, given each thread's best. Only the thread whose token
    // is taken needs a new one, which all threads look for among its tokens.
    DEVICE void list_likeliest(Best own, u32 wanted, u32* out) const {
        ROLLED for (u32 place = 0; place < wanted; ++place) {
            Best best = best_of_block(own), next;
            if (threadIdx.x == 0)
                out[2 * place] = best.token, out[2 * place + 1] = __float_as_uint(best.value);
            if (place + 1 == wanted) return;
            u32 owner = best.token % SAMPLERS;
            ROLLED for (u32 at = owner + threadIdx.x * SAMPLERS; at < count;
                        at += SAMPLERS * SAMPLERS) {
                float logit = logits[at];
                if (logit < best.value || (logit == best.value && at > best.token))
                    next.show(at, logit);
            }
            next = best_of_block(next);
            if (threadIdx.x == owner) own = next;
        }
    }
};

// The `wanted`-th largest of some values from `floor` up, or the smallest if they are fewer. It is
// a radix selection, a byte of the key at a time. `for_each` is as a row's.
template <class ForEach>
DEVICE float select(u32 wanted, float floor, ForEach for_each, u32 (&bins)[256][32]) {
    __shared__ u32 sums[256];
    u32 prefix = 0;
    ROLLED for (int shift = 24; shift >= 0; shift -= 8) {
        // Each lane counts in its own bank.
        UNROLL for (int i = 0; i < 8; ++i) bins[warp() * 8 + i][lane()] = 0;
        __syncthreads();
        u32* own_bins = &bins[0][lane()];
        for_each(shift == 24 ? floor : fmaxf(floor, unordered(prefix)), [&](u32, float value) {
            u32 bin = (ordered(value) - prefix) >> shift;
            if (bin < 256) atomicAdd(own_bins + bin * 32, 1);
        });
        __syncthreads();
        UNROLL for (int i = 0; i < 8; ++i) {
            int bin = warp() * 8 + i;
            sums[255 - bin] = __reduce_add_sync(ALL_LANES, bins[bin][lane()]);
        }
        __syncthreads();
        // Every warp finds the bin for itself, with eight in each lane.
        u32 own = 0, bins_passed = 0, values_passed = 0;
        UNROLL for (int i = 0; i < 8; ++i) own += sums[lane() * 8 + i];
        u32 values = sum_of_lower_lanes(own);
        wanted = min(wanted, __reduce_add_sync(ALL_LANES, own));
        UNROLL for (int i = 0; i < 8; ++i) {
            values += sums[lane() * 8 + i];
            if (values < wanted) bins_passed += 1, values_passed = values;
        }
        prefix |= (255 - __reduce_add_sync(ALL_LANES, bins_passed)) << shift;
        wanted -= __reduce_max_sync(ALL_LANES, values_passed);
    }
    return unordered(prefix);
}

// The `wanted`-th largest logit, given each thread's largest. The `wanted`-th largest of those is
// no larger, and nearly always leaves so few logits above it that each gets a thread.
DEVICE float top_k_floor(const Row& row, u32 wanted, float own_largest) {
    __shared__ u32 bins[256][32], count;
    __shared__ float candidates[SAMPLERS];
    auto among_threads = [&](float floor, float own) {
        auto of_thread = [&](float low, auto take) {
            if (own >= low) take(0, own);
        };
        return select(wanted, floor, of_thread, bins);
    };
    float floor = LOWEST;
    if (threadIdx.x == 0) count = 0;
    if (__syncthreads_count(own_largest >= LOWEST) >= wanted) {
        floor = among_threads(floor, own_largest);
        row.for_each(floor, [&](u32, float logit) {
            u32 place = logit > floor ? atomicAdd(&count, 1) : SAMPLERS;
            if (place < SAMPLERS) candidates[place] = logit;
        });
        __syncthreads();
        if (count < wanted) return floor;
        float own = threadIdx.x < count ? candidates[threadIdx.x] : minus_infinity();
        if (count <= SAMPLERS) return among_threads(floor, own);
    }
    return select(wanted, floor, [&](float low, auto take) { row.for_each(low, take); }, bins);
}

DEVICE float noise(const u32 (&seed)[2], u32 token) {
    auto mix = [](u32 x) {
        x = (x ^ x >> 16) * 0x85ebca6b;
        x = (x ^ x >> 13) * 0xc2b2ae35;
        return x ^ x >> 16;
    };
    float uniform = fmaf(float(mix(mix(token + seed[0]) ^ seed[1])), 0x1p-32f, 0x1p-33f);
    // The small ones decide a draw, and the hardware's logarithm is poor near one.
    float series = uniform * fmaf(uniform, fmaf(uniform, 1.0f / 3, 0.5f), 1);
    return uniform < 1.0f / 64 ? series : -__logf(fmaxf(1 - uniform, 0x1p-24f));
}

// `own` is this thread's likeliest token, and `likeliest` the row's, before the adjustments and the
// mask.
DEVICE u32 draw(const Query& query, Row row, Best own, Best likeliest, u32* table) {
    Adjustment* adjustments = reinterpret_cast<Adjustment*>(table + query.adjustments);
    ROLLED for (u32 i = threadIdx.x; i < query.adjustment_count; i += SAMPLERS) {
        Adjustment by = adjustments[i];
        float before = row.logits[by.token], logit = before + by.bias;
        logit = (logit > 0 ? logit / by.repetition : logit * by.repetition) - by.penalty;
        row.logits[by.token] = fminf(fmaxf(logit, -1e30f), 1e30f);
        adjustments[i].bias = before;
    }
    if (query.mask) row.mask = table + query.mask;
    if (query.mask || query.adjustment_count) {
        __syncthreads();
        own = row.own_likeliest(), likeliest = best_of_block(own);
    }
    if (query.scale == 0) return likeliest.token;

    float max = likeliest.value, scale = query.scale;
    float floor = query.top_k ? top_k_floor(row, query.top_k, own.value) : LOWEST;
    float nucleus = query.top_p < 1 ? query.top_p * row.total(floor, max, scale) : 0;
    floor = fmaxf(floor, max - query.widest_gap);
    // A winner that is in the nucleus would also win among its tokens alone. One that is not shows
    // that they are all likelier than it. So the nucleus need not be found, and one round mostly
    // does.
    for (;;) {
        Best winner;
        row.for_each(floor, [&](u32 token, float logit) {
            winner.show(token, (logit - max) * scale - __logf(noise(query.seed, token)));
        });
        u32 token = best_of_block(winner).token;
        if (query.top_p >= 1 || row.logits[token] == max) return token;
        // The next float up, which must not be one that counts as zero.
        floor = fmaxf(unordered(ordered(row.logits[token]) + 1), row.logits[token] + 0x1p-126f);
        if (row.total(floor, max, scale) < nucleus) return token;
    }
}

KERNEL(SAMPLERS) sample(const __grid_constant__ Sample p) {
    let_next_start();
    await_inputs();
    Query& answer = reinterpret_cast<Query*>(p.table)[blockIdx.x];
    const Query query = answer;
    Row row = {p.logits + blockIdx.x * p.vocabulary, u32(p.vocabulary), nullptr};
    Best own;
    float magnitude = 0;
    row.for_each(minus_infinity(), [&](u32 token, float logit) {
        bool is_there = token < row.count;
        own.show(token, logit);
        magnitude = larger(magnitude, is_there ? fabsf(logit) : 0);
    });
    bool is_finite = __syncthreads_and(magnitude < -minus_infinity());
    if (threadIdx.x == 0) answer.is_finite = is_finite, *p.overflow_copy = *p.overflow;
    if (!is_finite) return;

    Best likeliest = best_of_block(own);
    float total = 0;
    if (query.top) {
        total = row.total(LOWEST, likeliest.value, 1);
        row.list_likeliest(own, query.top_count, p.table + query.top);
    }
    u32 token =
        query.token == TO_BE_DRAWN ? draw(query, row, own, likeliest, p.table) : query.token;
    if (threadIdx.x == 0) {
        answer.token = token, answer.max = likeliest.value, answer.total = total;
        if (query.top) answer.logit = row.logits[token];
    }
    __syncthreads();
    const Adjustment* adjustments =
        reinterpret_cast<const Adjustment*>(p.table + query.adjustments);
    ROLLED for (u32 i = threadIdx.x; i < query.adjustment_count; i += SAMPLERS) {
        if (adjustments[i].token == token) answer.logit = adjustments[i].bias;
    }
}

struct Likeliest {
    const float* logits;
    u64* best;  // For each row: the logit's key, above the complement of its token. It starts at
                // zero.
    u64 vocabulary;
};

// Where only the likeliest tokens are wanted, many blocks share a row. That spares one stream 2% of
// its time. A logit that is not finite gets the highest key.
KERNEL(256) likeliest(const __grid_constant__ Likeliest p) {
    let_next_start();
    await_inputs();
    u64 best = 0;
    ROLLED for (u32 first = blockIdx.x * 8 * 256; first < p.vocabulary;
                first += gridDim.x * 8 * 256) {
        UNROLL for (int i = 0; i < 8; ++i) {
            u32 token = min(first + i * 256 + threadIdx.x, u32(p.vocabulary - 1));
            float logit = p.logits[blockIdx.y * p.vocabulary + token];
            best = max(best, u64(fabsf(logit) <= -LOWEST ? ordered(logit) : ~0u) << 32 | ~token);
        }
    }
    UNROLL for (int gap = 16; gap > 0; gap /= 2)
        best = max(best, __shfl_xor_sync(ALL_LANES, best, gap));
    if (lane() == 0) atomicMax(p.best + blockIdx.y, best);
}
