//! Predicts how long a task takes in each split. `docs/nodes.md` has the formula.

use std::ops::Range;

use tritpack_ternary::{Architecture, Axis, Layer, Model, Result, Tensor, TensorId};

use super::Task;
use super::machine::{Link, Machine};
use super::stretches::{self, Load};
use crate::cpu::BATCH_SIZE;
use crate::pass_sizes::PassSizes;
use crate::steps::{Finish, Program, Step};

/// What a mixer, a feed-forward part or the head asks of a rank.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Block {
    /// The weights that a token is multiplied by.
    pub weights: f64,
    /// The bytes that those take.
    read_bytes: f64,
    /// All its weights, and its state for all streams.
    pub held_bytes: u64,
    /// The all-gathers that it takes by rows.
    exchanges: f64,
    /// The values of a token in those.
    exchanged_values: f64,
    is_head: bool,
}

/// About what a matrix takes in memory. A trit has two bits, and a share of its scale.
pub(super) fn matrix_bytes(tensor: &Tensor) -> u64 {
    let weights = tensor.shape.weights();
    tensor.encoding().map_or(weights * 9 / 32, |own| own.bytes(weights as usize) as u64)
}

fn state_bytes(layer: &Layer, context: usize) -> u64 {
    let cache = layer.attention().map_or(0, |own| 2 * own.kv_heads * own.head_size * context * 2);
    let recurrent = layer.delta_net().map_or(0, |own| own.values() * own.key_size * 4);
    (cache + recurrent) as u64
}

/// The length of the rows that ranks exchange in a step, if they divide it by rows.
fn exchanged(step: &Step, architecture: &Architecture, task: &Task) -> Vec<usize> {
    let width = architecture.settings.width;
    let widths = || step.outputs(architecture).into_iter().map(|(_, width)| width).collect();
    match step {
        Step::Embed { .. } => vec![0],
        Step::Attend(step) => vec![step.spec.heads * step.spec.head_size],
        Step::Experts(step) => vec![step.spec.routing.used * step.spec.hidden, width],
        // A greedy choice needs only each rank's best.
        Step::Project(own) if matches!(own.finish, Finish::Logits(_)) && !task.scores_prompts => {
            vec![0]
        }
        Step::Project(_) | Step::Recur(_) | Step::Narrow => widths(),
    }
}

impl Block {
    pub fn all(model: &Model, program: &Program, task: &Task) -> Result<Vec<Self>> {
        let architecture = model.architecture()?;
        let tensors = model.tensors_by_id()?;
        let context = task.context.min(architecture.settings.context);
        let used_share = |id: TensorId| {
            let layer = id.layer.filter(|_| matches!(id.slot.axes(), [Axis::Experts, _, _]));
            let routing = layer.and_then(|layer| architecture.layers[layer].feed_forward.routing());
            routing.map_or(1.0, |routing| routing.used as f64 / routing.count as f64)
        };
        let of_block = |index| {
            let own = program.stretch(index..index + 1);
            let mut block = Self { is_head: own.has_head(), ..Self::default() };
            for id in own.matrices() {
                let bytes = matrix_bytes(tensors[&id]);
                block.weights += used_share(id) * tensors[&id].shape.weights() as f64;
                block.read_bytes += used_share(id) * bytes as f64;
                block.held_bytes += bytes;
            }
            for layer in own.mixers() {
                let bytes = state_bytes(&architecture.layers[layer], context);
                block.held_bytes += bytes * task.streams.min(BATCH_SIZE) as u64;
            }
            for values in own.steps.iter().flat_map(|step| exchanged(step, architecture, task)) {
                block.exchanges += 1.0;
                block.exchanged_values += values as f64;
            }
            block
        };
        Ok((0..program.blocks().count()).map(of_block).collect())
    }
}

/// So many passes of so many tokens each.
#[derive(Clone, Copy)]
struct Passes {
    count: f64,
    tokens: f64,
    has_head: bool,
}

impl Passes {
    fn reach(self, block: &Block) -> bool {
        self.has_head || !block.is_head
    }

    /// The time of one of them in `blocks`, which either memory or arithmetic limits.
    fn seconds(self, blocks: &[Block], machine: &Machine) -> f64 {
        let per_weight = machine.first_token + (self.tokens - 1.0) * machine.further_token;
        let of_block =
            |block: &Block| (block.weights * per_weight).max(block.read_bytes * machine.byte);
        blocks.iter().filter(|block| self.reach(block)).map(of_block).sum()
    }
}

pub(super) struct Costs<'a> {
    pub blocks: &'a [Block],
    pub machines: &'a [Machine],
    pub task: &'a Task,
}

impl Costs<'_> {
    /// The passes for the prompts and those that generate, if `depth` are in flight at once.
    fn passes(&self, depth: usize) -> [Passes; 2] {
        let Task { prompt_tokens, scores_prompts, tokens, streams, .. } = *self.task;
        let sizes = self.machines.iter().map(|machine| machine.passes).reduce(PassSizes::and);
        let sizes = sizes.expect("a job has a rank");
        let piece = sizes.piece_length(prompt_tokens, depth).min(prompt_tokens).max(1);
        let groups = streams.min(depth) as f64;
        let prompts = Passes {
            count: prompt_tokens.div_ceil(piece) as f64,
            tokens: piece as f64,
            has_head: scores_prompts,
        };
        [
            prompts,
            Passes {
                count: tokens as f64 * groups,
                tokens: streams as f64 / groups,
                has_head: true,
            },
        ]
    }

    fn depth(&self) -> usize {
        if self.task.overlaps_passes { self.machines.len().min(self.blocks.len()) } else { 1 }
    }

    /// The blocks that each rank takes by layers.
    pub fn stretches(&self) -> Vec<Range<usize>> {
        let passes = self.passes(self.depth());
        let bytes = running_sums(self.blocks.iter().map(|block| block.held_bytes));
        let seconds = self.machines.iter().map(|machine| {
            let of_block = |block| passes.map(|own| own.count * own.seconds(block, machine));
            running_sums(self.blocks.chunks(1).map(|block| of_block(block).iter().sum::<f64>()))
        });
        let seconds: Vec<Vec<f64>> = seconds.collect();
        stretches::cut(self.blocks.len(), self.machines.len(), |rank, Range { start, end }| Load {
            excess_bytes: (bytes[end] - bytes[start]).saturating_sub(self.machines[rank].memory),
            seconds: seconds[rank][end] - seconds[rank][start],
        })
    }

    /// Whether each rank has room for an equal share.
    pub fn fits_by_rows(&self) -> bool {
        let bytes: u64 = self.blocks.iter().map(|block| block.held_bytes).sum();
        self.machines.iter().all(|machine| bytes / self.machines.len() as u64 <= machine.memory)
    }

    /// The task's seconds by rows, where every exchange waits for the slowest rank.
    pub fn by_rows(&self, link: Link) -> f64 {
        let of_passes = |passes: Passes| {
            let alone = self.machines.iter().map(|machine| passes.seconds(self.blocks, machine));
            let exchanges = self.blocks.iter().filter(|block| passes.reach(block)).map(|block| {
                block.exchanges * link.latency + passes.tokens * block.exchanged_values * link.value
            });
            let compute = alone.fold(0.0, f64::max) / self.machines.len() as f64;
            passes.count * (compute + exchanges.sum::<f64>())
        };
        self.passes(1).map(of_passes).iter().sum()
    }

    /// The task's seconds by layers, with a residual stream of `width`.
    pub fn by_layers(&self, stretches: &[Range<usize>], link: Link, width: usize) -> f64 {
        // The time of the slowest stage, and that of one pass through all.
        let times = |passes: Passes| {
            let hop = link.latency + passes.tokens * width as f64 * link.value;
            let stages = stretches.iter().zip(self.machines);
            let stages = stages
                .map(|(own, machine)| hop + passes.seconds(&self.blocks[own.clone()], machine));
            stages.fold((0.0_f64, 0.0), |(slowest, all), own| (slowest.max(own), all + own))
        };
        let depth = self.depth();
        let [prompts, generating] = self.passes(depth);
        let (slowest, all) = times(prompts);
        let prefill = all + (prompts.count - 1.0) * slowest.max(all / depth as f64);
        let (slowest, all) = times(generating);
        prefill + generating.count * slowest.max(all / self.task.streams.min(depth) as f64)
    }
}

/// The sum of none of `values`, of the first, of the first two, and so on.
fn running_sums<T: Copy + Default + std::ops::Add<Output = T>>(
    values: impl Iterator<Item = T>,
) -> Vec<T> {
    let mut sums = vec![T::default()];
    values.for_each(|value| sums.push(sums[sums.len() - 1] + value));
    sums
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether rows win on two cores with a model like Bonsai 8B, over a link of so many Gbit/s.
    fn prefers_rows(task: Task, gigabits: f64, latency: f64) -> bool {
        let block = Block {
            weights: 1e8,
            read_bytes: 2.8e7,
            exchanges: 2.0,
            exchanged_values: 12_288.0,
            ..Block::default()
        };
        let machine = Machine {
            first_token: 8e-12,
            further_token: 3e-12,
            byte: 4e-11,
            memory: 0,
            passes: PassSizes::up_to(BATCH_SIZE),
        };
        let costs = Costs { blocks: &[block; 72], machines: &[machine; 2], task: &task };
        let link = Link { latency, value: 16e-9 / gigabits };
        costs.by_rows(link) < costs.by_layers(&costs.stretches(), link, 4096)
    }

    #[test]
    fn the_split_follows_the_link_and_the_task() {
        let one_stream = Task::generating(1, 16, 128);
        assert!(prefers_rows(one_stream, 25.0, 2e-5));
        assert!(!prefers_rows(one_stream, 1.0, 2e-3));
        assert!(!prefers_rows(Task::generating(8, 16, 128), 1.0, 2e-4));
        assert!(!prefers_rows(Task::scoring(4096, 512), 1.0, 2e-4));
        assert!(prefers_rows(Task::scoring(64, 512), 200.0, 3e-6));
    }
}
