//! Other programs' files that an engine would not load as they are.

use std::fs;

use super::programs::{Ollama, Server};
use crate::convert::warning_codes;
use crate::formats::raw::{Raw, array, number};
use crate::support::{Sandbox, testdata};

const PACK: [&str; 6] = ["pack", "in", "--for", "llama.cpp@b9222", "-o", "out.gguf"];

fn numbers(element: u32, values: &[u32]) -> Vec<u8> {
    array(
        element,
        values.len() as u64,
        &Vec::from_iter(values.iter().flat_map(|n| n.to_le_bytes())),
    )
}

fn flag(value: bool) -> Vec<u8> {
    vec![7, 0, 0, 0, value.into()]
}

/// `raw`, in a file without an extension, must run as `plain` does and be packed into its keys.
#[track_caller]
fn assert_becomes(sandbox: &Sandbox, raw: &Raw, plain: &str) {
    raw.write(sandbox.path("in"));
    assert_eq!(sandbox.logits("in", &[]), sandbox.logits(plain, &[]));
    let report = sandbox.json([&PACK[..], &["--verify"]].concat());
    assert!(warning_codes(&report).contains(&"tensors_left_out"));
    let [mut packed, mut plain] =
        ["out.gguf", plain].map(|file| Raw::read_as_foreign(sandbox.path(file)));
    assert!(packed.weights() == plain.weights());
    packed.keys.sort();
    plain.keys.sort();
    assert!(packed.keys == plain.keys);
}

#[test]
fn a_layer_for_drafts_that_is_missing_is_no_longer_counted() {
    let sandbox = Sandbox::new();
    let plain = sandbox.convert("qwen35", "q4_0");
    let mut raw = Raw::read_as_foreign(sandbox.path(&plain));
    raw.set("qwen35.block_count", number(4));
    raw.set("qwen35.nextn_predict_layers", number(1));
    raw.set("qwen35.attention.recurrent_layers", array(7, 4, &[1, 0, 1, 0]));
    assert_becomes(&sandbox, &raw, &plain);
}

#[test]
fn ollamas_dialect_of_qwen35_is_read_and_written_as_llama_cpps() {
    let sandbox = Sandbox::new();
    let plain = sandbox.convert("qwen35", "q4_0");
    let mut raw = Raw::read_as_foreign(sandbox.path(&plain));
    raw.keys.retain(|(key, _)| key != "qwen35.attention.recurrent_layers");
    for key in ["mrope_sections", "rope.mrope_section", "rope.dimension_sections"] {
        raw.set(&format!("qwen35.{key}"), numbers(5, &[3, 3, 2]));
    }
    raw.set("qwen35.attention.head_count_kv", numbers(4, &[0, 1, 0]));
    raw.set("qwen35.ssm.v_head_reordered", flag(true));
    raw.set("qwen35.vision.block_count", number(1));
    raw.tensors.iter_mut().for_each(|t| t.name = t.name.replace("ssm_dt.bias", "ssm_dt"));
    for name in ["mtp.layers.0.attn_q.weight", "v.blk.0.attn_q.weight"] {
        raw.add(name, &[128, 8], 1, vec![0; 2048]);
    }
    assert_becomes(&sandbox, &raw, &plain);

    raw.set("qwen35.ssm.v_head_reordered", flag(false));
    raw.write(sandbox.path("in"));
    sandbox.run(["run", "in", "-p", "And"]).exits(2);
    sandbox.run(["pack", "in", "--for", "llama.cpp"]).exits(2);
}

#[test]
fn a_faulty_file_is_repacked_but_for_no_engine() {
    let sandbox = Sandbox::new();
    let without = |name: &str| {
        let mut raw = Raw::read(testdata("upstream/qwen35-Q2_0.gguf"));
        raw.tensors.retain(|tensor| tensor.name != name);
        raw
    };
    let mut repeating = without("");
    let mut tokens = repeating.texts("tokenizer.ggml.tokens");
    tokens[510] = tokens[509].clone();
    let spelled = tokens.iter().map(|t| [&(t.len() as u64).to_le_bytes(), t.as_bytes()].concat());
    let content: Vec<u8> = spelled.flatten().collect();
    repeating.set("tokenizer.ggml.tokens", array(8, tokens.len() as u64, &content));
    let missing = ["blk.0.ffn_up.weight", "blk.3.nextn.enorm.weight"].map(|t| (without(t), t));
    for (raw, cause) in missing.into_iter().chain([(repeating, "has two ids")]) {
        raw.write(sandbox.path("in"));
        sandbox.run(PACK).refuses(cause);
        let report = sandbox.json(["pack", "in", "--format", "q4_0", "--dry-run"]);
        assert_eq!(report["outputs"][0]["engines"], serde_json::json!([]), "{cause}");
    }
}

#[test]
#[ignore = "needs ollama 0.24 in TRITPACK_OLLAMA, and llama.cpp in TRITPACK_LLAMA_CPP"]
fn ollama_converts_qwen35_to_a_blob_that_we_run_and_pack_for_llama_cpp() {
    let (sandbox, ollama) = (Sandbox::new(), Ollama::start());
    sandbox.copy("qwen35", "source");
    fs::write(sandbox.path("Modelfile"), "FROM ./source\n").unwrap();
    ollama.create(sandbox.path("Modelfile")).exits(0);
    fs::copy(ollama.gguf_blob(), sandbox.path("in")).unwrap();
    let truth = sandbox.logits(&testdata("qwen35"), &[]);
    assert!(crate::support::mean_kl(&truth, &sandbox.logits("in", &[])) < 0.001);
    sandbox.run(PACK).exits(0);
    Server::llama("TRITPACK_LLAMA_CPP", &sandbox, &["-m", "out.gguf", "-c", "256"]).unwrap();
}
