//! Tokenizers, their special tokens and their templates, wherever a checkpoint keeps them.

use std::fs;

use serde_json::{Value, json};

use super::{Checkpoint, FOLDER, Gguf};
use crate::support::expected;

#[test]
fn generation_stops_at_a_token_that_only_generation_config_names() {
    let generate = |checkpoint: &Checkpoint| {
        checkpoint.convert(&[]).exits(0);
        let mut report = checkpoint.0.json(["run", "out.gguf", "-p", "And the", "-n", "12"]);
        serde_json::from_value::<Vec<u32>>(report["token_ids"].take()).unwrap()
    };
    let free = generate(&Checkpoint::of("paretoq"));
    // An id beyond the vocabulary is what a config class's default leaves behind.
    let stops = json!({ "eos_token_id": [501, 128_001, free[3]] }).to_string();
    let stopped = generate(&Checkpoint::of("paretoq").write("generation_config.json", stops));
    assert!(free.len() == 12 && stopped.len() <= 4 && free.starts_with(&stopped), "{stopped:?}");
}

#[test]
fn rows_without_a_token_are_padded_and_added_tokens_without_a_row_are_left_out() {
    let clean = Gguf::of("bonsai");
    assert!(clean.mentions("[PAD511]"));
    let checkpoint = Checkpoint::of("bonsai").write("added_tokens.json", r#"{"<pad>": 512}"#);
    checkpoint.convert(&[]).exits(0).says("no row in the embedding");
    assert_eq!(checkpoint.gguf(&[]), clean);
}

#[test]
fn merges_and_special_tokens_read_the_same_in_their_older_forms() {
    let checkpoint = Checkpoint::of("llama3")
        .edit("tokenizer.json", |file| {
            for merge in file["model"]["merges"].as_array_mut().unwrap() {
                *merge = [0, 1].map(|side| merge[side].as_str().unwrap()).join(" ").into();
            }
        })
        .set("tokenizer_config.json", json!({ "eos_token": null }))
        .write("special_tokens_map.json", r#"{"eos_token": {"content": "<|endoftext|>"}}"#);
    assert_eq!(checkpoint.gguf(&[]), Gguf::of("llama3"));
}

#[test]
fn a_template_reads_the_same_from_each_of_its_places() {
    let checkpoint = Checkpoint::of("catq");
    let template = fs::read_to_string(checkpoint.file("chat_template.jinja")).unwrap();
    let clean = checkpoint.gguf(&[]);
    let listed = json!({ "chat_template": [{ "name": "default", "template": template }] });
    let checkpoint = checkpoint.remove("chat_template.jinja").set("tokenizer_config.json", listed);
    assert_eq!(checkpoint.gguf(&[]), clean);
    let checkpoint = checkpoint
        .set("tokenizer_config.json", json!({ "chat_template": "an older one" }))
        .write("chat_template.json", json!({ "chat_template": template }).to_string());
    assert_eq!(checkpoint.gguf(&[]), clean);
    let checkpoint = checkpoint.write("additional_chat_templates/tool_use.jinja", "tools");
    assert!(checkpoint.gguf(&[]).mentions("tokenizer.chat_template.tool_use"));
}

#[test]
fn sentencepiece_saved_as_tokenizer_json_alone_gives_the_same_ids() {
    let saved = fs::read(crate::support::testdata("sentencepiece-as-json/tokenizer.json")).unwrap();
    let checkpoint =
        Checkpoint::of("onebit").remove("tokenizer.model").write("tokenizer.json", saved);
    for probe in expected("onebit")["probes"].as_array().unwrap() {
        assert_eq!(checkpoint.encode(probe["text"].as_str().unwrap()), probe["token_ids"]);
    }
}

#[test]
fn a_split_that_engines_only_approximate_is_warned_of() {
    let warnings =
        |model| Checkpoint::of(model).0.json(["convert", FOLDER])["warnings"].to_string();
    assert!(warnings("falcon3").contains("tokenizer_approximated"));
    assert!(!warnings("llama3").contains("tokenizer_approximated"));
}

#[test]
fn a_tokenizer_that_gguf_cannot_describe_is_refused_by_its_stage() {
    let stages: [(Value, &str); 4] = [
        (json!({ "pre_tokenizer": { "type": "Whitespace" } }), "Whitespace"),
        (json!({ "normalizer": { "type": "Lowercase" } }), "Lowercase"),
        (json!({ "post_processor": { "type": "BertProcessing" } }), "BertProcessing"),
        (json!({ "model": { "type": "Unigram" } }), "Unigram"),
    ];
    for (stage, name) in stages {
        let checkpoint = Checkpoint::of("catq").set("tokenizer.json", stage);
        checkpoint.is_refused("unsupported_tokenizer", name);
        assert_eq!(checkpoint.audit()["zero_count"], expected("catq")["zero_count"]);
    }
}

#[test]
fn a_tokenizer_of_another_model_is_refused() {
    let with_token = |id: u32| {
        Checkpoint::of("catq")
            .edit("tokenizer.json", |file| file["model"]["vocab"]["new"] = id.into())
    };
    with_token(512).is_refused("inconsistent", "512 rows");
    with_token(7).is_refused("invalid_tokenizer", "token 7");
}

#[test]
fn a_template_gets_no_start_token_that_only_the_model_s_config_names() {
    let checkpoint = Checkpoint::of("qwen2")
        .configure(json!({ "bos_token_id": 510 }))
        .set("tokenizer_config.json", json!({ "bos_token": null }))
        .write("chat_template.jinja", "{{ bos_token }}{{ messages[0].content }}");
    let sandbox = crate::support::Sandbox::new();
    let source = checkpoint.file("").into_os_string().into_string().unwrap();
    sandbox.run(["convert", &source, "--verify", "-o", "m.gguf"]).exits(0);
    let chat = sandbox.json(["run", "m.gguf", "--chat", "-p", "And", "-n", "0"]);
    assert_eq!(chat["prompt_token_ids"], checkpoint.encode("And"));
}

#[test]
fn what_transformers_reads_otherwise_is_warned_of_by_name() {
    let tokenizer = |settings| Checkpoint::of("trilm").set("tokenizer_config.json", settings);
    let template = |text| Checkpoint::of("qwen2").write("chat_template.jinja", text);
    let yarn = json!({ "type": "yarn", "factor": 4, "original_max_position_embeddings": 64 });
    let cases = [
        (tokenizer(json!({ "tokenizer_class": "Qwen2Tokenizer" })), "`Qwen2Tokenizer`"),
        (
            template("{{ sep_token }}").set("tokenizer_config.json", json!({ "sep_token": "!" })),
            "`sep_token`",
        ),
        (template("{% for m in messages %}{{ m.conte"), "cannot be read"),
        (template(""), "is empty"),
        (Checkpoint::of("qwen2").configure(json!({ "rope_scaling": yarn })), "`rope_theta`"),
    ];
    for (checkpoint, cause) in cases {
        checkpoint.convert(&[]).exits(0).says(cause);
    }
}

#[test]
fn a_stale_added_tokens_file_is_passed_over_as_in_transformers() {
    let checkpoint = Checkpoint::of("mistral");
    let clean = checkpoint.gguf(&[]);
    assert_eq!(checkpoint.write("added_tokens.json", r#"{ "<tool>": 500 }"#).gguf(&[]), clean);
}
