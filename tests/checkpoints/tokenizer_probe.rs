//! The tokenizer in the file against the source's own, and against what engines will do.

use std::fs;

use serde_json::{Value, json};

use super::Checkpoint;
use crate::formats::raw::Raw;
use crate::support::testdata;

const MARK: &str = "\u{2581}";
const OTHERWISE: &str = "engine_tokenizes_otherwise";

/// SentencePiece as a `tokenizer.json` that spells spaces with these normalizers.
fn normalizing(stages: &[Value]) -> Checkpoint {
    let saved = fs::read(testdata("sentencepiece-as-json/tokenizer.json")).unwrap();
    let normalizer = json!({ "type": "Sequence", "normalizers": stages });
    Checkpoint::of("onebit")
        .write("tokenizer.json", saved)
        .set("tokenizer.json", json!({ "normalizer": normalizer, "pre_tokenizer": null }))
        .set("tokenizer_config.json", json!({ "tokenizer_class": "PreTrainedTokenizerFast" }))
}

fn prepend() -> Value {
    json!({ "type": "Prepend", "prepend": MARK })
}

fn replace() -> Value {
    json!({ "type": "Replace", "pattern": { "String": " " }, "content": MARK })
}

#[test]
fn a_difference_that_no_known_setting_explains_is_refused() {
    assert!(normalizing(&[prepend(), replace()]).warnings("tokenizer_approximated").is_empty());
    normalizing(&[prepend()]).is_refused("tokenizer_differs", "The king said");
    normalizing(&[prepend(), prepend(), replace()]).is_refused("tokenizer_differs", "The king");
}

#[test]
fn a_setting_that_gguf_cannot_express_is_refused_with_an_example() {
    let token = json!({ "id": 502, "content": "<pad>", "normalized": true });
    normalizing(&[prepend(), replace()])
        .edit("tokenizer.json", |file| file["added_tokens"].as_array_mut().unwrap().push(token))
        .is_refused("tokenizer_differs", "`normalized`: \"one<pad>two <pad> three\" is [");
}

#[test]
fn merges_that_scores_cannot_stand_for_are_refused() {
    let with_merges = |merges: Value| {
        normalizing(&[prepend(), replace()]).edit("tokenizer.json", |file| {
            let tokens = ["<unk>", "<s>", "</s>", MARK, "x", "y", "z", "xy", "yz", "xyz"];
            file["model"]["vocab"] = tokens.into_iter().zip(0..).collect();
            file["model"]["merges"] = merges;
            file["model"]["unk_token"] = json!("<unk>");
        })
    };
    // Here `x` and `yz` never meet, so it is no matter that scores would join them.
    with_merges(json!(["x y", "y z", "xy z"])).convert(&[]).exits(0);
    with_merges(json!(["y z", "x y", "xy z"])).is_refused("tokenizer_differs", "\"xyz\"");
}

#[test]
fn a_gguf_without_a_pre_tokenizer_gets_one_only_by_its_vocabulary_or_on_request() {
    let checkpoint = Checkpoint::of("qwen2");
    let sandbox = &checkpoint.0;
    let ids = checkpoint.encode("year 100");
    let mut raw = Raw::read_as_foreign(sandbox.path("out.gguf"));
    raw.keys.retain(|(key, _)| key != "tokenizer.ggml.pre");
    raw.write(sandbox.path("llama3.gguf"));
    let run = |file| sandbox.run(["run", file, "-p", "year 100", "-n", "0", "--json"]);
    run("llama3.gguf").exits(0).says("`llama-bpe` is assumed");

    let mut bytes = fs::read(sandbox.path("llama3.gguf")).unwrap();
    let at = bytes.windows(13).position(|text| text == b"begin_of_text").unwrap();
    bytes[at] = b'B';
    fs::write(sandbox.path("other.gguf"), bytes).unwrap();
    run("other.gguf").refuses("--set tokenizer.ggml.pre=NAME");
    let set = ["pack", "other.gguf", "-o", "named.gguf", "--set", "tokenizer.ggml.pre=qwen2"];
    sandbox.run(set).exits(0);
    assert_eq!(run("named.gguf").exits(0).json()["prompt_token_ids"], ids);
}

/// The ids are SentencePiece's and llama.cpp's. 437 is the space alone.
#[test]
fn sentencepiece_puts_its_space_even_before_a_space() {
    for checkpoint in [Checkpoint::of("onebit"), normalizing(&[prepend(), replace()])] {
        assert_eq!(checkpoint.encode("And"), json!([1, 301]));
        assert_eq!(checkpoint.encode(" And"), json!([1, 437, 301]));
        assert_eq!(checkpoint.encode(" "), json!([1, 437, 437]));
        assert_eq!(checkpoint.encode("</s> And"), json!([1, 2, 437, 301]));
    }
}

/// The ids are those of transformers.
#[test]
fn falcon_e_s_pre_tokenizer_converts() {
    let lead = r"[^\r\n\p{L}\p{N}]?";
    let upper = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]";
    let lower = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]";
    let rest = r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";
    let split = |pattern: &str| json!({ "type": "Split", "pattern": { "Regex": pattern }, "behavior": "Isolated", "invert": false });
    let stages = json!([
        { "type": "Punctuation", "behavior": "Contiguous" },
        split(&format!("{lead}{upper}*{lower}+|{lead}{upper}+{lower}*|{rest}")),
        { "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": false },
        split("[0-9]"),
    ]);
    let checkpoint = Checkpoint::of("falcon3")
        .edit("tokenizer.json", |file| file["pre_tokenizer"]["pretokenizers"] = stages);
    checkpoint.warns("tokenizer_approximated", "`falcon-e` pre-tokenizer");
    let ids = json!([88, 346, 220, 16, 15, 15, 11, 258, 413, 6, 82]);
    assert_eq!(checkpoint.encode("year 100, the king's"), ids);
}

#[test]
fn what_engines_tokenize_otherwise_is_warned_of_if_they_run_the_file() {
    let modern = Checkpoint::of("onebit").set("tokenizer_config.json", json!({ "legacy": false }));
    modern.warns(OTHERWISE, "a space after each added token");
    assert!(!modern.convert(&["--json"]).stdout.contains(OTHERWISE));
    Checkpoint::of("trilm").warns(OTHERWISE, "NFC");
    Checkpoint::of("llama3")
        .edit("tokenizer.json", |file| file["added_tokens"][3]["rstrip"] = true.into())
        .warns(OTHERWISE, "<|im_end|>");
    for model in ["onebit", "llama3"] {
        assert!(Checkpoint::of(model).warnings(OTHERWISE).is_empty(), "{model}");
    }
}

#[test]
fn a_missing_byte_token_is_warned_of_since_engines_abort() {
    let rename = |mut model: Vec<u8>| {
        let at = model.windows(6).position(|text| text == b"<0x0A>").unwrap();
        model[at + 1] = b'_';
        model
    };
    Checkpoint::of("onebit").rewrite("tokenizer.model", rename).warns("engine_aborts", "<0x0A>");
}
