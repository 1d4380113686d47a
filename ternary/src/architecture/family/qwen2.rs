//! Qwen2 and Qwen2.5: biases on the queries, keys and values.

use super::{Class, Family, MlxClass, OwnSettings, Windows};
use crate::{
    Activations, Attention, FeedForward, Hyperparameters, Layer, LayerParameters, Mixer, Network,
    Nonlinearity, Pairing, Result, Slot,
};

pub(super) static QWEN2: Family = Family {
    name: "qwen2",
    aliases: &[],
    classes: &[Class {
        stem: "Qwen2",
        model_type: "qwen2",
        nonlinearity: Nonlinearity::Silu,
        norm_epsilon: 1e-6,
        rope_base: 1e4,
        rope_share: Some(1.0),
        context: 32768,
        head_size: None,
        tied: false,
        windows: Windows::OnRequestByLayer,
        has_masters: false,
        decoder_types: &[],
        in_transformers: true,
        mlx: Some(MlxClass {
            ignores: &["rope_parameters", "head_dim", "use_sliding_window"],
            rope_base: 1e6,
            tied: true,
            has_traditional_rope: true,
            is_packed: false,
        }),
    }],
    nonlinearity: Nonlinearity::Silu,
    gguf_pairing: Pairing::Halves,
    activations: Activations::Group128,
    feed_forward_norm: Slot::FeedForwardNorm,
    has_offset_norms: false,
    allows_rotation: false,
    own: OwnSettings::NONE,
    layer,
};

fn layer(model: &Hyperparameters, layer: &LayerParameters) -> Result<Layer> {
    let attention = Attention {
        heads: layer.heads,
        kv_heads: layer.kv_heads,
        head_size: model.head_size,
        rope: model.rope,
        window: layer.window,
        biases: true,
        head_norms: false,
        sub_norm: false,
        gated: false,
    };
    let network =
        Network { hidden: layer.hidden, nonlinearity: Nonlinearity::Silu, sub_norm: false };
    Ok(Layer { mixer: Mixer::Attention(attention), feed_forward: FeedForward::Dense(network) })
}
