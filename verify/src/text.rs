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

/// More of the same three, since two rules may be close.
const MORE: &str = "However little known the feelings or views of such a man may be on his first \
    entering a neighbourhood, this truth is so well fixed in the minds of the surrounding families, \
    that he is considered the rightful property of some one or other of their daughters.\nAnd God \
    said, Let there be light: and there was light. And God saw the light, that it was good: and God \
    divided the light from the darkness. And God called the light Day, and the darkness he called \
    Night. And the evening and the morning were the first day.\nNow we are engaged in a great civil \
    war, testing whether that nation, or any nation so conceived and so dedicated, can long endure. \
    We are met on a great battle-field of that war. We have come to dedicate a portion of that \
    field, as a final resting place for those who here gave their lives that that nation might \
    live. It is altogether fitting and proper that we should do this.\nThe Lord is my shepherd; I \
    shall not want. He maketh me to lie down in green pastures: he leadeth me beside the still \
    waters. He restoreth my soul: he leadeth me in the paths of righteousness for his name's sake.";

/// The most tokens on which each rule is tried.
const TRIAL_TOKENS: usize = 768;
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

/// The windows on which rules are tried. A `text` that is too short to tell them apart is not used.
pub(crate) fn for_trials(
    text: Option<&str>,
    tokenizer: &Tokenizer,
    context: usize,
) -> Result<Vec<Vec<u32>>> {
    let own = text.map(|text| tokenizer.encode(text)).transpose()?;
    let mut tokens = match own.filter(|tokens| tokens.len() >= WINDOW) {
        Some(tokens) => tokens,
        None => tokenizer.encode(&format!("{BUILT_IN}\n{MORE}"))?,
    };
    tokens.truncate(TRIAL_TOKENS);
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
    let count = BUILT_IN_TOKENS.min(architecture.settings.context);
    (1..=count)
        .map(|place| (place * PRIME_STRIDE % architecture.settings.vocabulary) as u32)
        .collect()
}
