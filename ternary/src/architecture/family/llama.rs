//! Llama, and everything with its shape.

use super::{Class, Family, MlxClass, OwnSettings, Windows};
use crate::{
    Activations, Attention, FeedForward, Hyperparameters, Layer, LayerParameters, Mixer, Network,
    Nonlinearity, Pairing, Result, Slot,
};

const CLASS: Class = Class {
    stem: "Llama",
    model_type: "llama",
    nonlinearity: Nonlinearity::Silu,
    norm_epsilon: 1e-6,
    rope_base: 1e4,
    rope_share: Some(1.0),
    context: 2048,
    head_size: None,
    tied: false,
    windows: Windows::Never,
    has_masters: false,
    decoder_types: &[],
    in_transformers: true,
    mlx: Some(MlxClass {
        ignores: &["rope_parameters"],
        rope_base: 1e4,
        tied: true,
        has_traditional_rope: true,
        is_packed: false,
    }),
};

pub(super) static LLAMA: Family = Family {
    name: "llama",
    aliases: &[],
    classes: &[
        CLASS,
        Class { stem: "LLaMA", ..CLASS },
        Class {
            stem: "MobileLLM",
            model_type: "mobilellm",
            in_transformers: false,
            mlx: None,
            ..CLASS
        },
    ],
    nonlinearity: Nonlinearity::Silu,
    gguf_pairing: Pairing::Adjacent,
    activations: Activations::Group128,
    feed_forward_norm: Slot::FeedForwardNorm,
    has_offset_norms: false,
    allows_rotation: true,
    own: OwnSettings::NONE,
    layer,
};

pub(super) fn layer(model: &Hyperparameters, layer: &LayerParameters) -> Result<Layer> {
    let attention = Attention {
        heads: layer.heads,
        kv_heads: layer.kv_heads,
        head_size: model.head_size,
        rope: model.rope,
        window: layer.window,
        biases: false,
        head_norms: false,
        sub_norm: false,
        gated: false,
    };
    let network =
        Network { hidden: layer.hidden, nonlinearity: Nonlinearity::Silu, sub_norm: false };
    Ok(Layer { mixer: Mixer::Attention(attention), feed_forward: FeedForward::Dense(network) })
}
