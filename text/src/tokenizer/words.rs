//! The two halves of encoding: text to words, and words to ids.

use std::ops::Range;

use tokenizers::normalizer::Range::Normalized;
use tokenizers::{
    Model, Normalizer, NormalizerWrapper, OffsetReferential, OffsetType, PreTokenizedString,
    PreTokenizer, Result, Tokenizer,
};
use tritpack_ternary::Segmenter;

/// SentencePiece's stand-in for a space.
pub(super) const SPACE: &str = "\u{2581}";

/// A part of a text that no token reaches out of.
#[derive(PartialEq, Eq)]
pub(super) enum Word {
    Added(u32),
    /// Text for BPE, spelled as the tokens are.
    Text(String),
}

impl Word {
    pub(super) fn text_bytes(&self) -> usize {
        if let Self::Text(text) = self { text.len() } else { 0 }
    }
}

/// Where SentencePiece's space goes. No stage of the library puts one before a text that starts
/// with a space without also putting one after each added token.
#[derive(Clone, Copy)]
pub(super) struct Prefix {
    at_start: bool,
    after_added: bool,
    before_space: bool,
}

impl Prefix {
    /// The rule of a SentencePiece `segmenter`, for the start of a text or for a later stretch.
    pub(super) fn of(segmenter: &Segmenter, is_start: bool) -> Option<Self> {
        match *segmenter {
            Segmenter::BytePairs { .. } => None,
            Segmenter::Pieces { space_prefix, prefix_after_added, prefix_before_space, .. } => {
                Some(Self {
                    at_start: space_prefix && is_start,
                    after_added: space_prefix && prefix_after_added,
                    before_space: prefix_before_space,
                })
            }
        }
    }

    /// Spells `text`, which is the `first` word or follows an added token.
    fn spell(self, text: &str, first: bool) -> String {
        let spelled = text.replace(' ', SPACE);
        let is_due = if first { self.at_start } else { self.after_added };
        let is_there = !self.before_space && spelled.starts_with(SPACE);
        if is_due && !is_there { [SPACE, &spelled].concat() } else { spelled }
    }
}

/// Finds the added tokens in `text`, and normalizes and cuts the rest.
pub(super) fn cut(tokenizer: &Tokenizer, prefix: Option<Prefix>, text: &str) -> Result<Vec<Word>> {
    let added = tokenizer.get_added_vocabulary();
    words_of(tokenizer, prefix, added.extract_and_normalize(tokenizer.get_normalizer(), text))
}

/// As [`cut`], but an added token is ordinary text where `is_text` says so of its id and its bytes.
pub(super) fn cut_quoted(
    tokenizer: &Tokenizer,
    prefix: Option<Prefix>,
    text: &str,
    is_text: impl Fn(u32, Range<usize>) -> bool,
) -> Result<Vec<Word>> {
    let added = tokenizer.get_added_vocabulary();
    let found = added.extract_and_normalize(None::<&NormalizerWrapper>, text);
    let mut spans = Vec::new();
    let mut taken = 0;
    for (_, (start, end), tokens) in found.get_splits(OffsetReferential::Original, OffsetType::Byte)
    {
        if matches!(tokens.as_deref(), Some([token]) if !is_text(token.id, start..end)) {
            spans.extend([(taken..start.max(taken), None), (start..end, tokens.clone())]);
            taken = end;
        }
    }
    spans.push((taken..text.len(), None));

    let mut parts = PreTokenizedString::from(text);
    parts.split(|_, whole| {
        let part = |(span, tokens)| Some((whole.slice(Normalized(span))?, tokens));
        Ok(spans
            .drain(..)
            .filter(|(span, _)| !span.is_empty())
            .filter_map(part)
            .collect::<Vec<_>>())
    })?;
    if let Some(normalizer) = tokenizer.get_normalizer() {
        parts.normalize(|part| normalizer.normalize(part))?;
    }
    words_of(tokenizer, prefix, parts)
}

/// Cuts the `parts` that are no added tokens.
fn words_of(
    tokenizer: &Tokenizer,
    prefix: Option<Prefix>,
    mut parts: PreTokenizedString,
) -> Result<Vec<Word>> {
    if let Some(pre_tokenizer) = tokenizer.get_pre_tokenizer() {
        pre_tokenizer.pre_tokenize(&mut parts)?;
    }
    let parts = parts.get_splits(OffsetReferential::Normalized, OffsetType::None);
    let words = parts.into_iter().enumerate().map(|(place, (text, _, tokens))| {
        match (tokens.as_deref(), prefix) {
            (Some([token]), _) => Word::Added(token.id),
            (_, Some(prefix)) => Word::Text(prefix.spell(text, place == 0)),
            (_, None) => Word::Text(text.to_owned()),
        }
    });
    Ok(words.collect())
}

/// The tokens of `words`.
pub(super) fn ids(model: &impl Model, words: &[Word]) -> Result<Vec<u32>> {
    let mut ids = Vec::new();
    for word in words {
        match word {
            Word::Added(id) => ids.push(*id),
            Word::Text(text) => ids.extend(model.tokenize(text)?.iter().map(|token| token.id)),
        }
    }
    Ok(ids)
}
