//! Measures each rank's speed and memory, and the link between them.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tritpack_kernels::{Pool, probe};
use tritpack_ternary::{Model, Progress, Result, Slot, TensorId};

use super::cost::{Block, matrix_bytes};
use super::{card_turn, memory};
use crate::backend::{self, Backend};
use crate::batch::{Batch, Sequence, Wanted};
use crate::pass_sizes::PassSizes;
use crate::pipeline::unless_fault;
use crate::ranks::Ranks;
use crate::rope::RopeClass;
use crate::settings::{Device, Settings};
use crate::steps::Program;
use crate::system::processor_name;
use crate::trace::Output;

/// A batch in which unpacking the weights no longer counts for much.
const TRIAL_TOKENS: usize = 32;

/// Each time is the least of so many, since other work can only add to it.
const ROUNDS: usize = 8;

/// Ranks whose times are within this factor count as equal. Trials on one machine differ by less.
const SAME_SPEED: f64 = 1.15;

/// The same for equal CPUs. A trial is short, and may meet a moment in which other work takes half
/// of a core.
const SAME_SPEED_ON_EQUAL_CPUS: f64 = 2.5;

/// Fewer bytes than the first stay in a large L3 cache, and the second are enough to overflow it.
const BANDWIDTH_BYTES: [u64; 2] = [32 << 20, 256 << 20];

/// What a rank can do.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Machine {
    /// The seconds for each weight of a pass that has one token.
    pub first_token: f64,
    /// What each further token adds to those.
    pub further_token: f64,
    /// The seconds for reading a byte of the weights, where the trial's own stay in a cache.
    pub byte: f64,
    /// The bytes that it has for its blocks.
    pub memory: u64,
    /// The passes that it takes.
    pub passes: PassSizes,
}

impl Machine {
    /// Has all ranks time the first block at once, as they will work later.
    pub fn of_all_ranks(
        model: &Model,
        program: &Program,
        blocks: &[Block],
        settings: &Settings,
    ) -> Result<Vec<Self>> {
        let ranks = &settings.ranks;
        let mut trial = Trial::load(model, program, settings)?;
        ranks.meet();
        let first_token = trial.seconds(1)? / blocks[0].weights;
        let passes = trial.backend.pass_sizes();
        let tokens = TRIAL_TOKENS.min(passes.most_tokens);
        let batch = trial.seconds(tokens)? / blocks[0].weights;
        let further_token = (batch - first_token).max(0.0) / (tokens - 1).max(1) as f64;

        let kernel = trial.backend.footprint().kernel.to_owned();
        let cpu = processor_name().filter(|_| settings.device == Device::Cpu);
        let cpus = ranks.all(cpu.map(|name| (name, kernel, settings.threads)))?;
        let mut memory = memory::own_share(ranks, settings.device, &*trial.backend)?;
        drop(trial);
        if ranks.rank() == 0 && settings.device == Device::Cuda {
            let embedding = model.tensors_by_id()?[&TensorId::outer(Slot::Embedding)];
            memory = memory.saturating_sub(matrix_bytes(embedding));
        }
        let share = blocks.iter().map(|block| block.held_bytes).sum::<u64>() / ranks.count() as u64;
        let [least, most] = BANDWIDTH_BYTES;
        let bytes = share.min(memory).min(most);
        let byte = match settings.device {
            Device::Cpu if bytes > least => {
                1.0 / probe::read_bandwidth(&mut Pool::new(settings.threads)?, bytes as usize)?
            }
            _ => 0.0,
        };

        let mut all = ranks.all(Self { first_token, further_token, byte, memory, passes })?;
        for cpu in cpus.iter().filter(|cpu| cpu.is_some()).collect::<BTreeSet<_>>() {
            let equal = all.iter_mut().zip(&cpus).filter(|(_, other)| *other == cpu);
            even_out(equal.map(|(own, _)| own).collect(), SAME_SPEED_ON_EQUAL_CPUS);
        }
        even_out(all.iter_mut().collect(), SAME_SPEED);
        Ok(all)
    }
}

/// Makes times equal that are within a `factor` of a shorter one.
fn even_out(mut machines: Vec<&mut Machine>, factor: f64) {
    let kinds: [fn(&mut Machine) -> &mut f64; 3] =
        [|own| &mut own.first_token, |own| &mut own.further_token, |own| &mut own.byte];
    for kind in kinds {
        let mut times: Vec<_> = machines.iter_mut().map(|own| kind(own)).collect();
        times.sort_by(|a, b| a.total_cmp(b));
        let mut level = 0.0;
        for time in times {
            if *time > level * factor {
                level = *time;
            }
            *time = level;
        }
    }
}

/// The first mixer on this rank's device, with random trits so that none of the model's are read.
struct Trial {
    backend: Box<dyn Backend>,
    steps: usize,
    width: usize,
}

impl Trial {
    fn load(model: &Model, program: &Program, settings: &Settings) -> Result<Self> {
        const ZERO_DENSITY: f64 = 0.4;
        let mut program = program.stretch(0..1);
        // The embedding is left out.
        program.steps.remove(0);
        let names: Vec<String> = program.matrices().map(|id| id.to_string()).collect();
        let mut model = model.clone();
        for tensor in &mut model.tensors {
            if tensor.is_ternary() && names.contains(&tensor.name) {
                let group = model.activations.group(tensor.shape.columns());
                *tensor =
                    probe::random_tensor(&tensor.name, tensor.shape.clone(), ZERO_DENSITY, group)?;
            }
        }
        let card = card_turn(settings)?;
        let backend =
            backend::load(&model, &program, &settings.alone(), card, &Progress::default())?;
        let width = model.architecture()?.settings.width;
        Ok(Self { backend, steps: program.steps.len(), width })
    }

    fn seconds(&mut self, tokens: usize) -> Result<f64> {
        let Self { backend, steps, width } = self;
        let mut sequence = Sequence::new(&**backend, tokens, RopeClass::Short)?;
        let residual = vec![0.0; tokens * *width];
        let mut best = Duration::MAX;
        for _ in 0..ROUNDS {
            let mut batch = Batch::of(&mut sequence, &vec![0; tokens], Wanted::None);
            let start = Instant::now();
            backend.resume(&batch, &residual)?;
            let outcome = backend.run(0..*steps, &mut batch);
            let outcome = outcome.and_then(|()| backend.read(*steps - 1, Output::Residual, *width));
            // What the model cannot compute is for a real pass to report.
            drop(unless_fault(outcome)?);
            best = best.min(start.elapsed());
        }
        Ok(best.as_secs_f64())
    }
}

/// What an all-gather takes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Link {
    /// The seconds for one of any size.
    pub latency: f64,
    /// What each value adds to those.
    pub value: f64,
}

impl Link {
    /// Times exchanges of one row of `width` values and of many. Every rank gets the same result.
    pub fn measure(ranks: &Ranks, width: usize) -> Result<Self> {
        const MANY_ROWS: usize = 64;
        let median = |rows: usize, rounds: usize| {
            let mut values = vec![0.0; rows * width];
            let time = |_| {
                let start = Instant::now();
                ranks.gather(&mut values, width, 1);
                start.elapsed().as_secs_f64()
            };
            let mut times: Vec<f64> = (0..rounds).map(time).collect();
            times.sort_by(f64::total_cmp);
            times[rounds / 2]
        };
        // Ranks leave one exchange at different times, so only a run of them has a steady pace.
        let all = ranks.all([median(1, 21), median(MANY_ROWS, 5)])?;
        let [one, many] = [0, 1].map(|size| all.iter().map(|own| own[size]).fold(0.0, f64::max));
        let row = (many - one).max(0.0) / (MANY_ROWS - 1) as f64;
        Ok(Self { latency: (one - row).max(0.0), value: row / width as f64 })
    }
}
