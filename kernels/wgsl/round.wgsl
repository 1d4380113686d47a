// Norms rows and rounds them to int8, padded with zeros to whole groups of 128. Each group gets a
// scale, which is that of its whole row if PER_TOKEN. A thread writes four codes.

@group(0) @binding(2) var<storage, read_write> codes: array<u32>;
@group(0) @binding(3) var<storage, read_write> scales: array<f32>;
@group(0) @binding(4) var<storage, read_write> faults: Faults;

const GROUP_THREADS = 32u;

var<workgroup> magnitudes: array<f32, THREADS>;

fn largest_in_group(thread: Thread, own: f32) -> f32 {
    magnitudes[thread.index] = own;
    workgroupBarrier();
    let first = thread.index / GROUP_THREADS * GROUP_THREADS;
    var largest = 0.0;
    for (var other = 0u; other < GROUP_THREADS; other++) {
        largest = max(largest, magnitudes[first + other]);
    }
    return largest;
}

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
    let row = thread.group.y;
    let word = thread.group.x * THREADS + thread.index;
    let weighted = checked_four(row, 4 * word) * four_weights(4 * word);
    var measures: Measures;
    if PER_TOKEN == 1 {
        measures = measure(thread, row);
    } else {
        measures.gain = norm_gain(thread, row);
        measures.largest = largest_in_group(thread, largest_magnitude(weighted));
    }
    let scale = scale_for(measures.largest * measures.gain);

    let groups = (rows.columns + 127) / 128;
    if word < groups * GROUP_THREADS {
        codes[row * groups * GROUP_THREADS + word] = to_codes(weighted * (measures.gain / scale));
        if word % GROUP_THREADS == 0 {
            scales[row * groups + word / GROUP_THREADS] = scale;
        }
    }
}
