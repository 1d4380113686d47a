//! A generation in the making, which shows its text as that becomes certain.

use tritpack_runtime::Event;
use tritpack_text::{Characters, Parts, Reader, Tokenizer};

use crate::generate::Task;
use crate::{Delta, Generation, Result};

pub(crate) struct Draft<'a> {
    tokenizer: &'a Tokenizer,
    characters: Characters,
    is_chat: bool,
    reader: Reader,
    parts: Parts,
    prompt: Vec<u32>,
    tokens: Vec<u32>,
    logprobs: Vec<f32>,
}

impl<'a> Draft<'a> {
    pub fn new(tokenizer: &'a Tokenizer, task: Task) -> Self {
        Self {
            tokenizer,
            characters: Characters::default(),
            is_chat: task.reader.is_some(),
            reader: task.reader.unwrap_or_default(),
            parts: Parts::default(),
            prompt: task.prompt,
            tokens: Vec::new(),
            logprobs: Vec::new(),
        }
    }

    /// Takes the scheduler's next event, and returns whether `on_delta` wants to go on.
    pub fn take(&mut self, event: Event, mut on_delta: impl FnMut(Delta) -> bool) -> Result<bool> {
        match event {
            Event::Token { token, score } => {
                self.tokens.push(token);
                self.logprobs.extend(score.map(|score| score.logprob));
                if self.tokenizer.is_stop(token) {
                    return Ok(true);
                }
                let mut text = self.characters.push(&self.tokenizer.say(token), false);
                if self.is_chat {
                    text += self.tokenizer.control_tag(token);
                }
                // The caller can stop after any token, even one that shows nothing yet.
                let shown = self.show(&text, false, &mut on_delta);
                Ok(shown.unwrap_or_else(|| on_delta(Delta::Content(""))))
            }
            Event::Failed(error) => Err(error),
            Event::Prompt { .. } | Event::End(_) => Ok(true),
        }
    }

    /// Reads `text`, and returns what `on_delta` says if there was anything to show it.
    fn show(
        &mut self,
        text: &str,
        is_last: bool,
        on_delta: impl FnMut(Delta) -> bool,
    ) -> Option<bool> {
        let parts = self.reader.push(text, is_last);
        let thought = (!parts.reasoning.is_empty()).then_some(Delta::Reasoning(&parts.reasoning));
        let content = (!parts.content.is_empty()).then_some(Delta::Content(&parts.content));
        let goes_on = thought.into_iter().chain(content).map(on_delta).reduce(|a, b| a && b);
        self.parts.append(parts);
        goes_on
    }

    /// Shows what is left of the text.
    pub fn finish(mut self, on_delta: impl FnMut(Delta) -> bool) -> Generation {
        let rest = self.characters.push(&[], true);
        self.show(&rest, true, on_delta);
        let Parts { reasoning, content, calls } = self.parts;
        Generation {
            prompt_token_ids: self.prompt,
            token_ids: self.tokens,
            text: content,
            reasoning_content: (!reasoning.is_empty()).then_some(reasoning),
            tool_calls: calls,
            logprobs: self.logprobs,
        }
    }
}
