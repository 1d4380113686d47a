//! What only the user's limits fail, and the comparison with the user's own framework.

use std::fs;

use half::f16;
use npyz::WriterBuilder;
use serde_json::json;

use super::{assert_fails, check, warning};
use crate::formats::raw::Raw;
use crate::support::{MODELS, Sandbox, expected, read_logits, testdata};

fn save<T: npyz::AutoSerialize>(sandbox: &Sandbox, name: &str, shape: &[u64], values: Vec<T>) {
    let file = fs::File::create(sandbox.path(name)).unwrap();
    let options = npyz::WriteOptions::new().default_dtype().shape(shape);
    let mut writer = options.writer(file).begin_nd().unwrap();
    writer.extend(values).unwrap();
    writer.finish().unwrap();
}

/// Saves the tokens that transformers was given for a stand-in, as a batch of one.
fn save_tokens(sandbox: &Sandbox, model: &str) -> u64 {
    let tokens: Vec<i64> = serde_json::from_value(expected(model)["token_ids"].clone()).unwrap();
    let count = tokens.len() as u64;
    save(sandbox, "tokens.npy", &[1, count], tokens);
    count
}

#[test]
fn every_stand_in_agrees_with_the_logits_that_transformers_saved() {
    let sandbox = Sandbox::new();
    for (model, _) in MODELS {
        save_tokens(&sandbox, model);
        let file = sandbox.convert(model, "bitcos");
        let logits = testdata(&format!("expected/{model}.npy"));
        let arrays = ["--logits", &logits, "--tokens", "tokens.npy", "--max-kl", "0.005"];
        let report = sandbox.json([&["verify", &file][..], &arrays].concat());
        assert_eq!(check(&report, "framework")["status"], "passed", "{model}");
    }
}

#[test]
fn a_misread_checkpoint_passes_against_itself_and_fails_against_the_framework() {
    let sandbox = Sandbox::new();
    sandbox.copy("bitnet", "misread");
    sandbox.edit("misread/config.json", |config| config["hidden_act"] = json!("silu"));
    sandbox.run(["convert", "misread", "--verify", "-o", "m.gguf"]).exits(0);
    save_tokens(&sandbox, "bitnet");
    let logits = testdata("expected/bitnet.npy");
    let verify = ["verify", "m.gguf", "--logits", &logits, "--tokens", "tokens.npy", "--json"];
    assert_fails(sandbox.run(verify), "framework", "above");
}

#[test]
fn arrays_are_taken_in_any_float_type_and_refused_by_name_otherwise() {
    let sandbox = Sandbox::new();
    let file = sandbox.convert("bitnet", "bitcos");
    let rows = save_tokens(&sandbox, "bitnet");
    let logits = read_logits(testdata("expected/bitnet.npy")).concat();
    let columns = logits.len() as u64 / rows;
    let verify = || sandbox.run(["verify", &file, "--logits", "l.npy", "--tokens", "tokens.npy"]);

    let halves = logits.iter().copied().map(f16::from_f32).collect();
    save(&sandbox, "l.npy", &[1, rows, columns], halves);
    verify().exits(0);
    save(&sandbox, "l.npy", &[rows, columns], logits.iter().copied().map(f64::from).collect());
    verify().exits(0);
    let whole = fs::read(sandbox.path("l.npy")).unwrap();
    fs::write(sandbox.path("l.npy"), &whole[..whole.len() / 2]).unwrap();
    verify().refuses("ends before");
    save(&sandbox, "l.npy", &[columns, rows], logits.clone());
    verify().refuses("tokens");
    save(&sandbox, "l.npy", &[rows, columns], vec![f32::NAN; logits.len()]);
    verify().refuses("NaN");
    save(&sandbox, "l.npy", &[rows, columns], vec![0_i32; logits.len()]);
    verify().refuses("float32");
    fs::write(sandbox.path("l.npy"), "1.0, 2.0").unwrap();
    verify().refuses("l.npy");
}

/// A stand-in that is not ternary: its norms hand some of their size to the projections.
fn write_ordinary_model(sandbox: &Sandbox, folder: &str) {
    let rescale = |name: String, factor: f32| {
        sandbox.edit_tensor(folder, &format!("model.layers.{name}.weight"), |bytes| {
            for half in bytes.as_chunks_mut::<2>().0.iter_mut().step_by(8) {
                *half = f16::from_f32(f16::from_le_bytes(*half).to_f32() * factor).to_le_bytes();
            }
        });
    };
    sandbox.copy("trilm", folder);
    for layer in 0..2 {
        for norm in ["input_layernorm", "post_attention_layernorm"] {
            rescale(format!("{layer}.{norm}"), 1.0 / 32.0);
        }
        for reader in ["self_attn.q", "self_attn.k", "self_attn.v", "mlp.gate", "mlp.up"] {
            rescale(format!("{layer}.{reader}_proj"), 32.0);
        }
    }
}

#[test]
fn a_model_that_absmean_ruined_is_warned_of_and_fails_a_limit() {
    let sandbox = Sandbox::new();
    let source = "ordinary";
    write_ordinary_model(&sandbox, source);
    let convert = |more: &[&str]| {
        sandbox.run([&["convert", source, "--absmean", "-o", "m.gguf", "--json"], more].concat())
    };
    let report = convert(&["--max-loss", "0.1"]).exits(1).json();
    assert_eq!(check(&report["outputs"][0]["verification"], "loss")["status"], "failed");
    assert!(!sandbox.path("m.gguf").exists());
    let report = convert(&["--verify"]).exits(0).json();
    assert!(warning(&report, "large_loss").contains("--max-loss"));
}

#[test]
fn master_weights_lose_nothing_to_absmean() {
    let sandbox = Sandbox::new();
    let convert = ["convert", &testdata("bitcpm-master"), "--absmean=row", "--max-loss", "0"];
    let run = sandbox.run(convert).exits(0).says("master weights");
    assert!(!run.stdout.contains("cost") && !run.stderr.contains("cost"));
}

#[test]
fn a_model_that_predicts_no_better_than_chance_is_warned_of_and_fails_strict() {
    let sandbox = Sandbox::new();
    let checkpoint = ["bench", "checkpoint", "random", "--layers", "1", "--vocabulary", "1000"];
    sandbox.run(checkpoint).exits(0);
    let report = sandbox.json(["convert", "random", "--verify"]);
    assert!(warning(&report, "near_chance").contains("little better than chance"));
    let file = report["outputs"][0]["path"].as_str().unwrap();
    assert_fails(sandbox.run(["verify", file, "--strict", "--json"]), "strict", "chance");
    let report = sandbox.json(["convert", &testdata("bitnet"), "--verify"]);
    assert!(report["outputs"][0]["verification"]["perplexity"].as_f64().unwrap() < 100.0);
    assert_eq!(report["warnings"], json!([]));
}

#[test]
fn a_limit_or_a_text_has_a_conversion_verified() {
    let sandbox = Sandbox::new();
    let source = testdata("bonsai");
    sandbox.run(["convert", &source, "--max-kl", "1e-9", "-o", "m.gguf"]).exits(1).says("logits");
    assert!(!sandbox.path("m.gguf").exists());
    fs::write(sandbox.path("text"), "And the king said unto the people.").unwrap();
    let report = sandbox.json(["convert", &source, "--text", "text", "-o", "m.gguf"]);
    let alone = sandbox.json(["perplexity", "m.gguf", "--text", "text"])["perplexity"].clone();
    let ratio = report["outputs"][0]["verification"]["perplexity"].as_f64().unwrap()
        / alone.as_f64().unwrap();
    assert!((ratio - 1.0).abs() < 1e-6, "{ratio}");
    sandbox.run(["convert", &source, "--max-loss=-1"]).refuses("--max-loss");
}

#[test]
fn strict_fails_on_an_unknown_setting() {
    let sandbox = Sandbox::new();
    sandbox.copy("llama3", "odd");
    sandbox.edit("odd/config.json", |config| config["logit_twist"] = json!(3));
    sandbox.run(["convert", "odd", "--strict", "-o", "m.gguf"]).exits(1).says("logit_twist");
    assert!(!sandbox.path("m.gguf").exists());
    sandbox.run(["convert", "odd", "-o", "m.gguf"]).exits(0);
    sandbox.run(["verify", "m.gguf", "--strict"]).exits(0);
    let run = sandbox.run(["verify", "m.gguf", "--against", "odd", "--strict", "--json"]);
    assert_fails(run, "strict", "logit_twist");
}

#[test]
fn a_limit_that_cannot_be_applied_fails() {
    let sandbox = Sandbox::new();
    let file = sandbox.convert("llama3", "tq1_0");
    for (flag, name) in [("--max-loss", "loss"), ("--max-kl", "logits")] {
        assert_fails(sandbox.run(["verify", &file, flag, "1", "--json"]), name, "--against");
    }
    let mut raw = Raw::read_as_foreign(sandbox.path(&file));
    raw.rename_architecture("llama", "other");
    raw.write(sandbox.path("other.gguf"));
    let verify = |more: &[&str]| sandbox.run([&["verify", "other.gguf", "--json"], more].concat());
    warning(&verify(&[]).exits(0).json(), "not_decoded");
    assert_fails(verify(&["--max-perplexity", "1e9"]), "perplexity", "could not be made");
    assert_fails(verify(&["--strict"]), "strict", "could not be made");
}

#[test]
fn the_perplexity_is_held_to_a_limit() {
    let sandbox = Sandbox::new();
    let file = sandbox.convert("llama3", "tq1_0");
    let verify = |limit: &str| sandbox.run(["verify", &file, "--max-perplexity", limit, "--json"]);
    let perplexity = verify("50").exits(0).json()["perplexity"].as_f64().unwrap();
    assert_fails(verify(&(0.99 * perplexity).to_string()), "perplexity", "above");
    verify("0.5").refuses("--max-perplexity");
}

/// A stand-in whose norms have outliers, so that one int8 scale for a token loses much.
fn write_sensitive_model(sandbox: &Sandbox, folder: &str, factor: f32) {
    sandbox.copy("trilm", folder);
    for norm in ["0.input", "0.post_attention", "1.input", "1.post_attention"] {
        sandbox.edit_tensor(folder, &format!("model.layers.{norm}_layernorm.weight"), |bytes| {
            let half = bytes.first_chunk_mut().unwrap();
            *half = f16::from_f32(f16::from_le_bytes(*half).to_f32() * factor).to_le_bytes();
        });
    }
}

#[test]
fn a_large_divergence_passes_only_if_rounding_explains_it() {
    let sandbox = Sandbox::new();
    write_sensitive_model(&sandbox, "sensitive", 100.0);
    let report = sandbox.json(["convert", "sensitive", "--verify", "-o", "m.gguf"]);
    assert!(warning(&report, "large_kl").contains("sensitive"));

    let run = sandbox.run(["verify", "m.gguf", "--against", &testdata("trilm"), "--json"]);
    let report = run.exits(1).json();
    assert_eq!(check(&report, "logits")["status"], "failed");
    assert!(!report["warnings"].to_string().contains("large_kl"));
}

#[test]
fn logits_that_cannot_tell_two_models_apart_do_not_pass() {
    let sandbox = Sandbox::new();
    for (folder, factor) in [("a", 100.0), ("b", 103.0)] {
        write_sensitive_model(&sandbox, folder, factor);
    }
    sandbox.run(["convert", "a", "-o", "m.gguf"]).exits(0);
    let prompt = "And the king said unto the people, Go ye into the land of your fathers.";
    let run = sandbox.json(["run", "b", "-p", prompt, "-n", "0", "--save-logits", "l.npy"]);
    let tokens: Vec<i64> = serde_json::from_value(run["prompt_token_ids"].clone()).unwrap();
    save(&sandbox, "tokens.npy", &[tokens.len() as u64], tokens);
    let verify = ["verify", "m.gguf", "--logits", "l.npy", "--tokens", "tokens.npy", "--json"];
    assert_fails(sandbox.run(verify), "framework", "cannot tell");
    sandbox.run([&verify[..], &["--max-kl", "5"]].concat()).exits(0);

    // Any two models that predict nothing agree.
    sandbox.copy("trilm", "flat");
    sandbox.edit_tensor("flat", "model.norm.weight", |bytes| bytes.fill(0));
    sandbox.run(["convert", "flat", "-o", "m.gguf", "--force"]).exits(0);
    fs::remove_file(sandbox.path("l.npy")).unwrap();
    sandbox.run(["run", "flat", "-p", prompt, "-n", "0", "--save-logits", "l.npy"]).exits(0);
    assert_fails(sandbox.run(verify), "framework", "blind guess");
}
