//! An architecture as `config.json`, in keys that transformers 4 and 5 and mlx-lm all read.
//!
//! The settings are taken from the first layer. Whoever exports reads the result back, and so
//! finds a model whose layers differ in a way that its class cannot say.

use serde_json::{Value, json};
use tritpack_ternary::{
    Activations, Architecture, Attention, Class, DeltaNet, Family, Feature, FeedForward, Float,
    Layer, Model, Multipliers, Nonlinearity, Result, Vocabulary, Windows,
};

use super::storage::Layout;
use super::{ExportForm, decimal, rope};
use crate::graph::ACTIVATIONS;

/// The settings of the function that `model` computes.
pub(super) fn of_graph(model: &Model, form: ExportForm) -> Result<Value> {
    let architecture = model.architecture()?;
    let attention = architecture.attentions().next();
    let attention = attention.ok_or_else(|| form.refusal("it has no layer of attention"))?;
    let class = class(architecture, form)?;
    let feed_forward = architecture.layers[0].feed_forward;
    let mut config = json!({
        "architectures": [format!("{}ForCausalLM", class.stem)],
        "model_type": class.model_type,
        "vocab_size": architecture.vocabulary,
        "hidden_size": architecture.width,
        "num_hidden_layers": architecture.layers.len(),
        "max_position_embeddings": architecture.context,
        "rms_norm_eps": decimal(architecture.norm_epsilon),
        "tie_word_embeddings": architecture.tied,
        "num_attention_heads": attention.heads,
        "num_key_value_heads": attention.kv_heads,
        "head_dim": attention.head_size,
        "rope_theta": decimal(attention.rope.base),
        "rope_scaling": rope::scaling(model, attention, form)?,
        "intermediate_size": feed_forward.hidden(),
        "hidden_act": match architecture.family.nonlinearity {
            Nonlinearity::Silu | Nonlinearity::ClampedSilu(_) => "silu",
            Nonlinearity::SquaredRelu => "relu2",
        },
    });
    if let FeedForward::Experts(experts) = feed_forward {
        config["num_experts"] = json!(experts.routing.count);
        config["num_experts_per_tok"] = json!(experts.routing.used);
        config["moe_intermediate_size"] = json!(experts.hidden);
        config["norm_topk_prob"] = json!(true);
        config["decoder_sparse_step"] = json!(1);
        config["mlp_only_layers"] = json!([]);
    }
    add_windows(&mut config, architecture, class);
    if architecture.family.has(Feature::Multipliers) {
        add_multipliers(&mut config, architecture.multipliers, attention);
    }
    if let Some(net) = architecture.layers.iter().find_map(Layer::delta_net) {
        add_delta_nets(&mut config, architecture, attention, net);
    }
    if form == ExportForm::Mlx && class.model_type == "bitnet" {
        return Err(form.refusal("mlx-lm's `bitnet` does not take MLX's own codes"));
    }
    if form == ExportForm::Mlx
        && let Some(lack) = lack_in_mlx(class, architecture, attention, &config)
    {
        return Err(form.refusal(format_args!("mlx-lm's `{}` {lack}", class.model_type)));
    }
    add_token_ids(&mut config, model.vocabulary()?);
    // What tritpack does not understand may still mean something to the framework.
    for (key, value) in model.unread_settings.iter().flatten() {
        config[key] = serde_json::from_str(value).unwrap_or_default();
    }
    Ok(config)
}

/// The first class of the family that the framework has, and that can have the model's windows.
fn class(architecture: &Architecture, form: ExportForm) -> Result<&'static Class> {
    let has_window = architecture.attentions().any(|attention| attention.window.is_some());
    let family = architecture.family;
    let families = Family::ALL.iter().filter(|other| **other == family);
    let known = match form {
        ExportForm::Floats | ExportForm::Packed => IN_TRANSFORMERS,
        ExportForm::Mlx => IN_MLX,
    };
    let classes = families.flat_map(|family| family.classes);
    let mut classes = classes.filter(|class| known.contains(&class.model_type));
    classes.find(|class| !has_window || class.windows != Windows::Never).ok_or_else(|| {
        let window = if has_window { " with a sliding window" } else { "" };
        let reason = format!("{} has no `{}` model{window}", form.framework(), family.name);
        form.refusal(reason)
    })
}

/// The values of `model_type` that need no code from a model's repository.
const IN_TRANSFORMERS: &[&str] =
    &["llama", "mistral", "granite", "qwen2", "qwen3", "qwen3_moe", "qwen3_5_text", "bitnet"];
/// mlx-lm's `mistral` is its `llama`, which fails to load with a window in every layer.
const IN_MLX: &[&str] = &["llama", "granite", "qwen2", "qwen3", "qwen3_moe", "qwen3_5", "bitnet"];

/// A setting that mlx-lm 0.32 would pass over in silence.
fn lack_in_mlx(
    class: &Class,
    architecture: &Architecture,
    attention: &Attention,
    config: &Value,
) -> Option<&'static str> {
    let has_window = architecture.attentions().any(|attention| attention.window.is_some());
    let has_own_head_size = attention.heads * attention.head_size != architecture.width;
    match class.model_type {
        "qwen2" | "granite" if has_own_head_size => Some("has no `head_dim`"),
        "qwen2" | "qwen3" | "qwen3_moe" if has_window => Some("has no sliding window"),
        "qwen3_moe" if !config["rope_scaling"].is_null() => Some("does not scale its rope"),
        "qwen3_5" if config["full_attention_interval"].is_null() => {
            Some("has attention only at a fixed interval")
        }
        _ => None,
    }
}

/// Qwen3.5's classes are newer than `rope_theta`, and read only `rope_parameters`.
fn add_delta_nets(
    config: &mut Value,
    architecture: &Architecture,
    attention: &Attention,
    net: &DeltaNet,
) {
    config["linear_num_key_heads"] = json!(net.key_heads);
    config["linear_num_value_heads"] = json!(net.value_heads);
    config["linear_key_head_dim"] = json!(net.key_size);
    config["linear_value_head_dim"] = json!(net.value_size);
    config["linear_conv_kernel_dim"] = json!(net.taps);
    let attends: Vec<bool> = architecture.layers.iter().map(|l| l.attention().is_some()).collect();
    let kind = |&attends: &bool| if attends { "full_attention" } else { "linear_attention" };
    config["layer_types"] = attends.iter().map(kind).collect();
    let interval = attends.iter().take_while(|&&attends| !attends).count() + 1;
    if (1..).zip(&attends).all(|(number, &attends)| attends == (number % interval == 0)) {
        config["full_attention_interval"] = json!(interval);
    }

    let settings = config.as_object_mut().expect("a config is an object");
    let scaling = settings.remove("rope_scaling").filter(Value::is_object);
    let mut rope = scaling.unwrap_or_else(|| json!({ "rope_type": "default" }));
    let pairs = attention.rope.width / 2;
    rope["rope_theta"] = json!(settings.remove("rope_theta"));
    rope["partial_rotary_factor"] = json!(attention.rope.width as f64 / attention.head_size as f64);
    rope["mrope_section"] = json!([pairs.div_ceil(3), (pairs + 1) / 3, pairs / 3]);
    config["rope_parameters"] = rope;
}

fn add_windows(config: &mut Value, architecture: &Architecture, class: &Class) {
    let Some(window) = architecture.attentions().find_map(|attention| attention.window) else {
        return;
    };
    let kind = |attention: &Attention| match attention.window {
        Some(_) => "sliding_attention",
        None => "full_attention",
    };
    config["sliding_window"] = json!(window);
    if class.windows != Windows::Always {
        config["use_sliding_window"] = json!(true);
        config["layer_types"] = architecture.attentions().map(kind).collect();
    }
}

/// transformers has no MiniCPM, but its Granite is Llama with the same three multipliers.
fn add_multipliers(config: &mut Value, multipliers: Multipliers, attention: &Attention) {
    config["embedding_multiplier"] = json!(decimal(multipliers.embedding));
    config["residual_multiplier"] = json!(decimal(multipliers.residual));
    config["logits_scaling"] = json!(decimal(multipliers.logit_divisor));
    config["attention_multiplier"] = json!((attention.head_size as f64).sqrt().recip());
    // mlx-lm has no default for these.
    config["attention_bias"] = json!(false);
    config["mlp_bias"] = json!(false);
}

/// A token that the model lacks is null, since a class would otherwise put in an id of its own.
pub(super) fn add_token_ids(settings: &mut Value, vocabulary: &Vocabulary) {
    settings["bos_token_id"] = json!(vocabulary.bos);
    settings["eos_token_id"] = match &vocabulary.stops[..] {
        stops @ [_, _, ..] => json!(stops),
        stops => json!(stops.first()),
    };
}

pub(super) fn dtype(float: Float) -> &'static str {
    match float {
        Float::F16 => "float16",
        Float::Bf16 => "bfloat16",
        Float::F32 => "float32",
    }
}

/// Adds how the weights are stored.
pub(super) fn add_storage(config: &mut Value, model: &Model, layout: &Layout, form: ExportForm) {
    for key in ["dtype", "torch_dtype"] {
        config[key] = json!(dtype(layout.widest()));
    }
    if let Some((key, settings)) = &layout.declaration {
        config[*key] = settings.clone();
    }
    let implied = match (form, model.architecture()) {
        (ExportForm::Floats | ExportForm::Mlx, Ok(architecture)) => architecture.family.activations,
        _ => Activations::Token,
    };
    if model.activations != implied {
        config[ACTIVATIONS] = json!(model.activations.name());
    }
}
