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
fn exp(x: f32) -> f32 {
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

#[cfg(test)]
mod tests {
    #[test]
    fn exp_is_close_to_the_standard_library() {
        for x in (-8700..8800).map(|i| i as f32 / 100.0) {
            assert!((super::exp(x) / x.exp() - 1.0).abs() < 4e-7, "{x}");
        }
    }
}
