//! A Q8_0 matrix, the usual head of a ternary model, times activations rounded as its weights are:
//! to int8 with a scale for each 32.
//!
//! Widening the weights to floats would cost twice the time that reading them takes. Panels and
//! blocks are those of the ternary layouts, at a byte a weight.

use std::ops::Range;

use bytemuck::{Zeroable, cast, cast_slice, cast_slice_mut};
use tritpack_ternary::{Result, Tensor};

use crate::cpu::isa::{Isa, Job, PREFETCH, splat};
use crate::cpu::memory::Piece;
use crate::cpu::ternary::{Rounded, SCALES_AHEAD, Segments, accumulate};
use crate::cpu::{Kernel, Loader, PANEL};

/// For each four columns of 32, the weights of each row.
type Block = [[[u8; 4]; PANEL]; 8];
type Scales = [u16; PANEL];

pub(crate) struct Q8Matrix {
    pub segments: Segments,
    pub blocks: Piece,
    /// Apart from the blocks, which then start on cache lines.
    pub scales: Piece,
}

impl Q8Matrix {
    pub(crate) fn load(loader: &Loader, tensor: &Tensor, rows: Range<usize>) -> Result<Self> {
        let columns = tensor.shape.columns();
        let count = columns / 32;
        let take = |size: usize| loader.arena.take(rows.len().div_ceil(PANEL) * count * size);
        let mut blocks = take(size_of::<Block>())?;
        let mut scales = take(size_of::<Scales>())?;
        tensor.for_bytes(rows.clone(), |band, bytes| {
            for (row, stored) in
                (band.start - rows.start..).zip(bytes.as_chunks::<34>().0.chunks(count))
            {
                let blocks = &mut cast_slice_mut::<_, Block>(&mut blocks)[row / PANEL * count..];
                let scales = &mut cast_slice_mut::<_, Scales>(&mut scales)[row / PANEL * count..];
                for ((block, scales), [low, high, codes @ ..]) in
                    blocks.iter_mut().zip(scales).zip(stored)
                {
                    scales[row % PANEL] = u16::from_le_bytes([*low, *high]);
                    let quads = block.iter_mut().zip(codes.as_chunks().0);
                    quads.for_each(|(to, quad)| to[row % PANEL] = *quad);
                }
            }
            loader.progress.advance((band.len() * columns) as u64)
        })?;
        Ok(Self { segments: Segments::new(columns, 32, 32), blocks, scales })
    }

    /// Writes the products of `panels` with each token to that token's row of `out`.
    pub(crate) fn multiply(
        &self,
        kernel: Kernel,
        panels: Range<usize>,
        tokens: &[&Rounded],
        out: &mut [[f32; PANEL]],
    ) {
        let count = tokens[0].blocks.len();
        let blocks = &cast_slice(&self.blocks)[panels.start * count..panels.end * count];
        let scales = &cast_slice(&self.scales)[panels.start * count..];
        kernel.run(Product { blocks, scales, tokens, out });
    }
}

struct Product<'a> {
    blocks: &'a [Block],
    scales: &'a [Scales],
    tokens: &'a [&'a Rounded],
    out: &'a mut [[f32; PANEL]],
}

impl Job for Product<'_> {
    type Output = ();

    /// Reads from two places at once, which gets more out of memory than one does.
    #[inline(always)]
    fn run<I: Isa>(mut self, isa: I) {
        let count = self.blocks.len() / self.tokens[0].blocks.len();
        let half = count / 2;
        for panel in 0..half {
            self.multiply(isa, [panel, half + panel], count);
        }
        if count % 2 == 1 {
            self.multiply(isa, [count - 1], count);
        }
    }
}

impl Product<'_> {
    /// Writes each token's products with `P` of the `count` panels.
    #[inline(always)]
    fn multiply<I: Isa, const P: usize>(&mut self, isa: I, panels: [usize; P], count: usize) {
        let length = self.tokens[0].blocks.len();
        let blocks = panels.map(|panel| &self.blocks[panel * length..][..length]);
        let scales = panels.map(|panel| &self.scales[panel * length..][..length]);
        for (token, out) in self.tokens.iter().zip(self.out.chunks_mut(count)) {
            let mut results = [I::Floats::zeroed(); P];
            let activations = token.blocks.iter().zip(&token.corrections);
            for (index, (quads, &correction)) in (0..length).zip(activations) {
                for p in 0..P {
                    let offset = splat(correction.offset * I::BYTE_BIAS);
                    let total = dot_block(isa, offset, &blocks[p][index], quads);
                    isa.prefetch(scales[p].as_ptr().wrapping_add(index + SCALES_AHEAD).cast());
                    let scale = isa.load_f16(scales[p][index]);
                    results[p] = accumulate(isa, results[p], total, scale, correction);
                }
            }
            for p in 0..P {
                out[panels[p]] = cast(results[p]);
            }
        }
    }
}

/// Adds a block times 32 activations to `total`, and asks for a later block.
#[inline(always)]
fn dot_block<I: Isa>(isa: I, mut total: I::Ints, block: &Block, quads: &[[i8; 4]; 8]) -> I::Ints {
    let ahead = block.as_ptr().cast::<u8>().wrapping_add(PREFETCH);
    for quad in 0..8 {
        isa.prefetch(ahead.wrapping_add(64 * quad));
        total = isa.dot_bytes(total, cast(block[quad]), quads[quad]);
    }
    total
}
