//! The checks that need only the file and the engine: a sample, and each step.

use tritpack_runtime::{Decoder, Ranks, Sampler, Tokenizer};
use tritpack_ternary::{Model, Progress, Result};

use crate::{Check, layers};

const SAMPLE_PROMPT: &str = "In the beginning";
const SAMPLE_TOKENS: usize = 32;

/// The check `decode`, and the line that the model wrote for it.
pub(crate) fn sample(
    decoder: &mut Decoder,
    tokenizer: &Tokenizer,
    progress: &Progress,
) -> Result<(Check, String)> {
    progress.begin("decoding", SAMPLE_TOKENS as u64);
    let mut tokens = tokenizer.encode(SAMPLE_PROMPT)?;
    tokens.truncate(decoder.architecture().context);
    decoder.generate(&tokens.clone(), SAMPLE_TOKENS, &mut Sampler::greedy(), |token| {
        tokens.push(token);
        Ok(!tokenizer.is_stop(token))
    })?;
    let line = tokenizer.decode(&tokens)?.split_whitespace().collect::<Vec<_>>().join(" ");
    let footprint = decoder.footprint();
    let detail =
        format!("on the {} kernel, in the {} layout", footprint.kernel, footprint.layout.name());
    Ok((Check::passed("decode", detail), line))
}

/// The check `layers`.
pub(crate) fn layers(
    decoder: &mut Decoder,
    model: &Model,
    tokens: &[u32],
    ranks: &Ranks,
    progress: &Progress,
) -> Result<Check> {
    let agreement = layers::check(decoder.engine(), model, tokens, ranks, progress)?;
    let layers::Agreement { steps, batched_tokens, single_tokens, worst_share, failures } =
        agreement;
    let detail = format!(
        "all {steps} steps match the reference, for {batched_tokens} tokens in a batch and \
         {single_tokens} alone; the worst uses {:.0}% of its bound",
        100.0 * worst_share
    );
    Ok(Check::of("layers", failures, detail))
}
