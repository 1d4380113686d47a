//! Where other engines will tokenize otherwise than the source, abort, or miss a stop token.
//!
//! These are facts of llama.cpp's `llama-vocab.cpp`, which the other engines inherit.

use std::collections::HashSet;

use tritpack_ternary::{Code, Metadata, Segmenter, Split, Vocabulary, Warning, text};

use crate::keys::vocabulary;

/// The tokenizer that llama.cpp and its forks make of `vocabulary`, since they ignore our own keys.
pub fn as_engines_read(vocabulary: &Vocabulary) -> Vocabulary {
    let mut theirs = Vocabulary { strips: Default::default(), ..vocabulary.clone() };
    match &mut theirs.segmenter {
        Segmenter::BytePairs { split, ignore_merges, nfc, .. } => {
            let name = vocabulary::engine_name(split, *ignore_merges, *nfc);
            *split = Split::meant_by(name).expect("every name that is written means a split");
            *ignore_merges = vocabulary::implies_ignore_merges(name);
            *nfc = false;
        }
        Segmenter::Pieces { prefix_after_added, prefix_before_space, .. } => {
            *prefix_after_added = true;
            *prefix_before_space = true;
        }
    }
    theirs
}

/// Says so if the name that engines are given means another split to them.
pub(super) fn nearest_split(vocabulary: &Vocabulary) -> Option<Warning> {
    let Segmenter::BytePairs { split, .. } = vocabulary.segmenter else { return None };
    let name = split.engine_names[0];
    let message = format!(
        "other engines lack the `{}` pre-tokenizer and will use the nearest, `{name}`, so a few \
         texts may get other tokens there",
        split.name
    );
    (Split::meant_by(name) != Some(split))
        .then(|| Warning::new(Code::TokenizerApproximated, message))
}

/// What to know before running the file in another engine. `carried` is a GGUF source's metadata.
pub(super) fn in_engines(vocabulary: &Vocabulary, carried: Option<&Metadata>) -> Vec<Warning> {
    let differences = differences(vocabulary).into_iter().map(|difference| {
        let message =
            format!("unlike the source's tokenizer, llama.cpp, its forks and ollama {difference}");
        Warning::new(Code::EngineTokenizesOtherwise, message)
    });
    differences.chain(missing_byte(vocabulary)).chain(missed_stops(vocabulary, carried)).collect()
}

fn differences(vocabulary: &Vocabulary) -> Vec<String> {
    let rules = match vocabulary.segmenter {
        Segmenter::BytePairs { split, ignore_merges, nfc, .. } => {
            let name = vocabulary::engine_name(split, ignore_merges, nfc);
            [
                (nfc, "do not compose accents (NFC), so pass them text that is composed already"),
                (
                    vocabulary::implies_ignore_merges(name) != ignore_merges,
                    "take `ignore_merges` the other way, so a few words may get other tokens",
                ),
            ]
        }
        Segmenter::Pieces { space_prefix, prefix_after_added, prefix_before_space, .. } => [
            (
                space_prefix && !prefix_after_added,
                "put a space after each added token, which changes every chat prompt",
            ),
            (
                space_prefix && !prefix_before_space,
                "put a space even before a text that starts with one",
            ),
        ],
    };
    let applying = rules.into_iter().filter(|&(applies, _)| applies);
    let stripping = vocabulary.strips.iter().flatten().next().map(|&id| {
        let token = &vocabulary.tokens[id as usize];
        format!("keep the white space that added tokens such as `{token:.100}` swallow")
    });
    applying.map(|(_, difference)| difference.to_owned()).chain(stripping).collect()
}

/// Engines spell a character that is no SentencePiece token in bytes, and never use `<unk>`.
fn missing_byte(vocabulary: &Vocabulary) -> Option<Warning> {
    let Segmenter::Pieces { .. } = vocabulary.segmenter else { return None };
    let tokens = vocabulary.tokens.iter();
    let bytes: HashSet<&str> = tokens.filter(|token| token.starts_with("<0x")).collect();
    let mut wanted = (0..=u8::MAX).map(|byte| format!("<0x{byte:02X}>"));
    let missing = wanted.find(|token| !bytes.contains(token.as_str()))?;
    let message = format!(
        "the vocabulary lacks byte tokens such as `{missing}` (`byte_fallback`), so llama.cpp and \
         its forks abort on a character that has no token"
    );
    Some(Warning::new(Code::EngineAborts, message))
}

fn missed_stops(vocabulary: &Vocabulary, carried: Option<&Metadata>) -> Option<Warning> {
    if vocabulary.stops.is_empty() {
        let message = "the model names no stop token, so llama.cpp and its forks stop at their \
                       default id, whatever token that is";
        return Some(Warning::new(Code::StopTokenLost, message));
    }
    let missed = vocabulary::stops_that_engines_miss(vocabulary, carried);
    let name = |&id: &u32| format!("`{:.100}` ({id})", &vocabulary.tokens[id as usize]);
    let message = format!(
        "GGUF has keys for three stop tokens, so only tritpack stops at {}",
        text::list(missed.iter().map(name), "and")
    );
    (!missed.is_empty()).then(|| Warning::new(Code::StopTokenLost, message))
}
