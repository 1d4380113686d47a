//! The embedding, which stays on the host and takes none of the device's memory.

use tritpack_ternary::{Result, Tensor};

use super::Wgpu;
use crate::floats;
use crate::gpu::EmbeddingSource;

/// Its rows are read from the source as they are needed.
pub struct Embedding {
    tensor: Tensor,
    factor: f32,
    /// The signs and the block of the rotation that is undone.
    rotation: Option<(Vec<f32>, usize)>,
}

impl Embedding {
    pub(super) fn new(source: EmbeddingSource<Wgpu>) -> Self {
        let EmbeddingSource { tensor, rotation, factor, .. } = source;
        let rotation = rotation.map(|own| (own.signs[&tensor.shape.columns()].clone(), own.block));
        Self { tensor: tensor.clone(), factor, rotation }
    }

    pub(super) fn rows(&self, tokens: &[u32]) -> Result<Vec<f32>> {
        let width = self.tensor.shape.columns();
        let mut rows = vec![0.0; tokens.len() * width];
        for (row, &token) in rows.chunks_mut(width).zip(tokens) {
            self.tensor.read_values(token as usize..token as usize + 1, row)?;
            if let Some((signs, block)) = &self.rotation {
                floats::hadamard(row, *block);
                floats::multiply(row, signs);
            }
        }
        rows.iter_mut().for_each(|value| *value *= self.factor);
        Ok(rows)
    }
}
