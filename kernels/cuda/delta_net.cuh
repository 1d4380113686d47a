// A gated delta-net, from its convolution to its gate, for the one new token of some sequences.
//
// A work item takes one value head of one sequence. Four neighbouring lanes share a column of the
// head's matrix, and each has 32 of its rows. A head convolves its own copy of its query and key,
// so work items share nothing.
//
// With many sequences, the time goes to reading and writing their matrices. So a matrix is then
// written only for every fourth token. The three between keep their updates, which take a sixtieth
// of its room, and whoever reads it applies them again, with the same bits.
#pragma once
#include "operands.cuh"

// The largest key or value head. A smaller one is padded with zeros.
constexpr int DELTA_SIZE = 128;
static_assert(WORKERS == 4 * DELTA_SIZE);
constexpr int MOST_TAPS = 4;
constexpr int MOST_DEFERRED = 3;

// The updates that a head's stored matrix has yet to get, the oldest first.
struct __align__(16) DeferredUpdates {
    float keys[MOST_DEFERRED][DELTA_SIZE];
    float changes[MOST_DEFERRED][DELTA_SIZE];  // One for each column.
    float decays[MOST_DEFERRED];
    int count;
    int padding[28];  // It keeps every head's matrix on whole cache lines.
};

// For each head: its matrix, the inputs of its last tokens, and its deferred updates.
constexpr int DEFERRED_AT = DELTA_SIZE * DELTA_SIZE + (MOST_TAPS - 1) * 3 * DELTA_SIZE;
constexpr int DELTA_STATE = DEFERRED_AT + sizeof(DeferredUpdates) / sizeof(float);

// Four rows of a column after one token.
DEVICE float4 updated(float4 rows, float decay, float4 key, float change) {
    auto one = [&](float row, float key) { return fmaf(key, change, __fmul_rn(row, decay)); };
    return {one(rows.x, key.x), one(rows.y, key.y), one(rows.z, key.z), one(rows.w, key.w)};
}

// What each sequence has for itself.
struct DeltaSequence {
    float* state;
    int is_empty;  // Whether the state counts as zeros.
    int first_row;

    // Piece p of four rows of column c is at `p / 4 * WORKERS + 4 c + p % 4`.
    DEVICE float4* matrix(int head) const {
        return reinterpret_cast<float4*>(state + head * DELTA_STATE);
    }

    // The query, key and value that came so many tokens before the batch.
    DEVICE float* window(int head, int age) const {
        return state + head * DELTA_STATE + (DELTA_SIZE + (age - 1) * 3) * DELTA_SIZE;
    }

    DEVICE DeferredUpdates& deferred(int head) const {
        return *reinterpret_cast<DeferredUpdates*>(state + head * DELTA_STATE + DEFERRED_AT);
    }
};

DEVICE float softplus(float x) { return fmaxf(x, 0) + log1pf(__expf(-fabsf(x))); }

// What the sequences in a layer have in common.
struct DeltaLayer {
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

    DEVICE int keys() const { return key_heads.value * key_size; }
    DEVICE int values() const { return value_heads * value_size; }
    DEVICE int channels() const { return 2 * keys() + values(); }
    DEVICE int width() const { return channels() + values() + 2 * value_heads; }

    // Parts 0, 1 and 2 are the queries, the keys and the values. It is negative past a head's end.
    DEVICE int channel(int part, int head, int within) const {
        int size = part < 2 ? key_size : value_size;
        return within < size ? part * keys() + head * size + within : -1;
    }

    // Age 0 is the newest input's.
    DEVICE float tap(int channel, int age) const {
        return channel >= 0 && age < taps
                   ? __ldg(convolution + (taps - 1 - age) * channels() + channel)
                   : 0;
    }

    DEVICE const float* gates(const float* row, int head) const {
        return row + channels() + head * value_size;
    }

    DEVICE float2 decay_and_rate(const float* row, int head) const {
        const float* rates = row + channels() + values();
        float decay = softplus(rates[value_heads + head] + __ldg(decay_biases + head));
        return {__expf(__ldg(decay_factors + head) * decay), sigmoid(rates[head])};
    }

    DEVICE float output_gain(float squares) const {
        return rsqrtf(__fdividef(squares, value_size) + epsilon);
    }

    DEVICE float* output(size_t row, int head) const {
        auto [repeat, key_head] = key_heads.divide(head);
        int place = grouped_output ? key_head * key_heads.divide(value_heads).x + repeat : head;
        return out + row * values() + place * value_size;
    }
};

struct DeltaNet {
    DeltaLayer layer;
    DeltaSequence sequences[MOST_SEQUENCES];
};

// Only the first sequence's state is asked for, since those of several could flood the cache.
DEVICE void prefetch_delta_net(const DeltaNet& all) {
    const DeltaLayer& p = all.layer;
    prefetch_shared_out(all.sequences[0].state, p.value_heads * DELTA_STATE * sizeof(float));
    prefetch_shared_out(p.convolution, p.taps * p.channels() * sizeof(float));
    prefetch_shared_out(p.norm, p.value_size * sizeof(float));
    prefetch_shared_out(p.decay_biases, p.value_heads * sizeof(float));
    prefetch_shared_out(p.decay_factors, p.value_heads * sizeof(float));
}

// The shared memory of a work item.
struct DeltaScratch {
    DeferredUpdates deferred;
    float channels[3][DELTA_SIZE];  // The query, the key, and the value, which the output replaces.
    float2 lengths;                 // What brings the query and the key to their lengths.
    float2 factors;                 // The decay and the rate.
};

namespace steps {

// `x` counts the value heads, and `y` the sequences.
DEVICE void delta_net(const DeltaNet& all, const WorkItem& item) {
    const DeltaLayer& p = all.layer;
    const DeltaSequence& own = all.sequences[item.y];
    DeltaScratch& scratch = *reinterpret_cast<DeltaScratch*>(item.scratch);
    int head = item.x;

    // The state was written by an earlier batch, so it need not be awaited.
    bool is_empty = own.is_empty;
    float4* own_matrix = own.matrix(head) + thread();
    float4 matrix[8];
    UNROLL for (int i = 0; i < 8; ++i) matrix[i] = is_empty ? float4{} : own_matrix[i * WORKERS];

    // The first three quarters of the threads each convolve a channel.
    int part = item.warp / (DELTA_SIZE / 32), within = thread() % DELTA_SIZE;
    int channel =
        part < 3 ? p.channel(part, part < 2 ? p.key_heads.divide(head).y : head, within) : -1;
    float newest_tap = p.tap(channel, 0), convolved = 0, window[MOST_TAPS - 1];
    UNROLL for (int age = MOST_TAPS - 1; age > 0; --age) {
        bool has = channel >= 0 && age < p.taps && !is_empty;
        window[age - 1] = has ? own.window(head, age)[thread()] : 0;
        convolved += window[age - 1] * p.tap(channel, age);
    }
    // The last warp has the small inputs, and is done with them when the others have convolved.
    bool is_last_warp = item.warp == WORKER_WARPS - 1;
    float gates[4];
    auto column_of = [&](int i) { return min(i * 32 + lane(), p.value_size - 1); };
    UNROLL for (int i = 0; i < 4; ++i) gates[i] = __ldg(p.norm + column_of(i));
    item.await();

    if (u32 at = thread() * 16; at < sizeof(DeferredUpdates)) {
        copy_async(shared_address(&scratch.deferred) + at,
                   reinterpret_cast<const char*>(&own.deferred(head)) + at, !is_empty);
    }
    commit_copies();
    const float* row = p.projected + size_t(own.first_row) * p.width();
    if (is_last_warp) {
        float inputs[4];
        UNROLL for (int i = 0; i < 4; ++i) inputs[i] = p.gates(row, head)[column_of(i)];
        scratch.factors = p.decay_and_rate(row, head);
        UNROLL for (int i = 0; i < 4; ++i) gates[i] *= inputs[i] * sigmoid(inputs[i]);
    }
    if (part < 3) {
        float input = channel >= 0 ? row[channel] : 0;
        convolved += input * newest_tap;
        scratch.channels[part][within] = convolved * sigmoid(convolved);
        UNROLL for (int age = 1; age < MOST_TAPS; ++age) {
            store_if(channel >= 0 && age < p.taps, own.window(head, age) + thread(),
                     age > 1 ? window[age - 2] : input);
        }
    }
    await_copies<0>();
    sync_workers();
    auto inverse_length = [&](int of) {
        float4 x = reinterpret_cast<const float4*>(scratch.channels[of])[lane()];
        return rsqrtf(sum_lanes(dot(x, x)) + p.length_epsilon);
    };
    if (is_last_warp) scratch.lengths = {inverse_length(0) * rsqrtf(p.key_size), inverse_length(1)};
    int count = scratch.deferred.count;
    ROLLED for (int earlier = 0; earlier < count; ++earlier) {
        const DeferredUpdates& from = scratch.deferred;
        const float4* key = reinterpret_cast<const float4*>(from.keys[earlier]) + lane() % 4;
        float decay = from.decays[earlier], change = from.changes[earlier][thread() / 4];
        UNROLL for (int i = 0; i < 8; ++i)
            matrix[i] = updated(matrix[i], decay, key[4 * i], change);
    }
    sync_workers();

    const float4* query = reinterpret_cast<const float4*>(scratch.channels[0]) + lane() % 4;
    const float4* key = reinterpret_cast<const float4*>(scratch.channels[1]) + lane() % 4;
    float& value = scratch.channels[2][thread() / 4];
    float decay = scratch.factors.x, rate = scratch.factors.y, of_key = scratch.lengths.y;
    float recalled = 0, output = 0;
    UNROLL for (int i = 0; i < 8; ++i) recalled += dot(key[4 * i], matrix[i]);
    float change = rate * (value - decay * of_key * sum_lanes<4>(recalled)) * of_key;
    // This has the key read again, for there are no registers to keep it in.
    __syncwarp();
    UNROLL for (int i = 0; i < 8; ++i) {
        matrix[i] = updated(matrix[i], decay, key[4 * i], change);
        output += dot(query[4 * i], matrix[i]);
    }
    output = sum_lanes<4>(output) * scratch.lengths.x;
    __syncwarp();
    if (lane() % 4 == 0) value = output;
    // A pass has few sequences, and waits for other things than memory.
    bool defers = !item.is_in_pass && !is_empty && count < MOST_DEFERRED;
    DeferredUpdates& deferred = own.deferred(head);
    if (defers) {
        int place = thread() / 4;
        if (lane() % 4 == 0) deferred.changes[count][place] = change;
        if (lane() % 4 == 1) deferred.keys[count][place] = scratch.channels[1][place];
        if (thread() == 0) deferred.decays[count] = decay;
    } else {
        UNROLL for (int i = 0; i < 8; ++i)
            own_matrix[i * WORKERS] = matrix[i];
    }
    if (thread() == 0) deferred.count = defers ? count + 1 : 0;
    sync_workers();

    if (!is_last_warp) return;
    const float* outputs = scratch.channels[2];
    float4 x = reinterpret_cast<const float4*>(outputs)[lane()];
    float gain = p.output_gain(sum_lanes(dot(x, x)));
    float* out = p.output(own.first_row, head);
    UNROLL for (int i = 0; i < 4; ++i) {
        int column = i * 32 + lane();
        item.mailbox.send_if(column < p.value_size, out + column,
                             outputs[column] * gain * gates[i]);
    }
}

}  // namespace steps

// Two blocks share a processor, so that one's state is on its way while the other computes.
ALONE(delta_net, DeltaNet, 2)
