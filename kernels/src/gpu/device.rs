//! What a GPU must do to run a model.

use std::fmt::Display;
use std::ops::Range;

use tritpack_ternary::{
    self as ternary, Activations, Architecture, Attention, Counts, Progress, Result, Warning,
};

use super::{
    Branch, Chunk, DeltaNet, EmbeddingSource, ExpertOutputs, Experts, Finish, Heads, Input, Stack,
};
use crate::ComputeLayout;

/// An open GPU, with the scratch memory of its kernels.
///
/// A pass is [`Self::begin`], any number of steps, and then [`Self::read`] or [`Self::likeliest`].
/// Activations are f32, with a row for each token, and a step grows the buffers that it writes.
pub trait Gpu: Sized + Send + 'static {
    /// Values of 32 bits on the device.
    type Buffer: Send;
    /// Weights in a compute layout.
    type Matrix: Send + Sync;
    /// The table that tokens are looked up in.
    type Embedding: Send;
    /// A rope's frequencies, wherever the device wants them.
    type Rope: Send;
    /// The keys and values of one sequence in one layer, in F16.
    type KvCache: Send;
    /// What the delta-net of one layer remembers of one sequence.
    type DeltaState: Send;

    /// The name that `--device` takes.
    const NAME: &str;
    /// Whether attention rounds its queries and weights to F16.
    const QUERIES_IN_F16: bool;
    /// The layout that the embedding and the head must have, if any.
    const VOCABULARY_LAYOUT: Option<ComputeLayout>;

    /// Says what is missing, or gives any warning, without the cost of opening the device.
    fn check() -> Result<Option<Warning>>;

    /// Opens the device. The inputs of ternary matrices will be rounded as `activations` says.
    fn open(activations: Activations) -> Result<Self>;

    /// The adapter's name, where there is a choice of adapters.
    fn adapter(&self) -> Option<String>;

    /// Refuses a model whose sizes there is no kernel for.
    fn check_shapes(architecture: &Architecture) -> Result<()>;

    /// Refuses `what` before any time is spent on it, if it is known not to fit.
    fn require(&self, what: impl Display, bytes: u64) -> Result<()>;

    /// The layout in which one token passes these trits faster.
    fn faster_layout(&self, counts: Counts) -> Result<ComputeLayout>;

    /// The most tokens in a batch, if no step's output has longer rows than `widest`. Each of
    /// `matrices` comes with the number of its experts that a token visits, or one.
    fn batch_size(&self, widest: usize, matrices: &[(&Self::Matrix, usize)]) -> usize;

    /// A buffer with a copy of `values`.
    fn upload(&self, values: &[f32]) -> Result<Self::Buffer>;

    /// Packs `stack` on the current thread pool, and advances `progress` by its weights.
    fn load_matrix(
        &self,
        stack: Stack,
        layout: ComputeLayout,
        progress: &Progress,
    ) -> Result<Self::Matrix>;

    /// The memory that a matrix takes, over all experts.
    fn matrix_bytes(matrix: &Self::Matrix) -> u64;

    /// The embedding, and the device memory that it adds.
    fn load_embedding(
        &self,
        source: EmbeddingSource<Self>,
        progress: &Progress,
    ) -> Result<(Self::Embedding, u64)>;

    /// See [`RopeTable`](super::RopeTable).
    fn load_rope(&self, frequencies: &[f32], magnitude: f32) -> Result<Self::Rope>;

    /// The memory that a cache for `capacity` tokens takes.
    fn cache_bytes(spec: &Attention, capacity: usize) -> u64;

    /// An empty cache for `capacity` tokens.
    fn new_cache(&self, spec: &Attention, capacity: usize) -> Result<Self::KvCache>;

    /// Copies `tokens` positions from the first cache of each pair to the second.
    fn copy_caches<'a>(
        &self,
        pairs: impl Iterator<Item = (&'a Self::KvCache, &'a mut Self::KvCache)>,
        tokens: usize,
    ) -> Result<()>;

    /// The memory that a delta-net's state takes.
    fn state_bytes(spec: &ternary::DeltaNet) -> u64;

    /// Room for a delta-net's state.
    fn new_state(&self, spec: &ternary::DeltaNet) -> Result<Self::DeltaState>;

    /// Copies the first state of each pair to the second.
    fn copy_states<'a>(
        &self,
        pairs: impl Iterator<Item = (&'a Self::DeltaState, &'a mut Self::DeltaState)>,
    ) -> Result<()>;

    /// Begins a pass over `tokens`, which `chunks` divide among sequences, and writes their rows of
    /// the embedding to `out`.
    fn begin(
        &mut self,
        tokens: &[u32],
        chunks: &[Chunk<Self>],
        embedding: &Self::Embedding,
        out: &mut Self::Buffer,
    ) -> Result<()>;

    /// Multiplies `input` by each branch. Their products stand side by side in `out`, or else the
    /// first branch gates the second.
    fn project(
        &mut self,
        branches: &[Branch<Self>],
        input: Input<Self>,
        finish: Finish,
        out: &mut Self::Buffer,
    ) -> Result<()>;

    /// Extends the cache of each sequence by its rows of `projected`, and attends from those.
    fn attend(
        &mut self,
        heads: &Heads<Self>,
        sequences: &[(Chunk<Self>, &Self::KvCache)],
        projected: &Self::Buffer,
        out: &mut Self::Buffer,
    ) -> Result<()>;

    /// Takes each sequence's rows of `projected` through a delta-net.
    fn recur(
        &mut self,
        net: &DeltaNet<Self>,
        sequences: &[(Chunk<Self>, &Self::DeltaState)],
        projected: &Self::Buffer,
        out: &mut Self::Buffer,
    ) -> Result<()>;

    /// Routes each of the first `tokens` rows of `residual`, and adds its experts' outputs to it.
    fn mix_experts(
        &mut self,
        experts: &Experts<Self>,
        tokens: usize,
        residual: &mut Self::Buffer,
        outputs: ExpertOutputs<Self>,
    ) -> Result<()>;

    /// Puts some `ranges` of `values` side by side in `out`.
    fn gather(values: &Self::Buffer, ranges: &[Range<usize>], out: &mut Self::Buffer)
    -> Result<()>;

    /// Has a device that holds its work back until a read begin on the steps so far.
    fn start(&self) -> Result<()>;

    /// Waits for the pass, and fills `out` from the start of `buffer`. It is an error if the pass
    /// met a value that it could not compute with.
    fn read(&self, buffer: &Self::Buffer, out: &mut [f32]) -> Result<()>;

    /// As [`Self::read`], but gives only the first of the likeliest tokens in each of `rows`.
    fn likeliest(
        &mut self,
        logits: &Self::Buffer,
        rows: usize,
        vocabulary: usize,
    ) -> Result<Vec<u32>>;
}
