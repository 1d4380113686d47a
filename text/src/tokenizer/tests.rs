use std::sync::Arc;

use tokenizers::Decoder;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tritpack_ternary::{SPLITS, Segmenter, TokenKind, Vocabulary};

use super::words::{self, SPACE};
use super::{Tokenizer, stretches};

const ADDED: [&str; 5] = ["<s>", "a b", "left", "   ", "1."];

/// `tokens`, and then added ones of which the first and the third swallow white space.
fn tokenizer(tokens: Vec<String>, segmenter: Segmenter) -> Tokenizer {
    let first = tokens.len() as u32;
    let mut kinds = vec![TokenKind::Normal; tokens.len()];
    kinds.extend(ADDED.map(|_| TokenKind::UserDefined));
    let vocabulary = Vocabulary {
        tokens: tokens.into_iter().chain(ADDED.map(String::from)).collect(),
        kinds,
        segmenter,
        bos: None,
        stops: Vec::new(),
        unknown: Some(0),
        padding: None,
        add_bos: false,
        add_eos: false,
        strips: [vec![first + 2], vec![first]],
        templates: Vec::new(),
        hides_bos_from_templates: false,
        original: None,
    };
    of(vocabulary)
}

fn of(vocabulary: Vocabulary) -> Tokenizer {
    let count = vocabulary.tokens.len();
    Tokenizer::of(Arc::new(vocabulary.validate().unwrap()), count).unwrap()
}

/// A token for each byte and then the `added` ones, of which the first is the stop token.
pub(crate) fn with_template(template: &str, added: &[(&str, TokenKind)]) -> Tokenizer {
    let mut vocabulary = Vocabulary::clone(&byte_level(0).vocabulary);
    vocabulary.kinds.truncate(256);
    let bytes = vocabulary.tokens.iter().take(256);
    vocabulary.tokens = bytes.chain(added.iter().map(|&(text, _)| text)).collect();
    vocabulary.kinds.extend(added.iter().map(|&(_, kind)| kind));
    let templates = vec![("default".to_owned(), template.to_owned())];
    of(Vocabulary {
        stops: vec![256],
        unknown: None,
        strips: Default::default(),
        templates,
        ..vocabulary
    })
}

fn byte_level(split: usize) -> Tokenizer {
    let split = &SPLITS[split];
    let segmenter =
        Segmenter::BytePairs { split, merges: Default::default(), ignore_merges: false, nfc: true };
    tokenizer(ByteLevel::alphabet().into_iter().map(String::from).collect(), segmenter)
}

fn awkward_text() -> String {
    let parts = "a|b|Z|'|s|ll|1|23|.|/|<|=|_| | |\n|\r|\t|\u{a0}|\u{301}|\u{338}|é|я|世|。|한|\u{11ab}|ि|²|▁|🦙";
    let parts: Vec<&str> = parts.split('|').chain(ADDED).collect();
    let mut random = fastrand::Rng::with_seed(1);
    (0..20_000).map(|_| *random.choice(&parts).unwrap()).collect()
}

#[test]
fn every_split_cuts_stretches_into_the_words_of_the_whole_text() {
    let text = awkward_text();
    for (place, split) in SPLITS.iter().enumerate() {
        let Tokenizer { cutter, vocabulary, .. } = byte_level(place);
        let cut = |text| words::cut(&cutter, None, text).unwrap();
        let stretches = stretches::of(&text, &vocabulary, 0, stretches::MOST_BYTES).unwrap();
        assert!(stretches.len() > 1000);
        assert!(stretches.into_iter().flat_map(cut).eq(cut(&text)), "{}", split.name);
        let quoted = words::cut_quoted(&cutter, None, &text, |_, _| false).unwrap();
        assert!(quoted == cut(&text), "{}", split.name);
    }
}

#[test]
fn sentencepiece_gives_stretches_the_ids_of_the_whole_text() {
    let text = awkward_text();
    let pieces = "? _ a b Z s l . ll _a __ a_ ._ ._a Zs".replace('_', SPACE);
    let pieces: Vec<String> = pieces.split(' ').map(String::from).collect();
    for bits in 0..8 {
        let segmenter = Segmenter::Pieces {
            scores: (0..pieces.len() + ADDED.len()).map(|id| -(id as f32)).collect(),
            space_prefix: bits & 1 != 0,
            prefix_after_added: bits & 2 != 0,
            prefix_before_space: bits & 4 != 0,
        };
        let tokenizer = tokenizer(pieces.clone(), segmenter);
        let stretches =
            stretches::of(&text, &tokenizer.vocabulary, 0, stretches::MOST_BYTES).unwrap();
        assert!(stretches.len() > 1000);
        let whole = tokenizer.encode_stretches(&[&text], &[], usize::MAX).unwrap();
        assert!(
            tokenizer.encode_stretches(&stretches, &[], usize::MAX).unwrap() == whole,
            "{bits:03b}"
        );
    }
}

#[test]
fn a_short_first_text_gets_the_ids_that_the_whole_model_gives() {
    let pieces = "? _ a b Z s l . ll _a __ a_ ._ ._a Zs".replace('_', SPACE);
    let fresh = || {
        let segmenter = Segmenter::Pieces {
            scores: (0..15 + ADDED.len()).map(|id| -(id as f32)).collect(),
            space_prefix: true,
            prefix_after_added: true,
            prefix_before_space: true,
        };
        tokenizer(pieces.split(' ').map(String::from).collect(), segmenter)
    };
    let prepared = fresh();
    prepared.prepare().unwrap();
    for text in awkward_text().split('/').take(50).chain(["Zs. all.  a"]) {
        let early = fresh();
        assert_eq!(early.encode(text).unwrap(), prepared.encode(text).unwrap(), "{text:?}");
        assert!(early.whole.get().is_none());
    }
}

#[test]
fn bytes_are_spelled_as_the_library_decodes_them() {
    let tokenizer = byte_level(0);
    let text = tokenizer.encode("naïve \u{a0}\u{ad}\u{7f}\0 世界 🙂\n").unwrap();
    for ids in (0..256).map(|id| vec![id]).chain([text]) {
        let tokens = ids.iter().map(|&id| tokenizer.vocabulary.tokens[id as usize].to_owned());
        assert_eq!(tokenizer.decode(&ids), ByteLevel::default().decode(tokens.collect()).unwrap());
    }
}

#[test]
fn a_word_too_long_to_tokenize_is_refused() {
    let error = byte_level(0).encode(&"a".repeat(2 << 20)).unwrap_err();
    assert_eq!(error.code(), "limit_exceeded");
}
