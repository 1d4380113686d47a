//! Hyperparameters under llama.cpp's keys, which start with the architecture's name.

use tritpack_ternary::{
    Architecture, Error, Experts, Family, FromValue, Metadata, Multipliers, Result, RopeScaling,
    Tensor, Value,
};

const NAME: &str = "general.architecture";

/// MiniCPM's multipliers where a file has none, and the only ones that ik_llama.cpp applies.
pub(crate) fn usual_multipliers(layers: usize, width: usize) -> Multipliers {
    let residual = (1.4 / (layers as f64).sqrt()) as f32;
    Multipliers { embedding: 12.0, residual, logit_divisor: width as f32 / 256.0 }
}

pub(crate) fn write(architecture: &Architecture, metadata: &mut Metadata) {
    let Architecture { family, feed_forward, head_size, .. } = *architecture;
    let count = |count: usize| Value::U32(count as u32);
    let text = |text: &str| Value::String(text.into());
    // Engines silently default several of these, and the defaults are wrong for many models.
    let mut values = vec![
        ("block_count", count(architecture.layers)),
        ("context_length", count(architecture.context)),
        ("embedding_length", count(architecture.width)),
        ("feed_forward_length", count(feed_forward)),
        ("vocab_size", count(architecture.vocabulary)),
        ("attention.head_count", count(architecture.heads)),
        ("attention.head_count_kv", count(architecture.kv_heads)),
        ("attention.key_length", count(head_size)),
        ("attention.value_length", count(head_size)),
        ("attention.layer_norm_rms_epsilon", Value::F32(architecture.norm_epsilon)),
        ("rope.dimension_count", count(head_size)),
        ("rope.freq_base", Value::F32(architecture.rope_base)),
    ];
    match architecture.rope_scaling {
        RopeScaling::None => {}
        RopeScaling::Linear(factor) => values.extend([
            ("rope.scaling.type", text("linear")),
            ("rope.scaling.factor", Value::F32(factor)),
        ]),
        RopeScaling::Yarn { factor, original_context } => values.extend([
            ("rope.scaling.type", text("yarn")),
            ("rope.scaling.factor", Value::F32(factor)),
            ("rope.scaling.original_context_length", count(original_context)),
        ]),
        RopeScaling::Long { magnitude, original_context } => values.extend([
            ("rope.scaling.type", text("longrope")),
            ("rope.scaling.attn_factor", Value::F32(magnitude)),
            ("rope.scaling.original_context_length", count(original_context)),
        ]),
    }
    if let Some(experts) = architecture.experts {
        values.extend([
            ("expert_count", count(experts.count)),
            ("expert_used_count", count(experts.used)),
            ("expert_feed_forward_length", count(feed_forward)),
        ]);
    }
    if family == Family::MiniCpm {
        let Multipliers { embedding, residual, logit_divisor } = architecture.multipliers;
        values.extend([
            ("embedding_scale", Value::F32(embedding)),
            ("residual_scale", Value::F32(residual)),
            ("logit_scale", Value::F32(logit_divisor)),
        ]);
    }
    metadata.set_text(NAME, family.name());
    for (key, value) in values {
        metadata.set(format!("{}.{key}", family.name()), value);
    }
}

/// A copy of a GGUF's metadata. A `bitnet` that is marked as squared ReLU gets the name of that
/// graph, since engines ignore the mark and would run it with SiLU.
pub(crate) fn carry(source: &Metadata, architecture: Option<&Architecture>) -> Metadata {
    let (old, new) = (Family::BitNet.name(), Family::BitNetB158.name());
    if architecture.is_none_or(|architecture| architecture.family != Family::BitNetB158)
        || source.value(NAME).and_then(Value::as_str) != Some(old)
    {
        return source.clone();
    }
    let mut renamed = Metadata::default();
    for (key, value) in source.iter() {
        match key.split_once('.') {
            Some((prefix, rest)) if prefix == old => {
                renamed.set(format!("{new}.{rest}"), value.clone())
            }
            _ => renamed.set(key, value.clone()),
        };
    }
    renamed.set_text(NAME, new);
    renamed
}

/// The family that a file names, even if the rest of it is not understood.
pub(crate) fn named_family(metadata: &Metadata) -> Option<Family> {
    Family::named(metadata.value(NAME)?.as_str()?)
}

/// The keys of one architecture.
struct Keys<'a> {
    metadata: &'a Metadata,
    prefix: &'a str,
}

impl<'a> Keys<'a> {
    fn get<T: FromValue<'a>>(&self, key: &str) -> Result<Option<T>> {
        self.metadata.get(&format!("{}.{key}", self.prefix))
    }

    fn require<T: FromValue<'a>>(&self, key: &str) -> Result<T> {
        self.metadata.require(&format!("{}.{key}", self.prefix))
    }

    fn unsupported(&self, key: &str, value: impl std::fmt::Display) -> Error {
        let message = format!("`{}.{key}` is {value}, which is not supported", self.prefix);
        Error::unsupported("unsupported_setting", message)
    }

    /// Refuses a setting that is there and is not the one that our graphs compute.
    fn expect<T>(&self, key: &str, expected: T) -> Result<()>
    where
        T: FromValue<'a> + PartialEq + std::fmt::Display,
    {
        match self.get::<T>(key)? {
            Some(found) if found != expected => Err(self.unsupported(key, found)),
            _ => Ok(()),
        }
    }

    fn family(&self) -> Result<Family> {
        let family = Family::named(self.prefix).ok_or_else(|| {
            let message = format!("the architecture `{:.100}` is not supported", self.prefix);
            Error::unsupported("unknown_architecture", message)
        })?;
        match (family, self.get::<&str>("hidden_activation")?) {
            (_, None) => Ok(family),
            (Family::BitNet | Family::BitNetB158, Some("relu2" | "relu_sqr" | "relu_squared")) => {
                Ok(Family::BitNetB158)
            }
            (_, Some("silu" | "swish" | "swiglu")) if family != Family::BitNetB158 => Ok(family),
            (_, Some(other)) => Err(self.unsupported("hidden_activation", other)),
        }
    }

    fn rope_scaling(&self, context: usize, has_long_factors: bool) -> Result<RopeScaling> {
        let original_context = self.get("rope.scaling.original_context_length")?.unwrap_or(context);
        let kind = self.get::<&str>("rope.scaling.type")?;
        if kind == Some("longrope") || (kind.is_none() && has_long_factors) {
            let magnitude = self.get("rope.scaling.attn_factor")?.unwrap_or(1.0);
            return Ok(RopeScaling::Long { magnitude, original_context });
        }
        self.expect("rope.scaling.attn_factor", 1.0_f32)?;
        let factor = self.get::<f32>("rope.scaling.factor")?.or(self.get("rope.scale_linear")?);
        match (kind, factor.filter(|&factor| factor != 0.0).unwrap_or(1.0)) {
            (Some("none"), _) | (None | Some("linear"), 1.0) => Ok(RopeScaling::None),
            (None | Some("linear"), factor) => Ok(RopeScaling::Linear(factor)),
            (Some("yarn"), factor) => Ok(RopeScaling::Yarn { factor, original_context }),
            (Some(other), _) => Err(self.unsupported("rope.scaling.type", other)),
        }
    }

    fn multipliers(&self, usual: Multipliers) -> Result<Multipliers> {
        Ok(Multipliers {
            embedding: self.get("embedding_scale")?.unwrap_or(usual.embedding),
            residual: self.get("residual_scale")?.unwrap_or(usual.residual),
            logit_divisor: self.get("logit_scale")?.unwrap_or(usual.logit_divisor),
        })
    }
}

/// The architecture that `metadata` describes, once `tensors` have been checked against it.
pub(crate) fn read(metadata: &Metadata, tensors: &[Tensor]) -> Result<Architecture> {
    let keys = Keys { metadata, prefix: metadata.require(NAME)? };
    let family = keys.family()?;
    let tensor = |name: &str| tensors.iter().find(|tensor| tensor.name == name);
    let (layers, context) = (keys.require("block_count")?, keys.require("context_length")?);
    let width: usize = keys.require("embedding_length")?;
    let heads: usize = keys.require("attention.head_count")?;
    let head_size = keys.get("attention.key_length")?.unwrap_or(width / heads.max(1));
    keys.expect("attention.value_length", head_size)?;
    keys.expect("rope.dimension_count", head_size)?;
    keys.expect("attention.causal", true)?;
    let mut feed_forward = keys.require("feed_forward_length");
    let mut experts = None;
    if family == Family::Qwen3Moe {
        let (count, used) = (keys.require("expert_count")?, keys.require("expert_used_count")?);
        experts = Some(Experts { count, used });
        feed_forward = keys.require("expert_feed_forward_length");
    }
    let embedding_rows = tensor("token_embd.weight").map_or(1, |tensor| tensor.shape.rows());
    let architecture = Architecture {
        family,
        layers,
        context,
        width,
        feed_forward: feed_forward?,
        heads,
        kv_heads: keys.get("attention.head_count_kv")?.unwrap_or(heads),
        head_size,
        vocabulary: keys.get("vocab_size")?.unwrap_or(embedding_rows),
        norm_epsilon: keys.require("attention.layer_norm_rms_epsilon")?,
        rope_base: keys.get("rope.freq_base")?.unwrap_or(10_000.0),
        rope_scaling: keys.rope_scaling(context, tensor("rope_factors_long.weight").is_some())?,
        experts,
        multipliers: match family {
            Family::MiniCpm => keys.multipliers(usual_multipliers(layers, width))?,
            _ => Multipliers::ONE,
        },
    };
    let architecture = architecture.validate()?;
    architecture.arrange(tensors)?;
    Ok(architecture)
}
