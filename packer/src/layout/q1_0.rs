//! Q1_0, llama.cpp's `block_q1_0`: an F16 scale, then a bit for each of 128 weights.
//!
//! Weight `e` is bit `e mod 8` of byte `e / 8`: set is +1, clear is -1. With no zero, the type is
//! only read.

use super::Label;
use super::blocks::{Blocks, Scale, Unpack};

pub(super) static Q1_0: Blocks = Blocks::new::<Block, 128, 16>(
    Label { name: "Q1_0", id: 41, file_types: &[40, 41] },
    Scale::BeforeBlock,
);

struct Block;

impl Unpack<128, 16> for Block {
    #[inline(always)]
    fn unpack(bytes: [u8; 16], trits: &mut [i8; 128]) {
        for (eight, byte) in trits.as_chunks_mut::<8>().0.iter_mut().zip(bytes) {
            *eight = std::array::from_fn(|bit| if byte & 1 << bit == 0 { -1 } else { 1 });
        }
    }
}
