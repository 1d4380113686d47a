//! What logits say about a text, and about each other.

use tritpack_kernels::floats;
use tritpack_ternary::{Error, Result};

use crate::Decoder;

/// The logarithm of the sum of the exponentials: subtract it from a logit for a log-probability.
pub(crate) fn log_total(logits: &[f32]) -> f64 {
    let (max, mut weights) = (logits[floats::argmax(logits)], logits.to_vec());
    floats::exponentials(&mut weights, 1.0);
    f64::from(max) + weights.iter().map(|&weight| f64::from(weight)).sum::<f64>().ln()
}

/// How far one decoder's predictions are from another's, summed over positions.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Divergence {
    pub positions: usize,
    kl: f64,
    agreements: usize,
}

impl Divergence {
    pub fn add(&mut self, truth: &[f32], logits: &[f32]) {
        let totals = (log_total(truth), log_total(logits));
        let terms = truth.iter().zip(logits).map(|(&p, &q)| {
            let (p, q) = (f64::from(p) - totals.0, f64::from(q) - totals.1);
            p.exp() * (p - q)
        });
        self.record(terms.sum(), floats::argmax(truth) == floats::argmax(logits));
    }

    pub fn record(&mut self, kl: f64, same_top_token: bool) {
        self.positions += 1;
        // Rounding can leave a hair below zero. A NaN stays one.
        self.kl += if kl < 0.0 { 0.0 } else { kl };
        self.agreements += usize::from(same_top_token);
    }

    pub fn mean_kl(&self) -> f64 {
        self.kl / self.positions as f64
    }

    pub fn top1_agreement(&self) -> f64 {
        self.agreements as f64 / self.positions as f64
    }
}

/// Cuts `tokens` into texts of at most `length`. If they begin with `bos`, so does each text.
pub(crate) fn windows(tokens: &[u32], bos: Option<u32>, length: usize) -> Vec<Vec<u32>> {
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
        return Err(Error::refused("empty_text", message, "give a longer text or --context"));
    }
    let (mut surprise, mut count) = (0.0, 0);
    for window in windows(tokens, bos, context) {
        let mut targets = window[1..].iter();
        decoder.start(window.len())?;
        decoder.logits(&window[..window.len() - 1], |logits| {
            let target = targets.next().expect("a target for each row");
            surprise += log_total(logits) - f64::from(logits[*target as usize]);
            Ok(())
        })?;
        count += window.len() - 1;
    }
    Ok(((surprise / count as f64).exp(), count))
}
