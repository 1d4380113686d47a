//! Ternary matrices in their two compute layouts.
//!
//! Rows are interleaved sixteen at a time into *panels*, and a panel is a sequence of *blocks* of
//! 32 columns. Lane `r` of a vector holds four neighbouring weights of row `r`, so one dot product
//! instruction serves sixteen rows and nothing is ever summed across lanes.
//!
//! - **2-bit.** A block is two vectors of codes, each the trit plus one. Bits `2j` and `2j + 1` of
//!   byte `4r + b` in vector `v` hold column `16v + 4j + b` of row `r`.
//! - **BITCOS.** A block is one vector of presence bits: bit `2j + v` of byte `4r + b` is that same
//!   column. A second stream has a bit for each set presence bit, set for +1. The signs of each
//!   64-bit presence word start on a byte, which costs 0.055 bits a weight and spares the kernels a
//!   shift across words.
//!
//! Columns are cut into *segments* wherever a weight scale or an activation scale changes, and each
//! is padded to whole blocks. A segment's integer sum is exact, and segments add up left to right
//! with no fused operation, so every layout and instruction set gives the same bits.

mod fill;
mod product;
mod rounded;
mod scratch;
mod stream;
mod streamed;
mod sums;
pub(crate) mod tables;
mod tiled;

use std::ops::Range;

pub(crate) use product::SCALES_AHEAD;
pub(crate) use rounded::Rounded;
pub(crate) use streamed::FEW_TOKENS;
pub(crate) use sums::{add_scaled, parts_of};
use tritpack_ternary::Float;

use crate::cpu::memory::Piece;

/// Columns in a block. At a bit a weight, 32 columns of sixteen rows fill one vector.
const BLOCK: usize = 32;

/// Columns that share both a weight scale and an activation scale.
#[derive(Debug)]
struct Segment {
    columns: Range<usize>,
    blocks: Range<usize>,
    /// The number of its weight scale within a row.
    group: usize,
}

/// The three numbers of columns that decide where a row is cut into segments.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Widths {
    row: usize,
    weight_group: usize,
    activation_group: usize,
}

/// How the columns of a matrix are cut up.
#[derive(Debug)]
pub(crate) struct Segments {
    widths: Widths,
    list: Vec<Segment>,
    /// The blocks in a panel, padding included.
    blocks: usize,
}

impl Segments {
    pub(crate) fn new(columns: usize, weight_group: usize, activation_group: usize) -> Self {
        let mut list = Vec::new();
        let mut start = 0;
        let mut blocks = 0;
        while start < columns {
            let next = |group: usize| (start + 1).next_multiple_of(group);
            let end = columns.min(next(weight_group)).min(next(activation_group));
            let count = (end - start).div_ceil(BLOCK);
            let group = start / weight_group;
            list.push(Segment { columns: start..end, blocks: blocks..blocks + count, group });
            start = end;
            blocks += count;
        }
        Self { widths: Widths { row: columns, weight_group, activation_group }, list, blocks }
    }

    /// The number of weight scales in a row.
    fn groups(&self) -> usize {
        self.widths.row.div_ceil(self.widths.weight_group)
    }
}

/// The sign stream of the BITCOS layout.
struct Signs {
    /// The signs, and then 64 bytes of padding, so that a whole vector can be loaded from any of them.
    bytes: Piece,
    /// Where each panel starts.
    starts: Vec<usize>,
}

/// Trits and scales, ready to multiply.
pub(crate) struct TernaryMatrix {
    segments: Segments,
    /// The 2-bit codes or the presence bits. The latter end with a few empty blocks, because the
    /// kernels read ahead.
    blocks: Piece,
    signs: Option<Signs>,
    /// For each panel and weight group, a scale for each row.
    scales: Piece,
    scale_type: Float,
}

impl TernaryMatrix {
    pub(crate) fn segments(&self) -> &Segments {
        &self.segments
    }

    /// The memory that a product reads.
    pub(crate) fn streams(&self) -> Vec<&[u8]> {
        let signs = self.signs.iter().map(|signs| &*signs.bytes);
        [&*self.blocks, &*self.scales].into_iter().chain(signs).collect()
    }
}
