//! A large batch times a ternary matrix, by looking sums up instead of multiplying.
//!
//! Four trits have 81 patterns. A table holds what each pattern makes of four columns, for 32
//! tokens side by side. A byte of 2-bit codes is then its own index, and adding one entry does 128
//! multiply-adds. Without an int8 dot product, that beats multiplying once a table serves enough
//! rows. The sums are the same integers, so the results have the same bits.

use std::cell::RefCell;
use std::mem;
use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast};

use super::stream::{Ring, Stream};
use super::{Rounded, Segment, TernaryMatrix};
use crate::cpu::isa::{Isa, Job, splat};
use crate::cpu::{Kernel, PANEL};

/// The tokens of a table, whose 16-bit sums fill a cache line.
const TOKENS: usize = 32;
/// Fewer tokens than these leave too much of an entry unused.
const FEWEST_TOKENS: usize = 24;

/// On a Zen 3, filling a table takes as long as using it for 120 rows, so tables only pay from the
/// first of these on. Beyond the second there is little more to gain.
pub(crate) const FEWEST_ROWS: usize = 256;
pub(crate) const MOST_ROWS: usize = 2048;

/// The blocks whose sums fit 16 bits. An eighth could reach 256 x 128.
const NARROW_BLOCKS: usize = 7;

/// The entries from one table to the next. The 21 extra ones move each table's patterns to other
/// sets of the L1 cache.
const ENTRIES: usize = 256 + 21;

/// How far ahead to ask for each token's activations.
const BLOCKS_AHEAD: usize = 2;

/// Whether so many panels are enough for tables, and few enough for a thread to keep a copy.
pub(super) fn suit(panels: usize, blocks_in_panel: usize) -> bool {
    const MOST_BYTES: usize = 32 << 20;
    panels * PANEL >= FEWEST_ROWS && panels * blocks_in_panel * size_of::<Codes>() <= MOST_BYTES
}

/// How many of a batch's first tokens are better looked up, if there are enough rows.
pub(crate) fn looked_up(kernel: Kernel, tokens: usize) -> usize {
    let rest = tokens % TOKENS;
    match kernel.prefers_tables() {
        true if rest >= FEWEST_TOKENS => tokens,
        true => tokens - rest,
        false => 0,
    }
}

/// The 32-bit lanes of a table's entry.
const LANES: usize = TOKENS / 2;

/// A 16-bit sum for each token. Lane `l` has that of token `l` in its low half, and that of token
/// `LANES + l` in its high half, so that widening moves nothing across lanes.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Sums([i16; TOKENS]);

impl Sums {
    /// One of the four activations that each token has in `quads`.
    #[inline(always)]
    fn of_column(quads: &[i32; TOKENS], byte: usize) -> Self {
        let value = |token: usize| quads[token] << (24 - 8 * byte) >> 24;
        let mut lanes = [0; LANES];
        for lane in 0..LANES {
            lanes[lane] = value(lane) & 0xffff | value(LANES + lane) << 16;
        }
        cast(lanes)
    }

    #[inline(always)]
    fn plus(self, isa: impl Isa, other: &Self) -> Self {
        cast(isa.merge(cast(self), cast(*other)))
    }

    /// These plus `totals`, in the order of the tokens.
    #[inline(always)]
    fn widened<I: Isa>(self, isa: I, mut totals: [I::Ints; 2]) -> [I::Ints; 2] {
        for (total, mask) in totals.iter_mut().zip([0x0000_ffff_u32, 0xffff_0000]) {
            *total = isa.widen(*total, cast(isa.and(cast(self), splat(mask))));
        }
        totals
    }

    /// These times the trits of the codes 0, 1 and 2.
    #[inline(always)]
    fn multiples(self) -> [Self; 3] {
        let mut negated = self;
        for token in 0..TOKENS {
            negated.0[token] = self.0[token].wrapping_neg();
        }
        [negated, Self::zeroed(), self]
    }
}

/// A value for each token, on whole cache lines.
#[derive(Clone, Copy)]
#[repr(align(64))]
struct Wide<T>([T; TOKENS]);

/// A 2-bit block: for each vector and row, four bytes of codes.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Codes([[u32; PANEL]; 2]);

/// For each byte that a row has in a block, the sums of the patterns that it can hold.
type Tables = [[Sums; ENTRIES]; 8];

/// The memory that a thread uses again for every product.
#[derive(Default)]
struct Scratch {
    /// By block, and then by panel.
    codes: Vec<Codes>,
    tables: Vec<Sums>,
    rows: Rows,
}

/// What is kept of each row, by panel.
#[derive(Default)]
struct Rows {
    /// Of the blocks since the last widening.
    sums: Vec<[Sums; PANEL]>,
    /// Of the earlier blocks of a long segment.
    totals: Vec<[Wide<i32>; PANEL]>,
    /// Of the earlier segments.
    results: Vec<[Wide<f32>; PANEL]>,
}

impl TernaryMatrix {
    /// As [`Self::multiply`].
    pub(super) fn look_up(
        &self,
        kernel: Kernel,
        panels: Range<usize>,
        tokens: &[&Rounded],
        out: &mut [[f32; PANEL]],
    ) {
        thread_local!(static SCRATCH: RefCell<Scratch> = RefCell::default());
        SCRATCH.with_borrow_mut(|Scratch { codes, tables, rows }| {
            let count = panels.len() * self.segments.blocks;
            codes.resize(count.max(codes.len()), Codes::zeroed());
            let codes = &mut codes[..count];
            match self.bitcos(panels.start, &mut Ring::zeroed()) {
                Some(stream) => kernel.run(Rearrange(stream, panels.len(), codes)),
                None => kernel.run(Rearrange(self.two_bit(panels.start), panels.len(), codes)),
            }
            tables.resize(size_of::<Tables>() / size_of::<Sums>(), Sums::zeroed());
            let tables = tables.as_chunks_mut().0.first_chunk_mut().expect("room was made");
            for (tokens, out) in tokens.chunks(TOKENS).zip(out.chunks_mut(TOKENS * panels.len())) {
                rows.reset(panels.len());
                let tokens = std::array::from_fn(|token| tokens[token.min(tokens.len() - 1)]);
                let first_panel = panels.start;
                kernel.run(LookUp { matrix: self, first_panel, codes, tokens, tables, rows });
                rows.write(out);
            }
        });
    }
}

impl Rows {
    /// Each product leaves the sums and the totals at zero.
    fn reset(&mut self, panels: usize) {
        self.sums.resize(panels, [Sums::zeroed(); PANEL]);
        self.totals.resize(panels, [Wide([0; TOKENS]); PANEL]);
        self.results.clear();
        self.results.resize(panels, [Wide([0.0; TOKENS]); PANEL]);
    }

    /// Writes the results of as many tokens as `out` has room for, one token after another.
    fn write(&self, out: &mut [[f32; PANEL]]) {
        let panels = self.results.len();
        for (panel, results) in self.results.iter().enumerate() {
            for (token, out) in out[panel..].iter_mut().step_by(panels).take(TOKENS).enumerate() {
                *out = std::array::from_fn(|row| results[row].0[token]);
            }
        }
    }
}

/// Takes so many panels from a stream, and puts the blocks that share a table side by side.
struct Rearrange<'a, S>(S, usize, &'a mut [Codes]);

impl<S: Stream> Job for Rearrange<'_, S> {
    type Output = ();

    #[inline(always)]
    fn run<I: Isa>(self, isa: I) {
        let Self(mut stream, panels, codes) = self;
        stream.begin(isa);
        for panel in 0..panels {
            for codes in codes[panel..].iter_mut().step_by(panels) {
                *codes = cast(stream.next(isa));
            }
        }
    }
}

/// The products of some panels with one table's tokens.
struct LookUp<'a> {
    matrix: &'a TernaryMatrix,
    first_panel: usize,
    codes: &'a [Codes],
    tokens: [&'a Rounded; TOKENS],
    tables: &'a mut Tables,
    rows: &'a mut Rows,
}

impl Job for LookUp<'_> {
    type Output = ();

    #[inline(always)]
    fn run<I: Isa>(mut self, isa: I) {
        // No other kernel is given this job, and none needs its code.
        assert!(I::PREFERS_TABLES);
        for (index, segment) in self.matrix.segments.list.iter().enumerate() {
            for block in segment.blocks.clone() {
                fill(isa, self.tables, &self.tokens, block);
                if block + 1 == segment.blocks.end {
                    self.finish_segment(isa, segment, index);
                } else if (block + 1 - segment.blocks.start).is_multiple_of(NARROW_BLOCKS) {
                    self.widen(isa, block);
                } else {
                    self.add(isa, block);
                }
            }
        }
    }
}

impl<'a> LookUp<'a> {
    #[inline(always)]
    fn codes_of(&self, block: usize) -> &'a [Codes] {
        let panels = self.rows.sums.len();
        &self.codes[block * panels..][..panels]
    }

    #[inline(always)]
    fn add(&mut self, isa: impl Isa, block: usize) {
        for (codes, sums) in self.codes_of(block).iter().zip(&mut self.rows.sums) {
            for row in 0..PANEL {
                sums[row] = add_entries(isa, sums[row], self.tables, codes, row);
            }
        }
    }

    /// Adds a block, and moves the sums to the totals.
    #[inline(always)]
    fn widen(&mut self, isa: impl Isa, block: usize) {
        for (panel, codes) in self.codes_of(block).iter().enumerate() {
            let sums = &mut self.rows.sums[panel];
            let totals = &mut self.rows.totals[panel];
            for row in 0..PANEL {
                let own = add_entries(isa, sums[row], self.tables, codes, row);
                sums[row] = Sums::zeroed();
                totals[row].0 = cast(own.widened(isa, cast(totals[row].0)));
            }
        }
    }

    /// Adds a segment's last block, and then its share to the results, as `accumulate` does.
    #[inline(always)]
    fn finish_segment<I: Isa>(&mut self, isa: I, segment: &Segment, index: usize) {
        let matrix = self.matrix;
        let is_long = segment.blocks.len() > NARROW_BLOCKS;
        let mut token_scales = [0.0; TOKENS];
        for (scale, token) in token_scales.iter_mut().zip(self.tokens) {
            *scale = token.corrections[index].scale;
        }
        let token_scales: [I::Floats; 2] = cast(token_scales);
        for (panel, codes) in self.codes_of(segment.blocks.end - 1).iter().enumerate() {
            let stored = matrix.panel_scales(self.first_panel + panel);
            let row_scales: [f32; PANEL] = cast(matrix.scale(isa, stored, segment));
            let sums = &mut self.rows.sums[panel];
            let totals = &mut self.rows.totals[panel];
            let results = &mut self.rows.results[panel];
            for row in 0..PANEL {
                let own = add_entries(isa, sums[row], self.tables, codes, row);
                sums[row] = Sums::zeroed();
                let earlier = if is_long { mem::take(&mut totals[row].0) } else { [0; TOKENS] };
                let total = own.widened(isa, cast(earlier));
                let mut result: [I::Floats; 2] = cast(results[row].0);
                for half in 0..2 {
                    let scaled = isa.mul(isa.to_floats(total[half]), splat(row_scales[row]));
                    result[half] = isa.add(result[half], isa.mul(scaled, token_scales[half]));
                }
                results[row].0 = cast(result);
            }
        }
    }
}

/// Adds the entries that a row's eight bytes of a block stand for.
#[inline(always)]
fn add_entries(
    isa: impl Isa,
    mut sums: Sums,
    tables: &Tables,
    Codes(codes): &Codes,
    row: usize,
) -> Sums {
    for (index, table) in tables.iter().enumerate() {
        let pattern = codes[index / 4][row].to_ne_bytes()[index % 4];
        sums = sums.plus(isa, &table[usize::from(pattern)]);
    }
    sums
}

/// Fills the tables of a block. Code `j` of byte `b` in vector `v` is for column `16v + 4j + b`.
#[inline(always)]
fn fill(isa: impl Isa, tables: &mut Tables, tokens: &[&Rounded; TOKENS], block: usize) {
    let mut quads = [[0; TOKENS]; 8];
    for (token, rounded) in tokens.iter().enumerate() {
        isa.prefetch(rounded.blocks.as_ptr().wrapping_add(block + BLOCKS_AHEAD).cast());
        for (quads, &quad) in quads.iter_mut().zip(&rounded.blocks[block]) {
            quads[token] = i32::from_le_bytes(cast(quad));
        }
    }
    for (index, table) in tables.iter_mut().enumerate() {
        let mut columns = [[Sums::zeroed(); 3]; 4];
        for (code, multiples) in columns.iter_mut().enumerate() {
            *multiples = Sums::of_column(&quads[index / 4 * 4 + code], index % 4).multiples();
        }
        for high in 0..9 {
            let upper = columns[3][high / 3].plus(isa, &columns[2][high % 3]);
            for second in 0..3 {
                let three = upper.plus(isa, &columns[1][second]);
                for first in 0..3 {
                    let pattern = (high / 3) << 6 | (high % 3) << 4 | second << 2 | first;
                    table[pattern] = three.plus(isa, &columns[0][first]);
                }
            }
        }
    }
}
