//! The embedding, which stays on the host and takes none of the device's memory.

use tritpack_ternary::Result;

use super::Wgpu;
use crate::floats;
use crate::gpu::{Embedding, Rotation};

/// Reads the rows of `tokens` from the source.
pub(super) fn rows(embedding: Embedding<Wgpu>, tokens: &[u32]) -> Result<Vec<f32>> {
    let width = embedding.tensor.shape.columns();
    let mut rows = vec![0.0; tokens.len() * width];
    for (row, &token) in rows.chunks_mut(width).zip(tokens) {
        embedding.tensor.read_values(token as usize..token as usize + 1, row)?;
        if let Some(Rotation { signs, block }) = embedding.rotation {
            floats::hadamard(row, block);
            floats::multiply(row, &signs.host);
        }
    }
    rows.iter_mut().for_each(|value| *value *= embedding.factor);
    Ok(rows)
}
