//! Compares a file with logits that the user's own framework computed.
//!
//! Every other check shares the checkpoint reader with the conversion, so only this one can tell
//! that a checkpoint was misread.

use tritpack_runtime::{Decoder, Divergence, Ranks, check_length};
use tritpack_ternary::{Error, Model, Progress, Result};

use super::{USUAL_KL, judge};
use crate::request::SavedLogits;
use crate::{Check, reference};

/// Two correct decoders of a model that magnifies rounding lie about as far apart as our engine
/// and our reference do. The default limit is this many times that, if that is more than usual.
const NOISE_FACTOR: f64 = 4.0;

impl SavedLogits {
    /// Refuses arrays that cannot be a text's tokens and logits.
    pub fn check(&self) -> Result<()> {
        let hint = "save one row of logits for each token, as docs/verifying.md shows";
        let tokens = self.tokens.len();
        if tokens == 0 || self.logits.is_empty() || !self.logits.len().is_multiple_of(tokens) {
            let message =
                format!("{} logits are no whole rows for {tokens} tokens", self.logits.len());
            return Err(Error::usage(message, hint));
        }
        // A framework masks a token with minus infinity, so that alone is allowed.
        let is_sound = |row: &[f32]| {
            row.iter().all(|&logit| logit < f32::INFINITY)
                && row.iter().any(|logit| logit.is_finite())
        };
        match self.logits.chunks(self.logits.len() / tokens).position(|row| !is_sound(row)) {
            Some(row) => {
                Err(Error::usage(format!("row {row} of the saved logits is NaN or infinite"), hint))
            }
            None => Ok(()),
        }
    }
}

pub(crate) fn check(
    decoder: &mut Decoder,
    model: &Model,
    saved: &SavedLogits,
    max_kl: Option<f64>,
    ranks: &Ranks,
    progress: &Progress,
) -> Result<Check> {
    let SavedLogits { tokens, logits } = saved;
    let vocabulary = decoder.architecture().vocabulary;
    check_length(tokens.len(), decoder.architecture().context)?;
    ranks.agree_on_tokens(tokens)?;
    let columns = logits.len() / tokens.len();
    if columns != vocabulary || tokens.iter().any(|&token| token as usize >= vocabulary) {
        let message = format!(
            "the saved arrays are of another vocabulary: their rows have {columns} logits and their \
             tokens go up to {}, and the file has {vocabulary} tokens",
            tokens.iter().max().unwrap_or(&0)
        );
        return Ok(Check::failed("framework", message));
    }
    progress.begin("comparing with the saved logits", tokens.len() as u64);
    let from_framework = divergence(decoder, tokens, logits)?;
    if max_kl.is_some() || from_framework.mean_kl() <= USUAL_KL {
        return Ok(judge("framework", from_framework, Some(max_kl.unwrap_or(USUAL_KL))));
    }
    // The model may only magnify rounding, and the reference shows by how much.
    progress.begin("measuring the rounding noise", reference::weights_read(model, ranks));
    let plain = reference::logits(model, tokens, ranks, progress)?;
    let noise = divergence(decoder, tokens, &plain.values)?.mean_kl();
    let limit = ((NOISE_FACTOR * noise * 1e3).ceil() / 1e3).max(USUAL_KL);
    Ok(judge("framework", from_framework, Some(limit)))
}

/// From `truth`, a row for each of `tokens`, to the engine.
fn divergence(decoder: &mut Decoder, tokens: &[u32], truth: &[f32]) -> Result<Divergence> {
    let mut divergence = Divergence::default();
    decoder.start(tokens.len())?;
    decoder.logits(tokens, |logits| {
        divergence.add(&truth[divergence.positions * logits.len()..][..logits.len()], logits);
        Ok(())
    })?;
    Ok(divergence)
}
