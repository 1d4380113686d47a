//! What another converter or an earlier release could not record is let pass for their files alone.

use serde_json::json;

use super::{assert_fails, check};
use crate::formats::raw::{Raw, text};
use crate::support::{Run, Sandbox, testdata};

const KEY_RECORD: [&str; 3] =
    ["tritpack.digest.keys", "tritpack.digest.values", "tritpack.digest.shapes"];

/// Verifies `m.gguf` against `source`, without the keys that start with any of `removed`.
fn verify_without(sandbox: &Sandbox, source: &str, removed: &[&str], more: &[&str]) -> Run {
    let mut raw = Raw::read(sandbox.path("m.gguf"));
    raw.keys.retain(|(key, _)| !removed.iter().any(|prefix| key.starts_with(prefix)));
    raw.write(sandbox.path("edited.gguf"));
    sandbox.run([&["verify", "edited.gguf", "--against", source, "--json"], more].concat())
}

#[test]
fn other_activations_pass_only_in_files_that_could_not_record_them() {
    let sandbox = Sandbox::new();
    let source = testdata("bitcpm-master");
    sandbox.run(["convert", &source, "--absmean=tensor-bf16", "-o", "m.gguf"]).exits(0);
    let mut raw = Raw::read(sandbox.path("m.gguf"));
    raw.set("tritpack.activations", text("128"));
    raw.write(sandbox.path("m.gguf"));
    for removed in [&[][..], &["tritpack.activations"], &["general.size_label"], &KEY_RECORD] {
        let run = verify_without(&sandbox, &source, removed, &[]);
        assert_fails(run, "hyperparameters", "activation scale");
    }

    let mut raw = Raw::read(sandbox.path("m.gguf"));
    raw.set("tritpack.version", text("0.1.0"));
    raw.write(sandbox.path("m.gguf"));
    let later_keys = [&KEY_RECORD[..], &["general.size_label"]].concat();
    let report = verify_without(&sandbox, &source, &later_keys, &[]).json();
    assert_eq!(check(&report, "hyperparameters")["status"], "passed");
    assert!(check(&report, "hyperparameters")["notes"].to_string().contains("activation scale"));
}

#[test]
fn a_file_that_has_lost_a_rule_of_its_tokenizer_fails() {
    let sandbox = Sandbox::new();
    let source = testdata("onebit");
    sandbox.run(["convert", &source, "-o", "m.gguf"]).exits(0);
    let removed = ["tritpack.tokenizer.prefix_before_space"];
    assert_fails(verify_without(&sandbox, &source, &removed, &[]), "vocabulary", "space");
}

#[test]
fn a_rule_that_gguf_has_no_key_for_is_a_note_in_a_foreign_file_until_it_shows_in_the_text() {
    let sandbox = Sandbox::new();
    sandbox.copy("llama3", "nfc");
    sandbox.edit("nfc/tokenizer.json", |own| own["normalizer"] = json!({ "type": "NFC" }));
    sandbox.run(["convert", "nfc", "-o", "m.gguf"]).exits(0);
    let verify = |removed: &[&str], more: &[&str]| verify_without(&sandbox, "nfc", removed, more);
    assert_fails(verify(&["tritpack.tokenizer."], &[]), "vocabulary", "NFC");
    assert_fails(verify(&["tritpack.tokenizer.", "tritpack.digest."], &[]), "vocabulary", "NFC");
    verify(&["tritpack."], &[]).exits(0).says("NFC");
    std::fs::write(sandbox.path("text"), "And the cafe\u{301} was closed.").unwrap();
    assert_fails(verify(&["tritpack."], &["--text", "text"]), "vocabulary", "of the text");
}

#[test]
fn a_start_token_that_changes_the_prompt_fails_whoever_wrote_the_file() {
    let sandbox = Sandbox::new();
    sandbox.copy("llama3", "hidden");
    sandbox.edit("hidden/tokenizer_config.json", |config| {
        config.as_object_mut().unwrap().remove("bos_token");
        config["chat_template"] = json!("{{ bos_token }}{{ messages[0].content }}");
    });
    sandbox.run(["convert", "hidden", "-o", "m.gguf"]).exits(0);
    verify_without(&sandbox, "hidden", &[], &[]).exits(0);
    for removed in ["tritpack.tokenizer.hide_bos", "tritpack."] {
        let run = verify_without(&sandbox, "hidden", &[removed], &[]);
        assert_fails(run, "vocabulary", "start token");
    }
}
