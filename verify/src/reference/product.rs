//! Products in f32, over a band of weights at a time, and what an engine's may differ by.
//!
//! A correct engine's product differs from ours for two reasons.
//!
//! **Float sums.** Each of `n` additions rounds its partial sum, which is at most `|w| |x|`, the
//! product of the two vectors' lengths. Such errors add up like a random walk, to a deviation of
//! at most `0.6 sqrt(n)` roundings of `|w| |x|`. We allow `4 (sqrt(n) + 4)` roundings, which also
//! covers our own sum, the norm's gain and the scales.
//!
//! **Ties.** An activation that lies within a few roundings of the middle between two int8 codes
//! may get either. We give it the middle, and allow half a step times its weight.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use rayon::prelude::*;
use tritpack_runtime::Ranks;
use tritpack_ternary::simd::{self, Level};
use tritpack_ternary::{Progress, Result, Tensor, bands};

use super::rows::{Estimate, ROUNDING, Rows, length};

/// The tokens that are multiplied together, each in a lane: two AVX-512 vectors.
const LANES: usize = 32;
/// The columns that are taken at a time. Their inputs take 32 kB, and so stay in the L1 cache.
const COLUMN_STEP: usize = 256;
/// The most rows that [`tile`] takes.
const TALLEST_TILE: usize = 8;

type Lanes = [f32; LANES];

/// An activation that an engine may round up or down.
struct Tie {
    token: usize,
    column: usize,
    half_step: f32,
}

/// Activations, rounded and laid out for [`Input::times`].
pub(super) struct Input {
    tokens: usize,
    columns: usize,
    /// For each [`LANES`] tokens, all their columns.
    panels: Vec<Lanes>,
    /// Only if bounds are wanted: for each token, what a row of length one may be off by.
    float_errors: Vec<f32>,
    ties: Vec<Tie>,
}

/// Rounds as BitNet was trained to, so that the largest magnitude becomes 127. `tie` is told of
/// each value that could go either way, with half a step, and says whether to leave it between.
fn round_to_int8(values: &mut [f32], mut tie: impl FnMut(usize, f32) -> bool) {
    // An engine reaches a code through a norm and a factor: under 32 roundings, even on a GPU.
    const NEARNESS: f32 = 32.0 * ROUNDING;
    let factor = 127.0 / values.iter().fold(1e-5_f32, |max, value| max.max(value.abs()));
    for (place, value) in values.iter_mut().enumerate() {
        let scaled = *value * factor;
        let middle = scaled.floor() + 0.5;
        let is_tie = (scaled - middle).abs() <= NEARNESS * scaled.abs() && tie(place, 0.5 / factor);
        *value = if is_tie { middle } else { scaled.round_ties_even() } / factor;
    }
}

impl Input {
    /// `group` is the number of activations that share an int8 scale, if they are rounded.
    pub fn new(rows: &Rows, group: Option<usize>, is_bounded: bool) -> Self {
        let tokens = rows.count();
        let columns = rows.width;
        let mut input = Self {
            tokens,
            columns,
            panels: vec![[0.0; LANES]; tokens.div_ceil(LANES) * columns],
            float_errors: Vec::new(),
            ties: Vec::new(),
        };
        let roundings = 4.0 * ((columns as f32).sqrt() + 4.0);
        let mut row = vec![0.0; columns];
        for token in 0..tokens {
            row.copy_from_slice(rows.row(token));
            if let Some(group) = group {
                input.round(token, &mut row, group, is_bounded);
            }
            if is_bounded {
                input.float_errors.push(roundings * ROUNDING * length(&row));
            }
            let panel = &mut input.panels[token / LANES * columns..];
            panel.iter_mut().zip(&row).for_each(|(lanes, &value)| lanes[token % LANES] = value);
        }
        input
    }

    fn round(&mut self, token: usize, row: &mut [f32], group: usize, is_bounded: bool) {
        simd::dispatch(
            #[inline(always)]
            || {
                for (index, values) in row.chunks_mut(group).enumerate() {
                    round_to_int8(values, |place, half_step| {
                        let tie = Tie { token, column: index * group + place, half_step };
                        self.ties.extend(is_bounded.then_some(tie));
                        is_bounded
                    });
                }
            },
        );
    }

    /// Multiplies by a matrix, or by one expert of it. Threads and ranks divide its rows, and
    /// `progress` is advanced by the weights that are read.
    pub fn times(
        &self,
        tensor: &Tensor,
        expert: usize,
        ranks: &Ranks,
        progress: &Progress,
    ) -> Result<Estimate> {
        let height = tensor.shape.matrix_rows();
        let out = Mutex::new(Estimate {
            rows: Rows::zeros(self.tokens, height),
            bounds: vec![0.0; self.float_errors.len() * height],
        });
        let first_row = expert * height;
        let own: Vec<Range<usize>> = bands(ranks.share(height), self.columns).collect();
        own.into_par_iter().try_for_each_init(Vec::new, |weights, rows| {
            // The rows that fill the last tile give products that nobody reads.
            weights.resize(rows.len().next_multiple_of(TALLEST_TILE) * self.columns, 0.0);
            let wanted = &mut weights[..rows.len() * self.columns];
            tensor.read_values(first_row + rows.start..first_row + rows.end, wanted)?;
            let bounds = self.bounds(wanted);
            let sums = self.sums(weights);

            let mut out = out.lock().unwrap_or_else(PoisonError::into_inner);
            let padded_rows = weights.len() / self.columns;
            for (token, out) in out.rows.values.chunks_mut(height).enumerate() {
                let sums = &sums[token / LANES * padded_rows..];
                let out = out[rows.clone()].iter_mut();
                out.zip(sums).for_each(|(out, lanes)| *out = lanes[token % LANES]);
            }
            for (out, bounds) in out.bounds.chunks_mut(height).zip(bounds.chunks(rows.len())) {
                out[rows.clone()].copy_from_slice(bounds);
            }
            progress.advance((rows.len() * self.columns) as u64)
        })?;
        let mut out = out.into_inner().unwrap_or_else(PoisonError::into_inner);
        ranks.gather(&mut out.rows.values, height, 1);
        ranks.gather(&mut out.bounds, height, 1);
        Ok(out)
    }

    /// For each token, the bound of its product with each row of `weights`.
    fn bounds(&self, weights: &[f32]) -> Vec<f32> {
        if self.float_errors.is_empty() {
            return Vec::new();
        }
        let rows = weights.chunks(self.columns);
        let mut lengths = Vec::new();
        simd::dispatch(
            #[inline(always)]
            || {
                for row in rows.clone() {
                    lengths.push(length(row));
                }
            },
        );
        let of_token = |error: f32| lengths.iter().map(move |length| error * length);
        let mut bounds: Vec<f32> = self.float_errors.iter().copied().flat_map(of_token).collect();
        for tie in &self.ties {
            for (bound, row) in bounds[tie.token * lengths.len()..].iter_mut().zip(rows.clone()) {
                *bound += tie.half_step * row[tie.column].abs();
            }
        }
        bounds
    }

    /// For each panel, the products with each row of `weights`.
    fn sums(&self, weights: &[f32]) -> Vec<Lanes> {
        // A tile's sums fill half of the vector registers: 16 of AVX-512's 32, or 8 of AVX2's 16.
        let level = simd::level();
        simd::dispatch(
            #[inline(always)]
            || match level {
                Level::Wide => self.tiled::<TALLEST_TILE, true>(weights),
                Level::Fused => self.tiled::<2, true>(weights),
                Level::Plain => self.tiled::<1, false>(weights),
            },
        )
    }

    #[inline(always)]
    fn tiled<const ROWS: usize, const FUSED: bool>(&self, weights: &[f32]) -> Vec<Lanes> {
        let columns = self.columns;
        let rows = weights.len() / columns;
        let mut sums = vec![[0.0; LANES]; self.tokens.div_ceil(LANES) * rows];
        for first in (0..columns).step_by(COLUMN_STEP) {
            for (panel, sums) in self.panels.chunks(columns).zip(sums.chunks_mut(rows)) {
                let inputs = &panel[first..columns.min(first + COLUMN_STEP)];
                let tiles = sums.as_chunks_mut::<ROWS>().0.iter_mut();
                for (sums, weights) in tiles.zip(weights.chunks(ROWS * columns)) {
                    tile::<ROWS, FUSED>(inputs, &weights[first..], columns, sums);
                }
            }
        }
        sums
    }
}

/// Adds to `totals` the products of `inputs` with as many columns of some rows, `stride` apart.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "only loops this plain keep the sums in registers")]
fn tile<const ROWS: usize, const FUSED: bool>(
    inputs: &[Lanes],
    weights: &[f32],
    stride: usize,
    totals: &mut [Lanes; ROWS],
) {
    let mut rows = [weights; ROWS];
    for row in 0..ROWS {
        rows[row] = &weights[row * stride..][..inputs.len()];
    }
    let mut sums = [[0.0_f32; LANES]; ROWS];
    for column in 0..inputs.len() {
        for row in 0..ROWS {
            sums[row] = multiply_add::<FUSED>(rows[row][column], &inputs[column], sums[row]);
        }
    }
    for row in 0..ROWS {
        totals[row] = multiply_add::<FUSED>(1.0, &sums[row], totals[row]);
    }
}

#[inline(always)]
fn multiply_add<const FUSED: bool>(weight: f32, inputs: &Lanes, mut sums: Lanes) -> Lanes {
    for (sum, input) in sums.iter_mut().zip(inputs) {
        *sum = if FUSED { weight.mul_add(*input, *sum) } else { weight * input + *sum };
    }
    sums
}

#[cfg(test)]
mod tests {
    use tritpack_ternary::Shape;

    use super::*;

    #[test]
    fn every_tiling_gives_the_plain_sums_over_ragged_shapes() {
        // Small whole numbers, so that no order of summing rounds.
        let numbers = |count: usize| (0..count).map(|i| (i * i % 11) as f32 - 5.0).collect();
        for (tokens, columns, height) in [(1, 3, 1), (33, 257, 9), (70, 600, 230)] {
            let rows = Rows { values: numbers(tokens * columns), width: columns };
            let weights: Vec<f32> = numbers(height * columns + 1).split_off(1);
            let dot = |x: &[f32], w: &[f32]| x.iter().zip(w).map(|(x, w)| x * w).sum::<f32>();
            let plain = rows.iter().flat_map(|x| weights.chunks(columns).map(move |w| dot(x, w)));

            let input = Input::new(&rows, None, false);
            let tensor = Tensor::from_values("w", Shape::of(&[height, columns]).unwrap(), &weights);
            let product = input.times(&tensor, 0, &Ranks::default(), &Progress::default()).unwrap();
            assert!(product.rows.values.into_iter().eq(plain));
            let whole = &weights[..height / TALLEST_TILE * TALLEST_TILE * columns];
            if !whole.is_empty() {
                assert_eq!(input.tiled::<1, false>(whole), input.sums(whole));
                assert_eq!(input.tiled::<2, true>(whole), input.sums(whole));
            }
        }
    }

    #[test]
    fn a_tie_is_left_between_its_codes_and_bounded_by_half_a_step() {
        let rows = Rows { values: vec![127.0, 2.5, 2.4], width: 3 };
        let tensor = Tensor::from_values("w", Shape::of(&[1, 3]).unwrap(), &[0.0, 2.0, 1.0]);
        let product = |is_bounded| {
            let input = Input::new(&rows, Some(3), is_bounded);
            input.times(&tensor, 0, &Ranks::default(), &Progress::default()).unwrap()
        };
        assert_eq!(product(false).rows.values, [6.0]);
        assert_eq!(product(true).rows.values, [7.0]);
        assert!((1.0..1.001).contains(&product(true).bounds[0]));
    }
}
