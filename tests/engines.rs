//! The formats' owners on our files.

mod advice;
mod dialects;
mod modelfile;
pub mod programs;
mod walk;

use std::fs;
use std::process::Command;

use serde_json::Value;

use crate::support::{Run, Sandbox, expected, testdata, tool};

struct Engine {
    /// As `--for` and the reports spell it.
    name: &'static str,
    /// The variable with the folder of its programs.
    folder: &'static str,
    sandbox: Sandbox,
}

impl Engine {
    fn llama_cpp() -> Self {
        Self { name: "llama.cpp", folder: "TRITPACK_LLAMA_CPP", sandbox: Sandbox::new() }
    }

    fn ik() -> Self {
        Self { name: "ik_llama.cpp", folder: "TRITPACK_IK_LLAMA_CPP", sandbox: Sandbox::new() }
    }

    fn bitnet_cpp() -> Self {
        Self { name: "bitnet.cpp", folder: "TRITPACK_BITNET_CPP", sandbox: Sandbox::new() }
    }

    fn run(&self, program: &str, arguments: &[&str]) -> Run {
        let mut command = Command::new(tool(self.folder).join(program));
        command.args(arguments).current_dir(self.sandbox.path(".")).output().unwrap().into()
    }

    fn token_ids(&self, file: &str, text: &Value) -> Value {
        let arguments = ["-m", file, "--ids", "--log-disable", "-p", text.as_str().unwrap()];
        let run = self.run("llama-tokenize", &arguments).exits(0);
        serde_json::from_str(run.stdout.lines().last().unwrap()).unwrap()
    }

    /// Runs llama-perplexity, and gives the line that has `wanted`.
    #[track_caller]
    fn score(&self, file: &str, text: &str, wanted: &str) -> String {
        // Short batches keep llama.cpp on its ternary kernels, and away from BLAS.
        let arguments = ["-m", file, "-f", text, "-c", "128", "-b", "128", "-ub", "16", "-t", "1"];
        let mut shown = String::new();
        // On a busy machine it can exit before its logging thread has had a turn.
        for _ in 0..20 {
            let run = self.run("llama-perplexity", &arguments);
            shown = run.stdout + &run.stderr;
            if let Some(line) = shown.lines().find(|line| line.contains(wanted)) {
                return line.to_owned();
            }
        }
        panic!("expected {wanted:?} for {file} in:\n{shown}");
    }

    #[track_caller]
    fn assert_perplexity(&self, file: &str, text: &str, truth: f64) {
        let line = self.score(file, text, "Final estimate");
        let found = line.split(" +/-").next().and_then(|start| start.rsplit(' ').next());
        let found: f64 = found.unwrap().parse().unwrap();
        println!("{} on {file}: {found}, transformers {truth:.4}", self.name);
        assert!((found / truth - 1.0).abs() < 0.02, "{file}: {found}, not {truth}");
    }

    fn assert_runs(&self, models: [&str; 2], formats: [&str; 2]) {
        let truths: Value =
            serde_json::from_slice(&fs::read(testdata("upstream/perplexity.json")).unwrap())
                .unwrap();
        for (model, format) in models.into_iter().flat_map(|model| formats.map(|f| (model, f))) {
            let file = self.sandbox.convert(model, format);
            let expected = expected(model);
            assert_eq!(self.token_ids(&file, &expected["prompt"]), expected["token_ids"]);
            let text = testdata("upstream/ruth.txt");
            let truth = truths[model].as_f64().unwrap();
            self.assert_perplexity(&file, &text, truth);
        }
    }
}

#[test]
#[ignore = "needs llama.cpp in TRITPACK_LLAMA_CPP"]
fn llama_cpp_runs_our_tq1_0_and_tq2_0() {
    Engine::llama_cpp().assert_runs(["llama3", "falcon3"], ["tq1_0", "tq2_0"]);
}

#[test]
#[ignore = "needs ik_llama.cpp in TRITPACK_IK_LLAMA_CPP"]
fn ik_runs_our_iq1_bn_and_iq2_bn() {
    Engine::ik().assert_runs(["llama3", "bitnet"], ["iq1_bn", "iq2_bn"]);
}

/// The server of early builds does not name its likeliest tokens by id, so they cannot be walked.
#[test]
#[ignore = "needs bitnet.cpp for x86 in TRITPACK_BITNET_CPP"]
fn bitnet_cpp_runs_our_i2_s_and_f16() {
    Engine::bitnet_cpp().assert_runs(["llama3", "falcon3"], ["i2_s", "f16"]);
}

#[test]
#[ignore = "needs llama.cpp in TRITPACK_LLAMA_CPP"]
fn llama_cpp_refuses_what_it_would_compute_wrongly() {
    let engine = Engine::llama_cpp();
    for (model, format, cause) in
        [("bitnet", "tq2_0", "bitnet-b1.58"), ("llama3", "bitcos", "missing tensor")]
    {
        let file = engine.sandbox.convert(model, format);
        engine.score(&file, &testdata("upstream/ruth.txt"), cause);
    }
}

#[test]
#[ignore = "needs llama.cpp in TRITPACK_LLAMA_CPP"]
fn llama_cpp_splits_and_merges_bitcos_files_that_still_verify() {
    for model in ["catq-moe", "bitnet"] {
        let engine = Engine::llama_cpp();
        let sandbox = &engine.sandbox;
        let source = testdata(model);
        let file = sandbox.convert(model, "bitcos");
        // Seven to a part puts the three tensors of some into different parts.
        engine.run("llama-gguf-split", &["--split-max-tensors", "7", &file, "a"]).exits(0);
        sandbox.run(["convert", &source, "--split-size", "100K", "-o", "b.gguf"]).exits(0);
        for stem in ["a-00001-", "b-00001-"] {
            let names = crate::convert::names(sandbox, ".");
            let first = names.iter().find(|name| name.starts_with(stem)).unwrap();
            let merged = format!("merged-{stem}.gguf");
            engine.run("llama-gguf-split", &["--merge", first, &merged]).exits(0);
            for file in [first, &merged] {
                let report = sandbox.json(["verify", file, "--against", &source]);
                assert!(
                    report["checks"].as_array().unwrap().iter().all(|c| c["status"] == "passed")
                );
            }
        }
    }
}

/// The quantizer copies our digests, which then no longer apply.
fn assert_requantized_file_verifies(engine: &Engine, kind: &str) {
    let sandbox = &engine.sandbox;
    let source = testdata("llama3");
    let file = sandbox.convert("llama3", "f16");
    let types = ["--pure", "--token-embedding-type", "bf16", "--output-tensor-type", "bf16"];
    engine.run("llama-quantize", &[&types[..], &[&file, "theirs.gguf", kind]].concat()).exits(0);
    sandbox.run(["verify", "theirs.gguf", "--against", &source]).exits(0).says("no longer apply");
}

#[test]
#[ignore = "needs llama.cpp in TRITPACK_LLAMA_CPP"]
fn llama_cpp_quantizes_our_f16_to_a_file_that_verifies() {
    assert_requantized_file_verifies(&Engine::llama_cpp(), "TQ1_0");
}

#[test]
#[ignore = "needs ik_llama.cpp in TRITPACK_IK_LLAMA_CPP"]
fn ik_quantizes_our_f16_to_a_file_that_verifies() {
    assert_requantized_file_verifies(&Engine::ik(), "IQ1_BN");
}

#[test]
#[ignore = "needs a Python with gguf in TRITPACK_PYTHON"]
fn python_decodes_bitcos_from_its_specification_and_agrees_on_the_other_types() {
    let sandbox = Sandbox::new();
    let python = |file: &str, floats: &str| {
        let mut python = Command::new(tool("TRITPACK_PYTHON"));
        python.arg(testdata("upstream/compare.py")).args([file, floats]);
        Run::from(python.current_dir(sandbox.path(".")).output().unwrap()).exits(0).says("agree");
    };
    for model in ["trilm", "catq-moe", "bonsai", "bitnet"] {
        python(&sandbox.convert(model, "bitcos"), &sandbox.convert(model, "f16"));
    }
    for (model, format) in [("bonsai", "q4_0"), ("catq-moe", "q4_0"), ("bitnet", "q2_k")] {
        python(&sandbox.convert(model, format), &format!("{model}-f16.gguf"));
    }
    for (format, embeddings) in [("tq1_0", "q6_k"), ("tq2_0", "q8_0")] {
        let options = ["--format", format, "--embeddings", embeddings, "-o", "a.gguf", "--force"];
        sandbox.run([&["convert", &testdata("bitnet")][..], &options].concat()).exits(0);
        python("a.gguf", "bitnet-f16.gguf");
    }
}
