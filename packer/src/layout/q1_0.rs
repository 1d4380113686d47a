//! Q1_0, llama.cpp's `block_q1_0`: an F16 scale, then a bit for each of 128 weights.
//!
//! Weight `e` is bit `e mod 8` of byte `e / 8`: set is +1, clear is -1. So it holds only a tensor
//! without zeros, as 1-bit Bonsai has.

use super::Label;
use super::blocks::{Pack, Scale, Unpack, Writable};

pub(crate) static Q1_0: Writable = Writable::new::<Block, 128, 16>(
    Label { name: "Q1_0", id: 41, file_types: &[40, 41] },
    Scale::BeforeBlock,
);

struct Block;

impl Pack<128, 16> for Block {
    const HAS_ZERO: bool = false;

    #[inline(always)]
    fn pack(trits: &[i8; 128]) -> [u8; 16] {
        let mut bytes = [0; 16];
        for (byte, &eight) in bytes.iter_mut().zip(trits.as_chunks::<8>().0) {
            // The product gathers the inverted signs in its top byte, and no two terms overlap.
            let positive = !u64::from_le_bytes(bytemuck::cast(eight)) >> 7 & (u64::MAX / 255);
            *byte = (positive.wrapping_mul(0x0102_0408_1020_4080) >> 56) as u8;
        }
        bytes
    }
}

impl Unpack<128, 16> for Block {
    #[inline(always)]
    fn unpack(bytes: [u8; 16], trits: &mut [i8; 128]) {
        for (eight, byte) in trits.as_chunks_mut::<8>().0.iter_mut().zip(bytes) {
            *eight = std::array::from_fn(|bit| if byte & 1 << bit == 0 { -1 } else { 1 });
        }
    }
}
