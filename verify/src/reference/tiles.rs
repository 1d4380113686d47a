//! Products of f32 activations with f32 weights, a few rows at a time.

use tritpack_ternary::simd::{self, Level};

use super::tables::{LANES, Line};

/// The columns that are taken at a time. Their inputs take 16 kB, and so stay in the L1 cache.
const COLUMN_STEP: usize = 256;
/// The most rows that [`tile`] takes. The weights must have a multiple of so many.
pub(super) const TALLEST: usize = 8;

/// The product of each row of `weights` with some tokens, of which `inputs` has a line for each
/// column.
pub(super) fn times(weights: &[f32], inputs: &[Line]) -> Vec<Line> {
    // Eight vectors of sums hide the time that each multiply-add takes.
    let level = simd::level();
    simd::dispatch(
        #[inline(always)]
        || match level {
            Level::Wide => tiled::<TALLEST, true>(weights, inputs),
            Level::Fused => tiled::<4, true>(weights, inputs),
            Level::Plain => tiled::<2, false>(weights, inputs),
        },
    )
}

#[inline(always)]
fn tiled<const ROWS: usize, const FUSED: bool>(weights: &[f32], inputs: &[Line]) -> Vec<Line> {
    let columns = inputs.len();
    let mut sums = vec![Line::default(); weights.len() / columns];
    for (step, inputs) in inputs.chunks(COLUMN_STEP).enumerate() {
        let tiles = sums.as_chunks_mut::<ROWS>().0.iter_mut();
        for (sums, weights) in tiles.zip(weights.chunks(ROWS * columns)) {
            tile::<ROWS, FUSED>(inputs, &weights[step * COLUMN_STEP..], columns, sums);
        }
    }
    sums
}

/// Adds to `totals` the products of `inputs` with as many columns of some rows, `stride` apart.
#[inline(always)]
fn tile<const ROWS: usize, const FUSED: bool>(
    inputs: &[Line],
    weights: &[f32],
    stride: usize,
    totals: &mut [Line; ROWS],
) {
    let mut rows = [weights; ROWS];
    for row in 0..ROWS {
        rows[row] = &weights[row * stride..][..inputs.len()];
    }
    // The compiler keeps plain arrays in registers, and aligned structs in memory.
    let mut sums = totals.map(|line| line.0);
    for column in 0..inputs.len() {
        for row in 0..ROWS {
            sums[row] = multiply_add::<FUSED>(rows[row][column], &inputs[column].0, sums[row]);
        }
    }
    *totals = sums.map(Line);
}

#[inline(always)]
fn multiply_add<const FUSED: bool>(
    weight: f32,
    inputs: &[f32; LANES],
    mut sums: [f32; LANES],
) -> [f32; LANES] {
    for (sum, input) in sums.iter_mut().zip(inputs) {
        *sum = if FUSED { weight.mul_add(*input, *sum) } else { weight * input + *sum };
    }
    sums
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_tiling_gives_the_plain_sums() {
        // Small whole numbers, so that no order of summing rounds.
        let number = |i: usize| (i * i % 11) as f32 - 5.0;
        let weights: Vec<f32> = (0..2 * TALLEST * 300).map(number).collect();
        let inputs: Vec<Line> = (0..300)
            .map(|column| Line(std::array::from_fn(|lane| number(column + lane))))
            .collect();
        let tilings = [tiled::<2, false>, tiled::<4, true>, tiled::<TALLEST, true>];
        for sums in tilings.map(|tiling| tiling(&weights, &inputs)) {
            for (sum, row) in sums.iter().zip(weights.chunks(300)) {
                let plain = |lane: usize| row.iter().zip(&inputs).map(|(w, x)| w * x.0[lane]).sum();
                assert_eq!(sum.0, std::array::from_fn::<f32, LANES, _>(plain));
            }
        }
    }
}
