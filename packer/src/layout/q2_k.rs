//! Trits in Q2_K, llama.cpp's `block_q2_K`: 256 weights in 84 bytes.
//!
//! A weight is `d * s * code - dmin * m`. The first 16 bytes have `s` and `m` for each 16 weights,
//! 64 bytes of codes follow in the order of TQ2_0, and then `d` and `dmin` in F16. With every `s`
//! and `m` at 1 and `dmin` equal to `d`, that is `d * (code - 1)`.

use super::blocks::{Pack, Scale, Unpack, Writable};
use super::{Label, tq2_0};

pub(crate) static Q2_K: Writable = Writable::new::<Block, 256, 80>(
    Label { name: "Q2_K", id: 10, file_types: &[10] },
    Scale::TwiceAfterBlock,
);

const ONES: [u8; 16] = [0x11; 16];

struct Block;

impl Pack<256, 80> for Block {
    #[inline(always)]
    fn pack(trits: &[i8; 256]) -> [u8; 80] {
        let mut bytes = [0; 80];
        bytes[..16].copy_from_slice(&ONES);
        bytes[16..].copy_from_slice(&tq2_0::Block::pack(trits));
        bytes
    }
}

impl Unpack<256, 80> for Block {
    #[inline(always)]
    fn unpack(bytes: [u8; 80], trits: &mut [i8; 256]) {
        tq2_0::Block::unpack(*bytes.last_chunk().expect("the codes come last"), trits);
        // Under other factors the codes are not simply trits, and the caller refuses a 2.
        if !bytes.starts_with(&ONES) {
            trits[0] = 2;
        }
    }
}
