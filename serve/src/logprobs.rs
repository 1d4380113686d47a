//! Log-probabilities, in the three layouts that clients know.

use serde::{Serialize, Serializer};
use tritpack_runtime::Score;
use tritpack_text::Tokenizer;

use crate::answer::Scored;
use crate::question::Shape;

/// The `logprobs` of a choice.
#[derive(Serialize)]
#[serde(untagged)]
pub(crate) enum Logprobs {
    Completion {
        tokens: Vec<String>,
        token_logprobs: Vec<Option<f32>>,
        top_logprobs: Vec<Option<ByName>>,
        text_offset: Vec<usize>,
    },
    LlamaCpp {
        content: Vec<Entry>,
    },
    Chat {
        content: Vec<Entry>,
        refusal: (),
    },
}

/// An object from tokens' names to their log-probabilities, the likeliest first.
pub(crate) struct ByName(Vec<(String, f32)>);

impl Serialize for ByName {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(name, logprob)| (name, logprob)))
    }
}

/// A token in a chat's layout. llama.cpp adds the id.
#[derive(Serialize)]
pub(crate) struct Entry {
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<u32>,
    token: String,
    bytes: Vec<u8>,
    logprob: f32,
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Vec<Entry>>,
}

impl Logprobs {
    pub fn new(shape: Shape, tokens: &[Scored], tokenizer: &Tokenizer) -> Self {
        match shape {
            Shape::Completion => {
                let scores = || tokens.iter().map(|scored| (scored.token, scored.score.as_ref()));
                let top = |(token, score): (u32, Option<&Score>)| {
                    score.map(|score| by_name(token, score, tokenizer))
                };
                Self::Completion {
                    tokens: scores().map(|(token, _)| name(&tokenizer.spell(token))).collect(),
                    token_logprobs: scores().map(|(_, score)| Some(score?.logprob)).collect(),
                    top_logprobs: scores().map(top).collect(),
                    text_offset: tokens.iter().map(|scored| scored.offset).collect(),
                }
            }
            Shape::LlamaCpp => Self::LlamaCpp { content: entries(tokens, true, tokenizer) },
            Shape::Chat => Self::Chat { content: entries(tokens, false, tokenizer), refusal: () },
        }
    }
}

/// A token's text, or OpenAI's spelling of bytes that are no text.
fn name(bytes: &[u8]) -> String {
    match str::from_utf8(bytes) {
        Ok(text) => text.to_owned(),
        Err(_) => bytes.iter().fold("bytes:".into(), |name, byte| format!("{name}\\x{byte:02x}")),
    }
}

/// The likeliest tokens and, as OpenAI has it, always the `token` that stands in their place.
fn by_name(token: u32, score: &Score, tokenizer: &Tokenizer) -> ByName {
    let mut named: Vec<(String, f32)> = Vec::new();
    for &(token, logprob) in score.top.iter().chain(&[(token, score.logprob)]) {
        let name = name(&tokenizer.spell(token));
        // Two tokens can have one name, such as a letter and its byte. The likelier keeps it.
        if named.iter().all(|(other, _)| *other != name) {
            named.push((name, logprob));
        }
    }
    ByName(named)
}

fn entries(tokens: &[Scored], with_ids: bool, tokenizer: &Tokenizer) -> Vec<Entry> {
    let entry = |token: u32, logprob: f32, top_logprobs| {
        let bytes = tokenizer.spell(token);
        Entry { id: with_ids.then_some(token), token: name(&bytes), bytes, logprob, top_logprobs }
    };
    let with_top = |scored: &Scored| {
        let score = scored.score.as_ref()?;
        let top = score.top.iter().map(|&(token, logprob)| entry(token, logprob, None));
        Some(entry(scored.token, score.logprob, Some(top.collect())))
    };
    tokens.iter().filter_map(with_top).collect()
}
