//! Fills either layout from any ternary tensor.

use std::ops::Range;

use tritpack_ternary::{Activations, Band, Result, Survey, Tensor, bits, simd};

use super::stream::AHEAD;
use super::{BLOCK, Segments, Signs, TernaryMatrix};
use crate::ComputeLayout;
use crate::cpu::{Loader, PANEL};

/// A block's trits, a byte each. A row is eight words, and a word is a *quad* of four columns.
type Trits = [[u32; 8]; PANEL];

/// The lowest bit of each trit in a quad.
const LOW_BITS: u32 = 0x0101_0101;

impl TernaryMatrix {
    pub(crate) fn load(
        loader: &Loader,
        tensor: &Tensor,
        rows: Range<usize>,
        survey: &Survey,
    ) -> Result<Self> {
        let columns = tensor.shape.columns();
        let width = survey.grid.columns;
        let activation_group = if loader.activations == Activations::Token { columns } else { 128 };
        let segments = Segments::new(columns, width, activation_group);
        let panels = rows.len().div_ceil(PANEL);
        let scale_type = survey.scales.narrowest();
        let mut blocks = loader.arena.take(match loader.layout {
            ComputeLayout::TwoBit => panels * segments.blocks * 128,
            ComputeLayout::Bitcos => (panels * segments.blocks + AHEAD) * 64,
        })?;
        let mut vectors = blocks.as_chunks_mut::<64>().0.iter_mut();
        let mut signs = Vec::new();
        let mut starts = Vec::new();
        let mut scales = Vec::new();

        tensor.for_bands(rows, |_, band| {
            for first in (0..band.rows()).step_by(PANEL) {
                let rows = first..band.rows().min(first + PANEL);
                scale_type.encode(&panel_scales(band, rows.clone(), width)?, &mut scales);
                starts.push(signs.len());
                let mut put = |vector: [u32; PANEL]| {
                    *vectors.next().expect("sized above") = bytemuck::cast(vector.map(u32::to_le));
                };
                simd::dispatch(
                    #[inline(always)]
                    || {
                        for segment in &segments.list {
                            for start in segment.columns.clone().step_by(BLOCK) {
                                let end = segment.columns.end.min(start + BLOCK);
                                let trits = block(band, rows.clone(), start..end);
                                match loader.layout {
                                    ComputeLayout::TwoBit => {
                                        two_bit(&trits).into_iter().for_each(&mut put)
                                    }
                                    ComputeLayout::Bitcos => put(bitcos(&trits, &mut signs)),
                                }
                            }
                        }
                    },
                );
            }
            loader.progress.advance(band.trits().len() as u64)
        })?;

        let keep = |bytes: &[u8], padding: usize| {
            let mut piece = loader.arena.take(bytes.len() + padding)?;
            piece[..bytes.len()].copy_from_slice(bytes);
            Result::Ok(piece)
        };
        let signs = match loader.layout {
            ComputeLayout::TwoBit => None,
            ComputeLayout::Bitcos => Some(Signs { bytes: keep(&signs, 64)?, starts }),
        };
        Ok(Self { segments, blocks, signs, scales: keep(&scales, 0)?, scale_type })
    }
}

/// For each group, the scale of each row. Rows past the end of the matrix get zero.
fn panel_scales(band: &Band, rows: Range<usize>, width: usize) -> Result<Vec<f32>> {
    let mut panel = vec![0.0; band.columns().div_ceil(width) * PANEL];
    let mut row_scales = Vec::new();
    for (lane, row) in rows.enumerate() {
        band.group_scales(row, width, &mut row_scales)?;
        panel[lane..].iter_mut().step_by(PANEL).zip(&row_scales).for_each(|(to, from)| *to = *from);
    }
    Ok(panel)
}

/// The trits in `rows` and `columns`, padded with zeros to a whole block.
#[inline(always)]
fn block(band: &Band, rows: Range<usize>, columns: Range<usize>) -> Trits {
    let mut block = [[0_i8; BLOCK]; PANEL];
    for (out, row) in block.iter_mut().zip(rows) {
        let trits = &band.trits()[row * band.columns()..][columns.clone()];
        match trits.as_array() {
            Some(whole) => *out = *whole,
            None => out[..trits.len()].copy_from_slice(trits),
        }
    }
    bytemuck::cast::<_, Trits>(block).map(|row| row.map(u32::from_le))
}

/// A block's two vectors of codes.
#[inline(always)]
fn two_bit(trits: &Trits) -> [[u32; PANEL]; 2] {
    let mut vectors = [[0; PANEL]; 2];
    for (row, quads) in trits.iter().enumerate() {
        for (quad, &trits) in quads.iter().enumerate() {
            // A trit's low two bits are 3, 0 or 1, and adding one makes them 0, 1 or 2.
            let codes = ((trits & (3 * LOW_BITS)) + LOW_BITS) & (3 * LOW_BITS);
            vectors[quad / 4][row] |= codes << (2 * (quad % 4));
        }
    }
    vectors
}

/// Returns the presence bits, and adds the signs to their stream.
#[inline(always)]
fn bitcos(trits: &Trits, signs: &mut Vec<u8>) -> [u32; PANEL] {
    let mut presence = [0; PANEL];
    let mut positive = [0; PANEL];
    for (row, quads) in trits.iter().enumerate() {
        for (quad, &trits) in quads.iter().enumerate() {
            let bit = 2 * (quad % 4) + quad / 4;
            // Bit 0 of a trit is set unless it is zero, and bit 1 is set only if it is -1.
            presence[row] |= (trits & LOW_BITS) << bit;
            positive[row] |= (!trits >> 1 & LOW_BITS) << bit;
        }
    }
    let word = |plane: &[u32; PANEL], i: usize| u64::from(plane[i]) | u64::from(plane[i + 1]) << 32;
    for i in (0..PANEL).step_by(2) {
        // All eight bytes are appended, and those that hold no sign are cut off again.
        let end = signs.len() + word(&presence, i).count_ones().div_ceil(8) as usize;
        signs.extend(bits::gather(word(&positive, i), word(&presence, i)).to_le_bytes());
        signs.truncate(end);
    }
    presence
}
