//! A checkpoint's model is what its own loader computes, and a setting that may change it is
//! refused until the user waives that.

use std::fs;

use serde_json::{Value, json};

use super::{Checkpoint, FOLDER, Gguf};
use crate::formats::raw::{Raw, number};
use crate::support::{Sandbox, testdata};

/// A stand-in as `export` writes it for mlx-lm.
fn in_mlx(model: &str) -> Checkpoint {
    let sandbox = Sandbox::new();
    sandbox.run(["export", &testdata(model), "--as", "mlx", "-o", FOLDER]).exits(0);
    Checkpoint(sandbox)
}

#[test]
fn an_unknown_setting_of_a_later_transformers_is_refused_until_it_is_waived() {
    let saved_by = |version: &str| {
        Checkpoint::of("catq").configure(json!({ "transformers_version": version, "twist": 2 }))
    };
    for covered in ["4.57.1", "5.27.9"] {
        saved_by(covered).convert(&[]).exits(0).says("`twist`");
    }
    for later in ["5.28.0.dev0", "5.100.0", "6.0.0"] {
        saved_by(later).is_refused("unknown_setting", "`twist`");
    }

    let checkpoint = saved_by("6.0.0");
    let other = testdata("catq");
    for command in [
        &["run", FOLDER, "-p", "And"][..],
        &["export", FOLDER, "-o", "e"],
        &["diff", &other, FOLDER],
    ] {
        checkpoint.0.run(command).refuses("--ignore-setting twist");
    }
    checkpoint.0.run(["inspect", FOLDER]).exits(0).says("`twist`");
    checkpoint.convert(&["--ignore-setting", "other"]).refuses("`twist`");
    assert!(
        checkpoint
            .gguf(&["--ignore-setting", "twist", "--strict", "--verify"])
            .mentions("ignore-setting=twist")
    );
    checkpoint.0.run(["verify", "out.gguf", "--against", FOLDER, "--strict"]).exits(0);
}

#[test]
fn an_unknown_key_of_a_graph_is_refused_by_all_but_pack_and_inspect() {
    let sandbox = Sandbox::new();
    let mut raw = Raw::read_as_foreign(sandbox.path(&sandbox.convert("trilm", "bitcos")));
    raw.set("llama.attention.twist", number(2));
    raw.write(sandbox.path("a.gguf"));
    for command in
        [&["run", "a.gguf", "-p", "And"][..], &["verify", "a.gguf"], &["convert", "a.gguf"]]
    {
        sandbox.run(command).refuses("--ignore-setting llama.attention.twist");
        sandbox.run([command, &["--ignore-setting", "llama.attention.twist"]].concat()).exits(0);
    }
    sandbox.run(["inspect", "a.gguf"]).exits(0).says("twist");
    sandbox.run(["pack", "a.gguf", "-o", "b.gguf", "--verify"]).exits(0).says("twist");
    sandbox.run(["run", "b.gguf", "-p", "And"]).refuses("twist");
    // The file that `convert` wrote records the waiver.
    sandbox.run(["run", "a-BITCOS.gguf", "-p", "And", "-n", "1"]).exits(0);
}

#[test]
fn code_in_the_folder_that_replaces_a_loader_s_class_is_refused() {
    let auto_map = |class: &str| json!({ "auto_map": { "AutoModelForCausalLM": class } });
    for (model, settings, key) in [
        ("qwen2", auto_map("mine.Model"), "auto_map"),
        ("bitnet", json!({ "auto_map": { "AutoConfig": "mine.Config" } }), "auto_map"),
        ("bonsai-mlx", json!({ "model_file": "mine.py" }), "model_file"),
    ] {
        let checkpoint = Checkpoint::of(model).configure(settings).write("mine.py", "");
        checkpoint.is_refused("unknown_setting", key);
        checkpoint.convert(&["--ignore-setting", key]).exits(0);
        assert_eq!(checkpoint.remove("mine.py").gguf(&[]), Gguf::of(model));
    }
    // These exist only as their own code, and mlx-lm runs no `auto_map`.
    for model in ["onebit", "bitcpm", "maple", "bonsai-mlx"] {
        let checkpoint = Checkpoint::of(model).configure(auto_map("mine.Model"));
        assert_eq!(checkpoint.write("mine.py", "").gguf(&[]), Gguf::of(model));
    }
}

#[test]
fn mlx_s_traditional_rope_pairs_neighbouring_rows() {
    for model in ["qwen2", "falcon3"] {
        let plain = in_mlx(model);
        let config: Value =
            serde_json::from_slice(&fs::read(plain.file("config.json")).unwrap()).unwrap();
        let head = config["head_dim"].as_u64().unwrap() as usize;
        // The same model, with the two rows of each rotated pair side by side.
        let paired = in_mlx(model).configure(json!({ "rope_traditional": true })).tensors(|all| {
            let rotated = all
                .iter_mut()
                .filter(|(name, _)| name.contains(".q_proj.") || name.contains(".k_proj."));
            for (_, tensor) in rotated {
                let rows: Vec<_> =
                    tensor.bytes.chunks(tensor.bytes.len() / tensor.shape[0]).collect();
                let source = |row: usize| row - row % head + row % head / 2 + row % 2 * head / 2;
                tensor.bytes = (0..rows.len()).flat_map(|row| rows[source(row)]).copied().collect();
            }
        });
        assert_eq!(paired.gguf(&["--verify", "--strict"]), plain.gguf(&[]), "{model}");
    }
    // transformers passes over the key, and so does mlx-lm's Qwen3.
    for model in ["qwen2", "bonsai-mlx"] {
        let checkpoint = Checkpoint::of(model).configure(json!({ "rope_traditional": true }));
        assert_eq!(checkpoint.gguf(&[]), Gguf::of(model));
    }
}

#[test]
fn a_setting_that_mlx_reads_otherwise_than_transformers_is_refused() {
    let nested = json!({ "rope_type": "default", "rope_theta": 5e5 });
    let window = json!({ "use_sliding_window": true, "sliding_window": 4, "max_window_layers": 0 });
    for (model, settings, key) in [
        (
            "falcon3",
            json!({ "rope_theta": null, "rope_scaling": null, "rope_parameters": nested }),
            "rope_parameters",
        ),
        ("qwen2", json!({ "rope_theta": null }), "rope_theta"),
        ("qwen2", window, "use_sliding_window"),
        ("qwen2", json!({ "quantize_activations": true }), "quantize_activations"),
    ] {
        in_mlx(model).configure(settings).is_refused("unsupported_setting", key);
    }
}

#[test]
fn a_scaling_that_makes_transformers_drop_the_base_is_refused() {
    let settings = json!({
        "rope_theta": null,
        "rope_parameters": { "rope_type": "default", "rope_theta": 1e6 },
        "rope_scaling": { "rope_type": "linear", "factor": 2.0 },
    });
    Checkpoint::of("catq").configure(settings).is_refused("inconsistent", "drops that section");
}

#[test]
fn bitnet_that_mlx_has_quantized_multiplies_by_its_scales() {
    let settings = json!({ "group_size": 64, "bits": 4, "mode": "affine" });
    let overwritten = json!({ "quantization": settings, "quantization_config": settings });
    assert_eq!(
        Checkpoint::of("bitnet").configure(overwritten.clone()).gguf(&[]),
        Gguf::of("bitnet")
    );
    Checkpoint::of("llama3")
        .configure(overwritten)
        .is_refused("inconsistent", "multiply or divide");
}

#[test]
fn a_pack_of_the_first_schema_is_the_same_model() {
    let first = json!({ "schema_version": 1, "tensor_namespace": "mlx-lm-text" });
    let checkpoint = Checkpoint::of("bonsai2-mlx").configure(first).tensors(|tensors| {
        let own = tensors.iter().filter_map(|(name, t)| {
            Some((name.strip_prefix("language_model.")?.into(), t.clone()))
        });
        *tensors = own.collect();
    });
    assert_eq!(checkpoint.gguf(&[]), Gguf::of("bonsai2-mlx"));
}

#[test]
fn a_storage_that_cannot_be_read_is_not_sent_to_inspect() {
    let three_bits = json!({ "quantization": { "group_size": 128, "bits": 3 } });
    let run = Checkpoint::of("bonsai-mlx").configure(three_bits).convert(&[]).refuses("`bits`");
    assert!(!run.stderr.contains("inspect"), "{run:?}");
}

#[test]
fn code_in_another_repository_is_refused_unless_that_is_known_to_have_none() {
    let with_code = |model, repository| {
        let class = format!("{repository}--modeling.Model");
        Checkpoint::of(model).configure(json!({ "auto_map": { "AutoModelForCausalLM": class } }))
    };
    with_code("qwen2", "owner/name").is_refused("unknown_setting", "auto_map");
    with_code("bitnet", "microsoft/bitnet-b1.58-2B-4T-bf16").convert(&[]).exits(0);
}

#[test]
fn a_setting_that_is_waived_passes_strict() {
    let checkpoint = Checkpoint::of("qwen2").configure(json!({ "new_knob": 3 }));
    checkpoint.convert(&["--strict"]).exits(1);
    checkpoint.convert(&["--strict", "--verify", "--ignore-setting", "new_knob"]).exits(0);
}
