// Small functions of floats that several kernels share.

// Below every score and logit. WGSL has no literal for an infinity.
const LOWEST = -3.4e38f;

fn sigmoid(x: f32) -> f32 {
    // An exponential that overflows has no defined value.
    return 1.0 / (1.0 + exp(min(-x, 87.0)));
}

fn silu(x: f32) -> f32 {
    return x * sigmoid(x);
}

// The eight F16 values of a unit.
fn widen_halves(unit: vec4u) -> mat2x4f {
    return mat2x4f(
        vec4f(unpack2x16float(unit.x), unpack2x16float(unit.y)),
        vec4f(unpack2x16float(unit.z), unpack2x16float(unit.w)),
    );
}

fn largest_magnitude(four: vec4f) -> f32 {
    return max(max(abs(four.x), abs(four.y)), max(abs(four.z), abs(four.w)));
}

// The int8 scale for values of up to this magnitude.
fn scale_for(largest: f32) -> f32 {
    return max(largest, 1e-5) / 127.0;
}

// Four values rounded to int8. Adding 1.5 * 2^23 leaves the nearest integer in a float's low bits,
// which is several times as fast as a conversion.
fn to_codes(four: vec4f) -> u32 {
    let low = bitcast<vec4u>(four + 0x1.8p23f) & vec4u(0xff);
    return low.x | (low.y << 8) | (low.z << 16) | (low.w << 24);
}
