//! Many tokens times a ternary matrix, where registers are too few to unpack it as it is multiplied.
//!
//! A *chunk* of some panels' columns is unpacked to a byte a weight, and stays in the L1 cache while
//! every tile of tokens is multiplied with it. The streams fetch the next chunk meanwhile. Between
//! chunks a tile's sums wait in memory: integers if a row is one segment, and otherwise floats.

use std::cell::RefCell;
use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast_slice_mut};

use super::product::{Multiplier, Operands};
use super::stream::Stream;
use super::sums::{Quads, add_quad, add_scaled, in_partial_sums, offsets, parts_of};
use crate::cpu::isa::Isa;

/// The blocks of a chunk, unless one of several segments has more. They take 16 kB.
const CHUNK: usize = 32;

/// The tokens of a tile. Their sums take half of the registers of AVX2 or NEON.
const T: usize = 4;

/// A vector in memory, aligned so that no load straddles two cache lines.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Vector([u8; 64]);

/// A thread's memory for such products.
#[derive(Default)]
pub(super) struct Tiles {
    chunk: Vec<Vector>,
    sums: Vec<Vector>,
}

impl Tiles {
    pub fn with(work: impl FnOnce(&mut Self)) {
        thread_local!(static TILES: RefCell<Tiles> = RefCell::default());
        TILES.with_borrow_mut(work);
    }
}

/// Room for `count` items, with any content.
#[inline(always)]
fn room<T: Pod>(memory: &mut Vec<Vector>, count: usize) -> &mut [T] {
    let vectors = count * size_of::<T>() / size_of::<Vector>();
    memory.resize(vectors.max(memory.len()), Vector::zeroed());
    cast_slice_mut(&mut memory[..vectors])
}

/// The next `count` blocks of each stream, as a vector for each four columns.
#[inline(always)]
fn unpack<'a, I: Isa, const P: usize>(
    isa: I,
    streams: &mut [&mut impl Stream; P],
    count: usize,
    memory: &'a mut Vec<Vector>,
) -> &'a [[I::Bytes; P]] {
    let chunk = room::<[[I::Bytes; P]; 8]>(memory, count);
    for block in chunk.iter_mut() {
        for p in 0..P {
            let codes = isa.two_bit_codes(streams[p].next(isa));
            for quad in 0..8 {
                block[quad][p] = codes[quad];
            }
        }
    }
    chunk.as_flattened()
}

/// Adds some `blocks` of a chunk times the `activations` that go with all of it. A loop over single
/// quads keeps the compiler from an order that would need more registers than there are.
#[inline(always)]
fn add_unpacked<I: Isa, const P: usize>(
    isa: I,
    totals: &mut [[I::Ints; P]; T],
    chunk: &[[I::Bytes; P]],
    blocks: Range<usize>,
    activations: &[&[Quads]; T],
) {
    let mut quads = [&[][..]; T];
    for t in 0..T {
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
                    chunk[quad],
                    #[inline(always)]
                    |t| quads[t][quad],
                );
            }
        },
    );
}

impl Multiplier for &mut Tiles {
    #[inline(always)]
    fn multiply<I: Isa, const P: usize>(
        &mut self,
        isa: I,
        operands: &mut Operands,
        places: [usize; P],
        streams: [&mut impl Stream; P],
    ) {
        if const { I::WIDE } {
            unreachable!("wide registers take any batch as streams");
        }
        match operands.matrix.segments.list.len() {
            1 => self.whole_rows(isa, operands, places, streams),
            _ => self.segments(isa, operands, places, streams),
        }
    }
}

impl Tiles {
    /// For rows that are one segment.
    #[inline(always)]
    fn whole_rows<I: Isa, const P: usize>(
        &mut self,
        isa: I,
        operands: &mut Operands,
        places: [usize; P],
        mut streams: [&mut impl Stream; P],
    ) {
        let (matrix, count) = (operands.matrix, operands.tokens.len());
        let scales = matrix.scales_of(isa, operands.scales(places), &matrix.segments.list[0]);
        let all_totals = room::<[[I::Ints; P]; T]>(&mut self.sums, count.div_ceil(T));
        let length = matrix.segments.blocks;
        let step = length.div_ceil(length.div_ceil(CHUNK));
        for start in (0..length).step_by(step) {
            let blocks = start..length.min(start + step);
            let chunk = unpack(isa, &mut streams, blocks.len(), &mut self.chunk);
            for (first, totals) in (0..).step_by(T).zip(&mut *all_totals) {
                let tokens = operands.tokens_from::<T>(first);
                let (activations, corrections) = parts_of(tokens, blocks.clone(), 0..1);
                if start == 0 {
                    *totals = offsets::<I, P, T>(&corrections, 0);
                }
                add_unpacked(isa, totals, chunk, 0..blocks.len(), &activations);
                if blocks.end == length {
                    let mut results = [[I::Floats::zeroed(); P]; T];
                    add_scaled(isa, &mut results, totals, scales, &corrections, 0);
                    operands.store(first, places, &results);
                }
            }
        }
    }

    /// For rows of several segments. A chunk has whole ones.
    #[inline(always)]
    fn segments<I: Isa, const P: usize>(
        &mut self,
        isa: I,
        operands: &mut Operands,
        places: [usize; P],
        mut streams: [&mut impl Stream; P],
    ) {
        let (matrix, scales) = (operands.matrix, operands.scales(places));
        let all_results =
            room::<[[I::Floats; P]; T]>(&mut self.sums, operands.tokens.len().div_ceil(T));
        all_results.fill(Zeroable::zeroed());
        let step = (CHUNK / matrix.segments.list[0].blocks.len()).max(1);
        for (earlier, segments) in (0..).step_by(step).zip(matrix.segments.list.chunks(step)) {
            let blocks = segments[0].blocks.start..segments[segments.len() - 1].blocks.end;
            let chunk = unpack(isa, &mut streams, blocks.len(), &mut self.chunk);
            for (first, results) in (0..).step_by(T).zip(&mut *all_results) {
                let tokens = operands.tokens_from::<T>(first);
                let (activations, corrections) =
                    parts_of(tokens, blocks.clone(), earlier..earlier + segments.len());
                for (index, segment) in segments.iter().enumerate() {
                    let mut totals = offsets::<I, P, T>(&corrections, index);
                    let own =
                        segment.blocks.start - blocks.start..segment.blocks.end - blocks.start;
                    add_unpacked(isa, &mut totals, chunk, own, &activations);
                    let scales = matrix.scales_of(isa, scales, segment);
                    add_scaled(isa, results, &totals, scales, &corrections, index);
                }
            }
        }
        operands.store(0, places, all_results.as_flattened());
    }
}
