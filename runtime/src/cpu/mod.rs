//! The forward pass on CPU threads, for one rank.
//!
//! A rank computes its own columns of each activation buffer, and the ranks then exchange them.
//! Threads and ranks alike divide a matrix by output rows, so neither changes a single bit.

mod attention;
mod experts;
mod products;

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tritpack_kernels::floats::{self, Gate};
use tritpack_kernels::{Input, Kernel, Layout, Loader, Matrix, Pool, probe};
use tritpack_ternary::{Activations, Architecture, Model, Progress, Result, Survey, Tensor};

use self::attention::Attention;
use self::experts::Routing;
use self::products::{Epilogue, Job, Workers};
use crate::backend::{
    Backend, Buffer, Engine, Footprint, Logits, Mixture, Projection, Weights, check_finite,
};
use crate::graph::Graph;
use crate::rope::Rope;
use crate::shard::{Shard, of_each_expert};
use crate::{Ranks, Settings};

/// Enough tokens to pay for unpacking the weights, and few enough to stay in the L2 cache.
const BATCH_SIZE: usize = 256;

struct InMemory {
    loader: Loader,
    /// The share of its experts that a token goes through.
    experts_used: (u64, u64),
    bytes: AtomicU64,
    bytes_per_token: AtomicU64,
}

impl InMemory {
    fn count(&self, bytes: u64, (used, of): (u64, u64)) {
        self.bytes.fetch_add(bytes, Relaxed);
        self.bytes_per_token.fetch_add(bytes * used / of, Relaxed);
    }
}

impl Weights for InMemory {
    type Vector = Vec<f32>;
    type Matrix = Matrix;
    type Stack = Vec<Matrix>;

    fn vector(&self, values: Vec<f32>) -> Result<Vec<f32>> {
        self.count(size_of_val(&values[..]) as u64, (1, 1));
        Ok(values)
    }

    fn matrix(
        &self,
        tensor: &Tensor,
        rows: Range<usize>,
        survey: Option<&Survey>,
    ) -> Result<Matrix> {
        self.loader.load(tensor, rows, survey).inspect(|matrix| self.count(matrix.bytes(), (1, 1)))
    }

    fn stack(
        &self,
        tensor: &Tensor,
        rows: Range<usize>,
        survey: Option<&Survey>,
    ) -> Result<Vec<Matrix>> {
        let experts =
            of_each_expert(tensor, &rows).map(|rows| self.loader.load(tensor, rows, survey));
        let experts = experts.collect::<Result<Vec<_>>>()?;
        self.count(experts.iter().map(Matrix::bytes).sum(), self.experts_used);
        Ok(experts)
    }
}

pub(crate) struct Cpu {
    model: Model,
    embedding: Tensor,
    graph: Graph<InMemory>,
    batch: Batch,
    footprint: Footprint,
}

/// The activations of the tokens in flight, row by row, and what computes them.
struct Batch {
    architecture: Architecture,
    gate: Gate,
    ranks: Ranks,
    workers: Workers,
    attention: Attention,
    routing: Routing,
    tokens: usize,
    wanted: Logits,
    inputs: Vec<Input>,
    residual: Vec<f32>,
    qkv: Vec<f32>,
    attended: Vec<f32>,
    hidden: Vec<f32>,
    logits: Vec<f32>,
}

impl Cpu {
    pub fn load(
        shard: &Shard,
        settings: &Settings,
        activations: Activations,
        progress: &Progress,
    ) -> Result<Self> {
        let (architecture, ranks) = (shard.architecture.clone(), settings.ranks.clone());
        let kernel = settings.kernel.unwrap_or_else(Kernel::best);
        // Dense products fuse their multiply-adds on every kernel but the scalar one.
        ranks.agree("arithmetic", if kernel.name() == "scalar" { "scalar" } else { "vector" })?;
        let mut pool = Pool::new(settings.threads)?;
        let layout = match (settings.layout, shard.counts()) {
            (Some(layout), _) => layout,
            // So few weights stay in the cache, where the less unpacking the better.
            (None, counts) if counts.total() < 1 << 27 => Layout::TwoBit,
            (None, counts) => {
                let zero_density = counts.zero as f64 / counts.total() as f64;
                probe::faster_layout(&mut pool, kernel, zero_density, activations)?
            }
        };
        let weights = InMemory {
            loader: Loader::new(layout, activations, progress),
            experts_used: architecture.experts.map_or((1, 1), |e| (e.used as u64, e.count as u64)),
            bytes: AtomicU64::new(0),
            bytes_per_token: AtomicU64::new(0),
        };
        let graph = Graph::load(shard, &weights)?;
        let footprint = Footprint {
            kernel: kernel.name(),
            layout,
            weight_bytes: weights.bytes.into_inner(),
            bytes_per_token: weights.bytes_per_token.into_inner(),
            cache_bytes: 0,
        };
        let batch = Batch {
            gate: Gate::of(architecture.family),
            workers: Workers { pool, kernel, epsilon: architecture.norm_epsilon },
            attention: Attention::new(&architecture, shard.model.pairing, &ranks),
            routing: Routing::default(),
            architecture,
            ranks,
            tokens: 0,
            wanted: Logits::None,
            inputs: Vec::new(),
            residual: Vec::new(),
            qkv: Vec::new(),
            attended: Vec::new(),
            hidden: Vec::new(),
            logits: Vec::new(),
        };
        // Embedding rows are read from the source as they are needed, and take no memory.
        let embedding = shard.tensor("token_embd.weight").clone();
        Ok(Self { model: shard.model.clone(), embedding, graph, batch, footprint })
    }

    /// Leaves this rank's columns of the wanted logits in the batch.
    fn compute(&mut self, tokens: &[u32], position: usize, wanted: Logits) -> Result<()> {
        let batch = &mut self.batch;
        let Architecture { width, multipliers, .. } = batch.architecture;
        (batch.tokens, batch.wanted) = (tokens.len(), wanted);
        batch.residual.resize(tokens.len() * width, 0.0);
        for (row, &token) in batch.residual.chunks_mut(width).zip(tokens) {
            self.embedding.read_values(token as usize..token as usize + 1, row)?;
            row.iter_mut().for_each(|value| *value *= multipliers.embedding);
        }
        batch.attention.advance_to(position..position + tokens.len());
        self.graph.forward(batch)
    }
}

impl Engine for Cpu {
    fn start(&mut self, capacity: usize) -> Result<()> {
        self.batch.attention.start(Rope::new(&self.model, capacity)?, capacity)
    }

    fn batch_size(&self) -> usize {
        BATCH_SIZE
    }

    fn forward(&mut self, tokens: &[u32], position: usize, wanted: Logits) -> Result<&[f32]> {
        self.compute(tokens, position, wanted)?;
        let Batch { ranks, logits, architecture, .. } = &mut self.batch;
        ranks.gather(logits, architecture.vocabulary, 1);
        Ok(logits)
    }

    /// Exchanges each rank's best token, rather than a vocabulary of logits.
    fn greedy(&mut self, tokens: &[u32], position: usize) -> Result<u32> {
        self.compute(tokens, position, Logits::Last)?;
        let Batch { ranks, logits, architecture, .. } = &self.batch;
        let share = ranks.share(architecture.vocabulary);
        let token = share.start + floats::argmax(&logits[share.clone()]);
        let logit = if share.is_empty() { f32::MIN } else { logits[token] };
        // Token ids are below 2^24, and so exact as floats.
        let mut best = [logit, token as f32].repeat(ranks.count());
        ranks.gather(&mut best, 2 * ranks.count(), 2);
        check_finite(&best)?;
        let best = best.as_chunks::<2>().0.iter().reduce(|a, b| if b[0] > a[0] { b } else { a });
        Ok(best.map_or(0, |&[_, token]| token as u32))
    }

    fn footprint(&self) -> Footprint {
        Footprint { cache_bytes: self.batch.attention.cache_bytes(), ..self.footprint.clone() }
    }
}

impl Backend<InMemory> for Batch {
    fn project(
        &mut self,
        input: Buffer,
        norm: Option<&Vec<f32>>,
        projection: Projection<'_, Matrix>,
    ) -> Result<()> {
        let Architecture { width, feed_forward, vocabulary, multipliers, .. } = self.architecture;
        let (values, columns) = match input {
            Buffer::Residual => (&self.residual, width),
            Buffer::Attended => {
                (&self.attended, self.architecture.heads * self.architecture.head_size)
            }
            Buffer::Hidden => (&self.hidden, feed_forward),
        };
        let matrices = match projection {
            Projection::Qkv(matrices) => matrices.iter().collect(),
            Projection::Gated(matrices) => matrices.iter().collect(),
            Projection::Residual(matrix) | Projection::Head(matrix) => vec![matrix],
        };
        let rows = values.chunks(columns);
        let inputs = self.workers.prepare(&mut self.inputs, rows, norm, &matrices);
        let job = |column, matrix, up| Job { first_row: 0, column, inputs: &inputs, matrix, up };
        let own = |columns: usize| self.ranks.share(columns).start;

        match projection {
            Projection::Qkv([q, k, v]) => {
                let jobs =
                    [job(0, q, None), job(q.rows(), k, None), job(q.rows() + k.rows(), v, None)];
                let columns = q.rows() + k.rows() + v.rows();
                self.workers.multiply(&jobs, Epilogue::Store(1.0), &mut self.qkv, columns);
            }
            Projection::Gated([gate, up]) => {
                let jobs = [job(own(feed_forward), gate, Some(up))];
                self.workers.multiply(
                    &jobs,
                    Epilogue::Gate(self.gate),
                    &mut self.hidden,
                    feed_forward,
                );
                self.ranks.gather(&mut self.hidden, feed_forward, 1);
            }
            Projection::Residual(matrix) => {
                let (jobs, add) =
                    ([job(own(width), matrix, None)], Epilogue::Add(multipliers.residual));
                self.workers.multiply(&jobs, add, &mut self.residual, width);
                self.ranks.gather(&mut self.residual, width, 1);
            }
            Projection::Head(matrix) => {
                let (jobs, factor) =
                    ([job(own(vocabulary), matrix, None)], 1.0 / multipliers.logit_divisor);
                self.workers.multiply(&jobs, Epilogue::Store(factor), &mut self.logits, vocabulary);
            }
        }
        Ok(())
    }

    fn attend(&mut self, layer: usize, head_norms: Option<&[Vec<f32>; 2]>) -> Result<()> {
        let Architecture { heads, head_size, .. } = self.architecture;
        self.attended.resize(self.tokens * heads * head_size, 0.0);
        self.attention.run(&mut self.workers, layer, head_norms, &self.qkv, &mut self.attended);
        self.ranks.gather(&mut self.attended, heads * head_size, head_size);
        Ok(())
    }

    fn narrow(&mut self) {
        let dropped = match self.wanted {
            Logits::None => self.tokens,
            Logits::Last => self.tokens - 1,
            Logits::All => 0,
        };
        for buffer in [&mut self.residual, &mut self.attended] {
            buffer.drain(..buffer.len() / self.tokens * dropped);
        }
        self.tokens -= dropped;
    }

    fn experts(&mut self, norm: &Vec<f32>, mixture: &Mixture<InMemory>) -> Result<()> {
        self.mix(norm, &mixture.router, &mixture.experts);
        Ok(())
    }
}
