//! The families of models. One that is made of known parts is a file here and a row in
//! [`Family::ALL`].

mod bitnet;
mod class;
mod experts;
mod llama;
mod maple;
mod minicpm;
mod mistral;
mod qwen2;
mod qwen3;
mod qwen35;

use std::fmt;

pub use self::class::{Class, MlxClass, Windows};
pub use self::minicpm::minicpm_multipliers;
use super::{Hyperparameters, Layer, LayerParameters, Nonlinearity, Pairing, Slot};
use crate::classes::KeyTable;
use crate::graph_keys::{KeyReader, KeyWriter};
use crate::json::Node;
use crate::{Activations, Code, Result};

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
    /// The norm before a feed-forward part, which GGUF has two names for.
    pub feed_forward_norm: Slot,
    /// Whether its checkpoints keep the weights of most norms less one.
    pub has_offset_norms: bool,
    /// Whether engines apply a [`Hadamard`](super::Hadamard) rotation in its graph.
    pub allows_rotation: bool,
    /// The settings that it has beyond those of every family.
    pub own: OwnSettings,
    /// Makes the spec of a layer.
    pub(super) layer: fn(&Hyperparameters, &LayerParameters) -> Result<Layer>,
}

/// The keys that only one family has, and how they are read and written. Each reader completes
/// settings in which the keys of every family have been read.
pub struct OwnSettings {
    /// The keys of `config.json` that have another class in this family, or any.
    pub config_keys: KeyTable,
    /// Reads those keys.
    pub read_config: fn(Node, &Class, &mut Hyperparameters) -> Result<()>,
    /// Adds them to an export's config.
    pub write_config: fn(&Hyperparameters, &mut serde_json::Value),
    /// The keys of a GGUF that are honoured in this family alone.
    pub gguf_keys: &'static [&'static str],
    /// Reads those keys.
    pub read_gguf: fn(KeyReader, &mut Hyperparameters) -> Result<()>,
    /// Sets them.
    pub write_gguf: fn(&Hyperparameters, &mut KeyWriter),
}

impl OwnSettings {
    const NONE: Self = Self {
        config_keys: KeyTable { refusal: Code::UnsupportedSetting, rows: &[] },
        read_config: |_, _, _| Ok(()),
        write_config: |_, _| {},
        gguf_keys: &[],
        read_gguf: |_, _| Ok(()),
        write_gguf: |_, _| {},
    };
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
        &qwen35::QWEN35,
        &maple::MAPLE,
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
