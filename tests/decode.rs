//! `run` and `perplexity`, against transformers and against themselves.

use std::fs;
use std::process::Stdio;

use tritpack::Format;

use crate::support::{MODELS, Run, Sandbox, expected, mean_kl, read_logits, testdata};

fn transformers_logits(model: &str) -> Vec<Vec<f32>> {
    read_logits(testdata(&format!("expected/{model}.npy")))
}

/// The formats that cannot hold a stand-in. It must convert to every other.
fn refusing_formats(model: &str) -> &'static [&'static str] {
    match model {
        "bitnet" | "falcon3" | "llama3" => &[],
        // Rows of 64 weights do not fill these formats' blocks.
        "bitcpm" | "bitcpm-master" | "bitnet-master" | "falcon-e-master" | "paretoq"
        | "paretoq-clip" | "mistral" | "qwen2" => &["tq1_0", "tq2_0", "i2_s", "q2_k"],
        // Rows of 128 do not fill a block of 256, and I2_S has no scale for each row.
        "catq-moe" | "catq-moe-fused" | "maple" | "maple-mlx" => {
            &["tq1_0", "tq2_0", "i2_s", "q2_k"]
        }
        "input-norms" => &["tq1_0", "tq2_0", "q2_k"],
        // These formats have fewer scales than one for each 128 weights.
        "bonsai" | "bonsai-mlx" | "bonsai2" | "bonsai2-mlx" | "catq" | "qwen35" | "qwen35-mlx" => {
            &["tq1_0", "iq2_bn", "tq2_0", "iq1_bn", "i2_s", "q2_k"]
        }
        // Rows of 60 or 72 weights fill no format's blocks.
        "onebit" | "trilm" => {
            &["tq1_0", "iq2_bn", "tq2_0", "q2_0", "iq1_bn", "i2_s", "q4_0", "q2_k"]
        }
        _ => panic!("say which formats cannot hold `{model}`"),
    }
}

fn is_refused(model: &str, format: &str) -> bool {
    match format {
        // Every stand-in has zeros.
        "q1_0" => true,
        // The others have rows of 64 weights, or a scale for each 64.
        "pq2_0" | "ptq1_0" => {
            let is_wide = ["bitnet", "falcon3", "llama3", "input-norms"].contains(&model);
            !is_wide && !model.starts_with("bonsai")
        }
        _ => refusing_formats(model).contains(&format),
    }
}

#[test]
fn every_model_matches_transformers_in_every_format_that_holds_it() {
    let sandbox = Sandbox::new();
    for (model, options) in MODELS {
        let source = testdata(model);
        let truth = transformers_logits(model);
        let kl = mean_kl(&truth, &sandbox.logits(&source, options));
        assert!(kl < 0.005, "{model}: {kl}");
        for format in Format::ALL.iter().map(|format| format.name()) {
            let convert = ["convert", &source, "--format", format, "-o", "m.gguf", "--force"];
            let converted = sandbox.run([&convert[..], options, &["--json"]].concat());
            if is_refused(model, format) {
                let error = &converted.exits(2).json()["error"];
                assert_eq!(error["code"], "does_not_fit", "{model} as {format}");
            } else {
                converted.exits(0);
                let kl = mean_kl(&truth, &sandbox.logits("m.gguf", &[]));
                assert!(kl < 0.005, "{model} as {format}: {kl}");
            }
        }
    }
}

#[test]
fn tokenizers_rebuilt_from_the_file_give_transformers_ids() {
    let sandbox = Sandbox::new();
    for (model, _) in MODELS {
        let file = sandbox.convert(model, "bitcos");
        let expected = expected(model);
        let ids = |text: &str, more: &[&str]| {
            sandbox.json([&["run", &file, "-n", "0", "-p", text], more].concat())["prompt_token_ids"].clone()
        };
        assert_eq!(
            ids(expected["prompt"].as_str().unwrap(), &[]),
            expected["token_ids"],
            "{model}"
        );
        for probe in expected["probes"].as_array().unwrap() {
            assert_eq!(
                ids(probe["text"].as_str().unwrap(), &[]),
                *probe.get("sentencepiece_ids").unwrap_or(&probe["token_ids"]),
                "{model}: {probe}"
            );
        }
        assert_eq!(ids(" Who art thou? ", &["--chat"]), expected["chat_token_ids"], "{model}");
    }
}

#[test]
fn logits_are_bit_identical_across_formats_layouts_and_threads() {
    let sandbox = Sandbox::new();
    let cases: [(&str, &[&str]); 6] = [
        ("bonsai2", &["bitcos", "q2_0"]),
        ("qwen35", &["bitcos", "q2_0"]),
        ("bitnet", &["bitcos", "tq1_0", "iq2_bn", "i2_s", "f16"]),
        ("bonsai", &["bitcos", "q2_0", "f16"]),
        ("catq-moe", &["bitcos", "q2_0"]),
        ("trilm", &["bitcos", "f16"]),
    ];
    for (model, formats) in cases {
        let first = sandbox.logits(&testdata(model), &["--threads", "1", "--layout", "two-bit"]);
        for file in formats.iter().map(|format| sandbox.convert(model, format)) {
            for (layout, threads) in [("two-bit", "3"), ("bitcos", "1"), ("bitcos", "7")] {
                let logits = sandbox.logits(&file, &["--layout", layout, "--threads", threads]);
                assert!(logits == first, "{file}, {layout}, {threads} threads");
            }
        }
    }
}

/// The kernels that this CPU lacks show as ignored in `kernels/tests/cpu_kernels.rs`.
#[test]
fn the_kernels_of_this_cpu_match_transformers_with_either_activation_scale() {
    let sandbox = Sandbox::new();
    let kernels = tritpack::kernels::names().into_iter().filter(|name| *name != "cuda");
    for (kernel, model) in kernels.flat_map(|kernel| [(kernel, "onebit"), (kernel, "bonsai")]) {
        for activations in ["token", "128"] {
            let logits = sandbox
                .logits(&testdata(model), &["--kernel", kernel, "--activations", activations]);
            assert!(mean_kl(&transformers_logits(model), &logits) < 0.005, "{model} on {kernel}");
        }
    }
    sandbox.run(["run", &testdata("bitnet"), "-p", "a", "--kernel", "sse"]).refuses("use scalar");
}

#[test]
fn generating_from_the_cache_equals_prefilling_the_same_text() {
    for model in ["bitnet", "onebit", "catq-moe"] {
        let source = tritpack::Source::new(testdata(model));
        let options = Default::default();
        let mut decoder = tritpack::Decoder::load(&source, &options, &Default::default()).unwrap();
        let prompt = decoder.encode("And the king said").unwrap();
        let options = tritpack::GenerateOptions::default().max_tokens(100);
        let mut streamed = String::new();
        let stream = |text: &str| {
            streamed += text;
            true
        };
        let generation = decoder.generate(&prompt, &options, stream).unwrap();
        assert_eq!(streamed, generation.text);
        let logits = decoder.logits(&[&prompt[..], &generation.token_ids].concat()).unwrap();
        let rows = logits.chunks(decoder.vocabulary_size()).skip(prompt.len() - 1);
        for (row, &token) in rows.zip(&generation.token_ids) {
            assert!(row.iter().all(|&logit| logit <= row[token as usize]), "{model}");
        }
    }
}

#[test]
fn sampling_follows_its_seed_and_generation_ends_at_a_stop_token_or_the_context() {
    let sandbox = Sandbox::new();
    let source = testdata("bitnet");
    let run =
        |source: &str, more: &[&str]| sandbox.json([&["run", source, "-p", "And"], more].concat());
    let sample =
        |seed| run(&source, &["-n", "30", "--temperature", "1", "--top-p", "0.9", "--seed", seed]);
    assert_eq!(sample("1"), sample("1"));
    assert_ne!(sample("1"), sample("2"));

    let full = run(&source, &["-n", "100000"]);
    let prompt = full["prompt_token_ids"].as_array().unwrap();
    let tokens = full["token_ids"].as_array().unwrap();
    assert_eq!(prompt.len() + tokens.len(), 256 + 1);

    sandbox.copy("bitnet", "stops");
    sandbox.edit("stops/config.json", |config| {
        config["eos_token_id"] = serde_json::json!([501, tokens[2]])
    });
    let stopped = tokens.iter().position(|token| *token == tokens[2]).unwrap();
    assert_eq!(run("stops", &[])["token_ids"].as_array().unwrap()[..], tokens[..=stopped]);
}

#[test]
fn perplexity_equals_that_of_transformers_logits() {
    let sandbox = Sandbox::new();
    let expected = expected("bitnet");
    fs::write(sandbox.path("text"), expected["prompt"].as_str().unwrap()).unwrap();
    let targets =
        expected["token_ids"].as_array().unwrap()[1..].iter().map(|id| id.as_u64().unwrap());
    let surprises = transformers_logits("bitnet").into_iter().zip(targets).map(|(row, target)| {
        row.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln()
            - f64::from(row[target as usize])
    });
    let surprises: Vec<f64> = surprises.collect();
    let truth = (surprises.iter().sum::<f64>() / surprises.len() as f64).exp();

    let score = |more: &[&str]| {
        sandbox.json([&["perplexity", &testdata("bitnet"), "--text", "text"], more].concat())
    };
    let whole = score(&[]);
    let windowed = score(&["--context", "8"]);
    assert!((whole["perplexity"].as_f64().unwrap() / truth - 1.0).abs() < 0.01);
    assert_eq!(
        (&whole["token_count"], &windowed["token_count"]),
        (&surprises.len().into(), &surprises.len().into())
    );
    assert!(windowed["perplexity"].as_f64().unwrap() > truth);
}

#[test]
fn texts_saved_on_windows_give_the_same_tokens() {
    let sandbox = Sandbox::new();
    let text = "Café\nand the king\n";
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let ids = |bytes: Vec<u8>| {
        fs::write(sandbox.path("prompt"), bytes).unwrap();
        sandbox.json(["run", &testdata("bitnet"), "--prompt-file", "prompt", "-n", "0"])
    };
    assert_eq!(ids(windows.clone().into()), ids(text.into()));
    assert_eq!(ids(windows.encode_utf16().flat_map(u16::to_le_bytes).collect()), ids(text.into()));
    fs::write(sandbox.path("prompt"), b"Caf\xe9").unwrap();
    sandbox.run(["run", &testdata("bitnet"), "--prompt-file", "prompt"]).refuses("UTF-8");
}

#[test]
fn bad_prompts_and_options_are_refused_and_leave_no_logits() {
    let sandbox = Sandbox::new();
    let source = testdata("bonsai");
    let long = "word ".repeat(300);
    let run =
        |more: &[&str]| sandbox.run([&["run", &source, "--save-logits", "l.npy"], more].concat());
    run(&["-p", &long]).refuses("context of 256");
    run(&["-p", &long.repeat(50)]).refuses("75000 bytes of text");
    run(&["-p", ""]).refuses("no tokens");
    run(&["-p", "a", "--temperature=-1"]).refuses("temperature");
    run(&["-p", "a", "--top-p", "2"]).refuses("top-p");
    run(&["-p", "a", "--threads", "99999"]).refuses("threads");
    assert_eq!(fs::read_dir(sandbox.path("")).unwrap().count(), 0);
}

#[test]
fn a_chat_template_that_is_missing_raises_or_never_ends_is_refused() {
    let sandbox = Sandbox::new();
    sandbox.copy("catq", "m");
    let chat = || sandbox.run(["run", "m", "--chat", "-p", "Hi", "-n", "1"]);
    let templates = [
        ("{{ raise_exception('no system message') }}", "no system message"),
        ("{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}", "steps"),
        ("{% for a in range(9999) %}{{ 'x' * 9999 }}{% endfor %}", "bytes"),
    ];
    for (template, cause) in templates {
        fs::write(sandbox.path("m/chat_template.jinja"), template).unwrap();
        chat().refuses(cause);
    }
    fs::remove_file(sandbox.path("m/chat_template.jinja")).unwrap();
    chat().refuses("no chat template");
}

#[test]
fn a_closed_pipe_ends_generation_quietly() {
    let sandbox = Sandbox::new();
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut command = sandbox.command(["run", &testdata("bitnet"), "-p", "And"]);
    let run = Run::from(command.stdout(writer).stderr(Stdio::piped()).output().unwrap()).exits(0);
    assert_eq!(run.stderr, "");
}
