//! Encodes the same texts with a checkpoint's own tokenizer and with the one that GGUF will hold.
//!
//! Two whole tokenizers would take more time and memory than the rest of a conversion. So each side
//! first cuts the texts into words, and then builds its model from the tokens within their reach.

use tokenizers::models::bpe::BPE;
use tokenizers::{NormalizerWrapper, PreTokenizerWrapper};
use tritpack_ternary::{Code, Error, Original, Pipeline, Result, Segmenter, Vocabulary, Warning};

use super::reach::Reach;
use super::sentencepiece::Pieces;
use super::words::{self, Prefix, Word};
use super::{build, invalid};

/// Each is short, since it may be shown as the example.
const TEXTS: &[&str] = &[
    "The king said unto them, Go.",
    " a leading space",
    "  two of them, and two more  ",
    "three   and         nine spaces",
    "                   nineteen",
    "a line\nand\n\nmore\r\n\n\n  lines\n",
    "\tif x:\n\t\treturn\n    else: \n",
    "1 12 123 1234 12345 1234567890",
    "3.14, -42%, $1,000.50 in 2024th",
    "It's, WE'LL, they'Re, o'clock",
    "camelCase HTTPServer snake_case a/b//\n",
    "(\"Well...\") -- [x]+=<y>?!",
    "café naïve Ünïcödé Straße",
    "cafe\u{301} A\u{30a} \u{1112}\u{1161}\u{11ab}",
    "ﬁne ½² Ｗide a\u{a0}b\u{3000}c",
    "Привет, мир! Γειά σου",
    "你好，世界。日本語のテキスト 한국어",
    "مرحبا ١٢٣ שלום",
    "नमस्ते दुनिया สวัสดี",
    "🦙 👩\u{200d}🚀 \u{10348}\u{10349}",
    "\u{2581}marked \u{1}\u{7f}",
];

/// What one tokenizer makes of one text.
struct Reading {
    words: Vec<Word>,
    ids: Vec<u32>,
}

/// Compares a vocabulary with the tokenizer that it was derived from, if it was.
///
/// A difference from the `tokenizers` library is refused. One from SentencePiece is warned of, since
/// transformers does not run SentencePiece either, and derives merges from its scores as we do.
pub fn probe_tokenizer(vocabulary: &Vocabulary) -> Result<Vec<Warning>> {
    let Some(original) = &vocabulary.original else { return Ok(Vec::new()) };
    let texts = texts(vocabulary, original);
    let ours = written(vocabulary, &texts).map_err(invalid)?;
    let theirs = match original {
        Original::Pipeline(pipeline) => by_pipeline(vocabulary, pipeline, &texts),
        Original::SentencePiece { .. } => by_sentencepiece(vocabulary, &texts),
    };
    let mut readings = texts.iter().zip(ours).zip(theirs.map_err(invalid)?);
    let Some(((text, ours), theirs)) = readings.find(|((_, ours), theirs)| ours.ids != theirs.ids)
    else {
        return Ok(Vec::new());
    };
    let example = |source| {
        format!(
            "{text:?} is {:?} to {source} and {:?} to the file's tokenizer",
            theirs.ids, ours.ids
        )
    };
    let Original::Pipeline(pipeline) = original else {
        let message = format!(
            "GGUF orders pieces of equal score and spaces user-defined ones in its own way: {}",
            example("SentencePiece")
        );
        return Ok(vec![Warning::new(Code::TokenizerApproximated, message)]);
    };
    let (cause, hint) = cause(vocabulary, pipeline, text, ours.words == theirs.words);
    let message = format!("GGUF cannot express {cause}: {}", example("the source's"));
    Err(Error::refused(Code::TokenizerDiffers, message, hint))
}

/// The setting for which `text` gets other ids, and the remedy.
fn cause(
    vocabulary: &Vocabulary,
    pipeline: &Pipeline,
    text: &str,
    same_words: bool,
) -> (&'static str, &'static str) {
    let mut normalized = pipeline.normalized.iter().map(|&id| &vocabulary.tokens[id as usize]);
    match vocabulary.segmenter {
        Segmenter::Pieces { .. } if same_words => (
            "this model's `merges`, `ignore_merges` and `fuse_unk` as scores",
            "if the model was trained with a `tokenizer.model`, put that file in place of \
             `tokenizer.json`",
        ),
        Segmenter::BytePairs { .. } if same_words => (
            "`unk_token` or `byte_fallback` for a byte that has no token",
            "to drop such bytes instead, turn both off under `model` in `tokenizer.json`",
        ),
        _ if normalized.any(|token| text.contains(token)) => (
            "an added token that is `normalized`",
            "to accept the difference, list that token with `normalized` false in \
             `tokenizer.json` and in any `added_tokens_decoder`",
        ),
        _ => (
            "the source's `normalizer` and `pre_tokenizer`",
            "compare them with the base model's; docs/tokenizers.md lists those that convert",
        ),
    }
}

/// The fixed texts, and then each added token beside text and spaces.
fn texts(vocabulary: &Vocabulary, original: &Original) -> Vec<String> {
    // A longer token would make a text that costs much and shows nothing more.
    const LONGEST: usize = 256;
    let mut texts: Vec<String> = TEXTS.iter().map(|&text| text.to_owned()).collect();
    // SentencePiece has no added tokens to compare with: transformers finds them first.
    if let Original::Pipeline(_) = original {
        let tokens = build::added_tokens(vocabulary).map(|(_, token)| token.content);
        for token in tokens.filter(|token| token.len() <= LONGEST) {
            texts.push(format!("one{token}two {token} three"));
            texts.push(format!("{token}\n{token}  {token}{token}"));
        }
    }
    texts
}

/// The readings of the tokenizer that will be written.
fn written(vocabulary: &Vocabulary, texts: &[String]) -> tokenizers::Result<Vec<Reading>> {
    let cutter = build::cutter(vocabulary)?;
    let prefix = Prefix::of(&vocabulary.segmenter, true);
    let words = texts.iter().map(|text| words::cut(&cutter, prefix, text));
    let words = words.collect::<tokenizers::Result<Vec<_>>>()?;
    let reach = Reach::of(words.iter().flatten());
    encode(words, &build::model(vocabulary, |token| reach.may_hold(token))?)
}

/// The readings of the `tokenizers` library, with the stages as the source's file has them.
fn by_pipeline(
    vocabulary: &Vocabulary,
    pipeline: &Pipeline,
    texts: &[String],
) -> tokenizers::Result<Vec<Reading>> {
    let normalizer: Option<NormalizerWrapper> = serde_json::from_str(&pipeline.normalizer)?;
    let pre_tokenizer: Option<PreTokenizerWrapper> = serde_json::from_str(&pipeline.pre_tokenizer)?;
    let mut cutter = tokenizers::Tokenizer::new(build::only_added(vocabulary)?);
    cutter.with_normalizer(normalizer)?.with_pre_tokenizer(pre_tokenizer);
    let added = build::added_tokens(vocabulary);
    let is_normalized = |id| pipeline.normalized.binary_search(&id).is_ok();
    cutter.add_tokens(added.map(|(id, token)| token.normalized(is_normalized(id))))?;
    let words = texts.iter().map(|text| words::cut(&cutter, None, text));
    let words = words.collect::<tokenizers::Result<Vec<_>>>()?;

    let reach = Reach::of(words.iter().flatten());
    let keep = |token: &str| reach.may_hold(token);
    let text = |id: u32| &vocabulary.tokens[id as usize];
    let merges = match &vocabulary.segmenter {
        Segmenter::BytePairs { merges, .. } => {
            build::listed_merges(merges.iter().filter_map(|pair| pair.split_once(' ')), keep)
        }
        Segmenter::Pieces { .. } => {
            let pairs = pipeline.merges.iter().map(|&[left, right]| (text(left), text(right)));
            build::listed_merges(pairs, keep)
        }
    };
    let mut ids = build::ids(vocabulary, keep);
    let mut model = build::bpe()
        .ignore_merges(pipeline.ignore_merges)
        .byte_fallback(pipeline.byte_fallback)
        .fuse_unk(pipeline.fuse_unknown);
    if let Some(unknown) = pipeline.unknown {
        ids.insert(text(unknown).to_owned(), unknown);
        model = model.unk_token(text(unknown).to_owned());
    }
    encode(words, &model.vocab_and_merges(ids, merges).build()?)
}

/// The readings of SentencePiece, without the normalizer that transformers leaves out too.
fn by_sentencepiece(vocabulary: &Vocabulary, texts: &[String]) -> tokenizers::Result<Vec<Reading>> {
    let Segmenter::Pieces { scores, space_prefix, .. } = &vocabulary.segmenter else {
        return Err("it has no scores".into());
    };
    let prefix = if *space_prefix { words::SPACE } else { "" };
    let spell = |text: &String| [prefix, &text.replace(' ', words::SPACE)].concat();
    let spelled: Vec<String> = texts.iter().map(spell).collect();
    let words: Vec<_> = spelled.iter().map(|text| vec![Word::Text(text.clone())]).collect();
    let reach = Reach::of(words.iter().flatten());
    let pieces = Pieces::new(vocabulary, scores, |token| reach.may_hold(token));
    let readings = words.into_iter().zip(spelled);
    Ok(readings.map(|(words, text)| Reading { words, ids: pieces.encode(&text) }).collect())
}

fn encode(texts: Vec<Vec<Word>>, model: &BPE) -> tokenizers::Result<Vec<Reading>> {
    texts.into_iter().map(|words| Ok(Reading { ids: words::ids(model, &words)?, words })).collect()
}
