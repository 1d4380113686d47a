//! The formats' owners on our files.

use std::fs;
use std::process::Command;

use serde_json::Value;

use crate::support::{MODELS, Run, Sandbox, expected, read_logits, testdata, tool};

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
    fn score(&self, file: &str, text: &str, context: usize, more: &[&str], wanted: &str) -> String {
        // Short batches keep llama.cpp on its ternary kernels, and away from BLAS.
        let context = context.to_string();
        let arguments = ["-m", file, "-f", text, "-c", &context, "-b", &context, "-ub", "16"];
        let mut shown = String::new();
        // On a busy machine it can exit before its logging thread has had a turn.
        for _ in 0..20 {
            let run = self.run("llama-perplexity", &[&arguments, more, &["-t", "1"]].concat());
            shown = run.stdout + &run.stderr;
            if let Some(line) = shown.lines().find(|line| line.contains(wanted)) {
                return line.to_owned();
            }
        }
        panic!("expected {wanted:?} for {file} in:\n{shown}");
    }

    #[track_caller]
    fn assert_perplexity(&self, file: &str, text: &str, context: usize, more: &[&str], truth: f64) {
        let line = self.score(file, text, context, more, "Final estimate");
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
            self.assert_perplexity(&file, &text, 128, &[], truth);
        }
    }

    /// Rope, row order, experts, multipliers and tokenizers, in F16 and split, so that every
    /// stand-in fits. The engine must agree with transformers wherever we say that it runs,
    /// which must be for all but the `exceptions`.
    fn assert_runs_all_that_we_say_it_does(&self, exceptions: &[&str]) {
        const CONTEXT: usize = 56;
        // Its pre-tokenizer is newer than any llama.cpp that conda-forge has.
        for (model, options) in MODELS.iter().filter(|(model, _)| *model != "bitcpm-master") {
            let source = testdata(model);
            let convert = ["convert", &source, "--format", "f16", "--split-size", "200K"];
            let output = &self.sandbox.json([&convert, *options].concat())["outputs"][0];
            let is_said_to_run = output["engines"].as_array().unwrap().contains(&self.name.into());
            assert_eq!(is_said_to_run, !exceptions.contains(model), "{model}");
            if !is_said_to_run {
                continue;
            }
            let file = output["path"].as_str().unwrap();
            let expected = expected(model);
            assert_eq!(self.token_ids(file, &expected["prompt"]), expected["token_ids"], "{model}");

            let ids: Vec<usize> = serde_json::from_value(expected["token_ids"].clone()).unwrap();
            let logits = read_logits(testdata(&format!("expected/{model}.npy")));
            let losses = (CONTEXT / 2..CONTEXT - 1).map(|place| {
                let total: f64 = logits[place].iter().map(|&x| f64::from(x).exp()).sum();
                total.ln() - f64::from(logits[place][ids[place + 1]])
            });
            let truth = (losses.sum::<f64>() / (CONTEXT / 2 - 1) as f64).exp();
            let text = [expected["prompt"].as_str().unwrap(); 3].join(" ");
            fs::write(self.sandbox.path("text"), text).unwrap();
            // llama.cpp allocates 256 positions at least, and picks LongRoPE's factors by that.
            let short = "minicpm.rope.scaling.original_context_length=int:256";
            let more = ["--chunks", "1", "--override-kv", short];
            self.assert_perplexity(file, "text", CONTEXT, &more, truth);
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

#[test]
#[ignore = "needs llama.cpp in TRITPACK_LLAMA_CPP"]
fn llama_cpp_runs_every_family_that_we_say_it_does() {
    Engine::llama_cpp().assert_runs_all_that_we_say_it_does(&[
        "bitnet",
        "bitnet-master",
        "mistral",
    ]);
}

#[test]
#[ignore = "needs ik_llama.cpp in TRITPACK_IK_LLAMA_CPP"]
fn ik_runs_every_family_that_we_say_it_does() {
    Engine::ik().assert_runs_all_that_we_say_it_does(&["bitcpm", "mistral"]);
}

#[test]
#[ignore = "needs llama.cpp in TRITPACK_LLAMA_CPP"]
fn llama_cpp_refuses_what_it_would_compute_wrongly() {
    let engine = Engine::llama_cpp();
    for (model, format, cause) in
        [("bitnet", "tq2_0", "bitnet-b1.58"), ("llama3", "bitcos", "missing tensor")]
    {
        let file = engine.sandbox.convert(model, format);
        engine.score(&file, &testdata("upstream/ruth.txt"), 128, &[], cause);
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
    for (format, embeddings) in [("tq1_0", "q6_k"), ("tq2_0", "q8_0")] {
        let options = ["--format", format, "--embeddings", embeddings, "-o", "a.gguf", "--force"];
        sandbox.run([&["convert", &testdata("bitnet")][..], &options].concat()).exits(0);
        python("a.gguf", "bitnet-f16.gguf");
    }
}
