//! The block types that published embeddings and heads use: Q8_0, Q4_K and Q6_K.
//!
//! The layouts are those of `block_q8_0`, `block_q4_K` and `block_q6_K` in ggml's `ggml-common.h`.

use std::array::from_fn;

use half::f16;

use crate::encoding::widen_f16;
use crate::{Encoding, Error, Result, simd};

/// Sixteen values of any of these types: each is `code * scale - offset`.
#[derive(Clone, Copy, Debug)]
pub struct Group {
    /// The integers.
    pub codes: [i8; 16],
    /// Their common factor.
    pub scale: f32,
    /// What is taken from each product.
    pub offset: f32,
}

fn half_at(block: &[u8], offset: usize) -> f32 {
    widen_f16(u16::from_le_bytes([block[offset], block[offset + 1]]))
}

/// Where Q6_K keeps the first value of group `g`: the byte and shift of its low four bits, then
/// of its high two.
fn q6_k_places(g: usize) -> ((usize, usize), (usize, usize)) {
    let (half, quarter, lane) = (g / 8, g % 8 / 2, g % 2 * 16);
    (
        (64 * half + 32 * (quarter % 2) + lane, 4 * (quarter / 2)),
        (128 + 32 * half + lane, 2 * quarter),
    )
}

fn q6_k_group(block: &[u8], g: usize) -> Group {
    let ((low, low_shift), (high, high_shift)) = q6_k_places(g);
    let code = |i| (block[low + i] >> low_shift & 15) | (block[high + i] >> high_shift & 3) << 4;
    let scale = half_at(block, 208) * f32::from(block[192 + g] as i8);
    Group { codes: from_fn(|i| code(i) as i8 - 32), scale, offset: 0.0 }
}

fn q4_k_group(block: &[u8], g: usize) -> Group {
    // Twelve bytes hold eight 6-bit scales and eight 6-bit offsets, each for 32 values.
    let (packed, j) = (&block[4..16], g / 2);
    let (scale, offset) = match j {
        0..4 => (packed[j] & 63, packed[j + 4] & 63),
        _ => {
            (packed[j + 4] & 15 | packed[j - 4] >> 6 << 4, packed[j + 4] >> 4 | packed[j] >> 6 << 4)
        }
    };
    let codes = &block[16 + 32 * (j / 2) + 16 * (g % 2)..];
    Group {
        codes: from_fn(|i| (codes[i] >> (4 * (j % 2)) & 15) as i8),
        scale: half_at(block, 0) * f32::from(scale),
        offset: half_at(block, 2) * f32::from(offset),
    }
}

fn q8_0_group(block: &[u8], g: usize) -> Group {
    Group { codes: from_fn(|i| block[2 + 16 * g + i] as i8), scale: half_at(block, 0), offset: 0.0 }
}

/// The value of largest magnitude, with its sign.
#[inline(always)]
fn extreme(values: &[f32]) -> f32 {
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
fn encode_q8_0(values: &[f32; 32]) -> [u8; 34] {
    let scale = extreme(values).abs() / 127.0;
    let (mut block, inverse) = ([0; 34], reciprocal(scale));
    block[..2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
    for (code, value) in block[2..].iter_mut().zip(values) {
        *code = nearest(value * inverse, 128.0);
    }
    block
}

#[inline(always)]
fn encode_q6_k(values: &[f32; 256]) -> [u8; 210] {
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

impl Encoding {
    /// Calls `take` with each sixteen values of whole blocks.
    pub fn for_groups(self, bytes: &[u8], mut take: impl FnMut(Group)) -> Result<()> {
        let group = match self {
            Self::Q8_0 => q8_0_group,
            Self::Q4_K => q4_k_group,
            Self::Q6_K => q6_k_group,
            _ => {
                return Err(Error::refused(
                    "unsupported_type",
                    format!("values of type {} can be carried along, but not decoded", self.name),
                    "use a file that has this tensor in F32, F16, BF16, Q8_0, Q6_K or Q4_K",
                ));
            }
        };
        for block in bytes.chunks_exact(self.block_bytes) {
            (0..self.block / 16).for_each(|g| take(group(block, g)));
        }
        Ok(())
    }

    /// Appends whole blocks of `values`, as a float type, Q8_0 or Q6_K.
    pub fn encode(self, values: &[f32], out: &mut Vec<u8>) {
        if let Some(float) = self.float() {
            return float.encode(values, out);
        }
        assert!(matches!(self, Self::Q8_0 | Self::Q6_K), "{} is never written", self.name);
        simd::dispatch(
            #[inline(always)]
            || {
                if self == Self::Q8_0 {
                    for values in values.as_chunks().0 {
                        out.extend_from_slice(&encode_q8_0(values));
                    }
                } else {
                    for values in values.as_chunks().0 {
                        out.extend_from_slice(&encode_q6_k(values));
                    }
                }
            },
        );
    }
}
