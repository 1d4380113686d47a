//! A vocabulary as the parts of the `tokenizers` library.

use std::collections::HashSet;

use tokenizers::models::bpe::{BPE, BpeBuilder, Merges, Vocab};
use tokenizers::normalizers::NFC;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::digits::Digits;
use tokenizers::pre_tokenizers::punctuation::Punctuation;
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{AddedToken, PreTokenizerWrapper, Result, SplitDelimiterBehavior, Tokenizer};
use tritpack_ternary::{Segmenter, Step, TokenKind, Vocabulary};

/// The start of every model. The library's cache of words belongs to the thread and outlives its
/// model, so a process that opens many models would grow with each.
pub(super) fn bpe() -> BpeBuilder {
    BPE::builder().cache_capacity(0)
}

/// The id of each token that is not ordinary text, and of each other whose text `keep` accepts.
pub(super) fn ids(vocabulary: &Vocabulary, keep: impl Fn(&str) -> bool) -> Vocab {
    let tokens = vocabulary.tokens.iter().zip(&vocabulary.kinds).zip(0..);
    let kept = tokens.filter(|&((text, &kind), id)| {
        kind.is_added() || kind == TokenKind::Byte || Some(id) == vocabulary.unknown || keep(text)
    });
    kept.map(|((text, _), id)| (text.to_owned(), id)).collect()
}

/// The model that turns words into ids, short of the tokens that `keep` rejects. Of a text that it
/// accepts, `keep` must also accept every part.
pub(super) fn model(vocabulary: &Vocabulary, keep: impl Fn(&str) -> bool) -> Result<BPE> {
    let ids = ids(vocabulary, &keep);
    match &vocabulary.segmenter {
        Segmenter::BytePairs { merges, ignore_merges, .. } => {
            let merges = listed_merges(merges.iter().filter_map(|pair| pair.split_once(' ')), keep);
            bpe().vocab_and_merges(ids, merges).ignore_merges(*ignore_merges).build()
        }
        Segmenter::Pieces { scores, .. } => {
            let merges = scored_merges(vocabulary, scores, keep);
            let mut model = bpe().vocab_and_merges(ids, merges);
            if let Some(unknown) = vocabulary.unknown {
                model = model.unk_token(vocabulary.tokens[unknown as usize].to_owned());
            }
            model.byte_fallback(true).fuse_unk(true).build()
        }
    }
}

/// Those of `pairs` whose result `keep` accepts.
pub(super) fn listed_merges<'a>(
    pairs: impl Iterator<Item = (&'a str, &'a str)>,
    keep: impl Fn(&str) -> bool,
) -> Merges {
    let mut joined = String::new();
    let kept = pairs.filter(|&(left, right)| {
        joined.clear();
        joined.extend([left, right]);
        keep(&joined)
    });
    kept.map(|(left, right)| (left.to_owned(), right.to_owned())).collect()
}

/// SentencePiece lists no merges: it joins any two neighbours that make a piece, the piece with
/// the highest score first.
fn scored_merges(vocabulary: &Vocabulary, scores: &[f32], keep: impl Fn(&str) -> bool) -> Merges {
    // The longest piece that SentencePiece's trainer allows, which also bounds the work here.
    const LONGEST: usize = 512;
    let tokens = vocabulary.tokens.iter().zip(&vocabulary.kinds).zip(scores);
    let merged =
        tokens.filter(|((text, kind), _)| kind.is_merged() && text.len() <= LONGEST && keep(text));
    let mut pieces: Vec<(&str, f32)> = merged.map(|((text, _), &score)| (text, score)).collect();
    let known: HashSet<&str> = pieces.iter().map(|&(text, _)| text).collect();
    pieces.sort_by(|a, b| b.1.total_cmp(&a.1));
    // Of two ways to make one piece, transformers ranks the one with the longer left part first.
    let cuts = pieces
        .iter()
        .flat_map(|(text, _)| text.char_indices().rev().map(|(at, _)| text.split_at(at)));
    let pairs = cuts.filter(|(left, right)| known.contains(left) && known.contains(right));
    pairs.map(|(left, right)| (left.to_owned(), right.to_owned())).collect()
}

/// A model that is enough to cut texts into words.
pub(super) fn only_added(vocabulary: &Vocabulary) -> Result<BPE> {
    bpe().vocab_and_merges(ids(vocabulary, |_| false), Vec::new()).build()
}

/// The stages that cut texts into words. SentencePiece's spaces are left to [`super::words::cut`].
pub(super) fn cutter(vocabulary: &Vocabulary) -> Result<Tokenizer> {
    let mut tokenizer = Tokenizer::new(only_added(vocabulary)?);
    if let Segmenter::BytePairs { split, nfc, .. } = &vocabulary.segmenter {
        let steps = split.steps.iter().map(pre_tokenizer).collect::<Result<_>>()?;
        tokenizer.with_normalizer(nfc.then_some(NFC))?;
        tokenizer.with_pre_tokenizer(Some(Sequence::new(steps)));
    }
    tokenizer.add_tokens(added_tokens(vocabulary).map(|(_, token)| token))?;
    Ok(tokenizer)
}

/// The added tokens with their ids, each to be looked for in the text as it is given.
pub(super) fn added_tokens(vocabulary: &Vocabulary) -> impl Iterator<Item = (u32, AddedToken)> {
    let strips: [HashSet<u32>; 2] = vocabulary.strips.clone().map(HashSet::from_iter);
    let tokens = (0..).zip(vocabulary.tokens.iter().zip(&vocabulary.kinds));
    tokens.filter(|(_, (_, kind))| kind.is_added()).map(move |(id, (text, &kind))| {
        let [left, right] = strips.each_ref().map(|ids| ids.contains(&id));
        let token = AddedToken::from(text, kind != TokenKind::UserDefined);
        (id, token.normalized(false).lstrip(left).rstrip(right))
    })
}

fn pre_tokenizer(step: &Step) -> Result<PreTokenizerWrapper> {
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
