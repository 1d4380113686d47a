// A few rows of floats times a batch, such as a router or a delta-net's rates.
//
// Such a product cannot fill the card by its rows, so a block's threads share the columns. It norms
// its input itself, and so can run beside a GEMM of the same input.
#pragma once
#include "dense.cuh"

// A block takes so many pairs of rows g and g + 8, and as many jobs.
constexpr int FEW = 4;
constexpr int FEW_WARPS = 8;

struct DenseFew {
    Dense w;  // Of floats. Its columns are whole fours.
    Input in;
    Output out;
    int jobs;
    int follows_gemm;  // One of the same input, which is then complete already.
};

template <Encoding ENCODING>
DEVICE float4 four_weights(const char* row, int column) {
    if (ENCODING == F32) return read<float4>(row + column * 4);
    uint2 bits = read<uint2>(row + column * 2);
    auto widen = [](u32 pair) {
        return ENCODING == F16
                   ? from_halves(pair)
                   : float2{__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
    };
    return {widen(bits.x).x, widen(bits.x).y, widen(bits.y).x, widen(bits.y).y};
}

// What some columns give for one job.
struct FewSums {
    float rows[FEW][2];
    float squares;
};

template <Encoding ENCODING>
DEVICE void add_own_columns(const DenseFew& p, const char* rows, FewSums (&sums)[FEW]) {
    const Input& in = p.in;
    ROLLED for (int column = threadIdx.x * 4; column < in.columns; column += FEW_WARPS * 128) {
        float4 norm = load_if(in.norm, in.norm + column, 1), x[FEW], weights[FEW][2];
        UNROLL for (int i = 0; i < FEW; ++i) {
            size_t job = min(int(blockIdx.y) * FEW + i, p.jobs - 1);
            x[i] = __ldcg(reinterpret_cast<const float4*>(in.values + job * in.columns + column));
            UNROLL for (int half = 0; half < 2; ++half) weights[i][half] =
                four_weights<ENCODING>(rows + (half * 8 + i) * p.w.row_bytes, column);
        }
        UNROLL for (int j = 0; j < FEW; ++j) {
            sums[j].squares += dot(x[j], x[j]);
            UNROLL for (int r = 0; r < 2 * FEW; ++r)
                sums[j].rows[r / 2][r % 2] += dot(x[j] * norm, weights[r / 2][r % 2]);
        }
    }
}

KERNEL(32 * FEW_WARPS, 2) dense_few(const __grid_constant__ DenseFew p) {
    __shared__ FewSums of_warps[FEW_WARPS][FEW];
    let_next_start();
    if (!p.follows_gemm) await_inputs();
    int tile = blockIdx.x * FEW / 8, first_pair = blockIdx.x * FEW % 8;
    const char* rows = p.w.rows + (tile * 16 + first_pair) * p.w.row_bytes;
    FewSums sums[FEW] = {};
    if (p.w.encoding == F32) add_own_columns<F32>(p, rows, sums);
    else if (p.w.encoding == F16) add_own_columns<F16>(p, rows, sums);
    else add_own_columns<BF16>(p, rows, sums);
    UNROLL for (int j = 0; j < FEW; ++j) {
        FewSums& to = of_warps[warp()][j];
        to.squares = sum_lanes(sums[j].squares);
        UNROLL for (int r = 0; r < 2 * FEW; ++r)
            to.rows[r / 2][r % 2] = sum_lanes(sums[j].rows[r / 2][r % 2]);
    }
    __syncthreads();

    int pair = threadIdx.x % FEW, j = threadIdx.x / FEW, job = blockIdx.y * FEW + j;
    if (j < FEW && job < p.jobs) {
        float low = 0, high = 0, squares = 0;
        UNROLL for (int other = 0; other < FEW_WARPS; ++other) {
            const FewSums& part = of_warps[other][j];
            low += part.rows[pair][0], high += part.rows[pair][1], squares += part.squares;
        }
        float gain = norm_gain(p.in, squares);
        store_rows(p.out, job, tile, first_pair + pair, low * gain, high * gain);
    }
    // The next kernel waits only for this one, which must therefore not end before the GEMM. One
    // block sees to that, so that the others leave their room.
    if (blockIdx.x + 1 == gridDim.x && blockIdx.y + 1 == gridDim.y) await_inputs();
}
