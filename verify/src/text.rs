//! The text that a model is decoded on.

use tritpack_runtime::{check_length, windows};
use tritpack_ternary::{Architecture, Result};
use tritpack_text::Tokenizer;

/// From the King James Bible, Lincoln and Austen: plain prose that any English model can follow.
pub(crate) const BUILT_IN: &str = "In the beginning God created the heaven and the earth. And the \
    earth was without form, and void; and darkness was upon the face of the deep.\nFour score and \
    seven years ago our fathers brought forth on this continent a new nation, conceived in \
    liberty.\nIt is a truth universally acknowledged, that a single man in possession of a good \
    fortune must be in want of a wife.";

/// Room for the built-in text in any real vocabulary. A tiny one gets less of it, not a longer run.
const BUILT_IN_TOKENS: usize = 128;
/// The most tokens that are decoded together. Their logits take 131 MB with Llama 3's vocabulary.
const WINDOW: usize = 256;

/// The tokens of `text`, or of the built-in one, in windows that are each decoded apart.
pub(crate) fn tokenize(
    text: Option<&str>,
    tokenizer: &Tokenizer,
    context: usize,
) -> Result<Vec<Vec<u32>>> {
    let mut tokens = tokenizer.encode(text.unwrap_or(BUILT_IN))?;
    if text.is_none() {
        tokens.truncate(BUILT_IN_TOKENS);
    }
    check_length(tokens.len() - usize::from(tokenizer.bos().is_some()), usize::MAX)?;
    Ok(windows(&tokens, tokenizer.bos(), context.min(WINDOW)))
}

/// The tokens that the model is asked to continue.
pub(crate) fn prompt(tokenizer: &Tokenizer, context: usize) -> Result<Vec<u32>> {
    let mut tokens = tokenizer.encode("In the beginning")?;
    tokens.truncate(context);
    Ok(tokens)
}

/// Tokens from all over the vocabulary, for a model whose tokenizer is not understood.
pub(crate) fn arbitrary(architecture: &Architecture) -> Vec<u32> {
    const PRIME_STRIDE: usize = 7919;
    let count = BUILT_IN_TOKENS.min(architecture.context);
    (1..=count).map(|place| (place * PRIME_STRIDE % architecture.vocabulary) as u32).collect()
}
