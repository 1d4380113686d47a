//! The [`Gpu`] trait, for CUDA.

use std::fmt::Display;
use std::ops::Range;

use tritpack_ternary::{
    self as ternary, Activations, Architecture, Attention, Counts, Layer, Progress, Result, Warning,
};

use super::attention::{self, AttentionScratch, KvCache};
use super::batch::{Batch, Embedding};
use super::delta_net::{self, DeltaState};
use super::experts::ExpertScratch;
use super::product::Projector;
use super::{Buffer, Card, Handle, Matrix, transform};
use crate::ComputeLayout;
use crate::gpu::{
    Branch, Chunk, DeltaNet, EmbeddingSource, ExpertOutputs, Experts, Finish, Gpu, Heads, Input,
    RopeTable, Stack,
};

/// Enough tokens for a 2B model's narrowest product to fill a large card. It bounds the workspace.
const BATCH_SIZE: usize = 2048;

/// The first CUDA device.
pub struct Cuda {
    handle: Handle,
    batch: Batch,
    projector: Projector,
    attention: AttentionScratch,
    experts: ExpertScratch,
}

impl Cuda {
    /// On a card that is open already. This takes no memory until it is used.
    pub fn new(handle: &Handle, activations: Activations) -> Self {
        Self {
            handle: handle.clone(),
            batch: Batch::new(handle),
            projector: Projector::new(handle, activations),
            attention: AttentionScratch::new(handle),
            experts: ExpertScratch::new(handle),
        }
    }
}

impl Gpu for Cuda {
    type Buffer = Buffer<f32>;
    type Matrix = Matrix;
    type Embedding = Embedding;
    type Rope = RopeTable<Buffer<f32>>;
    type KvCache = KvCache;
    type DeltaState = DeltaState;

    const NAME: &str = "cuda";
    const QUERIES_IN_F16: bool = true;
    // The embedding's rows are looked up, which BITCOS does not allow.
    const VOCABULARY_LAYOUT: Option<ComputeLayout> = Some(ComputeLayout::TwoBit);

    fn check() -> Result<Option<Warning>> {
        Card::find().map(|_| None)
    }

    fn open(activations: Activations) -> Result<Self> {
        Ok(Self::new(&Handle::open()?, activations))
    }

    fn adapter(&self) -> Option<String> {
        None
    }

    fn check_shapes(architecture: &Architecture) -> Result<()> {
        architecture.attentions().try_for_each(attention::check)?;
        architecture.layers.iter().filter_map(Layer::delta_net).try_for_each(delta_net::check)?;
        architecture.hadamard.iter().try_for_each(|own| transform::check(own.block))
    }

    fn require(&self, what: impl Display, bytes: u64) -> Result<()> {
        self.handle.require(what, bytes)
    }

    fn faster_layout(&self, _: Counts) -> Result<ComputeLayout> {
        // A card's arithmetic is scarcer than its bandwidth, so BITCOS is only for saving memory.
        Ok(ComputeLayout::TwoBit)
    }

    fn batch_size(&self, _: usize, _: &[(&Matrix, usize)]) -> usize {
        BATCH_SIZE
    }

    fn upload(&self, values: &[f32]) -> Result<Buffer<f32>> {
        self.handle.upload(values)
    }

    fn load_matrix(
        &self,
        stack: Stack,
        layout: ComputeLayout,
        progress: &Progress,
    ) -> Result<Matrix> {
        Matrix::load(&self.handle, stack, layout, progress)
    }

    fn matrix_bytes(matrix: &Matrix) -> u64 {
        matrix.bytes()
    }

    fn load_embedding(
        &self,
        source: EmbeddingSource<Self>,
        progress: &Progress,
    ) -> Result<(Embedding, u64)> {
        Embedding::load(&self.handle, source, progress)
    }

    fn load_rope(&self, frequencies: &[f32], magnitude: f32) -> Result<Self::Rope> {
        Ok(RopeTable { frequencies: self.upload(frequencies)?, magnitude })
    }

    fn cache_bytes(spec: &Attention, capacity: usize) -> u64 {
        KvCache::bytes(spec, capacity)
    }

    fn new_cache(&self, spec: &Attention, capacity: usize) -> Result<KvCache> {
        KvCache::new(&self.handle, spec, capacity)
    }

    fn copy_caches<'a>(
        &self,
        mut pairs: impl Iterator<Item = (&'a KvCache, &'a mut KvCache)>,
        tokens: usize,
    ) -> Result<()> {
        pairs.try_for_each(|(from, to)| to.copy_from(from, tokens))
    }

    fn state_bytes(spec: &ternary::DeltaNet) -> u64 {
        DeltaState::bytes(spec)
    }

    fn new_state(&self, spec: &ternary::DeltaNet) -> Result<DeltaState> {
        DeltaState::new(&self.handle, spec)
    }

    fn copy_states<'a>(
        &self,
        mut pairs: impl Iterator<Item = (&'a DeltaState, &'a mut DeltaState)>,
    ) -> Result<()> {
        pairs.try_for_each(|(from, to)| to.copy_from(from))
    }

    fn begin(
        &mut self,
        tokens: &[u32],
        _: &[Chunk<Self>],
        embedding: &Embedding,
        out: &mut Buffer<f32>,
    ) -> Result<()> {
        self.batch.begin(tokens, embedding, out)
    }

    fn project(
        &mut self,
        branches: &[Branch<Self>],
        input: Input<Self>,
        finish: Finish,
        out: &mut Buffer<f32>,
    ) -> Result<()> {
        self.projector.project(branches, input, finish, out)
    }

    fn attend(
        &mut self,
        heads: &Heads<Self>,
        sequences: &[(Chunk<Self>, &KvCache)],
        projected: &Buffer<f32>,
        out: &mut Buffer<f32>,
    ) -> Result<()> {
        self.attention.attend(heads, sequences, self.batch.overflow(), projected, out)
    }

    fn recur(
        &mut self,
        net: &DeltaNet<Self>,
        sequences: &[(Chunk<Self>, &DeltaState)],
        projected: &Buffer<f32>,
        out: &mut Buffer<f32>,
    ) -> Result<()> {
        delta_net::recur(&self.handle, net, sequences, projected, out)
    }

    fn mix_experts(
        &mut self,
        experts: &Experts<Self>,
        tokens: usize,
        residual: &mut Buffer<f32>,
        outputs: ExpertOutputs<Self>,
    ) -> Result<()> {
        self.experts.mix(&mut self.projector, experts, tokens, residual, outputs)
    }

    fn gather(values: &Buffer<f32>, ranges: &[Range<usize>], out: &mut Buffer<f32>) -> Result<()> {
        out.gather(values, ranges)
    }

    fn start(&self) -> Result<()> {
        self.handle.start()
    }

    fn read(&self, buffer: &Buffer<f32>, out: &mut [f32]) -> Result<()> {
        self.batch.finish()?;
        buffer.read(out)
    }

    fn likeliest(
        &mut self,
        logits: &Buffer<f32>,
        rows: usize,
        vocabulary: usize,
    ) -> Result<Vec<u32>> {
        self.batch.likeliest(logits, rows, vocabulary)
    }
}
