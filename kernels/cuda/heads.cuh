// What both attention kernels share: the cache, and a head's bias, norm and rotation.
#pragma once
#include "mailbox.cuh"

// What the sequences in a layer have in common.
struct Attention {
    const float* projected;  // For each token its queries, keys and values.
    float* out;
    const float* biases[3];  // Of all queries, keys and values, or null.
    const float* norms[2];   // Of a query head and a key head, or null.
    u32* overflow;           // Gets the first layer, from one, that has a head too large for F16.
    int layer;
    int heads;
    int kv_heads;
    int head_size;
    int stride;
    int rope_width;  // The values of a head that rope rotates.
    int adjacent;    // Whether rope pairs 2j with 2j + 1, rather than j with j + rope_width / 2.
    int gated;       // Whether each query head has its gate behind it.
    float epsilon;
};

// What each has for itself.
struct Cache {
    // F16, by KV head, then position. Rows have `stride` values, and zeros past the head's size.
    u16* keys;
    u16* values;
    const float* frequencies;
    int position;   // Of its first token.
    int first_row;  // Of its tokens in the batch.
    int capacity;
    int window;  // The most positions that a token sees, its own included.
    float magnitude;
    // For a single token, how the positions that it sees are shared among blocks.
    int span_length;
    int spans;
};

DEVICE size_t cache_row(const Attention& p, const Cache& cache, int kv_head, int position) {
    return (size_t(kv_head) * cache.capacity + position) * p.stride;
}

// Column c of a row is kept at c ^ this, so that the same columns of eight rows span all banks.
DEVICE int swizzle_of(const Attention& p, int position) {
    return (p.stride & 63) == 0 ? (position & 7) * 8 : 0;
}

// Where one of a token's heads, counted over queries, keys and values, starts in `projected`.
DEVICE const float* projected_head(const Attention& p, int token, int head) {
    int gates = p.gated * p.heads;
    size_t row = size_t(token) * (p.heads + gates + 2 * p.kv_heads);
    return p.projected + (row + head + min(head, gates)) * p.head_size;
}

// What a value that a query head has gathered is multiplied by.
DEVICE float output_gate(const Attention& p, int token, int head, int column) {
    return p.gated ? sigmoid(projected_head(p, token, head)[p.head_size + column]) : 1;
}

// Scores are kept in powers of two, which the hardware has an instruction for.
DEVICE float score_factor(const Attention& p) { return 1.44269504f * rsqrtf(p.head_size); }

// From a value for query g to those for queries 2t and 2t + 1, in lane 4g + t.
DEVICE float2 of_own_queries(float value, u32 own_lane) {
    int first = own_lane % 4 * 8;
    return {__shfl_sync(ALL_LANES, value, first), __shfl_sync(ALL_LANES, value, first + 4)};
}

// Takes one of a token's projected heads, counted over queries, keys and values, to F16. It is a
// warp's job, set up in advance because that needs no input. `SIZE` bounds the head's size.
template <int SIZE>
struct Head {
    static constexpr int PAIRS = SIZE / 64;
    const Attention& p;
    const MailboxOffsets& mailbox;
    bool normed;
    int2 places[PAIRS];
    // A pair past the head's end reads the first, and counts it zero times.
    const float* sources[PAIRS][2];
    float counts[PAIRS];
    float2 items[PAIRS], weights[PAIRS], biases[PAIRS];

    DEVICE Head(const Attention& p, const Cache& cache, int head, int position, int token,
                const MailboxOffsets& mailbox)
        : p(p), mailbox(mailbox) {
        int key = head - p.heads, value = key - p.kv_heads, own_lane = lane();
        const float* from = mailbox.source(projected_head(p, token, head));
        const float* norm = key < 0 ? p.norms[0] : value < 0 ? p.norms[1] : nullptr;
        const float* bias = key < 0 ? p.biases[0] : value < 0 ? p.biases[1] : p.biases[2];
        if (bias) bias += (key < 0 ? head : value < 0 ? key : value) * p.head_size;
        normed = norm;
        float frequencies[PAIRS];
        UNROLL for (int i = 0; i < PAIRS; ++i) {
            int j = i * 32 + own_lane, half = u32(p.rope_width) / 2;
            places[i] = p.adjacent || j >= half ? int2{2 * j, 2 * j + 1} : int2{j, j + half};
            bool is_there = 2 * j < p.head_size;
            u32 first = is_there ? places[i].x : 0, second = is_there ? places[i].y : 0;
            sources[i][0] = from + first, sources[i][1] = from + second, counts[i] = is_there;
            frequencies[i] = j < half ? __ldg(cache.frequencies + j) : 0;
            weights[i] = norm ? float2{norm[first], norm[second]} : float2{1, 1};
            biases[i] = bias && is_there ? float2{bias[first], bias[second]} : float2{};
        }
        UNROLL for (int i = 0; i < PAIRS; ++i) {
            // The angle is rounded to F32, as in training. Two parts of 2 pi then reduce it to
            // where the hardware's sine is good to 2^-21.
            float angle = __fmul_rn(position, frequencies[i]), laps = rintf(angle * 0.15915494f);
            angle = fmaf(laps, 1.7484555e-7f, fmaf(laps, -6.2831855f, angle));
            float2 item = {__cosf(angle) * cache.magnitude, __sinf(angle) * cache.magnitude};
            items[i] = value < 0 && (i * 32 + own_lane) * 2 < p.rope_width ? item : float2{1, 0};
        }
    }

    DEVICE void pin() {
        UNROLL for (int i = 0; i < PAIRS; ++i)
            sources[i][0] = pinned(sources[i][0]), sources[i][1] = pinned(sources[i][1]);
    }

    // Writes `length` values, with column c at c ^ `swizzle`.
    DEVICE void write(u16* to, int length, int swizzle) const {
        float2 x[PAIRS];
        do {
            UNROLL for (int i = 0; i < PAIRS; ++i)
                x[i] = {receive_if(true, sources[i][0]), receive_if(true, sources[i][1])};
        } while (mailbox.lacks(x));
        write(x, to, length, swizzle);
    }

    // The same, given the values `x` that belong to its `sources`.
    DEVICE void write(float2 (&x)[PAIRS], u16* to, int length, int swizzle) const {
        float squares = 0, highest = 0;
        UNROLL for (int i = 0; i < PAIRS; ++i) {
            x[i] = {x[i].x * counts[i] + biases[i].x, x[i].y * counts[i] + biases[i].y};
            squares += x[i].x * x[i].x + x[i].y * x[i].y;
        }
        float gain = normed ? rsqrtf(__fdividef(sum_lanes(squares), p.head_size) + p.epsilon) : 1;
        UNROLL for (int i = 0; i < PAIRS; ++i) {
            float a = x[i].x * gain * weights[i].x, b = x[i].y * gain * weights[i].y;
            float first = a * items[i].x - b * items[i].y, second = a * items[i].y + b * items[i].x;
            highest = fmaxf(highest, fmaxf(fabsf(first), fabsf(second)));
            // The pairs past the head's end are zeros, and pad the row.
            if (length >= SIZE || places[i].x < length) {
                to[places[i].x ^ swizzle] = to_half(first);
                to[places[i].y ^ swizzle] = to_half(second);
            }
        }
        if (highest > 65504) atomicCAS(p.overflow, 0, p.layer + 1);
    }
};
