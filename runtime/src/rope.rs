//! The frequencies that rope rotates by, under each kind of scaling.

use std::f64::consts::TAU;

use tritpack_ternary::{Model, Result, RopeScaling};

/// Pair `i` of a head at position `p` turns by `p * frequencies[i]` and grows by `magnitude`.
#[derive(Clone, Debug, Default)]
pub(crate) struct Rope {
    pub frequencies: Vec<f32>,
    pub magnitude: f32,
}

impl Rope {
    /// For a sequence of up to `length` tokens, which decides between LongRoPE's two sets.
    pub fn new(model: &Model, length: usize) -> Result<Self> {
        let architecture = model.architecture()?;
        let (size, base) = (architecture.head_size as f64, f64::from(architecture.rope_base));
        let pairs = architecture.head_size / 2;
        let divisors = match architecture.rope_scaling {
            RopeScaling::Long { original_context, .. } if length > original_context => {
                "rope_factors_long.weight"
            }
            RopeScaling::Long { .. } => "rope_factors_short.weight",
            _ => "rope_freqs.weight",
        };
        let divisors = model.tensor(divisors).map_or(Ok(vec![1.0; pairs]), |t| t.values())?;
        let slowing = |pair: f64| match architecture.rope_scaling {
            RopeScaling::Linear(factor) => 1.0 / f64::from(factor),
            RopeScaling::Yarn { factor, original_context } => {
                // Pairs that turn 32 times in the first length keep their speed, those that turn
                // less than once are slowed fully, and a ramp joins the two.
                let pair_that_turns = |turns: f64| {
                    size * (original_context as f64 / (turns * TAU)).ln() / (2.0 * base.ln())
                };
                let low = pair_that_turns(32.0).floor().max(0.0);
                let high = pair_that_turns(1.0).ceil().min(size - 1.0);
                let ramp = ((pair - low) / (high - low).max(0.001)).clamp(0.0, 1.0);
                1.0 - ramp + ramp / f64::from(factor)
            }
            _ => 1.0,
        };
        let frequencies = divisors.iter().zip(0..).map(|(&divisor, pair)| {
            let pair = f64::from(pair);
            (base.powf(-2.0 * pair / size) * slowing(pair) / f64::from(divisor)) as f32
        });
        let magnitude = match architecture.rope_scaling {
            RopeScaling::Yarn { factor, .. } => 1.0 + 0.1 * factor.max(1.0).ln(),
            RopeScaling::Long { magnitude, .. } => magnitude,
            _ => 1.0,
        };
        Ok(Self { frequencies: frequencies.collect(), magnitude })
    }

    /// The sine and cosine for each pair at `position`, times the magnitude.
    pub fn turns(&self, position: usize) -> impl Iterator<Item = (f32, f32)> {
        self.frequencies.iter().map(move |frequency| {
            let (sin, cos) = (position as f32 * frequency).sin_cos();
            (sin * self.magnitude, cos * self.magnitude)
        })
    }
}
