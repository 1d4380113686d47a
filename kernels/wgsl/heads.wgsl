// Gives a query head of one token, and the key and the value that go with it, their biases, norms
// and rotation. The three are worked on side by side, as the parts of a `vec3f`.

struct Tokens {
    first_row: u32,
    first_position: u32,
    count: u32,
    // The pairs of a head that rope rotates, and whether each is of neighbours.
    pairs: u32,
    pairs_are_adjacent: u32,
    epsilon: f32,
    layer: u32,
    window: u32,
    spans: u32,
    span_length: u32,
}

var<immediate> tokens: Tokens;
@group(0) @binding(0) var<storage> projected: array<u32>;
// The sine and cosine for each pair of each row. A GPU's own are too coarse for large angles.
@group(0) @binding(1) var<storage> sin_cos: array<vec2f>;
@group(0) @binding(2) var<storage> query_biases: array<f32>;
@group(0) @binding(3) var<storage> key_biases: array<f32>;
@group(0) @binding(4) var<storage> value_biases: array<f32>;
@group(0) @binding(5) var<storage> query_norm: array<f32>;
@group(0) @binding(6) var<storage> key_norm: array<f32>;
@group(0) @binding(7) var<storage, read_write> keys: array<vec4u>;
@group(0) @binding(8) var<storage, read_write> values: array<vec4u>;
@group(0) @binding(9) var<storage, read_write> faults: Faults;

var<workgroup> heads: array<vec3f, 8 * UNITS>;
// What `prepare_heads` leaves.
var<workgroup> query: array<mat2x4f, UNITS>;
var<workgroup> new_key: array<vec4u, UNITS>;
var<workgroup> new_value: array<vec4u, UNITS>;

// The nearest finite F16 to each value. How `pack2x16float` rounds is left to the driver.
fn to_halves(four: vec4f) -> vec2u {
    const SMALLEST_NORMAL = 0x38800000u;
    const OVERFLOWS = 0x477ff000u; // 65520
    const EXPONENT_SHIFT = (127u - 15u) << 23;
    let bits = bitcast<vec4u>(abs(four));
    let is_odd = (bits >> vec4u(13)) & vec4u(1);
    let normal = min((bits - EXPONENT_SHIFT + 0xfff + is_odd) >> vec4u(13), vec4u(0x7bff));
    let subnormal = vec4u(round(min(abs(four), vec4f(1.0)) * 0x1p24f));
    let signs = (bitcast<vec4u>(four) >> vec4u(16)) & vec4u(0x8000);
    let halves = signs | select(normal, subnormal, bits < vec4u(SMALLEST_NORMAL));
    if any(bits >= vec4u(OVERFLOWS)) {
        atomicMax(&faults.cache_overflow, ~tokens.layer);
    }
    return halves.xz | (halves.yw << vec2u(16));
}

fn load_heads(row: u32, head: u32, place: u32) -> vec3f {
    let key_place = head / SHARING * SIZE + place;
    let key_at = row * PROJECTED + HEADS * QUERY_SIZE + key_place;
    let query_at = row * PROJECTED + head * QUERY_SIZE + place;
    let words = vec3u(projected[query_at], projected[key_at], projected[key_at + KV_HEADS * SIZE]);
    check_finite(magnitude_bits(words.xyzz));
    let own = bitcast<vec3f>(words);
    if BIASED == 0 {
        return own;
    }
    let query_bias = query_biases[head * SIZE + place];
    return own + vec3f(query_bias, key_biases[key_place], value_biases[key_place]);
}

fn rotate_pair(pair: u32, sine: f32, cosine: f32) {
    let is_adjacent = tokens.pairs_are_adjacent == 1;
    let first = select(pair, 2 * pair, is_adjacent);
    let second = select(pair + tokens.pairs, 2 * pair + 1, is_adjacent);
    let x = heads[first];
    let y = heads[second];
    heads[first] = vec3f(x.xy * cosine - y.xy * sine, x.z);
    heads[second] = vec3f(x.xy * sine + y.xy * cosine, y.z);
}

// Four values of the query, of the key and of the value.
fn fours_at(first: u32, gains: vec2f) -> mat3x4f {
    let own = transpose(mat4x3f(heads[first], heads[first + 1], heads[first + 2], heads[first + 3]));
    return mat3x4f(own[0] * gains.x, own[1] * gains.y, own[2]);
}

fn prepare_heads(thread: Thread, row: u32, head: u32) {
    // A head has no more pairs than there are threads.
    let angle = sin_cos[row * tokens.pairs + select(0, thread.index, thread.index < tokens.pairs)];
    var squares = vec2f();
    for (var place = thread.index; place < 8 * UNITS; place += THREADS) {
        var own = vec3f();
        if place < SIZE {
            own = load_heads(row, head, place);
            squares += own.xy * own.xy;
            if NORMED == 1 {
                own *= vec3f(query_norm[place], key_norm[place], 1.0);
            }
        }
        heads[place] = own;
    }
    workgroupBarrier();
    if thread.index < tokens.pairs {
        rotate_pair(thread.index, angle.x, angle.y);
    }
    // A norm's gain is the same for a whole head, so it may follow the rotation.
    var gains = vec2f(1.0);
    if NORMED == 1 {
        squares.x = sum_and_max(thread, squares.x, 0.0).x;
        squares.y = sum_and_max(thread, squares.y, 0.0).x;
        gains = inverseSqrt(squares / f32(SIZE) + tokens.epsilon);
    } else {
        workgroupBarrier();
    }
    if thread.index < UNITS {
        let low = fours_at(8 * thread.index, gains);
        let high = fours_at(8 * thread.index + 4, gains);
        query[thread.index] = mat2x4f(low[0], high[0]);
        new_key[thread.index] = vec4u(to_halves(low[1]), to_halves(high[1]));
        new_value[thread.index] = vec4u(to_halves(low[2]), to_halves(high[2]));
    }
    workgroupBarrier();
}

fn extend_cache(thread: u32, position: u32, kv_head: u32) {
    if thread < UNITS {
        keys[key_unit(position, kv_head, thread)] = new_key[thread];
        values[value_unit(position, kv_head, thread)] = new_value[thread];
    }
}
