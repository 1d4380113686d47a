//! Checkpoints as trainers save them: lone files, nested state, and snapshots without a tokenizer
//! or an index.

use std::fs;

use serde_json::{Value, json};

use super::{Checkpoint, FOLDER, Gguf};
use crate::support::{Sandbox, expected, testdata};

const FILES: [&str; 5] =
    ["flat.pth", "lightning.ckpt", "script.pt", "nested.pt", "state.safetensors"];

fn saved(name: &str) -> String {
    testdata(&format!("upstream/trainer/{name}"))
}

/// The counts of each ternary tensor that an audit finds.
fn counts(sandbox: &Sandbox, arguments: &[&str]) -> Value {
    let report = sandbox.json([&["inspect", "--tensors"], arguments].concat());
    let tensors = report["models"][0]["tensors"].as_array().unwrap().iter();
    let counts = tensors.filter(|tensor| !tensor["group_rows"].is_null()).map(|tensor| {
        let counts =
            json!([tensor["negative_count"], tensor["zero_count"], tensor["positive_count"]]);
        (tensor["name"].as_str().unwrap().to_owned(), counts)
    });
    Value::Object(counts.collect())
}

#[test]
fn the_matrices_among_a_trainer_s_state_are_audited_and_packed_with_pytorch_s_counts() {
    let expected: Value = serde_json::from_slice(&fs::read(saved("counts.json")).unwrap()).unwrap();
    for file in FILES.map(saved) {
        let sandbox = Sandbox::new();
        assert_eq!(counts(&sandbox, &[&file, "--absmean"]), expected, "{file}");
        let options = ["--absmean", "--weights-only", "--verify", "--strict", "-o", "a.gguf"];
        sandbox.run([&["convert", &file], &options[..]].concat()).exits(0);
        assert_eq!(counts(&sandbox, &["a.gguf"]), expected, "{file}");
        sandbox.run(["verify", "a.gguf", "--against", &file, "--strict"]).exits(0);
    }
}

#[test]
fn a_file_of_weights_only_is_repacked_and_compared_but_not_run() {
    let sandbox = Sandbox::new();
    let source = testdata("bitcpm-master");
    sandbox.run(["convert", &source, "--absmean=row", "--weights-only", "-o", "a.gguf"]).exits(0);
    let audit = sandbox.json(["inspect", "a.gguf"])["models"][0].take();
    assert_eq!(audit["zero_count"], expected("bitcpm-master")["zero_count"]);
    sandbox.run(["pack", "a.gguf", "--format", "f16", "--verify", "-o", "b.gguf"]).exits(0);
    sandbox.run(["verify", "b.gguf", "--against", &source]).exits(0);
    sandbox.run(["verify", "b.gguf", "--against", &testdata("bitcpm")]).exits(1);
    sandbox.run(["run", "a.gguf", "-p", "And"]).refuses("weights only");
}

#[test]
fn each_refusal_of_a_lone_file_names_the_next_step() {
    let sandbox = Sandbox::new();
    let convert =
        |name, options: &[&str]| sandbox.run([&["convert", &saved(name)], options].concat());
    convert("script.pt", &[]).refuses("--weights-only");
    convert("script.pt", &["--weights-only"]).refuses("--absmean");
    convert("script.pt", &["--weights-only", "--absmean=auto"]).refuses("--absmean=tensor");
    convert("two-models.pt", &["--weights-only", "--absmean"]).refuses("`student` and `teacher`");
    assert_eq!(sandbox.path("").read_dir().unwrap().count(), 0);
}

#[test]
fn a_snapshot_takes_its_tokenizer_from_a_folder_a_file_or_a_gguf() {
    let snapshot =
        || Checkpoint::of("qwen2").remove("tokenizer.json").remove("tokenizer_config.json");
    snapshot().convert(&[]).refuses("--tokenizer");
    let other = Sandbox::new();
    let gguf = other.path(&other.convert("qwen2", "bitcos")).to_str().unwrap().to_owned();
    for tokenizer in [testdata("qwen2"), testdata("qwen2/tokenizer.json"), gguf] {
        assert_eq!(snapshot().gguf(&["--tokenizer", &tokenizer, "--verify"]), Gguf::of("qwen2"));
    }
    // How the model stops is still its own.
    let stops = json!({ "eos_token_id": 7 }).to_string();
    let whole = Checkpoint::of("qwen2").write("generation_config.json", &stops).gguf(&[]);
    let snapshot = snapshot().write("generation_config.json", &stops);
    assert_eq!(snapshot.gguf(&["--tokenizer", &testdata("qwen2")]), whole);
}

#[test]
fn complete_shards_convert_beside_a_stale_index_or_none() {
    const INDEX: &str = "model.safetensors.index.json";
    let whole = Gguf::of("bitnet-master");
    let checkpoint = Checkpoint::of("bitnet-master").rewrite(INDEX, |index| {
        String::from_utf8(index).unwrap().replace("-of-0000", "-of-0001").into()
    });
    assert_eq!(checkpoint.gguf(&[]), whole);
    let checkpoint = checkpoint.remove(INDEX);
    assert_eq!(checkpoint.gguf(&[]), whole);

    let first = "model-00001-of-00002.safetensors";
    let checkpoint = checkpoint.write("model-00001-of-00003.safetensors", "");
    checkpoint.convert(&[]).refuses("2 and 3");
    checkpoint.0.run(["convert", &format!("{FOLDER}/{first}"), "-o", "named.gguf"]).exits(0);
    let checkpoint = checkpoint.remove("model-00001-of-00003.safetensors").remove(first);
    checkpoint.convert(&[]).refuses(first);
}

#[test]
fn shards_are_found_however_they_are_numbered() {
    for name in ["model-#-of-2", "model-0000#-of-000002", "model.safetensors-0000#-of-00002"] {
        let checkpoint = Checkpoint::of("bitnet-master").remove("model.safetensors.index.json");
        for number in ["1", "2"] {
            let old = checkpoint.file(&format!("model-0000{number}-of-00002.safetensors"));
            fs::rename(old, checkpoint.file(&(name.replace('#', number) + ".safetensors")))
                .unwrap();
        }
        assert_eq!(checkpoint.gguf(&[]), Gguf::of("bitnet-master"), "{name}");
    }
}

#[test]
fn a_module_that_is_named_like_a_trainer_s_state_stays() {
    let checkpoint = Checkpoint::of("qwen2").tensors(|tensors| {
        let matrix = tensors["model.embed_tokens.weight"].clone();
        for name in ["ema_gate.weight", "ema.model.embed_tokens.weight", "opt.state.0.exp_avg"] {
            tensors.insert(name.into(), matrix.clone());
        }
    });
    checkpoint.convert(&["--weights-only"]).exits(0).says("`ema` and `opt`");
    let audit = checkpoint.0.json(["inspect", "out.gguf"]).to_string();
    assert!(
        audit.contains("ema_gate") && !audit.contains("ema.model") && !audit.contains("exp_avg")
    );
    checkpoint.0.run(["diff", "out.gguf", FOLDER]).exits(0);
}

#[test]
fn weights_are_not_packed_without_their_rotation() {
    Checkpoint::of("bonsai2").convert(&["--weights-only"]).refuses("Hadamard");
}

#[test]
fn the_source_of_a_tokenizer_is_an_input_too() {
    let snapshot = Checkpoint::of("qwen2").remove("tokenizer.json").remove("tokenizer_config.json");
    let gguf = snapshot.0.convert("qwen2", "bitcos");
    let over = ["convert", FOLDER, "--tokenizer", &gguf, "-o", &gguf, "--force", "--json"];
    snapshot.0.run(over).exits(2).says("output_is_input");
    snapshot.0.run(["diff", &gguf, FOLDER, "--tokenizer", &gguf]).exits(0);
    snapshot.0.run(["export", &gguf, "-o", "base"]).exits(0);
    let over = ["export", FOLDER, "--tokenizer", "base", "-o", "base", "--force", "--json"];
    snapshot.0.run(over).exits(2).says("output_is_input");
}

#[test]
fn a_part_of_the_model_beside_the_rest_is_kept() {
    let counts = counts(&Sandbox::new(), &[&saved("two-parts.pt"), "--absmean"]);
    assert!(counts["head.weight"].is_array() && counts["model.embed.weight"].is_array());
}
