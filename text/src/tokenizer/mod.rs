//! Text to tokens and back, rebuilt from a vocabulary alone.

mod build;
mod probe;
mod sentencepiece;
mod spelling;
mod stretches;
#[cfg(test)]
mod tests;
mod words;

use tritpack_ternary::{Code, Error, Model, Result, TokenKind, Vocabulary};

pub use self::probe::probe_tokenizer;
use crate::chat::{self, Message};

/// A model's tokenizer.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    vocabulary: std::sync::Arc<Vocabulary>,
}

fn invalid(cause: tokenizers::Error) -> Error {
    Error::damaged(Code::InvalidTokenizer, format!("the tokenizer does not work: {cause}"))
}

fn too_long(bytes: usize, context: usize) -> Error {
    let message =
        format!("{bytes} bytes of text do not fit the model's context of {context} tokens");
    Error::refused(Code::ContextExceeded, message, "use a shorter text")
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

    /// The tokens that end a generation.
    pub fn stops(&self) -> &[u32] {
        &self.vocabulary.stops
    }

    /// Whether `token` ends a generation.
    pub fn is_stop(&self, token: u32) -> bool {
        self.vocabulary.stops.contains(&token)
    }

    /// The tokens of `text`, with the start and end tokens that the model expects.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_within(text, usize::MAX)
    }

    /// As [`Self::encode`], but gives up as soon as the text itself has more than `context` tokens.
    pub fn encode_within(&self, text: &str, context: usize) -> Result<Vec<u32>> {
        let eos = self.vocabulary.stops.first().copied().filter(|_| self.vocabulary.add_eos);
        let bare = self.encode_bare_within(text, context)?;
        Ok(self.bos().into_iter().chain(bare).chain(eos).collect())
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
        Err(too_long(text.len(), context))
    }

    /// The tokens of a conversation in which the user has said `message`.
    pub fn encode_chat(&self, message: &str) -> Result<Vec<u32>> {
        self.encode_bare(&self.render_conversation(&[Message { role: "user", content: message }])?)
    }

    /// The text that asks the model for the turn after `messages`. It has its own start token.
    pub fn render_conversation(&self, messages: &[Message]) -> Result<String> {
        chat::render_prompt(&self.vocabulary, messages, ())
    }

    /// The tokens of `text`, and no others.
    pub fn encode_bare(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_bare_within(text, usize::MAX)
    }

    /// As [`Self::encode_bare`], but gives up as soon as there are more than `context` tokens.
    pub fn encode_bare_within(&self, text: &str, context: usize) -> Result<Vec<u32>> {
        // A long run of letters is one stretch, which would take long to find too long.
        if text.len() > stretches::USUAL_BYTES {
            self.check_room(text, context)?;
        }
        let stretches = stretches::of(text, &self.vocabulary, stretches::USUAL_BYTES)?;
        self.encode_stretches(&stretches, context)
    }

    /// The tokens of the text that `stretches` make up, unless they are more than `context`.
    fn encode_stretches(&self, stretches: &[&str], context: usize) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        for (place, stretch) in stretches.iter().enumerate() {
            let prefix = words::Prefix::of(&self.vocabulary.segmenter, place == 0);
            let words = words::cut(&self.inner, prefix, stretch).map_err(invalid)?;
            ids.extend(words::ids(self.inner.get_model(), &words).map_err(invalid)?);
            if ids.len() > context {
                return Err(too_long(stretches.iter().map(|text| text.len()).sum(), context));
            }
        }
        Ok(ids)
    }

    /// The bytes that `token` stands for, which need not be whole characters. A control token has
    /// its name, and a row of the embedding beyond the vocabulary has nothing.
    pub fn spell(&self, token: u32) -> Vec<u8> {
        spelling::of(&self.vocabulary, token as usize).unwrap_or_default()
    }

    /// What `token` adds to a text: its spelling, unless it is a control token.
    pub fn say(&self, token: u32) -> Vec<u8> {
        match self.vocabulary.kinds.get(token as usize) {
            Some(TokenKind::Control | TokenKind::Unknown) => Vec::new(),
            _ => self.spell(token),
        }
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
