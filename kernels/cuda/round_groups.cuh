// Makes a GEMM's input ready in one kernel, where each group of activations has its own scale: it
// ends the product before, rotates and rounds. A batch's rows are then read once and written as
// bytes, and a small batch is spared kernels that are all latency.
#pragma once
#include "parts.cuh"
#include "round.cuh"
#include "transform.cuh"

// The block of Bonsai 2's rotation, which eight warps take together.
constexpr int FUSED_BLOCK = 1024;

// Has a warp round one group of a row, of which this lane has four values from `column` on.
DEVICE void round_group(const RoundedPlaces& to, int column, float4 x, bool is_normed) {
    float range = max_magnitude(larger(largest(x), least_range(is_normed)));
    *reinterpret_cast<u32*>(to.codes + to.place(column)) = four_codes(x, __fdividef(127, range));
    to.group_scales[column / GROUP * to.group_stride] = range * (1.0f / 127);
}

struct RoundGroups {
    Input in;  // Its rows are whole fours.
    Rounded rounded;
    const float* signs;  // Of the rotation, or null.
    Parts parts;         // Of the product that gives the input, for `add_parts_and_round`.
};

// The grid's x counts the rows, and its y their blocks of `FUSED_BLOCK` columns. A norm's gain
// changes no code, so each block only leaves a term of it for the GEMM.
template <bool HAS_PARTS>
DEVICE void round_block(const RoundGroups& p) {
    __shared__ float4 pieces[FUSED_BLOCK / 4];
    __shared__ float of_warps[8];
    const Input& in = p.in;
    let_next_start();
    int row = blockIdx.x, column = blockIdx.y * FUSED_BLOCK + threadIdx.x * 4;
    bool is_there = column < in.columns;
    float4 weights = load_if(is_there && in.norm, in.norm + column, 1) *
                     load_if(is_there && p.signs, p.signs + column, 1);
    await_inputs();
    float4 x = load_if(is_there && !HAS_PARTS, in.values + size_t(row) * in.columns + column);
    if (is_there && HAS_PARTS) x = p.parts.finish_four(row, column);
    if (in.norm) of_warps[warp()] = sum_lanes(dot(x, x));
    x = x * weights;
    if (p.signs) pieces[threadIdx.x] = rotate_group(x, threadIdx.x * 4);
    __syncthreads();
    if (p.signs) x = join_pieces(pieces, warp(), 8) * (1.0f / 32);
    if (column < p.rounded.codes_per_row)
        round_group(RoundedPlaces::of(p.rounded, row), column, x, in.norm);
    if (warp() > 0) return;
    float mean = __fdividef(sum_lanes<8>(of_warps[lane() % 8]), in.columns);
    if (in.norm)
        p.rounded.token_scales[row * gridDim.y + blockIdx.y] =
            mean + (blockIdx.y == 0) * in.epsilon;
    else p.rounded.token_scales[row] = 1;
}

KERNEL(FUSED_BLOCK / 4, 8) round_groups(const __grid_constant__ RoundGroups p) {
    round_block<false>(p);
}
KERNEL(FUSED_BLOCK / 4, 3) add_parts_and_round(const __grid_constant__ RoundGroups p) {
    round_block<true>(p);
}
