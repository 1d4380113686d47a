//! Qwen3: a norm on each query and key head, and in its larger models experts in every layer.

use super::{Class, Family, MlxClass, OwnSettings, Windows, experts};
use crate::classes::Class::Honoured;
use crate::classes::KeyTable;
use crate::{
    Activations, Attention, Code, Error, Experts, FeedForward, Hyperparameters, Layer,
    LayerParameters, Mixer, Network, Nonlinearity, Pairing, Result, Slot,
};

pub(super) static QWEN3: Family = Family {
    name: "qwen3",
    aliases: &[],
    classes: &[Class {
        stem: "Qwen3",
        model_type: "qwen3",
        nonlinearity: Nonlinearity::Silu,
        norm_epsilon: 1e-6,
        rope_base: 1e4,
        rope_share: Some(1.0),
        context: 32768,
        head_size: Some(128),
        tied: false,
        windows: Windows::OnRequestByLayer,
        has_masters: false,
        decoder_types: &[],
        in_transformers: true,
        mlx: Some(MlxClass {
            ignores: &["use_sliding_window"],
            rope_base: 1e4,
            tied: false,
            has_traditional_rope: false,
            is_packed: false,
        }),
    }],
    nonlinearity: Nonlinearity::Silu,
    gguf_pairing: Pairing::Halves,
    activations: Activations::Group128,
    feed_forward_norm: Slot::FeedForwardNorm,
    has_offset_norms: false,
    allows_rotation: true,
    own: OwnSettings::NONE,
    layer: dense_layer,
};

pub(super) static QWEN3_MOE: Family = Family {
    name: "qwen3moe",
    aliases: &[],
    classes: &[Class {
        stem: "Qwen3Moe",
        model_type: "qwen3_moe",
        nonlinearity: Nonlinearity::Silu,
        norm_epsilon: 1e-6,
        rope_base: 1e4,
        rope_share: Some(1.0),
        context: 32768,
        head_size: None,
        tied: false,
        windows: Windows::OnRequest,
        has_masters: false,
        decoder_types: &[],
        in_transformers: true,
        mlx: Some(MlxClass {
            ignores: &["rope_parameters", "rope_scaling", "use_sliding_window"],
            rope_base: 1e4,
            tied: false,
            has_traditional_rope: false,
            is_packed: false,
        }),
    }],
    nonlinearity: Nonlinearity::Silu,
    gguf_pairing: Pairing::Halves,
    activations: Activations::Group128,
    feed_forward_norm: Slot::FeedForwardNorm,
    has_offset_norms: false,
    allows_rotation: true,
    own: OwnSettings {
        config_keys: KeyTable {
            refusal: Code::UnsupportedSetting,
            rows: &[(Honoured, experts::CONFIG_KEYS)],
        },
        read_config: |config, _, settings| experts::read_config(config, false, settings),
        write_config: experts::write_config,
        gguf_keys: &[experts::COUNT, experts::USED, experts::HIDDEN],
        read_gguf: experts::read_gguf,
        write_gguf: experts::write_gguf,
    },
    layer: layer_of_experts,
};

fn mixer(model: &Hyperparameters, layer: &LayerParameters) -> Mixer {
    Mixer::Attention(Attention {
        heads: layer.heads,
        kv_heads: layer.kv_heads,
        head_size: model.head_size,
        rope: model.rope,
        window: layer.window,
        biases: false,
        head_norms: true,
        sub_norm: false,
        gated: false,
    })
}

fn dense_layer(model: &Hyperparameters, layer: &LayerParameters) -> Result<Layer> {
    let network =
        Network { hidden: layer.hidden, nonlinearity: Nonlinearity::Silu, sub_norm: false };
    Ok(Layer { mixer: mixer(model, layer), feed_forward: FeedForward::Dense(network) })
}

fn layer_of_experts(model: &Hyperparameters, layer: &LayerParameters) -> Result<Layer> {
    let routing = layer.routing.ok_or_else(|| Error::inconsistent("a layer has no experts"))?;
    let experts = Experts { routing, hidden: layer.hidden, nonlinearity: Nonlinearity::Silu };
    Ok(Layer { mixer: mixer(model, layer), feed_forward: FeedForward::Experts(experts) })
}
