//! Every key of a config is honoured, harmless, refused or warned of, and names are read as
//! transformers and trainers write them.

use std::fs;

use safetensors::Dtype;
use serde_json::{Value, json};

use super::{Checkpoint, FOLDER, Gguf, UP};
use crate::support::{MODELS, mean_kl};

/// The messages of the warnings about unknown settings.
fn unknown(checkpoint: &Checkpoint, options: &[&str]) -> String {
    let report = checkpoint.0.json([&["convert", FOLDER, "--dry-run"], options].concat());
    let warnings = report["warnings"].as_array().unwrap().iter();
    let warnings = warnings.filter(|warning| warning["code"] == "unknown_setting");
    warnings.map(|warning| warning["message"].as_str().unwrap()).collect()
}

#[test]
fn no_stand_in_has_a_key_that_is_not_known() {
    for (model, options) in MODELS {
        assert_eq!(unknown(&Checkpoint::of(model), options), "", "{model}");
    }
}

#[test]
fn a_key_that_was_never_seen_or_that_the_class_ignores_is_warned_of_by_name() {
    let packed = json!({ "quant_method": "bitnet", "act_bits": 4 });
    for (settings, key) in [
        (json!({ "attention_multiplier": 0.05 }), "attention_multiplier"),
        (json!({ "scale_emb": 12 }), "scale_emb"),
        (json!({ "num_experts": 8 }), "num_experts"),
        (json!({ "rope_interleaved": true }), "rope_interleaved"),
        (json!({ "quantization_config": packed }), "act_bits"),
    ] {
        let message = unknown(&Checkpoint::of("falcon3").configure(settings), &[]);
        assert!(message.contains(&format!("`{key}` in `config.json`")), "{key}: {message}");
    }
}

#[test]
fn harmless_keys_change_no_byte() {
    let settings = json!({
        "_name_or_path": "/runs/7", "unsloth_version": "2026.1", "rope_interleaved": false,
        "is_causal": true, "attention_dropout": 0.1, "temperature": 0.6, "pruned_heads": {},
    });
    let checkpoint = Checkpoint::of("catq").configure(settings);
    assert_eq!(unknown(&checkpoint, &[]), "");
    assert_eq!(checkpoint.gguf(&[]), Gguf::of("catq"));
}

#[test]
fn a_class_and_a_model_type_must_belong_together() {
    for (model, model_type) in [("trilm", "granite"), ("trilm", "qwen3"), ("onebit", "bitnet")] {
        let checkpoint = Checkpoint::of(model).configure(json!({ "model_type": model_type }));
        checkpoint.is_refused("unsupported_architecture", model_type);
    }
    let scorer = json!({ "architectures": ["LlamaForSequenceClassification"] });
    Checkpoint::of("trilm").configure(scorer).is_refused("unsupported_architecture", "Sequence");
    for missing in ["model_type", "architectures"] {
        let checkpoint = Checkpoint::of("trilm").configure(json!({ missing: null }));
        assert_eq!(checkpoint.gguf(&[]), Gguf::of("trilm"));
    }
}

#[test]
fn a_model_that_is_not_causal_or_differs_by_layer_is_refused() {
    let overrides = json!({ "1": { "rms_norm_eps": 1e-3 } });
    for (key, value) in [("is_causal", json!(false)), ("per_layer_config", overrides)] {
        Checkpoint::of("catq")
            .configure(json!({ key: value }))
            .is_refused("unsupported_setting", key);
    }
}

#[test]
fn names_read_the_same_as_trainers_and_bare_models_save_them() {
    let renames: [fn(&str) -> String; 6] = [
        |name| name.replace("model.", ""),
        |name| format!("_orig_mod.{name}"),
        |name| format!("_forward_module.model.{name}"),
        |name| format!("module._orig_mod.{name}"),
        |name| name.replace(".mlp.", "._fsdp_wrapped_module._checkpoint_wrapped_module.mlp."),
        |name| name.replace("model.", "model._orig_mod."),
    ];
    let classes = ["BitNetModel", "BitNetForCausalLM", "FSDPBitNetForCausalLM"].into_iter().cycle();
    let clean = Gguf::of("bitnet");
    for (rename, class) in renames.into_iter().zip(classes) {
        let checkpoint = Checkpoint::of("bitnet").configure(json!({ "architectures": [class] }));
        let checkpoint = checkpoint.tensors(|tensors| {
            *tensors =
                tensors.iter().map(|(name, tensor)| (rename(name), tensor.clone())).collect();
        });
        assert_eq!(checkpoint.gguf(&[]), clean, "{}", rename(UP));
    }
    let twice = Checkpoint::of("bitnet").tensors(|tensors| {
        tensors.insert(format!("module.{UP}"), tensors[UP].clone());
    });
    twice.is_refused("inconsistent", "another name");
}

#[test]
fn the_weights_that_the_config_names_win_over_the_usual_file() {
    let checkpoint = Checkpoint::of("catq");
    fs::rename(checkpoint.file("model.safetensors"), checkpoint.file("ema.safetensors")).unwrap();
    let stale = fs::read(crate::support::testdata("trilm/model.safetensors")).unwrap();
    let naming = |name: &str| json!({ "transformers_weights": name });
    let checkpoint =
        checkpoint.write("model.safetensors", stale).configure(naming("ema.safetensors"));
    assert_eq!(checkpoint.gguf(&[]), Gguf::of("catq"));
    let with = |name| Checkpoint::of("catq").configure(naming(name));
    with("gone.safetensors").is_refused("missing_shard", "gone.safetensors");
    with("../model/model.safetensors").is_refused("invalid_config", "transformers_weights");
}

#[test]
fn a_kept_layer_does_not_take_along_those_whose_number_starts_alike() {
    let kept = json!({
        "quant_method": "bitnet", "linear_class": "autobitlinear", "quantization_mode": "online",
        "modules_to_not_convert": ["lm_head", "model.layers.1"],
    });
    let checkpoint = Checkpoint::of("falcon-e-master")
        .configure(json!({ "num_hidden_layers": 12, "quantization_config": kept }))
        .tensors(|tensors| {
            for (name, tensor) in tensors.clone().iter().filter(|(name, _)| name.contains(".1.")) {
                let copy = |layer| (name.replace(".1.", &format!(".{layer}.")), tensor.clone());
                tensors.extend((2..12).map(copy));
            }
        });
    let report = checkpoint.0.json(["convert", FOLDER, "--dry-run"]);
    assert_eq!(report["source"]["scale_grids"]["tensor"], 11 * 7);
}

#[test]
fn trits_in_bytes_and_adapters_are_refused_for_what_they_are() {
    let bytes = Checkpoint::of("falcon3").tensors(|t| t.get_mut(UP).unwrap().dtype = Dtype::I8);
    bytes.is_refused("unsupported_quantization", "I8");
    let adapter = Checkpoint::of("catq").write("adapter_config.json", "{}");
    adapter.convert(&[]).refuses("LoRA").says("master weights");
}

/// The logits of a stand-in with other settings, through a file.
fn logits_with(model: &str, settings: Value) -> Vec<Vec<f32>> {
    let checkpoint = Checkpoint::of(model).configure(settings);
    checkpoint.convert(&["--verify"]).exits(0);
    checkpoint.0.logits("out.gguf", &[])
}

#[test]
fn windows_follow_each_class_s_own_rule() {
    let full = logits_with("qwen2", json!({}));
    let switched_off = json!({ "sliding_window": 4, "layer_types": null, "max_window_layers": 0 });
    assert!(logits_with("qwen2", switched_off) == full);

    let on = json!({ "use_sliding_window": true, "sliding_window": 4 });
    let with = |key: &str, value: Value| {
        let mut settings = on.clone();
        settings["layer_types"] = Value::Null;
        settings[key] = value;
        logits_with("qwen2", settings)
    };
    let second = with("max_window_layers", json!(1));
    assert!(second == with("layer_types", json!(["full_attention", "sliding_attention"])));
    assert!(second != with("max_window_layers", json!(0)));
    // A token sees itself and three more, so the fifth is the first to miss one.
    assert!(second[..4] == full[..4] && second[4] != full[4]);
    assert!(mean_kl(&full, &second) > 0.005);
}

#[test]
fn mistral_has_a_window_unless_it_is_null_and_no_engine_that_ignores_it_is_named() {
    let unlimited = logits_with("mistral", json!({ "sliding_window": null }));
    assert!(mean_kl(&logits_with("mistral", json!({})), &unlimited) > 0.005);
    let engines = |settings| {
        let checkpoint = Checkpoint::of("mistral").configure(settings);
        checkpoint.0.json(["convert", FOLDER, "--format", "f16"])["outputs"][0]["engines"].take()
    };
    assert_eq!(engines(json!({})), json!([]));
    assert_eq!(engines(json!({ "sliding_window": null }))[0], "llama.cpp");
}
