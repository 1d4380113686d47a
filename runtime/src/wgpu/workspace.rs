//! The activations of the batch in flight, on the device, and the steps that work on them.

use tritpack_kernels::wgpu::{
    self, Attention, DeltaNet, Experts, Gpu, Heads, Input, Likeliest, Matrix, Recurrence, Routing,
    Stretch,
};
use tritpack_ternary::{Activations, Result};

use super::sequence::{Caches, Recurrent};
use super::tables::Tables;
use super::weights::Vector;
use crate::backend::{cache_overflow, check_finite};
use crate::batch::{Batch, Sequence};
use crate::steps::{Attend, Buffer, Finish, Mixture, Projection, Recur};
use crate::trace::Output;

/// Memory that every pass uses again. Each buffer has a row for each token.
pub(super) struct Workspace {
    tables: Tables,
    tokens: usize,
    products: wgpu::Workspace,
    attention: Attention,
    recurrence: Recurrence,
    routing: Routing,
    likeliest: Likeliest,
    /// The sines and cosines of each rope.
    turns: Vec<Vector>,
    residual: Vector,
    projected: Vector,
    mixed: Vector,
    hidden: Vector,
    /// The rows of the residual stream whose logits are wanted, unless those are all.
    wanted: Vector,
    logits: Vector,
    logits_on_host: Vec<f32>,
}

/// Each sequence's tokens, with what `memory` picks from it.
fn stretches<'a, T>(batch: &'a Batch, memory: impl Fn(&'a Sequence) -> T) -> Vec<(Stretch, T)> {
    let stretches = batch.entries.iter().map(|entry| {
        let stretch = Stretch { rows: entry.rows.clone(), position: entry.sequence.position() };
        (stretch, memory(entry.sequence))
    });
    stretches.collect()
}

/// Copies the `rows` of `all` to `kept`, with one copy for each run of neighbours.
fn gather(all: &Vector, rows: &[usize], width: usize, kept: &mut Vector) -> Result<()> {
    kept.reserve(rows.len() * width)?;
    let mut count = 0;
    for run in rows.chunk_by(|&row, &next| next == row + 1) {
        kept.copy_from(all, run[0] * width..(run[0] + run.len()) * width, count * width);
        count += run.len();
    }
    Ok(())
}

/// Waits for the pass, and fills `bytes` from `buffer` unless it has failed.
fn read_checked(products: &wgpu::Workspace, buffer: &Vector, bytes: &mut [u8]) -> Result<()> {
    match products.read(buffer, bytes)? {
        (true, _) => Err(tritpack_kernels::faults::non_finite()),
        (_, overflow) => overflow.map_or(Ok(()), |layer| Err(cache_overflow(layer))),
    }
}

impl Workspace {
    pub fn new(gpu: &Gpu, tables: Tables, activations: Activations) -> Result<Self> {
        let empty = || gpu.buffer(0);
        Ok(Self {
            tokens: 0,
            products: wgpu::Workspace::new(gpu, activations)?,
            attention: Attention::new(gpu)?,
            recurrence: Recurrence::new(gpu)?,
            routing: Routing::new(gpu)?,
            likeliest: Likeliest::new(gpu)?,
            turns: (0..tables.rope_count()).map(|_| empty()).collect::<Result<_>>()?,
            residual: empty()?,
            projected: empty()?,
            mixed: empty()?,
            hidden: empty()?,
            wanted: empty()?,
            logits: empty()?,
            logits_on_host: Vec::new(),
            tables,
        })
    }

    /// Sends the device all that it needs of a batch.
    pub fn begin(&mut self, factor: f32, is_rotated: bool, batch: &Batch) -> Result<()> {
        self.tokens = batch.tokens.len();
        self.residual.write(&self.tables.embed(&batch.tokens, factor, is_rotated)?)?;
        for (rope, turns) in self.turns.iter_mut().enumerate() {
            turns.write(&self.tables.turns(rope, batch))?;
        }
        self.products.begin();
        Ok(())
    }

    pub fn project(&mut self, step: &Projection<Vector, Matrix>, batch: &Batch) -> Result<()> {
        let Self { tables, residual, projected, mixed, hidden, wanted, logits, .. } = self;
        let mut rows = self.tokens;
        let (values, finish, out) = match (step.input, step.finish) {
            (Buffer::Residual, Finish::Attend | Finish::Recur(_)) => {
                (residual, wgpu::Finish::Store(1.0), projected)
            }
            (Buffer::Residual, Finish::Gate(by)) => (residual, wgpu::Finish::Gate(by), hidden),
            (Buffer::Mixed, Finish::Add(by)) => (mixed, wgpu::Finish::Add(by), residual),
            (Buffer::Hidden, Finish::Add(by)) => (hidden, wgpu::Finish::Add(by), residual),
            (Buffer::Residual, Finish::Logits(by)) => {
                let wanted_rows: Vec<usize> = batch.wanted_rows().collect();
                rows = wanted_rows.len();
                let values = match rows == self.tokens {
                    true => residual,
                    false => {
                        gather(residual, &wanted_rows, step.columns, wanted).map(|()| wanted)?
                    }
                };
                (values, wgpu::Finish::Store(by), logits)
            }
            (input, finish) => unreachable!("no step takes {input:?} to {finish:?}"),
        };
        if rows == 0 {
            return Ok(());
        }
        let norm = step.norm.as_ref().map(|weights| tables.norm(weights));
        let branches: Vec<_> = step.branches.iter().map(|own| tables.branch(own)).collect();
        self.products.project(&branches, Input { values, rows, norm }, finish, out)
    }

    pub fn attend(&mut self, step: &Attend<Vector>, batch: &Batch) -> Result<()> {
        let heads = Heads {
            layer: step.layer,
            spec: &step.spec,
            biases: step.biases.as_ref(),
            norms: step.head_norms.as_ref(),
            epsilon: self.tables.epsilon,
            turns: &self.turns[step.rope],
            faults: &self.products.faults,
        };
        let sequences = stretches(batch, |own| own.caches.get::<Caches>().of(step.layer));
        self.attention.attend(&heads, &sequences, &self.projected, &mut self.mixed)
    }

    pub fn recur(&mut self, step: &Recur<Vector>, batch: &Batch) -> Result<()> {
        let net = DeltaNet {
            spec: &step.spec,
            convolution: &step.convolution,
            norm: &step.norm,
            epsilon: self.tables.epsilon,
            decay_biases: &step.decay_biases,
            decay_factors: &step.decay_factors,
        };
        let sequences = stretches(batch, |own| own.recurrent.get::<Recurrent>().of(step.layer));
        self.recurrence.run(&net, &sequences, &self.projected, &mut self.mixed)
    }

    pub fn mix_experts(&mut self, step: &Mixture<Vector, Matrix>) -> Result<()> {
        let experts = Experts {
            norm: self.tables.norm(&step.norm),
            router: &step.router,
            gated: self.tables.branch(&step.gated),
            down: self.tables.branch(&step.down),
            used: step.spec.routing.used,
            gate: step.spec.nonlinearity,
            factor: step.factor,
        };
        self.routing.mix(&mut self.products, &experts, self.tokens, &mut self.residual)
    }

    /// An output of the step that has just run, which `is_of_experts` or not.
    pub fn read(&self, output: Output, width: usize, is_of_experts: bool) -> Result<Vec<f32>> {
        let buffer = match output {
            Output::Residual => &self.residual,
            Output::Projected => &self.projected,
            Output::Mixed => &self.mixed,
            Output::Scores => &self.routing.scores,
            Output::Choices => &self.routing.choices,
            Output::Hidden if is_of_experts => &self.routing.hidden,
            Output::Hidden => &self.hidden,
            Output::Logits => &self.logits,
        };
        let mut words = vec![0_u32; self.tokens * width];
        read_checked(&self.products, buffer, bytemuck::cast_slice_mut(&mut words))?;
        let value =
            |word| if output == Output::Choices { word as f32 } else { f32::from_bits(word) };
        Ok(words.into_iter().map(value).collect())
    }

    pub fn logits(&mut self, rows: usize, vocabulary: usize) -> Result<&[f32]> {
        let logits = &mut self.logits_on_host;
        logits.resize(rows * vocabulary, 0.0);
        read_checked(&self.products, &self.logits, bytemuck::cast_slice_mut(logits))?;
        Ok(logits)
    }

    pub fn likeliest(&mut self, rows: usize, vocabulary: usize) -> Result<Vec<u32>> {
        let read = |buffer: &Vector, bytes: &mut [u8]| read_checked(&self.products, buffer, bytes);
        let best = self.likeliest.find(&self.logits, rows, vocabulary, read)?;
        let (tokens, logits): (Vec<_>, Vec<_>) = best.into_iter().unzip();
        check_finite(&logits).map(|()| tokens)
    }
}
