//! The spec of a layer: a mixer, then a feed-forward part, each behind an RMS norm and each added
//! to the residual stream.
//!
//! No spec has a default, so a family has to state every fact.

use super::Routing;

/// One layer.
#[derive(Clone, Debug, PartialEq)]
pub struct Layer {
    /// What lets a token see earlier ones.
    pub mixer: Mixer,
    /// What then works on each token alone.
    pub feed_forward: FeedForward,
}

impl Layer {
    /// The mixer, if it is attention.
    pub fn attention(&self) -> Option<&Attention> {
        match &self.mixer {
            Mixer::Attention(attention) => Some(attention),
        }
    }
}

/// What lets a token see earlier ones.
#[derive(Clone, Debug, PartialEq)]
pub enum Mixer {
    /// Causal attention.
    Attention(Attention),
}

/// Causal attention, in which groups of query heads share a key and a value head.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attention {
    /// Query heads.
    pub heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// The size of a head, which need not be the width over the heads.
    pub head_size: usize,
    /// How queries and keys are rotated.
    pub rope: Rope,
    /// The most tokens that one sees, itself included. Without a window it sees all.
    pub window: Option<usize>,
    /// Whether the query, key and value projections add a bias.
    pub biases: bool,
    /// Whether each query and key head has an RMS norm before it is rotated.
    pub head_norms: bool,
    /// Whether there is an RMS norm before the output projection.
    pub sub_norm: bool,
}

/// A rotary position embedding.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rope {
    /// What the order of a head's rows means.
    pub pairing: Pairing,
    /// The base of the wavelengths.
    pub base: f32,
    /// How the wavelengths are stretched.
    pub scaling: RopeScaling,
    /// Whether a tensor divides the frequencies, as for Llama 3.
    pub has_divisors: bool,
}

impl Rope {
    /// Whether this is LongRoPE, whose divisors depend on the length of the text.
    pub fn is_long(&self) -> bool {
        matches!(self.scaling, RopeScaling::Long { .. })
    }
}

/// The rows of a head that rope rotates together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairing {
    /// Row `j` with row `j + size / 2`, as in transformers.
    Halves,
    /// Row `2j` with row `2j + 1`.
    Adjacent,
}

/// How rope reaches past the length that the model was first trained on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RopeScaling {
    /// By no setting.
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

/// What works on each token alone.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FeedForward {
    /// One network for all tokens.
    Dense(Network),
    /// Several networks, of which each token goes through a few.
    Experts(Experts),
}

impl FeedForward {
    /// The hidden width of the network, or of each expert.
    pub fn hidden(&self) -> usize {
        match self {
            Self::Dense(network) => network.hidden,
            Self::Experts(experts) => experts.hidden,
        }
    }

    /// How tokens are sent to experts, if there are any.
    pub fn routing(&self) -> Option<Routing> {
        match self {
            Self::Dense(_) => None,
            Self::Experts(experts) => Some(experts.routing),
        }
    }
}

/// A gated network: `down(nonlinearity(gate(x)) * up(x))`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Network {
    /// The hidden width.
    pub hidden: usize,
    /// What is applied to the gate.
    pub nonlinearity: Nonlinearity,
    /// Whether there is an RMS norm before the down projection.
    pub sub_norm: bool,
}

/// A mixture of gated networks. The chosen ones are weighted by a softmax over their scores alone.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Experts {
    /// How many there are, and how many a token visits.
    pub routing: Routing,
    /// The hidden width of each.
    pub hidden: usize,
    /// What is applied to each gate.
    pub nonlinearity: Nonlinearity,
}

/// What a feed-forward network applies to its gate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Nonlinearity {
    /// `x / (1 + e^-x)`.
    Silu,
    /// `max(x, 0)^2`.
    SquaredRelu,
}

impl Nonlinearity {
    /// The one that transformers' `hidden_act` or a GGUF's `hidden_activation` names.
    pub fn named(name: &str) -> Option<Self> {
        match name {
            "silu" | "swish" | "swiglu" => Some(Self::Silu),
            "relu2" | "relu_sqr" | "relu_squared" => Some(Self::SquaredRelu),
            _ => None,
        }
    }
}
