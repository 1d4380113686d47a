//! A weight matrix of either kind on the device.

use tritpack_ternary::{Progress, Result};

use super::dense::DenseMatrix;
use super::ternary::TernaryMatrix;
use super::{Buffer, Handle, Unpacking};
use crate::ComputeLayout;
use crate::gpu::Stack;

pub(super) enum Kind {
    Ternary(Box<TernaryMatrix>),
    Dense(DenseMatrix),
}

/// Weights in a compute layout.
pub struct Matrix {
    pub(super) kind: Kind,
    pub(super) columns: usize,
    pub(super) outputs: usize,
    pub(super) gated: bool,
}

impl Matrix {
    /// Packs `stack` on the current thread pool, and advances `progress` by its weights.
    pub(super) fn load(
        handle: &Handle,
        stack: Stack,
        layout: ComputeLayout,
        progress: &Progress,
    ) -> Result<Self> {
        let kind = match stack.is_ternary() {
            true => Kind::Ternary(Box::new(TernaryMatrix::load(handle, stack, layout, progress)?)),
            false => Kind::Dense(DenseMatrix::load(handle, stack, progress)?),
        };
        let gated = stack.is_gated;
        Ok(Self { kind, columns: stack.columns(), outputs: stack.outputs(), gated })
    }

    pub(super) fn ternary(&self) -> &TernaryMatrix {
        let Kind::Ternary(matrix) = &self.kind else { unreachable!("the matrix is dense") };
        matrix
    }

    /// The memory that it takes, over all experts.
    pub(super) fn bytes(&self) -> u64 {
        match &self.kind {
            Kind::Ternary(matrix) => matrix.buffers.iter().map(Buffer::bytes).sum(),
            Kind::Dense(matrix) => matrix.rows.bytes(),
        }
    }

    /// Chooses how a GEMV unpacks BITCOS.
    pub fn unpack_with(&mut self, unpacking: Unpacking) {
        if let Kind::Ternary(matrix) = &mut self.kind {
            matrix.unpacking = unpacking;
        }
    }
}
