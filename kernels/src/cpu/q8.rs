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
use crate::cpu::ternary::{Rounded, SCALES_AHEAD, Segments, add_scaled, parts_of};
use crate::cpu::{Kernel, Loader, PANEL};

/// For each four columns of 32, the weights of each row.
type Block = [[[u8; 4]; PANEL]; 8];
type Scales = [u16; PANEL];

/// The tokens whose sums and results fit wide registers.
const TOGETHER: usize = 4;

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
        let mut first = 0;
        while I::WIDE && first + TOGETHER <= self.tokens.len() {
            self.multiply_tokens::<I, P, TOGETHER>(isa, panels, first, count);
            first += TOGETHER;
        }
        for token in first..self.tokens.len() {
            self.multiply_tokens::<I, P, 1>(isa, panels, token, count);
        }
    }

    /// The same for `T` tokens from `first` on, which share each load of the weights.
    #[inline(always)]
    fn multiply_tokens<I: Isa, const P: usize, const T: usize>(
        &mut self,
        isa: I,
        panels: [usize; P],
        first: usize,
        count: usize,
    ) {
        let length = self.tokens[0].blocks.len();
        let blocks = panels.map(|panel| &self.blocks[panel * length..][..length]);
        let scales = panels.map(|panel| &self.scales[panel * length..][..length]);
        let tokens: [_; T] = std::array::from_fn(|t| self.tokens[first + t]);
        let (activations, corrections) = parts_of(tokens, 0..length, 0..length);
        let mut results = [[I::Floats::zeroed(); P]; T];
        for index in 0..length {
            let mut totals = [[I::Ints::zeroed(); P]; T];
            for t in 0..T {
                totals[t] = [splat(corrections[t][index].offset * I::BYTE_BIAS); P];
            }
            for quad in 0..8 {
                for p in 0..P {
                    let weights = &blocks[p][index][quad];
                    isa.prefetch(weights.as_ptr().cast::<u8>().wrapping_add(PREFETCH));
                    for t in 0..T {
                        let quad = activations[t][index][quad];
                        totals[t][p] = isa.dot_bytes(totals[t][p], cast(*weights), quad);
                    }
                }
            }
            let mut row_scales = [I::Floats::zeroed(); P];
            for p in 0..P {
                isa.prefetch(scales[p].as_ptr().wrapping_add(index + SCALES_AHEAD).cast());
                row_scales[p] = isa.load_f16(scales[p][index]);
            }
            add_scaled(isa, &mut results, &totals, row_scales, &corrections, index);
        }
        for t in 0..T {
            for p in 0..P {
                self.out[(first + t) * count + panels[p]] = cast(results[t][p]);
            }
        }
    }
}
