//! Scatters BITCOS signs onto their presence bits with byte tables, in AVX-512 VBMI2. It does the
//! work of eight `pdep`s at once, in four steps:
//!
//! 1. Each 64-bit presence word is given the bytes of the sign stream that belong to it.
//! 2. Each presence byte takes a window of eight signs from those. The window is placed so that the
//!    signs of the byte's low half end just below bit 4, and those of its high half start at bit 4.
//! 3. Each half looks up its signs in their places. Four presence bits and four signs would need
//!    256 entries, and an instruction looks up in 128. But the outermost weight of a half (bit 0 or
//!    bit 7) moves no other weight's sign, so the tables assume that it is present.
//! 4. The result is masked with the presence bits, which removes a sign that was wrongly assumed.

use std::arch::x86_64::*;

use bytemuck::cast;
use tritpack_ternary::bits::scatter;

/// The tables of step 3, for the low half and for the high half. An index is made of four signs and
/// of three presence bits in reversed order.
const HALVES: [[u8; 128]; 2] = {
    let mut tables = [[0; 128]; 2];
    let mut pair = 0;
    while pair < 256 {
        let half = pair as u8 >> 4;
        let signs = pair as u8 & 15;
        let low = half | 0x01;
        let high = half << 4 | 0x80;
        tables[0][(signs | low.reverse_bits() & 0x70) as usize] =
            scatter(signs as u64 >> (4 - low.count_ones()), low as u64) as u8;
        tables[1][(signs << 3 | high.reverse_bits() >> 1) as usize] =
            scatter(signs as u64, high as u64) as u8;
        pair += 1;
    }
    tables
};

/// How far before the end of a presence byte's signs its window starts: the signs of its high half,
/// and four more. The index is the byte with its bits reversed, so that the high half comes first.
const SETBACKS: [u8; 64] = {
    let mut table = [0; 64];
    let mut reversed = 0_usize;
    while reversed < 64 {
        table[reversed] = (reversed & 15).count_ones() as u8 + 4;
        reversed += 1;
    }
    table
};

/// The plane of a block's positive weights, and the number of sign bytes that it used.
#[inline]
#[target_feature(enable = "avx512bw,avx512dq,avx512bitalg,avx512vbmi,avx512vbmi2,gfni,popcnt")]
pub(super) fn positives(presence: __m512i, signs: __m512i) -> (__m512i, usize) {
    // Step 1. Multiplying by 0x0101..01 turns the bytes' counts into running sums, which say where
    // each byte's signs end within those of its word.
    let ends = _mm512_mullo_epi64(_mm512_popcnt_epi8(presence), _mm512_set1_epi8(1));
    let totals = _mm512_shuffle_epi8(ends, cast([[[7_u8; 8], [15; 8]]; 4]));
    let needed = _mm512_cmpgt_epu8_mask(totals, cast([[0_u8, 8, 16, 24, 32, 40, 48, 56]; 8]));
    // This is the merging form, because on AMD the zeroing form waits for the last value of its
    // destination register.
    let words = _mm512_mask_expand_epi8(signs, needed, signs);

    // Step 2. The affine transform reverses the bits of each byte.
    let reversal = cast([[1_u8, 2, 4, 8, 16, 32, 64, 128]; 8]);
    let reversed = _mm512_gf2p8affine_epi64_epi8::<0>(presence, reversal);
    let starts = _mm512_sub_epi8(ends, _mm512_permutexvar_epi8(reversed, cast(SETBACKS)));
    let around = _mm512_multishift_epi64_epi8(starts, words);

    // Steps 3 and 4. `join` takes the low half of each byte from `low`, and the rest from `high`.
    let join = |low, high| _mm512_ternarylogic_epi32::<0xca>(_mm512_set1_epi8(15), low, high);
    let look_up = |table: [u8; 128], index| {
        let [first, second] = cast(table);
        _mm512_permutex2var_epi8(first, index, second)
    };
    let low = look_up(HALVES[0], join(around, reversed));
    let high = look_up(HALVES[1], _mm512_srli_epi16::<1>(join(reversed, around)));
    (_mm512_and_si512(presence, _mm512_or_si512(low, high)), needed.count_ones() as usize)
}
