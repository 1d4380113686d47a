//! The hyperparameters in `config.json`.

use tritpack_ternary::{
    Family, Hyperparameters, LayerParameters, Multipliers, Pairing, Result, Rope, RopeScaling,
    Tensor, limits,
};

use super::{class, rope, windows};
use crate::json::Node;

/// What a config says of the function that its model computes.
pub(crate) struct Graph {
    pub(super) family: &'static Family,
    pub(super) settings: Hyperparameters,
    /// The tensors that the rope settings become.
    pub(super) rope_divisors: Vec<Tensor>,
}

impl Graph {
    /// Reads `config` as its class in transformers does.
    pub(super) fn read(config: Node) -> Result<Self> {
        let class = class::of(config)?;
        let family = class::family(class, config)?;
        let count = |key| config.at(key).require::<usize>();
        let width = count("hidden_size")?;
        let heads = count("num_attention_heads")?;
        let kv_heads = config.at("num_key_value_heads").get_or(heads)?;
        let layers = limits::LAYERS.check(count("num_hidden_layers")? as u64)?;
        let usual_head_size = class.head_size.unwrap_or(width / heads.max(1));
        let head_size = config.at("head_dim").get_or(usual_head_size)?;
        let mut settings = Hyperparameters {
            context: config.at("max_position_embeddings").get_or(class.context)?,
            width,
            vocabulary: count("vocab_size")?,
            head_size,
            norm_epsilon: config.at("rms_norm_eps").get_or(class.norm_epsilon)? as f32,
            rope: Rope {
                width: rope::width(config, family, class, head_size)?,
                pairing: Pairing::Halves,
                base: rope::base(config, class)?,
                scaling: RopeScaling::None,
                has_divisors: false,
            },
            multipliers: Multipliers::ONE,
            tied: class::ties_head(config)?,
            delta_net: None,
            layers: vec![LayerParameters::attention(heads, kv_heads); layers],
        };
        (family.own.read_config)(config, class, &mut settings)?;
        if !settings.has_experts() {
            let hidden = count("intermediate_size")?;
            settings.layers.iter_mut().for_each(|layer| layer.hidden = hidden);
        }
        windows::read(config, class.windows, &mut settings)?;

        // The scaling is computed from the other settings, so those must be sound first.
        settings.validate()?;
        let (scaling, rope_divisors) = rope::scaling(config, &settings)?;
        settings.rope.scaling = scaling;
        settings.rope.has_divisors = !settings.rope.is_long() && !rope_divisors.is_empty();
        Ok(Self { family, settings, rope_divisors })
    }
}
