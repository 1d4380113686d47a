//! Picks the next token from logits.

use tritpack_kernels::floats;
use tritpack_ternary::{Error, Result};

/// Temperature and nucleus sampling, with its own seeded generator.
#[derive(Clone, Debug)]
pub struct Sampler {
    temperature: f32,
    top_p: f32,
    random: fastrand::Rng,
}

impl Sampler {
    /// Always the likeliest token.
    pub fn greedy() -> Self {
        Self { temperature: 0.0, top_p: 1.0, random: fastrand::Rng::with_seed(0) }
    }

    /// Draws from the fewest likeliest tokens that add up to `top_p`. Temperature 0 is greedy.
    pub fn new(temperature: f32, top_p: f32, seed: u64) -> Result<Self> {
        if !(temperature.is_finite() && temperature >= 0.0) {
            return Err(Error::usage(format!("the temperature is {temperature}"), "use 0 or more"));
        }
        if !(top_p > 0.0 && top_p <= 1.0) {
            return Err(Error::usage(format!("top-p is {top_p}"), "use more than 0 and at most 1"));
        }
        Ok(Self { temperature, top_p, random: fastrand::Rng::with_seed(seed) })
    }

    pub(crate) fn is_greedy(&self) -> bool {
        !self.temperature.is_normal()
    }

    pub(crate) fn pick(&mut self, logits: &[f32]) -> u32 {
        let mut weights = logits.to_vec();
        let mut total = floats::exponentials(&mut weights, 1.0 / self.temperature);
        let mut candidates: Vec<(u32, f32)> = (0..).zip(weights).collect();
        if self.top_p < 1.0 {
            // Tokens this unlikely cannot reach the nucleus even together, so they need no sorting.
            let negligible = ((1.0 - self.top_p) * total / logits.len() as f32).min(1.0);
            candidates.retain(|&(_, weight)| weight >= negligible);
            candidates.sort_by(|a, b| b.1.total_cmp(&a.1));
            candidates.truncate(reach(&candidates, self.top_p * total) + 1);
            total = candidates.iter().map(|&(_, weight)| weight).sum();
        }
        candidates[reach(&candidates, self.random.f32() * total)].0
    }
}

/// The first candidate at which the weights add up to `mass`.
fn reach(candidates: &[(u32, f32)], mass: f32) -> usize {
    let mut sum = 0.0;
    let reached = candidates.iter().position(|&(_, weight)| {
        sum += f64::from(weight);
        sum >= f64::from(mass)
    });
    reached.unwrap_or(candidates.len() - 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shares(temperature: f32, top_p: f32) -> [f32; 3] {
        let (mut sampler, mut shares) = (Sampler::new(temperature, top_p, 7).unwrap(), [0.0; 3]);
        let logits = [0.1_f32, 0.6, 0.3].map(f32::ln);
        (0..20_000).for_each(|_| shares[sampler.pick(&logits) as usize] += 1.0 / 20_000.0);
        shares
    }

    #[test]
    fn draws_follow_the_tempered_and_truncated_distribution() {
        let cases = [
            (1.0, 1.0, [0.1, 0.6, 0.3]),
            (0.5, 1.0, [0.01 / 0.46, 0.36 / 0.46, 0.09 / 0.46]),
            (1.0, 0.8, [0.0, 2.0 / 3.0, 1.0 / 3.0]),
        ];
        for (temperature, top_p, expected) in cases {
            // Four standard errors of a share of 20,000 draws.
            let close = |(a, b): (f32, f32)| (a - b).abs() < 0.014;
            assert!(shares(temperature, top_p).into_iter().zip(expected).all(close));
        }
    }
}
