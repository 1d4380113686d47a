//! The element-wise steps of a token, as loops that vectorize to the same bits on any CPU.

use tritpack_ternary::Nonlinearity;
use tritpack_ternary::simd::dispatch;

/// Folds `values` in sixteen strided lanes, and then the lanes in order.
#[inline(always)]
fn fold(
    values: &[f32],
    start: f32,
    map: impl Fn(f32) -> f32,
    join: impl Fn(f32, f32) -> f32,
) -> f32 {
    let (mut lanes, (whole, rest)) = ([start; 16], values.as_chunks::<16>());
    for values in whole {
        for lane in 0..16 {
            lanes[lane] = join(lanes[lane], map(values[lane]));
        }
    }
    lanes.into_iter().chain(rest.iter().map(|&value| map(value))).fold(start, join)
}

/// `e^x` to two units in the last place, and nearly zero below -87.
#[inline(always)]
pub(crate) fn exp(x: f32) -> f32 {
    const ROUNDER: f32 = 12_582_912.0;
    // ln 2 in two parts, the first so short that its product with a power is exact.
    const LN_2: (f32, f32) = (355.0 / 512.0, -2.121_944_4e-4);
    let x = x.clamp(-87.0, 88.0);
    let shifted = x * std::f32::consts::LOG2_E + ROUNDER;
    let power = shifted - ROUNDER;
    let r = x - power * LN_2.0 - power * LN_2.1;
    let series =
        [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0].iter().fold(0.0, |sum, n| sum * r + 1.0 / n);
    series * f32::from_bits((shifted.to_bits() << 23).wrapping_add(127 << 23))
}

#[inline(always)]
pub(crate) fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

/// `ln(1 + e^x)`, without the standard library's logarithm, whose last bit differs between systems.
pub(crate) fn softplus(x: f32) -> f32 {
    // ln(1 + y) is 2 atanh(t) for t = y / (2 + y), and with t at most a third, eight terms do.
    let y = exp(-x.abs());
    let t = y / (2.0 + y);
    let series = (0..8).rev().fold(0.0, |sum, term| sum * t * t + 1.0 / (2 * term + 1) as f32);
    x.max(0.0) + 2.0 * t * series
}

/// Replaces each of `values` by its SiLU.
pub(crate) fn silu(values: &mut [f32]) {
    dispatch(
        #[inline(always)]
        || values.iter_mut().for_each(|x| *x /= 1.0 + exp(-*x)),
    );
}

/// Multiplies each of `values` by the sigmoid of its gate.
pub fn gate_by_sigmoid(values: &mut [f32], gates: &[f32]) {
    dispatch(
        #[inline(always)]
        || values.iter_mut().zip(gates).for_each(|(x, &gate)| *x *= sigmoid(gate)),
    );
}

/// Scales `values` to a Euclidean `length`. `epsilon` is added to the sum of their squares.
pub(crate) fn set_length(values: &mut [f32], length: f32, epsilon: f32) {
    dispatch(
        #[inline(always)]
        || {
            let factor = length / (fold(values, 0.0, |x| x * x, |a, b| a + b) + epsilon).sqrt();
            values.iter_mut().for_each(|x| *x *= factor);
        },
    );
}

/// Multiplies `values` by `factors`, one by one.
pub fn multiply(values: &mut [f32], factors: &[f32]) {
    dispatch(
        #[inline(always)]
        || values.iter_mut().zip(factors).for_each(|(x, factor)| *x *= factor),
    );
}

/// Adds the products of `a` and `b` to `sums`.
pub(crate) fn add_products(sums: &mut [f32], a: &[f32], b: &[f32]) {
    dispatch(
        #[inline(always)]
        || sums.iter_mut().zip(a).zip(b).for_each(|((sum, a), b)| *sum += a * b),
    );
}

/// One stage of a Hadamard transform: values that are `gap` apart become their sum and difference.
#[inline(always)]
fn butterflies(values: &mut [f32], gap: usize) {
    for pair in values.chunks_exact_mut(2 * gap) {
        let (low, high) = pair.split_at_mut(gap);
        low.iter_mut().zip(high).for_each(|(a, b)| (*a, *b) = (*a + *b, *a - *b));
    }
}

/// Multiplies each `block` of `values` by the orthogonal Hadamard matrix of that size.
pub fn hadamard(values: &mut [f32], block: usize) {
    const LANES: usize = 16;
    let factor = 1.0 / (block as f32).sqrt();
    dispatch(
        #[inline(always)]
        || {
            for values in values.chunks_mut(block) {
                // The stages within a vector have constant gaps, and so become shuffles.
                for vector in values.as_chunks_mut::<LANES>().0 {
                    butterflies(vector, 1);
                    butterflies(vector, 2);
                    butterflies(vector, 4);
                    butterflies(vector, 8);
                }
                let stages_done = if block < LANES { 0 } else { LANES.ilog2() };
                for stage in stages_done..block.ilog2() {
                    butterflies(values, 1 << stage);
                }
                values.iter_mut().for_each(|x| *x *= factor);
            }
        },
    );
}

/// Divides `values` by their root mean square, and multiplies them by `weights`.
pub fn rms_norm(values: &mut [f32], weights: &[f32], epsilon: f32) {
    dispatch(
        #[inline(always)]
        || {
            let squares = fold(values, 0.0, |x| x * x, |a, b| a + b);
            let factor = 1.0 / (squares / values.len() as f32 + epsilon).sqrt();
            values.iter_mut().zip(weights).for_each(|(x, weight)| *x = *x * factor * weight);
        },
    );
}

/// Replaces each of `scores` by `e^((score - max) * scale)`, and returns their sum.
pub fn exponentials(scores: &mut [f32], scale: f32) -> f32 {
    dispatch(
        #[inline(always)]
        || {
            let max = fold(scores, f32::MIN, |x| x, |a, b| if a > b { a } else { b });
            scores.iter_mut().for_each(|score| *score = exp((*score - max) * scale));
            fold(scores, 0.0, |x| x, |a, b| a + b)
        },
    )
}

/// Writes `nonlinearity(gates) * ups`.
pub fn gate(nonlinearity: Nonlinearity, gates: &[f32], ups: &[f32], out: &mut [f32]) {
    dispatch(
        #[inline(always)]
        || {
            let all = out.iter_mut().zip(gates).zip(ups);
            match nonlinearity {
                Nonlinearity::Silu => all.for_each(|((out, g), u)| *out = g / (1.0 + exp(-g)) * u),
                Nonlinearity::ClampedSilu(limit) => all.for_each(|((out, &g), u)| {
                    let g = if g > limit { limit } else { g };
                    *out = g / (1.0 + exp(-g)) * u.clamp(-limit, limit);
                }),
                Nonlinearity::SquaredRelu => {
                    all.for_each(|((out, g), u)| *out = g.max(0.0) * g.max(0.0) * u)
                }
            }
        },
    );
}

/// Adds `factor` times `values` to `sums`.
pub fn add_scaled(sums: &mut [f32], values: &[f32], factor: f32) {
    dispatch(
        #[inline(always)]
        || sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += value * factor),
    );
}

/// The place of the first of the largest values.
pub fn argmax(values: &[f32]) -> usize {
    dispatch(
        #[inline(always)]
        || {
            let larger = |a: f32, b: f32| if a > b { a } else { b };
            let max = fold(values, f32::NEG_INFINITY, |x| x, larger);
            values.iter().position(|&value| value == max).unwrap_or(0)
        },
    )
}

/// The sine and cosine by which rope rotates each pair of a head at `position`, times `magnitude`.
pub fn rope_sin_cos(
    frequencies: &[f32],
    magnitude: f32,
    position: usize,
) -> impl Iterator<Item = (f32, f32)> {
    frequencies.iter().map(move |frequency| {
        let (sin, cos) = (position as f32 * frequency).sin_cos();
        (sin * magnitude, cos * magnitude)
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn softplus_is_close_to_the_standard_library() {
        for x in (-8000..9000).map(|i| i as f32 / 100.0) {
            let exact = f64::from(x).exp().ln_1p();
            assert!((f64::from(super::softplus(x)) / exact - 1.0).abs() < 6e-7, "{x}");
        }
    }

    #[test]
    fn the_hadamard_transform_has_sylvester_s_signs_in_blocks_of_any_size() {
        for block in [1, 4, 16, 256_usize] {
            let values: Vec<f32> = (0..3 * block).map(|i| (i * i % 7) as f32).collect();
            let entry = |i: usize, j: usize| (-1.0_f32).powi(((i & j) % block).count_ones() as i32);
            let plain = |i: usize| {
                let own = i / block * block..(i / block + 1) * block;
                own.map(|j| entry(i, j) * values[j]).sum::<f32>() / (block as f32).sqrt()
            };
            let mut found = values.clone();
            super::hadamard(&mut found, block);
            assert_eq!(found, (0..3 * block).map(plain).collect::<Vec<_>>());
        }
    }

    #[test]
    fn exp_is_close_to_the_standard_library() {
        for x in (-8700..8800).map(|i| i as f32 / 100.0) {
            assert!((super::exp(x) / x.exp() - 1.0).abs() < 4e-7, "{x}");
        }
    }
}
