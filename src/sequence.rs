//! Texts that the caller feeds by hand, for a way of decoding that tritpack does not have.

use std::sync::Arc;

use tritpack_runtime::Capacity;
use tritpack_runtime::{Batch, Runner, Wanted, check_length};

use crate::{Decoder, Error, Progress, Result};

/// What a model remembers of one text. Any number of them share a [`Decoder`]'s weights.
///
/// ```
/// use tritpack::{Context, DecodeOptions, Decoder, Source};
///
/// let source = Source::new("testdata/bitnet");
/// let mut decoder = Decoder::load(&source, &DecodeOptions::default(), &Context::default())?;
/// let king = decoder.encode("And the king said")?;
/// let queen = decoder.encode("The queen")?;
/// let mut first = decoder.sequence(64)?;
/// let mut second = decoder.sequence(64)?;
/// let logits = decoder.advance(&mut [(&mut first, &king), (&mut second, &queen)])?;
/// assert_eq!(logits.len(), 2 * decoder.vocabulary_size());
/// assert_eq!(second.position(), queen.len());
/// # Ok::<(), tritpack::Error>(())
/// ```
pub struct Sequence {
    inner: tritpack_runtime::Sequence,
    /// That of the decoder that made it.
    owner: Arc<()>,
}

impl Sequence {
    /// The number of tokens that it has taken.
    pub fn position(&self) -> usize {
        self.inner.position()
    }
}

impl Decoder {
    /// Makes room for a text of up to `capacity` tokens. A model with LongRoPE takes its factors
    /// from that number.
    pub fn sequence(&mut self, capacity: usize) -> Result<Sequence> {
        let inner = self.inner.runner().sequence(capacity)?;
        Ok(Sequence { inner, owner: self.identity.clone() })
    }

    /// Adds some tokens to each of several sequences, in as few passes over the weights as hold
    /// them. Returns the logits after each one's last token, row by row.
    ///
    /// Bad arguments change nothing. After a failure of the model or the device, or a cancellation,
    /// the sequences are empty.
    pub fn advance(&mut self, steps: &mut [(&mut Sequence, &[u32])]) -> Result<Vec<f32>> {
        let vocabulary = self.vocabulary_size();
        for (sequence, tokens) in steps.iter() {
            if !Arc::ptr_eq(&sequence.owner, &self.identity) {
                let message = "a sequence was made by another decoder";
                return Err(Error::usage(message, "advance it with the one that made it"));
            }
            let capacity = sequence.inner.capacity();
            check_length(sequence.position() + tokens.len(), capacity)
                .map_err(|error| error.with_hint("make the sequence with a larger capacity"))?;
            Capacity { context: capacity, vocabulary }.check_prompt(tokens)?;
        }
        let progress = &self.context.progress;
        progress.begin("decoding", steps.iter().map(|(_, tokens)| tokens.len() as u64).sum());
        let runner = self.inner.runner();
        let logits = take_all(runner, steps, progress);
        if logits.is_err() {
            for (Sequence { inner, .. }, _) in steps {
                runner.restart(inner, inner.capacity())?;
            }
        }
        logits
    }
}

/// Fills one batch after another in the order of `steps`, so the logits come in that order too.
fn take_all(
    runner: &mut Runner,
    steps: &mut [(&mut Sequence, &[u32])],
    progress: &Progress,
) -> Result<Vec<f32>> {
    let mut pending: Vec<&[u32]> = steps.iter().map(|&(_, tokens)| tokens).collect();
    let mut logits = Vec::new();
    while pending.iter().any(|tokens| !tokens.is_empty()) {
        let mut batch = Batch::default();
        let mut room = runner.batch_size();
        for ((sequence, _), tokens) in steps.iter_mut().zip(&mut pending) {
            let (piece, rest) = tokens.split_at(tokens.len().min(room));
            if !piece.is_empty() {
                let wanted = if rest.is_empty() { Wanted::Last } else { Wanted::None };
                batch.push(&mut sequence.inner, piece, wanted);
            }
            room -= piece.len();
            *tokens = rest;
        }
        progress.advance((runner.batch_size() - room) as u64)?;
        logits.extend(runner.forward(batch)?);
    }
    Ok(logits)
}
