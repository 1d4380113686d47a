//! Loads a rank's part of a model, and learns what all parts together can do.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use tritpack_kernels::ComputeLayout;
use tritpack_ternary::{Architecture, Model, Progress, Result};

use crate::backend::{self, Backend};
use crate::division::{Split, card_turn};
use crate::pass_sizes::PassSizes;
use crate::pipeline::{Pipeline, Stage};
use crate::ranks::Ranks;
use crate::settings::{Device, Settings};
use crate::steps::Program;
use crate::trace::Rounding;

/// What holds for a pass through the back ends of all ranks.
pub(crate) struct Capabilities {
    pub pass_sizes: PassSizes,
    pub overlaps_steps: bool,
    pub rounding: Rounding,
    /// The first rank with each kind of back end.
    pub distinct_ranks: Vec<usize>,
}

/// What a rank tells the others of its back end.
#[derive(Serialize, Deserialize)]
struct Description {
    kernel: String,
    /// The adapter and the layout.
    variant: String,
    pass_sizes: PassSizes,
    overlaps_steps: bool,
    /// For each matrix of its stretch.
    int8_groups: Vec<Option<usize>>,
    queries_in_f16: Vec<usize>,
}

impl Description {
    fn of(backend: &dyn Backend, program: &Program) -> Self {
        let (footprint, rounding) = (backend.footprint(), backend.rounding());
        Self {
            kernel: footprint.kernel.into(),
            variant: format!("{:?} {:?}", footprint.adapter, footprint.layout),
            pass_sizes: backend.pass_sizes(),
            overlaps_steps: backend.overlaps_steps(),
            int8_groups: program
                .matrices()
                .map(|id| rounding.int8_groups.get(&id).copied())
                .collect(),
            queries_in_f16: rounding.queries_in_f16.iter().copied().collect(),
        }
    }
}

pub(crate) struct Loaded {
    /// The steps that this rank takes.
    pub program: Program,
    pub backend: Box<dyn Backend>,
    pub pipeline: Pipeline,
    pub capabilities: Capabilities,
}

impl Loaded {
    /// Every rank takes every step, as one process does.
    pub fn by_rows(
        model: &Model,
        program: Program,
        settings: &Settings,
        progress: &Progress,
    ) -> Result<Self> {
        settings.ranks.record_division(Split::Rows, "by rows".into());
        let backend = backend::load(model, &program, settings, 0, progress)?;
        let capabilities = Capabilities {
            pass_sizes: backend.pass_sizes(),
            overlaps_steps: backend.overlaps_steps(),
            rounding: backend.rounding().clone(),
            distinct_ranks: vec![0],
        };
        let stages = vec![stage(0, &program, model.architecture()?)];
        Ok(Self {
            program,
            backend,
            pipeline: Pipeline::new(Ranks::default(), stages),
            capabilities,
        })
    }

    /// Each rank takes its own of the `stretches` of blocks, which may be empty.
    pub fn by_layers(
        model: &Model,
        whole: &Program,
        stretches: Vec<Range<usize>>,
        settings: &Settings,
        progress: &Progress,
    ) -> Result<Self> {
        let ranks = &settings.ranks;
        let programs: Vec<Program> =
            stretches.iter().map(|own| whole.stretch(own.clone())).collect();
        let program = programs[ranks.rank()].clone();
        let device = if program.steps.is_empty() { Device::Cpu } else { settings.device };
        // Ranks that share a node would time the layouts at once, while memory is scarce. But on one
        // stream they work in turn, each with all the bandwidth for a part of the cores.
        let node = ranks.node();
        let shares_node = ranks.all(node.clone())?.iter().filter(|&own| *own == node).count() > 1;
        let layout = settings.layout.or(shares_node.then_some(ComputeLayout::TwoBit));
        let alone = Settings { device, layout, ..settings.alone() };
        let backend = backend::load(model, &program, &alone, card_turn(settings)?, progress)?;
        // Loading takes each rank its own time, which the others should not spend spinning.
        ranks.meet();
        let descriptions = ranks.all(Description::of(&*backend, &program))?;

        let mut capabilities = Capabilities {
            pass_sizes: PassSizes::up_to(usize::MAX),
            overlaps_steps: false,
            rounding: backend.rounding().clone(),
            distinct_ranks: Vec::new(),
        };
        let Capabilities { pass_sizes, overlaps_steps, rounding, distinct_ranks } =
            &mut capabilities;
        let (mut stages, mut shares) = (Vec::new(), Vec::new());
        let kind = |rank: usize| (&descriptions[rank].kernel, &descriptions[rank].variant);
        for rank in (0..ranks.count()).filter(|&rank| !stretches[rank].is_empty()) {
            let (program, own) = (&programs[rank], &descriptions[rank]);
            *pass_sizes = pass_sizes.and(own.pass_sizes);
            *overlaps_steps |= own.overlaps_steps;
            let groups = program.matrices().zip(&own.int8_groups);
            rounding.int8_groups.extend(groups.filter_map(|(id, &group)| Some((id, group?))));
            rounding.queries_in_f16.extend(&own.queries_in_f16);
            if distinct_ranks.iter().all(|&other| kind(other) != kind(rank)) {
                distinct_ranks.push(rank);
            }
            stages.push(stage(rank, program, model.architecture()?));
            // A layer is two blocks.
            let layers = (stretches[rank].len() - usize::from(program.has_head())) as f64 / 2.0;
            let head = if program.has_head() { " and the head" } else { "" };
            shares.push(format!("{layers}{head} on rank {rank} ({})", own.kernel));
        }
        ranks.record_division(Split::Layers, format!("by layers: {}", shares.join(", ")));
        Ok(Self { program, backend, pipeline: Pipeline::new(ranks.clone(), stages), capabilities })
    }
}

fn stage(rank: usize, program: &Program, architecture: &Architecture) -> Stage {
    Stage {
        rank,
        outputs: program.steps.iter().flat_map(|step| step.outputs(architecture)).collect(),
    }
}
