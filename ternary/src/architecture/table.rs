//! The one table of tensors: for each, its GGUF name, its checkpoint names and its axes.
//!
//! All else follows from the axes. They give a tensor its shape, they say which rows move when
//! rope's pairs are reordered, and they say how ranks divide it.

use std::fmt;

use super::{FeedForward, Layer, Mixer};

/// What a dimension of a tensor counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Axis {
    /// The residual stream.
    Width,
    /// The tokens.
    Vocabulary,
    /// All query heads.
    Queries,
    /// All key heads.
    Keys,
    /// All value heads.
    Values,
    /// One query or key head.
    OneHead,
    /// The pairs that rope rotates in a head.
    RopePairs,
    /// What all query heads have gathered.
    Attended,
    /// The inside of a feed-forward network.
    Hidden,
    /// The experts.
    Experts,
}

impl Axis {
    /// Whether rope rotates along it, so that its order depends on the pairing.
    pub fn is_rotated(self) -> bool {
        match self {
            Self::Queries | Self::Keys | Self::OneHead => true,
            Self::Width | Self::Vocabulary | Self::Values | Self::RopePairs => false,
            Self::Attended | Self::Hidden | Self::Experts => false,
        }
    }
}

struct Row {
    slot: Slot,
    /// In a layer, this follows `blk.N.`.
    gguf: &'static str,
    axes: &'static [Axis],
    /// In a layer, these follow `model.layers.N.`. The first is the usual one.
    checkpoint: &'static [&'static str],
}

/// Declares [`Slot`] and its table together, so that no slot can lack its row.
macro_rules! table {
    ($($slot:ident: $gguf:literal, [$($axis:ident),+], [$($checkpoint:literal),*];)+) => {
        /// The part that a tensor plays, in a layer or around the layers.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Slot {
            $(#[doc = concat!("`", $gguf, "`")] $slot,)+
        }

        const TABLE: &[Row] = &[$(Row {
            slot: Slot::$slot,
            gguf: $gguf,
            axes: &[$(Axis::$axis),+],
            checkpoint: &[$($checkpoint),*],
        },)+];
    };
}

table! {
    Embedding: "token_embd.weight", [Vocabulary, Width], ["model.embed_tokens.weight"];
    OutputNorm: "output_norm.weight", [Width], ["model.norm.weight"];
    Head: "output.weight", [Vocabulary, Width], ["lm_head.weight"];
    // A checkpoint has these three as settings.
    RopeDivisors: "rope_freqs.weight", [RopePairs], [];
    LongDivisors: "rope_factors_long.weight", [RopePairs], [];
    ShortDivisors: "rope_factors_short.weight", [RopePairs], [];

    MixerNorm: "attn_norm.weight", [Width], ["input_layernorm.weight"];
    Query: "attn_q.weight", [Queries, Width], ["self_attn.q_proj.weight"];
    Key: "attn_k.weight", [Keys, Width], ["self_attn.k_proj.weight"];
    Value: "attn_v.weight", [Values, Width], ["self_attn.v_proj.weight"];
    QueryBias: "attn_q.bias", [Queries], ["self_attn.q_proj.bias"];
    KeyBias: "attn_k.bias", [Keys], ["self_attn.k_proj.bias"];
    ValueBias: "attn_v.bias", [Values], ["self_attn.v_proj.bias"];
    QueryNorm: "attn_q_norm.weight", [OneHead], ["self_attn.q_norm.weight"];
    KeyNorm: "attn_k_norm.weight", [OneHead], ["self_attn.k_norm.weight"];
    AttendedNorm: "attn_sub_norm.weight", [Attended],
        ["self_attn.attn_sub_norm.weight", "self_attn.inner_attn_ln.weight"];
    AttentionOutput: "attn_output.weight", [Width, Attended], ["self_attn.o_proj.weight"];

    FeedForwardNorm: "ffn_norm.weight", [Width], ["post_attention_layernorm.weight"];
    Gate: "ffn_gate.weight", [Hidden, Width], ["mlp.gate_proj.weight"];
    Up: "ffn_up.weight", [Hidden, Width], ["mlp.up_proj.weight"];
    HiddenNorm: "ffn_sub_norm.weight", [Hidden],
        ["mlp.ffn_sub_norm.weight", "mlp.ffn_layernorm.weight"];
    Down: "ffn_down.weight", [Width, Hidden], ["mlp.down_proj.weight"];

    // A checkpoint has each expert apart, with its number in place of `#`. MLX stacks them.
    Router: "ffn_gate_inp.weight", [Experts, Width], ["mlp.gate.weight"];
    ExpertGate: "ffn_gate_exps.weight", [Experts, Hidden, Width],
        ["mlp.experts.#.gate_proj.weight", "mlp.switch_mlp.gate_proj.weight"];
    ExpertUp: "ffn_up_exps.weight", [Experts, Hidden, Width],
        ["mlp.experts.#.up_proj.weight", "mlp.switch_mlp.up_proj.weight"];
    ExpertDown: "ffn_down_exps.weight", [Experts, Width, Hidden],
        ["mlp.experts.#.down_proj.weight", "mlp.switch_mlp.down_proj.weight"];
}

/// The tensors that a layer calls for. Files keep them in this order, so it must not change.
pub(super) fn slots(layer: &Layer) -> Vec<Slot> {
    use Slot::*;
    let mut slots = vec![MixerNorm];
    let mut extras = Vec::new();
    match &layer.mixer {
        Mixer::Attention(attention) => {
            slots.extend([Query, Key, Value, AttentionOutput]);
            if attention.biases {
                extras.extend([QueryBias, KeyBias, ValueBias]);
            }
            if attention.head_norms {
                extras.extend([QueryNorm, KeyNorm]);
            }
            if attention.sub_norm {
                extras.push(AttendedNorm);
            }
        }
    }
    slots.push(FeedForwardNorm);
    match &layer.feed_forward {
        FeedForward::Dense(network) => {
            slots.extend([Gate, Up, Down]);
            if network.sub_norm {
                extras.push(HiddenNorm);
            }
        }
        FeedForward::Experts(_) => slots.extend([Router, ExpertGate, ExpertUp, ExpertDown]),
    }
    [slots, extras].concat()
}

impl Slot {
    fn row(self) -> &'static Row {
        &TABLE[self as usize]
    }

    /// The part that the tensor with this GGUF name plays, in whatever layer.
    pub fn of_gguf_name(name: &str) -> Option<Self> {
        let (_, rest) = take_number(name, "blk.");
        TABLE.iter().find(|row| row.gguf == rest).map(|row| row.slot)
    }

    /// What its dimensions count, outermost first.
    pub fn axes(self) -> &'static [Axis] {
        self.row().axes
    }

    /// What the rows of a matrix count, in each expert if it has any, or the values of a vector.
    pub fn rows(self) -> Axis {
        let axes = self.axes();
        axes[axes.len().saturating_sub(2)]
    }

    /// The tensor that plays this part in a layer.
    pub fn in_layer(self, layer: usize) -> TensorId {
        TensorId { layer: Some(layer), slot: self }
    }
}

/// One tensor of a model. It displays as its GGUF name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TensorId {
    /// Its layer, unless it stands before or behind them all.
    pub layer: Option<usize>,
    /// Its part.
    pub slot: Slot,
}

const LAYERS: &str = "model.layers.";
const EXPERTS: &str = "mlp.experts.";

impl TensorId {
    /// A tensor that is in no layer.
    pub fn outer(slot: Slot) -> Self {
        Self { layer: None, slot }
    }

    /// The tensor that a checkpoint calls `name`, and which of its experts if that is just one.
    pub fn from_checkpoint(name: &str) -> Option<(Self, Option<usize>)> {
        let (layer, rest) = take_number(name, LAYERS);
        let (expert, rest) = take_number(rest, EXPERTS);
        let pattern = if expert.is_some() { format!("{EXPERTS}#.{rest}") } else { rest.into() };
        let row = TABLE.iter().find(|row| row.checkpoint.contains(&pattern.as_str()))?;
        Some((Self { layer, slot: row.slot }, expert))
    }

    /// Its usual name in a checkpoint, if it is a tensor there. Of experts, that of `expert`.
    pub fn checkpoint_name(self, expert: usize) -> Option<String> {
        let name = self.slot.row().checkpoint.first()?.replace('#', &expert.to_string());
        Some(match self.layer {
            Some(layer) => format!("{LAYERS}{layer}.{name}"),
            None => name,
        })
    }
}

/// Splits `prefix`, a number and a full stop off the front of `name`, if they are there.
fn take_number<'a>(name: &'a str, prefix: &str) -> (Option<usize>, &'a str) {
    let parts = name.strip_prefix(prefix).and_then(|rest| rest.split_once('.'));
    match parts.map(|(number, rest)| (number.parse(), rest)) {
        Some((Ok(number), rest)) => (Some(number), rest),
        _ => (None, name),
    }
}

impl fmt::Display for TensorId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(layer) = self.layer {
            write!(f, "blk.{layer}.")?;
        }
        f.write_str(self.slot.row().gguf)
    }
}
