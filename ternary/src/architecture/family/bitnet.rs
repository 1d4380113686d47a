//! BitNet: a norm before each output projection. Either class may have either nonlinearity, and
//! engines know the two as two graphs.

use super::{Class, Family, MlxClass, OwnSettings, Windows};
use crate::{
    Activations, Attention, FeedForward, Hyperparameters, Layer, LayerParameters, Mixer, Network,
    Nonlinearity, Pairing, Slot,
};

const CLASSES: &[Class] = &[
    Class {
        stem: "BitNet",
        model_type: "bitnet",
        nonlinearity: Nonlinearity::SquaredRelu,
        norm_epsilon: 1e-5,
        rope_base: 5e5,
        rope_share: Some(1.0),
        context: 2048,
        head_size: None,
        tied: false,
        windows: Windows::Never,
        has_masters: false,
        decoder_types: &[],
        in_transformers: true,
        mlx: Some(MlxClass {
            ignores: &["rope_parameters", "hidden_act"],
            rope_base: 1e4,
            tied: true,
            has_traditional_rope: true,
            is_packed: true,
        }),
    },
    // 1bitLLM's class is one capital letter away from the one above.
    Class {
        stem: "Bitnet",
        model_type: "llama",
        nonlinearity: Nonlinearity::Silu,
        norm_epsilon: 1e-6,
        rope_base: 1e4,
        rope_share: Some(1.0),
        context: 2048,
        head_size: None,
        tied: false,
        windows: Windows::Never,
        has_masters: true,
        decoder_types: &[],
        in_transformers: false,
        mlx: None,
    },
];

pub(super) static BITNET: Family = Family {
    name: "bitnet",
    aliases: &[],
    classes: CLASSES,
    nonlinearity: Nonlinearity::Silu,
    gguf_pairing: Pairing::Halves,
    activations: Activations::Token,
    feed_forward_norm: Slot::FeedForwardNorm,
    has_offset_norms: false,
    allows_rotation: false,
    own: OwnSettings::NONE,
    layer: |model, layer| Ok(gated_by(Nonlinearity::Silu, model, layer)),
};

pub(super) static BITNET_B158: Family = Family {
    name: "bitnet-b1.58",
    aliases: &["bitnet-25"],
    classes: CLASSES,
    nonlinearity: Nonlinearity::SquaredRelu,
    gguf_pairing: Pairing::Halves,
    activations: Activations::Token,
    feed_forward_norm: Slot::FeedForwardNorm,
    has_offset_norms: false,
    allows_rotation: false,
    own: OwnSettings::NONE,
    layer: |model, layer| Ok(gated_by(Nonlinearity::SquaredRelu, model, layer)),
};

fn gated_by(nonlinearity: Nonlinearity, model: &Hyperparameters, layer: &LayerParameters) -> Layer {
    let attention = Attention {
        heads: layer.heads,
        kv_heads: layer.kv_heads,
        head_size: model.head_size,
        rope: model.rope,
        window: layer.window,
        biases: false,
        head_norms: false,
        sub_norm: true,
        gated: false,
    };
    let network = Network { hidden: layer.hidden, nonlinearity, sub_norm: true };
    Layer { mixer: Mixer::Attention(attention), feed_forward: FeedForward::Dense(network) }
}
