//! Float activations times a matrix that is not ternary: a head, a router, an ordinary model, or
//! the keys and values of attention.
//!
//! As for ternary matrices, sixteen rows are interleaved into a panel and a lane is a row. Each
//! row's sum runs left to right, so it is the same however the work is cut up.

use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast, cast_slice, cast_slice_mut};
use tritpack_ternary::{Encoding, Result, Tensor};

use crate::cpu::isa::{Isa, Job, splat};
use crate::cpu::memory::Piece;
use crate::cpu::{Kernel, Loader, PANEL};

/// Some columns of a panel.
pub(crate) trait Block: Pod {
    const COLUMNS: usize;
    fn column<I: Isa>(&self, isa: I, column: usize) -> I::Floats;
}

macro_rules! blocks {
    ($($(#[$doc:meta])* $name:ident $fields:tt, $columns:literal,
        |$block:ident, $isa:pat_param, $column:pat_param| $value:expr;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Pod, Zeroable)]
        #[repr(C)]
        pub(crate) struct $name $fields

        impl Block for $name {
            const COLUMNS: usize = $columns;

            #[inline(always)]
            fn column<I: Isa>(&$block, $isa: I, $column: usize) -> I::Floats {
                $value
            }
        }
    )*};
}

blocks! {
    F32 { values: [f32; PANEL] }, 1, |self, _, _| cast(self.values);
    F16 { pub bits: [u16; PANEL] }, 1, |self, isa, _| isa.load_f16(self.bits);
    Bf16 { bits: [u16; PANEL] }, 1, |self, isa, _| isa.load_bf16(self.bits);
    /// Any block type, exactly, at twelve bits a weight.
    Affine { scales: [f32; PANEL], offsets: [f32; PANEL], codes: [[i8; PANEL]; 16] }, 16,
        |self, isa, k| isa.mul_add(isa.load_i8(self.codes[k]), cast(self.scales), cast(self.offsets));
}

/// Calls a generic function with the block type that holds an encoding.
macro_rules! with_block {
    ($encoding:expr, $block:ident => $body:expr) => {
        match $encoding {
            Encoding::F32 => with_block!(@ F32, $block, $body),
            Encoding::F16 => with_block!(@ F16, $block, $body),
            Encoding::BF16 => with_block!(@ Bf16, $block, $body),
            _ => with_block!(@ Affine, $block, $body),
        }
    };
    (@ $type:ty, $block:ident, $body:expr) => {{
        type $block = $type;
        $body
    }};
}

pub(crate) struct DenseMatrix {
    encoding: Encoding,
    panel_bytes: usize,
    blocks: Piece,
}

impl DenseMatrix {
    pub(crate) fn load(
        loader: &Loader,
        tensor: &Tensor,
        rows: Range<usize>,
        encoding: Encoding,
    ) -> Result<Self> {
        let columns = tensor.shape.columns();
        let panel_bytes = with_block!(encoding, B => columns.div_ceil(B::COLUMNS) * size_of::<B>());
        let mut blocks = loader.arena.take(rows.len().div_ceil(PANEL) * panel_bytes)?;
        tensor.for_bytes(rows.clone(), |band, bytes| {
            for (row, bytes) in band.clone().zip(bytes.chunks_exact(encoding.bytes(columns))) {
                let row = row - rows.start;
                let panel = &mut blocks[row / PANEL * panel_bytes..][..panel_bytes];
                interleave(encoding, bytes, row % PANEL, panel)?;
            }
            loader.progress.advance((band.len() * columns) as u64)
        })?;
        Ok(Self { encoding, panel_bytes, blocks })
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.blocks
    }

    /// Writes the products of `panels` with each token to that token's row of `out`.
    pub(crate) fn multiply(
        &self,
        kernel: Kernel,
        panels: Range<usize>,
        tokens: &[&[f32]],
        out: &mut [[f32; PANEL]],
    ) {
        let bytes = &self.blocks[panels.start * self.panel_bytes..];
        with_block!(self.encoding, B => {
            let (blocks, stride) = (cast_slice::<_, B>(bytes), self.panel_bytes / size_of::<B>());
            kernel.run(Product { blocks, stride, panels: panels.len(), tokens, out })
        });
    }
}

/// Puts one stored row into its lane of a panel.
fn interleave(encoding: Encoding, row: &[u8], lane: usize, panel: &mut [u8]) -> Result<()> {
    fn floats<const N: usize>(row: &[u8], lane: usize, panel: &mut [u8]) {
        let columns = panel.as_chunks_mut::<N>().0.as_chunks_mut::<PANEL>().0;
        columns.iter_mut().zip(row.as_chunks().0).for_each(|(column, value)| column[lane] = *value);
    }

    match encoding {
        Encoding::F32 => floats::<4>(row, lane, panel),
        Encoding::F16 | Encoding::BF16 => floats::<2>(row, lane, panel),
        _ => {
            let mut blocks = cast_slice_mut::<_, Affine>(panel).iter_mut();
            encoding.for_groups(row, |group| {
                let block = blocks.next().expect("a block for each group");
                (block.scales[lane], block.offsets[lane]) = (group.scale, -group.offset);
                block.codes.iter_mut().zip(group.codes).for_each(|(to, code)| to[lane] = code);
            })?;
        }
    }
    Ok(())
}

/// Panels that start every `stride` blocks, times tokens whose length says how much of each is used.
pub(crate) struct Product<'a, B> {
    pub blocks: &'a [B],
    pub stride: usize,
    pub panels: usize,
    pub tokens: &'a [&'a [f32]],
    /// For each token, a vector for each panel.
    pub out: &'a mut [[f32; PANEL]],
}

impl<B: Block> Job for Product<'_, B> {
    type Output = ();

    #[inline(always)]
    fn run<I: Isa>(self, isa: I) {
        match self.tokens.len() {
            1 => self.tiled::<I, 4, 1>(isa),
            _ if const { I::WIDE } => self.tiled::<I, 4, 4>(isa),
            _ => self.tiled::<I, 1, 4>(isa),
        }
    }
}

impl<B: Block> Product<'_, B> {
    /// Tiles are `P` panels by `T` tokens. One at an edge repeats its last panel or token.
    #[inline(always)]
    fn tiled<I: Isa, const P: usize, const T: usize>(self, isa: I) {
        let Self { blocks, stride, panels, tokens, out } = self;
        let count = tokens[0].len() / B::COLUMNS;
        for first in (0..panels).step_by(P) {
            let mut weights = [blocks; P];
            for p in 0..P {
                weights[p] = &blocks[(first + p).min(panels - 1) * stride..][..count];
            }
            for (tokens, out) in tokens.chunks(T).zip(out.chunks_mut(T * panels)) {
                let mut values = [tokens[0]; T];
                for t in 0..T {
                    values[t] = &tokens[t.min(tokens.len() - 1)][..count * B::COLUMNS];
                }
                let sums = tile(isa, weights, values, count);
                for (out, sums) in out.chunks_mut(panels).zip(sums) {
                    out[first..].iter_mut().zip(sums).for_each(|(out, sum)| *out = cast(sum));
                }
            }
        }
    }
}

#[inline(always)]
fn tile<I: Isa, B: Block, const P: usize, const T: usize>(
    isa: I,
    weights: [&[B]; P],
    values: [&[f32]; T],
    count: usize,
) -> [[I::Floats; P]; T] {
    const PREFETCH: usize = 1024;
    let mut sums = [[I::Floats::zeroed(); P]; T];
    for block in 0..count {
        for p in 0..P {
            let ahead = (&raw const weights[p][block]).cast::<u8>().wrapping_add(PREFETCH);
            for line in 0..size_of::<B>().div_ceil(64) {
                isa.prefetch(ahead.wrapping_add(64 * line));
            }
        }
        let mut inputs = values;
        for t in 0..T {
            inputs[t] = &values[t][block * B::COLUMNS..][..B::COLUMNS];
        }
        for k in 0..B::COLUMNS {
            for p in 0..P {
                let column = weights[p][block].column(isa, k);
                for t in 0..T {
                    sums[t][p] = isa.mul_add(column, splat(inputs[t][k]), sums[t][p]);
                }
            }
        }
    }
    sums
}
