//! Many tokens times a ternary matrix, where registers are too few to unpack it as it is multiplied.
//!
//! A *chunk* of a panel's columns is unpacked to a byte a weight, and stays in the L1 cache while
//! every tile of tokens is multiplied with it. The stream fetches the next chunk meanwhile. Between
//! chunks a tile's sums wait in memory: integers if a row is one segment, and otherwise floats.

use std::ops::Range;

use bytemuck::Zeroable;

use super::product::Operands;
use super::scratch::Scratch;
use super::stream::Stream;
use super::sums::{Quads, add_quad, add_scaled, in_partial_sums, offsets, parts_of};
use crate::cpu::isa::{Isa, Job};

/// The blocks of a chunk, unless one of several segments has more. They take 16 kB.
const CHUNK: usize = 32;

/// The tokens of a tile. Their sums take half of the registers of AVX2 or NEON.
pub(super) const TILE: usize = 4;

/// A product, with a stream that starts at its first panel.
pub(super) struct Tiled<'a, 'b, S> {
    pub operands: Operands<'a>,
    pub stream: S,
    pub chunk: &'b mut Scratch,
    pub sums: &'b mut Scratch,
}

impl<S: Stream> Job for Tiled<'_, '_, S> {
    type Output = ();

    #[inline(always)]
    fn run<I: Isa>(mut self, isa: I) {
        // Wide registers take any batch as streams, and need none of this code.
        assert!(!I::WIDE);
        self.stream.begin(isa);
        for place in 0..self.operands.panels.len() {
            match self.operands.matrix.segments.list.len() {
                1 => self.whole_rows(isa, place),
                _ => self.segments(isa, place),
            }
        }
    }
}

/// The next `count` blocks of `stream`, as a vector for each four columns.
#[inline(always)]
fn unpack<'a, I: Isa>(
    isa: I,
    stream: &mut impl Stream,
    count: usize,
    scratch: &'a mut Scratch,
) -> &'a [I::Bytes] {
    let chunk = scratch.room::<[I::Bytes; 8]>(count);
    for block in chunk.iter_mut() {
        *block = isa.two_bit_codes(stream.next(isa));
    }
    chunk.as_flattened()
}

/// Adds some `blocks` of a chunk times the `activations` that go with all of it. A loop over single
/// quads keeps the compiler from an order that would need more registers than there are.
#[inline(always)]
fn add_unpacked<I: Isa>(
    isa: I,
    totals: &mut [[I::Ints; 1]; TILE],
    chunk: &[I::Bytes],
    blocks: Range<usize>,
    activations: &[&[Quads]; TILE],
) {
    let mut quads = [&[][..]; TILE];
    for t in 0..TILE {
        quads[t] = &activations[t].as_flattened()[..chunk.len()];
    }
    in_partial_sums(
        isa,
        totals,
        blocks,
        #[inline(always)]
        |sums, blocks| {
            for quad in 8 * blocks.start..chunk.len().min(8 * blocks.end) {
                add_quad(
                    isa,
                    sums,
                    [chunk[quad]],
                    #[inline(always)]
                    |t| quads[t][quad],
                );
            }
        },
    );
}

impl<S: Stream> Tiled<'_, '_, S> {
    /// Multiplies the panel at `place`, whose rows are one segment.
    #[inline(always)]
    fn whole_rows<I: Isa>(&mut self, isa: I, place: usize) {
        let Self { operands, stream, chunk, sums } = self;
        let (matrix, count) = (operands.matrix, operands.tokens.len());
        let scales = matrix.scales_of(isa, operands.scales([place]), &matrix.segments.list[0]);
        let all_totals = sums.room::<[[I::Ints; 1]; TILE]>(count.div_ceil(TILE));
        let length = matrix.segments.blocks;
        let step = length.div_ceil(length.div_ceil(CHUNK));
        for start in (0..length).step_by(step) {
            let blocks = start..length.min(start + step);
            let chunk = unpack(isa, stream, blocks.len(), chunk);
            for (first, totals) in (0..).step_by(TILE).zip(&mut *all_totals) {
                let tokens = operands.tokens_from::<TILE>(first);
                let (activations, corrections) = parts_of(tokens, blocks.clone(), 0..1);
                if start == 0 {
                    *totals = offsets::<I, 1, TILE>(&corrections, 0);
                }
                add_unpacked(isa, totals, chunk, 0..blocks.len(), &activations);
                if blocks.end == length {
                    let mut results = [[I::Floats::zeroed()]; TILE];
                    add_scaled(isa, &mut results, totals, scales, &corrections, 0);
                    operands.store(first, [place], &results);
                }
            }
        }
    }

    /// The same for rows of several segments. A chunk has whole ones.
    #[inline(always)]
    fn segments<I: Isa>(&mut self, isa: I, place: usize) {
        let Self { operands, stream, chunk, sums } = self;
        let (matrix, scales) = (operands.matrix, operands.scales([place]));
        let all_results = sums.room::<[[I::Floats; 1]; TILE]>(operands.tokens.len().div_ceil(TILE));
        all_results.fill(Zeroable::zeroed());
        let step = (CHUNK / matrix.segments.list[0].blocks.len()).max(1);
        for (earlier, segments) in (0..).step_by(step).zip(matrix.segments.list.chunks(step)) {
            let blocks = segments[0].blocks.start..segments[segments.len() - 1].blocks.end;
            let chunk = unpack(isa, stream, blocks.len(), chunk);
            for (first, results) in (0..).step_by(TILE).zip(&mut *all_results) {
                let tokens = operands.tokens_from::<TILE>(first);
                let (activations, corrections) =
                    parts_of(tokens, blocks.clone(), earlier..earlier + segments.len());
                for (index, segment) in segments.iter().enumerate() {
                    let mut totals = offsets::<I, 1, TILE>(&corrections, index);
                    let own =
                        segment.blocks.start - blocks.start..segment.blocks.end - blocks.start;
                    add_unpacked(isa, &mut totals, chunk, own, &activations);
                    let scales = matrix.scales_of(isa, scales, segment);
                    add_scaled(isa, results, &totals, scales, &corrections, index);
                }
            }
        }
        operands.store(0, [place], all_results.as_flattened());
    }
}
