//! What a product needs besides its matrix: its input, its output and scratch memory.

use std::ops::Range;

use tritpack_ternary::{Activations, Nonlinearity, Result};

use super::abi::{self, Address, TILE};
use super::mailbox::{Accesses, floats};
use super::{Buffer, Handle};
use crate::gpu::Finish;

/// Room in `out` for `rows` of `width`.
pub(super) fn output(
    finish: Finish,
    out: &mut Buffer<f32>,
    rows: usize,
    width: usize,
) -> Result<abi::Output> {
    let (values, finish, factor) = match finish {
        Finish::Store(factor) => (out.reserve(rows * width)?, 0, factor),
        Finish::Add(factor) => (out.span(0, rows * width), 1, factor),
        Finish::Gate(Nonlinearity::Silu) => (out.reserve(rows * width)?, 2, 1.0),
        Finish::Gate(Nonlinearity::SquaredRelu) => (out.reserve(rows * width)?, 3, 1.0),
        Finish::Gate(Nonlinearity::ClampedSilu(limit)) => (out.reserve(rows * width)?, 4, limit),
    };
    Ok(abi::Output { values, width: width as u32, stride: width as u32, finish, factor })
}

impl abi::Output {
    /// Whether it stores the sums as they are.
    pub(super) fn is_plain(&self) -> bool {
        (self.finish, self.factor) == (0, 1.0)
    }

    /// The values that come of these `tiles`. A gated one gives half as many as it has rows.
    pub(super) fn narrowed(self, tiles: &Range<usize>) -> Self {
        let rows = if self.finish >= 2 { TILE / 2 } else { TILE };
        let [first, end] =
            [tiles.start, tiles.end].map(|tile| self.width.min((tile * rows) as u32));
        Self { values: floats(self.values, first as usize).end, width: end - first, ..self }
    }
}

/// Which expert each job goes to. All null for a matrix without experts.
#[derive(Clone, Copy, Default)]
pub(super) struct Routes {
    pub experts: Address,
    pub queues: Address,
    pub queue_lengths: Address,
}

/// A product, short of its matrix.
#[derive(Clone, Copy)]
pub(super) struct Product {
    pub input: abi::Input,
    pub out: abi::Output,
    pub tokens: usize,
    pub jobs: usize,
    pub routes: Routes,
}

impl Product {
    /// The rows of the input.
    pub fn rows(&self) -> usize {
        self.jobs / self.input.jobs_per_row.value as usize
    }

    /// That of a step which does all of it.
    pub fn accesses(&self) -> Accesses {
        let abi::Output { values, width, stride, .. } = self.out;
        let input = floats(self.input.values, self.rows() * self.input.columns as usize);
        let output = floats(values, (self.jobs - 1) * stride as usize + width as usize);
        Accesses { posts: self.jobs == 1 || stride == width, ..Accesses::new(input, output) }
    }
}

/// The settings of a model's projections, and scratch memory that grows to the largest of them.
pub(super) struct Projector {
    pub handle: Handle,
    pub activations: Activations,
    pub codes: Buffer<i8>,
    pub group_scales: Buffer<f32>,
    pub token_scales: Buffer<f32>,
    pub expanded: Buffer<u8>,
    /// The sums of a product whose columns are cut into parts.
    pub parts: Buffer<f32>,
    pub staged: Buffer<f32>,
    pub transformed: Buffer<f32>,
    /// The products of a gate and its input that are multiplied apart.
    pub ungated: Buffer<f32>,
}

impl Projector {
    pub fn new(handle: &Handle, activations: Activations) -> Self {
        Self {
            handle: handle.clone(),
            activations,
            codes: handle.buffer(),
            group_scales: handle.buffer(),
            token_scales: handle.buffer(),
            expanded: handle.buffer(),
            parts: handle.buffer(),
            staged: handle.buffer(),
            transformed: handle.buffer(),
            ungated: handle.buffer(),
        }
    }
}
