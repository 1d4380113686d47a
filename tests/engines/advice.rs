//! What the plan, the summary, the JSON and the manual say of engines.

use std::fs;

use serde_json::{Value, json};

use crate::convert::warning_codes;
use crate::formats::raw::{Raw, number};
use crate::support::{MODELS, Sandbox, testdata};

fn plan(model: &str, options: &[&str]) -> Value {
    let own = MODELS.iter().find(|(name, _)| *name == model).unwrap().1;
    Sandbox::new().json([&["convert", &testdata(model), "--dry-run"], own, options].concat())
}

#[test]
fn a_file_that_needs_a_recent_build_says_so_and_names_one_that_does_not() {
    for options in [["--for", "llama.cpp"], ["--format", "q2_0"]] {
        let sandbox = Sandbox::new();
        let source = testdata("bonsai");
        let convert = [&["convert", &source], &options[..]].concat();
        let run = sandbox.run(&convert).exits(0).says("needs llama.cpp b9913 or later");
        run.says("`--for llama.cpp@b9222` gives Q4_0").says("CUDA b10190+");
        let report = sandbox.json(&convert);
        assert!(warning_codes(&report).contains(&"needs_recent_engine"));
        let output = &report["outputs"][0];
        assert_eq!(output["engines"], json!(["llama.cpp", "prism"]));
        assert_eq!(output["engine_support"][0]["first_build"], 9913);
        assert_eq!(output["engine_support"][3]["reason"], "it does not have Q2_0");

        let older = &output["alternatives"][0];
        assert_eq!([&older["purpose"], &older["format"]], ["older_build", "q4_0"]);
        let bytes = plan("bonsai", &[])["formats"]["q4_0"]["file_bytes"].as_f64().unwrap();
        let foretold = older["size_ratio"].as_f64().unwrap() * output["bytes"].as_f64().unwrap();
        assert!((foretold / bytes - 1.0).abs() < 0.001, "{foretold}, not {bytes}");
    }
}

#[test]
fn a_build_gets_the_smallest_format_that_it_has() {
    for (target, format) in [("llama.cpp@b9912", "q4_0"), ("llama.cpp@b9913", "q2_0")] {
        let report = plan("bonsai", &["--for", target]);
        assert_eq!(report["outputs"][0]["format"], format);
        assert!(!warning_codes(&report).contains(&"needs_recent_engine"));
    }
    let sandbox = Sandbox::new();
    let convert = |target| sandbox.run(["convert", &testdata("bonsai"), "--for", target]);
    convert("llama.cpp@b5091").refuses("only from b5092 on").says("--for llama.cpp");
    convert("llama.cpp@latest").exits(2).says("llama.cpp@b9222");
    convert("bitnet.cpp@1").exits(2).says("only llama.cpp and ollama take one");
}

#[test]
fn ollama_gets_a_format_that_all_its_versions_have_unless_one_is_named() {
    for (target, format) in
        [("ollama", "q2_k"), ("ollama@0.31.2", "q2_k"), ("ollama@0.31.1", "tq1_0")]
    {
        let output = &plan("llama3", &["--for", target])["outputs"][0];
        assert_eq!(output["format"], format, "{target}");
        assert!(output["modelfile"].is_string(), "{target}");
    }
    let support = &plan("llama3", &[])["formats"]["tq2_0"]["engine_support"][3];
    assert_eq!([&support["runs"], &support["refused_from"]], [&json!(false), &json!("0.31.2")]);
}

#[test]
fn a_file_that_stays_off_the_gpu_names_one_that_the_same_build_runs_there() {
    for (target, back_ends, format) in [
        ("llama.cpp", &["CPU", "Vulkan"][..], "q2_0"),
        ("llama.cpp@b10189", &["CPU"], "q2_k"),
        ("llama.cpp@b10190", &["CPU"], "q2_0"),
        ("ollama@0.24", &["CPU"], "q2_k"),
    ] {
        let output = &plan("llama3", &["--for", target])["outputs"][0];
        assert_eq!(output["format"], "tq1_0");
        let support = &output["engine_support"][if target.starts_with("ollama") { 3 } else { 0 }];
        let names = support["back_ends"].as_array().unwrap().iter().map(|b| &b["name"]);
        assert_eq!(names.collect::<Vec<_>>(), back_ends, "{target}");
        let gpu = &output["alternatives"][0];
        assert_eq!([&gpu["purpose"], &gpu["format"]], ["gpu", format], "{target}");
    }
    assert_eq!(plan("bitnet", &["--for", "ik_llama.cpp"])["outputs"][0]["alternatives"], json!([]));
}

#[test]
fn the_summary_says_which_gpus_lack_a_format() {
    let convert = |format| Sandbox::new().run(["convert", &testdata("llama3"), "--format", format]);
    convert("tq1_0").exits(0).says("no TQ1_0 kernel on CUDA or Metal");
    convert("tq2_0").exits(0).says("no TQ2_0 kernel on CUDA,");
    assert!(!convert("q2_0").exits(0).stdout.contains("run on the CPU"));
}

#[test]
fn warnings_are_about_the_engine_that_was_asked_for() {
    let has_caveat =
        |model, target| warning_codes(&plan(model, &["--for", target])).contains(&"engine_caveat");
    assert!(has_caveat("bitcpm", "llama.cpp"));
    assert!(has_caveat("bonsai", "ollama"));
    assert!(!has_caveat("bonsai", "ik_llama.cpp"));
    // Q4_0 is usually for llama.cpp, which does not run this model.
    let report = plan("bitnet-master", &["--for", "ik_llama.cpp"]);
    assert_eq!(report["outputs"][0]["format"], "q4_0");
    assert!(!warning_codes(&report).contains(&"engine_cannot_run"));
}

#[test]
fn a_rotation_is_warned_of_whatever_is_asked_for() {
    let sandbox = Sandbox::new();
    let file = sandbox.convert("bonsai2", "q2_0");
    for command in [
        &["convert", &testdata("bonsai2"), "--verify"][..],
        &["pack", &file, "--for", "llama.cpp@b12000", "-o", "new.gguf", "--quiet"],
        &["pack", &file, "--format", "i2_s", "--dry-run"],
        &["inspect", &file],
        &["verify", &file],
    ] {
        let shown = sandbox.run(command).exits(0).stderr;
        assert_eq!(shown.matches("llama.cpp applies only from b11556 on").count(), 1, "{shown}");
        assert!(warning_codes(&sandbox.json(command)).contains(&"engines_ignore_rotation"));
    }
}

#[test]
fn a_rotation_is_warned_of_even_in_a_file_that_is_not_understood() {
    let sandbox = Sandbox::new();
    let mut raw = Raw::read(sandbox.path(&sandbox.convert("llama3", "tq2_0")));
    raw.keys.push(("prism.hadamard.version".to_owned(), number(99)));
    raw.write(sandbox.path("rotated.gguf"));
    let pack = |target| sandbox.run(["pack", "rotated.gguf", "--for", target, "-o", "out"]);
    pack("llama.cpp@b12000").exits(0).says("only from b11556 on");
    pack("llama.cpp@b11555").refuses("only from b11556 on");
    pack("ollama").refuses("Hadamard rotation");
}

#[test]
fn the_command_that_follows_a_default_conversion_works() {
    let sandbox = Sandbox::new();
    let run = sandbox.run(["convert", &testdata("bitnet"), "-o", "my models"]).exits(0);
    let run = run.says("`--for bitnet.cpp` gives I2_S");
    let command = run.stdout.lines().find_map(|line| line.strip_prefix("  tritpack ")).unwrap();
    let report = sandbox.json(shlex::split(command).unwrap());
    assert_eq!(report["outputs"][0]["engines"], json!(["ik_llama.cpp"]));
    let for_nobody = sandbox.run(["convert", &testdata("mistral")]).exits(0);
    assert!(!for_nobody.stdout.contains("--for"));
}

#[test]
fn the_summary_says_why_tensors_stay_in_floats() {
    let summary = |model, options: &[&str]| {
        Sandbox::new().run([&["convert", &testdata(model)], options].concat()).exits(0)
    };
    summary("llama3", &[]).says("stay in BF16").says("not ternary in the source");
    summary("llama3", &["--embeddings", "f16"]).says("--embeddings asks for it");
    summary("trilm", &["--for", "llama.cpp@b9222"])
        .says("more stay in F16")
        .says("TQ1_0 cannot hold it")
        .says("Q4_0 cannot hold it");
    summary("catq", &["--format", "tq2_0", "--fallback", "f16"]).says("  TQ2_0 cannot hold it");
    assert_eq!(plan("bonsai", &[])["outputs"][0]["unpacked"], json!([]));
}

/// A family's row says which formats hold its published shapes, and names a stand-in with its
/// graph. An engine's cell must be the smallest of those that the engine has, if it runs the graph.
#[test]
fn the_manuals_formats_for_each_family_follow_from_the_table() {
    let manual = fs::read_to_string("docs/support.md").unwrap();
    let mut lines = manual.lines().skip_while(|line| !line.starts_with("| Family | Like |"));
    let cells = |line: &str| -> Vec<String> {
        line.trim_matches('|').split('|').map(|cell| cell.trim().replace('`', "")).collect()
    };
    let header = cells(lines.next().unwrap());
    let rows: Vec<_> = lines.skip(1).take_while(|line| line.starts_with('|')).map(cells).collect();
    assert!(rows.len() > 10);
    // This one fits every format, so it shows which of them each engine has.
    let all = plan("llama3", &[]);
    for row in rows {
        let graph = plan(&row[1], &[]);
        let holding = (2..8).filter(|&column| row[column] == "yes");
        let holding = holding.flat_map(|column| header[column].split(", "));
        let mut formats: Vec<&str> = holding.chain(["F16"]).collect();
        formats.sort_by_key(|format| all["formats"][format.to_lowercase()]["bytes"].as_u64());
        for (engine, cell) in header.iter().zip(&row).skip(8) {
            let runs = |plan: &Value, format: &str| {
                let engines = &plan["formats"][format.to_lowercase()]["engines"];
                engines.as_array().unwrap().contains(&json!(engine))
            };
            let smallest = formats.iter().find(|format| runs(&graph, "F16") && runs(&all, format));
            assert_eq!(cell, smallest.unwrap_or(&"no"), "{} in {engine}", row[0]);
        }
    }
}
