//! ik_llama.cpp's trellis types, in which a few values are drawn from a generator and only its
//! seed is stored. Each row starts with the unit of its scales.

use super::{Group, LEVELS_4, dealt, field, unbiased};

/// Value `place` of those that `seed` stands for.
fn drawn(seed: u32, place: usize) -> i8 {
    let state = (seed + 4096).wrapping_mul(0xcbac_1fed_u32.wrapping_pow(place as u32 + 1));
    let sum: u8 = (state & 0x3f3f_3f3f).to_le_bytes().iter().sum();
    sum.wrapping_sub(126) as i8
}

fn level(code: u8) -> f32 {
    LEVELS_4[usize::from(code)].into()
}

/// For each 32 values a scale and their seeds' 13th bits 8, and for each 8 values the seed's low
/// bits 32 and middle bits 16.
pub(crate) fn iq1_kt(block: &[u8], g: usize) -> Group {
    Group::new(level(block[g / 2] & 15), |i| {
        let run = 2 * g + i / 8;
        let middle = field(&block[40 + run % 16..], 4, run / 16);
        let top = field(&block[g / 2..], 1, 4 + run % 4);
        drawn(u16::from_le_bytes([block[8 + run], middle | top << 4]).into(), i % 8)
    })
}

/// Scales 4, and a seed for each 8 values 64.
fn scale_and_draw(block: &[u8], g: usize) -> (u8, impl Fn(usize) -> i8) {
    let seeds = block[4..].as_chunks().0;
    let draw = move |i: usize| drawn(u16::from_le_bytes(seeds[2 * g + i / 8]).into(), i % 8);
    (field(&block[g / 2 % 4..], 4, g / 8), draw)
}

/// Scales and seeds 68.
pub(crate) fn iq2_kt(block: &[u8], g: usize) -> Group {
    let (scale, draw) = scale_and_draw(block, g);
    Group::new(level(scale), draw)
}

/// Scales and seeds 68, signs 32.
pub(crate) fn iq3_kt(block: &[u8], g: usize) -> Group {
    let (scale, draw) = scale_and_draw(block, g);
    Group::new(scale.into(), |i| match dealt(&block[68..], 32, 1, g, i) {
        0 => draw(i).abs(),
        _ => -draw(i).abs(),
    })
}

/// For each 32 values a word of 4 bytes, with their seeds' 16th bit, their scale and each seed's
/// three bits below that. Then for each 4 values the seed's low bits 64 and middle bits 32.
pub(crate) fn iq4_kt(block: &[u8], g: usize) -> Group {
    let word = u32::from_le_bytes(block.as_chunks().0[g / 2]);
    Group::new(unbiased(word as u8 >> 1, 64), |i| {
        let run = 4 * g + i / 4;
        let low =
            u16::from_le_bytes([block[32 + run], field(&block[96 + run % 32..], 4, run / 32)]);
        let high = word >> (8 + 3 * (run % 8)) & 7 | (word & 1) << 3;
        drawn(u32::from(low) | high << 12, i % 4)
    })
}
