//! The steps on a GPU of any kind. Token ids and queries go in, and answers or the wanted logits
//! come back. Everything between stays on the device.

mod constants;
mod states;
mod weights;
mod workspace;

use std::ops::Range;
use std::sync::Arc;

use rayon::prelude::*;
use tritpack_kernels::gpu::Gpu;
use tritpack_kernels::sample::{Answer, Query};
use tritpack_ternary::{Architecture, Model, Progress, Result};

use self::constants::Constants;
use self::states::{cache_shapes, recurrent_shapes};
use self::weights::GpuLoader;
use self::workspace::Workspace;
use crate::backend::{Backend, Footprint, Tally};
use crate::batch::{Batch, State};
use crate::pass_sizes::PassSizes;
use crate::settings::Settings;
use crate::shard::Shard;
use crate::steps::{self, Program, Step};
use crate::trace::{Output, Rounding};

/// Enough rows for the head's product and the sampling to fill a large card. With Llama 3's
/// vocabulary their logits take 131 MB.
const LOGIT_ROWS: usize = 256;

pub(crate) struct GpuBackend<G: Gpu> {
    /// With only the layers whose mixers it has.
    architecture: Architecture,
    /// A head that is tied to the embedding may share its matrix with it.
    steps: Vec<Step<G::Buffer, Arc<G::Matrix>>>,
    batch_size: usize,
    footprint: Footprint,
    rounding: Rounding,
    space: Workspace<G>,
}

impl<G: Gpu> GpuBackend<G> {
    pub fn load(
        model: &Model,
        program: &Program,
        settings: &Settings,
        card: usize,
        progress: &Progress,
    ) -> Result<Self> {
        // The device and the model's sizes are checked before any weight is read.
        let gpu = G::open(card, model.activations)?;
        let architecture = model.architecture()?;
        G::check_shapes(architecture)?;
        let (compiled, shard) = rayon::join(
            || gpu.compile(),
            || Shard::survey(model, program, &settings.ranks, progress),
        );
        let shard = compiled.and(shard)?;
        let layout =
            settings.known_layout().map_or_else(|| gpu.faster_layout(shard.counts()), Ok)?;
        let loader =
            GpuLoader { gpu: &gpu, shard: &shard, layout, progress, tally: Tally::default() };
        let embeds = G::EMBEDS && program.embeds();
        let is_tied = architecture.settings.tied && program.has_head();
        gpu.require("the model", loader.least_bytes(program, embeds && !is_tied))?;

        let (steps, embedding) = rayon::join(
            || program.steps.par_iter().map(|step| step.load(&loader)).collect::<Result<Vec<_>>>(),
            || (embeds && !is_tied).then(|| loader.embedding()).transpose(),
        );
        let (steps, mut embedding) = (steps?, embedding?);
        let mut footprint = loader.tally.footprint(G::NAME, layout);
        footprint.adapter = gpu.adapter();
        footprint.weight_bytes += embedding.as_deref().map_or(0, G::matrix_bytes);
        if embeds && is_tied {
            embedding = Some(steps::head(&steps).branches[0].matrices.clone());
        }
        let rounding = loader.rounding(program, model.activations);
        let batch_size = batch_size(&gpu, architecture, program, &steps);
        let constants = Constants::load(&gpu, model, program, &shard, embedding)?;
        let space = Workspace::new(gpu, constants, architecture.settings.width)?;
        let architecture = program.stateful(architecture);
        Ok(Self { architecture, steps, batch_size, footprint, rounding, space })
    }
}

fn batch_size<G: Gpu>(
    gpu: &G,
    architecture: &Architecture,
    program: &Program,
    steps: &[Step<G::Buffer, Arc<G::Matrix>>],
) -> usize {
    let outputs = program.steps.iter().flat_map(|step| step.outputs(architecture));
    let widest = outputs.map(|(_, width)| width).fold(1, usize::max);
    let matrices = steps.iter().flat_map(|step| {
        let visits = match step {
            Step::Experts(mixture) => mixture.spec.routing.used,
            _ => 1,
        };
        step.matrices().into_iter().map(move |matrix| (&**matrix, visits))
    });
    gpu.batch_size(widest, &matrices.collect::<Vec<_>>())
}

impl<G: Gpu> Backend for GpuBackend<G> {
    fn footprint(&self) -> &Footprint {
        &self.footprint
    }

    fn rounding(&self) -> &Rounding {
        &self.rounding
    }

    fn overlaps_steps(&self) -> bool {
        true
    }

    fn pass_sizes(&self) -> PassSizes {
        PassSizes::up_to(self.batch_size)
    }

    fn free_memory(&self) -> Result<Option<(usize, u64)>> {
        self.space.gpu.free_memory()
    }

    fn new_caches(&self, capacity: usize) -> Result<State> {
        let shapes = cache_shapes::<G>(&self.architecture, capacity);
        states::new(&self.space.gpu, format_args!("the KV cache for {capacity} tokens"), shapes)
    }

    fn copy_caches(&self, from: &State, to: &mut State, tokens: usize) -> Result<()> {
        states::copy(&self.space.gpu, from, to, cache_shapes::<G>(&self.architecture, tokens))
    }

    fn new_recurrent(&self) -> Result<State> {
        let shapes = recurrent_shapes::<G>(&self.architecture);
        states::new(&self.space.gpu, "the recurrent state", shapes)
    }

    fn copy_recurrent(&self, from: &State, to: &mut State) -> Result<()> {
        states::copy(&self.space.gpu, from, to, recurrent_shapes::<G>(&self.architecture))
    }

    fn resume(&mut self, batch: &Batch, residual: &[f32]) -> Result<()> {
        self.space.resume(batch, residual)
    }

    fn run(&mut self, steps: Range<usize>, batch: &mut Batch) -> Result<()> {
        // The device takes the first fifth of the steps while the host describes the rest, which
        // for BitNet 2B4T on an H100 under CUDA takes the host as long as a seventh takes the card.
        let head_start = self.steps.len() / 5;
        let space = &mut self.space;
        for index in steps {
            if index == head_start {
                space.gpu.start()?;
            }
            match &self.steps[index] {
                &Step::Embed { factor, is_rotated } => space.begin(factor, is_rotated, batch)?,
                Step::Project(projection) => space.project(projection, batch.wanted_rows())?,
                Step::Attend(attend) => space.attend(attend, batch)?,
                Step::Recur(recur) => space.recur(recur, batch)?,
                // The head alone is worth sparing, and it picks its own rows.
                Step::Narrow => {}
                Step::Experts(mixture) => space.mix_experts(mixture)?,
            }
        }
        Ok(())
    }

    fn start(&mut self) -> Result<()> {
        self.space.gpu.start()
    }

    fn read(&mut self, _step: usize, output: Output, width: usize) -> Result<Vec<f32>> {
        self.space.read(output, width)
    }

    fn logits(&mut self, batch: &Batch) -> Result<&[f32]> {
        self.space.logits(batch.wanted_rows().count(), self.architecture.settings.vocabulary)
    }

    fn logit_rows(&self) -> usize {
        LOGIT_ROWS
    }

    fn sample(
        &mut self,
        batch: &Batch,
        rows: Range<usize>,
        queries: &[Query],
    ) -> Result<Vec<Answer>> {
        let wanted = batch.wanted_rows().skip(rows.start).take(rows.len());
        self.space.project(steps::head(&self.steps), wanted)?;
        self.space.sample(queries, self.architecture.settings.vocabulary)
    }
}
