// How a kernel tells the host that a pass has failed. The kernel's own file binds `faults`.
//
// WGSL lets a compiler assume that no float is NaN or infinite, and Metal's does, so such a value
// may vanish in any arithmetic. Activations are therefore loaded as integers and tested as such.

struct Faults {
    // Not zero once an activation was NaN, infinite, or so large that a norm would overflow.
    non_finite: atomic<u32>,
    // The complement of the first layer with a value that F16 cannot hold, or else zero.
    cache_overflow: atomic<u32>,
}

// The bits of the largest magnitude among four floats. NaNs and infinities come out on top.
fn magnitude_bits(words: vec4u) -> u32 {
    let bits = words & vec4u(0x7fffffff);
    return max(max(bits.x, bits.y), max(bits.z, bits.w));
}

fn check_finite(magnitude: u32) {
    // This is 2^56. The squares of a row of 65,536 smaller values have a finite sum.
    const TOO_LARGE = 0x5b800000u;
    if magnitude >= TOO_LARGE {
        atomicStore(&faults.non_finite, 1u);
    }
}
