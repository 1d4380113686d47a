//! Compares a file with logits that the user's own framework computed.
//!
//! Every other check shares the checkpoint reader with the conversion, so only this one can tell
//! that a checkpoint was misread.

use tritpack_runtime::{Decoder, Divergence, check_length};
use tritpack_ternary::{Error, Result};

use super::noise::{self, Noise};
use super::{USUAL_KL, judge};
use crate::request::SavedLogits;
use crate::{Check, reference};

impl SavedLogits {
    /// Refuses arrays that cannot be a text's tokens and logits.
    pub fn check(&self) -> Result<()> {
        let tokens = self.tokens.len();
        if tokens == 0 || self.logits.is_empty() || !self.logits.len().is_multiple_of(tokens) {
            let message =
                format!("{} logits are no whole rows for {tokens} tokens", self.logits.len());
            return Err(Error::usage(message, "save one row of logits for each token"));
        }
        // A framework masks a token with minus infinity, so that alone is allowed.
        let is_sound = |row: &[f32]| {
            row.iter().all(|&logit| logit < f32::INFINITY)
                && row.iter().any(|logit| logit.is_finite())
        };
        match self.logits.chunks(self.logits.len() / tokens).position(|row| !is_sound(row)) {
            Some(row) => {
                let hint = "compute them again in float32, since float16 can overflow";
                Err(Error::usage(format!("row {row} of the saved logits is NaN or infinite"), hint))
            }
            None => Ok(()),
        }
    }
}

pub(crate) fn check(
    decoder: &mut Decoder,
    noise: &Noise,
    saved: &SavedLogits,
    max_kl: Option<f64>,
) -> Result<Check> {
    let Noise { model, ranks, progress, .. } = *noise;
    let SavedLogits { tokens, logits } = saved;
    let vocabulary = decoder.architecture().settings.vocabulary;
    check_length(tokens.len(), decoder.architecture().settings.context)?;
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
    let to_engine = divergence(decoder, tokens, logits)?;
    let limit = max_kl.unwrap_or(USUAL_KL);
    let kl = to_engine.mean_kl();
    if kl <= limit && is_near_uniform(logits, vocabulary, limit.min(USUAL_KL)) {
        let message = "these logits cannot tell two models apart: a blind guess is within the limit \
                       too; save them for a text that the model can predict";
        return Ok(Check::failed("framework", message));
    }
    if kl <= limit || max_kl.is_some() {
        return Ok(judge("framework", to_engine, Some(limit)));
    }

    // The model may only magnify the engine's rounding, which the reference is free of.
    progress.begin("decoding with the reference", reference::weights_read(model, ranks));
    let plain = reference::logits(model, tokens, ranks, progress)?;
    if kl > noise.explained_kl(tokens, &plain, kl)? {
        return Ok(judge("framework", to_engine, Some(limit)));
    }
    let to_reference = noise::divergence(logits, &plain);
    if to_reference.mean_kl() <= limit {
        let note = format!(
            "that is the reference decoder on the file; the engine's rounding makes it {kl:.6}"
        );
        return Ok(judge("framework", to_reference, Some(limit)).with_notes([note]));
    }
    let message = format!(
        "mean KL {kl:.6}, above {limit}, but these logits cannot tell two models apart: rounding \
         alone can move this one as far; compare the weights with --against, or accept a \
         divergence with --max-kl"
    );
    Ok(Check::failed("framework", message))
}

/// Whether equal odds for every token are within `limit` of `logits`.
fn is_near_uniform(logits: &[f32], vocabulary: usize, limit: f64) -> bool {
    let uniform = vec![0.0; vocabulary];
    let mut divergence = Divergence::default();
    logits.chunks(vocabulary).for_each(|row| divergence.add(row, &uniform));
    divergence.mean_kl() <= limit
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
