//! Rope's frequencies, written from transformers' `modeling_rope_utils.py` and apart from the
//! engine's own, so that a mistake in one shows against the other.

use std::f64::consts::PI;

use tritpack_ternary::{Attention, Model, Result, RopeScaling, Slot, TensorId};

/// How the pairs of a head rotate.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Frequencies {
    /// For each pair, its angle at position 1.
    pub frequencies: Vec<f32>,
    /// What the rotated pair is multiplied by.
    pub magnitude: f32,
}

impl Frequencies {
    /// In a text of `length` tokens, which picks among LongRoPE's divisors.
    pub fn of(model: &Model, attention: &Attention, length: usize) -> Result<Self> {
        let rope = attention.rope;
        let pairs = rope.width / 2;
        let log_base = f64::from(rope.base).ln();
        let mut frequencies: Vec<f64> =
            (0..pairs).map(|pair| (-log_base * pair as f64 / pairs as f64).exp()).collect();
        let mut divisors = rope.has_divisors.then_some(Slot::RopeDivisors);
        let mut magnitude = 1.0;
        match rope.scaling {
            RopeScaling::None => {}
            RopeScaling::Linear(factor) => {
                frequencies.iter_mut().for_each(|frequency| *frequency /= f64::from(factor));
            }
            RopeScaling::Yarn { factor, original_context } => {
                stretch_by_yarn(&mut frequencies, factor.into(), original_context as f64, log_base);
                magnitude = if factor > 1.0 { 0.1 * factor.ln() + 1.0 } else { 1.0 };
            }
            RopeScaling::Long { magnitude: stated, original_context } => {
                let is_long = length > original_context;
                divisors = Some(if is_long { Slot::LongDivisors } else { Slot::ShortDivisors });
                magnitude = stated;
            }
        }
        let divisors = divisors.and_then(|slot| model.tensor(&TensorId::outer(slot).to_string()));
        if let Some(divisors) = divisors {
            for (frequency, divisor) in frequencies.iter_mut().zip(divisors.values()?) {
                *frequency /= f64::from(divisor);
            }
        }
        Ok(Self { frequencies: frequencies.into_iter().map(|f| f as f32).collect(), magnitude })
    }
}

/// Blends each frequency with itself over `factor`: not at all for the pairs that turn 32 times
/// or more within `context`, and wholly for those that turn once or less.
fn stretch_by_yarn(frequencies: &mut [f64], factor: f64, context: f64, log_base: f64) {
    let pairs = frequencies.len() as f64;
    let pair_with_turns = |turns: f64| pairs * (context / (2.0 * PI * turns)).ln() / log_base;
    let first = pair_with_turns(32.0).floor().max(0.0);
    let last = pair_with_turns(1.0).ceil().min(2.0 * pairs - 1.0);
    let span = if last > first { last - first } else { 0.001 };
    for (pair, frequency) in frequencies.iter_mut().enumerate() {
        let stretched = ((pair as f64 - first) / span).clamp(0.0, 1.0);
        *frequency = *frequency / factor * stretched + *frequency * (1.0 - stretched);
    }
}
