// Norms and gates the output of one head of a delta-net, and puts it in the order of the output
// projection. TILED and TILED_OUTPUT are the two orders.

@group(0) @binding(1) var<storage> outputs: array<f32>;
@group(0) @binding(2) var<storage> norm_weights: array<f32>;
@group(0) @binding(3) var<storage, read_write> mixed: array<f32>;

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
    let head = thread.group.x;
    let row = thread.group.y;
    let key_head = select(head / SHARING, head % KEY_HEADS, TILED == 1);
    let sibling = select(head % SHARING, head / KEY_HEADS, TILED == 1);
    let grouped = key_head * SHARING + sibling;
    let output = select(grouped, sibling * KEY_HEADS + key_head, TILED_OUTPUT == 1);

    let start = row * VALUES + head * VALUE_SIZE;
    var squares = 0.0;
    for (var place = thread.index; place < VALUE_SIZE; place += THREADS) {
        squares += outputs[start + place] * outputs[start + place];
    }
    let gain = inverseSqrt(sum_and_max(thread, squares, 0.0).x / f32(VALUE_SIZE) + tokens.epsilon);
    for (var place = thread.index; place < VALUE_SIZE; place += THREADS) {
        let gate = projected[row * PROJECTED + CHANNELS + head * VALUE_SIZE + place];
        let normed = outputs[start + place] * gain * norm_weights[place];
        mixed[row * VALUES + output * VALUE_SIZE + place] = normed * silu(gate);
    }
}
