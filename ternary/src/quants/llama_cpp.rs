//! llama.cpp's block types, laid out as the `block_*` structures of its `ggml-common.h`.
//!
//! Each comment lists a block's fields with their sizes in bytes. Scales of two bytes are F16.

use super::iq3_s_grid::GRID;
use super::{Group, LEVELS_4, dealt, field, half_at, unbiased};

/// Twice the values of the 4-bit float E2M1.
const DOUBLED_E2M1: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// Scale 2, codes 16.
pub(crate) fn q4_0(block: &[u8], g: usize) -> Group {
    Group::new(half_at(block, 0), |i| dealt(&block[2..], 16, 4, g, i) as i8 - 8)
}

/// Scale 2, minimum 2, codes 16.
pub(crate) fn q4_1(block: &[u8], g: usize) -> Group {
    Group::new(half_at(block, 0), |i| dealt(&block[4..], 16, 4, g, i) as i8)
        .less(-half_at(block, 2))
}

/// Fifth bits 4, low bits 16.
fn five_bits(bytes: &[u8], g: usize, i: usize) -> i8 {
    (dealt(&bytes[4..], 16, 4, g, i) | field(bytes, 1, 16 * g + i) << 4) as i8
}

/// Scale 2, codes 20.
pub(crate) fn q5_0(block: &[u8], g: usize) -> Group {
    Group::new(half_at(block, 0), |i| five_bits(&block[2..], g, i) - 16)
}

/// Scale 2, minimum 2, codes 20.
pub(crate) fn q5_1(block: &[u8], g: usize) -> Group {
    Group::new(half_at(block, 0), |i| five_bits(&block[4..], g, i)).less(-half_at(block, 2))
}

/// Scale 2, codes 32.
pub(crate) fn q8_0(block: &[u8], g: usize) -> Group {
    Group::new(half_at(block, 0), |i| block[2 + 16 * g + i] as i8)
}

/// Each group's scale and offset 16, codes 64, unit of the scales 2, unit of the offsets 2.
pub(crate) fn q2_k(block: &[u8], g: usize) -> Group {
    let scale = half_at(block, 80) * f32::from(block[g] & 15);
    let offset = half_at(block, 82) * f32::from(block[g] >> 4);
    Group::new(scale, |i| dealt(&block[16..], 32, 2, g, i) as i8).less(offset)
}

/// Third bits 32, low bits 64, the scales' low bits 8 and high bits 4, unit 2.
pub(crate) fn q3_k(block: &[u8], g: usize) -> Group {
    let scale = field(&block[96 + g % 8..], 4, g / 8) | field(&block[104 + g % 4..], 2, g / 4) << 4;
    let code = |i| dealt(&block[32..], 32, 2, g, i) | dealt(block, 32, 1, g, i) << 2;
    Group::new(half_at(block, 108) * unbiased(scale, 32), |i| code(i) as i8 - 4)
}

/// Unit of the scales 2, unit of the offsets 2, and in 12 bytes a 6-bit scale and a 6-bit offset
/// for each 32 values.
fn with_six_bit_scales(block: &[u8], g: usize, code: impl Fn(usize) -> u8) -> Group {
    let packed = &block[4..16];
    let j = g / 2;
    let (scale, offset) = match j {
        0..4 => (packed[j] & 63, packed[j + 4] & 63),
        _ => {
            (packed[j + 4] & 15 | packed[j - 4] >> 6 << 4, packed[j + 4] >> 4 | packed[j] >> 6 << 4)
        }
    };
    Group::new(half_at(block, 0) * f32::from(scale), |i| code(i) as i8)
        .less(half_at(block, 2) * f32::from(offset))
}

/// Scales 16, codes 128.
pub(crate) fn q4_k(block: &[u8], g: usize) -> Group {
    with_six_bit_scales(block, g, |i| dealt(&block[16..], 32, 4, g, i))
}

/// Scales 16, fifth bits 32, low bits 128.
pub(crate) fn q5_k(block: &[u8], g: usize) -> Group {
    let code = |i| dealt(&block[48..], 32, 4, g, i) | dealt(&block[16..], 32, 1, g, i) << 4;
    with_six_bit_scales(block, g, code)
}

/// Where Q6_K keeps the first value of group `g`: the byte and shift of its low four bits, then
/// of its high two.
pub(super) fn q6_k_places(g: usize) -> ((usize, usize), (usize, usize)) {
    let half = g / 8;
    let quarter = g % 8 / 2;
    let lane = g % 2 * 16;
    (
        (64 * half + 32 * (quarter % 2) + lane, 4 * (quarter / 2)),
        (128 + 32 * half + lane, 2 * quarter),
    )
}

/// Low bits 128, high bits 64, scales 16, unit 2.
pub(crate) fn q6_k(block: &[u8], g: usize) -> Group {
    let ((low, low_shift), (high, high_shift)) = q6_k_places(g);
    let code = |i| (block[low + i] >> low_shift & 15) | (block[high + i] >> high_shift & 3) << 4;
    Group::new(half_at(block, 208) * f32::from(block[192 + g] as i8), |i| code(i) as i8 - 32)
}

/// Scale 2, levels 16.
pub(crate) fn iq4_nl(block: &[u8], g: usize) -> Group {
    Group::new(half_at(block, 0), |i| LEVELS_4[usize::from(dealt(&block[2..], 16, 4, g, i))])
}

/// Unit 2, the scales' high bits 2 and low bits 4, levels 128.
pub(crate) fn iq4_xs(block: &[u8], g: usize) -> Group {
    let scale = field(&block[4..], 4, g / 2) | field(&block[2..], 2, g / 2) << 4;
    let level = |i| LEVELS_4[usize::from(dealt(&block[8..], 16, 4, g, i))];
    Group::new(half_at(block, 0) * unbiased(scale, 32), level)
}

/// Unit 2, a codebook entry for each four values in 64 and 8 of ninth bits, signs 32, scales 4.
pub(crate) fn iq3_s(block: &[u8], g: usize) -> Group {
    let scale = 1 + 2 * field(&block[106..], 4, g / 2);
    Group::new(half_at(block, 0) * f32::from(scale), |i| {
        let quad = 4 * g + i / 4;
        let entry = usize::from(block[2 + quad]) | usize::from(field(&block[66..], 1, quad)) << 8;
        let magnitude = 2 * (GRID[entry] >> (3 * (i % 4)) & 7) as i8 + 1;
        if field(&block[74..], 1, 16 * g + i) == 1 { -magnitude } else { magnitude }
    })
}

/// A power of two 1, floats 16.
pub(crate) fn mxfp4(block: &[u8], g: usize) -> Group {
    let half_scale = 2_f64.powi(i32::from(block[0]) - 128) as f32;
    Group::new(half_scale, |i| DOUBLED_E2M1[usize::from(dealt(&block[1..], 16, 4, g, i))])
}

/// Each group's scale as an E4M3 float without a sign 4, floats 32.
pub(crate) fn nvfp4(block: &[u8], g: usize) -> Group {
    let exponent = block[g] >> 3 & 15;
    let mantissa = (block[g] & 7) + if exponent == 0 { 0 } else { 8 };
    let half_scale = f32::from(mantissa) * f32::from(1_u16 << exponent.max(1)) / 2048.0;
    let code = |i: usize| field(&block[4 + 8 * g + i % 8..], 4, i / 8);
    Group::new(half_scale, |i| DOUBLED_E2M1[usize::from(code(i))])
}
