//! From `config.json` and the Hub's tensor names to an [`Architecture`] and GGUF's names.

mod class;
mod names;
mod rope;

use serde_json::Value;
use tritpack_ternary::{Architecture, Experts, Family, Multipliers, Result, RopeScaling, Tensor};

use crate::json::Node;
pub(crate) use class::Class;
pub(crate) use names::{rename, unfuse_experts};

/// An architecture, with the tensors that its rope settings become.
pub(crate) struct Graph {
    pub(crate) architecture: Architecture,
    pub(crate) rope_factors: Vec<Tensor>,
}

/// Settings that change the function in a way that we do not compute, unless they are off.
const SWITCHES: [&str; 15] = [
    "attention_bias",
    "mlp_bias",
    "qkv_bias",
    "use_bias",
    "use_qk_norm",
    "layer_sharing",
    "use_sliding_window",
    "attention_chunk_size",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "clip_qkv",
    "sparse_config",
    "mlp_only_layers",
    "shared_expert_intermediate_size",
    "is_encoder_decoder",
];

/// Settings that we compute at one value only.
const FIXED: [(&str, f64); 4] = [
    ("partial_rotary_factor", 1.0),
    ("decoder_sparse_step", 1.0),
    ("weight_bits", 1.0),
    ("input_bits", 8.0),
];

impl Graph {
    pub(crate) fn read(config: Node) -> Result<Self> {
        let class = Class::of(config)?;
        refuse_other_functions(config)?;
        let activation = config.at("hidden_act");
        let name = activation.get_or(class.graphs[0].0)?;
        let name = if name == "swish" { "silu" } else { name };
        let graph = class.graphs.iter().find(|(known, _)| *known == name);
        let &(_, family) = graph.ok_or_else(|| activation.unsupported("unsupported_activation"))?;

        let count = |key| config.at(key).require::<usize>();
        let (width, heads) = (count("hidden_size")?, count("num_attention_heads")?);
        let layers = count("num_hidden_layers")?;
        let experts = (family == Family::Qwen3Moe).then(|| experts(config)).transpose()?;
        let mut architecture = Architecture {
            family,
            layers,
            context: config.at("max_position_embeddings").get_or(class.context)?,
            width,
            feed_forward: count(if experts.is_some() {
                "moe_intermediate_size"
            } else {
                "intermediate_size"
            })?,
            heads,
            kv_heads: config.at("num_key_value_heads").get_or(heads)?,
            head_size: config
                .at("head_dim")
                .get_or(class.head_size.unwrap_or(width / heads.max(1)))?,
            vocabulary: count("vocab_size")?,
            norm_epsilon: config.at("rms_norm_eps").get_or(class.norm_epsilon)? as f32,
            rope_base: rope::base(config).get_or(class.rope_base)? as f32,
            rope_scaling: RopeScaling::None,
            experts,
            multipliers: match family {
                Family::MiniCpm => multipliers(config, width, layers)?,
                _ => Multipliers::ONE,
            },
        }
        .validate()?;
        let rope_factors;
        (architecture.rope_scaling, rope_factors) = rope::scaling(config, &architecture)?;
        let architecture = architecture.validate()?;

        // Qwen keeps a window in its config while `use_sliding_window` is off.
        let window = config.at("sliding_window");
        if !family.has_head_norms()
            && window.get::<usize>()?.is_some_and(|w| w < architecture.context)
        {
            return Err(window.unsupported("unsupported_setting"));
        }
        Ok(Self { architecture, rope_factors })
    }
}

fn refuse_other_functions(config: Node) -> Result<()> {
    let is_on = |setting: &Node| match setting.value {
        Value::Null | Value::Bool(false) => false,
        Value::Array(items) => !items.is_empty(),
        value => value.as_f64() != Some(0.0),
    };
    let switches = SWITCHES.map(|key| config.at(key)).into_iter();
    let switches = switches.chain([config.at("quantization_config").at("use_rms_norm")]);
    let changed = FIXED.into_iter().filter_map(|(key, only)| {
        Some(config.at(key))
            .filter(|setting| setting.is_set() && setting.value.as_f64() != Some(only))
    });
    let layers = config.at("layer_types").items().filter(|kind| kind.value != "full_attention");
    let mut refused = switches.filter(is_on).chain(changed).chain(layers);
    refused.next().map_or(Ok(()), |setting| Err(setting.unsupported("unsupported_setting")))
}

fn experts(config: Node) -> Result<Experts> {
    let renormalizes = config.at("norm_topk_prob");
    if !renormalizes.get_or(false)? {
        return Err(renormalizes.unsupported("unsupported_setting"));
    }
    Ok(Experts {
        count: config.at("num_experts").or(config.at("num_local_experts")).require()?,
        used: config.at("num_experts_per_tok").require()?,
    })
}

fn multipliers(config: Node, width: usize, layers: usize) -> Result<Multipliers> {
    let number = |key| config.at(key).get_or(1.0);
    Ok(Multipliers {
        embedding: number("scale_emb")? as f32,
        residual: (number("scale_depth")? / (layers as f64).sqrt()) as f32,
        logit_divisor: (width as f64 / number("dim_model_base")?) as f32,
    })
}
