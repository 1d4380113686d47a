//! The group-128 types of Prism's llama.cpp, which are only read.
//!
//! PQ2_0 is Q2_0 with 128 weights to a block. The first Ternary Bonsai and CAT-Q files have the
//! same blocks under Q2_0's own id. PTQ1_0 is TQ1_0 at half the size: 16, 8 and 2 bytes hold 80,
//! 40 and 8 weights, and an F16 scale follows.

use super::Label;
use super::blocks::{Blocks, Scale, unpack_row};
use super::codes::{unpack_adjacent, unpack_base3};

pub(super) static PQ2_0: Blocks =
    two_bit(Label { name: "PQ2_0", id: 142, file_types: &[141, 142] });

pub(super) static Q2_0_G128: Blocks =
    two_bit(Label { name: "Q2_0_G128", id: 42, file_types: &[41] });

pub(super) static PTQ1_0: Blocks = Blocks {
    label: Label { name: "PTQ1_0", id: 143, file_types: &[143] },
    weights: 128,
    code_bytes: 26,
    scale: Scale::AfterBlock,
    unpack: |codes, stride, trits| unpack_row(codes, stride, trits, unpack_five_per_byte),
};

const fn two_bit(label: Label) -> Blocks {
    Blocks {
        label,
        weights: 128,
        code_bytes: 32,
        scale: Scale::BeforeBlock,
        unpack: |codes, stride, trits| unpack_row(codes, stride, trits, unpack_four_per_byte),
    }
}

#[inline(always)]
fn unpack_four_per_byte(bytes: [u8; 32], trits: &mut [i8; 128]) {
    unpack_adjacent(bytes, trits);
}

#[inline(always)]
fn unpack_five_per_byte(bytes: [u8; 26], trits: &mut [i8; 128]) {
    unpack_base3::<16, 5>(&bytes[..16], &mut trits[..80]);
    unpack_base3::<8, 5>(&bytes[16..24], &mut trits[80..120]);
    unpack_base3::<2, 4>(&bytes[24..], &mut trits[120..]);
}
