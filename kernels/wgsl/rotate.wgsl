// Norms rows, and applies the signed Hadamard rotation. A workgroup takes one BLOCK.

@group(0) @binding(2) var<storage> signs: array<f32>;
@group(0) @binding(3) var<storage, read_write> rotated: array<f32>;
@group(0) @binding(4) var<storage, read_write> faults: Faults;

var<workgroup> block: array<f32, BLOCK>;

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
    let row = thread.group.y;
    let first = thread.group.x * BLOCK;
    for (var place = thread.index; place < BLOCK; place += THREADS) {
        let column = first + place;
        let word = word_at(row, column);
        check_finite(magnitude_bits(vec4u(word)));
        block[place] = bitcast<f32>(word) * four_weights(column)[column % 4] * signs[column];
    }
    let factor = norm_gain(thread, row) / sqrt(f32(BLOCK));
    workgroupBarrier();
    for (var gap = 1u; gap < BLOCK; gap *= 2) {
        for (var pair = thread.index; pair < BLOCK / 2; pair += THREADS) {
            let at = 2 * pair - (pair & (gap - 1));
            let low = block[at];
            let high = block[at + gap];
            block[at] = low + high;
            block[at + gap] = low - high;
        }
        workgroupBarrier();
    }
    for (var place = thread.index; place < BLOCK; place += THREADS) {
        rotated[row * rows.columns + first + place] = block[place] * factor;
    }
}
