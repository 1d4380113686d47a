//! How far rounding alone moves a model's predictions.
//!
//! Rounding noise grows with a model's depth and its outliers, so no fixed bound holds for every
//! correct file. It is measured on the reference, which is told where the engine rounds. Nothing
//! that the engine computes enters it, so a fault there cannot excuse itself.

use tritpack_runtime::{Divergence, Ranks, Rounding};
use tritpack_ternary::{Model, Progress, Result};

use crate::reference::{self, Rows};

/// An engine's divergence is one more sample of the noise, and may be this many times another.
const FACTOR: f64 = 3.0;
/// The most samples that are taken. On a short text they differ widely.
const SAMPLES: u64 = 4;

/// A file's model, with the rounding of the engine that runs it.
pub(crate) struct Noise<'a> {
    pub model: &'a Model,
    pub rounding: Rounding,
    pub ranks: &'a Ranks,
    pub progress: &'a Progress,
}

impl Noise<'_> {
    /// The mean KL divergence from `truth` that rounding explains, over `tokens`. Each sample takes
    /// a pass of the reference, so they stop once `wanted` is explained.
    pub fn explained_kl(&self, tokens: &[u32], truth: &Rows, wanted: f64) -> Result<f64> {
        let Self { model, rounding, ranks, progress } = self;
        let mut explained: f64 = 0.0;
        for seed in 0..SAMPLES {
            progress.begin("measuring the rounding noise", reference::weights_read(model, ranks));
            let rounded = reference::noisy_logits(model, tokens, rounding, seed, ranks, progress)?;
            explained = explained.max(FACTOR * divergence(&truth.values, &rounded).mean_kl());
            if explained >= wanted {
                break;
            }
        }
        Ok(explained)
    }
}

/// From `truth` to `logits`, row by row.
pub(super) fn divergence(truth: &[f32], logits: &Rows) -> Divergence {
    let mut divergence = Divergence::default();
    let rows = truth.chunks(logits.width).zip(logits.iter());
    rows.for_each(|(truth, logits)| divergence.add(truth, logits));
    divergence
}
