//! Trits in Q4_0, llama.cpp's `block_q4_0`: an F16 scale, then 32 weights in 16 bytes.
//!
//! Byte `b` has weight `b` in its low half and weight `b + 16` in its high half, each plus 8.

use super::Label;
use super::blocks::{Pack, Scale, Unpack, Writable};

pub(crate) static Q4_0: Writable = Writable::new::<Block, 32, 16>(
    Label { name: "Q4_0", id: 2, file_types: &[2] },
    Scale::BeforeBlock,
);

struct Block;

impl Pack<32, 16> for Block {
    #[inline(always)]
    fn pack(trits: &[i8; 32]) -> [u8; 16] {
        let code = |trit: i8| (trit as u8).wrapping_add(8);
        let mut bytes = [0; 16];
        for b in 0..16 {
            bytes[b] = code(trits[b]) | code(trits[b + 16]) << 4;
        }
        bytes
    }
}

impl Unpack<32, 16> for Block {
    #[inline(always)]
    fn unpack(bytes: [u8; 16], trits: &mut [i8; 32]) {
        // Every level but the three of a trit comes out as 2, which the caller refuses.
        let trit = |code: u8| (code.wrapping_sub(7).min(3) as i8).wrapping_sub(1);
        for b in 0..16 {
            trits[b] = trit(bytes[b] & 15);
            trits[b + 16] = trit(bytes[b] >> 4);
        }
    }
}
