//! int8 activations times a ternary matrix, written once for all instruction sets.
//!
//! One token streams the packed weights from memory and unpacks them in registers. Several tokens
//! unpack a few panels once, to a byte a weight in the cache, and reuse them in register tiles.

use std::cell::RefCell;
use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast, cast_slice};
use tritpack_ternary::Float;

use super::rounded::Correction;
use super::stream::{Ring, Stream};
use super::{Rounded, Segment, TernaryMatrix};
use crate::isa::{Isa, Job, splat};
use crate::{Kernel, PANEL};

/// The blocks that are added to a partial sum before it is widened. A block is eight dot products,
/// and the 16-bit sums of AVX2 can overflow after 64.
const PARTIAL_BLOCKS: usize = 8;

impl TernaryMatrix {
    /// Writes the products of `panels` with each token to that token's row of `out`.
    pub(crate) fn multiply(
        &self,
        kernel: Kernel,
        panels: Range<usize>,
        tokens: &[&Rounded],
        out: &mut [[f32; PANEL]],
    ) {
        let mut ring = Ring::zeroed();
        match self.bitcos(panels.start, &mut ring) {
            Some(stream) => Product { matrix: self, stream, panels, tokens, out }.start(kernel),
            None => {
                let stream = self.two_bit(panels.start);
                Product { matrix: self, stream, panels, tokens, out }.start(kernel);
            }
        }
    }

    /// The bytes of a panel's scales.
    #[inline(always)]
    fn panel_scales(&self, panel: usize) -> &[[u16; PANEL]] {
        let size = self.segments.groups() * self.scale_type.bytes() / 2;
        &cast_slice(&self.scales)[panel * size..][..size]
    }

    /// The weight scale of each row of a panel in `segment`.
    #[inline(always)]
    fn scale<I: Isa>(&self, isa: I, scales: &[[u16; PANEL]], segment: &Segment) -> I::Floats {
        match self.scale_type {
            Float::F16 => isa.load_f16(scales[segment.group]),
            Float::Bf16 => isa.load_bf16(scales[segment.group]),
            Float::F32 => cast(scales.as_chunks::<2>().0[segment.group]),
        }
    }
}

/// Adds a segment's share to `result`. Floats round after each operation, so fusing or reordering
/// these would change the logits.
#[inline(always)]
pub(crate) fn accumulate<I: Isa>(
    isa: I,
    result: I::Floats,
    total: I::Ints,
    scale: I::Floats,
    correction: Correction,
) -> I::Floats {
    isa.add(result, isa.mul(isa.mul(isa.to_floats(total), scale), splat(correction.scale)))
}

/// The operands of one product, with the stream that reads the matrix's layout.
struct Product<'a, S> {
    matrix: &'a TernaryMatrix,
    stream: S,
    panels: Range<usize>,
    tokens: &'a [&'a Rounded],
    out: &'a mut [[f32; PANEL]],
}

/// Codes unpacked to a byte each, aligned so that no load straddles two cache lines.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Unpacked([[u8; 64]; 8]);

impl<S: Stream> Product<'_, S> {
    fn start(self, kernel: Kernel) {
        thread_local!(static UNPACKED: RefCell<Vec<Unpacked>> = const { RefCell::new(Vec::new()) });
        if self.tokens.len() == 1 {
            return kernel.run(OneToken(self));
        }
        UNPACKED.with_borrow_mut(|unpacked| {
            // There is room for two panels, which is the height of the largest tile.
            let size = unpacked.len().max(2 * self.matrix.segments.blocks);
            unpacked.resize(size, Unpacked::zeroed());
            kernel.run(ManyTokens(self, unpacked));
        });
    }
}

/// A product that uses each block once, straight from the stream.
struct OneToken<'a, S>(Product<'a, S>);

impl<S: Stream> Job for OneToken<'_, S> {
    type Output = ();

    #[inline(always)]
    fn run<I: Isa>(self, isa: I) {
        let Product { matrix, mut stream, panels, tokens, out } = self.0;
        stream.begin(isa);
        for (panel, out) in panels.zip(out) {
            let scales = matrix.panel_scales(panel);
            let mut result = I::Floats::zeroed();
            for (segment, &correction) in matrix.segments.list.iter().zip(&tokens[0].corrections) {
                let mut total = splat(correction.offset);
                for blocks in tokens[0].blocks[segment.blocks.clone()].chunks(PARTIAL_BLOCKS) {
                    let mut sums = [I::Partial::zeroed(); 4];
                    for quads in blocks {
                        isa.dot_block(&mut sums, stream.next(isa), quads);
                    }
                    total = isa.widen(total, isa.collect(sums));
                }
                let scale = matrix.scale(isa, scales, segment);
                result = accumulate(isa, result, total, scale, correction);
            }
            *out = cast(result);
        }
    }
}

/// A product in register tiles, and the buffer that it unpacks panels into.
struct ManyTokens<'a, S>(Product<'a, S>, &'a mut [Unpacked]);

impl<S: Stream> Job for ManyTokens<'_, S> {
    type Output = ();

    #[inline(always)]
    fn run<I: Isa>(self, isa: I) {
        // A tile's sums should stay in registers, beside the codes and activations. Sixteen sums
        // take half of AVX-512's registers. Four take half of those of AVX2 or NEON.
        if const { I::WIDE } { self.tiled::<I, 2, 8>(isa) } else { self.tiled::<I, 1, 4>(isa) }
    }
}

impl<S: Stream> ManyTokens<'_, S> {
    /// Multiplies in tiles of `P` panels by `T` tokens. A tile that reaches past the last panel or
    /// token is computed whole, and the extra results are dropped.
    #[inline(always)]
    fn tiled<I: Isa, const P: usize, const T: usize>(self, isa: I) {
        let Self(Product { matrix, mut stream, panels, tokens, out }, unpacked) = self;
        stream.begin(isa);
        let unpacked = &mut unpacked.as_chunks_mut::<P>().0[..matrix.segments.blocks];
        for first in panels.clone().step_by(P) {
            let count = P.min(panels.end - first);
            for panel in 0..count {
                for block in unpacked.iter_mut() {
                    block[panel] = cast(isa.two_bit_codes(stream.next(isa)));
                }
            }
            let scales = std::array::from_fn(|p| matrix.panel_scales(first + p.min(count - 1)));
            for (tokens, out) in tokens.chunks(T).zip(out.chunks_mut(T * panels.len())) {
                let tokens = std::array::from_fn(|t| tokens[t.min(tokens.len() - 1)]);
                let results = tile::<I, P, T>(isa, matrix, unpacked, scales, tokens);
                for (out, results) in out.chunks_mut(panels.len()).zip(results) {
                    for (out, result) in out[first - panels.start..].iter_mut().zip(results) {
                        *out = cast(result);
                    }
                }
            }
        }
    }
}

/// The products of `T` tokens with the `P` panels in `unpacked`.
#[inline(always)]
fn tile<I: Isa, const P: usize, const T: usize>(
    isa: I,
    matrix: &TernaryMatrix,
    unpacked: &[[Unpacked; P]],
    scales: [&[[u16; PANEL]]; P],
    tokens: [&Rounded; T],
) -> [[I::Floats; P]; T] {
    let mut results = [[I::Floats::zeroed(); P]; T];
    // Slices of one known length let the compiler drop the bounds checks in the inner loop.
    let mut activations = [&[][..]; T];
    for t in 0..T {
        activations[t] = &tokens[t].blocks[..unpacked.len()];
    }
    for (index, segment) in matrix.segments.list.iter().enumerate() {
        let mut totals = [[I::Ints::zeroed(); P]; T];
        for t in 0..T {
            totals[t] = [splat(tokens[t].corrections[index].offset); P];
        }
        for start in segment.blocks.clone().step_by(PARTIAL_BLOCKS) {
            let mut sums = [[I::Partial::zeroed(); P]; T];
            for block in start..segment.blocks.end.min(start + PARTIAL_BLOCKS).min(unpacked.len()) {
                for quad in 0..8 {
                    for t in 0..T {
                        for p in 0..P {
                            let codes = cast(unpacked[block][p].0[quad]);
                            sums[t][p] = isa.dot(sums[t][p], codes, activations[t][block][quad]);
                        }
                    }
                }
            }
            for t in 0..T {
                for p in 0..P {
                    totals[t][p] = isa.widen(totals[t][p], sums[t][p]);
                }
            }
        }
        for p in 0..P {
            let scale = matrix.scale(isa, scales[p], segment);
            for t in 0..T {
                let correction = tokens[t].corrections[index];
                results[t][p] = accumulate(isa, results[t][p], totals[t][p], scale, correction);
            }
        }
    }
    results
}
