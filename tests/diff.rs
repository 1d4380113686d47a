//! `diff` counts what changed between two models, and never their storage.

use std::fs;

use serde_json::{Value, json};

use crate::support::{MODELS, Sandbox, testdata};

fn differences(sandbox: &Sandbox, arguments: &[&str]) -> Value {
    sandbox.run([&["diff", "--json"], arguments].concat()).exits(1).json()
}

#[test]
fn a_checkpoint_and_its_file_are_one_model_either_way_round() {
    let sandbox = Sandbox::new();
    for (model, options) in MODELS {
        let source = testdata(model);
        let file = sandbox.convert(model, "bitcos");
        for pair in [[source.as_str(), &file], [&file, &source]] {
            let report = sandbox.json([&["diff"], &pair[..], options].concat());
            assert_eq!((&report["same"], &report["flipped_count"]), (&json!(true), &json!(0)));
            assert!(report["weight_count"].as_u64().unwrap() > 0, "{model}");
        }
    }
}

#[test]
fn formats_and_storages_never_differ() {
    let sandbox = Sandbox::new();
    let first = sandbox.convert("llama3", "bitcos");
    for format in ["tq1_0", "iq2_bn", "tq2_0", "q2_0", "iq1_bn", "i2_s", "f16"] {
        sandbox
            .run(["diff", &first, &sandbox.convert("llama3", format)])
            .exits(0)
            .says("one model");
    }
    sandbox.run(["diff", &testdata("catq-moe"), &testdata("catq-moe-fused")]).exits(0);
}

#[test]
fn changed_trits_are_counted_by_tensor_and_direction() {
    let sandbox = Sandbox::new();
    let halves = |bytes: &[u8]| -> Vec<u16> {
        bytes.chunks(2).map(|pair| u16::from_le_bytes([pair[0], pair[1]])).collect()
    };
    const SIGN: u16 = 0x8000;
    sandbox.copy("trilm", "tuned");
    // The query's rows are reordered in a GGUF, which must not count.
    sandbox.edit_tensor("tuned", "model.layers.1.self_attn.q_proj.weight", |bytes| {
        let mut weights = halves(bytes);
        weights.iter_mut().filter(|w| **w & SIGN == 0 && **w != 0).take(3).for_each(|w| *w |= SIGN);
        weights.iter_mut().rev().filter(|w| **w > SIGN).take(2).for_each(|w| *w = 0);
        bytes.copy_from_slice(&weights.iter().flat_map(|w| w.to_le_bytes()).collect::<Vec<_>>());
    });
    let file = sandbox.convert("trilm", "bitcos");
    let report = differences(&sandbox, &[&file, "tuned"]);
    assert_eq!(report["flipped_count"], 5);
    assert_eq!(report["flips"]["positive_to_negative"], 3);
    assert_eq!(report["flips"]["negative_to_zero"], 2);
    assert_eq!((&report["rescaled_count"], &report["settings"]), (&json!(0), &json!([])));
    let tensors = report["tensors"].as_array().unwrap();
    let moved: Vec<_> = tensors.iter().filter(|tensor| tensor["flipped_count"] != 0).collect();
    assert_eq!((moved.len(), &moved[0]["name"]), (1, &json!("blk.1.attn_q.weight")));
    sandbox.run(["diff", &file, "tuned", "--tensors"]).exits(1).says("blk.1.attn_q.weight");
}

#[test]
fn a_changed_scale_or_norm_differs_with_no_trit_moved() {
    let sandbox = Sandbox::new();
    sandbox.copy("bitnet", "tuned");
    // This doubles or halves a BF16, whose exponent starts at bit 7.
    let scale = "model.layers.0.mlp.up_proj.weight_scale";
    sandbox.edit_tensor("tuned", scale, |bytes| bytes[0] ^= 0x80);
    sandbox.edit_tensor("tuned", "model.norm.weight", |bytes| bytes[0] ^= 1);
    let report = differences(&sandbox, &[&testdata("bitnet"), "tuned"]);
    assert_eq!(report["flipped_count"], 0);
    assert!([0.5, 1.0].contains(&report["max_scale_change"].as_f64().unwrap()), "{report}");
    assert_eq!(report["other_tensors"][0]["name"], "output_norm.weight");
    assert_eq!(report["other_tensors"][0]["changed_count"], 1);
}

#[test]
fn settings_tokens_and_templates_are_listed_with_both_values() {
    let sandbox = Sandbox::new();
    sandbox.copy("bitnet", "other");
    sandbox.edit("other/config.json", |config| config["rope_theta"] = json!(1234));
    sandbox.edit("other/tokenizer_config.json", |config| config["chat_template"] = json!("hello"));
    sandbox.edit("other/tokenizer.json", |tokenizer| {
        tokenizer["model"]["vocab"]["!"] = json!(2);
        tokenizer["model"]["vocab"]["#"] = json!(0);
    });
    let report = differences(&sandbox, &[&testdata("bitnet"), "other"]);
    let setting = |part: &str| {
        let mut settings = report["settings"].as_array().unwrap().iter();
        settings.find(|setting| setting["name"].as_str().unwrap().contains(part)).expect(part)
    };
    assert!(setting("rope base")["b"].as_str().unwrap().contains("1234"));
    assert!(setting("template")["b"].as_str().unwrap().contains("hello"));
    assert!(setting("token 0")["a"].as_str().unwrap().contains('!'));
}

#[test]
fn a_text_gives_the_divergence_between_the_two() {
    let sandbox = Sandbox::new();
    fs::write(sandbox.path("text"), "And the king said unto the people, Go ye up.").unwrap();
    let source = testdata("bonsai");
    let file = sandbox.convert("bonsai", "bitcos");
    let same = sandbox.json(["diff", &source, &file, "--text", "text"]);
    assert!(same["mean_kl"].as_f64().unwrap() < 1e-6);
    sandbox.run(["convert", &source, "--format", "iq2_bn", "--lossy", "-o", "lossy.gguf"]).exits(0);
    let lossy = differences(&sandbox, &[&source, "lossy.gguf", "--text", "text"]);
    assert!(lossy["mean_kl"].as_f64().unwrap() > 1e-5 && lossy["flipped_count"] == 0);
    sandbox.run(["diff", &source, &testdata("onebit"), "--text", "text"]).refuses("tokens");
    sandbox.run(["diff", &source, "missing"]).refuses("missing");
}

#[test]
fn another_type_of_float_is_a_note_and_a_quantized_embedding_a_difference() {
    let sandbox = Sandbox::new();
    let source = testdata("llama3");
    for kind in ["f16", "q8_0"] {
        let file = format!("{kind}.gguf");
        sandbox.run(["convert", &source, "--embeddings", kind, "-o", &file]).exits(0);
    }
    sandbox.run(["diff", &source, "f16.gguf"]).exits(0);
    let report = differences(&sandbox, &[&source, "q8_0.gguf"]);
    assert_eq!(report["other_tensors"][0]["within_type_error"], true);
}

#[test]
fn settings_that_are_not_understood_are_compared_as_they_stand() {
    let sandbox = Sandbox::new();
    sandbox.copy("qwen2", "a");
    sandbox.copy("qwen2", "b");
    sandbox.edit("b/config.json", |config| config["logit_twist"] = json!(3));
    let report = differences(&sandbox, &["a", "b"]);
    assert_eq!(report["settings"], json!([{ "name": "`logit_twist`", "a": "missing", "b": "3" }]));
    assert_eq!(report["warnings"][0]["code"], "unknown_setting");

    sandbox.copy("qwen2", "b");
    for config in ["a/config.json", "b/config.json"] {
        sandbox.edit(config, |config| config["architectures"] = json!(["NovelForCausalLM"]));
    }
    sandbox.edit("b/config.json", |config| config["transformers_version"] = json!("9"));
    sandbox.run(["diff", "a", "b"]).exits(0);
    sandbox.edit("b/config.json", |config| config["rms_norm_eps"] = json!(0.5));
    assert_eq!(differences(&sandbox, &["a", "b"])["settings"][0]["b"], "0.5");
}

#[test]
fn tokenizers_that_cannot_be_compared_are_not_called_the_same() {
    let sandbox = Sandbox::new();
    for (folder, kind) in [("a", "WordPiece"), ("b", "WordLevel")] {
        sandbox.copy("llama3", folder);
        sandbox.edit(&format!("{folder}/tokenizer.json"), |t| t["model"]["type"] = json!(kind));
    }
    assert_eq!(differences(&sandbox, &["a", "b"])["settings"][0]["name"], "the tokenizer");
    for folder in ["a", "b"] {
        std::fs::remove_file(sandbox.path(&format!("{folder}/tokenizer.json"))).unwrap();
    }
    sandbox.run(["diff", "a", "b"]).exits(0).says("not compared");
}
