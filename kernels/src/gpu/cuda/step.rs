//! Work for the device: a kernel of its own, or a step that a pass can take.

use bytemuck::NoUninit;

use super::Card;
use super::abi::{self, Launch, STAGE_HEADER, WORKER_WARPS, WORKERS};
use super::mailbox::Accesses;

/// What a step does. The order is that of `pass.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    GemvBits,
    GemvBytes,
    GemvPadded,
    GemvEight,
    AttendOne,
    DenseSmall,
    RoundRows,
    NormTwice,
    RotateRows,
    GateRows,
    DeltaNet,
    Route,
    Mix,
}

impl Kind {
    /// The kernel that does just this step, which suits a large batch better.
    fn own_kernel(self) -> Option<&'static str> {
        Some(match self {
            Self::RoundRows => "round_rows",
            Self::NormTwice => "norm_twice",
            Self::RotateRows => "rotate_rows",
            Self::GateRows => "gate_rows",
            Self::DeltaNet => "delta_net",
            Self::Route => "route",
            Self::Mix => "mix",
            _ => return None,
        })
    }
}

/// A kernel that runs passes. Each has one way to unpack weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct PassKernel {
    pub name: &'static str,
    pub table_bytes: usize,
    /// Whether it has every kind of step, and not only the first two.
    pub is_general: bool,
}

impl PassKernel {
    pub const TWO_BIT: Self = Self { name: "pass_two_bit", table_bytes: 0, is_general: true };
    pub const BITCOS: Self = Self { name: "pass_bitcos", table_bytes: 32 << 10, is_general: true };
    pub const ONE_TABLE: Self =
        Self { name: "pass_bitcos_one_table", table_bytes: 1 << 10, is_general: false };
    pub const NO_TABLE: Self =
        Self { name: "pass_bitcos_no_table", table_bytes: 0, is_general: false };
}

/// A step that a pass can take.
pub(super) struct Step {
    pub kind: Kind,
    pub grid: [usize; 2],
    pub scratch_bytes: usize,
    /// The kernel that unpacks its weights, if it has any.
    pub kernel: Option<PassKernel>,
    /// The most that it puts in a stage of the ring.
    pub stage_bytes: usize,
    /// Without this, it and the step after it begin only when all before them are done.
    pub accesses: Option<Accesses>,
    /// Whether the step after it must wait for it.
    pub is_awaited: bool,
    argument: Vec<u8>,
    /// The bytes at the argument's end that the step never reads.
    unused_bytes: usize,
}

impl Step {
    pub fn new(kind: Kind, grid: [usize; 2], argument: &impl NoUninit) -> Self {
        let argument = bytemuck::bytes_of(argument).to_vec();
        Self {
            kind,
            grid,
            scratch_bytes: 0,
            kernel: None,
            stage_bytes: 0,
            accesses: None,
            is_awaited: true,
            argument,
            unused_bytes: 0,
        }
    }

    pub fn with_scratch(self, scratch_bytes: usize) -> Self {
        Self { scratch_bytes, ..self }
    }

    pub fn with_unused(self, unused_bytes: usize) -> Self {
        Self { unused_bytes, ..self }
    }

    /// For a product whose records take at most `record_bytes`, with their scales.
    pub fn with_weights(self, kernel: PassKernel, record_bytes: usize) -> Self {
        // Unpacking BITCOS reads a little past a record.
        let stage_bytes = STAGE_HEADER + WORKER_WARPS * record_bytes + 16;
        Self { kernel: Some(kernel), stage_bytes, ..self }
    }

    /// For attention that takes `stage_bytes` of its cache at a time.
    pub fn with_cache(self, stage_bytes: usize) -> Self {
        Self { stage_bytes, ..self }
    }

    pub fn with_accesses(self, accesses: Accesses) -> Self {
        Self { accesses: Some(accesses), ..self }
    }

    /// As much of its argument as it reads.
    pub fn used_argument(&self) -> &[u8] {
        &self.argument[..self.argument.len() - self.unused_bytes]
    }

    /// What it takes of a pass's argument.
    pub fn bytes(&self) -> usize {
        size_of::<abi::Step>() + self.used_argument().len()
    }

    pub fn item_count(&self) -> usize {
        self.grid[0] * self.grid[1]
    }

    /// The step as a kernel of its own, if its kind has one.
    pub fn alone(&self) -> Option<Launch> {
        Some(Launch {
            kernel: self.kind.own_kernel()?,
            grid: [self.grid[0], self.grid[1], 1],
            threads: WORKERS,
            shared_bytes: self.scratch_bytes,
            needs_cache: false,
            argument: self.argument.clone(),
        })
    }

    /// Whether it does better in a pass, where a processor takes one work item at a time.
    pub fn suits_a_pass(&self, card: &Card) -> bool {
        let is_small = self.item_count() <= 4 * card.processors;
        self.kind.own_kernel().is_none() || (is_small && self.scratch_bytes <= card.scratch_bytes())
    }
}

/// Work for the device.
pub(super) enum Work {
    Launch(Launch),
    Step(Step),
}

impl Work {
    /// Lets the next work run beside this, if the two end up in one pass.
    pub fn let_next_overlap(&mut self) {
        if let Self::Step(step) = self {
            step.is_awaited = false;
        }
    }
}

impl From<Launch> for Work {
    fn from(launch: Launch) -> Self {
        Self::Launch(launch)
    }
}

impl From<Step> for Work {
    fn from(step: Step) -> Self {
        Self::Step(step)
    }
}
