//! Checkpoints whose tokenizer files disagree, against the ids that transformers gives for them.

use std::fs;
use std::process::Command;

use serde_json::{Map, Value, json};

use crate::checkpoints::Checkpoint;
use crate::support::{Run, testdata, tool};

const SETTINGS: &str = "tokenizer_config.json";
const MAP: &str = "special_tokens_map.json";
const TEMPLATE: &str = "chat_template.jinja";
/// The stand-ins' pre-tokenizers, normalizers and added tokens each give this other ids.
const TEXT: &str = "And 100 cafe\u{301}, नमस्ते king's<|im_start|>said<think> <new> <other>so";
/// Writes every role, and tells an undefined one from an empty one.
const ROLES: &str = "\n  {% macro sep() %}{{ sep_token }}{% endmacro %}{{ bos_token }}{{ sep() }}\
    {{ messages[0].content }}{{ eos_token is defined }}{{ eos_token }},{{ unk_token }},\
    {{ pad_token }},{{ image_token }},{{ mark }}";

fn with_class(model: &str, class: &str) -> Checkpoint {
    Checkpoint::of(model).set(SETTINGS, json!({ "tokenizer_class": class }))
}

fn with_roles(model: &str, settings: Value) -> Checkpoint {
    Checkpoint::of(model).write(TEMPLATE, ROLES).set(SETTINGS, settings)
}

fn with_tokenizer_of(other: &str, checkpoint: Checkpoint) -> Checkpoint {
    checkpoint
        .write("tokenizer.json", fs::read(testdata(&format!("{other}/tokenizer.json"))).unwrap())
}

fn variants() -> Vec<(&'static str, Checkpoint)> {
    let added = |text: &str| json!({ "content": text, "special": true, "normalized": false });
    let after_gap = |file: &mut Value| {
        let mut token = file["added_tokens"][4].clone();
        (token["id"], token["content"]) = (json!(509), json!("<new>"));
        file["added_tokens"].as_array_mut().unwrap().push(token);
    };
    let in_json = json!({ "chat_template": "json {{ messages[0].content }}" }).to_string();
    let map = json!({ "sep_token": "<|im_end|>", "eos_token": null, "image_token": "<think>" });
    let named = json!({ "mark": "<think>", "image_token": "<|im_start|>" });
    vec![
        ("qwen2 overrides the file", with_tokenizer_of("llama3", Checkpoint::of("qwen2"))),
        ("qwen3 takes the file", with_tokenizer_of("llama3", Checkpoint::of("bonsai"))),
        (
            "qwen3_5 overrides class and file",
            with_tokenizer_of("qwen2", with_class("qwen35", "Qwen2Tokenizer")),
        ),
        ("Qwen2's class", with_class("falcon3", "Qwen2TokenizerFast")),
        ("GPT-NeoX's class", with_class("llama3", "GPTNeoXTokenizer").write(TEMPLATE, ROLES)),
        ("Llama's class for bytes", with_class("llama3", "LlamaTokenizerFast")),
        ("mistral overrides the class", with_class("mistral", "GPT2Tokenizer")),
        (
            "SentencePiece without a class",
            Checkpoint::of("onebit").edit(SETTINGS, |settings| {
                let settings = settings.as_object_mut().unwrap();
                settings.retain(|key, _| key != "tokenizer_class" && key != "legacy");
            }),
        ),
        ("a gap in tokenizer.json", Checkpoint::of("llama3").edit("tokenizer.json", after_gap)),
        (
            "a gap in added_tokens.json",
            Checkpoint::of("qwen2").write("added_tokens.json", r#"{"<other>": 508, "<new>": 511}"#),
        ),
        (
            "a class reads only the settings' added tokens",
            Checkpoint::of("qwen2").set(
                SETTINGS,
                json!({ "added_tokens_decoder": { "503": added("<|im_start|>"), "504": added("<new>") } }),
            ),
        ),
        ("roles that are no tokens", with_roles("llama3", json!({ "pad_token": "<new>", "sep_token": "<other>" }))),
        ("a class's own roles", with_roles("qwen2", json!({}))),
        ("Llama's own roles", with_roles("onebit", json!({ "bos_token": null }))),
        ("null roles", with_roles("qwen2", json!({ "eos_token": null, "unk_token": null }))),
        ("named extra tokens", with_roles("llama3", json!({ "extra_special_tokens": named }))),
        ("roles in the map", with_roles("llama3", json!({})).write(MAP, map.to_string())),
        (
            "the map is passed over",
            with_roles("llama3", json!({ "added_tokens_decoder": {} })).write(MAP, map.to_string()),
        ),
        ("chat_template.json is passed over", Checkpoint::of("llama3").write("chat_template.json", in_json)),
    ]
}

fn golden() -> Value {
    serde_json::from_slice(&fs::read(testdata("golden/tokenizers.json")).unwrap()).unwrap()
}

#[test]
fn a_text_and_a_prompt_get_the_ids_that_transformers_gives() {
    let golden = golden();
    for (name, checkpoint) in variants() {
        let text = checkpoint.encode(TEXT);
        let mut chat = checkpoint.0.json(["run", "out.gguf", "--chat", "-p", "hi", "-n", "0"]);
        assert_eq!(json!([text, chat["prompt_token_ids"].take()]), golden[name], "{name}");
    }
}

#[test]
#[ignore = "needs TRITPACK_PYTHON with transformers"]
fn python_transformers_gives_the_golden_ids() {
    let variants = variants();
    let mut python = Command::new(tool("TRITPACK_PYTHON"));
    python.args(["-c", include_str!("../oracle.py"), "encode_and_prompt", TEXT]);
    python.args(variants.iter().map(|(_, checkpoint)| checkpoint.file("")));
    let Value::Array(ids) = Run::from(python.output().unwrap()).exits(0).json() else { panic!() };
    let found: Map<_, _> = variants.iter().map(|(name, _)| name.to_string()).zip(ids).collect();
    let found = Value::Object(found);
    assert!(found == golden(), "transformers gives {found}");
}

#[test]
fn the_template_in_the_file_needs_only_the_start_and_end_tokens() {
    let settings = json!({ "sep_token": "<|im_end|>", "pad_token": "<think>", "eos_token": null });
    let file = with_roles("llama3", settings).gguf(&[]);
    let lines = "{% set eos_token = undefined %}\n{% set pad_token = \"<think>\" %}\n\
                 {% set sep_token = \"<|im_end|>\" %}\n";
    assert!(file.mentions(&[lines, ROLES].concat()));
}

#[test]
fn a_template_with_its_roles_survives_an_export() {
    let checkpoint = with_roles("qwen2", json!({ "sep_token": "<think>", "eos_token": null }));
    checkpoint.convert(&[]).exits(0);
    checkpoint.0.run(["export", "out.gguf", "--as", "floats", "-o", "again"]).exits(0);
    let prompt = |source| checkpoint.0.json(["run", source, "--chat", "-p", "hi", "-n", "0"]);
    assert_eq!(prompt("again")["prompt_token_ids"], prompt("out.gguf")["prompt_token_ids"]);
}
