// An input of floats, which each workgroup of one job norms and rounds for itself, as `round.wgsl`
// would. That is quicker than a dispatch, and is done while the first weights are on their way.
//
// The slices of all tiles round up to ROUNDED_SEGMENTS segments each. A lane takes four columns
// from each quarter of a segment, so that neighbours read neighbours.

@group(0) @binding(2) var<storage> values: array<vec4u>;
@group(0) @binding(3) var<storage> norm_weights: array<vec4f>;
@group(0) @binding(6) var<storage, read_write> faults: Faults;

const ALL_SLICES = TILES * SLICES;
// One unit more than a segment needs puts neighbouring slices on different banks.
const CODE_STRIDE = LANES + 1;

var<workgroup> magnitudes: array<f32, ROUNDED_SEGMENTS * THREADS>;
var<workgroup> codes: array<vec4u, ROUNDED_SEGMENTS * ALL_SLICES * CODE_STRIDE>;
var<workgroup> code_scales: array<f32, ROUNDED_SEGMENTS * ALL_SLICES>;

// What each lane has rounded of the segment in hand.
var<private> opened: array<vec4u, LANES>;

fn prepare_input(thread: Thread) {
    let lane = thread.index % LANES;
    let slice = thread.index / LANES;
    let fours = product.columns / 4;
    var weighted: array<mat4x4f, ROUNDED_SEGMENTS>;
    var squares = 0.0;
    var largest = 0.0;
    var largest_bits = 0u;
    for (var i = 0u; i < ROUNDED_SEGMENTS; i++) {
        var magnitude = 0.0;
        for (var quarter = 0u; quarter < 4; quarter++) {
            let wanted = ((i * ALL_SLICES + slice) * 4 + quarter) * LANES + lane;
            let at = min(wanted, fours - 1);
            let row_start = input_rows[0] * (product.stride / 4);
            let words = select(vec4u(), values[row_start + at], wanted < fours);
            largest_bits = max(largest_bits, magnitude_bits(words));
            var four = bitcast<vec4f>(words);
            if NORMED == 1 {
                squares += dot(four, four);
                four *= norm_weights[at];
            }
            weighted[i][quarter] = four;
            magnitude = max(magnitude, largest_magnitude(four));
        }
        magnitudes[i * THREADS + thread.index] = magnitude;
        largest = max(largest, magnitude);
    }
    check_finite(largest_bits);

    var gain = 1.0;
    if NORMED == 1 || PER_TOKEN == 1 {
        let all = sum_and_max(thread, squares, largest);
        largest = all.y;
        if NORMED == 1 {
            gain = inverseSqrt(all.x / f32(product.columns) + product.epsilon);
        }
    } else {
        workgroupBarrier();
    }

    for (var i = 0u; i < ROUNDED_SEGMENTS; i++) {
        let segment = i * ALL_SLICES + slice;
        if PER_TOKEN == 0 {
            largest = 0.0;
            for (var other = 0u; other < LANES; other++) {
                largest = max(largest, magnitudes[segment * LANES + other]);
            }
        }
        let scale = scale_for(largest * gain);
        let own = weighted[i] * (gain / scale);
        codes[segment * CODE_STRIDE + lane] =
            vec4u(to_codes(own[0]), to_codes(own[1]), to_codes(own[2]), to_codes(own[3]));
        if lane == 0 {
            code_scales[segment] = scale;
        }
    }
    workgroupBarrier();
}

fn open_input(segment: u32) {
    for (var lane = 0u; lane < LANES; lane++) {
        opened[lane] = codes[segment * CODE_STRIDE + lane];
    }
}

fn input_quarter(job: u32, segment: u32, quarter: u32) -> array<vec4u, 2> {
    return array(
        vec4u(opened[0][quarter], opened[1][quarter], opened[2][quarter], opened[3][quarter]),
        vec4u(opened[4][quarter], opened[5][quarter], opened[6][quarter], opened[7][quarter]),
    );
}

fn input_scale(job: u32, segment: u32, part: u32, parts: u32) -> f32 {
    return code_scales[segment];
}
