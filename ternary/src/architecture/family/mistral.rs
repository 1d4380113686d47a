//! Mistral: Llama with a sliding window in every layer. GGUF has no name of its own for it.

use super::{Class, Family, MlxClass, OwnSettings, Windows, llama};
use crate::Nonlinearity;

pub(super) static MISTRAL: Family = Family {
    classes: &[Class {
        stem: "Mistral",
        model_type: "mistral",
        nonlinearity: Nonlinearity::Silu,
        norm_epsilon: 1e-6,
        rope_base: 1e4,
        rope_share: Some(1.0),
        context: 131_072,
        head_size: None,
        tied: false,
        windows: Windows::Always,
        has_masters: false,
        decoder_types: &[],
        in_transformers: true,
        mlx: Some(MlxClass {
            ignores: &["rope_parameters", "sliding_window"],
            rope_base: 1e4,
            tied: true,
            has_traditional_rope: true,
            is_packed: false,
        }),
    }],
    own: OwnSettings::NONE,
    ..llama::LLAMA
};
