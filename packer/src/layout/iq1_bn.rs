//! IQ1_BN, ik_llama.cpp's `block_iq1_bn`: an F16 scale per row, then 64 weights per 13 base-3
//! bytes.
//!
//! Byte `3g + k` holds the five weights from `16g + 5k` on, and byte 12 the four weights
//! `16g + 15`. Unlike in TQ1_0, the first weight is the least significant digit.

use tritpack_ternary::Float;

use super::Label;
use super::blocks::{Blocks, Scale, Writable, pack_row, unpack_row};
use super::codes::{code, fraction, leading_trit};
use crate::Engine;

pub(crate) static IQ1_BN: Writable = Writable {
    blocks: Blocks {
        label: Label { name: "IQ1_BN", id: 134, file_types: &[136] },
        weights: 64,
        code_bytes: 13,
        scale: Scale::BeforeRow(Float::F16),
        unpack: |codes, stride, trits| unpack_row(codes, stride, trits, unpack),
    },
    pack: |trits, codes, stride| pack_row(trits, codes, stride, pack),
    engine: Engine::IkLlamaCpp,
};

/// The five trits of each byte, as the low bytes of a word.
static TRITS: [u64; 256] = {
    let (mut table, mut i) = ([0; 256], 0);
    while i < 256 * 5 {
        let (byte, digit) = (i / 5, i % 5);
        let trit = leading_trit((byte * 3_usize.pow(digit as u32)) as u8);
        table[byte] = table[byte] << 8 | trit as u8 as u64;
        i += 1;
    }
    table
};

#[inline(always)]
fn pack(trits: &[i8; 64]) -> [u8; 13] {
    // Byte 4 of the product is the sum of five codes times 1, 3, 9, 27 and 81. No byte carries.
    let value = |codes: u128| ((codes as u64).wrapping_mul(0x01_03_09_1b_51) >> 32) as u8;
    let (mut values, mut last) = ([0; 16], 0);
    for (g, trits) in trits.as_chunks::<16>().0.iter().enumerate() {
        let codes = u128::from_le_bytes(trits.map(code));
        for k in 0..3 {
            values[3 * g + k] = value(codes >> (40 * k));
        }
        last |= codes >> 120 << (8 * g);
    }
    values[12] = value(last);
    let bytes = values.map(fraction);
    std::array::from_fn(|b| bytes[b])
}

#[inline(always)]
fn unpack(bytes: [u8; 13], trits: &mut [i8; 64]) {
    let five = |b: usize| u128::from(TRITS[usize::from(bytes[b])]);
    for (g, trits) in trits.as_chunks_mut::<16>().0.iter_mut().enumerate() {
        let last = five(12) >> (8 * g) << 120;
        let sixteen = five(3 * g) | five(3 * g + 1) << 40 | five(3 * g + 2) << 80 | last;
        *trits = bytemuck::cast(sixteen.to_le_bytes());
    }
}
