//! int8 activations times a ternary matrix, written once for all instruction sets.
//!
//! A few tokens at a time take the packed weights as they come from memory, which is
//! [`super::streamed`]. Without wide registers, more unpack them to a byte a weight in the cache,
//! which is [`super::tiled`], and on some CPUs a large batch goes to [`tables`].

use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast, cast_slice};
use tritpack_ternary::Float;

use super::rounded::Correction;
use super::scratch::Scratch;
use super::stream::{Ring, Stream};
use super::streamed::{FEW_TOKENS, FewTokens, OneToken};
use super::tiled::{TILE, Tiled};
use super::{Rounded, Segment, TernaryMatrix, tables};
use crate::cpu::isa::{Isa, Job, splat};
use crate::cpu::{Kernel, PANEL};

/// How many groups ahead to ask for scales. That is twice as far as for their weights.
pub(crate) const SCALES_AHEAD: usize = 16;

impl TernaryMatrix {
    /// Writes the products of `panels` with each token to that token's row of `out`.
    pub(crate) fn multiply(
        &self,
        kernel: Kernel,
        panels: Range<usize>,
        tokens: &[&Rounded],
        out: &mut [[f32; PANEL]],
    ) {
        let suits_tables = tables::suit(panels.len(), self.segments.blocks);
        let count = if suits_tables { tables::looked_up(kernel, tokens.len()) } else { 0 };
        let (first_tokens, tokens) = tokens.split_at(count);
        let (first_out, out) = out.split_at_mut(count * panels.len());
        if !first_tokens.is_empty() {
            self.look_up(kernel, panels.clone(), first_tokens, first_out);
        }
        if tokens.is_empty() {
            return;
        }
        let places = [0, panels.len() / 2];
        let operands = |tokens, out| Operands { matrix: self, panels: panels.clone(), tokens, out };
        if kernel.is_wide() && tokens.len() > FEW_TOKENS {
            // From the second time on, the panels are in the cache.
            return self.with_two_bit(kernel, panels.clone(), places, |streams| {
                let outs = out.chunks_mut(FEW_TOKENS * panels.len());
                for (tokens, out) in tokens.chunks(FEW_TOKENS).zip(outs) {
                    operands(tokens, out).start(kernel, streams.clone());
                }
            });
        }
        let (operands, starts) = (operands(tokens, out), places.map(|place| panels.start + place));
        let [first, second] = &mut [Ring::zeroed(); 2];
        match self.bitcos(starts[0], first).zip(self.bitcos(starts[1], second)) {
            Some((first, second)) => operands.start(kernel, [first, second]),
            None => operands.start(kernel, starts.map(|start| self.two_bit(start))),
        }
    }

    /// The bytes of a panel's scales.
    #[inline(always)]
    pub(super) fn panel_scales(&self, panel: usize) -> &[[u16; PANEL]] {
        let size = self.segments.groups() * self.scale_type.bytes() / 2;
        &cast_slice(&self.scales)[panel * size..][..size]
    }

    /// The weight scale of each row of a panel in `segment`. This also asks for those of later
    /// segments, which in the end are the next panel's.
    #[inline(always)]
    pub(super) fn scale<I: Isa>(
        &self,
        isa: I,
        scales: &[[u16; PANEL]],
        segment: &Segment,
    ) -> I::Floats {
        let group = segment.group;
        let prefetch =
            |at: usize| isa.prefetch(scales.as_ptr().wrapping_add(at + SCALES_AHEAD).cast());
        if self.scale_type == Float::F32 {
            prefetch(2 * group);
            return cast(scales.as_chunks::<2>().0[group]);
        }
        prefetch(group);
        let halves = scales[group];
        if self.scale_type == Float::F16 { isa.load_f16(halves) } else { isa.load_bf16(halves) }
    }

    /// The same for `P` panels.
    #[inline(always)]
    pub(super) fn scales_of<I: Isa, const P: usize>(
        &self,
        isa: I,
        scales: [&[[u16; PANEL]]; P],
        segment: &Segment,
    ) -> [I::Floats; P] {
        let mut all = [I::Floats::zeroed(); P];
        for p in 0..P {
            all[p] = self.scale(isa, scales[p], segment);
        }
        all
    }
}

/// Adds a segment's share to `result`. Floats round after each operation, so fusing or reordering
/// these would change the logits.
#[inline(always)]
pub(super) fn accumulate<I: Isa>(
    isa: I,
    result: I::Floats,
    total: I::Ints,
    scale: I::Floats,
    correction: Correction,
) -> I::Floats {
    isa.add(result, isa.mul(isa.mul(isa.to_floats(total), scale), splat(correction.scale)))
}

/// The operands of one product.
pub(super) struct Operands<'a> {
    pub matrix: &'a TernaryMatrix,
    pub panels: Range<usize>,
    pub tokens: &'a [&'a Rounded],
    pub out: &'a mut [[f32; PANEL]],
}

/// A way to multiply some panels at a time.
pub(super) trait Multiplier {
    /// Writes the products of the `P` panels at `places` among the operands', each of which is next
    /// in its stream.
    fn multiply<I: Isa, const P: usize>(
        &self,
        isa: I,
        operands: &mut Operands,
        places: [usize; P],
        streams: [&mut impl Stream; P],
    );
}

/// A product, with streams that start at its first panel and [`Operands::half`] later.
struct Product<'a, S, M>(Operands<'a>, [S; 2], M);

impl<S: Stream, M: Multiplier> Job for Product<'_, S, M> {
    type Output = ();

    /// Reading from two places at once gets more out of memory than one does, but the sums of two
    /// panels stay only in wide registers.
    #[inline(always)]
    fn run<I: Isa>(self, isa: I) {
        let Self(mut operands, [mut first, mut second], multiplier) = self;
        let (count, half) = (operands.panels.len(), operands.half());
        first.begin(isa);
        if const { !I::WIDE } {
            for place in 0..count {
                multiplier.multiply(isa, &mut operands, [place], [&mut first]);
            }
            return;
        }
        second.begin(isa);
        for place in 0..half {
            multiplier.multiply(
                isa,
                &mut operands,
                [place, half + place],
                [&mut first, &mut second],
            );
        }
        if count % 2 == 1 {
            multiplier.multiply(isa, &mut operands, [count - 1], [&mut second]);
        }
    }
}

impl<'a> Operands<'a> {
    fn half(&self) -> usize {
        self.panels.len() / 2
    }

    fn start(self, kernel: Kernel, streams: [impl Stream; 2]) {
        match self.tokens.len() {
            1 => kernel.run(Product(self, streams, OneToken)),
            2 => kernel.run(Product(self, streams, FewTokens::<2>)),
            3..=TILE => kernel.run(Product(self, streams, FewTokens::<TILE>)),
            _ if !kernel.is_wide() => Scratch::with(|[chunk, sums]| {
                let [stream, _] = streams;
                kernel.run(Tiled { operands: self, stream, chunk, sums });
            }),
            5 | 6 => kernel.run(Product(self, streams, FewTokens::<6>)),
            _ => kernel.run(Product(self, streams, FewTokens::<FEW_TOKENS>)),
        }
    }

    /// The scales of the panels at `places`.
    #[inline(always)]
    pub fn scales<const P: usize>(&self, places: [usize; P]) -> [&'a [[u16; PANEL]]; P] {
        let (matrix, first) = (self.matrix, self.panels.start);
        places.map(|place| matrix.panel_scales(first + place))
    }

    /// `T` tokens from `first` on. Places past the last repeat it.
    #[inline(always)]
    pub fn tokens_from<const T: usize>(&self, first: usize) -> [&'a Rounded; T] {
        std::array::from_fn(|t| self.tokens[(first + t).min(self.tokens.len() - 1)])
    }

    /// Stores the `results` of such tokens with the panels at `places`, and drops the repeats.
    #[inline(always)]
    pub fn store<V: Pod, const P: usize>(
        &mut self,
        first: usize,
        places: [usize; P],
        results: &[[V; P]],
    ) {
        let length = self.panels.len();
        for (token, results) in (first..self.tokens.len()).zip(results) {
            for p in 0..P {
                self.out[token * length + places[p]] = cast(results[p]);
            }
        }
    }
}
