//! What a file says about its model: the model card's keys, and `--set`.

use std::fs;
use std::process::Command;

use serde_json::json;

use crate::convert::names;
use crate::formats::raw::{Raw, array, number, text};
use crate::support::{Run, Sandbox, testdata, tool};

const CARD: &str = "\
---
model_name: Tuned One
license: other
license_name: falcon-llm-license
license_link: https://example.org/terms
language:
- en
- no
tags: [ternary, \"1.58-bit\"]
pipeline_tag: text-generation
base_model:
- tiiuae/Falcon-E-1B-Base
datasets: trl-lib/Capybara
model-index:
- name: tuned
  results: []
---
# Tuned One
license: not this
";

const TEMPLATE: &str = "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}";

fn with_card(model: &str, card: impl AsRef<[u8]>) -> Sandbox {
    let sandbox = Sandbox::new();
    let folder = sandbox.copy(model, "model");
    fs::write(folder.join("README.md"), card).unwrap();
    let sampling = json!({ "do_sample": true, "temperature": 0.5, "top_k": 20, "top_p": 0.75 });
    fs::write(folder.join("generation_config.json"), sampling.to_string()).unwrap();
    sandbox
}

fn convert(sandbox: &Sandbox, source: &str, keys: &[&str]) -> Run {
    let sets = keys.iter().flat_map(|key| ["--set", key]);
    sandbox.run(["convert", source, "-o", "m.gguf", "--format", "f16"].into_iter().chain(sets))
}

fn texts(items: &[&str]) -> Vec<u8> {
    let content: Vec<u8> = items.iter().flat_map(|item| text(item).split_off(4)).collect();
    array(8, items.len() as u64, &content)
}

fn real(value: f32) -> Vec<u8> {
    [6, value.to_bits()].map(u32::to_le_bytes).concat()
}

fn integer(value: i32) -> Vec<u8> {
    [5, value].map(i32::to_le_bytes).concat()
}

#[track_caller]
fn assert_keys(sandbox: &Sandbox, wanted: &[(&str, Vec<u8>)]) {
    let raw = Raw::read(sandbox.path("m.gguf"));
    for (key, value) in wanted {
        assert_eq!(raw.get(key).as_ref(), Some(value), "{key}");
    }
}

#[test]
fn the_card_and_the_generation_settings_give_the_keys_that_the_hub_shows() {
    let sandbox = with_card("qwen2", CARD);
    assert_eq!(convert(&sandbox, "model", &[]).exits(0).stderr.matches("README").count(), 0);
    let base = "https://huggingface.co/tiiuae/Falcon-E-1B-Base";
    assert_keys(
        &sandbox,
        &[
            ("general.name", text("Tuned One")),
            ("general.license", text("other")),
            ("general.license.name", text("falcon-llm-license")),
            ("general.languages", texts(&["en", "no"])),
            ("general.tags", texts(&["ternary", "1.58-bit", "text-generation"])),
            ("general.base_model.count", number(1)),
            ("general.base_model.0.repo_url", text(base)),
            ("general.dataset.0.name", text("Capybara")),
            ("general.sampling.temp", real(0.5)),
            ("general.sampling.top_k", integer(20)),
        ],
    );
}

#[test]
#[ignore = "needs TRITPACK_PYTHON with gguf"]
fn python_gguf_writes_the_same_keys_for_a_card() {
    for model in ["qwen2", "catq-moe", "llama3"] {
        let sandbox = with_card(model, CARD);
        convert(&sandbox, "model", &[]).exits(0);
        let mut python = Command::new(tool("TRITPACK_PYTHON"));
        python.args(["-c", include_str!("publish/theirs.py")]).current_dir(sandbox.path(""));
        Run::from(python.output().unwrap()).exits(0);
        let theirs = Raw::read(sandbox.path("theirs.gguf")).keys;
        assert!(theirs.len() > 15);
        let ours = Raw::read(sandbox.path("m.gguf"));
        for (key, value) in theirs {
            // gguf-py gives a data set the address of a model.
            if key != "general.dataset.0.repo_url" {
                assert_eq!(ours.get(&key), Some(value), "{model}: {key}");
            }
        }
    }
}

#[test]
fn a_licence_that_cannot_be_read_is_refused_until_it_is_stated() {
    for broken in [
        &b"---\nlicense: [mit\n---\n"[..],
        b"---\nlicense: mit\n",
        b"---\nlicense:mit\n---\n",
        b"---\nlicense: {id: mit}\n---\n",
        b"---\nlicense: /home/me/terms\n---\n",
        b"---\nx: &x {license: mit}\n<<: *x\n---\n",
        b"---\nlicense: mit\nauthor: Andr\xe9\n---\n",
        b"-\0-\0-\0\n\0",
    ] {
        let sandbox = with_card("qwen2", broken);
        convert(&sandbox, "model", &[]).refuses("`README.md`").says("--set general.license=");
        sandbox.run(["export", "model", "-o", "out"]).refuses("`README.md`");
        assert_eq!(names(&sandbox, "."), ["model"]);
        convert(&sandbox, "model", &["general.license=mit"]).exits(0);
        assert_keys(&sandbox, &[("general.license", text("mit"))]);
    }
    let deep = format!("---\ntags: {}\n---\n", "[".repeat(100_000));
    convert(&with_card("qwen2", deep), "model", &[]).exits(0).says("`README.md` are left out");
}

#[test]
fn no_path_or_credential_of_a_card_enters_a_file_an_export_or_a_warning() {
    let card = "---
license: mit
license_link: https://me:SECRET@example.org/terms?token=SECRET
model_name: outputs/SECRET
description: Tuned on C:\\Users\\SECRET\\notes.
tags: [ternary, 'base_model:adapter:/home/SECRET/base']
base_model: [~/SECRET, 'file:///SECRET', owner/base, 's3://SECRET/base']
datasets: [SECRET/notes.jsonl, SECRET.csv, 'https://SECRET@example.org/x']
---
";
    let sandbox = with_card("qwen2", card);
    let run = convert(&sandbox, "model", &[]).exits(0).says("`license_link`, `model_name`");
    assert_keys(
        &sandbox,
        &[
            ("general.license.link", text("https://example.org/terms")),
            ("general.name", text("model")),
            ("general.base_model.count", number(1)),
            ("general.dataset.0.repo_url", text("https://example.org/x")),
        ],
    );
    let file = String::from_utf8_lossy(&fs::read(sandbox.path("m.gguf")).unwrap()).into_owned();
    // Another program's GGUF may have such keys already.
    let mut raw = Raw::read_as_foreign(sandbox.path("m.gguf"));
    raw.set("general.name", text("/home/SECRET/out"));
    raw.set("general.dataset.0.repo_url", text("https://huggingface.co/datasets/data/SECRET.csv"));
    raw.write(sandbox.path("m.gguf"));
    sandbox.run(["export", "m.gguf", "-o", "out"]).exits(0);
    for output in [file, run.stderr, fs::read_to_string(sandbox.path("out/README.md")).unwrap()] {
        assert!(!output.contains("SECRET"));
    }
}

const SCALARS: &str = r#"---
license: [mit, apache-2.0]
version: 1.10
language: no
model_name: 'It''s: #1'
author: " a\tb \"c\" \\ \x85\x7f\u2028\uffff é😀 "
description: |
  One	tab.
    ---
organization: >-
  Folded
  lines
---
"#;

#[test]
fn a_card_s_texts_arrive_unchanged_in_any_encoding_and_through_an_export() {
    let marked = format!("\u{feff}{}", SCALARS.replace('\n', "\r\n"));
    let wide = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for card in [SCALARS.into(), marked.into_bytes(), wide] {
        let sandbox = with_card("qwen2", card);
        sandbox.run(["export", "model", "-o", "out"]).exits(0);
        for source in ["model", "out"] {
            assert!(!convert(&sandbox, source, &[]).exits(0).stderr.contains("README"));
            assert_keys(
                &sandbox,
                &[
                    ("general.license", text("mit,apache-2.0")),
                    ("general.version", text("1.10")),
                    ("general.languages", texts(&["no"])),
                    ("general.name", text("It's: #1")),
                    ("general.author", text(" a\tb \"c\" \\ \u{85}\u{7f}\u{2028}\u{ffff} é😀 ")),
                    ("general.description", text("One\ttab.\n  ---\n")),
                    ("general.organization", text("Folded lines")),
                ],
            );
            fs::remove_file(sandbox.path("m.gguf")).unwrap();
        }
    }
}

#[test]
#[ignore = "needs TRITPACK_PYTHON with huggingface_hub"]
fn huggingface_hub_reads_an_exported_card_as_it_reads_the_source_s() {
    let sandbox = with_card("qwen2", SCALARS);
    sandbox.run(["export", "model", "-o", "out"]).exits(0);
    let mut python = Command::new(tool("TRITPACK_PYTHON"));
    python.args(["-c", include_str!("publish/cards.py")]).current_dir(sandbox.path(""));
    let mut cards = Run::from(python.output().unwrap()).exits(0).json();
    // YAML 1.1 makes a number and `false` of these in the source.
    cards["model"]["version"] = json!("1.10");
    cards["model"]["language"] = json!(["no"]);
    cards["out"].as_object_mut().unwrap().remove("size_label").unwrap();
    assert_eq!(cards["out"], cards["model"]);
}

#[test]
fn what_is_wrong_with_a_card_s_body_or_a_sampling_setting_costs_nothing_else() {
    let card =
        b"\xef\xbb\xbf---\r\nlicense: mit\r\nbase_model: [/home/me/base, ./out]\r\n---\r\n\xe9";
    let sandbox = with_card("qwen2", card);
    sandbox.edit("model/generation_config.json", |file| file["top_p"] = json!("high"));
    convert(&sandbox, "model", &[]).exits(0).says("`top_p` in `generation_config.json`");
    assert_keys(&sandbox, &[("general.license", text("mit")), ("general.name", text("model"))]);
    let raw = Raw::read(sandbox.path("m.gguf"));
    assert_eq!(
        [raw.get("general.base_model.count"), raw.get("general.sampling.top_p")],
        [None, None]
    );
}

#[test]
fn set_overrides_adds_and_removes_keys_in_their_own_types() {
    let sandbox = with_card("qwen2", CARD);
    let keys = [
        "general.license=gpl-3.0",
        "general.license=mit",
        "general.license.name=",
        "general.version=2",
        "general.author=@a=b",
        "general.tags=a, b",
        r#"general.languages=["x,y"]"#,
        "general.sampling.temp=1",
        "general.base_model.1.name=Other",
        "general.licence=mit",
    ];
    convert(&sandbox, "model", &keys).exits(0).says("has no `general.licence`");
    assert_keys(
        &sandbox,
        &[
            ("general.license", text("mit")),
            ("general.version", text("2")),
            ("general.author", text("@a=b")),
            ("general.tags", texts(&["a", "b"])),
            ("general.languages", texts(&["x,y"])),
            ("general.sampling.temp", real(1.0)),
            ("general.base_model.count", number(2)),
        ],
    );
    let raw = Raw::read(sandbox.path("m.gguf"));
    assert_eq!([raw.get("general.license.name"), raw.get("tritpack.changes")], [None, None]);
    sandbox.run(["verify", "m.gguf", "--against", "model"]).exits(0);
}

#[test]
fn set_refuses_a_wrong_type_and_the_keys_that_the_weights_depend_on() {
    let sandbox = Sandbox::new();
    for (key, cause) in [
        ("general.sampling.top_k=2.5", "a whole number"),
        ("general.sampling.top_p=7", "from 0 to 1"),
        ("general.sampling.temp=NaN", "a number from 0"),
        ("general.tags=[1]", "a list of texts"),
        ("tokenizer.ggml.add_bos_token=yes", "true or false"),
        ("tokenizer.ggml.eos_token_id=512", "an id below 512"),
        ("tokenizer.ggml.eos_token_id=e", "a special token"),
        ("tokenizer.ggml.pre=never-heard-of", "never-heard-of"),
        ("tokenizer.ggml.merges=a b", "trained with this tokenizer"),
        ("tokenizer.chat_template=@missing.jinja", "missing.jinja"),
        ("qwen2.context_length=64", "belongs to the architecture"),
        ("llama.rope.freq_base=1", "belongs to the architecture"),
        ("general.architecture=llama", "belongs to the architecture"),
        ("general.alignment=64", "how the file is stored"),
        ("tritpack.changes=", "how the file is stored"),
        ("License=mit", "lower case"),
    ] {
        convert(&sandbox, &testdata("qwen2"), &[key]).refuses(cause);
    }
    convert(&sandbox, &testdata("qwen2"), &["general.license"]).exits(2).says("KEY=VALUE");
    assert_eq!(names(&sandbox, "."), [""; 0]);
}

#[test]
fn a_new_template_and_stop_token_are_recorded_and_only_those_values_verify() {
    let sandbox = Sandbox::new();
    let checkpoint = testdata("qwen2");
    let foreign = sandbox.convert("qwen2", "f16");
    Raw::read_as_foreign(sandbox.path(&foreign)).write(sandbox.path(&foreign));
    fs::write(sandbox.path("new.jinja"), TEMPLATE).unwrap();
    let keys = ["tokenizer.chat_template=@new.jinja", "tokenizer.ggml.eot_token_id=<|im_start|>"];
    for (command, source) in [("convert", &checkpoint), ("pack", &foreign)] {
        let flags =
            ["-o", "m.gguf", "--force", "--verify", "--strict", "--set", keys[0], "--set", keys[1]];
        let report = sandbox.json([&[command, source][..], &flags].concat());
        let output = &report["outputs"][0];
        assert!(output["changes"][0].as_str().unwrap().starts_with("set=tokenizer.chat_template "));
        assert!(
            output["changes"][1].as_str().unwrap().starts_with("set=tokenizer.ggml.eot_token_id ")
        );
        assert_eq!(output["verification"]["loss"], json!(null));
        assert_keys(&sandbox, &[("tokenizer.chat_template", text(TEMPLATE))]);
        sandbox.run(["pack", "m.gguf", "-o", "again.gguf", "--force"]).exits(0);
        sandbox.run(["verify", "again.gguf", "--against", source]).exits(0).says("set on request");
        sandbox.run(["diff", "m.gguf", source]).exits(1);

        for (key, value) in [
            ("tokenizer.chat_template", text("{{ 1 }}")),
            ("tokenizer.ggml.eot_token_id", number(7)),
        ] {
            let mut raw = Raw::read(sandbox.path("m.gguf"));
            raw.set(key, value);
            raw.write(sandbox.path("edited.gguf"));
            sandbox.run(["verify", "edited.gguf", "--against", source]).exits(1);
        }
    }
}

/// Makes `m.gguf` what a release wrote that knew no cards, and that gave every `llama` `128`.
fn as_released(sandbox: &Sandbox, name: &str) {
    let mut raw = Raw::read(sandbox.path("m.gguf"));
    let old = ["general.architecture", "general.file_type", "general.quantization_version"];
    let newer = ["tritpack.digest.keys", "tritpack.digest.values"];
    raw.keys.retain(|(key, _)| !key.starts_with("general.") || old.contains(&key.as_str()));
    raw.keys.retain(|(key, _)| !newer.contains(&key.as_str()));
    raw.set("tritpack.version", text("0.1.0"));
    raw.set("general.name", text(name));
    raw.set("tritpack.activations", text("128"));
    raw.write(sandbox.path("m.gguf"));
}

#[test]
fn falcon_e_s_rule_records_its_activations_and_an_earlier_file_still_verifies() {
    let sandbox = with_card("falcon-e-master", CARD);
    let command = ["convert", "model", "--absmean=tensor-bf16", "-o", "m.gguf", "--verify"];
    sandbox.run(command).exits(0);
    let today = [("tritpack.activations", text("token")), ("general.name", text("Tuned One"))];
    assert_keys(&sandbox, &today);

    as_released(&sandbox, "model");
    sandbox.run(["verify", "m.gguf", "--against", "model"]).exits(0);
    sandbox.run(["diff", "m.gguf", "model", "--absmean=tensor-bf16"]).exits(0);
    sandbox.run(command).refuses("--force");
}

#[test]
fn an_output_named_like_safetensors_is_said_to_be_a_folder() {
    let sandbox = Sandbox::new();
    let run = sandbox.run(["convert", &testdata("qwen2"), "-o", "x.safetensors"]);
    run.exits(0).says("will be a folder").says("tritpack export");
    assert_eq!(names(&sandbox, "x.safetensors"), ["qwen2-BITCOS.gguf"]);
}
