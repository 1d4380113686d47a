//! The families of models. One that is made of known parts is a file here and a row in
//! [`Family::ALL`].

mod bitnet;
mod llama;
mod minicpm;
mod mistral;
mod qwen2;
mod qwen3;

use std::fmt;

use super::{Hyperparameters, Layer, LayerParameters, Nonlinearity, Pairing};
use crate::{Activations, Result};

/// A function from settings to layers, with the names that files know it by.
pub struct Family {
    /// The value of `general.architecture`.
    pub name: &'static str,
    /// Other values that mean the same.
    pub aliases: &'static [&'static str],
    /// The classes whose checkpoints are of this family.
    pub classes: &'static [Class],
    /// What a file must mean if it names a nonlinearity.
    pub nonlinearity: Nonlinearity,
    /// The pairing that engines assume in a GGUF.
    pub gguf_pairing: Pairing,
    /// How activations are rounded, unless the file says that the model was trained otherwise.
    pub activations: Activations,
    /// Whether the settings have experts.
    pub has_experts: bool,
    /// Whether the settings have [`Multipliers`](super::Multipliers).
    pub has_multipliers: bool,
    /// Makes the spec of a layer.
    pub(super) layer: fn(&Hyperparameters, &LayerParameters) -> Result<Layer>,
}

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
}

impl Family {
    /// Every family. Where two share a name or a `model_type`, the first is what it means.
    pub const ALL: &'static [&'static Self] = &[
        &llama::LLAMA,
        &mistral::MISTRAL,
        &minicpm::MINICPM,
        &qwen2::QWEN2,
        &qwen3::QWEN3,
        &qwen3::QWEN3_MOE,
        &bitnet::BITNET_B158,
        &bitnet::BITNET,
    ];

    /// The family with this value of `general.architecture`.
    pub fn named(name: &str) -> Option<&'static Self> {
        Self::ALL.iter().copied().find(|f| f.name == name || f.aliases.contains(&name))
    }
}

/// Families with one name make the same layers.
impl PartialEq for Family {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl fmt::Debug for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}
