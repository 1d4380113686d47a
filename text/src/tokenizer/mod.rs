//! Text to tokens and back, rebuilt from a vocabulary alone.

mod build;
mod probe;
mod reach;
mod sentencepiece;
pub(crate) mod spelling;
mod stretches;
#[cfg(test)]
pub(crate) mod tests;
mod words;

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use tokenizers::models::bpe::BPE;
use tritpack_ternary::{Code, Error, Model, Result, Segmenter, TokenKind, Vocabulary};

pub use self::probe::probe_tokenizer;
use self::reach::Reach;
pub use self::spelling::Characters;
use self::words::Word;
use crate::Grammars;
use crate::chat::{self, Conventions, Rendered};

/// A model's tokenizer.
pub struct Tokenizer {
    cutter: tokenizers::Tokenizer,
    /// The model with all tokens, which takes as long to build as a small LLM takes to load.
    whole: OnceLock<Result<BPE>>,
    /// How many times words were turned into tokens before there was one.
    early_uses: AtomicUsize,
    vocabulary: Arc<Vocabulary>,
    /// The most bytes of a text that may pass without the end of a word.
    longest_word: usize,
    conventions: OnceLock<Conventions>,
    grammars: Arc<Grammars>,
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
        let logit_count = model.architecture().map(|known| known.settings.vocabulary);
        let logit_count = logit_count.unwrap_or(vocabulary.tokens.len());
        Self::of(vocabulary, logit_count)
    }

    fn of(vocabulary: Arc<Vocabulary>, logit_count: usize) -> Result<Self> {
        Ok(Self {
            cutter: build::cutter(&vocabulary).map_err(invalid)?,
            whole: OnceLock::new(),
            early_uses: AtomicUsize::new(0),
            longest_word: stretches::MOST_BYTES,
            conventions: OnceLock::new(),
            grammars: Arc::new(Grammars::new(vocabulary.clone(), logit_count)),
            vocabulary,
        })
    }

    /// Does now what a long text would do first, and so finds any fault in the merges.
    pub fn prepare(&self) -> Result<()> {
        self.whole().map(drop)
    }

    fn whole(&self) -> Result<&BPE> {
        let build = || build::model(&self.vocabulary, |_| true).map_err(invalid);
        self.whole.get_or_init(build).as_ref().map_err(Error::clone)
    }

    /// The tokens of `words`. The first few short texts each get a model of just their tokens.
    fn ids(&self, words: &[Word]) -> Result<Vec<u32>> {
        const MOST_USES: usize = 2;
        const MOST_BYTES: usize = 1024;
        let is_early = self.whole.get().is_none()
            && words.iter().map(Word::text_bytes).sum::<usize>() <= MOST_BYTES
            && self.early_uses.fetch_add(1, Ordering::Relaxed) < MOST_USES;
        if !is_early {
            return words::ids(self.whole()?, words).map_err(invalid);
        }
        let reach = Reach::of(words);
        let model = build::model(&self.vocabulary, |token| reach.may_hold(token));
        model.and_then(|model| words::ids(&model, words)).map_err(invalid)
    }

    /// The most memory that tokenizing takes for each byte of the longest word.
    pub const BYTES_PER_WORD_BYTE: usize = 500;

    /// Refuses texts in which more `bytes` pass without the end of a word.
    pub fn limit_words(&mut self, bytes: usize) {
        self.longest_word = bytes;
    }

    /// A length that no token's text exceeds.
    pub fn longest_token(&self) -> usize {
        let is_byte_level = matches!(self.vocabulary.segmenter, Segmenter::BytePairs { .. });
        let length =
            |(text, &kind): (&str, &TokenKind)| match is_byte_level && kind == TokenKind::Normal {
                true => text.chars().count(),
                false => text.len(),
            };
        self.vocabulary.tokens.iter().zip(&self.vocabulary.kinds).map(length).max().unwrap_or(0)
    }

    /// What compiles grammars for its tokens.
    pub fn grammars(&self) -> &Arc<Grammars> {
        &self.grammars
    }

    pub(crate) fn vocabulary(&self) -> &Vocabulary {
        &self.vocabulary
    }

    pub(crate) fn conventions(&self) -> &Conventions {
        self.conventions.get_or_init(|| Conventions::of(&self.vocabulary))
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
        let longest = 4 * self.vocabulary.tokens.iter().map(str::len).max().unwrap_or(1);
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

    /// The tokens of `text`, and no others.
    pub fn encode_bare(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_bare_within(text, usize::MAX)
    }

    /// As [`Self::encode_bare`], but gives up as soon as there are more than `context` tokens.
    pub fn encode_bare_within(&self, text: &str, context: usize) -> Result<Vec<u32>> {
        self.encode_quoted(text, &[], context)
    }

    /// The same for a chat's prompt, in which only the template's own text gives reserved tokens.
    pub(crate) fn encode_rendered(&self, prompt: &Rendered, context: usize) -> Result<Vec<u32>> {
        self.encode_quoted(&prompt.text, &prompt.quoted, context)
    }

    fn encode_quoted(&self, text: &str, quoted: &[usize], context: usize) -> Result<Vec<u32>> {
        // A long run of letters is one stretch, which would take long to find too long.
        if text.len() > stretches::USUAL_BYTES {
            self.check_room(text, context)?;
        }
        let stretches =
            stretches::of(text, &self.vocabulary, stretches::USUAL_BYTES, self.longest_word)?;
        self.encode_stretches(&stretches, quoted, context)
    }

    /// The tokens of the text that `stretches` make up, unless they are more than `context`. No
    /// reserved token holds the characters at the `quoted` offsets.
    fn encode_stretches(
        &self,
        stretches: &[&str],
        quoted: &[usize],
        context: usize,
    ) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        let mut start = 0;
        for (place, stretch) in stretches.iter().enumerate() {
            let prefix = words::Prefix::of(&self.vocabulary.segmenter, place == 0);
            let is_quoted = |span: Range<usize>| {
                let first = quoted.partition_point(|&offset| offset < start + span.start);
                quoted.get(first).is_some_and(|&offset| offset < start + span.end)
            };
            if is_quoted(0..stretch.len()) {
                let quoting = &self.conventions().quoting;
                let is_text = |id, span| quoting.is_reserved(id) && is_quoted(span);
                for word in
                    words::cut_quoted(&self.cutter, prefix, stretch, is_text).map_err(invalid)?
                {
                    ids.extend(self.quoted_ids(word)?);
                }
            } else {
                let words = words::cut(&self.cutter, prefix, stretch).map_err(invalid)?;
                ids.extend(self.ids(&words)?);
            }
            if ids.len() > context {
                return Err(too_long(stretches.iter().map(|text| text.len()).sum(), context));
            }
            start += stretch.len();
        }
        Ok(ids)
    }

    /// The tokens of `word`. The merges know the added tokens too, so where they make a reserved
    /// one of its text, that is taken character by character.
    fn quoted_ids(&self, word: Word) -> Result<Vec<u32>> {
        let quoting = &self.conventions().quoting;
        let is_reserved = |id: u32| quoting.is_reserved(id) && Some(id) != self.vocabulary.unknown;
        let is_added = matches!(word, Word::Added(_));
        let mut ids = Vec::new();
        for id in self.ids(&[word])? {
            if is_added || !is_reserved(id) {
                ids.push(id);
                continue;
            }
            let text = &self.vocabulary.tokens[id as usize];
            let parts =
                self.ids(&text.chars().map(|c| Word::Text(c.into())).collect::<Vec<_>>())?;
            if parts.iter().copied().any(is_reserved) {
                let message = format!("the model can read {text:?} only as a control token");
                return Err(Error::refused(Code::InvalidText, message, "leave it out of the chat"));
            }
            ids.extend(parts);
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
        spelling::said(&self.vocabulary, token)
    }

    /// What a control token adds to a chat's answer all the same, since it is one of its tags.
    pub fn control_tag(&self, token: u32) -> &'static str {
        chat::control_tag(&self.vocabulary, token).unwrap_or_default()
    }

    /// The text of `tokens`, without control tokens.
    pub fn decode(&self, tokens: &[u32]) -> String {
        let bytes: Vec<u8> = tokens.iter().flat_map(|&token| self.say(token)).collect();
        String::from_utf8_lossy(&bytes).into_owned()
    }
}
