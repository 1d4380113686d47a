//! How a model is divided among ranks: by rows or by layers, and which rank takes which layers.
//!
//! Each rank measures itself and the link. All then compute the same division from all those figures.

mod cost;
mod machine;
mod memory;
mod stretches;

use std::ops::Range;

use serde::{Deserialize, Serialize};
use tritpack_kernels::Kernel;
use tritpack_ternary::{Error, Model, Result};

use self::cost::{Block, Costs};
use self::machine::{Link, Machine};
use crate::settings::{Device, Settings};
use crate::steps::Program;

/// What each rank holds of a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Split {
    /// A share of every matrix. It needs CPUs and a fast link, and speeds up a single stream.
    Rows,
    /// A stretch of the steps, on any device. It speeds up prompts and several streams on any link.
    Layers,
}

impl Split {
    /// The name that `--split` takes.
    pub fn name(self) -> &'static str {
        match self {
            Self::Rows => "rows",
            Self::Layers => "layers",
        }
    }
}

/// About what a model is loaded for, which decides how it is best divided and kept.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Task {
    /// The tokens of all prompts together.
    pub prompt_tokens: usize,
    /// Whether the logits after each of those are wanted.
    pub scores_prompts: bool,
    /// The tokens that each stream then generates.
    pub tokens: usize,
    /// The texts that are computed at once.
    pub streams: usize,
    /// The most tokens of each.
    pub context: usize,
    /// Whether a pass may begin before the last has ended, as a scheduler's do.
    pub overlaps_passes: bool,
}

impl Task {
    /// Continuing `streams` prompts of `prompt_tokens` by `tokens` each.
    pub fn generating(streams: usize, prompt_tokens: usize, tokens: usize) -> Self {
        Self {
            prompt_tokens: streams.saturating_mul(prompt_tokens),
            scores_prompts: false,
            tokens,
            streams,
            context: prompt_tokens.saturating_add(tokens),
            overlaps_passes: true,
        }
    }

    /// Scoring `tokens` in windows of `context`.
    pub fn scoring(tokens: usize, context: usize) -> Self {
        // One window begins while the one before it ends.
        Self { prompt_tokens: tokens, scores_prompts: true, ..Self::generating(2, context, 0) }
    }

    /// What a verification does: it looks at the result of each pass before it begins the next.
    pub fn verifying() -> Self {
        Self { scores_prompts: true, overlaps_passes: false, ..Self::generating(1, 256, 32) }
    }

    /// Whether passes of a single token take most of its time, loading included.
    pub(crate) fn is_mostly_single_tokens(&self) -> bool {
        /// Loading takes about as long as so many passes.
        const LOADING_PASSES: usize = 16;
        /// A prompt has about so many tokens in the time of one such pass.
        const PROMPT_TOKENS_IN_A_PASS: usize = 4;
        self.streams == 1
            && self.tokens > LOADING_PASSES + self.prompt_tokens / PROMPT_TOKENS_IN_A_PASS
    }
}

/// A turn of a conversation.
impl Default for Task {
    fn default() -> Self {
        Self::generating(1, 256, 256)
    }
}

/// The blocks of `program` that each rank takes, or nothing if they divide it by rows.
pub(crate) fn divide(
    model: &Model,
    program: &Program,
    settings: &Settings,
) -> Result<Option<Vec<Range<usize>>>> {
    let Settings { ranks, split, task, .. } = settings;
    let on_gpu = ranks.all(settings.device)?.iter().position(|&device| device != Device::Cpu);
    if on_gpu.is_none() {
        // Dense products fuse their multiply-adds on every kernel but the scalar one.
        let is_scalar = settings.kernel.unwrap_or_else(Kernel::best).name() == "scalar";
        ranks.agree("arithmetic", if is_scalar { "scalar" } else { "vector" })?;
    }
    match (split, on_gpu) {
        (Some(Split::Rows), None) => return Ok(None),
        (Some(Split::Rows), Some(rank)) => {
            let message = format!("--split rows needs CPUs, and rank {rank} has a GPU");
            return Err(Error::usage(message, "use --split layers, or --device cpu"));
        }
        _ => {}
    }
    // Ranks that were given different work are told so later, by what they differ in.
    let task = &ranks.broadcast(|| *task)?;
    let blocks = Block::all(model, program, task)?;
    let machines = Machine::of_all_ranks(model, program, &blocks, settings)?;
    let costs = Costs { blocks: &blocks, machines: &machines, task };
    let stretches = costs.stretches();
    if split.is_none() && on_gpu.is_none() && costs.fits_by_rows() {
        let architecture = model.architecture()?;
        let link = Link::measure(ranks, architecture.settings.width)?;
        if costs.by_rows(link) < costs.by_layers(&stretches, link, architecture.settings.width) {
            return Ok(None);
        }
    }
    Ok(Some(stretches))
}

/// How many cards the ranks before this one on its node have taken.
pub(crate) fn card_turn(settings: &Settings) -> Result<usize> {
    let Settings { ranks, device, .. } = settings;
    let all = ranks.all((ranks.node(), *device))?;
    Ok(all[..ranks.rank()].iter().filter(|&other| *other == all[ranks.rank()]).count())
}
