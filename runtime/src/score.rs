//! What logits say about a text, and about each other.

use tritpack_kernels::floats;
use tritpack_ternary::{Code, Error, Result};

use crate::Decoder;

/// Each token's probability up to a common factor, their sum, and the largest logit.
fn weights(logits: &[f32]) -> (Vec<f32>, f64, f32) {
    let mut weights = logits.to_vec();
    floats::exponentials(&mut weights, 1.0);
    let total = sum(weights.iter().copied());
    (weights, total, logits[floats::argmax(logits)])
}

/// Adds up in f64, in four chains so that an addition need not wait for the one before.
fn sum(terms: impl Iterator<Item = f32>) -> f64 {
    let chains = terms.fold([0.0; 4], |[a, b, c, d], term| [b, c, d, a + f64::from(term)]);
    chains.into_iter().sum()
}

/// The logarithm of the sum of the exponentials: subtract it from a logit for a log-probability.
pub fn log_total(logits: &[f32]) -> f64 {
    let (_, total, max) = weights(logits);
    f64::from(max) + total.ln()
}

/// The first of the likeliest tokens.
pub fn likeliest(logits: &[f32]) -> usize {
    floats::argmax(logits)
}

/// The `count` largest values with their places, the largest first. Equals keep their order.
pub(crate) fn likeliest_few(values: &[f32], count: usize) -> Vec<(u32, f32)> {
    if count == 0 {
        return Vec::new();
    }
    let keep_best = |best: &mut Vec<(u32, f32)>| {
        best.sort_by(|a, b| b.1.total_cmp(&a.1));
        best.truncate(count);
    };
    let mut best = Vec::new();
    // Nearly all of a vocabulary is turned away by one comparison with the worst that is kept.
    let mut worst = f32::NEG_INFINITY;
    for (place, &value) in (0..).zip(values) {
        if value > worst {
            best.push((place, value));
            if best.len() == 2 * count {
                keep_best(&mut best);
                worst = best[count - 1].1;
            }
        }
    }
    keep_best(&mut best);
    best
}

/// What the model thought of one token of a text, before any sampling.
#[derive(Clone, Debug, PartialEq)]
pub struct Score {
    /// The natural logarithm of the token's probability.
    pub logprob: f32,
    /// The likeliest tokens in its place with their log-probabilities, the likeliest first.
    pub top: Vec<(u32, f32)>,
}

impl Score {
    /// The score of `token` under the `logits` before it, with `top_count` of the likeliest.
    pub fn of(token: u32, logits: &[f32], top_count: usize) -> Self {
        let total = log_total(logits);
        let logprob = |logit: f32| (f64::from(logit) - total).min(0.0) as f32;
        let top = likeliest_few(logits, top_count);
        Self {
            logprob: logprob(logits[token as usize]),
            top: top.iter().map(|&(token, logit)| (token, logprob(logit))).collect(),
        }
    }
}

/// How far one decoder's predictions are from another's, summed over positions.
#[derive(Clone, Copy, Debug, Default)]
pub struct Divergence {
    /// The positions so far.
    pub positions: usize,
    kl: f64,
    agreements: usize,
}

impl Divergence {
    /// Adds a position. A token that `truth` masks with minus infinity counts for nothing.
    pub fn add(&mut self, truth: &[f32], logits: &[f32]) {
        let (weights, total, max) = weights(truth);
        let shift = f64::from(max) + total.ln() - log_total(logits);
        // Only the small part of the shift that f32 cannot hold is left for the end.
        let coarse = shift as f32;
        let gap = |(&p, &q): (&f32, &f32)| if p.is_finite() { p - q - coarse } else { 0.0 };
        let terms =
            truth.iter().zip(logits).map(gap).zip(weights).map(|(gap, weight)| gap * weight);
        let kl = sum(terms) / total - (shift - f64::from(coarse));
        self.record(kl, likeliest(truth) == likeliest(logits));
    }

    /// The sum of the divergences at all positions.
    pub fn total_kl(&self) -> f64 {
        self.kl
    }

    /// Adds a position whose divergence is known.
    pub fn record(&mut self, kl: f64, same_top_token: bool) {
        self.positions += 1;
        // Rounding can leave a hair below zero. A NaN stays one.
        self.kl += if kl < 0.0 { 0.0 } else { kl };
        self.agreements += usize::from(same_top_token);
    }

    /// The mean KL divergence.
    pub fn mean_kl(&self) -> f64 {
        self.kl / self.positions as f64
    }

    /// The share of positions at which both have the same likeliest token.
    pub fn top1_agreement(&self) -> f64 {
        self.agreements as f64 / self.positions as f64
    }
}

/// How badly a decoder predicts a text, summed over positions.
#[derive(Clone, Copy, Debug, Default)]
pub struct Surprise {
    positions: usize,
    total: f64,
}

impl Surprise {
    /// Adds a position, at which the text goes on with `next`.
    pub fn add(&mut self, logits: &[f32], next: u32) {
        self.positions += 1;
        self.total += log_total(logits) - f64::from(logits[next as usize]);
    }

    /// The exponential of the mean surprise, if anything was predicted.
    pub fn perplexity(&self) -> Option<f64> {
        (self.positions > 0).then(|| (self.total / self.positions as f64).exp())
    }
}

/// Cuts `tokens` into texts of at most `length`. If they begin with `bos`, so does each text.
pub fn windows(tokens: &[u32], bos: Option<u32>, length: usize) -> Vec<Vec<u32>> {
    let start =
        if tokens.len() > 1 && length > 1 && bos == Some(tokens[0]) { &tokens[..1] } else { &[] };
    tokens[start.len()..].chunks(length - start.len()).map(|text| [start, text].concat()).collect()
}

/// The perplexity of `tokens` in windows of `context`, and the number that were predicted: all but
/// the first of each window.
pub fn perplexity(
    decoder: &mut Decoder,
    tokens: &[u32],
    bos: Option<u32>,
    context: usize,
) -> Result<(f64, usize)> {
    if tokens.len().min(context) < 2 {
        let message = "perplexity needs a token to predict and one before it";
        return Err(Error::refused(Code::EmptyText, message, "give a longer text or --context"));
    }
    let mut surprise = Surprise::default();
    for window in windows(tokens, bos, context) {
        let mut targets = window[1..].iter();
        decoder.start(window.len())?;
        decoder.logits(&window[..window.len() - 1], |logits| {
            let target = targets.next().expect("a target for each row");
            surprise.add(logits, *target);
            Ok(())
        })?;
    }
    Ok((surprise.perplexity().unwrap_or(f64::NAN), surprise.positions))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_likeliest_few_are_the_start_of_a_stable_sort() {
        let mut random = fastrand::Rng::with_seed(1);
        let values: Vec<f32> = (0..300).map(|_| f32::from(random.i8(-20..20))).collect();
        let mut sorted: Vec<(u32, f32)> = (0..).zip(values.iter().copied()).collect();
        sorted.sort_by(|a, b| b.1.total_cmp(&a.1));
        for count in [0, 1, 2, 20, 299, 300, 400] {
            assert_eq!(likeliest_few(&values, count), sorted[..count.min(300)]);
        }
    }

    #[test]
    fn a_divergence_is_that_of_the_probabilities_whatever_the_logits_offset() {
        let mut divergence = Divergence::default();
        let truth = [0.5_f32, 0.25, 0.25, 0.0].map(|p| p.ln() + 30.0);
        divergence.add(&truth, &[0.1_f32, 0.6, 0.2, 0.1].map(f32::ln));
        let expected = 0.5 * 5_f64.ln() + 0.25 * (0.25_f64 / 0.6).ln() + 0.25 * 1.25_f64.ln();
        assert!((divergence.mean_kl() - expected).abs() < 1e-5, "{divergence:?}");
        assert_eq!(divergence.top1_agreement(), 0.0);
    }
}
