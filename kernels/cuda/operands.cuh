// What every product does first and last: norm and round its input, and deliver its output.
//
// A job is one vector through one matrix: a token, or a token's turn at one of its experts.
#pragma once
#include "device.cuh"

// Activations that share a scale when they are not rounded per token.
constexpr int GROUP = 128;

struct Input {
    const float* values;
    const float* norm;  // The weights of an RMS norm, or null.
    int columns;
    float epsilon;
    int per_token;
    int jobs_per_row;
};

enum Finish : int { STORE, ADD, SILU_GATE, SQUARED_RELU_GATE };

struct Output {
    float* values;
    int width;
    Finish finish;
    float factor;
};

// Delivers rows `g` and `g + 8` of a tile of 16. In a gated matrix they are a gate and its input.
DEVICE void deliver(const Output& out, int job, int tile, int g, float low, float high) {
    float* values = out.values + size_t(job) * out.width;
    if (out.finish >= SILU_GATE) {
        float positive = fmaxf(low, 0);
        float gate = out.finish == SILU_GATE ? __fdividef(low, 1 + __expf(-low)) : positive * positive;
        if (tile * 8 + g < out.width) values[tile * 8 + g] = gate * high;
        return;
    }
    UNROLL for (int half = 0; half < 2; ++half) {
        int row = tile * 16 + half * 8 + g;
        float value = (half ? high : low) * out.factor;
        if (row >= out.width) continue;
        // Each value has one writer, so no order is left to chance. The atomic only saves waiting
        // for the old value.
        if (out.finish == ADD) atomicAdd(values + row, value);
        else values[row] = value;
    }
}

// Four values from `column` on, with zeros past the end. `ALIGNED` promises whole fours.
template <bool ALIGNED>
DEVICE float4 load_four(const float* row, int column, int columns) {
    if (ALIGNED || columns % 4 == 0) {
        return column < columns ? *reinterpret_cast<const float4*>(row + column) : float4{};
    }
    auto at = [&](int i) { return column + i < columns ? row[column + i] : 0.0f; };
    return {at(0), at(1), at(2), at(3)};
}

DEVICE float4 operator*(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
DEVICE float4 operator*(float4 a, float b) { return a * float4{b, b, b, b}; }

DEVICE float largest(float4 v) {
    return larger(larger(fabsf(v.x), fabsf(v.y)), larger(fabsf(v.z), fabsf(v.w)));
}

// Shares out a row among the block, as `visit(column, values, values times the norm's weights)`,
// up to `end`, a multiple of GROUP. A warp visits one group at a time. Loads are issued in batches,
// because a token's time is mostly the latency of these.
template <bool ALIGNED, class Visit>
DEVICE void visit_row(const Input& in, int row, int end, Visit visit) {
    constexpr int BATCH = 4;
    const float* values = in.values + size_t(row) * in.columns;
    int stride = blockDim.x * 4;
    _Pragma("unroll 1") for (int first = threadIdx.x * 4; first < end; first += BATCH * stride) {
        float4 x[BATCH], weights[BATCH];
        UNROLL for (int i = 0; i < BATCH; ++i) {
            int column = first + i * stride;
            x[i] = load_four<ALIGNED>(values, column, in.columns);
            weights[i] = in.norm ? load_four<ALIGNED>(in.norm, column, in.columns) : float4{1, 1, 1, 1};
        }
        UNROLL for (int i = 0; i < BATCH; ++i) {
            if (first + i * stride < end) visit(first + i * stride, x[i], x[i] * weights[i]);
        }
    }
}

struct Extremes {
    float gain;     // What the norm multiplies by, besides its weights.
    float largest;  // The largest magnitude after the norm.
};

// Finds both in one pass and one barrier.
template <bool ALIGNED>
DEVICE Extremes measure_row(const Input& in, int row, int end) {
    __shared__ float2 of_warp[32];
    float squares = 0, most = 0;
    visit_row<ALIGNED>(in, row, end, [&](int, float4 x, float4 weighted) {
        squares += x.x * x.x + x.y * x.y + x.z * x.z + x.w * x.w;
        most = larger(most, largest(weighted));
    });
    of_warp[warp()] = {sum_lanes(squares), max_magnitude(most)};
    __syncthreads();
    float2 part = lane() < blockDim.x / 32 ? of_warp[lane()] : float2{};
    float gain = in.norm ? rsqrtf(sum_lanes(part.x) / in.columns + in.epsilon) : 1;
    return {gain, max_magnitude(part.y) * gain};
}

DEVICE int padded_columns(const Input& in, int multiple) {
    return (in.columns + multiple - 1) / multiple * multiple;
}

// Norms a row and rounds it to int8. Column c goes to `codes[place(slots ? slots[c] : c)]`, where
// `place` keeps each aligned four together. A value is its code times its group's scale times the
// scale that is returned; one of the two is 1, so that per-token sums stay integers to the end.
template <bool ALIGNED, class Place>
DEVICE float round_row(const Input& in, int row, const int* slots, char* codes, float* group_scales,
                       Place place) {
    constexpr float SMALLEST_RANGE = 1e-5f;
    int end = padded_columns(in, 2 * GROUP);
    Extremes whole = in.norm || in.per_token ? measure_row<ALIGNED>(in, row, end) : Extremes{1, 0};
    float token_range = larger(whole.largest, SMALLEST_RANGE), token_factor = 127 / token_range;
    visit_row<ALIGNED>(in, row, end, [&](int column, float4, float4 weighted) {
        float4 x = weighted * whole.gain;
        float factor = token_factor, scale = 1;
        if (!in.per_token) {
            float range = larger(max_magnitude(largest(x)), SMALLEST_RANGE);
            factor = 127 / range, scale = range / 127;
        }
        if (lane() == 0) group_scales[column / GROUP] = scale;
        auto code = [&](float value) { return __float2int_rn(value * factor); };
        u32 four = __byte_perm(__byte_perm(code(x.x), code(x.y), 0x40),
                               __byte_perm(code(x.z), code(x.w), 0x40), 0x5410);
        if (!slots) {
            *reinterpret_cast<u32*>(codes + place(column)) = four;
            return;
        }
        _Pragma("unroll 1") for (int i = 0; i < 4 && column + i < in.columns; ++i) {
            codes[place(slots[column + i])] = char(four >> 8 * i);
        }
    });
    return in.per_token ? token_range / 127 : 1;
}
