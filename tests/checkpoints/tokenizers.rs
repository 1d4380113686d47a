//! Tokenizers, their special tokens and their templates, wherever a checkpoint keeps them.

mod as_transformers;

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
    let added: Value = (505..513).map(|id| (format!("<t{id}>"), id)).collect();
    let checkpoint = Checkpoint::of("bonsai").write("added_tokens.json", added.to_string());
    checkpoint.warns("tokens_without_rows", "from id 512 on");
    let file = checkpoint.gguf(&[]);
    assert!(file.mentions("<t511>") && !file.mentions("<t512>"));

    let without_row = || Checkpoint::of("bonsai").write("added_tokens.json", added.to_string());
    without_row().write("chat_template.jinja", "<t512>").is_refused("inconsistent", "`<t512>`");
    without_row()
        .set("tokenizer_config.json", json!({ "eos_token": "<end>" }))
        .write("chat_template.jinja", "{{ eos_token }}")
        .is_refused("inconsistent", "`<end>`");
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
        .set("tokenizer_config.json", json!({ "chat_template": null }))
        .write("chat_template.json", json!({ "chat_template": template }).to_string());
    assert_eq!(checkpoint.gguf(&[]), clean);
    let older = json!({ "chat_template": { "default": "an older one", "rag": "and another" } });
    let checkpoint =
        checkpoint.set("tokenizer_config.json", older).write("chat_template.jinja", template);
    assert_eq!(checkpoint.gguf(&[]), clean);
    checkpoint.warns("setting_ignored", "`rag`");
    let checkpoint = checkpoint.write("additional_chat_templates/tool_use.jinja", "tools");
    assert!(checkpoint.gguf(&[]).mentions("tokenizer.chat_template.tool_use"));
}

#[test]
fn a_template_that_is_set_must_give_a_prompt() {
    let checkpoint = Checkpoint::of("qwen2");
    let set = |key: &str, template: &str| {
        checkpoint.convert(&["--dry-run", "--set", &format!("tokenizer.{key}={template}")])
    };
    for (template, cause) in [
        ("chat.jinja", "no Jinja template"),
        ("", "no Jinja template"),
        ("{% for %}", "does not render"),
        ("{{ messages[0].content | nope }}", "nope"),
        ("{{ raise_exception('never') }}", "never"),
        ("{% for m in message %}{{ m.content }}{% endfor %}", "drops the user's message"),
        ("{{ messages[0].content }}{{ sep_token }}", "`sep_token`"),
    ] {
        set("chat_template", template).refuses(cause).says("=@FILE");
    }
    set("chat_template.rag", "{{ documents }}").refuses("drops the user's message");
    set("chat_template", "{{ messages[1].content | upper }}").exits(0);
    set("chat_template.tool_use", "{{ tools | length }}{{ messages[-1].content }}").exits(0);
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
fn what_is_passed_over_or_broken_in_the_source_too_is_warned_of_by_name() {
    let tokenizer = |settings| Checkpoint::of("trilm").set("tokenizer_config.json", settings);
    let template = |text| Checkpoint::of("qwen2").write("chat_template.jinja", text);
    let cases = [
        (tokenizer(json!({ "tokenizer_class": "Qwen2Tokenizer" })), "`Qwen2Tokenizer`"),
        (tokenizer(json!({ "tokenizer_class": "GPT2Tokenizer" })), "`GPT2Tokenizer`"),
        (Checkpoint::of("qwen2").write("added_tokens.json", r#"{"<a>": 509}"#), "505, not 509"),
        (template("{% for m in messages %}{{ m.conte"), "cannot be read"),
        (template(""), "is empty"),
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

/// transformers 5 would drop the stage that cuts off digits, which SmolLM was trained with.
#[test]
fn gpt2_s_class_leaves_the_stages_to_the_file() {
    let text = "year  100";
    let generic = json!({ "tokenizer_class": "GPT2Tokenizer" });
    let checkpoint = Checkpoint::of("catq").set("tokenizer_config.json", generic);
    assert_eq!(checkpoint.encode(text), Checkpoint::of("catq").encode(text));
    assert!(checkpoint.gguf(&[]).mentions("smollm"));
}

#[test]
fn qwen3_5_s_published_settings_give_no_warning() {
    let settings = json!({
        "tokenizer_class": "Qwen2Tokenizer", "pretokenize_regex": "\\p{L}+", "bos_token": null,
        "extra_special_tokens": { "image_token": "<think>" },
    });
    for model in ["qwen35", "bonsai2-mlx"] {
        let checkpoint = Checkpoint::of(model).set("tokenizer_config.json", settings.clone());
        let report = checkpoint.convert(&["--json"]).exits(0).json();
        for warning in report["warnings"].as_array().unwrap() {
            let code = warning["code"].as_str().unwrap();
            assert!(!code.contains("token") && !code.contains("setting"), "{warning}");
        }
        assert!(!checkpoint.gguf(&[]).mentions("qwen2"));
    }
}
