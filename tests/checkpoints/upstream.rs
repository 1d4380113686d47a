//! Against PyTorch, transformers and NumPy themselves, and on a real model from the Hub.

use std::process::Command;

use serde_json::{Value, json};

use super::{Checkpoint, Gguf};
use crate::support::{Run, Sandbox, mean_kl, read_logits, tool};

const REPOSITORY: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// Runs a function of `oracle.py` in the sandbox, and returns its result.
fn oracle(sandbox: &Sandbox, arguments: &[&str]) -> Value {
    let mut python = Command::new(tool("TRITPACK_PYTHON"));
    python.args(["-c", include_str!("oracle.py")]).args(arguments).current_dir(sandbox.path(""));
    Run::from(python.output().unwrap()).exits(0).json()
}

#[test]
#[ignore = "needs TRITPACK_PYTHON with torch"]
fn python_torch_s_views_shards_and_legacy_files_read_as_plain_tensors() {
    for form in ["views", "shards", "legacy"] {
        let checkpoint = Checkpoint::of("paretoq");
        oracle(&checkpoint.0, &["resave", form]);
        assert_eq!(checkpoint.gguf(&[]), Gguf::of("paretoq"), "{form}");
    }
}

#[test]
#[ignore = "needs TRITPACK_PYTHON with transformers"]
fn python_transformers_gives_the_same_ids_under_each_sentencepiece_setting() {
    let text = "And <|im_start|>user said</s>so";
    for settings in [
        r#"{"legacy": false}"#,
        r#"{"add_prefix_space": false}"#,
        r#"{"add_bos_token": false, "add_eos_token": true}"#,
    ] {
        let checkpoint =
            Checkpoint::of("paretoq").set("tokenizer_config.json", settings.parse().unwrap());
        assert_eq!(checkpoint.encode(text), oracle(&checkpoint.0, &["encode", text]), "{settings}");
    }
}

#[test]
#[ignore = "needs TRITPACK_PYTHON with transformers"]
fn python_transformers_gives_the_same_ids_for_vocab_json_of_each_class() {
    let text = " And 1234 cafe\u{301} नमस्ते <|im_start|>IT'S said\n\n  so<think>";
    // `Qwen3_5Tokenizer` does not list these two files, so transformers cannot serve as its oracle.
    for class in ["GPT2Tokenizer", "GPTNeoXTokenizer", "Qwen2Tokenizer"] {
        let checkpoint = Checkpoint::of("llama3").saved_as_pair(class);
        assert_eq!(checkpoint.encode(text), oracle(&checkpoint.0, &["encode", text]), "{class}");
    }
}

#[test]
#[ignore = "needs TRITPACK_PYTHON with transformers"]
fn python_what_save_pretrained_writes_computes_what_transformers_does() {
    let text = " And the king <|im_start|>said unto the people, 12345 Go ye up into the mountain";
    let linear =
        json!({ "rope_parameters": { "rope_type": "linear", "factor": 3.0, "rope_theta": 500.0 } });
    let yarn =
        json!({ "rope_parameters": { "rope_type": "yarn", "factor": 4.0, "rope_theta": 500.0 } });
    let experts = json!({ "num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "norm_topk_prob": true });
    for (graph, settings, tokenizer) in
        [("Llama", linear, "paretoq"), ("Qwen3", yarn, "trilm"), ("Qwen3Moe", experts, "llama3")]
    {
        let Checkpoint(sandbox) = Checkpoint::of(tokenizer);
        let ids = oracle(&sandbox, &["save_random", graph, &settings.to_string(), text]);
        let ours =
            sandbox.json(["run", "saved", "-p", text, "-n", "0", "--save-logits", "ours.npy"]);
        assert_eq!(ours["prompt_token_ids"], ids, "{graph}");
        let [truth, ours] = ["truth.npy", "ours.npy"].map(|file| read_logits(sandbox.path(file)));
        // Dense weights round no activations, which leaves only the F16 cache.
        assert!(mean_kl(&truth, &ours) < 1e-5, "{graph}");
    }
}

#[test]
#[ignore = "needs the Hub, and TRITPACK_PYTHON with transformers"]
fn online_a_real_model_gives_transformers_greedy_answer() {
    let sandbox = Sandbox::new();
    let question = "What is the capital of France?";
    let source = format!("hf:{REPOSITORY}");
    let ours = sandbox.json(["run", &source, "--chat", "-p", question, "-n", "32"]);
    let theirs = oracle(&sandbox, &["answer", REPOSITORY, question]);
    assert_eq!(ours["prompt_token_ids"], theirs["prompt_token_ids"]);
    assert_eq!(ours["text"], theirs["text"]);
}

#[test]
#[ignore = "needs the Hub, and TRITPACK_PYTHON with transformers and gguf"]
fn online_a_real_model_converts_only_under_absmean_and_then_to_numpy_s_trits() {
    let sandbox = Sandbox::new();
    let source = format!("hf:{REPOSITORY}");
    let convert = |options: &[&str]| sandbox.run([&["convert", &source], options].concat());
    convert(&[]).refuses("not ternary").says("--absmean");
    convert(&["--absmean", "--format", "tq1_0"]).refuses("576").says("BITCOS");
    convert(&["--absmean", "--verify", "-o", "bitcos.gguf"]).exits(0).says("absmean");
    // gguf-py reads F16, which the trits reach from the BITCOS file unchanged.
    sandbox.run(["pack", "bitcos.gguf", "--format", "f16", "-o", "f16.gguf"]).exits(0);
    assert_eq!(oracle(&sandbox, &["count_equal_trits", REPOSITORY, "f16.gguf"]), 30 * 7);
}
