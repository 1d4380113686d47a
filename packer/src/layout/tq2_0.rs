//! TQ2_0, llama.cpp's `block_tq2_0`: 256 weights in 64 bytes, then an F16 scale.
//!
//! Each half of a block has 32 bytes, with weight `e` in byte `e mod 32` at bit `2 (e / 32)`.

use super::Label;
use super::blocks::{Pack, Scale, Unpack, Writable};
use super::codes::{LOW_FIRST, pack_strided, unpack_strided};
use super::counting::Coding;

pub(crate) static TQ2_0: Writable = Writable::new::<Block, 256, 64>(
    Label { name: "TQ2_0", id: 35, file_types: &[37] },
    Scale::AfterBlock,
);

pub(super) struct Block;

impl Pack<256, 64> for Block {
    #[inline(always)]
    fn pack(trits: &[i8; 256]) -> [u8; 64] {
        let (first, second) = trits.split_at(128);
        bytemuck::cast([pack_strided::<32>(first, LOW_FIRST), pack_strided(second, LOW_FIRST)])
    }
}

impl Unpack<256, 64> for Block {
    const CODING: Option<Coding> = Some(Coding::TwoBit);

    #[inline(always)]
    fn unpack(bytes: [u8; 64], trits: &mut [i8; 256]) {
        let [first, second]: [[u8; 32]; 2] = bytemuck::cast(bytes);
        unpack_strided(first, LOW_FIRST, &mut trits[..128]);
        unpack_strided(second, LOW_FIRST, &mut trits[128..]);
    }
}
