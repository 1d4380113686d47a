// Writes a value of a head's output to `out`, through its gate if GATED.
fn store_output(row: u32, head: u32, place: u32, value: f32) {
    var gate = 1.0;
    if GATED == 1 {
        gate = sigmoid(bitcast<f32>(projected[row * PROJECTED + head * QUERY_SIZE + SIZE + place]));
    }
    out[(row * HEADS + head) * SIZE + place] = value * gate;
}
