//! `convert`: its outputs, its plan, and what it refuses.

use std::fs;

use serde_json::{Value, json};

use crate::formats::raw::{Raw, number, text};
use crate::support::{MODELS, Sandbox, expected, testdata};

/// But for Q1_0, which holds no stand-in.
const ALL_FORMATS: &str = "bitcos,tq1_0,iq2_bn,tq2_0,q2_0,iq1_bn,i2_s,f16,q4_0,q2_k,pq2_0,ptq1_0";

/// The names in a folder, hidden ones included.
pub fn names(sandbox: &Sandbox, folder: &str) -> Vec<String> {
    let entries = fs::read_dir(sandbox.path(folder)).into_iter().flatten();
    let mut names: Vec<_> =
        entries.map(|e| e.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

/// The name and content of every file in a folder.
pub fn contents(sandbox: &Sandbox, folder: &str) -> Vec<(String, Vec<u8>)> {
    let read = |name: &str| fs::read(sandbox.path(folder).join(name)).unwrap();
    names(sandbox, folder).into_iter().map(|name| (name.clone(), read(&name))).collect()
}

pub fn warning_codes(report: &Value) -> Vec<&str> {
    report["warnings"].as_array().unwrap().iter().map(|w| w["code"].as_str().unwrap()).collect()
}

fn output(sandbox: &Sandbox, report: &Value) -> Raw {
    Raw::read(sandbox.path(report["outputs"][0]["path"].as_str().unwrap()))
}

#[test]
fn the_readmes_command_shows_sizes_verdicts_and_text() {
    let sandbox = Sandbox::new();
    let source = testdata("bitnet");
    let command = ["convert", &source, "--format", "bitcos,TQ1_0,Iq2_bn", "--verify", "-o", "out"];
    let run = sandbox.run(command).exits(0).says("32.90%").says("1.6875").says("In the beginning");
    assert_eq!(run.stdout.matches("passed").count(), 3);
    let files = ["bitnet-BITCOS.gguf", "bitnet-IQ2_BN.gguf", "bitnet-TQ1_0.gguf"];
    assert_eq!(names(&sandbox, "out"), files);

    let report = sandbox.json(command);
    let first = &report["outputs"][0];
    let size = fs::metadata(sandbox.path("out").join(files[0]));
    assert_eq!((&report["schema"], &first["format"]), (&json!(1), &json!("bitcos")));
    assert_eq!(
        (&first["bytes"], &first["parts"]),
        (&json!(size.unwrap().len()), &json!([first["path"]]))
    );
    assert_eq!(first["verification"]["passed"], true);
    assert_eq!(warning_codes(&report), ["engine_cannot_run"]);
}

#[test]
fn a_dry_run_writes_nothing_and_knows_every_size_and_refusal() {
    let sandbox = Sandbox::new();
    for (model, options) in MODELS {
        let source = testdata(model);
        let command = [&["convert", &source, "-o", model], *options].concat();
        let plan = sandbox.json([&command[..], &["--dry-run", "--format", ALL_FORMATS]].concat());
        assert!(!sandbox.path(model).exists());
        assert_eq!(plan["source"]["zero_count"], expected(model)["zero_count"], "{model}");

        let fits = |format: &&str| plan["formats"][format]["fits"] == true;
        let (fitting, others): (Vec<_>, Vec<_>) = ALL_FORMATS.split(',').partition(fits);
        if let Some(format) = others.first() {
            let reason = plan["formats"][format]["reason"].as_str().unwrap();
            sandbox.run([&command[..], &["--format", format]].concat()).refuses(reason);
        }
        let report = sandbox.json([&command[..], &["--format", &fitting.join(",")]].concat());
        assert_eq!(report["outputs"], plan["outputs"], "{model}");
    }
}

#[test]
fn a_dry_run_says_what_it_detected() {
    let sandbox = Sandbox::new();
    for (model, grid) in [("trilm", "shard"), ("bonsai", "128 weights"), ("paretoq", "row")] {
        let run = sandbox.run(["convert", &testdata(model), "--dry-run"]).exits(0);
        run.says("recovered").says(&format!("per {grid}")).says("does not fit").says("would write");
    }
}

#[test]
fn a_format_that_cannot_hold_a_tensor_is_refused_naming_those_that_can() {
    let sandbox = Sandbox::new();
    for (model, format, cause, others) in [
        ("bonsai", "tq1_0", "a scale per 128 weights", "Q2_0, F16, Q4_0, PQ2_0 or PTQ1_0"),
        ("bonsai", "iq2_bn", "a scale per 128 weights", "Q2_0, F16, Q4_0, PQ2_0 or PTQ1_0"),
        ("onebit", "iq1_bn", "60 weights, not a multiple of 64", "BITCOS or F16"),
        ("paretoq", "tq2_0", "not a multiple of 256", "BITCOS, IQ2_BN, Q2_0, IQ1_BN, F16 or Q4_0"),
    ] {
        let formats = format!("bitcos,{format}");
        let run = sandbox.run(["convert", &testdata(model), "--format", &formats, "-o", "out"]);
        run.refuses(cause).says("`blk.0.attn_q.weight`").says(others);
        assert!(!sandbox.path("out").exists());
    }
}

#[test]
fn a_fallback_takes_only_the_tensors_that_do_not_fit() {
    let sandbox = Sandbox::new();
    for (fallback, name, type_id) in [("q2_0", "", 42), ("bitcos", ".presence", 24)] {
        let source = testdata("catq");
        let options = ["--format", "tq2_0", "--fallback", fallback, "--verify", "--force"];
        let report = sandbox.json([&["convert", &source][..], &options].concat());
        assert!(warning_codes(&report).contains(&"fallback_used"));
        let mut raw = output(&sandbox, &report);
        assert_eq!(raw.tensor(&format!("blk.0.attn_q.weight{name}")).type_id, type_id);
    }
    let options = ["--format", "tq2_0", "--fallback", "iq2_bn"];
    sandbox.run([&["convert", &testdata("bonsai")][..], &options].concat()).refuses("cannot hold");
}

#[test]
fn lossy_merges_scales_keeps_trits_and_reports_the_loss_apart() {
    let sandbox = Sandbox::new();
    let source = testdata("bonsai");
    let formats = ["--format", "iq2_bn,bitcos,i2_s", "--lossy", "--verify"];
    let report = sandbox.json([&["convert", &source][..], &formats].concat());
    assert!(warning_codes(&report).contains(&"scales_merged"));
    let [by_row, exact, by_tensor] = &report["outputs"].as_array().unwrap()[..] else { panic!() };
    assert!(exact["verification"]["loss"].is_null());
    for lossy in [by_row, by_tensor] {
        assert!(lossy["verification"]["loss"]["mean_kl"].as_f64().unwrap() > 0.0);
        assert!(lossy["changes"][0].as_str().unwrap().starts_with("lossy="));
    }

    // The record outlives repacking, so the new file still verifies against the checkpoint.
    let repacked = sandbox.json(["pack", "bonsai-IQ2_BN.gguf", "-o", "again.gguf"]);
    assert_eq!(repacked["source"]["zero_count"], expected("bonsai")["zero_count"]);
    assert_eq!(repacked["outputs"][0]["changes"], by_row["changes"]);
    sandbox.run(["verify", "again.gguf", "--against", &source]).exits(0);
}

#[test]
fn a_ternary_embedding_is_packed_only_where_its_engine_can_look_rows_up() {
    let sandbox = Sandbox::new();
    let source = testdata("bonsai");
    for (format, type_id) in [("q2_0", 42), ("q4_0", 2), ("iq2_bn", 2), ("i2_s", 2)] {
        let report = sandbox.json(["convert", &source, "--format", format, "--lossy"]);
        assert_eq!(output(&sandbox, &report).tensor("token_embd.weight").type_id, type_id);
        assert_eq!(
            warning_codes(&report).contains(&"embedding_not_packed"),
            !format.starts_with('q')
        );
    }
}

#[test]
fn embeddings_change_type_only_on_request() {
    let sandbox = Sandbox::new();
    let source = testdata("falcon3");
    for (kind, type_id) in [("keep", 30), ("f16", 1), ("q8_0", 8), ("Q6_K", 14)] {
        let report =
            sandbox.json(["convert", &source, "--embeddings", kind, "--verify", "--force"]);
        let mut raw = output(&sandbox, &report);
        let types = ["token_embd.weight", "output.weight", "output_norm.weight"];
        assert_eq!(types.map(|name| raw.tensor(name).type_id), [type_id, type_id, 0]);
        assert_eq!(raw.get("tritpack.changes").is_none(), kind == "keep");
    }
    let narrow = ["convert", &testdata("paretoq"), "--embeddings", "q6_k"];
    sandbox.run(narrow).refuses("multiple of 256");
}

#[test]
fn rounded_scales_are_reported_and_recorded() {
    let sandbox = Sandbox::new();
    let report = sandbox.json(["convert", &testdata("llama3"), "--format", "tq1_0,iq2_bn"]);
    let rounded = &report["outputs"][0];
    let exact = &report["outputs"][1];
    assert!((1e-6..4.9e-4).contains(&rounded["max_scale_error"].as_f64().unwrap()));
    assert!(rounded["changes"][0].as_str().unwrap().contains("rounded to F16"));
    assert_eq!((&exact["max_scale_error"], &exact["changes"]), (&json!(0.0), &json!([])));
    assert_eq!(warning_codes(&report), ["scales_rounded"]);
}

#[test]
fn an_engine_gets_the_smallest_format_that_it_runs_correctly() {
    let sandbox = Sandbox::new();
    for (model, engine, format) in [
        ("llama3", "llama.cpp", "tq1_0"),
        ("bonsai", "llama.cpp", "q2_0"),
        ("trilm", "llama.cpp", "f16"),
        ("bitnet", "ik_llama.cpp", "iq1_bn"),
        ("bitnet", "bitnet.cpp", "i2_s"),
        // Its rows are too short for ik_llama.cpp's own types.
        ("falcon3", "ik_llama.cpp", "q2_k"),
        ("bonsai", "ollama", "q4_0"),
        ("bonsai2", "prism", "ptq1_0"),
    ] {
        let report = sandbox.json(["convert", &testdata(model), "--for", engine]);
        assert_eq!(report["outputs"][0]["format"], format, "{model} for {engine}");
    }
    let convert = |model, engine| sandbox.run(["convert", &testdata(model), "--for", engine]);
    convert("bitnet", "llama.cpp").refuses("squared ReLU").says("--for ik_llama.cpp");
    convert("bitcpm", "ik_llama.cpp").refuses("LongRoPE");
    sandbox.run(["convert", &testdata("falcon3"), "--format", "iq2_bn"]).exits(0).says("512");
}

#[test]
fn a_file_records_how_it_was_made_and_no_local_path() {
    let sandbox = Sandbox::new();
    let file = sandbox.path(&sandbox.convert("bitnet-master", "bitcos"));
    let raw = Raw::read(&file);
    for (key, value) in [
        ("tritpack.version", env!("CARGO_PKG_VERSION")),
        ("tritpack.source", "bitnet-master"),
        ("tritpack.rule", "absmean-tensor"),
        ("tritpack.activations", "token"),
    ] {
        assert_eq!(raw.get(key), Some(text(value)), "{key}");
    }
    assert_eq!((raw.get("bitcos.version"), raw.get("general.file_type")), (Some(number(1)), None));
    assert!(!String::from_utf8_lossy(&fs::read(file).unwrap()).contains("testdata"));
}

#[test]
fn parts_keep_to_their_size_and_read_as_one_file() {
    let sandbox = Sandbox::new();
    let source = testdata("catq-moe");
    let whole = sandbox.logits(&sandbox.convert("catq-moe", "bitcos"), &[]);
    for name in ["plain/m.gguf", "zstd/m.gguf.zst"] {
        let report =
            sandbox.json(["convert", &source, "--split-size", "50K", "-o", name, "--verify"]);
        assert_eq!(sandbox.logits(report["outputs"][0]["path"].as_str().unwrap(), &[]), whole);
    }
    let parts = contents(&sandbox, "plain");
    assert_eq!(parts[1].0, format!("m-00002-of-{:05}.gguf", parts.len()));
    for (name, bytes) in &parts {
        let raw = Raw::read(sandbox.path("plain").join(name));
        assert!(bytes.len() <= 50_000 || raw.tensors.len() == 1, "{name}");
        let count = |end| raw.tensors.iter().filter(|tensor| tensor.name.ends_with(end)).count();
        assert_eq!(count(".presence"), count(".scales"));
    }
}

#[test]
fn an_identical_output_is_success_and_another_needs_force() {
    let sandbox = Sandbox::new();
    let source = testdata("trilm");
    let convert = ["convert", &source, "--format", "bitcos,f16", "-o", "out"];
    sandbox.run(convert).exits(0);
    let finished = contents(&sandbox, "out");
    sandbox.run(convert).exits(0);

    let mut other = finished[1].clone();
    other.1[50_000] ^= 1;
    fs::write(sandbox.path("out").join(&other.0), &other.1).unwrap();
    fs::remove_file(sandbox.path("out").join(&finished[0].0)).unwrap();
    sandbox.run(convert).refuses("--force");
    assert!(contents(&sandbox, "out") == [other]);
    sandbox.run([&convert[..], &["--force"]].concat()).exits(0);
    assert!(contents(&sandbox, "out") == finished);
}

#[test]
fn contradictory_requests_are_refused() {
    let sandbox = Sandbox::new();
    let source = testdata("trilm");
    let file = sandbox.convert("trilm", "bitcos");
    fs::hard_link(sandbox.path(&file), sandbox.path("link.gguf")).unwrap();
    sandbox.run(["pack", &file, "-o", "link.gguf", "--force"]).refuses("is the input");
    sandbox.run(["pack", &source]).refuses("tritpack convert");
    sandbox.run(["convert", &source, "--format", "bitcos,f16", "-o", "a.gguf"]).refuses("folder");
    sandbox.run(["convert", &source, "--split-size", "0"]).refuses("zero");
    sandbox.run(["convert", &source, "-o", "link.gguf/inside"]).refuses("cannot write");
    sandbox.run(["convert", &source, "--format", "q4_k"]).exits(2).says("tq1_0");
    sandbox.run(["convert", &testdata("bitcpm-master")]).refuses("not ternary").says("--absmean");
    assert_eq!(names(&sandbox, "."), ["link.gguf", &file]);
}

#[test]
fn a_failed_verification_keeps_no_output() {
    let sandbox = Sandbox::new();
    // One channel so large that int8 activations lose all the others.
    let mut raw = Raw::read_as_foreign(sandbox.path(&sandbox.convert("falcon3", "tq2_0")));
    raw.set("tritpack.activations", text("128"));
    for tensor in raw.tensors.iter_mut().filter(|tensor| tensor.name.ends_with("ffn_norm.weight")) {
        tensor.data[..4].copy_from_slice(&1e4_f32.to_le_bytes());
    }
    for tensor in
        raw.tensors.iter_mut().filter(|t| t.name.contains("_up") || t.name.contains("_gate"))
    {
        tensor.data.chunks_mut(66).for_each(|block| block[0] = block[0] & !3 | 1);
    }
    raw.write(sandbox.path("outlier.gguf"));
    let run = sandbox.run(["pack", "outlier.gguf", "--max-kl", "0.02", "-o", "out"]);
    run.exits(1).says("FAILED the logits check").says("No file was kept");
    assert_eq!(names(&sandbox, "out"), [""; 0]);
    // Without a limit, the file is right and the model's sensitivity is a warning.
    sandbox.run(["pack", "outlier.gguf", "--verify", "-o", "out"]).exits(0).says("--max-kl");
}

/// Everything that vector code or a thread has a hand in.
fn convert_in_every_way(
    sandbox: &Sandbox,
    folder: &str,
    run: impl Fn(&[&str]),
) -> Vec<(String, Vec<u8>)> {
    for (model, options) in [
        ("llama3", &["--format", ALL_FORMATS][..]),
        ("bitnet-master", &["--format", "bitcos,iq2_bn", "--zstd", "--embeddings", "q8_0"]),
        ("bonsai", &["--format", "bitcos,iq1_bn", "--lossy", "--split-size", "100K"]),
        ("falcon-e-master", &["--absmean=tensor-bf16"]),
    ] {
        run(&[&["convert", &testdata(model), "-o", folder], options].concat());
    }
    for format in ALL_FORMATS.to_uppercase().split(',') {
        let from = format!("{folder}/llama3-{format}.gguf");
        let to = format!("{folder}/{format}.gguf");
        run(&["pack", &from, "-o", &to]);
    }
    contents(sandbox, folder)
}

#[test]
fn the_bytes_are_the_same_on_any_number_of_threads() {
    let sandbox = Sandbox::new();
    let [one, five] = ["1", "5"].map(|threads| {
        convert_in_every_way(&sandbox, threads, |arguments| {
            sandbox.run([arguments, &["--threads", threads]].concat()).exits(0);
        })
    });
    assert!(one == five);
}

#[test]
#[cfg(target_arch = "x86_64")]
#[ignore = "needs qemu-x86_64"]
fn qemu_the_bytes_are_the_same_on_any_instruction_set() {
    let sandbox = Sandbox::new();
    let native = convert_in_every_way(&sandbox, "native", |words| _ = sandbox.run(words).exits(0));
    for cpu in ["Nehalem", "Haswell"] {
        let emulated = convert_in_every_way(&sandbox, cpu, |arguments| {
            let mut qemu = std::process::Command::new("qemu-x86_64");
            qemu.args(["-cpu", cpu]).arg(crate::support::binary()).args(arguments);
            crate::support::Run::from(qemu.current_dir(sandbox.path(".")).output().unwrap())
                .exits(0);
        });
        assert!(emulated == native, "{cpu}");
    }
}
