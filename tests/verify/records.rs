//! What a file records of itself shows damage and edits, with no source at hand.

use serde_json::json;

use super::{assert_fails, check, warning};
use crate::formats::raw::{Raw, array, number, text};
use crate::support::{Run, Sandbox, testdata};

/// Verifies the `bitnet` stand-in's file after a `change` to it.
fn verify_changed(change: impl FnOnce(&mut Raw), options: &[&str]) -> Run {
    let sandbox = Sandbox::new();
    let mut raw = Raw::read(sandbox.path(&sandbox.convert("bitnet", "tq1_0")));
    change(&mut raw);
    raw.write(sandbox.path("changed.gguf"));
    sandbox.run([&["verify", "changed.gguf", "--json"], options].concat())
}

#[test]
fn a_dropped_tensor_fails_even_where_the_rest_is_a_model() {
    let sandbox = Sandbox::new();
    let mut raw = Raw::read(sandbox.path(&sandbox.convert("falcon3", "tq1_0")));
    raw.tensors.retain(|tensor| tensor.name != "output.weight");
    raw.write(sandbox.path("tied.gguf"));
    assert_fails(sandbox.run(["verify", "tied.gguf", "--json"]), "digests", "`output.weight`");
    sandbox.run(["pack", "tied.gguf", "-o", "copy.gguf"]).refuses("`output.weight`");
}

#[test]
fn another_type_over_the_same_bytes_is_damage_and_not_a_quantizer_s_work() {
    let relabel = |raw: &mut Raw| {
        let embedding = raw.tensor("token_embd.weight");
        embedding.type_id = if embedding.type_id == 1 { 30 } else { 1 };
    };
    assert_fails(verify_changed(relabel, &[]), "digests", "under another type");
}

#[test]
fn an_edited_key_of_the_model_fails_unless_the_source_bears_it_out() {
    const KEY: &str = "bitnet-b1.58.rope.freq_base";
    let edit = |raw: &mut Raw| raw.set(KEY, [6_u32.to_le_bytes(), 1e4_f32.to_le_bytes()].concat());
    assert_fails(verify_changed(edit, &[]), "metadata", KEY);
    let against = ["--against", &testdata("bitnet")];
    assert_fails(verify_changed(edit, &against), "hyperparameters", "rope base");

    let describe = |raw: &mut Raw| raw.set("general.license", text("mit"));
    let report = verify_changed(describe, &[]).exits(0).json();
    assert!(warning(&report, "metadata_changed").contains("general.license"));
}

#[test]
fn an_edit_that_leaves_no_usable_model_fails_and_names_the_key() {
    for (key, value) in [
        ("bitnet-b1.58.block_count", number(3)),
        ("general.architecture", text("bitnet-b1.59")),
        ("tokenizer.ggml.model", text("gpt3")),
        ("tritpack.digest.shapes", number(0)),
    ] {
        let report = verify_changed(|raw| raw.set(key, value), &[]).exits(1).json();
        let differences = check(&report, "metadata")["differences"].to_string();
        assert!(differences.contains(key), "{report}");
    }
}

#[test]
fn no_changed_byte_of_a_header_goes_unmentioned() {
    let sandbox = Sandbox::new();
    let path = sandbox.path(&sandbox.convert("trilm", "bitcos"));
    let data: usize =
        Raw::read(&path).tensors.iter().map(|t| t.data.len().next_multiple_of(32)).sum();
    let bytes = std::fs::read(&path).unwrap();
    let mut random = fastrand::Rng::with_seed(2);
    for _ in 0..150 {
        // The first eight bytes hold the version, and 2 means the same as 3.
        let place = random.usize(8..bytes.len() - data);
        let mut damaged = bytes.clone();
        damaged[place] ^= 1 << random.u8(..8);
        std::fs::write(sandbox.path("damaged.gguf"), damaged).unwrap();
        let run = sandbox.run(["verify", "damaged.gguf", "--json"]);
        match run.code {
            Some(0) => assert!(run.stdout.contains("metadata_changed"), "byte {place}"),
            code => assert!(matches!(code, Some(1 | 2)), "byte {place}: {}", run.stderr),
        }
    }
}

#[test]
fn a_change_that_a_later_release_records_is_named_and_carried_along() {
    let sandbox = Sandbox::new();
    let entry = "pruned=half: a later release did this";
    let mut raw = Raw::read_as_foreign(sandbox.path(&sandbox.convert("bitnet", "tq1_0")));
    raw.set("tritpack.changes", array(8, 1, &text(entry)[4..]));
    raw.write(sandbox.path("later.gguf"));
    let report = sandbox.json(["verify", "later.gguf", "--against", &testdata("bitnet")]);
    assert!(warning(&report, "unknown_setting").contains("pruned=half"));
    let packed = sandbox.json(["pack", "later.gguf", "-o", "packed.gguf", "--verify"]);
    assert_eq!(packed["outputs"][0]["changes"], json!([entry]));
}

#[test]
fn another_converter_may_leave_a_stop_token_out_but_not_add_one() {
    let sandbox = Sandbox::new();
    let mut raw = Raw::read_as_foreign(sandbox.path(&sandbox.convert("llama3", "tq1_0")));
    let verify = |raw: &Raw| {
        raw.write(sandbox.path("other.gguf"));
        sandbox.run(["verify", "other.gguf", "--against", &testdata("llama3"), "--json"])
    };
    raw.keys.retain(|(key, _)| !key.contains("eot_token") && !key.contains("eom_token"));
    verify(&raw).exits(0);
    raw.set("tokenizer.ggml.eot_token_id", number(11));
    assert_fails(verify(&raw), "vocabulary", "stop tokens");
}

#[test]
fn pack_records_an_edit_that_was_meant() {
    let sandbox = Sandbox::new();
    let mut raw = Raw::read(sandbox.path(&sandbox.convert("bitnet", "tq1_0")));
    // Only other engines know this pre-tokenizer, which leaves the model usable.
    raw.set("tokenizer.ggml.pre", text("tekken"));
    raw.write(sandbox.path("edited.gguf"));
    assert_fails(sandbox.run(["verify", "edited.gguf", "--json"]), "metadata", "tritpack pack");
    sandbox.run(["pack", "edited.gguf", "-o", "meant.gguf", "--verify"]).exits(0);
    sandbox.run(["verify", "meant.gguf"]).exits(0);
}
