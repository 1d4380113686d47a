//! Reads the blocks of either layout, one after another, as 2-bit blocks in registers.

use bytemuck::{Pod, Zeroable, cast, cast_slice};

use super::{BLOCK, Segment, TernaryMatrix};
use crate::PANEL;
use crate::isa::scalar::Scalar;
use crate::isa::{Isa, PREFETCH};

/// How many blocks before their use BITCOS signs are scattered. That hides the latency, and by then
/// scalar stores have reached the cache, from which one vector load takes them all.
pub(super) const AHEAD: usize = 8;

/// Blocks from the start of a panel on.
pub(super) trait Stream {
    /// Comes before the first block.
    #[inline(always)]
    fn begin(&mut self, _isa: impl Isa) {}

    fn next<I: Isa>(&mut self, isa: I) -> [I::Bytes; 2];
}

pub(super) struct TwoBit<'a>(std::slice::Iter<'a, [[u8; 64]; 2]>);

impl Stream for TwoBit<'_> {
    #[inline(always)]
    fn next<I: Isa>(&mut self, isa: I) -> [I::Bytes; 2] {
        let [first, second] = self.0.next().expect("the panel is whole");
        isa.prefetch(first.as_ptr().wrapping_add(PREFETCH));
        isa.prefetch(second.as_ptr().wrapping_add(PREFETCH));
        [cast(*first), cast(*second)]
    }
}

/// The positive weights of the blocks to come.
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
    /// The place in the ring of the block so many after the current one.
    #[inline(always)]
    fn slot(&mut self, block: usize) -> &mut [u64; 8] {
        &mut self.ring.0[self.presence.len().wrapping_sub(block) % AHEAD]
    }

    #[inline(always)]
    fn scatter(&mut self, isa: impl Isa, block: usize) {
        let (presence, signs) = (self.presence, self.signs);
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

impl TernaryMatrix {
    pub(super) fn two_bit(&self, panel: usize) -> TwoBit<'_> {
        TwoBit(cast_slice(&self.blocks)[panel * self.segments.blocks..].iter())
    }

    /// The stream from `panel` on, if the layout is BITCOS.
    pub(super) fn bitcos<'a>(&'a self, panel: usize, ring: &'a mut Ring) -> Option<Bitcos<'a>> {
        let signs = self.signs.as_ref()?;
        let presence = &cast_slice(&self.blocks)[panel * self.segments.blocks..];
        Some(Bitcos { presence, signs: &signs.bytes[signs.starts[panel]..], ring })
    }

    /// Unpacks the matrix, which has so many `rows`, as a product would.
    pub(crate) fn trits(&self, rows: usize) -> Vec<i8> {
        match self.bitcos(0, &mut Ring::zeroed()) {
            Some(stream) => self.unpack(stream, rows),
            None => self.unpack(self.two_bit(0), rows),
        }
    }

    fn unpack(&self, mut stream: impl Stream, rows: usize) -> Vec<i8> {
        let width = self.segments.widths[0];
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
