// One query head of one token attends to one span of the positions that it sees.
//
// Positions are taken a BLOCK at a time, and PARTS threads score each. The threads then split into
// teams, which share out those positions, and in which a thread sums one unit of their values. A
// thread fetches all its keys and values of a block at once, so that it waits for memory only once.
//
// A token that is ALONE needs no dispatch before this one: it takes its own key and value from
// workgroup memory, and stores them here. If there is one span, no dispatch follows either.

// A power of two, for which a thread has up to eight units of a key.
const PARTS = 1u << (32 - countLeadingZeros((UNITS - 1) / 8));
const BLOCK = THREADS / PARTS;
const KEY_LOADS = (UNITS + PARTS - 1) / PARTS;
const TEAMS = THREADS / UNITS;
const VALUE_LOADS = (BLOCK + TEAMS - 1) / TEAMS;

// The outputs if there is one span, and otherwise what each span gives.
@group(0) @binding(10) var<storage, read_write> out: array<f32>;

var<workgroup> part_scores: array<f32, THREADS>;
var<workgroup> weights: array<f32, BLOCK>;
var<workgroup> team_sums: array<f32, 8 * THREADS>;

var<private> own_keys: array<vec4u, KEY_LOADS>;
var<private> own_values: array<vec4u, VALUE_LOADS>;

// The positions from `first` on. A place past the `last` stands for that one, and gets no weight.
struct Block {
    first: u32,
    last: u32,
}

fn position_at(block: Block, place: u32) -> u32 {
    return min(block.first + place, block.last);
}

fn is_new(position: u32) -> bool {
    return ALONE == 1 && position == tokens.first_position;
}

fn fetch(thread: u32, block: Block, kv_head: u32) {
    for (var i = 0u; i < KEY_LOADS; i++) {
        let unit = min(i * PARTS + thread / BLOCK, UNITS - 1);
        own_keys[i] = keys[key_unit(position_at(block, thread % BLOCK), kv_head, unit)];
    }
    for (var i = 0u; i < VALUE_LOADS; i++) {
        let position = position_at(block, i * TEAMS + thread / UNITS);
        own_values[i] = values[value_unit(position, kv_head, thread % UNITS)];
    }
}

fn score(thread: u32, block: Block) -> f32 {
    let is_own = is_new(position_at(block, thread % BLOCK));
    var sums = vec4f();
    for (var i = 0u; i < KEY_LOADS; i++) {
        let unit = i * PARTS + thread / BLOCK;
        if unit < UNITS {
            let key = widen_halves(select(own_keys[i], new_key[unit], is_own));
            sums += key[0] * query[unit][0] + key[1] * query[unit][1];
        }
    }
    part_scores[thread] = sums.x + sums.y + sums.z + sums.w;
    workgroupBarrier();
    var sum = 0.0;
    for (var part = 0u; part < PARTS; part++) {
        sum += part_scores[part * BLOCK + thread % BLOCK];
    }
    return sum / sqrt(f32(SIZE));
}

fn weighted_values(thread: u32, block: Block) -> mat2x4f {
    var sums = mat2x4f();
    for (var i = 0u; i < VALUE_LOADS; i++) {
        let place = i * TEAMS + thread / UNITS;
        let is_own = is_new(position_at(block, place));
        let value = select(own_values[i], new_value[thread % UNITS], is_own);
        sums += widen_halves(value) * select(0.0, weights[place % BLOCK], place < BLOCK);
    }
    return sums;
}

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
    let head = thread.group.x;
    let token = thread.group.y;
    let span = thread.group.z;
    let row = tokens.first_row + token;
    let kv_head = head / SHARING;
    let seen = tokens.first_position + token + 1;
    let start = seen - min(seen, tokens.window) + span * tokens.span_length;
    let last = min(seen, start + tokens.span_length) - 1;
    fetch(thread.index, Block(start, last), kv_head);
    prepare_heads(thread, row, head);

    var best = LOWEST;
    var total = 0.0;
    var sums = mat2x4f();
    for (var first = start; first <= last; first += BLOCK) {
        let own = score(thread.index, Block(first, last));
        let new_best = max(best, sum_and_max(thread, 0.0, own).y);
        let rescale = select(exp(best - new_best), 0.0, first == start);
        best = new_best;
        if thread.index < BLOCK {
            let weight = select(0.0, exp(own - best), first + thread.index <= last);
            total = total * rescale + weight;
            weights[thread.index] = weight;
        }
        workgroupBarrier();
        sums = sums * rescale + weighted_values(thread.index, Block(first, last));
        if first + BLOCK <= last {
            fetch(thread.index, Block(first + BLOCK, last), kv_head);
        }
    }

    for (var place = 0u; place < 4; place++) {
        team_sums[8 * thread.index + place] = sums[0][place];
        team_sums[8 * thread.index + 4 + place] = sums[1][place];
    }
    total = sum_and_max(thread, total, 0.0).x;
    let partial = ((token * HEADS + head) * tokens.spans + span) * PARTIAL;
    for (var place = thread.index; place < SIZE; place += THREADS) {
        var sum = 0.0;
        for (var other = 0u; other < TEAMS; other++) {
            sum += team_sums[8 * UNITS * other + place];
        }
        if tokens.spans == 1 {
            store_output(row, head, place, sum / total);
        } else {
            out[partial + place] = sum;
        }
    }
    if tokens.spans > 1 && thread.index == 0 {
        out[partial + SIZE] = best;
        out[partial + SIZE + 1] = total;
    }
    if ALONE == 1 && span == 0 && head % SHARING == 0 {
        extend_cache(thread.index, tokens.first_position, kv_head);
    }
}
