//! One token or a few times a ternary matrix, straight from its streams.
//!
//! Each block is unpacked in registers and serves all the tokens. Memory is read at an even pace
//! while they are multiplied, so a batch takes about the longer of the two times and not their sum.

use bytemuck::Zeroable;

use super::product::{Multiplier, Operands, accumulate};
use super::stream::Stream;
use super::sums::{add_quad, add_scaled, in_partial_sums, offsets, parts_of};
use super::tiled::TILE;
use crate::cpu::isa::{Isa, splat};

/// The most tokens whose sums fit wide registers.
pub(crate) const FEW_TOKENS: usize = 8;

/// The blocks that one token adds to its partial sums before it widens them. A block is eight dot
/// products, and the 16-bit sums of AVX2 can overflow after 64.
const STREAMED_BLOCKS: usize = 8;

/// A lone token has four sums for each panel, so that no dot product waits for the one before.
pub(super) struct OneToken;

impl Multiplier for OneToken {
    #[inline(always)]
    fn multiply<I: Isa, const P: usize>(
        &self,
        isa: I,
        operands: &mut Operands,
        places: [usize; P],
        streams: [&mut impl Stream; P],
    ) {
        let (matrix, token, scales) =
            (operands.matrix, operands.tokens[0], operands.scales(places));
        let mut results = [I::Floats::zeroed(); P];
        for (segment, &correction) in matrix.segments.list.iter().zip(&token.corrections) {
            let mut totals = [splat(correction.offset); P];
            for activations in token.blocks[segment.blocks.clone()].chunks(STREAMED_BLOCKS) {
                let mut sums = [[I::Partial::zeroed(); 4]; P];
                for quads in activations {
                    let mut blocks = [[I::Bytes::zeroed(); 2]; P];
                    for p in 0..P {
                        blocks[p] = streams[p].next(isa);
                    }
                    for p in 0..P {
                        isa.dot_block(&mut sums[p], blocks[p], quads);
                    }
                }
                for p in 0..P {
                    totals[p] = isa.widen(totals[p], isa.collect(sums[p]));
                }
            }
            for p in 0..P {
                let scale = matrix.scale(isa, scales[p], segment);
                results[p] = accumulate(isa, results[p], totals[p], scale, correction);
            }
        }
        operands.store(0, places, &[results]);
    }
}

/// Up to `T` tokens.
pub(super) struct FewTokens<const T: usize>;

impl<const T: usize> Multiplier for FewTokens<T> {
    #[inline(always)]
    fn multiply<I: Isa, const P: usize>(
        &self,
        isa: I,
        operands: &mut Operands,
        places: [usize; P],
        streams: [&mut impl Stream; P],
    ) {
        // Narrow registers take so many tokens in tiles, and need none of this code.
        assert!(I::WIDE || T <= TILE);
        let (matrix, scales) = (operands.matrix, operands.scales(places));
        let (segments, length) = (&matrix.segments.list, matrix.segments.blocks);
        let (activations, corrections) =
            parts_of(operands.tokens_from::<T>(0), 0..length, 0..segments.len());
        let mut results = [[I::Floats::zeroed(); P]; T];
        for (index, segment) in segments.iter().enumerate() {
            let blocks = segment.blocks.start..segment.blocks.end.min(length);
            let mut totals = offsets::<I, P, T>(&corrections, index);
            in_partial_sums(
                isa,
                &mut totals,
                blocks,
                #[inline(always)]
                |sums, blocks| {
                    for block in blocks {
                        let mut codes = [[I::Bytes::zeroed(); P]; 8];
                        for p in 0..P {
                            let own = isa.two_bit_codes(streams[p].next(isa));
                            for quad in 0..8 {
                                codes[quad][p] = own[quad];
                            }
                        }
                        for quad in 0..8 {
                            add_quad(
                                isa,
                                sums,
                                codes[quad],
                                #[inline(always)]
                                |t| activations[t][block][quad],
                            );
                        }
                    }
                },
            );
            add_scaled(
                isa,
                &mut results,
                &totals,
                matrix.scales_of(isa, scales, segment),
                &corrections,
                index,
            );
        }
        operands.store(0, places, &results);
    }
}
