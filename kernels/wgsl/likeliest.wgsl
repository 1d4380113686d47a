// Finds the first of the largest logits in a range of one row. The host picks among the ranges.

const THREADS = 256u;

struct Sizes {
    vocabulary: u32,
    ranges: u32,
}

struct Candidate {
    logit: f32,
    token: u32,
    // Whether every logit of the range is a number.
    is_finite: u32,
}

var<immediate> sizes: Sizes;
@group(0) @binding(0) var<storage> logits: array<u32>;
@group(0) @binding(1) var<storage, read_write> candidates: array<Candidate>;

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
    const EXPONENT = 0x7f800000u;
    let row = thread.group.y;
    let first = thread.group.x * PER_WORKGROUP + thread.index;
    var own_logit = LOWEST;
    var own_token = 0u;
    var faults = 0.0;
    for (var i = 0u; i < PER_WORKGROUP / THREADS; i++) {
        let token = min(first + i * THREADS, sizes.vocabulary - 1);
        let bits = logits[row * sizes.vocabulary + token];
        faults += f32((bits & EXPONENT) == EXPONENT);
        own_token = select(own_token, token, bitcast<f32>(bits) > own_logit);
        own_logit = max(own_logit, bitcast<f32>(bits));
    }
    let all = sum_and_max(thread, faults, own_logit);
    // Token ids are below 2^24, and so exact as floats.
    let claim = select(LOWEST, -f32(own_token), own_logit == all.y);
    let token = u32(-sum_and_max(thread, 0.0, claim).y);
    if thread.index == 0 {
        candidates[row * sizes.ranges + thread.group.x] = Candidate(all.y, token, u32(all.x == 0));
    }
}
