//! The steps on CPU threads, for one rank.
//!
//! A rank computes its own columns of each activation buffer, and the ranks then exchange them.
//! Threads and ranks alike divide a matrix by output rows, so neither changes a single bit.

mod attention;
mod delta_net;
mod experts;
mod products;
mod sample;
mod weights;
mod workspace;

use std::ops::Range;

use tritpack_kernels::sample::{Answer, Query};
use tritpack_kernels::{ComputeLayout, Kernel, Pool, probe};
use tritpack_ternary::{
    Activations, Architecture, Model, Progress, Result, Slot, Tensor, TensorId,
};

use self::attention::{Attention, Caches};
use self::delta_net::Recurrent;
use self::products::Workers;
use self::weights::{Group, InMemory, Vector};
use self::workspace::Workspace;
use crate::backend::{Backend, Footprint, Tally};
use crate::batch::{Batch, State};
use crate::pass_sizes::PassSizes;
use crate::rope::ByRope;
use crate::settings::Settings;
use crate::shard::Shard;
use crate::steps::{self, Program, Step};
use crate::trace::{Output, Rounding};

/// Enough tokens to pay for unpacking the weights. Their int8 activations still fit a 1 MB L2
/// cache at a width of 4,096.
pub(crate) const BATCH_SIZE: usize = 256;

/// With Llama 3's vocabulary, these logits take 33 MB.
const LOGIT_ROWS: usize = 64;

/// Fewer trits than this take under 32 MB and stay in a large L3 cache. Memory is then no limit,
/// and the layout with the least unpacking wins.
const CACHED_TRITS: u64 = 1 << 27;

pub(crate) struct Cpu {
    /// With only the layers whose mixers it has.
    architecture: Architecture,
    /// Its rows are read from the source as they are needed, and take no memory.
    embedding: Tensor,
    steps: Vec<Step<Vector, Group>>,
    pass_sizes: PassSizes,
    footprint: Footprint,
    rounding: Rounding,
    space: Workspace,
}

impl Cpu {
    pub fn load(
        model: &Model,
        program: &Program,
        settings: &Settings,
        progress: &Progress,
    ) -> Result<Self> {
        let ranks = &settings.ranks;
        let shard = Shard::survey(model, program, ranks, progress)?;
        let kernel = settings.kernel.unwrap_or_else(Kernel::best);
        let mut pool = Pool::new(settings.threads)?;
        let layout = match settings.known_layout() {
            Some(layout) => layout,
            None => faster_layout(&shard, &mut pool, kernel, model.activations)?,
        };
        let loader = tritpack_kernels::Loader::new(layout, model.activations, progress);
        let weights = InMemory { shard: &shard, loader, tally: Tally::default() };
        let steps = weights.load(program)?;
        let architecture = program.stateful(shard.architecture);
        let workers = Workers {
            pool,
            kernel,
            epsilon: architecture.settings.norm_epsilon,
            hadamard: architecture.hadamard.clone(),
        };
        let attention = Attention::new(ByRope::load(model, &program.ropes, Ok)?);
        Ok(Self {
            embedding: shard.tensor(TensorId::outer(Slot::Embedding)).clone(),
            steps,
            pass_sizes: match kernel.is_wide() {
                // It reads the weights while it multiplies, as fast for eight tokens as for more.
                true => PassSizes { most_tokens: BATCH_SIZE, overhead_tokens: 1 },
                false => PassSizes::up_to(BATCH_SIZE),
            },
            footprint: weights.tally.footprint(kernel.name(), layout),
            rounding: weights.rounding(program, model.activations),
            space: Workspace::new(workers, attention, ranks.clone(), architecture.settings.width),
            architecture,
        })
    }
}

fn faster_layout(
    shard: &Shard,
    pool: &mut Pool,
    kernel: Kernel,
    activations: Activations,
) -> Result<ComputeLayout> {
    let counts = shard.counts();
    if counts.total() < CACHED_TRITS {
        return Ok(ComputeLayout::TwoBit);
    }
    probe::faster_layout(pool, kernel, counts.zero as f64 / counts.total() as f64, activations)
}

impl Backend for Cpu {
    fn footprint(&self) -> &Footprint {
        &self.footprint
    }

    fn rounding(&self) -> &Rounding {
        &self.rounding
    }

    fn overlaps_steps(&self) -> bool {
        false
    }

    fn pass_sizes(&self) -> PassSizes {
        self.pass_sizes
    }

    fn new_caches(&self, capacity: usize) -> Result<State> {
        let caches = Caches::new(&self.architecture, &self.space.ranks, capacity)?;
        let bytes = caches.bytes();
        Ok(State::new(caches, bytes))
    }

    fn copy_caches(&self, from: &State, to: &mut State, tokens: usize) -> Result<()> {
        to.get_mut::<Caches>().copy_from(from.get(), tokens);
        Ok(())
    }

    fn new_recurrent(&self) -> Result<State> {
        let recurrent = Recurrent::new(&self.architecture, &self.space.ranks)?;
        let bytes = recurrent.bytes();
        Ok(State::new(recurrent, bytes))
    }

    fn copy_recurrent(&self, from: &State, to: &mut State) -> Result<()> {
        to.get_mut::<Recurrent>().copy_from(from.get());
        Ok(())
    }

    fn resume(&mut self, batch: &Batch, residual: &[f32]) -> Result<()> {
        self.space.resume(batch, residual);
        Ok(())
    }

    fn run(&mut self, steps: Range<usize>, batch: &mut Batch) -> Result<()> {
        let space = &mut self.space;
        for step in &self.steps[steps] {
            match step {
                &Step::Embed { factor, is_rotated } => {
                    let embedded = space.embed(&self.embedding, factor, is_rotated, batch);
                    space.ranks.fail_together(embedded)?;
                }
                Step::Project(projection) => space.project(projection),
                Step::Attend(attend) => space.attend(attend, batch)?,
                Step::Recur(recur) => space.recur(recur, batch),
                Step::Narrow => space.narrow(batch),
                Step::Experts(mixture) => space.mix_experts(mixture),
            }
        }
        Ok(())
    }

    fn read(&mut self, step: usize, output: Output, width: usize) -> Result<Vec<f32>> {
        Ok(self.space.read(&self.steps[step], output, width))
    }

    fn logits(&mut self, _: &Batch) -> Result<&[f32]> {
        let Workspace { ranks, logits, .. } = &mut self.space;
        ranks.gather(logits, self.architecture.settings.vocabulary, 1);
        Ok(logits)
    }

    fn logit_rows(&self) -> usize {
        LOGIT_ROWS
    }

    fn sample(&mut self, _: &Batch, rows: Range<usize>, queries: &[Query]) -> Result<Vec<Answer>> {
        self.space.project_rows(steps::head(&self.steps), rows);
        self.space.sample(queries, self.architecture.settings.vocabulary)
    }
}
