// What some models do to a row between its norm and its product, and a gate on its own.
#pragma once
#include "operands.cuh"

struct Transform {
    Input in;
    float* out;
    const float* weights;  // Of the second norm, or the signs of the rotation.
    float epsilon;         // Of the second norm.
    int block;             // Of the rotation. It is at least 4.
    int signs_last;        // An embedding's rows get their signs after the rotation.
};

struct Gating {
    const float* products;  // For each token its gates, and then what they gate.
    Output out;
};

// The first seven stages of a rotation, on a warp's 128 columns. This lane has four from `own` on.
// Past a small block there are zeros, which its own lanes only ever add.
DEVICE float4 rotate_group(float4 x, int own) {
    x = {x.x + x.y, x.x - x.y, x.z + x.w, x.z - x.w};
    x = {x.x + x.z, x.y + x.w, x.x - x.z, x.y - x.w};
    UNROLL for (int gap = 1; gap < 32; gap *= 2) {
        float sign = own & 4 * gap ? -1 : 1;
        auto mixed = [&](float value) {
            return fmaf(value, sign, __shfl_xor_sync(ALL_LANES, value, gap));
        };
        x = {mixed(x.x), mixed(x.y), mixed(x.z), mixed(x.w)};
    }
    return x;
}

// The later stages: a `piece` of the result is a signed sum of all `count` that `rotate_group`
// gave.
DEVICE float4 join_pieces(const float4* pieces, int piece, int count) {
    float4 sum = {};
    ROLLED for (int base = 0; base < count; base += 8) {
        UNROLL for (int i = 0; i < 8; ++i) {
            float4 part = base + i < count ? pieces[(base + i) * 32 + lane()] : float4{};
            // The parity goes straight into the sign bit of a 1.
            float sign = __uint_as_float(__popc((base + i) & piece) << 31 | 0x3f800000);
            sum = {fmaf(part.x, sign, sum.x), fmaf(part.y, sign, sum.y), fmaf(part.z, sign, sum.z),
                   fmaf(part.w, sign, sum.w)};
        }
    }
    return sum;
}

namespace steps {

// A work item takes a row through both its norms.
DEVICE void norm_twice(const Transform& p, const WorkItem& item) {
    item.await();
    const Input& in = p.in;
    const float* row = in.values + size_t(item.x) * in.columns;
    float* out = p.out + size_t(item.x) * in.columns;
    add_squares(in, row);
    sync_workers();
    float gain = norm_gain(in), squares = 0;
    auto normed = [&](int column) {
        return in.norm ? row[column] * gain * in.norm[column] : row[column];
    };
    ROLLED for (int column = thread(); column < in.columns; column += WORKERS)
        squares += normed(column) * normed(column);
    block_sums[1].add(squares);
    sync_workers();
    float second_gain = rsqrtf(__fdividef(block_sums[1].total(), in.columns) + p.epsilon);
    ROLLED for (int column = thread(); column < in.columns; column += WORKERS)
        out[column] = normed(column) * second_gain * p.weights[column];
}

// A work item takes one block of the rotation in one row. Without a norm it may work in place.
//
// A warp has a piece of 128 columns, four in each lane, so the first two stages are within a lane
// and the next five are shuffles.
DEVICE void rotate_rows(const Transform& p, const WorkItem& item) {
    float4* pieces = reinterpret_cast<float4*>(item.scratch);
    const Input& in = p.in;
    const float* row = item.mailbox.source(in.values + size_t(item.x) * in.columns);
    int first = item.y * p.block, count = (p.block + 127) / 128;
    auto four_of = [&](const float* values, int place) {
        return load_if(values && place < p.block, values + first + place, 1);
    };
    int own = thread() * 4;
    const float* early_signs = p.signs_last ? nullptr : p.weights;
    float4 signs = four_of(early_signs, own), norm = four_of(in.norm, own);
    item.await();
    float4 x = load_four<true>(row + first, own, p.block);
    add_squares<true>(in, row, item.mailbox);
    for (int piece = item.warp; piece < count;) {
        while (item.mailbox.lacks(x))
            x = load_four<true>(row + first, piece * 128 + lane() * 4, p.block);
        pieces[piece * 32 + lane()] = rotate_group(x * signs * norm, own);
        piece += WORKER_WARPS;
        if (piece >= count) break;
        int place = piece * 128 + lane() * 4;
        x = load_four<true>(row + first, place, p.block);
        signs = four_of(early_signs, place), norm = four_of(in.norm, place);
    }
    sync_workers();

    ROLLED for (int piece = item.warp; piece < count; piece += WORKER_WARPS) {
        float4 sum = join_pieces(pieces, piece, count);
        int place = piece * 128 + lane() * 4;
        sum = sum * (norm_gain(in) * rsqrtf(p.block));
        if (p.signs_last) sum = sum * four_of(p.weights, place);
        float* out = p.out + size_t(item.x) * in.columns + first + place;
        if (place < p.block) item.mailbox.send(reinterpret_cast<float4*>(out), sum);
    }
}

// For a gate and its input that are multiplied apart.
DEVICE void gate_rows(const Gating& p, const WorkItem& item) {
    item.await();
    size_t token = item.x, column = item.y * WORKERS + thread();
    if (column >= p.out.width) return;
    const float* gates = p.products + token * 2 * p.out.width;
    p.out.values[token * p.out.stride + column] =
        gated(p.out, gates[column], gates[p.out.width + column]);
}

}  // namespace steps

ALONE(norm_twice, Transform)
ALONE(rotate_rows, Transform)
ALONE(gate_rows, Gating)
