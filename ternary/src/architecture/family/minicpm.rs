//! MiniCPM: Llama's layers with three constant multipliers.

use serde_json::{Value, json};

use super::{Class, Family, MlxClass, OwnSettings, Windows, llama};
use crate::classes::Class::Honoured;
use crate::classes::KeyTable;
use crate::graph_keys::{KeyReader, KeyWriter};
use crate::json::{Node, decimal};
use crate::{Activations, Code, Hyperparameters, Multipliers, Nonlinearity, Pairing, Result, Slot};

const EMBEDDING_SCALE: &str = "embedding_scale";
const RESIDUAL_SCALE: &str = "residual_scale";
const LOGIT_SCALE: &str = "logit_scale";

const CLASS: Class = Class {
    stem: "MiniCPM",
    model_type: "minicpm",
    nonlinearity: Nonlinearity::Silu,
    norm_epsilon: 1e-6,
    rope_base: 1e4,
    rope_share: Some(1.0),
    context: 2048,
    head_size: None,
    tied: true,
    windows: Windows::Never,
    has_masters: false,
    decoder_types: &[],
    in_transformers: false,
    mlx: Some(MlxClass {
        ignores: &["rope_parameters", "head_dim"],
        rope_base: 1e6,
        tied: false,
        has_traditional_rope: true,
        is_packed: false,
    }),
};

/// transformers has no MiniCPM, but its Granite is Llama with the same three multipliers.
const GRANITE: Class = Class {
    stem: "Granite",
    model_type: "granite",
    tied: false,
    in_transformers: true,
    mlx: Some(MlxClass {
        ignores: &["rope_parameters", "head_dim"],
        rope_base: 1e4,
        tied: true,
        has_traditional_rope: false,
        is_packed: false,
    }),
    ..CLASS
};

pub(super) static MINICPM: Family = Family {
    name: "minicpm",
    aliases: &[],
    classes: &[GRANITE, CLASS],
    nonlinearity: Nonlinearity::Silu,
    gguf_pairing: Pairing::Adjacent,
    activations: Activations::Group128,
    feed_forward_norm: Slot::FeedForwardNorm,
    has_offset_norms: false,
    allows_rotation: false,
    own: OwnSettings {
        config_keys: CONFIG_KEYS,
        read_config,
        write_config,
        gguf_keys: &[EMBEDDING_SCALE, RESIDUAL_SCALE, LOGIT_SCALE],
        read_gguf,
        write_gguf,
    },
    layer: llama::layer,
};

#[rustfmt::skip]
const CONFIG_KEYS: KeyTable = KeyTable { refusal: Code::UnsupportedSetting, rows: &[(Honoured, &[
    "scale_emb", "scale_depth", "dim_model_base",
    "embedding_multiplier", "residual_multiplier", "logits_scaling", "attention_multiplier",
])]};

/// The first MiniCPM's multipliers, which a GGUF without any has, and the only ones that
/// ik_llama.cpp applies.
pub fn minicpm_multipliers(layers: usize, width: usize) -> Multipliers {
    let residual = (1.4 / (layers as f64).sqrt()) as f32;
    Multipliers { embedding: 12.0, residual, logit_divisor: width as f32 / 256.0 }
}

/// The scale of attention's scores. Granite can have another, which is not supported.
fn attention_multiplier(settings: &Hyperparameters) -> f64 {
    (settings.head_size as f64).sqrt().recip()
}

fn read_config(config: Node, class: &Class, settings: &mut Hyperparameters) -> Result<()> {
    let number = |key| config.at(key).get_or(1.0);
    let [embedding, residual, logit_divisor] = if class.stem == GRANITE.stem {
        if number("attention_multiplier")? as f32 != attention_multiplier(settings) as f32 {
            return Err(config.at("attention_multiplier").unsupported(Code::UnsupportedSetting));
        }
        [number("embedding_multiplier")?, number("residual_multiplier")?, number("logits_scaling")?]
    } else {
        [
            number("scale_emb")?,
            number("scale_depth")? / (settings.layers.len() as f64).sqrt(),
            settings.width as f64 / number("dim_model_base")?,
        ]
    }
    .map(|multiplier| multiplier as f32);
    settings.multipliers = Multipliers { embedding, residual, logit_divisor };
    Ok(())
}

fn write_config(settings: &Hyperparameters, config: &mut Value) {
    let Multipliers { embedding, residual, logit_divisor } = settings.multipliers;
    config["embedding_multiplier"] = json!(decimal(embedding));
    config["residual_multiplier"] = json!(decimal(residual));
    config["logits_scaling"] = json!(decimal(logit_divisor));
    config["attention_multiplier"] = json!(attention_multiplier(settings));
    // mlx-lm has no default for these.
    config["attention_bias"] = json!(false);
    config["mlp_bias"] = json!(false);
}

fn read_gguf(keys: KeyReader, settings: &mut Hyperparameters) -> Result<()> {
    let usual = minicpm_multipliers(settings.layers.len(), settings.width);
    settings.multipliers = Multipliers {
        embedding: keys.get(EMBEDDING_SCALE)?.unwrap_or(usual.embedding),
        residual: keys.get(RESIDUAL_SCALE)?.unwrap_or(usual.residual),
        logit_divisor: keys.get(LOGIT_SCALE)?.unwrap_or(usual.logit_divisor),
    };
    Ok(())
}

fn write_gguf(settings: &Hyperparameters, keys: &mut KeyWriter) {
    keys.real(EMBEDDING_SCALE, settings.multipliers.embedding);
    keys.real(RESIDUAL_SCALE, settings.multipliers.residual);
    keys.real(LOGIT_SCALE, settings.multipliers.logit_divisor);
}
