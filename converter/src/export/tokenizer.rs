//! A vocabulary as `tokenizer.json` or `tokenizer.model`, with its `tokenizer_config.json`.

use serde_json::{Map, Value, json};
use tritpack_ternary::{Original, Segmenter, Step, TokenKind, Vocabulary};

use super::{File, json_file, pieces};
use crate::tokenizer::ADDED_SCORE;

pub(super) fn files(vocabulary: &Vocabulary) -> Vec<File> {
    let own_tokens = own_tokens(vocabulary);
    let mut settings = settings(vocabulary);
    let stages = match &vocabulary.segmenter {
        Segmenter::BytePairs { split, merges, ignore_merges, nfc } => Some(json!({
            "normalizer": nfc.then(|| json!({ "type": "NFC" })),
            "pre_tokenizer": {
                "type": "Sequence",
                "pretokenizers": split.steps.iter().map(pre_tokenizer).collect::<Value>(),
            },
            "decoder": pre_tokenizer(&Step::ByteLevel { pattern: true }),
            "model": { "type": "BPE", "merges": Vec::from_iter(merges.iter()), "ignore_merges": ignore_merges },
        })),
        Segmenter::Pieces { .. } => pieces::stages(vocabulary),
    };
    let main = match stages {
        Some(stages) => {
            settings["tokenizer_class"] = json!("PreTrainedTokenizerFast");
            ("tokenizer.json", pipeline(vocabulary, own_tokens, stages).to_string().into_bytes())
        }
        None => ("tokenizer.model", pieces::model(vocabulary, own_tokens, &mut settings)),
    };
    vec![main, ("tokenizer_config.json", json_file(&settings))]
}

/// How many tokens belong to the tokenizer's model. Those behind them are only added ones, or fill
/// rows. Loaders number added tokens themselves, so no gap may come before one.
fn own_tokens(vocabulary: &Vocabulary) -> usize {
    let kinds = &vocabulary.kinds;
    let real = kinds.iter().rposition(|&kind| kind != TokenKind::Padding).map_or(0, |id| id + 1);
    let is_own = |id: &usize| match &vocabulary.segmenter {
        _ if !kinds[*id].is_added() || vocabulary.unknown == Some(*id as u32) => true,
        Segmenter::Pieces { scores, .. } => scores[*id] != ADDED_SCORE,
        Segmenter::BytePairs { .. } => false,
    };
    match kinds[..real].contains(&TokenKind::Padding) {
        true => real,
        false => (0..real).rfind(is_own).map_or(0, |id| id + 1),
    }
}

fn settings(vocabulary: &Vocabulary) -> Value {
    // A role would make a special token of any other, and so change how a text is cut.
    let role = |id: Option<u32>| {
        let is_special =
            |&id: &usize| matches!(vocabulary.kinds[id], TokenKind::Control | TokenKind::Unknown);
        id.map(|id| id as usize).filter(is_special).map(|id| &vocabulary.tokens[id])
    };
    let added = added_tokens(vocabulary).map(|(id, token)| (id.to_string(), token));
    let mut settings = json!({
        "added_tokens_decoder": added.collect::<Map<_, _>>(),
        "add_bos_token": vocabulary.add_bos,
        "add_eos_token": vocabulary.add_eos,
        "bos_token": role(vocabulary.bos.filter(|_| !vocabulary.hides_bos_from_templates)),
        "eos_token": role(vocabulary.stops.first().copied()),
        "unk_token": role(vocabulary.unknown),
        "pad_token": role(vocabulary.padding),
        "clean_up_tokenization_spaces": false,
        "model_input_names": ["input_ids", "attention_mask"],
    });
    // A template's name comes from the source, so it must not become the name of a file.
    match (&vocabulary.templates[..], vocabulary.template()) {
        ([], _) => {}
        ([_], Some(only)) => settings["chat_template"] = json!(only),
        (all, _) => {
            let named = all.iter().map(|(name, text)| json!({ "name": name, "template": text }));
            settings["chat_template"] = named.collect();
        }
    }
    settings
}

/// Each added token with its id.
fn added_tokens(vocabulary: &Vocabulary) -> impl Iterator<Item = (u32, Value)> {
    let normalized = match &vocabulary.original {
        Some(Original::Pipeline(pipeline)) => &pipeline.normalized[..],
        _ => &[],
    };
    let tokens = (0..).zip(vocabulary.tokens.iter().zip(&vocabulary.kinds));
    tokens.filter(|(_, (_, kind))| kind.is_added()).map(|(id, (text, &kind))| {
        let token = json!({
            "content": text,
            "special": kind != TokenKind::UserDefined,
            "lstrip": vocabulary.strips[0].contains(&id),
            "rstrip": vocabulary.strips[1].contains(&id),
            "normalized": normalized.binary_search(&id).is_ok(),
            "single_word": false,
        });
        (id, token)
    })
}

/// Completes `stages` to a `tokenizer.json`.
fn pipeline(vocabulary: &Vocabulary, own_tokens: usize, mut stages: Value) -> Value {
    let own = vocabulary.tokens.iter().take(own_tokens).zip(&vocabulary.kinds).zip(0_u32..);
    let own = own.filter(|((_, kind), _)| **kind != TokenKind::Padding);
    let ids: Map<_, _> = own.map(|((text, _), id)| (text.to_owned(), json!(id))).collect();
    let added = added_tokens(vocabulary).map(|(id, mut token)| {
        token["id"] = json!(id);
        token
    });
    stages["version"] = json!("1.0");
    stages["model"]["vocab"] = Value::Object(ids);
    stages["added_tokens"] = added.collect();
    stages["post_processor"] = post_processor(vocabulary);
    // A checkpoint has rules for which GGUF has no words, and they are kept.
    if let Some(Original::Pipeline(original)) = &vocabulary.original {
        let text = |id: u32| &vocabulary.tokens[id as usize];
        stages["normalizer"] = serde_json::from_str(&original.normalizer).unwrap_or_default();
        stages["pre_tokenizer"] = serde_json::from_str(&original.pre_tokenizer).unwrap_or_default();
        let model = &mut stages["model"];
        model["ignore_merges"] = json!(original.ignore_merges);
        model["byte_fallback"] = json!(original.byte_fallback);
        model["fuse_unk"] = json!(original.fuse_unknown);
        model["unk_token"] = json!(original.unknown.map(text));
        if !original.merges.is_empty() {
            model["merges"] = original.merges.iter().map(|pair| json!(pair.map(text))).collect();
        }
    }
    stages
}

fn pre_tokenizer(step: &Step) -> Value {
    match *step {
        Step::Pattern(pattern) => json!({
            "type": "Split",
            "pattern": { "Regex": pattern },
            "behavior": "Isolated",
            "invert": false,
        }),
        Step::Digits { individual } => json!({ "type": "Digits", "individual_digits": individual }),
        Step::Punctuation => json!({ "type": "Punctuation", "behavior": "Contiguous" }),
        Step::ByteLevel { pattern } => json!({
            "type": "ByteLevel",
            "add_prefix_space": false,
            "trim_offsets": true,
            "use_regex": pattern,
        }),
    }
}

/// The stage that puts the start token before a text and the end token behind it, if either is put.
fn post_processor(vocabulary: &Vocabulary) -> Value {
    let first = vocabulary.bos.filter(|_| vocabulary.add_bos);
    let last = vocabulary.stops.first().copied().filter(|_| vocabulary.add_eos);
    let text = |id: u32| &vocabulary.tokens[id as usize];
    let wrapped = |name: &str, type_id: u32| -> Vec<Value> {
        let special = |id| json!({ "SpecialToken": { "id": text(id), "type_id": type_id } });
        let sequence = json!({ "Sequence": { "id": name, "type_id": type_id } });
        [first.map(special), Some(sequence), last.map(special)].into_iter().flatten().collect()
    };
    let special = first.into_iter().chain(last).map(|id| {
        (text(id).to_owned(), json!({ "id": text(id), "ids": [id], "tokens": [text(id)] }))
    });
    let special: Map<_, _> = special.collect();
    if special.is_empty() {
        return Value::Null;
    }
    let pair = [wrapped("A", 0), wrapped("B", 1)].concat();
    json!({
        "type": "TemplateProcessing",
        "single": wrapped("A", 0),
        "pair": pair,
        "special_tokens": special,
    })
}
