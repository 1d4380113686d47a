// A gated delta-net for sequences that take several tokens, by the chunked delta rule (Yang et al.,
// arXiv 2412.06464), a tile of tokens at a time.
//
// Only the update of a head's matrix has to go from tile to tile, and `delta_scan.cuh` has nothing
// else in its loop. The kernels here do what comes before and after it, for all tiles at once.
#pragma once
#include "delta_net.cuh"
#include "tf32.cuh"

constexpr int DELTA_TILE = 8;

// How the tokens of a tile act on one another in one head.
//
// A token's *error* is its value, less what the matrix from before the tile recalls for its key.
// Each token's output, and what it adds to the matrix along its key, is a sum over the errors up to
// it.
struct __align__(16) DeltaFactors {
    // For token t and errors 2j and 2j + 1: their factors in the output, and then in the addition.
    float4 of_errors[DELTA_TILE][DELTA_TILE / 2];
    float decays[DELTA_TILE];  // Of the matrix, from before the tile up to each token.
};

struct DeltaChunk {
    DeltaSequence sequence;
    int tokens;
    int first_tile;  // Counted over the chunks of the launch.
};

struct DeltaPrompt {
    DeltaLayer layer;
    // For each row: its queries, keys and values, each padded with zeros to `DELTA_SIZE`.
    float* prepared;
    DeltaFactors* factors;  // By tile and value head.
    DeltaChunk chunks[MOST_CHUNKS];
};

// The tokens that a block of the kernels here takes. The grid's x counts them.
struct DeltaTile {
    const DeltaChunk& chunk;
    int first = (blockIdx.x - chunk.first_tile) * DELTA_TILE;
    int count = min(DELTA_TILE, chunk.tokens - first);

    DEVICE size_t row(int token) const { return chunk.sequence.first_row + first + token; }
};

// A warp convolves one head of queries, keys or values. A lane has four of its channels.
KERNEL(128) delta_prepare(const __grid_constant__ DeltaPrompt all) {
    const DeltaLayer& p = all.layer;
    let_next_start();
    DeltaTile tile = {chunk_of_tile(all.chunks, blockIdx.x)};
    const DeltaSequence& sequence = tile.chunk.sequence;
    int key_heads = p.key_heads.value, units = 2 * key_heads + p.value_heads;
    int unit = min(blockIdx.y * 4 + warp(), units - 1), part = min(unit / key_heads, 2);
    int head = unit - part * key_heads;
    float taps[4][MOST_TAPS], inputs[4][MOST_TAPS - 1 + DELTA_TILE];
    await_inputs();
    UNROLL for (int i = 0; i < 4; ++i) {
        int within = i * 32 + lane(), channel = p.channel(part, head, within);
        UNROLL for (int age = 0; age < MOST_TAPS; ++age) taps[i][age] = p.tap(channel, age);
        UNROLL for (int at = 0; at < MOST_TAPS - 1 + DELTA_TILE; ++at) {
            // The first value head of a key head keeps that one's last inputs.
            int token = at - (MOST_TAPS - 1), age = -(tile.first + token);
            const float* from = age > 0 ? sequence.window(head, age) + part * DELTA_SIZE + within
                                        : p.projected + tile.row(token) * p.width() + channel;
            bool is_there = channel >= 0 && token < tile.count && !(age > 0 && sequence.is_empty);
            inputs[i][at] = is_there && age < p.taps ? *from : 0;
        }
    }
    UNROLL for (int token = 0; token < DELTA_TILE; ++token) {
        float x[4] = {}, squares = 0;
        UNROLL for (int i = 0; i < 4; ++i) {
            UNROLL for (int age = 0; age < MOST_TAPS; ++age)
                x[i] += inputs[i][MOST_TAPS - 1 + token - age] * taps[i][age];
            x[i] *= sigmoid(x[i]), squares += x[i] * x[i];
        }
        float gain = part == 2 ? 1 : rsqrtf(sum_lanes(squares) + p.length_epsilon);
        if (part == 0) gain *= rsqrtf(p.key_size);
        float* out = all.prepared + (tile.row(token) * units + unit) * DELTA_SIZE + lane();
        UNROLL for (int i = 0; i < 4; ++i) store_if(token < tile.count, out + i * 32, x[i] * gain);
    }
}

// A warp works out the factors of one value head.
KERNEL(128) delta_factors(const __grid_constant__ DeltaPrompt all) {
    // For each warp and two tokens, the later one's key and then its query, times the other's key.
    __shared__ float all_dots[4][2][DELTA_TILE][DELTA_TILE];
    const DeltaLayer& p = all.layer;
    let_next_start();
    DeltaTile tile = {chunk_of_tile(all.chunks, blockIdx.x)};
    int head = blockIdx.y * 4 + warp(), g = lane() / 4, t = lane() % 4;
    await_inputs();
    if (head >= p.value_heads) return;
    int key_heads = p.key_heads.value, units = 2 * key_heads + p.value_heads;
    size_t row = tile.row(min(g, tile.count - 1));
    const float4* query = reinterpret_cast<const float4*>(
        all.prepared + (row * units + p.key_heads.divide(head).y) * DELTA_SIZE);
    const float4* key = query + key_heads * DELTA_SIZE / 4;
    // A token past the last neither decays the matrix nor adds to it.
    float2 own_factors =
        g < tile.count ? p.decay_and_rate(p.projected + row * p.width(), head) : float2{1, 0};
    float sums[3][4] = {};
    UNROLL for (int i = 0; i < DELTA_SIZE / 16; ++i) {
        float4 q = query[4 * i + t], k = key[4 * i + t];
        Split low[4] = {Split::of(k.x), Split::of(q.x), Split::of(k.y), Split::of(q.y)};
        Split high[4] = {Split::of(k.z), Split::of(q.z), Split::of(k.w), Split::of(q.w)};
        mma_split(sums[0], sums[1], sums[2], low, low[0], low[2]);
        mma_split(sums[0], sums[1], sums[2], high, high[0], high[2]);
    }
    auto& dots = all_dots[warp()];
    UNROLL for (int i = 0; i < 4; ++i)
        dots[i / 2][g][2 * t + i % 2] = sums[0][i] + sums[1][i] + sums[2][i];
    __syncwarp();

    // Each lane follows one error through the tile. `added` is what the tokens so far have added
    // for it, decayed up to the token in hand.
    DeltaFactors& factors = all.factors[size_t(blockIdx.x) * p.value_heads + head];
    int error = lane() % DELTA_TILE;
    auto store = [&](int token, int kind, float value) {
        store_if(lane() < DELTA_TILE, &factors.of_errors[token][error / 2].x + 2 * kind + error % 2,
                 value);
    };
    float added[DELTA_TILE], decayed = 1;
    UNROLL for (int token = 0; token < DELTA_TILE; ++token) {
        float decay = __shfl_sync(ALL_LANES, own_factors.x, 4 * token), recalled = 0, output = 0;
        UNROLL for (int s = 0; s < token; ++s)
            added[s] *= decay, recalled += dots[0][token][s] * added[s];
        added[token] =
            __shfl_sync(ALL_LANES, own_factors.y, 4 * token) * ((token == error) - recalled);
        UNROLL for (int s = 0; s <= token; ++s) output += dots[1][token][s] * added[s];
        store(token, 0, output);
        decayed *= decay;
        store_if(lane() == 0, factors.decays + token, decayed);
    }
    UNROLL for (int token = 0; token < DELTA_TILE; ++token) store(token, 1, added[token]);
}

// A warp norms and gates one head's outputs, in place.
KERNEL(128) delta_finish(const __grid_constant__ DeltaPrompt all) {
    const DeltaLayer& p = all.layer;
    let_next_start();
    DeltaTile tile = {chunk_of_tile(all.chunks, blockIdx.x)};
    int head = blockIdx.y * 4 + warp();
    await_inputs();
    if (head >= p.value_heads) return;
    // Both blocks of the head's scan have applied them by now.
    if (tile.first == 0) tile.chunk.sequence.deferred(head).count = 0;
    float x[DELTA_TILE][4], gates[DELTA_TILE][4];
    auto is_there = [&](int token, int i) {
        return token < tile.count && i * 32 + lane() < p.value_size;
    };
    UNROLL for (int k = 0; k < 4 * DELTA_TILE; ++k) {
        int token = k / 4, i = k % 4, column = i * 32 + lane();
        const float* row = p.projected + tile.row(token) * p.width();
        x[token][i] = is_there(token, i) ? p.output(tile.row(token), head)[column] : 0;
        gates[token][i] = is_there(token, i) ? p.gates(row, head)[column] : 0;
    }
    UNROLL for (int token = 0; token < DELTA_TILE; ++token) {
        float4 four = {x[token][0], x[token][1], x[token][2], x[token][3]};
        float gain = p.output_gain(sum_lanes(dot(four, four)));
        UNROLL for (int i = 0; i < 4; ++i) {
            int column = i * 32 + lane();
            float gate = gates[token][i], weight = __ldg(p.norm + min(column, p.value_size - 1));
            store_if(is_there(token, i), p.output(tile.row(token), head) + column,
                     x[token][i] * gain * (gate * sigmoid(gate) * weight));
        }
    }
}
