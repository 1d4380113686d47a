//! Writes the two block types that `--embeddings` offers: Q8_0 and Q6_K.

use half::f16;

use super::llama_cpp::q6_k_places;

/// The value of largest magnitude, with its sign.
#[inline(always)]
pub(crate) fn extreme(values: &[f32]) -> f32 {
    // With the sign moved to the low end, the bits order as the magnitudes do.
    let largest = values.iter().fold(0, |max: u32, value| max.max(value.to_bits().rotate_left(1)));
    f32::from_bits(largest.rotate_right(1))
}

#[inline(always)]
fn reciprocal(value: f32) -> f32 {
    if value == 0.0 { 0.0 } else { 1.0 / value }
}

/// The nearest integer from `-limit` to `limit - 1`, in two's complement. Unlike a cast, adding
/// 1.5 x 2^23 to leave it in the low bits vectorizes.
#[inline(always)]
fn nearest(value: f32, limit: f32) -> u8 {
    (value.round().clamp(-limit, limit - 1.0) + 12_582_912.0).to_bits() as u8
}

#[inline(always)]
pub(crate) fn encode_q8_0(values: &[f32; 32]) -> [u8; 34] {
    let scale = extreme(values).abs() / 127.0;
    let (mut block, inverse) = ([0; 34], reciprocal(scale));
    block[..2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
    for (code, value) in block[2..].iter_mut().zip(values) {
        *code = nearest(value * inverse, 128.0);
    }
    block
}

#[inline(always)]
pub(crate) fn encode_q6_k(values: &[f32; 256]) -> [u8; 210] {
    let groups = values.as_chunks::<16>().0;
    // Codes run from -32 to 31, so the extreme value goes to the longer, negative side.
    let mut wanted = [0.0; 16];
    for (wanted, values) in wanted.iter_mut().zip(groups) {
        *wanted = extreme(values) / -32.0;
    }
    let unit = f16::from_f32(extreme(&wanted) / -128.0);
    let mut block = [0; 210];
    block[208..].copy_from_slice(&unit.to_le_bytes());
    let unit = unit.to_f32();
    for (g, values) in groups.iter().enumerate() {
        block[192 + g] = nearest(wanted[g] * reciprocal(unit), 128.0);
        let inverse = reciprocal(unit * f32::from(block[192 + g] as i8));
        let mut codes = [0; 16];
        for (code, value) in codes.iter_mut().zip(values) {
            *code = nearest(value * inverse, 32.0).wrapping_add(32);
        }
        let ((low, low_shift), (high, high_shift)) = q6_k_places(g);
        for (byte, code) in block[low..low + 16].iter_mut().zip(codes) {
            *byte |= (code & 15) << low_shift;
        }
        for (byte, code) in block[high..high + 16].iter_mut().zip(codes) {
            *byte |= code >> 4 << high_shift;
        }
    }
    block
}
