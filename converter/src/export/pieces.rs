//! A SentencePiece vocabulary, in the kind of file that its scores came from.
//!
//! Scores that were made from a list of merges go back into a `tokenizer.json`. Any others only a
//! `tokenizer.model` can hold.

use std::collections::HashSet;

use prost::Message;
use sentencepiece_model::{ModelProto, ModelType, NormalizerSpec, SentencePiece, TrainerSpec};
use serde_json::{Value, json};
use tritpack_ternary::{Original, Segmenter, TokenKind, Vocabulary};

use crate::tokenizer::SPACE;

/// The stages of a `tokenizer.json`, if one can say what `vocabulary` does.
pub(super) fn stages(vocabulary: &Vocabulary) -> Option<Value> {
    let Segmenter::Pieces { ref scores, space_prefix, prefix_after_added, prefix_before_space } =
        vocabulary.segmenter
    else {
        return None;
    };
    let replace =
        |from, to| json!({ "type": "Replace", "pattern": { "String": from }, "content": to });
    let metaspace = |scheme| json!({ "type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": false });
    let (normalizer, pre_tokenizer) = match (space_prefix, prefix_after_added, prefix_before_space)
    {
        (false, ..) => (replace(" ", SPACE), Value::Null),
        (true, true, true) => {
            let stages = [json!({ "type": "Prepend", "prepend": SPACE }), replace(" ", SPACE)];
            (json!({ "type": "Sequence", "normalizers": stages }), Value::Null)
        }
        (true, true, false) => (Value::Null, metaspace("always")),
        (true, false, false) => (Value::Null, metaspace("first")),
        (true, false, true) => return None,
    };
    let mut decoders =
        vec![replace(SPACE, " "), json!({ "type": "ByteFallback" }), json!({ "type": "Fuse" })];
    if space_prefix {
        decoders.push(json!({ "type": "Strip", "content": " ", "start": 1, "stop": 0 }));
    }
    Some(json!({
        "normalizer": normalizer,
        "pre_tokenizer": pre_tokenizer,
        "decoder": { "type": "Sequence", "decoders": decoders },
        "model": {
            "type": "BPE",
            "merges": merges(vocabulary, scores)?,
            "byte_fallback": true,
            "fuse_unk": true,
            "unk_token": vocabulary.unknown.map(|id| &vocabulary.tokens[id as usize]),
        },
    }))
}

/// Every way to make a piece from two, best piece first, unless the scores are not those of merges.
/// No merge yields a single character, so there each has the score zero.
fn merges<'a>(vocabulary: &'a Vocabulary, scores: &[f32]) -> Option<Vec<(&'a str, &'a str)>> {
    /// The longest piece that SentencePiece's trainer allows, which also bounds the work here.
    const LONGEST: usize = 512;
    let tokens = vocabulary.tokens.iter().zip(&vocabulary.kinds).zip(scores);
    let normal = tokens.filter(|((_, kind), _)| **kind == TokenKind::Normal);
    let mut pieces: Vec<(&str, f32)> = normal.map(|((text, _), &score)| (text, score)).collect();
    let known: HashSet<&str> = pieces.iter().map(|&(text, _)| text).collect();
    pieces.retain(|&(_, score)| score != 0.0);
    if pieces.is_empty() || pieces.iter().any(|(text, _)| text.chars().count() == 1) {
        return None;
    }
    pieces.sort_by(|a, b| b.1.total_cmp(&a.1));
    // Of two ways to make one piece, transformers ranks the one with the longer left part first.
    let cuts =
        |&(text, _): &(&'a str, f32)| text.char_indices().rev().map(|(at, _)| text.split_at(at));
    let cuts = pieces.iter().filter(|(text, _)| text.len() <= LONGEST).flat_map(cuts);
    Some(cuts.filter(|(left, right)| known.contains(left) && known.contains(right)).collect())
}

/// A `tokenizer.model` of the first `count` tokens. What that cannot say goes into `settings`.
pub(super) fn model(vocabulary: &Vocabulary, count: usize, settings: &mut Value) -> Vec<u8> {
    let Segmenter::Pieces { ref scores, space_prefix, prefix_after_added, .. } =
        vocabulary.segmenter
    else {
        unreachable!("byte pairs always have their stages");
    };
    settings["tokenizer_class"] = json!("LlamaTokenizer");
    settings["add_prefix_space"] = json!(space_prefix);
    settings["legacy"] = json!(prefix_after_added);

    let piece = |id: usize| {
        let is_unknown = vocabulary.unknown == Some(id as u32);
        let kind = if is_unknown { TokenKind::Unknown } else { vocabulary.kinds[id] };
        let piece = Some(vocabulary.tokens[id].to_owned());
        SentencePiece { piece, score: Some(scores[id]), r#type: Some(kind as i32) }
    };
    let id =
        |id: Option<u32>| Some(id.filter(|&id| (id as usize) < count).map_or(-1, |id| id as i32));
    let (character_map, removes_extra_spaces) = match &vocabulary.original {
        Some(Original::SentencePiece { character_map, removes_extra_spaces }) => {
            (character_map.clone(), *removes_extra_spaces)
        }
        _ => (Vec::new(), false),
    };
    let model = ModelProto {
        pieces: (0..count).map(piece).collect(),
        trainer_spec: Some(TrainerSpec {
            model_type: Some(ModelType::Bpe.into()),
            vocab_size: Some(count as i32),
            byte_fallback: Some(vocabulary.kinds.contains(&TokenKind::Byte)),
            bos_id: id(vocabulary.bos),
            eos_id: id(vocabulary.stops.first().copied()),
            unk_id: id(vocabulary.unknown),
            ..TrainerSpec::default()
        }),
        normalizer_spec: Some(NormalizerSpec {
            precompiled_charsmap: Some(character_map),
            add_dummy_prefix: Some(space_prefix),
            remove_extra_whitespaces: Some(removes_extra_spaces),
            ..NormalizerSpec::default()
        }),
        ..ModelProto::default()
    };
    model.encode_to_vec()
}
