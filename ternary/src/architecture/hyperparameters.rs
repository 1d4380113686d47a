//! A model's settings in the one form that `config.json` and a GGUF's keys both come to.

use super::{DeltaNet, Rope, RopeScaling};
use crate::{Code, Error, Result, limits};

/// The settings that a [`Family`](super::Family) makes its layers from.
#[derive(Clone, Debug, PartialEq)]
pub struct Hyperparameters {
    /// The most tokens that the model takes.
    pub context: usize,
    /// The width of the residual stream.
    pub width: usize,
    /// Rows in the embedding.
    pub vocabulary: usize,
    /// The size of an attention head.
    pub head_size: usize,
    /// What RMS norms add to the mean square.
    pub norm_epsilon: f32,
    /// How queries and keys are rotated.
    pub rope: Rope,
    /// Constant factors.
    pub multipliers: Multipliers,
    /// Whether the embedding also serves as the head.
    pub tied: bool,
    /// The mixer of the recurrent layers, in a family that has them.
    pub delta_net: Option<DeltaNet>,
    /// The settings that a file may give for each layer apart.
    pub layers: Vec<LayerParameters>,
}

/// The settings of one layer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LayerParameters {
    /// What the file says of its mixer.
    pub kind: LayerKind,
    /// Query heads.
    pub heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// The hidden width of the feed-forward network, or of each expert.
    pub hidden: usize,
    /// The most tokens that one sees, if that is fewer than the context.
    pub window: Option<usize>,
    /// The experts, in a family that has them.
    pub routing: Option<Routing>,
    /// The limit on the products inside an expert, in a family that has one.
    pub clamp: Option<f32>,
}

/// The kinds of layer that files tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LayerKind {
    /// Attention over the whole text.
    Full,
    /// Attention over a window, even if that is as long as the context.
    Sliding,
    /// A delta-net.
    Recurrent,
}

impl LayerKind {
    /// The kinds of `layers` layers, of which the last in each `interval` has attention and the
    /// others are recurrent.
    pub fn hybrid(layers: usize, interval: usize) -> Vec<Self> {
        let kind = |number: usize| {
            if number.is_multiple_of(interval) { Self::Full } else { Self::Recurrent }
        };
        (1..=layers).map(kind).collect()
    }
}

/// How tokens are sent to experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Routing {
    /// Experts in the layer.
    pub count: usize,
    /// Experts that a token goes through.
    pub used: usize,
}

/// Constant factors around the layers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Multipliers {
    /// Multiplies the embedding.
    pub embedding: f32,
    /// Multiplies what each part of a layer adds to the residual stream.
    pub residual: f32,
    /// Divides the logits.
    pub logit_divisor: f32,
}

impl Multipliers {
    /// Those of a family that has none.
    pub const ONE: Self = Self { embedding: 1.0, residual: 1.0, logit_divisor: 1.0 };
}

fn check_positive(settings: &[(&str, f32)]) -> Result<()> {
    match settings.iter().find(|(_, value)| !(value.is_finite() && *value > 0.0)) {
        Some((name, value)) => {
            Err(Error::inconsistent(format!("{name} is {value}, but must be above zero")))
        }
        None => Ok(()),
    }
}

impl Hyperparameters {
    /// Whether the layers have experts.
    pub fn has_experts(&self) -> bool {
        self.layers.iter().any(|layer| layer.routing.is_some())
    }

    /// The interval at which [`LayerKind::hybrid`] gives these layers, if one does. Without
    /// recurrent layers it is 1.
    pub fn attention_interval(&self) -> Option<usize> {
        let recurrent = || self.layers.iter().map(|layer| layer.kind == LayerKind::Recurrent);
        let interval = recurrent().take_while(|&is_recurrent| is_recurrent).count() + 1;
        let regular = LayerKind::hybrid(self.layers.len(), interval).into_iter();
        regular.map(|kind| kind == LayerKind::Recurrent).eq(recurrent()).then_some(interval)
    }

    /// The window of the first layer that has one.
    pub fn window(&self) -> Option<usize> {
        self.layers.iter().find_map(|layer| layer.window)
    }

    /// Refuses values that describe no model.
    pub fn validate(&self) -> Result<()> {
        limits::LAYERS.check(self.layers.len() as u64)?;
        limits::TOKENS.check(self.vocabulary as u64)?;
        self.layers.iter().try_for_each(|layer| layer.validate(self.head_size))?;
        let Multipliers { embedding, residual, logit_divisor } = self.multipliers;
        let (stretch, original_context) = match self.rope.scaling {
            RopeScaling::None => (1.0, 1),
            RopeScaling::Linear(factor) => (factor, 1),
            RopeScaling::Yarn { factor, original_context } => (factor, original_context),
            RopeScaling::Long { magnitude, original_context } => (magnitude, original_context),
        };
        check_positive(&[
            ("the layer count", self.layers.len() as f32),
            ("the context length", self.context.min(original_context) as f32),
            ("the width", self.width as f32),
            ("the head size", self.head_size as f32),
            ("the vocabulary size", self.vocabulary as f32),
            ("the norm's epsilon", self.norm_epsilon),
            ("the rope base", self.rope.base),
            ("the rope scaling factor", stretch),
            ("a multiplier", embedding * residual * logit_divisor),
        ])?;
        if !self.rope.width.is_multiple_of(2) || self.rope.width > self.head_size {
            let Self { rope, head_size, .. } = self;
            let message = format!("rope cannot pair {} of a head's {head_size} rows", rope.width);
            return Err(Error::inconsistent(message));
        }
        self.delta_net.as_ref().map_or(Ok(()), |net| self.validate_delta_net(net))
    }

    fn validate_delta_net(&self, net: &DeltaNet) -> Result<()> {
        let DeltaNet { key_heads, value_heads, key_size, value_size, taps, .. } = *net;
        check_positive(&[
            ("the delta-net's head count", key_heads.min(value_heads) as f32),
            ("the delta-net's head size", key_size.min(value_size) as f32),
            ("the delta-net's convolution width", taps as f32),
        ])?;
        let largest_head = key_size.max(value_size) as u64;
        limits::COLUMNS.check((value_heads as u64).saturating_mul(largest_head))?;
        limits::DELTA_HEAD.check(largest_head)?;
        if !value_heads.is_multiple_of(key_heads) {
            let message = format!("{value_heads} value heads cannot share {key_heads} key heads");
            return Err(Error::inconsistent(message));
        }
        // A GGUF describes both kinds of layer, and a model without one could not be read back.
        let count = self.layers.iter().filter(|layer| layer.kind == LayerKind::Recurrent).count();
        if count == 0 || count == self.layers.len() {
            let message = "a hybrid model whose layers are all of one kind is not supported";
            return Err(Error::unsupported(Code::UnsupportedSetting, message));
        }
        Ok(())
    }
}

impl LayerParameters {
    /// A layer that attends to the whole text, and whose feed-forward part is yet to be described.
    pub fn attention(heads: usize, kv_heads: usize) -> Self {
        let kind = LayerKind::Full;
        Self { kind, heads, kv_heads, hidden: 0, window: None, routing: None, clamp: None }
    }

    /// Whether its attention is of the sliding kind.
    pub fn slides(&self) -> bool {
        self.kind == LayerKind::Sliding
    }

    /// The value that transformers' `layer_types` has for it.
    pub fn type_name(&self) -> &'static str {
        match self.kind {
            LayerKind::Recurrent => "linear_attention",
            _ if self.window.is_some() => "sliding_attention",
            _ => "full_attention",
        }
    }

    fn validate(&self, head_size: usize) -> Result<()> {
        let Self { heads, kv_heads, hidden, window, routing, clamp, kind: _ } = *self;
        limits::COLUMNS.check((heads as u64).saturating_mul(head_size as u64))?;
        check_positive(&[
            ("the feed-forward width", hidden as f32),
            ("the head count", heads.min(kv_heads) as f32),
            ("the sliding window", window.unwrap_or(1) as f32),
            ("the experts' clamp", clamp.unwrap_or(1.0)),
        ])?;
        if !heads.is_multiple_of(kv_heads) {
            let message = format!("{heads} heads cannot share {kv_heads} KV heads");
            return Err(Error::inconsistent(message));
        }
        match routing {
            Some(Routing { count, used }) if !(1..=count).contains(&used) => {
                Err(Error::inconsistent(format!("a token cannot use {used} of {count} experts")))
            }
            _ => Ok(()),
        }
    }
}
