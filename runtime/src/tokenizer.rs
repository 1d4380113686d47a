//! Text to tokens and back, rebuilt from a vocabulary alone.

use std::collections::HashSet;

use tokenizers::decoders::byte_fallback::ByteFallback;
use tokenizers::decoders::fuse::Fuse;
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::normalizers::{NFC, Replace};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::digits::Digits;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::pre_tokenizers::punctuation::Punctuation;
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{AddedToken, PreTokenizerWrapper, SplitDelimiterBehavior};
use tritpack_ternary::{Error, Model, Result, Segmenter, Step, TokenKind, Vocabulary};

use crate::chat;

/// SentencePiece's stand-in for a space.
const SPACE: char = '\u{2581}';

/// A model's tokenizer.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    vocabulary: std::sync::Arc<Vocabulary>,
}

fn invalid(cause: tokenizers::Error) -> Error {
    Error::damaged("invalid_tokenizer", format!("the tokenizer does not work: {cause}"))
}

impl Tokenizer {
    /// The tokenizer of `model`.
    pub fn new(model: &Model) -> Result<Self> {
        let vocabulary = model.vocabulary.clone()?;
        Ok(Self { inner: build(&vocabulary).map_err(invalid)?, vocabulary })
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

    /// Refuses a text that plainly has more than `context` tokens, without the memory that
    /// tokenizing it takes, which is a hundred times its size.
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
        Err(Error::refused("context_exceeded", message, "use a shorter text"))
    }

    /// The tokens of a conversation in which the user has said `message`.
    pub fn encode_chat(&self, message: &str) -> Result<Vec<u32>> {
        self.encode_bare(&chat::render(&self.vocabulary, message)?)
    }

    pub(crate) fn encode_bare(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.inner.encode_fast(text, false).map_err(invalid)?.get_ids().to_vec())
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

fn build(vocabulary: &Vocabulary) -> tokenizers::Result<tokenizers::Tokenizer> {
    let ids: Vocab = vocabulary.tokens.iter().cloned().zip(0..).collect();
    let mut tokenizer = match &vocabulary.segmenter {
        Segmenter::BytePairs { split, merges, ignore_merges, nfc } => {
            let pairs = merges.iter().filter_map(|merge| merge.split_once(' '));
            let merges = pairs.map(|(left, right)| (left.to_owned(), right.to_owned())).collect();
            let model = BPE::builder().vocab_and_merges(ids, merges).ignore_merges(*ignore_merges);
            let steps = split.steps.iter().map(pre_tokenizer).collect::<tokenizers::Result<_>>()?;
            let mut tokenizer = tokenizers::Tokenizer::new(model.build()?);
            tokenizer.with_normalizer(nfc.then_some(NFC))?;
            tokenizer.with_pre_tokenizer(Some(Sequence::new(steps)));
            tokenizer.with_decoder(Some(ByteLevel::default()));
            tokenizer
        }
        Segmenter::Pieces { scores, space_prefix, prefix_after_added } => {
            let mut model = BPE::builder().vocab_and_merges(ids, merges(vocabulary, scores));
            if let Some(unknown) = vocabulary.unknown {
                model = model.unk_token(vocabulary.tokens[unknown as usize].clone());
            }
            let prefix = match (space_prefix, prefix_after_added) {
                (true, true) => PrependScheme::Always,
                (true, false) => PrependScheme::First,
                (false, _) => PrependScheme::Never,
            };
            let mut tokenizer =
                tokenizers::Tokenizer::new(model.byte_fallback(true).fuse_unk(true).build()?);
            tokenizer.with_pre_tokenizer(Some(Metaspace::new(SPACE, prefix, false)));
            // The leading space is kept: what is decoded here continues a prompt.
            let spaces = Replace::new(SPACE.to_string(), " ")?;
            let steps = vec![spaces.into(), ByteFallback::new().into(), Fuse::new().into()];
            tokenizer.with_decoder(Some(tokenizers::decoders::sequence::Sequence::new(steps)));
            tokenizer
        }
    };
    let added = vocabulary.tokens.iter().zip(&vocabulary.kinds).zip(0..).filter_map(
        |((text, kind), id)| {
            let special = matches!(kind, TokenKind::Control | TokenKind::Unknown);
            let [left, right] = vocabulary.strips.each_ref().map(|ids| ids.contains(&id));
            (special || *kind == TokenKind::UserDefined).then(|| {
                AddedToken::from(text, special).normalized(false).lstrip(left).rstrip(right)
            })
        },
    );
    tokenizer.add_tokens(added)?;
    Ok(tokenizer)
}

fn pre_tokenizer(step: &Step) -> tokenizers::Result<PreTokenizerWrapper> {
    Ok(match *step {
        Step::Pattern(pattern) => Split::new(
            SplitPattern::Regex(pattern.into()),
            SplitDelimiterBehavior::Isolated,
            false,
        )?
        .into(),
        Step::Digits { individual } => Digits::new(individual).into(),
        Step::Punctuation => Punctuation::new(SplitDelimiterBehavior::Contiguous).into(),
        Step::ByteLevel { pattern } => ByteLevel::new(false, false, pattern).into(),
    })
}

/// SentencePiece lists no merges: it joins any two neighbours that make a piece, the piece with
/// the highest score first.
fn merges(vocabulary: &Vocabulary, scores: &[f32]) -> Vec<(String, String)> {
    // The longest piece that SentencePiece's trainer allows, which also bounds the work here.
    const LONGEST: usize = 512;
    let normal = vocabulary.tokens.iter().zip(&vocabulary.kinds).zip(scores);
    let normal =
        normal.filter(|((text, kind), _)| **kind == TokenKind::Normal && text.len() <= LONGEST);
    let mut pieces: Vec<(&str, f32)> =
        normal.map(|((text, _), &score)| (text.as_str(), score)).collect();
    let known: HashSet<&str> = pieces.iter().map(|&(text, _)| text).collect();
    pieces.sort_by(|a, b| b.1.total_cmp(&a.1));
    // Of two ways to make one piece, transformers ranks the one with the longer left part first.
    let cuts = pieces
        .iter()
        .flat_map(|(text, _)| text.char_indices().rev().map(|(at, _)| text.split_at(at)));
    let pairs = cuts.filter(|(left, right)| known.contains(left) && known.contains(right));
    pairs.map(|(left, right)| (left.to_owned(), right.to_owned())).collect()
}
