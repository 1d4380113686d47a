//! What a model's templates show of how it thinks and calls tools.

use std::sync::OnceLock;

use tritpack_ternary::{TokenKind, Vocabulary};

use super::quoting::Quoting;
use super::tools::CallForm;
use crate::tokenizer::spelling;

pub(super) const THOUGHT_START: &str = "<think>";
pub(super) const THOUGHT_END: &str = "</think>";
pub(super) const CALL_START: &str = "<tool_call>";
pub(super) const CALL_END: &str = "</tool_call>";
/// Llama 3 may put this before a call.
pub(super) const PYTHON_TAG: &str = "<|python_tag|>";

pub(crate) struct Conventions {
    /// Whether an answer may begin with a thought.
    pub(super) thinks: bool,
    /// Whether a template reads `enable_thinking`.
    pub(super) has_thinking_switch: bool,
    pub(crate) quoting: Quoting,
    call_form: OnceLock<Option<CallForm>>,
}

impl Conventions {
    pub(crate) fn of(vocabulary: &Vocabulary) -> Self {
        let mentions = |word| vocabulary.templates.iter().any(|(_, text)| text.contains(word));
        let tags = [THOUGHT_START, THOUGHT_END];
        Self {
            thinks: tags.into_iter().any(mentions)
                || tags.into_iter().all(|tag| vocabulary.id_of(tag).is_some()),
            has_thinking_switch: mentions("enable_thinking"),
            quoting: Quoting::new(vocabulary),
            call_form: OnceLock::new(),
        }
    }

    /// How the template writes a call, if it does so in a known way.
    pub(super) fn call_form(&self, vocabulary: &Vocabulary) -> Option<CallForm> {
        *self.call_form.get_or_init(|| CallForm::of(vocabulary))
    }
}

/// The tag of an answer that `token` is, if the vocabulary has it as a control token. Other control
/// tokens are left out of a text, but these must reach the [`Reader`](super::Reader).
pub(crate) fn control_tag(vocabulary: &Vocabulary, token: u32) -> Option<&'static str> {
    let text = vocabulary.tokens.get(token as usize)?;
    let mut tags = [THOUGHT_START, THOUGHT_END, CALL_START, CALL_END].into_iter();
    tags.find(|tag| vocabulary.kinds[token as usize] == TokenKind::Control && *tag == text)
}

/// What `token` adds to the text that a grammar matches.
pub(crate) fn said(vocabulary: &Vocabulary, token: u32) -> Vec<u8> {
    control_tag(vocabulary, token).map_or_else(|| spelling::said(vocabulary, token), Vec::from)
}
