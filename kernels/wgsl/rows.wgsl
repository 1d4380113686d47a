// Rows of activations behind an RMS norm, which there is if NORMED. Several workgroups share a row,
// and each measures all of it for itself, which is quicker than a second dispatch. Rows are
// ALIGNED if they are whole fours.

const THREADS = 256u;

struct Rows {
    columns: u32,
    // How far apart the rows of `values` are.
    stride: u32,
    epsilon: f32,
}

var<immediate> rows: Rows;
@group(0) @binding(0) var<storage> values: array<vec4u>;
@group(0) @binding(1) var<storage> norm_weights: array<vec4f>;

fn word_at(row: u32, column: u32) -> u32 {
    let at = row * rows.stride + min(column, rows.columns - 1);
    return select(0u, values[at / 4][at % 4], column < rows.columns);
}

// The bits of four values from a multiple of four on, and zeros past the end of the row.
fn four_words(row: u32, first: u32) -> vec4u {
    if ALIGNED == 1 {
        let at = row * rows.stride + min(first, rows.columns - 4);
        return select(vec4u(), values[at / 4], first < rows.columns);
    }
    return vec4u(
        word_at(row, first),
        word_at(row, first + 1),
        word_at(row, first + 2),
        word_at(row, first + 3),
    );
}

fn checked_four(row: u32, first: u32) -> vec4f {
    let words = four_words(row, first);
    check_finite(magnitude_bits(words));
    return bitcast<vec4f>(words);
}

// A buffer is padded with zeros to whole fours.
fn four_weights(first: u32) -> vec4f {
    if NORMED == 0 {
        return vec4f(1.0);
    }
    return norm_weights[min(first, rows.columns - 1) / 4];
}

struct Measures {
    // What the norm multiplies a weighted value by.
    gain: f32,
    // The largest magnitude of a weighted value.
    largest: f32,
}

fn measure(thread: Thread, row: u32) -> Measures {
    var squares = 0.0;
    var largest = 0.0;
    // The loads of one iteration are made together, and so cost one wait for memory.
    const LOADS = 8u;
    for (var start = 4 * thread.index; start < rows.columns; start += 4 * LOADS * THREADS) {
        var fours: array<vec4f, LOADS>;
        var weights: array<vec4f, LOADS>;
        for (var load = 0u; load < LOADS; load++) {
            fours[load] = bitcast<vec4f>(four_words(row, start + 4 * load * THREADS));
            weights[load] = four_weights(start + 4 * load * THREADS);
        }
        for (var load = 0u; load < LOADS; load++) {
            squares += dot(fours[load], fours[load]);
            largest = max(largest, largest_magnitude(fours[load] * weights[load]));
        }
    }
    let all = sum_and_max(thread, squares, largest);
    let gain = inverseSqrt(all.x / f32(rows.columns) + rows.epsilon);
    return Measures(select(1.0, gain, NORMED == 1), all.y);
}

fn norm_gain(thread: Thread, row: u32) -> f32 {
    if NORMED == 0 {
        return 1.0;
    }
    return measure(thread, row).gain;
}
