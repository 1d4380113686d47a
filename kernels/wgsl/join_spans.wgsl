// Joins what the spans of one query head gave. There are no more spans than threads.

struct Tokens {
    first_row: u32,
    spans: u32,
}

var<immediate> tokens: Tokens;
@group(0) @binding(0) var<storage> partials: array<f32>;
@group(0) @binding(1) var<storage> projected: array<u32>;
@group(0) @binding(2) var<storage, read_write> out: array<f32>;

var<workgroup> shares: array<f32, THREADS>;

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
    let head = thread.group.x;
    let row = tokens.first_row + thread.group.y;
    let first = (thread.group.y * HEADS + head) * tokens.spans * PARTIAL;

    let own = first + min(thread.index, tokens.spans - 1) * PARTIAL + SIZE;
    let own_best = partials[own];
    let own_total = partials[own + 1];
    let best = sum_and_max(thread, 0.0, own_best).y;
    let is_used = thread.index < tokens.spans && own_total != 0.0;
    let share = select(0.0, exp(own_best - best), is_used);
    shares[thread.index] = share;
    let total = sum_and_max(thread, share * own_total, 0.0).x;

    for (var place = thread.index; place < SIZE; place += THREADS) {
        var sum = 0.0;
        for (var span = 0u; span < tokens.spans; span++) {
            sum += shares[span] * partials[first + span * PARTIAL + place];
        }
        store_output(row, head, place, sum / total);
    }
}
