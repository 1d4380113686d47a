//! Q2_0, llama.cpp's `block_q2_0`: an F16 scale, then 64 weights in 16 bytes.
//!
//! Weight `e` is in byte `e / 4` at bit `2 (e mod 4)`. The type allows code 3, meaning +2, but a
//! tensor that uses it is not ternary.

use super::Label;
use super::blocks::{Blocks, Scale, Writable, pack_row, unpack_row};
use super::codes::{pack_adjacent, unpack_adjacent};
use crate::Engine;

pub(crate) static Q2_0: Writable = Writable {
    blocks: Blocks {
        label: Label { name: "Q2_0", id: 42, file_types: &[41] },
        weights: 64,
        code_bytes: 16,
        scale: Scale::BeforeBlock,
        unpack: |codes, stride, trits| unpack_row(codes, stride, trits, unpack),
    },
    pack: |trits, codes, stride| pack_row(trits, codes, stride, pack),
    engine: Engine::LlamaCpp,
};

#[inline(always)]
fn pack(trits: &[i8; 64]) -> [u8; 16] {
    pack_adjacent(trits)
}

#[inline(always)]
fn unpack(bytes: [u8; 16], trits: &mut [i8; 64]) {
    unpack_adjacent(bytes, trits);
}
