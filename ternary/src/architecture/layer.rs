//! The spec of a layer: a mixer, then a feed-forward part, each behind an RMS norm and each added
//! to the residual stream.
//!
//! No spec has a default, so a family has to state every fact.

use super::{Axis, Routing};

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
            Mixer::DeltaNet(_) => None,
        }
    }

    /// The mixer, if it is a delta-net.
    pub fn delta_net(&self) -> Option<&DeltaNet> {
        match &self.mixer {
            Mixer::DeltaNet(net) => Some(net),
            Mixer::Attention(_) => None,
        }
    }
}

/// What lets a token see earlier ones.
#[derive(Clone, Debug, PartialEq)]
pub enum Mixer {
    /// Causal attention.
    Attention(Attention),
    /// A recurrent memory of fixed size.
    DeltaNet(DeltaNet),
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
    /// Whether each query head is followed by as many values again, whose sigmoids multiply what
    /// the head gathers.
    pub gated: bool,
}

impl Attention {
    /// The rows that the query projection has for each head.
    pub fn query_size(&self) -> usize {
        if self.gated { 2 * self.head_size } else { self.head_size }
    }

    /// The values that the three projections give for a token.
    pub fn projected(&self) -> usize {
        self.heads * self.query_size() + 2 * self.kv_heads * self.head_size
    }
}

/// A gated delta-net. Each value head has a matrix `S`, of key by value, which starts at zero.
///
/// A token's queries, keys and values pass a causal convolution and SiLU. Each query and key head
/// is then divided by its length, and a query by `sqrt(key_size)` too. With a decay `g` and a rate
/// `b`, both between 0 and 1:
///
/// ```text
/// S = g S;    S = S + k (b (v - S'k))';    o = S'q
/// ```
///
/// The head gives `o` through an RMS norm, times the SiLU of its gate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeltaNet {
    /// Query and key heads, each of which serves as many value heads.
    pub key_heads: usize,
    /// Value heads.
    pub value_heads: usize,
    /// The size of a query or key head.
    pub key_size: usize,
    /// The size of a value head.
    pub value_size: usize,
    /// The tokens that the convolution spans. Its last tap is for the token in hand.
    pub taps: usize,
    /// The order of the value heads in all that comes before the output projection.
    pub order: HeadOrder,
    /// Their order in the columns of that projection.
    pub output_order: HeadOrder,
}

/// Which key head each value head uses, where `r` of them share one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeadOrder {
    /// Head `j` uses `j / r`, as in transformers.
    Grouped,
    /// Head `j` uses `j % key_heads`, as in a GGUF.
    Tiled,
}

impl DeltaNet {
    /// What is added to the sum of a query's or key's squares before its root is taken.
    pub const LENGTH_EPSILON: f32 = 1e-6;

    /// The values of all query heads, or of all key heads.
    pub fn keys(&self) -> usize {
        self.key_heads * self.key_size
    }

    /// The values of all value heads.
    pub fn values(&self) -> usize {
        self.value_heads * self.value_size
    }

    /// What is convolved: all queries, then all keys, then all values.
    pub fn channels(&self) -> usize {
        2 * self.keys() + self.values()
    }

    /// What the projections give for a token: the channels, the gates, a value for each head's
    /// rate, and one for its decay.
    pub fn projected(&self) -> usize {
        self.channels() + self.values() + 2 * self.value_heads
    }

    /// The key head that a value head uses, where that is counted in `order`.
    pub fn key_head(&self, head: usize, order: HeadOrder) -> usize {
        match order {
            HeadOrder::Grouped => head / (self.value_heads / self.key_heads),
            HeadOrder::Tiled => head % self.key_heads,
        }
    }

    /// The number in the order `to` of the value head that is `head` in the order `from`.
    pub fn same_head(&self, head: usize, from: HeadOrder, to: HeadOrder) -> usize {
        let sharing = self.value_heads / self.key_heads;
        match (from, to) {
            (HeadOrder::Grouped, HeadOrder::Tiled) => {
                head % sharing * self.key_heads + head / sharing
            }
            (HeadOrder::Tiled, HeadOrder::Grouped) => {
                head % self.key_heads * sharing + head / self.key_heads
            }
            _ => head,
        }
    }

    /// Where the value heads start along `axis` and how long each is, if they lie along it.
    pub fn value_heads_along(&self, axis: Axis) -> Option<(usize, usize)> {
        match axis {
            Axis::DeltaChannels => Some((2 * self.keys(), self.value_size)),
            Axis::DeltaValues => Some((0, self.value_size)),
            Axis::DeltaHeads => Some((0, 1)),
            _ => None,
        }
    }
}

/// A rotary position embedding.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rope {
    /// How many of a head's values rotate, from its first on. The others stay as they are.
    pub width: usize,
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
    /// The rope of a layer that has none.
    pub const NONE: Self = Self {
        width: 0,
        pairing: Pairing::Halves,
        base: 1.0,
        scaling: RopeScaling::None,
        has_divisors: false,
    };

    /// Whether this is LongRoPE, whose divisors depend on the length of the text.
    pub fn is_long(&self) -> bool {
        matches!(self.scaling, RopeScaling::Long { .. })
    }
}

/// The rows of a head that rope rotates together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairing {
    /// Row `j` with row `j + width / 2`, as in transformers.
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

    /// What is applied to the gate of the network, or of each expert.
    pub fn nonlinearity(&self) -> Nonlinearity {
        match self {
            Self::Dense(network) => network.nonlinearity,
            Self::Experts(experts) => experts.nonlinearity,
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
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Nonlinearity {
    /// `x / (1 + e^-x)`.
    Silu,
    /// SiLU of a gate that is held below this limit. What it gates is held within the limit too.
    ClampedSilu(f32),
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
