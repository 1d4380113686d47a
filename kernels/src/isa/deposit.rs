//! BITCOS signs put in their places by byte tables: eight `pdep`s at once, in AVX-512 VBMI2.
//!
//! Each presence word gets its bytes of the sign stream. Each presence byte then takes the eight
//! signs around its middle, so that its low half finds its own below bit 4 and its high half from
//! bit 4 on. A half's outermost weight can be taken as present, since no sign comes after its own.
//! That leaves three presence bits and four signs: an index for a table of 128 bytes.

use std::arch::x86_64::*;

use bytemuck::cast;
use tritpack_ternary::bits::scatter;

/// The signs of a presence byte's low and high half, in their places.
const HALVES: [[u8; 128]; 2] = {
    let (mut tables, mut pair) = ([[0; 128]; 2], 0);
    while pair < 256 {
        let (half, signs) = (pair as u8 >> 4, pair as u8 & 15);
        let (low, high) = (half | 0x01, half << 4 | 0x80);
        tables[0][(signs | low.reverse_bits() & 0x70) as usize] =
            scatter(signs as u64 >> (4 - low.count_ones()), low as u64) as u8;
        tables[1][(signs << 3 | high.reverse_bits() >> 1) as usize] =
            scatter(signs as u64, high as u64) as u8;
        pair += 1;
    }
    tables
};

/// By a reversed presence byte, how far before the end of its signs the eight start.
const SETBACKS: [u8; 64] = {
    let (mut table, mut reversed) = ([0; 64], 0_usize);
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
    // Where each byte's signs end within those of its word.
    let ends = _mm512_mullo_epi64(_mm512_popcnt_epi8(presence), _mm512_set1_epi8(1));
    let totals = _mm512_shuffle_epi8(ends, cast([[[7_u8; 8], [15; 8]]; 4]));
    let needed = _mm512_cmpgt_epu8_mask(totals, cast([[0_u8, 8, 16, 24, 32, 40, 48, 56]; 8]));
    // Merging, because on AMD the zeroing form waits for its destination's last value.
    let words = _mm512_mask_expand_epi8(signs, needed, signs);

    let reversal = cast([[1_u8, 2, 4, 8, 16, 32, 64, 128]; 8]);
    let reversed = _mm512_gf2p8affine_epi64_epi8::<0>(presence, reversal);
    let starts = _mm512_sub_epi8(ends, _mm512_permutexvar_epi8(reversed, cast(SETBACKS)));
    let around = _mm512_multishift_epi64_epi8(starts, words);

    let join = |low, high| _mm512_ternarylogic_epi32::<0xca>(_mm512_set1_epi8(15), low, high);
    let look_up = |table: [u8; 128], index| {
        let [first, second] = cast(table);
        _mm512_permutex2var_epi8(first, index, second)
    };
    let low = look_up(HALVES[0], join(around, reversed));
    let high = look_up(HALVES[1], _mm512_srli_epi16::<1>(join(reversed, around)));
    (_mm512_and_si512(presence, _mm512_or_si512(low, high)), needed.count_ones() as usize)
}
