//! Maple: clamped experts in every layer. Its sliding layers have rope, and its global ones none.
//!
//! A token sees `sliding_window` positions, itself included, as in its makers' MLX code and in
//! llama.cpp.

use super::{Class, Family, OwnSettings, Windows, experts};
use crate::classes::Class::{Harmless, Honoured, RefusedUnless};
use crate::classes::{KeyTable, Neutral};
use crate::graph_keys::names::{ROPE_WIDTH, WINDOW, WINDOW_PATTERN};
use crate::graph_keys::{KeyReader, KeyWriter};
use crate::json::Node;
use crate::{
    Activations, Attention, Code, Error, Experts, FeedForward, Hyperparameters, Layer,
    LayerParameters, Mixer, Nonlinearity, Pairing, Result, Rope, Slot, Value,
};

/// The limit on the products inside an expert, which Maple's code has and its config does not.
const CLAMP: f32 = 7.0;
const EXPERT_CLAMP: &str = "swiglu_clamp_exp";

pub(super) static MAPLE: Family = Family {
    name: "maple",
    aliases: &[],
    classes: &[Class {
        stem: "Maple",
        model_type: "maple",
        nonlinearity: Nonlinearity::Silu,
        norm_epsilon: 1e-6,
        rope_base: 1e4,
        rope_share: None,
        context: 131_072,
        head_size: None,
        tied: false,
        windows: Windows::Listed,
        has_masters: false,
        decoder_types: &[],
        in_transformers: false,
        mlx: None,
    }],
    nonlinearity: Nonlinearity::Silu,
    gguf_pairing: Pairing::Halves,
    activations: Activations::Group128,
    feed_forward_norm: Slot::FeedForwardNorm,
    has_offset_norms: false,
    allows_rotation: false,
    own: OwnSettings {
        config_keys: CONFIG_KEYS,
        read_config,
        gguf_keys: &[experts::COUNT, experts::USED, experts::HIDDEN, EXPERT_CLAMP, ROPE_WIDTH],
        read_gguf,
        write_gguf,
        // No framework has Maple, so it is never exported.
        ..OwnSettings::NONE
    },
    layer,
};

#[rustfmt::skip]
const CONFIG_KEYS: KeyTable = KeyTable { refusal: Code::UnsupportedSetting, rows: &[
    (Honoured, experts::CONFIG_KEYS),
    (Honoured, &["partial_rotary_factor"]),
    (RefusedUnless(Neutral::On), &["nope_on_global_attention", "use_qk_norm", "use_rmsnorm"]),
    (RefusedUnless(Neutral::Off), &[
        "num_shared_experts", "moe_router_enable_expert_bias", "preaffine",
    ]),
    (Harmless("Maple's own code does not read it"), &[
        "quantize", "moe_shared_expert_intermediate_size",
    ]),
    (Harmless("routers are always computed in F32"), &["router_dtype"]),
    (Harmless("only training reads it"), &["embedding_dropout", "output_dropout"]),
    (Harmless("it is of a part that is left out"), &["flash_head"]),
    (Harmless("it names the code of this class"), &["model_file"]),
]};

fn read_config(config: Node, _: &Class, settings: &mut Hyperparameters) -> Result<()> {
    settings.layers.iter_mut().for_each(|layer| layer.clamp = Some(CLAMP));
    experts::read_config(config, true, settings)
}

fn read_gguf(keys: KeyReader, settings: &mut Hyperparameters) -> Result<()> {
    // The pattern also says which layers have rope, so nothing may stand in for it.
    keys.require::<Vec<bool>>(WINDOW_PATTERN)?;
    let limits = keys.per_layer::<f32>(EXPERT_CLAMP, settings.layers.len())?;
    for (layer, limit) in settings.layers.iter_mut().zip(limits) {
        // llama.cpp takes a limit this small for none.
        layer.clamp = (limit > 1e-6).then_some(limit);
    }
    experts::read_gguf(keys, settings)
}

fn write_gguf(settings: &Hyperparameters, keys: &mut KeyWriter) {
    let layers = || settings.layers.iter();
    // The layers with rope are marked even if they see everything.
    if settings.window().is_none() {
        keys.count(WINDOW, settings.context);
        keys.list(WINDOW_PATTERN, layers().map(|layer| Value::Bool(layer.slides())));
    }
    keys.list(EXPERT_CLAMP, layers().map(|layer| Value::F32(layer.clamp.unwrap_or(0.0))));
    experts::write_gguf(settings, keys);
}

fn layer(model: &Hyperparameters, layer: &LayerParameters) -> Result<Layer> {
    let attention = Attention {
        heads: layer.heads,
        kv_heads: layer.kv_heads,
        head_size: model.head_size,
        rope: if layer.slides() { model.rope } else { Rope::NONE },
        window: layer.window,
        biases: false,
        head_norms: true,
        sub_norm: false,
        gated: false,
    };
    let experts = Experts {
        routing: layer.routing.ok_or_else(|| Error::inconsistent("a layer has no experts"))?,
        hidden: layer.hidden,
        nonlinearity: layer.clamp.map_or(Nonlinearity::Silu, Nonlinearity::ClampedSilu),
    };
    Ok(Layer { mixer: Mixer::Attention(attention), feed_forward: FeedForward::Experts(experts) })
}
