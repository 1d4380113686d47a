//! A batch times a matrix whose rows are one segment, with fewer multiplications.
//!
//! Winograd's inner product (1968) gets `x a + y b` from one multiplication, as `(x + b)(y + a)`.
//! Its other two terms are `x y`, which is the same for every row, and `a b`, which is the same for
//! every token. That trades a dot product for two additions, which pays on a CPU that has more units
//! for those. The sums are the same integers, so the results have the same bits.
//!
//! Each two neighbouring quads are a pair. A byte holds an activation plus a code only if the
//! activation is from -127 to 126. The few others are clamped, and what that takes off is multiplied
//! on its own.

use bytemuck::{Zeroable, cast, cast_slice};
use tritpack_ternary::simd;

use super::sums::Quads;
use super::{BLOCK, Rounded};
use crate::cpu::isa::{Isa, splat};

/// What is added to a pair's first quad, to make it unsigned, and to its second, to make room for
/// the codes.
const BIASES: [[i8; 4]; 2] = [[127; 4], [-1; 4]];

/// One token's activations, ready for [`add_chunk`].
#[derive(Default)]
pub(super) struct Paired {
    /// Clamped, and with their biases.
    blocks: Vec<Quads>,
    /// The sum of the terms that depend on the token alone, less the same for a token of zeros.
    own_terms: i32,
    /// What clamping took off, each with the number of its quad.
    excess: Vec<(usize, [i8; 4])>,
}

impl Paired {
    pub(super) fn fill(&mut self, blocks: &[Quads]) {
        self.blocks.resize(blocks.len(), [[0; 4]; 8]);
        self.excess.clear();
        self.own_terms = simd::dispatch(
            #[inline(always)]
            || {
                let added: [i8; BLOCK] = cast([BIASES; 4]);
                for (index, (out, &block)) in self.blocks.iter_mut().zip(blocks).enumerate() {
                    let values: [i8; BLOCK] = cast(block);
                    let (mut biased, mut excess) = ([0; BLOCK], [0; BLOCK]);
                    for column in 0..BLOCK {
                        let clamped = values[column].clamp(-127, 126);
                        excess[column] = values[column].wrapping_sub(clamped);
                        biased[column] = clamped.wrapping_add(added[column]);
                    }
                    *out = cast(biased);
                    if excess != [0; BLOCK] {
                        let quads = (8 * index..).zip(cast::<_, Quads>(excess));
                        self.excess.extend(quads.filter(|&(_, values)| values != [0; 4]));
                    }
                }
                let term = |[first, second]: [[i8; 4]; 2], column: usize| {
                    i32::from(first[column] as u8) * i32::from(second[column])
                };
                let mut terms = 0_i32;
                for &pair in cast_slice::<_, [[i8; 4]; 2]>(&self.blocks) {
                    for column in 0..4 {
                        terms = terms.wrapping_add(term(pair, column) - term(BIASES, column));
                    }
                }
                terms
            },
        );
    }
}

/// Subtracts what [`add_chunk`] would add for a token of zeros, which is the terms of each row alone.
#[inline(always)]
pub(super) fn subtract_row_terms<I: Isa, const P: usize>(
    isa: I,
    terms: &mut [I::Ints; P],
    chunk: &[[I::Bytes; P]],
) {
    let mut sums = [[I::Partial::zeroed(); 4]; P];
    for block in chunk.as_chunks::<8>().0 {
        for p in 0..P {
            for pair in 0..4 {
                let codes = [block[2 * pair][p], block[2 * pair + 1][p]];
                sums[p][pair] = isa.dot_pair(sums[p][pair], codes, &BIASES);
            }
        }
    }
    for p in 0..P {
        for sum in sums[p] {
            terms[p] = isa.widen(terms[p], cast(cast::<_, [i32; 16]>(sum).map(i32::wrapping_neg)));
        }
    }
}

/// Adds a chunk of `P` panels, from block `start` on, times the activations of `T` tokens.
#[inline(always)]
pub(super) fn add_chunk<I: Isa, const P: usize, const T: usize>(
    isa: I,
    totals: &mut [[I::Ints; P]; T],
    chunk: &[[I::Bytes; P]],
    start: usize,
    tokens: [&Rounded; T],
) {
    let pairs = chunk.as_chunks::<2>().0;
    let mut activations = [&[][..]; T];
    for t in 0..T {
        activations[t] =
            &tokens[t].paired.blocks[start..].as_flattened().as_chunks().0[..pairs.len()];
    }
    let mut sums: [[I::Partial; P]; T] = cast(*totals);
    for index in 0..pairs.len() {
        let [first, second] = &pairs[index];
        for t in 0..T {
            let quads = &activations[t][index];
            for p in 0..P {
                sums[t][p] = isa.dot_pair(sums[t][p], [first[p], second[p]], quads);
            }
        }
    }
    *totals = cast(sums);
    for (totals, token) in totals.iter_mut().zip(tokens) {
        for &(quad, values) in &token.paired.excess {
            let Some(codes) = chunk.get(quad.wrapping_sub(8 * start)) else { continue };
            for p in 0..P {
                totals[p] = cast(isa.dot(cast(totals[p]), codes[p], values));
            }
        }
    }
}

/// Ends the sums of all chunks, by the terms of each row and of each token alone.
#[inline(always)]
pub(super) fn add_terms<I: Isa, const P: usize, const T: usize>(
    isa: I,
    totals: &mut [[I::Ints; P]; T],
    row_terms: &[I::Ints; P],
    tokens: [&Rounded; T],
) {
    for t in 0..T {
        for p in 0..P {
            let of_token = splat(tokens[t].paired.own_terms.wrapping_neg());
            totals[t][p] = isa.widen(isa.widen(totals[t][p], cast(row_terms[p])), of_token);
        }
    }
}
