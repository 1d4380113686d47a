// A gated delta-net, from its convolution to its gate.
//
// A work item takes one value head of one sequence. The head's matrix stays in registers from the
// first token to the last: four neighbouring lanes share a column, and each has 32 of its rows. A
// head convolves its own copy of its query and key, so work items share nothing.
#pragma once
#include "work_item.cuh"

// The largest key or value head. A smaller one is padded with zeros.
constexpr int DELTA_SIZE = 128;
static_assert(WORKERS == 4 * DELTA_SIZE);
constexpr int MOST_TAPS = 4;
// For each head: its matrix in the order of the threads, then the inputs of its last tokens.
constexpr int DELTA_STATE = DELTA_SIZE * DELTA_SIZE + (MOST_TAPS - 1) * 3 * DELTA_SIZE;

// The tokens of a batch that continue one sequence.
struct DeltaSequence {
    float* state;
    int is_empty;  // Whether the state counts as zeros.
    int first_row;
    int tokens;
};

struct DeltaNet {
    const float* projected;  // For each token its channels, gates, rates and decays.
    float* out;
    const float* convolution;  // Tap by tap.
    const float* norm;
    const float* decay_biases;
    const float* decay_factors;
    Divisor key_heads;
    int value_heads;
    int key_size;
    int value_size;
    int taps;
    int grouped_output;  // The heads come tiled, and the output may want them grouped.
    float epsilon;
    float length_epsilon;
    DeltaSequence sequences[MOST_SEQUENCES];
};

DEVICE float softplus(float x) { return fmaxf(x, 0) + log1pf(__expf(-fabsf(x))); }

// What a token does to the matrix, besides its query, key and value.
struct DeltaFactors {
    float query;  // What brings the query to its length.
    float key;
    float decay;
    float rate;
};

// Only the first sequence's state is asked for, since those of several could flood the cache.
DEVICE void prefetch_delta_net(const DeltaNet& p) {
    int channels = 2 * p.key_heads.value * p.key_size + p.value_heads * p.value_size;
    prefetch_shared_out(p.sequences[0].state, p.value_heads * DELTA_STATE * sizeof(float));
    prefetch_shared_out(p.convolution, p.taps * channels * sizeof(float));
    prefetch_shared_out(p.norm, p.value_size * sizeof(float));
    prefetch_shared_out(p.decay_biases, p.value_heads * sizeof(float));
    prefetch_shared_out(p.decay_factors, p.value_heads * sizeof(float));
}

namespace steps {

// `CHUNK` tokens are prepared together, one by each warp. If it is 1, no sequence has more.
template <int CHUNK = WORKER_WARPS>
DEVICE void delta_net(const DeltaNet& p, const WorkItem& item) {
    // For each token of a chunk: its query, its key, and its value, which its output replaces.
    auto channels = reinterpret_cast<float(*)[3][DELTA_SIZE]>(item.scratch);
    DeltaFactors* factors = reinterpret_cast<DeltaFactors*>(channels + CHUNK);
    const DeltaSequence& own = p.sequences[item.y];
    int head = item.x, tokens = CHUNK == 1 ? 1 : own.tokens;
    auto [repeat, key_head] = p.key_heads.divide(head);
    int keys = p.key_heads.value * p.key_size, values = p.value_heads * p.value_size;
    int all_channels = 2 * keys + values, width = all_channels + values + 2 * p.value_heads;
    int place = p.grouped_output ? key_head * p.key_heads.divide(p.value_heads).x + repeat : head;

    // The state was written by an earlier batch, so it need not be awaited.
    bool is_empty = own.is_empty;
    float* state = own.state + size_t(head) * DELTA_STATE;
    float4* own_matrix = reinterpret_cast<float4*>(state) + thread();
    float4 matrix[8];
    UNROLL for (int i = 0; i < 8; ++i)
        matrix[i] = is_empty ? float4{} : own_matrix[i * WORKERS];

    // The first three quarters of the threads each convolve a channel. Tap 0 is the newest here.
    int part = item.warp / (DELTA_SIZE / 32), within = thread() % DELTA_SIZE;
    bool convolves = part < 3 && within < (part < 2 ? p.key_size : p.value_size);
    int channel = part * keys + (part < 2 ? key_head * p.key_size : head * p.value_size) + within;
    float* own_window = state + DELTA_SIZE * DELTA_SIZE + thread();
    float taps[MOST_TAPS], window[MOST_TAPS - 1];
    UNROLL for (int age = 0; age < MOST_TAPS; ++age) {
        bool has = convolves && age < p.taps;
        taps[age] = has ? __ldg(p.convolution + (p.taps - 1 - age) * all_channels + channel) : 0;
        if (age > 0)
            window[age - 1] = has && !is_empty ? own_window[(age - 1) * 3 * DELTA_SIZE] : 0;
    }
    float decay_bias = __ldg(p.decay_biases + head), decay_factor = __ldg(p.decay_factors + head);
    float norm[4];
    UNROLL for (int i = 0; i < 4; ++i)
        norm[i] = __ldg(p.norm + min(i * 32 + lane(), p.value_size - 1));
    item.await();

    for (int first = 0; first < tokens; first += CHUNK) {
        int count = min(CHUNK, tokens - first);
        const float* rows = p.projected + size_t(own.first_row + first) * width;
        // Each of the last warps has one token's small inputs, and is done with them by the time
        // that the first warps have convolved.
        int own_token = WORKER_WARPS - 1 - item.warp;
        float gates[4] = {};
        if (own_token < count) {
            const float* small = rows + size_t(own_token) * width + all_channels;
            float rate = small[values + head], decay = small[values + p.value_heads + head];
            UNROLL for (int i = 0; i < 4; ++i)
                gates[i] = small[head * p.value_size + min(i * 32 + lane(), p.value_size - 1)];
            factors[own_token].decay = __expf(decay_factor * softplus(decay + decay_bias));
            factors[own_token].rate = sigmoid(rate);
            UNROLL for (int i = 0; i < 4; ++i)
                gates[i] *= sigmoid(gates[i]) * norm[i];
        }
        if (part < 3) {
            _Pragma("unroll 8") for (int token = 0; token < count; ++token) {
                float input = convolves ? rows[size_t(token) * width + channel] : 0;
                float sum = input * taps[0];
                UNROLL for (int age = MOST_TAPS - 1; age > 0; --age) {
                    sum += window[age - 1] * taps[age];
                    window[age - 1] = age > 1 ? window[age - 2] : input;
                }
                channels[token][part][within] = sum * sigmoid(sum);
            }
        }
        sync_workers();
        if (own_token < count) {
            auto inverse_length = [&](const float* vector) {
                float4 x = reinterpret_cast<const float4*>(vector)[lane()];
                return rsqrtf(sum_lanes(dot(x, x)) + p.length_epsilon);
            };
            float query = inverse_length(channels[own_token][0]) * rsqrtf(p.key_size);
            float key = inverse_length(channels[own_token][1]);
            factors[own_token].query = query, factors[own_token].key = key;
        }
        sync_workers();

        ROLLED for (int token = 0; token < count; ++token) {
            const float4* query = reinterpret_cast<const float4*>(channels[token][0]) + lane() % 4;
            const float4* key = reinterpret_cast<const float4*>(channels[token][1]) + lane() % 4;
            float& value = channels[token][2][thread() / 4];
            DeltaFactors by = factors[token];
            float recalled = 0, output = 0;
            UNROLL for (int i = 0; i < 8; ++i)
                recalled += dot(key[4 * i], matrix[i]);
            float change = by.rate * (value - by.decay * by.key * sum_lanes<4>(recalled)) * by.key;
            // This has the key read again, for there are no registers to keep it in.
            __syncwarp();
            UNROLL for (int i = 0; i < 8; ++i) {
                float4 k = key[4 * i], &m = matrix[i];
                m = {by.decay * m.x + k.x * change, by.decay * m.y + k.y * change,
                     by.decay * m.z + k.z * change, by.decay * m.w + k.w * change};
                output += dot(query[4 * i], m);
            }
            output = sum_lanes<4>(output) * by.query;
            __syncwarp();
            if (lane() % 4 == 0) value = output;
        }
        if (first + count == tokens) {
            UNROLL for (int i = 0; i < 8; ++i)
                own_matrix[i * WORKERS] = matrix[i];
        }
        sync_workers();

        if (own_token < count) {
            const float* outputs = channels[own_token][2];
            float4 x = reinterpret_cast<const float4*>(outputs)[lane()];
            float gain = rsqrtf(__fdividef(sum_lanes(dot(x, x)), p.value_size) + p.epsilon);
            float* out =
                p.out + size_t(own.first_row + first + own_token) * values + place * p.value_size;
            UNROLL for (int i = 0; i < 4; ++i) {
                int column = i * 32 + lane();
                item.mailbox.send_if(column < p.value_size, out + column,
                                  outputs[column] * gain * gates[i]);
            }
        }
        if (CHUNK > 1) sync_workers();
    }

    UNROLL for (int age = 1; age < MOST_TAPS; ++age) {
        if (convolves && age < p.taps) own_window[(age - 1) * 3 * DELTA_SIZE] = window[age - 1];
    }
}

}  // namespace steps

ALONE(delta_net, DeltaNet)
