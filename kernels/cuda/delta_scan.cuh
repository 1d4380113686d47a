// Takes a head's matrix through the tiles of a prompt. `delta_prompt.cuh` has the steps around
// this.
#pragma once
#include "delta_prompt.cuh"

// Columns of a head's matrix do not affect one another. A block takes half of them, so that a large
// card has work for most of its processors.
constexpr int SCANNED_COLUMNS = DELTA_SIZE / 2;

// What a scan needs of one tile.
struct ScannedTile {
    struct {
        float4 query[DELTA_SIZE / 4], key[DELTA_SIZE / 4];
        // The padding puts neighbouring tokens in different banks.
        float value[SCANNED_COLUMNS + 16];
    } tokens[DELTA_TILE];
    DeltaFactors factors;
};

// A warp's sixteen columns of the matrix. They are the rows of its products, whose results so need
// not change lanes to be operands again. Lane 4g + t has columns g and g + 8, and in them the four
// rows from 16i + 4t on.
struct MatrixPart {
    float4 rows[DELTA_SIZE / 16][2];

    // Takes a tile, and gives the outputs of its tokens 2t and 2t + 1, as `mma` lays them out.
    DEVICE void take(const ScannedTile& tile, float (&outputs)[4]) {
        int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
        float recalled[3][4] = {}, queried[3][4] = {};
        UNROLL for (int i = 0; i < DELTA_SIZE / 8; ++i) {
            auto half = [&](float4 four) {
                return i % 2 ? float2{four.z, four.w} : float2{four.x, four.y};
            };
            float2 low = half(rows[i / 2][0]), high = half(rows[i / 2][1]);
            float2 key = half(tile.tokens[g].key[i / 2 * 4 + t]),
                   query = half(tile.tokens[g].query[i / 2 * 4 + t]);
            Split matrix[4] = {Split::of(low.x), Split::of(high.x), Split::of(low.y),
                               Split::of(high.y)};
            mma_split(recalled[0], recalled[1], recalled[2], matrix, Split::of(key.x),
                      Split::of(key.y));
            mma_split(queried[0], queried[1], queried[2], matrix, Split::of(query.x),
                      Split::of(query.y));
        }

        Split errors[4];
        UNROLL for (int i = 0; i < 4; ++i) {
            int token = 2 * t + i % 2;
            float decay = tile.factors.decays[token];
            float value = tile.tokens[token].value[threadIdx.x / 32 * 16 + i / 2 * 8 + g];
            errors[i % 2 * 2 + i / 2] =
                Split::of(value - decay * (recalled[0][i] + recalled[1][i] + recalled[2][i]));
            outputs[i] = decay * (queried[0][i] + queried[1][i] + queried[2][i]);
        }
        float4 factors = tile.factors.of_errors[g][t];
        float added[4] = {};
        mma_split(added, added, added, errors, Split::of(factors.z), Split::of(factors.w));
        mma_split(outputs, outputs, outputs, errors, Split::of(factors.x), Split::of(factors.y));

        Split additions[4] = {Split::of(added[0]), Split::of(added[2]), Split::of(added[1]),
                              Split::of(added[3])};
        float decay = tile.factors.decays[DELTA_TILE - 1];
        UNROLL for (int i = 0; i < DELTA_SIZE / 8; ++i) {
            auto key_of = [&](int token) {
                return Split::of((&tile.tokens[token].key[i / 2 * 4 + g / 2].x)[i % 2 * 2 + g % 2]);
            };
            // The tensor cores round towards zero, so the matrix is not their sum.
            float change[4] = {};
            mma_split(change, change, change, additions, key_of(2 * t), key_of(2 * t + 1));
            UNROLL for (int k = 0; k < 4; ++k) {
                float& own = (&rows[i / 2][k / 2].x)[i % 2 * 2 + k % 2];
                own = fmaf(own, decay, change[k]);
            }
        }
    }
};

// Has each thread move the last inputs of one channel of each part into a head's state.
DEVICE void keep_last_inputs(const DeltaLayer& p, const DeltaChunk& chunk, int head, int key_head) {
    const DeltaSequence& sequence = chunk.sequence;
    ROLLED for (int part = 0; part < 3; ++part) {
        int channel = p.channel(part, part < 2 ? key_head : head, threadIdx.x);
        int own = part * DELTA_SIZE + threadIdx.x;
        ROLLED for (int age = p.taps - 1; age > 0 && channel >= 0; --age) {
            int token = chunk.tokens - age;
            sequence.window(head, age)[own] =
                token >= 0 ? p.projected[size_t(sequence.first_row + token) * p.width() + channel]
                : sequence.is_empty ? 0
                                    : sequence.window(head, -token)[own];
        }
    }
}

// The grid's x counts the halves of the value heads, and its y the chunks. `out` gets each token's
// output before its norm.
KERNEL(128) delta_scan(const __grid_constant__ DeltaPrompt all) {
    constexpr int STAGES = 4;
    __shared__ ScannedTile stages[STAGES];
    const DeltaLayer& p = all.layer;
    const DeltaChunk& chunk = all.chunks[blockIdx.y];
    const DeltaSequence& sequence = chunk.sequence;
    let_next_start();
    int head = blockIdx.x / 2, first_column = blockIdx.x % 2 * SCANNED_COLUMNS, own = threadIdx.x;
    int key_heads = p.key_heads.value, key_head = p.key_heads.divide(head).y;
    int column = first_column + own / 32 * 16 + own % 32 / 4;

    auto stored = [&](int i) -> float4& {
        return sequence.matrix(head)[i / 2 * WORKERS + (column + i % 2 * 8) * 4 + own % 4];
    };
    MatrixPart matrix;
    UNROLL for (int i = 0; i < DELTA_SIZE / 8; ++i)
        matrix.rows[i / 2][i % 2] = sequence.is_empty ? float4{} : stored(i);
    const DeferredUpdates& deferred = sequence.deferred(head);
    ROLLED for (int earlier = 0; !sequence.is_empty && earlier < deferred.count; ++earlier) {
        const float4* key = reinterpret_cast<const float4*>(deferred.keys[earlier]) + own % 4;
        UNROLL for (int i = 0; i < DELTA_SIZE / 8; ++i) {
            float4& rows = matrix.rows[i / 2][i % 2];
            rows = updated(rows, deferred.decays[earlier], key[i / 2 * 4],
                           deferred.changes[earlier][column + i % 2 * 8]);
        }
    }
    await_inputs();

    // The first threads fetch a piece of each token, and the last ones a piece of the factors. The
    // last token stands in for those past it, whose factors are zeros.
    constexpr int TOKEN_PIECES = (2 * DELTA_SIZE + SCANNED_COLUMNS) / 4;
    int part = min(own / 32, 2),
        unit = part < 2 ? part * key_heads + key_head : 2 * key_heads + head;
    int row_floats = (2 * key_heads + p.value_heads) * DELTA_SIZE, factor_piece = 127 - own;
    const float* from = all.prepared + size_t(sequence.first_row) * row_floats + unit * DELTA_SIZE +
                        (part == 2) * first_column + own % 32 * 4;
    const DeltaFactors* factors = all.factors + size_t(chunk.first_tile) * p.value_heads + head;
    int tiles = (chunk.tokens + DELTA_TILE - 1) / DELTA_TILE;
    auto fetch = [&](int tile) {
        ScannedTile& to = stages[tile % STAGES];
        UNROLL for (int i = 0; i < DELTA_TILE; ++i) {
            int token = min(tile * DELTA_TILE + i, chunk.tokens - 1);
            copy_async_if(own < TOKEN_PIECES && tile < tiles,
                          shared_address(to.tokens + i) + own * 16,
                          from + size_t(token) * row_floats);
        }
        copy_async_if(
            factor_piece < sizeof(DeltaFactors) / 16 && tile < tiles,
            shared_address(&to.factors) + factor_piece * 16,
            reinterpret_cast<const float4*>(factors + size_t(tile) * p.value_heads) + factor_piece);
        commit_copies();
    };
    ROLLED for (int tile = 0; tile < STAGES - 1; ++tile) fetch(tile);
    if (first_column == 0) keep_last_inputs(p, chunk, head, key_head);

    float* out = p.output(sequence.first_row + own % 4 * 2, head) + column;
    ROLLED for (int tile = 0; tile < tiles; ++tile, out += DELTA_TILE * p.values()) {
        await_copies<STAGES - 2>();
        __syncthreads();
        fetch(tile + STAGES - 1);
        float outputs[4];
        matrix.take(stages[tile % STAGES], outputs);
        UNROLL for (int i = 0; i < 4; ++i) {
            bool is_there = tile * DELTA_TILE + own % 4 * 2 + i % 2 < chunk.tokens &&
                            column + i / 2 * 8 < p.value_size;
            store_if(is_there, out + i % 2 * p.values() + i / 2 * 8, outputs[i]);
        }
    }
    UNROLL for (int i = 0; i < DELTA_SIZE / 8; ++i) stored(i) = matrix.rows[i / 2][i % 2];
}
