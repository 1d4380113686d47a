// Takes tokens through a strip of the columns of one head's matrix, which stays in registers.
// PARTS threads share a column, and each has every PARTS-th of its entries.

const STRIP = 32u;
const PARTS = THREADS / STRIP;
const ENTRIES = (KEY_SIZE + PARTS - 1) / PARTS;
const STRIPS = (VALUE_SIZE + STRIP - 1) / STRIP;

@group(0) @binding(1) var<storage> convolved: array<f32>;
@group(0) @binding(2) var<storage> decay_biases: array<f32>;
@group(0) @binding(3) var<storage> decay_factors: array<f32>;
@group(0) @binding(4) var<storage, read_write> matrices: array<f32>;
@group(0) @binding(5) var<storage, read_write> outputs: array<f32>;

// Each thread's part of the query's squares, of the key's, and of the column times the key.
var<workgroup> key_sums: array<vec3f, THREADS>;
var<workgroup> output_sums: array<f32, THREADS>;

// A GPU's logarithm has an absolute error near 1, which would swamp a small result. So this sums
// ln(1 + y) as 2 atanh(t) for t = y / (2 + y), which is at most a third.
fn softplus(x: f32) -> f32 {
    let y = exp(-abs(x));
    let t = y / (2.0 + y);
    var series = 0.0;
    for (var term = 7; term >= 0; term--) {
        series = series * t * t + 1.0 / f32(2 * term + 1);
    }
    return max(x, 0.0) + 2.0 * t * series;
}

// A value of the query or key head that starts at `start`, or zero past its end.
fn key_value(start: u32, place: u32) -> f32 {
    return select(0.0, convolved[start + min(place, KEY_SIZE - 1)], place < KEY_SIZE);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) group: vec3u) {
    let head = group.y;
    let key_head = select(head / SHARING, head % KEY_HEADS, TILED == 1);
    let part = thread / STRIP;
    let column = group.x * STRIP + thread % STRIP;
    let value_place = head * VALUE_SIZE + min(column, VALUE_SIZE - 1);
    let stored = (head * STRIPS + group.x) * ENTRIES * THREADS + thread;

    var entries: array<f32, ENTRIES>;
    if tokens.are_first == 0 {
        for (var i = 0u; i < ENTRIES; i++) {
            entries[i] = matrices[stored + i * THREADS];
        }
    }
    for (var row = tokens.first_row; row < tokens.first_row + tokens.count; row++) {
        let query_start = row * CHANNELS + key_head * KEY_SIZE;
        let key_start = query_start + KEYS;
        let value = convolved[row * CHANNELS + 2 * KEYS + value_place];
        let rate = sigmoid(projected[row * PROJECTED + RATES + head]);
        let biased = projected[row * PROJECTED + DECAYS + head] + decay_biases[head];
        let decay = exp(decay_factors[head] * softplus(biased));

        var sums = vec3f();
        for (var i = 0u; i < ENTRIES; i++) {
            let query = key_value(query_start, i * PARTS + part);
            let key = key_value(key_start, i * PARTS + part);
            entries[i] *= decay;
            sums += vec3f(query * query, key * key, entries[i] * key);
        }
        key_sums[thread] = sums;
        workgroupBarrier();
        sums = vec3f();
        for (var other = 0u; other < PARTS; other++) {
            sums += key_sums[other * STRIP + thread % STRIP];
        }
        let query_gain = inverseSqrt(sums.x + tokens.epsilon) / sqrt(f32(KEY_SIZE));
        let key_gain = inverseSqrt(sums.y + tokens.epsilon);
        let change = key_gain * rate * (value - key_gain * sums.z);

        var output = 0.0;
        for (var i = 0u; i < ENTRIES; i++) {
            entries[i] += key_value(key_start, i * PARTS + part) * change;
            output += entries[i] * key_value(query_start, i * PARTS + part);
        }
        output_sums[thread] = output;
        workgroupBarrier();
        if part == 0 && column < VALUE_SIZE {
            for (var other = 1u; other < PARTS; other++) {
                output += output_sums[other * STRIP + thread];
            }
            outputs[row * VALUES + value_place] = output * query_gain;
        }
    }
    for (var i = 0u; i < ENTRIES; i++) {
        matrices[stored + i * THREADS] = entries[i];
    }
}
