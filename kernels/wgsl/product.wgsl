// A matrix times rows of activations, in any layout. `src/gpu/wgpu/pack.rs` describes the records.
//
// A job is one row of activations, times one expert if ROUTED. A workgroup takes TILES tiles of
// the matrix for JOBS jobs. A tile's threads are 8 lanes by SLICES slices: a lane owns two rows,
// and a slice every SLICES-th segment of their columns. So nothing here depends on the size of a
// subgroup.
//
// The layout's file supplies UNITS, `prepare`, `Record`, `fetch` and `add_record`. The input's file
// supplies bindings 2, 3 and perhaps 6, and `prepare_input`.

const LANES = 8u;
const TILE_THREADS = LANES * SLICES;
const THREADS = TILES * TILE_THREADS;

// What becomes of the products.
const STORE = 0u;
const ADD = 1u;
// A lane's first row gates its second.
const GATE_PAIRS = 2u;
// What is in `out` gates the product.
const GATE_BY_OUT = 3u;

const SILU = 0u;
const CLAMPED_SILU = 1u;
const SQUARED_RELU = 2u;

struct Product {
    segments: u32,
    // The piece of the matrix that is bound, in tiles that are counted over all experts.
    first_tile: u32,
    tiles: u32,
    expert_tiles: u32,
    // Where BITCOS's headers start in `extras`.
    headers: u32,
    first_job: u32,
    last_job: u32,
    jobs_per_row: u32,
    outputs: u32,
    out_stride: u32,
    out_column: u32,
    finish: u32,
    nonlinearity: u32,
    // The factor of a product that is stored or added, or the limit of a clamped gate.
    amount: f32,
    // Of a raw input: the length of its rows, how far apart they are, and its norm's epsilon.
    columns: u32,
    stride: u32,
    epsilon: f32,
}

var<immediate> product: Product;
@group(0) @binding(0) var<storage> units: array<vec4u>;
@group(0) @binding(1) var<storage> extras: array<u32>;
@group(0) @binding(4) var<storage> experts: array<u32>;
@group(0) @binding(5) var<storage, read_write> out: array<f32>;

// What a thread works on.
struct Place {
    tile: u32,
    segment: u32,
    record: u32,
    lane: u32,
}

// For each job, its row of the input, and the sums of the lane's two rows.
var<private> input_rows: array<u32, JOBS>;
var<private> sums: array<vec2f, JOBS>;

var<workgroup> partial_sums: array<vec2f, THREADS * JOBS>;

// One of the UNITS that a record has for the lane's first or second `row`.
fn load_unit(place: Place, row: u32, unit: u32) -> vec4u {
    return units[((place.record * UNITS + unit) * 2 + row) * LANES + place.lane];
}

fn gated(gate: f32, up: f32) -> f32 {
    let limit = product.amount;
    switch product.nonlinearity {
        case CLAMPED_SILU: {
            return silu(min(gate, limit)) * clamp(up, -limit, limit);
        }
        case SQUARED_RELU: {
            return max(gate, 0.0) * max(gate, 0.0) * up;
        }
        default: {
            return silu(gate) * up;
        }
    }
}

fn finish(job: u32, output: u32, value: f32) {
    if output >= product.outputs {
        return;
    }
    let at = job * product.out_stride + product.out_column + output;
    switch product.finish {
        case STORE: {
            out[at] = value * product.amount;
        }
        case ADD: {
            out[at] = fma(value, product.amount, out[at]);
        }
        case GATE_BY_OUT: {
            out[at] = gated(out[at], value);
        }
        default: {
            out[at] = value;
        }
    }
}

fn place_at(tile: u32, segment: u32, lane: u32) -> Place {
    let own = tile - product.first_tile;
    return Place(own, segment, own * product.segments + segment, lane);
}

// Each record is fetched before it is needed: if AHEAD, even before the work on the last one.
fn add_records(thread: Thread, tile: u32) {
    let lane = thread.index % LANES;
    let slice = thread.index % TILE_THREADS / LANES;
    var next = fetch(place_at(tile, min(slice, product.segments - 1), lane));
    prepare(thread.index);
    prepare_input(thread);
    for (var segment = slice; segment < product.segments; segment += SLICES) {
        let record = next;
        let has_more = segment + SLICES < product.segments;
        if AHEAD == 1 && has_more {
            next = fetch(place_at(tile, segment + SLICES, lane));
        }
        add_record(place_at(tile, segment, lane), record);
        if AHEAD == 0 && has_more {
            next = fetch(place_at(tile, segment + SLICES, lane));
        }
    }
}

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
    let first_job = product.first_job + thread.group.x * JOBS;
    var expert_start = 0u;
    if ROUTED == 1 {
        expert_start = experts[first_job] * product.expert_tiles;
    }
    let start = max(expert_start, product.first_tile) + thread.group.y * TILES;
    let end = min(expert_start + product.expert_tiles, product.first_tile + product.tiles);
    if start >= end {
        return;
    }
    for (var job = 0u; job < JOBS; job++) {
        input_rows[job] = min(first_job + job, product.last_job);
        if ROUTED == 1 {
            input_rows[job] /= product.jobs_per_row;
        }
    }
    let own_tile = thread.index / TILE_THREADS;
    let tile = start + own_tile;
    add_records(thread, min(tile, end - 1));
    for (var job = 0u; job < JOBS; job++) {
        partial_sums[job * THREADS + thread.index] = sums[job];
    }
    workgroupBarrier();

    // A slice adds up what its tile has for one job.
    let lane = thread.index % LANES;
    let job = thread.index % TILE_THREADS / LANES;
    if job >= JOBS || first_job + job > product.last_job || tile >= end {
        return;
    }
    var total = vec2f();
    for (var slice = 0u; slice < SLICES; slice++) {
        total += partial_sums[job * THREADS + own_tile * TILE_THREADS + slice * LANES + lane];
    }
    let pair = (tile - expert_start) * LANES + lane;
    if product.finish == GATE_PAIRS {
        finish(first_job + job, pair, gated(total.x, total.y));
    } else {
        finish(first_job + job, 2 * pair, total.x);
        finish(first_job + job, 2 * pair + 1, total.y);
    }
}
