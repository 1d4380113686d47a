// A ternary matrix without experts or padded groups times a batch of rows.
//
// A workgroup takes TILES tiles for JOBS jobs, and each of its SLICES every SLICES-th segment. A
// thread has a lane of two tiles, so that a code serves four rows. A slice's threads fetch its
// codes together, a segment ahead, into workgroup memory.

const SLICE_THREADS = LANES * TILES / 2;
const THREADS = SLICE_THREADS * SLICES;

// The pieces of codes that a thread fetches for a segment.
const PIECES = (8 * JOBS + SLICE_THREADS - 1) / SLICE_THREADS;

// What a thread fetches for a segment.
struct Fetched {
    records: array<Record, 2>,
    codes: array<vec4u, PIECES>,
    scale: f32,
}

// By slice and job.
var<workgroup> staged_codes: array<array<Step, JOBS * 4>, SLICES>;
var<workgroup> staged_scales: array<array<f32, JOBS>, SLICES>;
var<workgroup> partial_sums: array<vec2f, THREADS * JOBS>;

// For each job, the sums of the thread's four rows: those of this segment, and those of all so far.
var<private> segment_dots: array<vec4i, JOBS>;
var<private> totals: array<vec4f, JOBS>;

fn add_dots(start: i32, weights: Step, codes: Step) -> i32 {
    let a = weights[0];
    let b = weights[1];
    return start + dot4I8Packed(a.x, codes[0].x) + dot4I8Packed(a.y, codes[0].y)
        + dot4I8Packed(a.z, codes[0].z) + dot4I8Packed(a.w, codes[0].w)
        + dot4I8Packed(b.x, codes[1].x) + dot4I8Packed(b.y, codes[1].y)
        + dot4I8Packed(b.z, codes[1].z) + dot4I8Packed(b.w, codes[1].w);
}

fn add_four_rows(a: ptr<function, Reader>, b: ptr<function, Reader>, slice: u32, step: u32) {
    let rows = array(take(a, 0, step), take(a, 1, step), take(b, 0, step), take(b, 1, step));
    for (var job = 0u; job < JOBS; job++) {
        let codes = staged_codes[slice][job * 4 + step];
        let before = segment_dots[job];
        segment_dots[job] = vec4i(
            add_dots(before.x, rows[0], codes),
            add_dots(before.y, rows[1], codes),
            add_dots(before.z, rows[2], codes),
            add_dots(before.w, rows[3], codes),
        );
    }
}

fn add_segment(records: array<Record, 2>, slice: u32, lane: u32) {
    var first = open(records[0].weights, lane);
    var second = open(records[1].weights, lane);
    add_four_rows(&first, &second, slice, 0);
    add_four_rows(&first, &second, slice, 1);
    add_four_rows(&first, &second, slice, 2);
    add_four_rows(&first, &second, slice, 3);
    let scales = vec4f(row_scales(records[0].scales), row_scales(records[1].scales)) * TRIT_UNIT;
    for (var job = 0u; job < JOBS; job++) {
        let factors = scales * staged_scales[slice][job];
        totals[job] = fma(vec4f(segment_dots[job]), factors, totals[job]);
        segment_dots[job] = vec4i();
    }
}

// `own` is the thread's number in its slice.
fn fetch_segment(first_job: u32, tiles: vec2u, wanted: u32, own: u32) -> Fetched {
    let segment = min(wanted, product.segments - 1);
    var fetched: Fetched;
    fetched.records[0] = fetch(place_at(tiles.x, segment, own % LANES));
    fetched.records[1] = fetch(place_at(tiles.y, segment, own % LANES));
    for (var i = 0u; i < PIECES; i++) {
        let row = min(first_job + (i * SLICE_THREADS + own) / 8, product.last_job);
        fetched.codes[i] = inputs[(row * product.segments + segment) * 8 + own % 8];
    }
    let scaled_row = min(first_job + own, product.last_job);
    fetched.scale = input_scales[scaled_row * product.segments + segment];
    return fetched;
}

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
    let first_job = product.first_job + thread.group.x * JOBS;
    let lane = thread.index % LANES;
    let own = thread.index % SLICE_THREADS;
    let slice = thread.index / SLICE_THREADS;
    let tile = product.first_tile + thread.group.y * TILES + own / LANES * 2;
    let end = product.first_tile + product.tiles;
    prepare(thread.index);
    let tiles = min(vec2u(tile, tile + 1), vec2u(end - 1));
    var next = fetch_segment(first_job, tiles, slice, own);
    for (var first = 0u; first < product.segments; first += SLICES) {
        workgroupBarrier();
        for (var i = 0u; i < PIECES; i++) {
            let piece = i * SLICE_THREADS + own;
            if piece < 8 * JOBS {
                staged_codes[slice][piece / 2][piece % 2] = next.codes[i];
            }
        }
        if own < JOBS {
            // A slice that is past the last segment takes that again, for nothing.
            let is_there = first + slice < product.segments;
            staged_scales[slice][own] = select(0.0, next.scale, is_there);
        }
        workgroupBarrier();
        let records = next.records;
        next = fetch_segment(first_job, tiles, first + SLICES + slice, own);
        add_segment(records, slice, lane);
    }

    // Each slice adds up what all have for some of the jobs, a tile at a time.
    for (var half = 0u; half < 2; half++) {
        workgroupBarrier();
        for (var job = 0u; job < JOBS; job++) {
            let pair = select(totals[job].xy, totals[job].zw, half == 1);
            partial_sums[job * THREADS + thread.index] = pair;
        }
        workgroupBarrier();
        for (var job = slice; job < JOBS; job += SLICES) {
            var total = vec2f();
            for (var other = 0u; other < SLICES; other++) {
                total += partial_sums[job * THREADS + other * SLICE_THREADS + own];
            }
            if first_job + job <= product.last_job && tile + half < end {
                finish_pair(first_job + job, (tile + half) * LANES + lane, total);
            }
        }
    }
}
