//! Text to tokens and back, rebuilt from a vocabulary alone.

mod build;
mod probe;
mod sentencepiece;
mod stretches;
#[cfg(test)]
mod tests;
mod words;

use tritpack_ternary::{Code, Error, Model, Result, Vocabulary};

pub use self::probe::probe_tokenizer;
use crate::chat;

/// A model's tokenizer.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    vocabulary: std::sync::Arc<Vocabulary>,
}

fn invalid(cause: tokenizers::Error) -> Error {
    Error::damaged(Code::InvalidTokenizer, format!("the tokenizer does not work: {cause}"))
}

impl Tokenizer {
    /// The tokenizer of `model`.
    pub fn new(model: &Model) -> Result<Self> {
        let vocabulary = model.vocabulary.clone()?;
        let model = build::model(&vocabulary, |_| true).map_err(invalid)?;
        Ok(Self { inner: build::tokenizer(&vocabulary, model).map_err(invalid)?, vocabulary })
    }

    /// The token that is put before every text, if one is.
    pub fn bos(&self) -> Option<u32> {
        self.vocabulary.bos.filter(|_| self.vocabulary.add_bos)
    }

    /// Whether `token` ends a generation.
    pub fn is_stop(&self, token: u32) -> bool {
        self.vocabulary.stops.contains(&token)
    }

    /// The tokens of `text`, with the start and end tokens that the model expects.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let eos = self.vocabulary.stops.first().copied().filter(|_| self.vocabulary.add_eos);
        Ok(self.bos().into_iter().chain(self.encode_bare(text)?).chain(eos).collect())
    }

    /// Refuses a text that plainly has more than `context` tokens, without tokenizing it.
    pub fn check_room(&self, text: &str, context: usize) -> Result<()> {
        // White space may be stripped, and normalization makes one character of at most four.
        let longest = 4 * self.vocabulary.tokens.iter().map(String::len).max().unwrap_or(1);
        if text
            .chars()
            .filter(|c| !c.is_whitespace())
            .nth(context.saturating_mul(longest))
            .is_none()
        {
            return Ok(());
        }
        let message = format!(
            "{} bytes of text do not fit the model's context of {context} tokens",
            text.len()
        );
        Err(Error::refused(Code::ContextExceeded, message, "use a shorter text"))
    }

    /// The tokens of a conversation in which the user has said `message`.
    pub fn encode_chat(&self, message: &str) -> Result<Vec<u32>> {
        self.encode_bare(&chat::render(&self.vocabulary, message)?)
    }

    pub(crate) fn encode_bare(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_stretches(&stretches::of(text, &self.vocabulary, stretches::USUAL_BYTES)?)
    }

    /// The tokens of the text that `stretches` make up.
    fn encode_stretches(&self, stretches: &[&str]) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        for (place, stretch) in stretches.iter().enumerate() {
            let prefix = words::Prefix::of(&self.vocabulary.segmenter, place == 0);
            let words = words::cut(&self.inner, prefix, stretch).map_err(invalid)?;
            ids.extend(words::ids(self.inner.get_model(), &words).map_err(invalid)?);
        }
        Ok(ids)
    }

    /// The text of `tokens`, without control tokens.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.inner.decode(tokens, true).map_err(invalid)
    }

    /// Gives the text that each further token completes. A character may take several tokens.
    pub fn stream(&self) -> impl FnMut(u32) -> Result<String> {
        let mut stream = self.inner.decode_stream(true);
        move |token| stream.step(token).map(Option::unwrap_or_default).map_err(invalid)
    }
}
