//! A weight matrix on the device, in pieces that each fit a binding.

use std::ops::Range;

use tritpack_ternary::{Progress, Result};

use super::dense::Dense;
use super::driver::WORD;
use super::kernel::Constant;
use super::pack::{Extras, GATE_RUN, Kernels};
use super::ternary::Ternary;
use super::{Buffer, Handle};
use crate::ComputeLayout;
use crate::gpu::Stack;

/// The most that a piece has in a buffer. A bit of it then has an address of 32 bits, and loading
/// needs little of the host's memory.
const PIECE_BYTES: usize = 1 << 28;
/// The most workgroups that a dispatch may have along one axis.
pub(super) const GRID_SIDE: usize = 65_535;

/// What a matrix is multiplied with.
pub(super) enum Operand {
    Floats,
    Codes,
    /// Int8 codes that are spread to the steps which this lists.
    SpreadCodes(Buffer),
}

/// Some tiles, which are counted over all experts.
pub(super) struct Piece {
    pub tiles: Range<usize>,
    pub units: Buffer,
    pub extras: Buffer,
    /// Where BITCOS's headers start among the extras.
    pub headers: usize,
    pub kernels: &'static Kernels,
    pub constants: Vec<Constant>,
}

/// Weights in a compute layout.
pub struct Matrix {
    pub(super) pieces: Vec<Piece>,
    pub(super) operand: Operand,
    pub(super) columns: usize,
    pub(super) segments: usize,
    pub(super) expert_tiles: usize,
    pub(super) outputs: usize,
    pub(super) is_gated: bool,
}

enum Packing {
    Ternary(Ternary),
    Dense(Dense),
}

impl Packing {
    fn segments(&self) -> usize {
        match self {
            Self::Ternary(ternary) => ternary.segments(),
            Self::Dense(dense) => dense.segments,
        }
    }

    fn tile_bytes(&self) -> usize {
        self.segments()
            * match self {
                Self::Ternary(_) => Ternary::RECORD_BYTES,
                Self::Dense(dense) => dense.record_bytes(),
            }
    }

    fn operand(&self, handle: &Handle) -> Result<Operand> {
        let Self::Ternary(ternary) = self else { return Ok(Operand::Floats) };
        let steps = ternary.spreading().map(|steps| handle.upload(&steps)).transpose()?;
        Ok(steps.map_or(Operand::Codes, Operand::SpreadCodes))
    }

    fn piece(
        &self,
        handle: &Handle,
        stack: Stack,
        tiles: Range<usize>,
        progress: &Progress,
    ) -> Result<Piece> {
        let groups = stack.pack_tiles(tiles.clone(), GATE_RUN, |count, rows| match self {
            Self::Ternary(ternary) => ternary.pack(count, rows, progress),
            Self::Dense(dense) => dense.pack(count, rows, progress),
        })?;
        let Extras { words, headers, kernels, constants } = match self {
            Self::Ternary(ternary) => ternary.extras(&groups),
            Self::Dense(dense) => dense.extras(&groups),
        };
        let units: Vec<_> = groups.iter().map(|tiles| &tiles.units[..]).collect();
        let units = handle.upload(&units.concat())?;
        let extras = handle.upload(&words)?;
        // Until then, wgpu keeps a copy of each upload.
        handle.finish()?;
        Ok(Piece { tiles, units, extras, headers, kernels, constants })
    }
}

impl Matrix {
    pub fn load(
        handle: &Handle,
        stack: Stack,
        layout: ComputeLayout,
        progress: &Progress,
    ) -> Result<Self> {
        let packing = match stack.is_ternary() {
            true => Packing::Ternary(Ternary::new(stack, layout)),
            false => Packing::Dense(Dense::new(stack)),
        };
        let piece_bytes = PIECE_BYTES.min(handle.buffer_words() * WORD);
        let piece_tiles = (piece_bytes / packing.tile_bytes()).clamp(1, GRID_SIDE);
        let tiles = stack.tiles().end;
        let piece = |first: usize| {
            packing.piece(handle, stack, first..tiles.min(first + piece_tiles), progress)
        };
        Ok(Self {
            pieces: (0..tiles).step_by(piece_tiles).map(piece).collect::<Result<_>>()?,
            operand: packing.operand(handle)?,
            columns: stack.columns(),
            segments: packing.segments(),
            expert_tiles: stack.expert_tiles(),
            outputs: stack.outputs(),
            is_gated: stack.is_gated,
        })
    }

    /// The most words that any buffer needs for one row of its input or its output.
    pub fn row_words(&self) -> usize {
        // A segment of the input is 32 words, be they floats or codes.
        self.outputs.max(self.columns).max(32 * self.segments)
    }

    /// The memory that it takes, over all experts.
    pub fn bytes(&self) -> u64 {
        self.pieces.iter().map(|piece| piece.units.bytes() + piece.extras.bytes()).sum()
    }
}
