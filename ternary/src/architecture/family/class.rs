//! The classes that checkpoints name, and what their loaders do with a config.

use crate::Nonlinearity;

/// A class of transformers or of a repository's own code, with the defaults of its config.
pub struct Class {
    /// Its name in `architectures`, without `ForCausalLM`.
    pub stem: &'static str,
    /// The `model_type` that goes with it.
    pub model_type: &'static str,
    /// The default of `hidden_act`.
    pub nonlinearity: Nonlinearity,
    /// The default of `rms_norm_eps`.
    pub norm_epsilon: f64,
    /// The default of `rope_theta`.
    pub rope_base: f64,
    /// The default of `partial_rotary_factor`, unless programs disagree on it.
    pub rope_share: Option<f64>,
    /// The default of `max_position_embeddings`.
    pub context: usize,
    /// The default of `head_dim`, unless that is the width over the heads.
    pub head_size: Option<usize>,
    /// The default of `tie_word_embeddings`.
    pub tied: bool,
    /// Which layers `sliding_window` applies to.
    pub windows: Windows,
    /// Whether its layers always quantize their weights as they run.
    pub has_masters: bool,
    /// The values of `model_type` that its `text_config` may have, if it keeps the decoder's
    /// settings there.
    pub decoder_types: &'static [&'static str],
    /// Whether transformers has it. Otherwise it exists only as a repository's own code.
    pub in_transformers: bool,
    /// What mlx-lm makes of its `model_type`, if it has that.
    pub mlx: Option<MlxClass>,
}

/// Where a model of mlx-lm 0.32 reads a config otherwise than the class of transformers does.
#[derive(Clone, Copy)]
pub struct MlxClass {
    /// The keys that it passes over.
    pub ignores: &'static [&'static str],
    /// Its default of `rope_theta`.
    pub rope_base: f64,
    /// Its default of `tie_word_embeddings`.
    pub tied: bool,
    /// Whether it reads `rope_traditional`, with which rope pairs neighbouring rows.
    pub has_traditional_rope: bool,
    /// Whether its projections are always packed trits times a `weight_scale`.
    pub is_packed: bool,
}

/// The layers that a class gives a sliding window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Windows {
    /// None.
    Never,
    /// All, unless `sliding_window` is null.
    Always,
    /// All, if `use_sliding_window` is set.
    OnRequest,
    /// If `use_sliding_window` is set, those that `layer_types` or `max_window_layers` pick.
    OnRequestByLayer,
    /// Those that `layer_types` picks.
    Listed,
}
