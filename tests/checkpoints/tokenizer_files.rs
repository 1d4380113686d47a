//! Each key and each side file of a tokenizer is read, passed over for a reason, or named.

use std::fs;

use serde_json::{Value, json};

use super::Checkpoint;
use crate::support::{MODELS, Sandbox, expected, testdata};

const SETTINGS: &str = "tokenizer_config.json";
const GENERATION: &str = "generation_config.json";

impl Checkpoint {
    /// The messages of the warnings with `code` that converting to F16 gives.
    #[track_caller]
    pub(super) fn warnings(&self, code: &str) -> Vec<String> {
        let report = self.convert(&["--format", "f16", "--json"]).exits(0).json();
        let warnings = report["warnings"].as_array().unwrap().iter();
        let wanted = warnings.filter(|warning| warning["code"] == code);
        wanted.map(|warning| warning["message"].as_str().unwrap().to_owned()).collect()
    }

    /// Asserts that exactly one warning with `code` has `text`.
    #[track_caller]
    pub(super) fn warns(&self, code: &str, text: &str) {
        let messages = self.warnings(code);
        let count = messages.iter().filter(|message| message.contains(text)).count();
        assert_eq!(count, 1, "{text:?} in {messages:?}");
    }

    /// The same tokenizer as `vocab.json` and `merges.txt` of `class`.
    pub(super) fn saved_as_pair(self, class: &str) -> Self {
        let file = fs::read(self.file("tokenizer.json")).unwrap();
        let file: Value = serde_json::from_slice(&file).unwrap();
        let pairs: Vec<[String; 2]> =
            serde_json::from_value(file["model"]["merges"].clone()).unwrap();
        let lines: String = pairs.iter().map(|pair| pair.join(" ") + "\n").collect();
        let mut added = json!({});
        for mut token in file["added_tokens"].as_array().unwrap().iter().cloned() {
            let id = token.as_object_mut().unwrap().remove("id").unwrap();
            added[id.to_string()] = token;
        }
        self.remove("tokenizer.json")
            .write("vocab.json", file["model"]["vocab"].to_string())
            .write("merges.txt", format!("#version: 0.2\n{lines}"))
            .set(SETTINGS, json!({ "tokenizer_class": class, "added_tokens_decoder": added }))
    }
}

#[test]
fn no_stand_in_gets_a_warning_about_its_tokenizer_s_files() {
    for (model, options) in MODELS {
        let source = testdata(model);
        let report = Sandbox::new().json([&["convert", &source, "--dry-run"], *options].concat());
        for warning in report["warnings"].as_array().unwrap() {
            let message = warning["message"].as_str().unwrap();
            let is_expected = message.contains("scale") || message.contains("`falcon3` pre-tok");
            let code = warning["code"].as_str().unwrap();
            let is_of_graph = ["tensors_left_out", "engines_ignore_rotation"].contains(&code);
            assert!(is_expected || is_of_graph, "{model}: {warning}");
        }
    }
}

#[test]
fn a_key_never_seen_is_named_once_wherever_it_stands() {
    for place in ["", "/model", "/pre_tokenizer", "/pre_tokenizer/pretokenizers/1", "/decoder"] {
        Checkpoint::of("llama3")
            .edit("tokenizer.json", |file| file.pointer_mut(place).unwrap()["novel"] = 1.into())
            .warns("unknown_setting", "`novel` in `tokenizer.json`");
    }
    let in_every_token = |file: &mut Value| {
        let tokens = file["added_tokens"].as_array_mut().unwrap();
        tokens.iter_mut().for_each(|token| token["novel"] = 1.into());
    };
    Checkpoint::of("llama3")
        .edit("tokenizer.json", in_every_token)
        .warns("unknown_setting", "`novel`");
    for file in [SETTINGS, GENERATION, "special_tokens_map.json", "chat_template.json"] {
        Checkpoint::of("llama3")
            .write(file, r#"{"novel": 1}"#)
            .warns("unknown_setting", &format!("`novel` in `{file}`"));
    }
    for (settings, name) in [
        (json!({ "tokenizer_class": "NovelTokenizer" }), "NovelTokenizer"),
        (json!({ "auto_map": { "AutoTokenizer": ["code.OwnTokenizer", null] } }), "OwnTokenizer"),
        (json!({ "sp_model_kwargs": { "enable_sampling": true } }), "enable_sampling"),
    ] {
        Checkpoint::of("onebit").set(SETTINGS, settings).warns("unknown_setting", name);
    }
}

/// A stand-in with more fields in a spec of its SentencePiece model. Protobuf merges repeats.
pub(super) fn with_spec(number: u8, fields: &[u8]) -> Checkpoint {
    let header = [number << 3 | 2, fields.len() as u8];
    Checkpoint::of("onebit")
        .rewrite("tokenizer.model", |model| [&model, &header[..], fields].concat())
}

#[test]
fn the_specs_of_a_sentencepiece_model_are_read_or_named() {
    with_spec(2, &[0xc0, 0x01, 1])
        .is_refused("unsupported_tokenizer", "treat_whitespace_as_suffix");
    with_spec(3, &[5 << 3, 0]).is_refused("unsupported_tokenizer", "escape_whitespaces");
    with_spec(3, &[4 << 3, 1]).warns("setting_ignored", "remove_extra_whitespaces");
    with_spec(3, &[4 << 3, 1])
        .set(SETTINGS, json!({ "tokenizer_class": "PreTrainedTokenizerFast" }))
        .is_refused("unsupported_tokenizer", "remove_extra_whitespaces");
    with_spec(3, &[9 << 3, 1]).warns("unknown_setting", "normalizer_spec field 9");
    with_spec(5, &[2 << 3 | 2, 1, 0]).warns("setting_ignored", "denormalizer_spec");
}

#[test]
fn a_setting_that_is_not_applied_is_refused_or_named() {
    let llama3 = || Checkpoint::of("llama3");
    for (key, value) in [
        ("split_special_tokens", json!(true)),
        ("sanitize_control_tokens", json!(true)),
        ("chat_template_type", json!("deepseek_v32")),
        ("tokenizer_class", json!("GemmaTokenizerFast")),
    ] {
        llama3().set(SETTINGS, json!({ key: value })).is_refused("unsupported_tokenizer", key);
    }
    llama3()
        .set(SETTINGS, json!({ "auto_map": { "AutoTokenizer": ["own.OwnTokenizer", null] } }))
        .write("own.py", "")
        .is_refused("unsupported_tokenizer", "own.py");
    llama3()
        .set(SETTINGS, json!({ "tokenizer_class": "GPT2TokenizerFast", "add_prefix_space": true }))
        .is_refused("unsupported_tokenizer", "add_prefix_space");
    llama3()
        .edit("tokenizer.json", |file| file["model"]["dropout"] = 0.1.into())
        .warns("setting_ignored", "dropout");
    llama3()
        .set("tokenizer.json", json!({ "decoder": { "type": "WordPiece" } }))
        .is_refused("unsupported_tokenizer", "WordPiece");
    llama3()
        .write(GENERATION, r#"{"suppress_tokens": [7]}"#)
        .warns("setting_ignored", "suppress_tokens");
    llama3().set(SETTINGS, json!({ "pad_token": "<nil>" })).warns("special_token_missing", "<nil>");
}

#[test]
fn the_old_file_of_roles_wins_where_it_does_in_transformers() {
    let ending = |checkpoint: Checkpoint| {
        let checkpoint = checkpoint
            .write("chat_template.jinja", "{{ eos_token }}")
            .write("special_tokens_map.json", r#"{"eos_token": "<|im_end|>"}"#);
        let run = ["run", super::FOLDER, "--chat", "-p", "a", "-n", "0"];
        checkpoint.0.json(run)["prompt_token_ids"].take()
    };
    assert_eq!(ending(Checkpoint::of("catq")), json!([503]));
    let with_list = Checkpoint::of("catq").set(SETTINGS, json!({ "added_tokens_decoder": {} }));
    assert_eq!(ending(with_list), json!([501]));
}

#[test]
fn vocab_json_with_merges_txt_gives_the_ids_of_tokenizer_json() {
    for (model, class) in [("bonsai", "Qwen2Tokenizer"), ("trilm", "GPTNeoXTokenizerFast")] {
        let checkpoint = Checkpoint::of(model).saved_as_pair(class);
        for probe in expected(model)["probes"].as_array().unwrap() {
            assert_eq!(checkpoint.encode(probe["text"].as_str().unwrap()), probe["token_ids"]);
        }
    }
    let pair = |class| Checkpoint::of("bonsai").saved_as_pair(class);
    pair("PreTrainedTokenizerFast").is_refused("unsupported_tokenizer", "tokenizer_class");
    pair("Qwen2Tokenizer").remove("merges.txt").is_refused("not_found", "merges.txt");
    pair("Qwen2Tokenizer").write("merges.txt", "t h\nth").is_refused("invalid_tokenizer", "line 2");
}

#[test]
fn a_side_file_that_is_broken_is_named() {
    for (file, content, code) in [
        (SETTINGS, r#"{"added_tokens_decoder": []}"#, "invalid_config"),
        (SETTINGS, r#"{"eos_token": 5}"#, "invalid_config"),
        (SETTINGS, r#"{"chat_template": [{"name": "default"}]}"#, "invalid_config"),
        ("special_tokens_map.json", r#"{"additional_special_tokens": [5]}"#, "invalid_config"),
        (GENERATION, "[]", "invalid_json"),
        ("chat_template.jinja", "version https://git-lfs.github.com/spec/v1", "lfs_pointer"),
        ("additional_chat_templates", "no folder", "invalid_path"),
    ] {
        Checkpoint::of("llama3").write(file, content).is_refused(code, file);
    }
}

#[test]
#[cfg(unix)]
fn a_side_file_that_is_a_broken_link_is_named() {
    for file in
        [GENERATION, "added_tokens.json", "chat_template.jinja", "additional_chat_templates"]
    {
        let checkpoint = Checkpoint::of("llama3").write(file, "").remove(file);
        std::os::unix::fs::symlink("gone", checkpoint.file(file)).unwrap();
        checkpoint.is_refused("not_found", file);
    }
}

#[test]
fn a_stop_that_does_not_reach_the_file_is_named() {
    let generating =
        |settings: Value| Checkpoint::of("llama3").write(GENERATION, settings.to_string());
    for (settings, named) in [
        (json!({ "eos_token_id": [501, 9000] }), "9000"),
        (json!({ "eos_token_id": ["503", -1] }), r#""503" and -1"#),
        (json!({ "stop_strings": ["<|endoftext|>", "User:"] }), r#"at "User:" ("#),
        (json!({ "eos_token_id": [503, 7, 8, 504] }), "at `<think>` (504)"),
    ] {
        generating(settings).warns("stop_token_lost", named);
    }
    assert!(
        generating(json!({ "eos_token_id": [503, 7, 8] })).warnings("stop_token_lost").is_empty()
    );
}

#[test]
fn a_template_whose_end_of_turn_is_no_token_is_warned_of() {
    Checkpoint::of("catq")
        .write("chat_template.jinja", "{{ messages[0].content }}<|eot_id|>")
        .warns("turn_end_missing", "<|eot_id|>");
}
