//! The published checkpoints, downloaded from the Hub and counted.
//!
//! The counts were taken from the real files by others: Bonsai's are in `reports/03_sparsity.md` of
//! inductiveML/ternel, and the rest in `data/real_checkpoints/` of
//! jacobzymet/natural-sparsity-ternary-llms.
#![cfg(feature = "hub")]

use serde_json::Value;

use crate::support::Sandbox;

fn audit(source: &str) -> Value {
    Sandbox::new().json(["inspect", source])["models"][0].take()
}

#[track_caller]
fn assert_counts(audit: &Value, weights: u64, zeros: u64) {
    assert_eq!(audit["weight_count"], weights);
    assert_eq!(audit["zero_count"], zeros);
}

/// Checks the counts of a model's block projections, then converts and verifies it.
#[track_caller]
fn converts_with(source: &str, weights: u64, zeros: u64) {
    assert_counts(&audit(source)["projections"], weights, zeros);
    Sandbox::new().run(["convert", source, "--verify"]).exits(0);
}

#[test]
#[ignore = "needs the Hugging Face Hub"]
fn bitnet_2b4t() {
    converts_with("hf:microsoft/bitnet-b1.58-2B-4T", 2_084_044_800, 879_693_294);
}

#[test]
#[ignore = "needs the Hugging Face Hub"]
fn trilm_1_1b() {
    converts_with("hf:SpectraSuite/TriLM_1.1B_Unpacked", 968_884_224, 391_312_498);
}

#[test]
#[ignore = "needs the Hugging Face Hub"]
fn catq_qwen3_1_7b() {
    converts_with("hf:IntelLabsChina/CAT-Q/qwen3-1.7b", 1_409_286_144, 725_451_834);
}

/// These are master weights, and 16,894 of them lie within 2^-20 of the threshold. The order in
/// which their mean is summed decides those.
#[test]
#[ignore = "needs the Hugging Face Hub"]
fn onebitllm_large() {
    let source = "hf:1bitLLM/bitnet_b1_58-large";
    let projections = &audit(source)["projections"];
    assert_eq!(projections["weight_count"], 679_477_248);
    let zeros = projections["zero_count"].as_u64().unwrap();
    assert!(zeros.abs_diff(248_969_979) <= 16_894, "{zeros}");
    Sandbox::new().run(["convert", source, "--verify"]).exits(0);
}

#[test]
#[ignore = "needs the Hugging Face Hub"]
fn falcon3_1b_instruct() {
    converts_with("hf:tiiuae/Falcon3-1B-Instruct-1.58bit", 1_132_462_080, 336_256_172);
}

/// tritpack lacks this model's graph, so it is only audited. Its embedding and head count too.
#[test]
#[ignore = "needs the Hugging Face Hub"]
fn bonsai_27b() {
    assert_counts(&audit("hf:prism-ml/Ternary-Bonsai-27B-mlx-2bit"), 26_893_352_960, 7_986_030_430);
}
