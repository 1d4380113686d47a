//! The integer sums of some panels with some tokens, kept in registers.

use std::ops::Range;

use bytemuck::{Zeroable, cast};

use super::Rounded;
use super::product::accumulate;
use super::rounded::Correction;
use crate::cpu::isa::{Isa, splat};

/// The activations that go with one block.
pub(crate) type Quads = [[i8; 4]; 8];

/// Each token's activations for `blocks`, and its corrections for `segments`. Slices of one known
/// length let the compiler drop the bounds checks in the inner loops.
#[inline(always)]
pub(crate) fn parts_of<const T: usize>(
    tokens: [&Rounded; T],
    blocks: Range<usize>,
    segments: Range<usize>,
) -> ([&[Quads]; T], [&[Correction]; T]) {
    let mut parts = ([&[][..]; T], [&[][..]; T]);
    for t in 0..T {
        parts.0[t] = &tokens[t].blocks[blocks.start..][..blocks.len()];
        parts.1[t] = &tokens[t].corrections[segments.start..][..segments.len()];
    }
    parts
}

/// What the sums of a `segment` start from.
#[inline(always)]
pub(super) fn offsets<I: Isa, const P: usize, const T: usize>(
    corrections: &[&[Correction]; T],
    segment: usize,
) -> [[I::Ints; P]; T] {
    let mut totals = [[I::Ints::zeroed(); P]; T];
    for t in 0..T {
        totals[t] = [splat(corrections[t][segment].offset); P];
    }
    totals
}

/// Adds the share of a `segment` with these `totals` and row `scales` to `results`.
#[inline(always)]
pub(crate) fn add_scaled<I: Isa, const P: usize, const T: usize>(
    isa: I,
    results: &mut [[I::Floats; P]; T],
    totals: &[[I::Ints; P]; T],
    scales: [I::Floats; P],
    corrections: &[&[Correction]; T],
    segment: usize,
) {
    for t in 0..T {
        for p in 0..P {
            let correction = corrections[t][segment];
            results[t][p] = accumulate(isa, results[t][p], totals[t][p], scales[p], correction);
        }
    }
}

/// Adds to `totals` what `add` gives for `blocks`, which it gets as few at a time as the partial sums
/// require.
#[inline(always)]
pub(super) fn in_partial_sums<I: Isa, const P: usize, const T: usize>(
    isa: I,
    totals: &mut [[I::Ints; P]; T],
    blocks: Range<usize>,
    mut add: impl FnMut(&mut [[I::Partial; P]; T], Range<usize>),
) {
    let Some(most) = I::PARTIAL_BLOCKS else {
        let mut sums = cast(*totals);
        add(&mut sums, blocks);
        *totals = cast(sums);
        return;
    };
    let mut start = blocks.start;
    while start < blocks.end {
        let mut sums = [[I::Partial::zeroed(); P]; T];
        add(&mut sums, start..blocks.end.min(start + most));
        for t in 0..T {
            for p in 0..P {
                totals[t][p] = isa.widen(totals[t][p], sums[t][p]);
            }
        }
        start += most;
    }
}

/// Adds four columns of `P` panels times the `quad` of each of `T` tokens.
#[inline(always)]
pub(super) fn add_quad<I: Isa, const P: usize, const T: usize>(
    isa: I,
    sums: &mut [[I::Partial; P]; T],
    codes: [I::Bytes; P],
    quad: impl Fn(usize) -> [i8; 4],
) {
    for t in 0..T {
        for p in 0..P {
            sums[t][p] = isa.dot(sums[t][p], codes[p], quad(t));
        }
    }
}
