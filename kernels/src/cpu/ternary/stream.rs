//! Reads the blocks of either layout, one after another, as 2-bit blocks in registers.

use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast, cast_slice};

use super::scratch::Scratch;
use super::{BLOCK, Segment, TernaryMatrix};
use crate::cpu::isa::scalar::Scalar;
use crate::cpu::isa::{Isa, Job, PREFETCH};
use crate::cpu::{Kernel, PANEL};

/// The signs of a BITCOS block are scattered this many blocks before it is multiplied. That hides
/// the latency of scattering, and gives the eight scalar stores of the `pdep` path time to reach the
/// cache, from which one vector load then takes them. At this distance a Zen 5 core unpacks 135 G
/// weights/s.
pub(super) const AHEAD: usize = 8;

/// The blocks of a matrix in order, starting at some panel.
pub(super) trait Stream {
    /// Must be called once, before the first block is asked for.
    #[inline(always)]
    fn begin(&mut self, _isa: impl Isa) {}

    /// The next block, as two vectors of 2-bit codes.
    fn next<I: Isa>(&mut self, isa: I) -> [I::Bytes; 2];
}

/// A block of 2-bit codes, aligned so that no load straddles two cache lines.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Block([[u8; 64]; 2]);

/// Reads blocks that are stored as 2-bit codes already.
#[derive(Clone)]
pub(super) struct TwoBit<'a>(std::slice::Iter<'a, Block>);

impl Stream for TwoBit<'_> {
    #[inline(always)]
    fn next<I: Isa>(&mut self, isa: I) -> [I::Bytes; 2] {
        let Block([first, second]) = self.0.next().expect("the panel is whole");
        isa.prefetch(first.as_ptr().wrapping_add(PREFETCH));
        isa.prefetch(second.as_ptr().wrapping_add(PREFETCH));
        [cast(*first), cast(*second)]
    }
}

/// For each of the next [`AHEAD`] blocks, a bit for each weight that is +1.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub(super) struct Ring([[u64; 8]; AHEAD]);

/// Scatters the signs of one block while an earlier one is multiplied.
pub(super) struct Bitcos<'a> {
    presence: &'a [[u8; 64]],
    signs: &'a [u8],
    ring: &'a mut Ring,
}

impl Bitcos<'_> {
    /// The place in the ring for the block that is `block` ahead of the current one. The number of
    /// blocks that are left serves as the position, so no counter is needed.
    #[inline(always)]
    fn slot(&mut self, block: usize) -> &mut [u64; 8] {
        &mut self.ring.0[self.presence.len().wrapping_sub(block) % AHEAD]
    }

    /// Fills the slot of the block that is `block` ahead, and moves past its signs.
    #[inline(always)]
    fn scatter(&mut self, isa: impl Isa, block: usize) {
        let presence = self.presence;
        let signs = self.signs;
        let window = signs.first_chunk().expect("the signs are padded");
        self.signs = &signs[isa.positives(&presence[block], window, self.slot(block))..];
    }
}

impl Stream for Bitcos<'_> {
    #[inline(always)]
    fn begin(&mut self, isa: impl Isa) {
        for block in 0..AHEAD {
            self.scatter(isa, block);
        }
    }

    #[inline(always)]
    fn next<I: Isa>(&mut self, isa: I) -> [I::Bytes; 2] {
        isa.prefetch(self.presence.as_ptr().cast::<u8>().wrapping_add(PREFETCH));
        isa.prefetch(self.signs.as_ptr().wrapping_add(PREFETCH));
        let positive = cast(*self.slot(0));
        self.scatter(isa, AHEAD);
        let block = isa.two_bit_block(cast(self.presence[0]), positive);
        self.presence = &self.presence[1..];
        block
    }
}

/// Writes a stream's blocks as 2-bit ones.
struct Expand<'a, S>(S, &'a mut [Block]);

impl<S: Stream> Job for Expand<'_, S> {
    type Output = ();

    #[inline(always)]
    fn run<I: Isa>(self, isa: I) {
        let Self(mut stream, blocks) = self;
        stream.begin(isa);
        for block in blocks {
            *block = cast(stream.next(isa));
        }
    }
}

impl TernaryMatrix {
    /// Calls `work` with 2-bit streams that start at these `places` among `panels`. BITCOS is
    /// expanded for them, so that their clones need not unpack it again.
    pub(super) fn with_two_bit(
        &self,
        kernel: Kernel,
        panels: Range<usize>,
        places: [usize; 2],
        work: impl FnOnce([TwoBit; 2]),
    ) {
        let length = self.segments.blocks;
        match self.bitcos(panels.start, &mut Ring::zeroed()) {
            None => work(places.map(|place| self.two_bit(panels.start + place))),
            Some(stream) => Scratch::with(|[scratch, _]| {
                let blocks = scratch.room(panels.len() * length);
                kernel.run(Expand(stream, blocks));
                work(places.map(|place| TwoBit(blocks[place * length..].iter())));
            }),
        }
    }

    /// The stream from `panel` on, for a matrix in the 2-bit layout.
    pub(super) fn two_bit(&self, panel: usize) -> TwoBit<'_> {
        TwoBit(cast_slice(&self.blocks)[panel * self.segments.blocks..].iter())
    }

    /// The stream from `panel` on, if the layout is BITCOS.
    pub(super) fn bitcos<'a>(&'a self, panel: usize, ring: &'a mut Ring) -> Option<Bitcos<'a>> {
        let signs = self.signs.as_ref()?;
        let presence = &cast_slice(&self.blocks)[panel * self.segments.blocks..];
        Some(Bitcos { presence, signs: &signs.bytes[signs.starts[panel]..], ring })
    }

    /// The trits of all `rows` of the matrix, read through the same stream as in a product.
    pub(crate) fn trits(&self, rows: usize) -> Vec<i8> {
        match self.bitcos(0, &mut Ring::zeroed()) {
            Some(stream) => self.unpack(stream, rows),
            None => self.unpack(self.two_bit(0), rows),
        }
    }

    fn unpack(&self, mut stream: impl Stream, rows: usize) -> Vec<i8> {
        let width = self.segments.widths.row;
        let mut trits = vec![0; rows * width];
        stream.begin(Scalar);
        for panel in trits.chunks_mut(PANEL * width) {
            for Segment { columns, .. } in &self.segments.list {
                for start in columns.clone().step_by(BLOCK) {
                    let codes: [[[i8; 4]; PANEL]; 8] =
                        cast(Scalar.two_bit_codes(stream.next(Scalar)));
                    for (lane, row) in panel.chunks_mut(width).enumerate() {
                        let codes = codes.iter().flat_map(|quad| quad[lane]);
                        let out = row[start..columns.end].iter_mut();
                        out.zip(codes).for_each(|(trit, code)| *trit = code - 1);
                    }
                }
            }
        }
        trits
    }
}
