//! ik_llama.cpp's own block types, laid out as the `block_*` structures of its `ggml-common.h`.
//!
//! Each comment lists a block's fields with their sizes in bytes. A code picks one of some uneven
//! levels, and a group's *shift* bit raises all its levels by a constant. The types whose names
//! go on after the `K` have their unit at the start of each row.

use super::{Group, LEVELS_4, dealt, field, half_at, unbiased};

/// The levels of one width of code, and what the shift bit adds to them.
struct Levels(&'static [i8], i8);

const TWO_BITS: Levels = Levels(&[-31, -13, 1, 17], 5);
const THREE_BITS: Levels = Levels(&[-63, -40, -23, -10, 1, 13, 28, 47], 4);
const FOUR_BITS: Levels = Levels(&LEVELS_4, 4);
#[rustfmt::skip]
const FIVE_BITS: Levels = Levels(&[
    -126, -114, -103, -92, -83, -74, -65, -57, -50, -43, -36, -30, -24, -18, -12, -6,
    -1, 5, 11, 17, 23, 29, 36, 43, 51, 59, 68, 77, 87, 97, 109, 121,
], 2);
/// The levels that ik_llama.cpp multiplies by. Its row decoder for the CPU has a cubic in their
/// place, which comes within about half a unit of them.
#[rustfmt::skip]
const SIX_BITS: Levels = Levels(&[
    -127, -121, -115, -109, -104, -98, -93, -88, -84, -79, -74, -70, -66, -62, -58, -54,
    -51, -47, -44, -40, -37, -34, -31, -28, -25, -22, -19, -16, -13, -11, -8, -5,
    -2, 0, 3, 6, 9, 12, 14, 17, 20, 23, 27, 30, 33, 36, 40, 44,
    47, 51, 55, 59, 63, 68, 72, 77, 82, 87, 92, 98, 103, 109, 115, 121,
], 1);

impl Levels {
    fn group(&self, scale: f32, shift_bit: u8, code: impl Fn(usize) -> u8) -> Group {
        let Self(levels, shift) = self;
        Group::new(scale, |i| levels[usize::from(code(i))] + shift * shift_bit as i8)
    }
}

/// Scale 2, high bits 8, low bits 16.
pub(crate) fn q6_0(block: &[u8], g: usize) -> Group {
    let high = |i: usize| field(&block[2 + i % 8..], 2, i / 8 * 2 + g);
    Group::new(half_at(block, 0), |i| (dealt(&block[10..], 16, 4, g, i) | high(i) << 4) as i8 - 32)
}

/// Unit 2, shifts 2, scales 8, codes 64.
pub(crate) fn iq2_k(block: &[u8], g: usize) -> Group {
    let scale = half_at(block, 0) * unbiased(field(&block[4..], 4, g), 8);
    TWO_BITS.group(scale, field(&block[2..], 1, g), |i| dealt(&block[12..], 32, 2, g, i))
}

/// Low bits 64, third bits 32.
fn three_bits(bytes: &[u8], g: usize, i: usize) -> u8 {
    dealt(bytes, 32, 2, g, i) | dealt(&bytes[64..], 32, 1, g, i) << 2
}

/// Unit 2, shifts 2, the scales' signs 2 and magnitudes 8, codes 96.
pub(crate) fn iq3_k(block: &[u8], g: usize) -> Group {
    let magnitude = half_at(block, 0) * f32::from(2 * field(&block[6..], 4, g) + 1);
    let scale = if field(&block[4..], 1, g) == 1 { -magnitude } else { magnitude };
    THREE_BITS.group(scale, field(&block[2..], 1, g), |i| three_bits(&block[14..], g, i))
}

/// Unit 2, shifts 2, the scales' high bits 4 and low bits 8.
fn six_bit_scale(block: &[u8], g: usize) -> f32 {
    half_at(block, 0) * unbiased(field(&block[8..], 4, g) | field(&block[4..], 2, g) << 4, 32)
}

/// Scales and shifts 16, codes 128.
pub(crate) fn iq4_k(block: &[u8], g: usize) -> Group {
    let code = |i| dealt(&block[16..], 16, 4, g, i);
    FOUR_BITS.group(six_bit_scale(block, g), field(&block[2..], 1, g), code)
}

/// Low bits 128, fifth bits 32.
fn five_bits(bytes: &[u8], g: usize, i: usize) -> u8 {
    dealt(bytes, 32, 4, g, i) | dealt(&bytes[128..], 32, 1, g, i) << 4
}

/// Scales and shifts 16, codes 160.
pub(crate) fn iq5_k(block: &[u8], g: usize) -> Group {
    let code = |i| five_bits(&block[16..], g, i);
    FIVE_BITS.group(six_bit_scale(block, g), field(&block[2..], 1, g), code)
}

/// Unit 2, shifts 2, scales 16, low bits 128, high bits 64.
pub(crate) fn iq6_k(block: &[u8], g: usize) -> Group {
    let scale = half_at(block, 0) * f32::from(block[4 + g] as i8);
    let code = |i| dealt(&block[20..], 32, 4, g, i) | dealt(&block[148..], 32, 2, g, i) << 4;
    SIX_BITS.group(scale, field(&block[2..], 1, g), code)
}

/// Shifts 1, the scales' fifth bits 1 and low bits 4, codes 64.
pub(crate) fn iq2_ks(block: &[u8], g: usize) -> Group {
    let scale = field(&block[2..], 4, g / 2) | field(&block[1..], 1, g / 2) << 4;
    TWO_BITS.group(unbiased(scale, 16), field(block, 1, g / 2), |i| dealt(&block[6..], 32, 2, g, i))
}

/// The scales' fifth bits 1, shifts 1, the scales' low bits 4, codes 96.
pub(crate) fn iq3_ks(block: &[u8], g: usize) -> Group {
    let scale = field(&block[2 + g / 2 % 4..], 4, g / 8) | field(block, 1, g / 2) << 4;
    let code = |i| three_bits(&block[6..], g, i);
    THREE_BITS.group(unbiased(scale, 16), field(&block[1..], 1, g / 2), code)
}

/// Scales with a shift in their lowest bit 8, codes 128.
pub(crate) fn iq4_ks(block: &[u8], g: usize) -> Group {
    let scale = block[g / 2];
    FOUR_BITS.group(unbiased(scale & !1, 127), scale & 1, |i| dealt(&block[8..], 16, 4, g, i))
}

/// Scales with a shift in their lowest bit 8, codes 160.
pub(crate) fn iq5_ks(block: &[u8], g: usize) -> Group {
    let scale = block[g / 2];
    FIVE_BITS.group(unbiased(scale & !1, 127), scale & 1, |i| five_bits(&block[8..], g, i))
}

/// For each 32 values, eight words of 16 bits. Their lowest bits make up the scale and the shift,
/// and the Gray code of the rest gives the codes.
pub(crate) fn iq4_kss(block: &[u8], g: usize) -> Group {
    let words = block[16 * (g / 2)..][..16].as_chunks().0;
    let scale = words.iter().rev().fold(0, |bits, [low, _]| bits << 1 | low & 1);
    FOUR_BITS.group(unbiased(scale & !1, 127), scale & 1, |i| {
        let word = u16::from_le_bytes(words[i / 2]) & !1;
        field(&(word ^ word >> 1).to_le_bytes(), 4, i % 2 * 2 + g % 2)
    })
}

/// The scales' high bits 2 and low bits 4, and for each two values a pair of levels: low bits 64,
/// fifth bits 16.
pub(crate) fn iq2_kl(block: &[u8], g: usize) -> Group {
    #[rustfmt::skip]
    const PAIRS: [[i8; 2]; 32] = [
        [-63, -23], [-63, 13], [-40, -63], [-40, -10], [-40, 13], [-40, 47], [-23, -40], [-23, -23],
        [-23, 1], [-23, 13], [-23, 28], [-10, -63], [-10, 1], [-10, 13], [-10, 47], [1, -23],
        [1, -10], [1, 1], [1, 13], [1, 28], [13, -40], [13, -23], [13, -10], [13, 1],
        [13, 13], [28, -63], [28, -23], [28, 1], [28, 28], [28, 47], [47, -23], [47, 13],
    ];
    let scale = field(&block[2 + g / 2 % 4..], 4, g / 8) | field(block, 2, g / 2) << 4;
    Group::new(unbiased(scale, 32), |i| {
        let pair = g % 2 * 8 + i / 2;
        let code =
            dealt(&block[6..], 16, 4, g / 2, pair) | dealt(&block[70..], 16, 1, g / 2, pair) << 4;
        PAIRS[usize::from(code)][i % 2]
    })
}
