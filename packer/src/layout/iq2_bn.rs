//! IQ2_BN, ik_llama.cpp's `block_iq2_bn`: an F32 scale per row, then 64 weights per 16 bytes.
//!
//! Weight `e` is in byte `e mod 16` at bit `2 (e / 16)`.

use tritpack_ternary::Float;

use super::Label;
use super::blocks::{Blocks, Scale, Writable, pack_row, unpack_row};
use super::codes::{LOW_FIRST, pack_strided, unpack_strided};
use crate::Engine;

pub(crate) static IQ2_BN: Writable = Writable {
    blocks: Blocks {
        label: Label { name: "IQ2_BN", id: 135, file_types: &[137] },
        weights: 64,
        code_bytes: 16,
        scale: Scale::BeforeRow(Float::F32),
        unpack: |codes, stride, trits| unpack_row(codes, stride, trits, unpack),
    },
    pack: |trits, codes, stride| pack_row(trits, codes, stride, pack),
    engine: Engine::IkLlamaCpp,
};

#[inline(always)]
fn pack(trits: &[i8; 64]) -> [u8; 16] {
    pack_strided(trits, LOW_FIRST)
}

#[inline(always)]
fn unpack(bytes: [u8; 16], trits: &mut [i8; 64]) {
    unpack_strided(bytes, LOW_FIRST, trits);
}
