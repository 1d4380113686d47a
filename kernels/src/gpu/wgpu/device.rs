//! The [`Gpu`] trait, for wgpu.

use std::fmt::Display;
use std::ops::Range;

use tritpack_ternary::{
    self as ternary, Activations, Architecture, Attention, Counts, Progress, Result, Warning,
};

use super::attention::{self, AttentionScratch, KvCache};
use super::delta_net::{DeltaScratch, DeltaState};
use super::embedding::Embedding;
use super::matrix::GRID_SIDE;
use super::product::Projector;
use super::{Adapter, Buffer, Handle, Matrix, experts, input, likeliest, probe};
use crate::ComputeLayout;
use crate::gpu::{
    Branch, Chunk, DeltaNet, EmbeddingSource, ExpertOutputs, Experts, Finish, Gpu, Heads, Input,
    RopeTable, Stack,
};

/// Enough tokens to fill a large card. It bounds the workspace.
const BATCH_SIZE: usize = 512;

/// The [chosen](Adapter::chosen) adapter.
pub struct Wgpu {
    handle: Handle,
    projector: Projector,
    attention: AttentionScratch,
    delta_net: DeltaScratch,
    /// The output of each visited expert.
    expert_outputs: Buffer,
    /// The best logits that the search for the likeliest tokens leaves to the host.
    candidates: Buffer,
}

impl Wgpu {
    /// On an adapter that is open already. This takes next to no memory until it is used.
    pub fn new(handle: &Handle, activations: Activations) -> Result<Self> {
        Ok(Self {
            handle: handle.clone(),
            projector: Projector::new(handle, activations)?,
            attention: AttentionScratch::new(handle)?,
            delta_net: DeltaScratch::new(handle)?,
            expert_outputs: handle.buffer(0)?,
            candidates: handle.buffer(0)?,
        })
    }
}

impl Gpu for Wgpu {
    type Buffer = Buffer;
    type Matrix = Matrix;
    type Embedding = Embedding;
    type Rope = RopeTable<Vec<f32>>;
    type KvCache = KvCache;
    type DeltaState = DeltaState;

    const NAME: &str = "wgpu";
    const QUERIES_IN_F16: bool = false;
    const VOCABULARY_LAYOUT: Option<ComputeLayout> = None;

    fn check() -> Result<Option<Warning>> {
        Adapter::chosen().map(Adapter::warning)
    }

    fn open(activations: Activations) -> Result<Self> {
        Self::new(&Handle::open()?, activations)
    }

    fn adapter(&self) -> Option<String> {
        Some(self.handle.adapter().name())
    }

    fn check_shapes(architecture: &Architecture) -> Result<()> {
        architecture.attentions().try_for_each(attention::check)?;
        architecture.hadamard.iter().try_for_each(|own| input::check_rotation(own.block))
    }

    fn require(&self, _: impl Display, _: u64) -> Result<()> {
        // wgpu does not say how much memory is free.
        Ok(())
    }

    fn faster_layout(&self, counts: Counts) -> Result<ComputeLayout> {
        probe::faster_layout(&self.handle, counts)
    }

    fn batch_size(&self, widest: usize, matrices: &[(&Matrix, usize)]) -> usize {
        // Every buffer of activations must fit a binding, and every visit a dispatch's grid.
        let for_products = matrices.iter().map(|(matrix, visits)| visits * matrix.row_words());
        let token_words = for_products.fold(widest, usize::max);
        let most_visits = matrices.iter().map(|&(_, visits)| visits).fold(1, usize::max);
        (self.handle.buffer_words() / token_words).min(GRID_SIDE / most_visits).clamp(1, BATCH_SIZE)
    }

    fn upload(&self, values: &[f32]) -> Result<Buffer> {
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
        _: &Progress,
    ) -> Result<(Embedding, u64)> {
        Ok((Embedding::new(source), 0))
    }

    fn load_rope(&self, frequencies: &[f32], magnitude: f32) -> Result<Self::Rope> {
        Ok(RopeTable { frequencies: frequencies.to_vec(), magnitude })
    }

    fn cache_bytes(spec: &Attention, capacity: usize) -> u64 {
        KvCache::bytes(spec, capacity)
    }

    fn new_cache(&self, spec: &Attention, capacity: usize) -> Result<KvCache> {
        KvCache::new(&self.handle, spec, capacity)
    }

    fn copy_caches<'a>(
        &self,
        pairs: impl Iterator<Item = (&'a KvCache, &'a mut KvCache)>,
        tokens: usize,
    ) -> Result<()> {
        pairs.for_each(|(from, to)| to.copy_from(from, tokens));
        self.handle.finish()
    }

    fn state_bytes(spec: &ternary::DeltaNet) -> u64 {
        DeltaState::bytes(spec)
    }

    fn new_state(&self, spec: &ternary::DeltaNet) -> Result<DeltaState> {
        DeltaState::new(&self.handle, spec)
    }

    fn copy_states<'a>(
        &self,
        pairs: impl Iterator<Item = (&'a DeltaState, &'a mut DeltaState)>,
    ) -> Result<()> {
        pairs.for_each(|(from, to)| to.copy_from(from));
        self.handle.finish()
    }

    fn begin(
        &mut self,
        tokens: &[u32],
        chunks: &[Chunk<Self>],
        embedding: &Embedding,
        out: &mut Buffer,
    ) -> Result<()> {
        out.write(&embedding.rows(tokens)?)?;
        self.attention.begin(chunks)?;
        self.projector.faults.clear();
        Ok(())
    }

    fn project(
        &mut self,
        branches: &[Branch<Self>],
        input: Input<Self>,
        finish: Finish,
        out: &mut Buffer,
    ) -> Result<()> {
        self.projector.project(branches, input, None, finish, out)
    }

    fn attend(
        &mut self,
        heads: &Heads<Self>,
        sequences: &[(Chunk<Self>, &KvCache)],
        projected: &Buffer,
        out: &mut Buffer,
    ) -> Result<()> {
        self.attention.attend(heads, sequences, &self.projector.faults, projected, out)
    }

    fn recur(
        &mut self,
        net: &DeltaNet<Self>,
        sequences: &[(Chunk<Self>, &DeltaState)],
        projected: &Buffer,
        out: &mut Buffer,
    ) -> Result<()> {
        self.delta_net.recur(net, sequences, projected, out)
    }

    fn mix_experts(
        &mut self,
        experts: &Experts<Self>,
        tokens: usize,
        residual: &mut Buffer,
        outputs: ExpertOutputs<Self>,
    ) -> Result<()> {
        let scratch = &mut self.expert_outputs;
        experts::mix(&mut self.projector, experts, tokens, residual, outputs, scratch)
    }

    fn gather(values: &Buffer, ranges: &[Range<usize>], out: &mut Buffer) -> Result<()> {
        out.gather(values, ranges)
    }

    fn start(&self) -> Result<()> {
        // The queue submits its dispatches a few at a time.
        Ok(())
    }

    fn read(&self, buffer: &Buffer, out: &mut [f32]) -> Result<()> {
        self.projector.faults.read(buffer, bytemuck::cast_slice_mut(out))
    }

    fn likeliest(&mut self, logits: &Buffer, rows: usize, vocabulary: usize) -> Result<Vec<u32>> {
        let Self { handle, projector, candidates, .. } = self;
        likeliest::find(handle, &projector.faults, logits, rows, vocabulary, candidates)
    }
}
