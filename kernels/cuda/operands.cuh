// What every product has: an input with its norm, and an output with its finish.
//
// A job is one vector through one matrix: a token, or a token's visit to one of its experts.
#pragma once
#include "work_item.cuh"

// Activations that share a scale when they are not rounded per token.
constexpr int GROUP = 128;

struct Input {
    const float* values;
    const float* norm;  // The weights of an RMS norm, or null.
    int columns;
    float epsilon;
    int per_token;
    Divisor jobs_per_row;
};

enum Finish : int { STORE, ADD, SILU_GATE, SQUARED_RELU_GATE, CLAMPED_SILU_GATE };

struct Output {
    float* values;
    int width;
    int stride;  // From one job's values to the next one's.
    Finish finish;
    float factor;  // For a clamped gate, its limit.
};

DEVICE float gated(const Output& out, float gate, float input) {
    if (out.finish == CLAMPED_SILU_GATE) {
        gate = -larger(-gate, -out.factor);
        input = larger(-larger(-input, -out.factor), -out.factor);
    }
    float positive = fmaxf(gate, 0);
    bool is_squared = out.finish == SQUARED_RELU_GATE;
    return (is_squared ? positive * positive : __fdividef(gate, 1 + __expf(-gate))) * input;
}

// The values that come of a tile.
DEVICE int rows_of_tile(const Output& out) { return out.finish >= SILU_GATE ? 8 : 16; }

// Where rows `g` and `g + 8` of a tile of 16 go. In a gated matrix they are a gate and its input.
struct OutputRows {
    float* place;
    int room;  // The rows from there to the end.

    DEVICE OutputRows(const Output& out, int job, int tile, int g) {
        u32 row = tile * rows_of_tile(out) + g;
        place = out.values + row + u64(u32(job)) * u32(out.stride), room = out.width - row;
    }

    DEVICE void pin() { place = pinned(place), room = pinned(room); }

    DEVICE void store(const Output& out, float low, float high) const {
        if (out.finish >= SILU_GATE) {
            store_if(room > 0, place, gated(out, low, high));
        } else if (out.finish == ADD) {
            // Each value has one writer, so no order is left to chance. The atomic only saves
            // waiting for the old value.
            add_if(room > 0, place, low * out.factor);
            add_if(room > 8, place + 8, high * out.factor);
        } else {
            store_if(room > 0, place, low * out.factor);
            store_if(room > 8, place + 8, high * out.factor);
        }
    }
};

// The same in a pass, where the next step may be polling the mailbox.
struct MailboxRows : OutputRows {
    float2 before = {};

    using OutputRows::OutputRows;

    // Starts to read what the results will be added to, once the work item has begun.
    DEVICE void read_before(const Output& out) {
        bool adds = out.finish == ADD;
        before = {receive_if(adds && room > 0, place), receive_if(adds && room > 8, place + 8)};
    }

    DEVICE void send(const Output& out, const MailboxOffsets& mailbox, float low,
                     float high) const {
        if (out.finish >= SILU_GATE) return mailbox.send_if(room > 0, place, gated(out, low, high));
        mailbox.send_if(room > 0, place, fmaf(low, out.factor, before.x));
        mailbox.send_if(room > 8, place + 8, fmaf(high, out.factor, before.y));
    }
};

DEVICE void store_rows(const Output& out, int job, int tile, int g, float low, float high) {
    OutputRows(out, job, tile, g).store(out, low, high);
}

// Calls `body` with `out`, so that the common finishes are constants in its many stores.
template <class Body>
DEVICE void with_known_finish(const Output& out, Body body) {
    auto with = [&](Finish finish) {
        body({out.values, out.width, out.stride, finish, out.factor});
    };
    if (out.finish == STORE) with(STORE);
    else if (out.finish == ADD) with(ADD);
    else if (out.finish == SILU_GATE) with(SILU_GATE);
    else with(out.finish == SQUARED_RELU_GATE ? SQUARED_RELU_GATE : CLAMPED_SILU_GATE);
}

// Four values from `column` on, with zeros past the end. `ALIGNED` promises whole fours, and only
// such a row can come through the mailbox.
template <bool ALIGNED>
DEVICE float4 load_four(const float* row, int column, int columns) {
    if (ALIGNED) return receive_four_if(column < columns, row + column);
    auto at = [&](int i) { return column + i < columns ? __ldca(row + column + i) : 0.0f; };
    return {at(0), at(1), at(2), at(3)};
}

DEVICE float2 operator+(float2 a, float2 b) { return {a.x + b.x, a.y + b.y}; }
DEVICE float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
DEVICE float4 operator*(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
DEVICE float4 operator*(float4 a, float b) { return a * float4{b, b, b, b}; }

DEVICE float largest(float4 v) {
    return larger(larger(fabsf(v.x), fabsf(v.y)), larger(fabsf(v.z), fabsf(v.w)));
}

// What a norm multiplies by, besides its weights, for a row with this sum of squares.
DEVICE float norm_gain(const Input& in, float squares) {
    float gain = rsqrtf(__fdividef(squares, in.columns) + in.epsilon);
    return in.norm ? gain : 1;
}

// The same, once the row's squares are in `block_sums[0]`.
DEVICE float norm_gain(const Input& in) { return norm_gain(in, block_sums[0].total()); }

// Gives `block_sums[0]` the squares of a row that has a norm.
template <bool ALIGNED = false>
DEVICE void add_squares(const Input& in, const float* row, const MailboxOffsets& mailbox = {}) {
    if (!in.norm) return;
    float squares = 0;
    ROLLED for (int first = 0; first < in.columns; first += 4 * 4 * WORKERS) {
        float4 x[4];
        int own = first + thread() * 4;
        UNROLL for (int i = 0; i < 4; ++i)
            x[i] = load_four<ALIGNED>(row, own + i * 4 * WORKERS, in.columns);
        if (ALIGNED) mailbox.complete(x, row + own, 4 * WORKERS);
        UNROLL for (int i = 0; i < 4; ++i)
            squares += dot(x[i], x[i]);
    }
    block_sums[0].add(squares);
}
