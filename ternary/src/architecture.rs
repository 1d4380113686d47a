//! The decoder graphs that tritpack understands, and the tensors that each must have.

use std::collections::HashMap;

use crate::{Error, Result, Tensor, limits};

/// A graph, under the name that engines know it by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// Llama, and everything with its shape.
    Llama,
    /// Llama with three constant multipliers.
    MiniCpm,
    /// Llama with a norm on each query and key head.
    Qwen3,
    /// Qwen3 with experts in place of every feed-forward network.
    Qwen3Moe,
    /// Llama with a norm before each output projection.
    BitNet,
    /// BitNet with squared ReLU in place of SiLU.
    BitNetB158,
}

/// The rows of a head that rope rotates together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairing {
    /// Row `j` with row `j + size / 2`, as in transformers.
    Halves,
    /// Row `2j` with row `2j + 1`.
    Adjacent,
}

impl Family {
    /// The value of `general.architecture`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Llama => "llama",
            Self::MiniCpm => "minicpm",
            Self::Qwen3 => "qwen3",
            Self::Qwen3Moe => "qwen3moe",
            Self::BitNet => "bitnet",
            Self::BitNetB158 => "bitnet-b1.58",
        }
    }

    /// The family with this value of `general.architecture`.
    pub fn named(name: &str) -> Option<Self> {
        use Family::*;
        let name = if name == "bitnet-25" { BitNetB158.name() } else { name };
        [Llama, MiniCpm, Qwen3, Qwen3Moe, BitNet, BitNetB158].into_iter().find(|f| f.name() == name)
    }

    /// The pairing that engines assume in a GGUF of this family.
    pub fn gguf_pairing(self) -> Pairing {
        if matches!(self, Self::Llama | Self::MiniCpm) {
            Pairing::Adjacent
        } else {
            Pairing::Halves
        }
    }

    /// Whether there is a norm before the attention and feed-forward output projections.
    pub fn has_sub_norms(self) -> bool {
        matches!(self, Self::BitNet | Self::BitNetB158)
    }

    /// Whether there is a norm on each query and key head.
    pub fn has_head_norms(self) -> bool {
        matches!(self, Self::Qwen3 | Self::Qwen3Moe)
    }
}

/// How rope reaches past the length that the model was first trained on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RopeScaling {
    /// By no setting. A `rope_freqs` tensor may still divide the frequencies, as for Llama 3.
    None,
    /// Every frequency is divided by this.
    Linear(f32),
    /// YaRN with its usual ramp and magnitude.
    Yarn {
        /// What the lowest frequencies are divided by.
        factor: f32,
        /// The first training length.
        original_context: usize,
    },
    /// LongRoPE, whose two sets of divisors are tensors.
    Long {
        /// What the sines and cosines are multiplied by.
        magnitude: f32,
        /// The length above which the long divisors apply.
        original_context: usize,
    },
}

/// A mixture of experts, whose chosen weights are renormalized.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Experts {
    /// Experts in a layer.
    pub count: usize,
    /// Experts that a token goes through.
    pub used: usize,
}

/// MiniCPM's constants.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Multipliers {
    /// Multiplies the embedding.
    pub embedding: f32,
    /// Multiplies what each sub-layer adds to the residual stream.
    pub residual: f32,
    /// Divides the logits.
    pub logit_divisor: f32,
}

impl Multipliers {
    /// Those of every other family.
    pub const ONE: Self = Self { embedding: 1.0, residual: 1.0, logit_divisor: 1.0 };
}

/// A graph and its hyperparameters.
#[derive(Clone, Debug, PartialEq)]
pub struct Architecture {
    /// The graph.
    pub family: Family,
    /// Decoder blocks.
    pub layers: usize,
    /// The most tokens that the model takes.
    pub context: usize,
    /// The width of the residual stream.
    pub width: usize,
    /// The hidden width of a feed-forward network, or of an expert.
    pub feed_forward: usize,
    /// Query heads.
    pub heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// The size of a head, which need not be `width / heads`.
    pub head_size: usize,
    /// Rows in the embedding.
    pub vocabulary: usize,
    /// What RMS norms add to the mean square.
    pub norm_epsilon: f32,
    /// The base of rope's wavelengths.
    pub rope_base: f32,
    /// How rope is stretched.
    pub rope_scaling: RopeScaling,
    /// The experts, if there are any.
    pub experts: Option<Experts>,
    /// Constant factors.
    pub multipliers: Multipliers,
}

fn inconsistent(message: String) -> Error {
    let hint = "use the settings that were saved with these weights, or download both again";
    Error::refused("inconsistent", message, hint)
}

impl Architecture {
    /// Refuses values that describe no model.
    pub fn validate(self) -> Result<Self> {
        limits::LAYERS.check(self.layers as u64)?;
        limits::TOKENS.check(self.vocabulary as u64)?;
        limits::COLUMNS.check((self.heads as u64).saturating_mul(self.head_size as u64))?;
        let Multipliers { embedding, residual, logit_divisor } = self.multipliers;
        let (stretch, original_context) = match self.rope_scaling {
            RopeScaling::None => (1.0, 1),
            RopeScaling::Linear(factor) => (factor, 1),
            RopeScaling::Yarn { factor: value, original_context }
            | RopeScaling::Long { magnitude: value, original_context } => (value, original_context),
        };
        let positive = [
            ("the layer count", self.layers as f32),
            ("the context length", self.context.min(original_context) as f32),
            ("the width", self.width.min(self.feed_forward) as f32),
            ("the head count", self.heads.min(self.kv_heads) as f32),
            ("the head size", self.head_size as f32),
            ("the vocabulary size", self.vocabulary as f32),
            ("the norm's epsilon", self.norm_epsilon),
            ("the rope base", self.rope_base),
            ("the rope scaling factor", stretch),
            ("a MiniCPM multiplier", embedding * residual * logit_divisor),
        ];
        if let Some((name, value)) = positive.iter().find(|(_, v)| !(v.is_finite() && *v > 0.0)) {
            return Err(inconsistent(format!("{name} is {value}, but must be above zero")));
        }
        let Self { heads, kv_heads, head_size, .. } = self;
        if !heads.is_multiple_of(kv_heads) {
            return Err(inconsistent(format!("{heads} heads cannot share {kv_heads} KV heads")));
        }
        if !head_size.is_multiple_of(2) {
            return Err(inconsistent(format!("rope cannot pair the {head_size} rows of a head")));
        }
        if let Some(Experts { count, used }) =
            self.experts.filter(|e| !(1..=e.count).contains(&e.used))
        {
            return Err(inconsistent(format!("a token cannot use {used} of {count} experts")));
        }
        Ok(self)
    }

    /// The name and dimensions of each tensor of a block, without `blk.N.` and `.weight`.
    fn block_tensors(&self) -> Vec<(&'static str, Vec<usize>)> {
        let Self { width, feed_forward, head_size, .. } = *self;
        let (queries, keys) = (self.heads * head_size, self.kv_heads * head_size);
        let mut tensors = vec![
            ("attn_norm", vec![width]),
            ("attn_q", vec![queries, width]),
            ("attn_k", vec![keys, width]),
            ("attn_v", vec![keys, width]),
            ("attn_output", vec![width, queries]),
            ("ffn_norm", vec![width]),
        ];
        match self.experts {
            Some(Experts { count, .. }) => tensors.extend([
                ("ffn_gate_inp", vec![count, width]),
                ("ffn_gate_exps", vec![count, feed_forward, width]),
                ("ffn_up_exps", vec![count, feed_forward, width]),
                ("ffn_down_exps", vec![count, width, feed_forward]),
            ]),
            None => tensors.extend([
                ("ffn_gate", vec![feed_forward, width]),
                ("ffn_up", vec![feed_forward, width]),
                ("ffn_down", vec![width, feed_forward]),
            ]),
        }
        if self.family.has_head_norms() {
            tensors.extend([("attn_q_norm", vec![head_size]), ("attn_k_norm", vec![head_size])]);
        }
        if self.family.has_sub_norms() {
            tensors
                .extend([("attn_sub_norm", vec![queries]), ("ffn_sub_norm", vec![feed_forward])]);
        }
        tensors
    }

    /// The name and dimensions of every tensor that the graph needs, in the order of use.
    pub fn tensors(&self) -> Vec<(String, Vec<usize>)> {
        let mut tensors = vec![("token_embd".to_owned(), vec![self.vocabulary, self.width])];
        if let RopeScaling::Long { .. } = self.rope_scaling {
            let names = ["rope_factors_long", "rope_factors_short"];
            tensors.extend(names.map(|name| (name.to_owned(), vec![self.head_size / 2])));
        }
        for layer in 0..self.layers {
            let block = self.block_tensors().into_iter();
            tensors.extend(block.map(|(name, shape)| (format!("blk.{layer}.{name}"), shape)));
        }
        tensors.push(("output_norm".to_owned(), vec![self.width]));
        tensors.into_iter().map(|(name, shape)| (name + ".weight", shape)).collect()
    }

    /// Checks that `tensors` are just those that the graph uses, and gives the place of each in
    /// the order of use.
    pub fn arrange(&self, tensors: &[Tensor]) -> Result<Vec<usize>> {
        let mut places: HashMap<&str, usize> =
            tensors.iter().enumerate().map(|(place, t)| (t.name.as_str(), place)).collect();
        let optional = [
            ("rope_freqs.weight".to_owned(), vec![self.head_size / 2]),
            ("output.weight".to_owned(), vec![self.vocabulary, self.width]),
        ];
        let mut wanted = self.tensors();
        wanted.extend(optional.into_iter().filter(|(name, _)| places.contains_key(name.as_str())));
        let order = wanted.into_iter().map(|(name, dimensions)| {
            let Some(place) = places.remove(name.as_str()) else {
                let message = "the model's settings call for it, but it is missing";
                return Err(inconsistent(message.into()).in_tensor(&name));
            };
            let found = tensors[place].shape.dimensions();
            if found != dimensions {
                let message =
                    format!("its shape is {found:?}, but the settings say {dimensions:?}");
                return Err(inconsistent(message).in_tensor(&name));
            }
            Ok(place)
        });
        let order = order.collect::<Result<Vec<usize>>>()?;
        if let Some(&extra) = places.values().min() {
            let (family, layers) = (self.family.name(), self.layers);
            let message = format!("a `{family}` model of {layers} layers has no use for it");
            return Err(inconsistent(message).in_tensor(&tensors[extra].name));
        }
        Ok(order)
    }
}
