//! An export generates as its source does.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use super::read_json;
use crate::formats::raw::Raw;
use crate::support::{Run, Sandbox, tool};

fn sources() -> [Value; 6] {
    [
        json!({}),
        json!({ "do_sample": false, "temperature": 0.6 }),
        json!({ "repetition_penalty": 1.1 }),
        json!({ "do_sample": true }),
        json!({ "temperature": 0, "repetition_penalty": 1.3, "suppress_tokens": [7] }),
        json!({ "do_sample": true, "top_p": 0.95, "typical_p": 0.9, "no_repeat_ngram_size": 3 }),
    ]
}

/// Exports the checkpoint `model` to `direct`, and through a GGUF with these `options` to `out`.
fn export(sandbox: &Sandbox, options: &[&str]) {
    sandbox.run(["export", "model", "-o", "direct", "--force"]).exits(0);
    sandbox.run([&["convert", "model", "-o", "m.gguf", "--force"], options].concat()).exits(0);
    sandbox.run(["export", "m.gguf", "-o", "out", "--force"]).exits(0);
}

fn with_settings(settings: &Value) -> Sandbox {
    let sandbox = Sandbox::new();
    let folder = sandbox.copy("qwen2", "model");
    fs::write(folder.join("generation_config.json"), settings.to_string()).unwrap();
    sandbox
}

fn settings(sandbox: &Sandbox, folder: &str) -> Value {
    let mut settings = read_json(sandbox, &format!("{folder}/generation_config.json"));
    settings.as_object_mut().unwrap().retain(|key, _| !key.ends_with("_token_id"));
    settings
}

#[test]
fn the_settings_come_back_from_a_checkpoint_and_through_a_gguf() {
    for source in sources() {
        let sandbox = with_settings(&source);
        export(&sandbox, &[]);
        assert_eq!([&settings(&sandbox, "direct"), &settings(&sandbox, "out")], [&source; 2]);
    }
}

#[test]
fn a_config_s_settings_count_where_there_is_no_generation_config() {
    let sandbox = Sandbox::new();
    sandbox.copy("qwen2", "model");
    sandbox.edit("model/config.json", |config| config["do_sample"] = json!(true));
    export(&sandbox, &[]);
    assert_eq!(settings(&sandbox, "out"), json!({ "do_sample": true }));
}

#[test]
fn sampling_keys_that_were_set_later_or_by_another_program_win() {
    let sandbox = with_settings(&json!({ "do_sample": true, "repetition_penalty": 1.5 }));
    export(&sandbox, &["--set", "general.sampling.temp=0"]);
    assert_eq!(settings(&sandbox, "out"), json!({ "do_sample": false, "repetition_penalty": 1.5 }));

    export(&sandbox, &[]);
    let mut raw = Raw::read(sandbox.path("m.gguf"));
    raw.keys.retain(|(key, _)| !key.starts_with("tritpack."));
    raw.write(sandbox.path("m.gguf"));
    sandbox.run(["export", "m.gguf", "-o", "foreign"]).exits(0);
    assert_eq!(settings(&sandbox, "foreign"), json!({ "repetition_penalty": 1.5 }));
}

#[test]
#[ignore = "needs TRITPACK_PYTHON with transformers"]
fn python_transformers_generates_from_an_export_as_from_its_source() {
    let sandboxes = sources().map(|source| with_settings(&source));
    sandboxes.iter().for_each(|sandbox| export(sandbox, &[]));
    let mut python = Command::new(tool("TRITPACK_PYTHON"));
    python.args(["-c", include_str!("generate.py")]);
    python.args(sandboxes.iter().map(|sandbox| sandbox.path("")));
    Run::from(python.output().unwrap()).exits(0);
}
