// Reads memory and does next to nothing with it, or if FILL writes the noise that is to be read.

const THREADS = 256u;

@group(0) @binding(0) var<storage, read_write> memory: array<vec4u>;

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) group: vec3u) {
    let first = group.x * PER_WORKGROUP + thread;
    var folded = vec4u();
    for (var i = 0u; i < PER_WORKGROUP / THREADS; i++) {
        let at = first + i * THREADS;
        if FILL == 1 {
            memory[at] = (4 * at + vec4u(0, 1, 2, 3)) * 0x9e3779b1;
        } else {
            folded ^= memory[at];
        }
    }
    // The compiler cannot know that this never happens, and so has to make every load.
    if all(folded == vec4u(1, 2, 3, 4)) {
        memory[first] = folded;
    }
}
