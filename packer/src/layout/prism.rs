//! The group-128 types of Prism's llama.cpp.
//!
//! PQ2_0 is Q2_0 with 128 weights to a block. The first Ternary Bonsai and CAT-Q files have the
//! same blocks under Q2_0's own id, which is only read.
//! PTQ1_0 is TQ1_0 at half the size: 16, 8 and 2 bytes hold 80, 40 and 8 weights, and an F16 scale
//! follows.

use super::Label;
use super::blocks::{Blocks, Pack, Scale, Unpack, Writable};
use super::codes::{pack_adjacent, pack_base3, unpack_adjacent, unpack_base3};
use super::counting::Coding;

pub(crate) static PQ2_0: Writable = Writable::new::<TwoBit, 128, 32>(
    Label { name: "PQ2_0", id: 142, file_types: &[141, 142] },
    Scale::BeforeBlock,
);

pub(super) static Q2_0_G128: Blocks = Blocks::new::<TwoBit, 128, 32>(
    Label { name: "Q2_0_G128", id: 42, file_types: &[41] },
    Scale::BeforeBlock,
);

pub(crate) static PTQ1_0: Writable = Writable::new::<Base3, 128, 26>(
    Label { name: "PTQ1_0", id: 143, file_types: &[143] },
    Scale::AfterBlock,
);

struct TwoBit;

impl Pack<128, 32> for TwoBit {
    #[inline(always)]
    fn pack(trits: &[i8; 128]) -> [u8; 32] {
        pack_adjacent(trits)
    }
}

impl Unpack<128, 32> for TwoBit {
    const CODING: Option<Coding> = Some(Coding::TwoBit);

    #[inline(always)]
    fn unpack(bytes: [u8; 32], trits: &mut [i8; 128]) {
        unpack_adjacent(bytes, trits);
    }
}

struct Base3;

impl Pack<128, 26> for Base3 {
    #[inline(always)]
    fn pack(trits: &[i8; 128]) -> [u8; 26] {
        let mut bytes = [0; 26];
        pack_base3::<16, 5>(&trits[..80], &mut bytes[..16]);
        pack_base3::<8, 5>(&trits[80..120], &mut bytes[16..24]);
        pack_base3::<2, 4>(&trits[120..], &mut bytes[24..]);
        bytes
    }
}

impl Unpack<128, 26> for Base3 {
    const CODING: Option<Coding> = Some(Coding::Base3 { short_bytes: 2 });

    #[inline(always)]
    fn unpack(bytes: [u8; 26], trits: &mut [i8; 128]) {
        unpack_base3::<16, 5>(&bytes[..16], &mut trits[..80]);
        unpack_base3::<8, 5>(&bytes[16..24], &mut trits[80..120]);
        unpack_base3::<2, 4>(&bytes[24..], &mut trits[120..]);
    }
}
