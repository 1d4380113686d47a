//! What the steps of a pass work on. Each descriptor borrows the memory of a device `G`.

use std::ops::Range;

use tritpack_ternary::{self as ternary, Attention, Nonlinearity, Tensor};

use super::{Gpu, LayerState, Mirrored};

/// An RMS norm.
pub struct Norm<'a, G: Gpu> {
    /// Its weights.
    pub weights: &'a G::Buffer,
    /// What it adds to the mean square.
    pub epsilon: f32,
}

/// A signed Hadamard rotation.
pub struct Rotation<'a, G: Gpu> {
    /// One for each column.
    pub signs: &'a Mirrored<G>,
    /// The columns that are rotated together.
    pub block: usize,
}

/// What is done to an input after its norm.
pub enum Transform<'a, G: Gpu> {
    /// A second norm.
    Norm(Norm<'a, G>),
    /// A rotation.
    Rotation(Rotation<'a, G>),
}

/// The activations that a matrix is multiplied with.
pub struct Input<'a, G: Gpu> {
    /// Floats, row by row.
    pub values: &'a G::Buffer,
    /// The first row to use.
    pub first_row: usize,
    /// The number of rows to use.
    pub rows: usize,
    /// What they pass first.
    pub norm: Option<Norm<'a, G>>,
}

impl<'a, G: Gpu> Input<'a, G> {
    /// The first `rows` of `values`.
    pub fn new(values: &'a G::Buffer, rows: usize, norm: Option<Norm<'a, G>>) -> Self {
        Self { values, first_row: 0, rows, norm }
    }
}

/// A matrix, and what is done to its input after the norm.
pub struct Branch<'a, G: Gpu> {
    /// What is done.
    pub transform: Option<Transform<'a, G>>,
    /// The weights.
    pub matrix: &'a G::Matrix,
}

impl<'a, G: Gpu> Branch<'a, G> {
    /// A matrix that takes its input as it is.
    pub fn plain(matrix: &'a G::Matrix) -> Self {
        Self { transform: None, matrix }
    }
}

/// A derived `Copy` would ask it of the device too.
macro_rules! impl_copy {
    ($($descriptor:ident),+) => {$(
        impl<G: Gpu> Copy for $descriptor<'_, G> {}

        impl<G: Gpu> Clone for $descriptor<'_, G> {
            fn clone(&self) -> Self {
                *self
            }
        }
    )+};
}

impl_copy!(Norm, Rotation, Transform, Input, Branch);

/// What becomes of the products.
#[derive(Clone, Copy, Debug)]
pub enum Finish {
    /// They are stored, times this.
    Store(f32),
    /// They are added to what is there, times this.
    Add(f32),
    /// Those of the gate go through this, and multiply the others.
    Gate(Nonlinearity),
}

/// The table that tokens are looked up in.
pub struct Embedding<'a, G: Gpu> {
    /// A row for each token.
    pub tensor: &'a Tensor,
    /// The same in the two-bit layout, for a device that [embeds](Gpu::EMBEDS).
    pub matrix: Option<&'a G::Matrix>,
    /// The rotation that is undone on each row, if any.
    pub rotation: Option<Rotation<'a, G>>,
    /// What a row is multiplied by.
    pub factor: f32,
}

/// How rope treats each pair of a head.
pub struct RopeTable<G: Gpu> {
    /// Pair `i` at position `p` is rotated by `p * frequencies[i]`.
    pub frequencies: Mirrored<G>,
    /// What each pair is also multiplied by.
    pub magnitude: f32,
}

/// The tokens of a batch that continue one sequence.
pub struct Chunk<'a, G: Gpu> {
    /// Their rows in the batch.
    pub rows: Range<usize>,
    /// How many tokens the sequence has had before them.
    pub position: usize,
    /// The model's ropes, with the factors that this sequence uses.
    pub ropes: &'a [RopeTable<G>],
}

#[cfg(feature = "wgpu")]
impl<G: Gpu> Chunk<'_, G> {
    /// The same tokens in chunks of at most `most`.
    pub(super) fn split(&self, most: usize) -> impl Iterator<Item = Self> {
        self.rows.clone().step_by(most).map(move |first| Self {
            rows: first..self.rows.end.min(first + most),
            position: self.position + first - self.rows.start,
            ropes: self.ropes,
        })
    }
}

/// What attention or a delta-net reads and writes.
pub struct MixerIo<'a, G: Gpu> {
    /// Each sequence's tokens, and its state in this layer.
    pub sequences: &'a [(Chunk<'a, G>, &'a LayerState<G>)],
    /// What the layer's projections gave.
    pub projected: &'a G::Buffer,
    /// The heads' outputs.
    pub out: &'a mut G::Buffer,
}

impl<G: Gpu> MixerIo<'_, G> {
    /// The rows of the batch.
    pub(super) fn rows(&self) -> usize {
        self.sequences.last().map_or(0, |(chunk, _)| chunk.rows.end)
    }
}

/// The attention heads of one layer.
pub struct Heads<'a, G: Gpu> {
    /// The layer's number, which an overflow of its cache is reported by.
    pub layer: usize,
    /// Their number and size, their pairing and their window.
    pub spec: &'a Attention,
    /// Which of [`Chunk::ropes`] rotates them.
    pub rope: usize,
    /// Of the queries, the keys and the values.
    pub biases: Option<&'a [G::Buffer; 3]>,
    /// The weights of an RMS norm on each query head, and on each key head.
    pub norms: Option<&'a [G::Buffer; 2]>,
    /// What those norms add to the mean square.
    pub epsilon: f32,
}

/// The gated delta-net of one layer.
pub struct DeltaNet<'a, G: Gpu> {
    /// Its heads, in a GGUF's order.
    pub spec: &'a ternary::DeltaNet,
    /// Of all channels, tap by tap.
    pub convolution: &'a G::Buffer,
    /// On each head's output.
    pub norm: Norm<'a, G>,
    /// For each head, what is added before the softplus.
    pub decay_biases: &'a G::Buffer,
    /// For each head, what the softplus is multiplied by.
    pub decay_factors: &'a G::Buffer,
}

/// The experts of one layer.
pub struct Experts<'a, G: Gpu> {
    /// What the residual stream passes first.
    pub norm: Norm<'a, G>,
    /// Scores every expert.
    pub router: &'a G::Matrix,
    /// Each expert's gate and up projections.
    pub gated: Branch<'a, G>,
    /// Each expert's down projection.
    pub down: Branch<'a, G>,
    /// How many a token visits.
    pub used: usize,
    /// What is applied to each gate.
    pub gate: Nonlinearity,
    /// What the weighted sum is multiplied by.
    pub factor: f32,
}

/// What a mixture of experts reads and writes.
pub struct ExpertIo<'a, G: Gpu> {
    /// The rows of the batch.
    pub tokens: usize,
    /// The experts' input, which their outputs are added to.
    pub residual: &'a mut G::Buffer,
    /// The router's score for each token and expert.
    pub scores: &'a mut G::Buffer,
    /// The experts that each token visits, as the bits of integers.
    pub choices: &'a mut G::Buffer,
    /// The inside of each visited expert, in the same order.
    pub hidden: &'a mut G::Buffer,
}
