//! Tensors that take the same input, as the rows of one matrix, so that one launch serves all.

use std::ops::Range;

use rayon::prelude::*;
use tritpack_ternary::{Result, Survey, Tensor};

use super::abi::TILE;

/// A tensor, with its survey if it is ternary.
pub type Part<'a> = (&'a Tensor, Option<&'a Survey>);

/// How tensors of equal width make up a matrix. Each expert has a matrix of its own.
#[derive(Clone, Copy)]
pub enum Stack<'a> {
    /// One below the other.
    Rows(&'a [Part<'a>]),
    /// A gate and its input. A tile has eight rows of each, so that a pair ends up in one lane.
    Gated(&'a [Part<'a>; 2]),
}

/// The rows that one tensor gives to a stretch of tiles.
pub(super) struct Share<'a> {
    pub part: Part<'a>,
    pub rows: Range<usize>,
    first_place: usize,
    gated: bool,
}

impl Share<'_> {
    /// Where a row of the tensor goes in the stretch.
    pub fn place(&self, row: usize) -> usize {
        let row = row - self.rows.start;
        self.first_place + if self.gated { row / (TILE / 2) * TILE + row % (TILE / 2) } else { row }
    }
}

impl<'a> Stack<'a> {
    pub(super) fn parts(self) -> &'a [Part<'a>] {
        match self {
            Self::Rows(parts) => parts,
            Self::Gated(parts) => parts,
        }
    }

    pub(super) fn columns(self) -> usize {
        self.parts()[0].0.shape.columns()
    }

    pub(super) fn experts(self) -> usize {
        let shape = &self.parts()[0].0.shape;
        shape.rows() / shape.matrix_rows()
    }

    /// The values that a product gives.
    pub(super) fn outputs(self) -> usize {
        match self {
            Self::Rows(parts) => parts.iter().map(|(tensor, _)| tensor.shape.matrix_rows()).sum(),
            Self::Gated([(gate, _), _]) => gate.shape.matrix_rows(),
        }
    }

    /// The tiles of one expert.
    pub(super) fn tiles(self) -> usize {
        self.outputs().div_ceil(if matches!(self, Self::Gated(_)) { TILE / 2 } else { TILE })
    }

    fn shares(self, expert: usize, tiles: Range<usize>) -> Vec<Share<'a>> {
        let gated = matches!(self, Self::Gated(_));
        let mut above = 0;
        let share = |(index, &part): (usize, &Part<'a>)| {
            let height = part.0.shape.matrix_rows();
            let per_tile = if gated { TILE / 2 } else { TILE };
            let row = |tile: usize| (tile * per_tile).saturating_sub(above).min(height);
            let rows = expert * height + row(tiles.start)..expert * height + row(tiles.end);
            let first_place =
                if gated { index * per_tile } else { above.saturating_sub(tiles.start * TILE) };
            above += if gated { 0 } else { height };
            Share { part, rows, first_place, gated }
        };
        self.parts().iter().enumerate().map(share).filter(|share| !share.rows.is_empty()).collect()
    }

    /// Calls `pack` in parallel with the row count and the shares of each stretch of tiles, and
    /// returns the results in order. Places that no share fills are padding.
    pub(super) fn map_stretches<T: Send>(
        self,
        pack: impl Fn(usize, &[Share<'a>]) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        const WEIGHTS: usize = 1 << 19;
        let tiles = self.tiles();
        let step = WEIGHTS.div_ceil(TILE * self.columns());
        let per_expert = tiles.div_ceil(step);
        let stretch = |index: usize| {
            let first = index % per_expert * step;
            let tiles = first..tiles.min(first + step);
            pack(tiles.len() * TILE, &self.shares(index / per_expert, tiles))
        };
        (0..self.experts() * per_expert).into_par_iter().map(stretch).collect()
    }
}
