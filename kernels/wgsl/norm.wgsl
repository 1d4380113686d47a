// Writes normed rows, each padded with zeros to a multiple of 32.

@group(0) @binding(2) var<storage, read_write> normed: array<vec4f>;
@group(0) @binding(3) var<storage, read_write> faults: Faults;

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
    let row = thread.group.y;
    let four = thread.group.x * THREADS + thread.index;
    let fours = (rows.columns + 31) / 32 * 8;
    let weighted = checked_four(row, 4 * four) * four_weights(4 * four);
    let gain = norm_gain(thread, row);
    if four < fours {
        normed[row * fours + four] = weighted * gain;
    }
}
