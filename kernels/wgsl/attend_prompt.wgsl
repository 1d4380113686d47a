// Many queries that share a key head attend together, so that each key and value is fetched and
// widened once for four of them. Their keys and values are in the cache already.
//
// A workgroup's queries are neighbours in the order of tokens and then of heads. A team of threads
// has four, which are the parts of its vectors. Positions are taken a BLOCK at a time. A thread
// scores two of them, and then sums one unit of the values of every PHASES-th.

const TEAM = 32u;
const TEAMS = THREADS / TEAM;
const BLOCK = 2 * TEAM;
const PHASES = TEAM / UNITS;
// The loads that a thread makes together, so that they cost one wait for memory.
const LOADS = 8u;

@group(0) @binding(10) var<storage, read_write> out: array<f32>;

// For each team and each place in a head, its queries. At the end, their outputs.
var<workgroup> places: array<array<vec4f, 8 * UNITS>, TEAMS>;
var<workgroup> weights: array<array<vec4f, BLOCK>, TEAMS>;
var<workgroup> of_threads: array<array<vec4f, TEAM>, TEAMS>;

var<private> team: u32;
var<private> member: u32;

// A value of a query, with its bias.
fn query_value(row: u32, head: u32, place: u32) -> f32 {
    let word = projected[row * PROJECTED + head * QUERY_SIZE + place];
    check_finite(magnitude_bits(vec4u(word)));
    if BIASED == 0 {
        return bitcast<f32>(word);
    }
    return bitcast<f32>(word) + query_biases[head * SIZE + place];
}

fn norm_weight(place: u32) -> f32 {
    if NORMED == 0 {
        return 1.0;
    }
    return query_norm[place];
}

// That value with its norm's weight and its rotation, and its square before those.
fn rotated_query_value(row: u32, head: u32, place: u32) -> vec2f {
    let own = query_value(row, head, place);
    let is_adjacent = tokens.pairs_are_adjacent == 1;
    let is_rotated = place < 2 * tokens.pairs;
    let is_second = select(place >= tokens.pairs, place % 2 == 1, is_adjacent);
    let distance = select(0, select(tokens.pairs, 1, is_adjacent), is_rotated);
    let partner = select(place + distance, place - distance, is_second);
    let pair = select(min(place, partner), place / 2, is_adjacent);
    let angle = sin_cos[select(0, row * tokens.pairs + pair, is_rotated)];
    let x = own * norm_weight(place);
    let y = query_value(row, head, partner) * norm_weight(partner);
    let rotated = x * angle.y + select(-y, y, is_second) * angle.x;
    return vec2f(select(x, rotated, is_rotated), own * own);
}

fn combine(a: vec4f, b: vec4f, is_sum: bool) -> vec4f {
    return select(max(a, b), a + b, is_sum);
}

// The sum or the largest of the team's values. It overwrites `weights`.
fn of_team(own: vec4f, is_sum: bool) -> vec4f {
    const PARTS = 8u;
    of_threads[team][member] = own;
    workgroupBarrier();
    var part = of_threads[team][member % PARTS];
    for (var i = 1u; i < TEAM / PARTS; i++) {
        part = combine(part, of_threads[team][i * PARTS + member % PARTS], is_sum);
    }
    weights[team][member] = part;
    workgroupBarrier();
    var all = weights[team][0];
    for (var other = 1u; other < PARTS; other++) {
        all = combine(all, weights[team][other], is_sum);
    }
    workgroupBarrier();
    return all;
}

// Fills `places`, and gives what the queries' scores must be multiplied by.
fn prepare_queries(rows: vec4u, query_heads: vec4u) -> vec4f {
    var squares = vec4f();
    for (var i = 0u; i < (8 * UNITS + TEAM - 1) / TEAM; i++) {
        let place = i * TEAM + member;
        let inside = min(place, SIZE - 1);
        let own = transpose(mat4x2f(
            rotated_query_value(rows.x, query_heads.x, inside),
            rotated_query_value(rows.y, query_heads.y, inside),
            rotated_query_value(rows.z, query_heads.z, inside),
            rotated_query_value(rows.w, query_heads.w, inside),
        ));
        squares += select(vec4f(), own[1], place < SIZE);
        if place < 8 * UNITS {
            places[team][place] = select(vec4f(), own[0], place < SIZE);
        }
    }
    let gains = inverseSqrt(of_team(squares, true) / f32(SIZE) + tokens.epsilon);
    return select(vec4f(1.0), gains, NORMED == 1) / sqrt(f32(SIZE));
}

// Adds one unit to the products of the team's queries with two keys.
fn score_unit(before: mat2x4f, unit: u32, first: mat2x4f, second: mat2x4f) -> mat2x4f {
    var sums = before;
    for (var i = 0u; i < 8; i++) {
        let queries = places[team][8 * unit + i];
        sums[0] += queries * first[i / 4][i % 4];
        sums[1] += queries * second[i / 4][i % 4];
    }
    return sums;
}

// The products of the team's queries with the keys at two positions.
fn score(positions: vec2u, kv_head: u32) -> mat2x4f {
    var sums = mat2x4f();
    for (var start = 0u; start < UNITS; start += LOADS / 2) {
        var fetched: array<vec4u, LOADS>;
        for (var load = 0u; load < LOADS; load++) {
            let unit = min(start + load / 2, UNITS - 1);
            fetched[load] = keys[key_unit(positions[load % 2], kv_head, unit)];
        }
        for (var load = 0u; load < LOADS; load += 2) {
            let unit = start + load / 2;
            if UNITS % (LOADS / 2) == 0 || unit < UNITS {
                let second = widen_halves(fetched[load + 1]);
                sums = score_unit(sums, unit, widen_halves(fetched[load]), second);
            }
        }
    }
    return sums;
}

// For each value of the thread's unit, the weighted sums so far.
var<private> sums: array<vec4f, 8>;

fn add_value(value: mat2x4f, weight: vec4f) {
    for (var i = 0u; i < 8; i++) {
        sums[i] += weight * value[i / 4][i % 4];
    }
}

fn add_values(first: u32, last: u32, kv_head: u32) {
    for (var start = member / UNITS; start < BLOCK; start += LOADS * PHASES) {
        var fetched: array<vec4u, LOADS>;
        for (var load = 0u; load < LOADS; load++) {
            let position = min(first + start + load * PHASES, last);
            fetched[load] = values[value_unit(position, kv_head, member % UNITS)];
        }
        for (var load = 0u; load < LOADS; load++) {
            let place = start + load * PHASES;
            let weight = select(vec4f(), weights[team][place % BLOCK], place < BLOCK);
            add_value(widen_halves(fetched[load]), weight);
        }
    }
}

// Leaves the sums of all phases in `places`.
fn join_phases() {
    for (var phase = 0u; phase < PHASES; phase++) {
        if member / UNITS == phase {
            for (var i = 0u; i < 8; i++) {
                let at = member % UNITS * 8 + i;
                places[team][at] = select(places[team][at], vec4f(), phase == 0) + sums[i];
            }
        }
        workgroupBarrier();
    }
}

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
    team = thread.index / TEAM;
    member = thread.index % TEAM;
    let kv_head = thread.group.x;
    // Those past the last stand for that one, and are not stored.
    let count = tokens.count * SHARING;
    let first_query = thread.group.y * 4 * TEAMS;
    let wanted = first_query + 4 * team + vec4u(0, 1, 2, 3);
    let queries = min(wanted, vec4u(count - 1));
    let rows = tokens.first_row + queries / SHARING;
    let query_heads = kv_head * SHARING + queries % SHARING;
    let factors = prepare_queries(rows, query_heads);

    let own_positions = tokens.first_position + queries / SHARING;
    let first_seen = tokens.first_position + first_query / SHARING + 1;
    let last = tokens.first_position + (min(first_query + 4 * TEAMS, count) - 1) / SHARING;
    var best = vec4f(LOWEST);
    var totals = vec4f();
    for (var first = first_seen - min(first_seen, tokens.window); first <= last; first += BLOCK) {
        let positions = first + member + vec2u(0, TEAM);
        let products = score(min(positions, vec2u(last)), kv_head);
        var is_seen: array<vec4<bool>, 2>;
        var scores: mat2x4f;
        for (var i = 0u; i < 2; i++) {
            let position = vec4u(positions[i]);
            is_seen[i] = (position <= own_positions) & (own_positions - position < vec4u(tokens.window));
            scores[i] = select(vec4f(LOWEST), products[i] * factors, is_seen[i]);
        }
        let new_best = max(best, of_team(max(scores[0], scores[1]), false));
        let rescale = select(exp(best - new_best), vec4f(), best == vec4f(LOWEST));
        best = new_best;
        totals *= rescale;
        for (var i = 0u; i < 2; i++) {
            let weight = select(vec4f(), exp(scores[i] - best), is_seen[i]);
            weights[team][i * TEAM + member] = weight;
            totals += weight;
        }
        for (var i = 0u; i < 8; i++) {
            sums[i] *= rescale;
        }
        workgroupBarrier();
        add_values(first, last, kv_head);
    }

    totals = of_team(totals, true);
    join_phases();
    for (var place = member; place < SIZE; place += TEAM) {
        let means = places[team][place] / totals;
        for (var i = 0u; i < 4; i++) {
            if wanted[i] < count {
                store_output(rows[i], query_heads[i], place, means[i]);
            }
        }
    }
}
