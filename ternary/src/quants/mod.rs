//! The block types that quantizers put in embeddings and heads.
//!
//! In all of them sixteen neighbours are small integers times a scale, less an offset. So a type
//! is one function from a block to such a [`Group`], and a row in the table of encodings.

pub(crate) mod encode;
pub(crate) mod ik_llama_cpp;
mod iq3_s_grid;
pub(crate) mod llama_cpp;
pub(crate) mod trellis;

use std::array::from_fn;

use crate::float::widen_f16;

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

/// Gives a block's group of this number. A scale that belongs to the whole row is left out.
pub(crate) type Decoder = fn(&[u8], usize) -> Group;

impl Group {
    fn new(scale: f32, code: impl Fn(usize) -> i8) -> Self {
        Self { codes: from_fn(code), scale, offset: 0.0 }
    }

    fn less(self, offset: f32) -> Self {
        Self { offset, ..self }
    }
}

/// The sixteen levels of IQ4_NL, which several other types share.
const LEVELS_4: [i8; 16] =
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

fn half_at(block: &[u8], offset: usize) -> f32 {
    widen_f16(u16::from_le_bytes([block[offset], block[offset + 1]]))
}

/// Field `index` of a stream of fields that are `width` bits each, the low bits first.
fn field(bytes: &[u8], width: usize, index: usize) -> u8 {
    bytes[index * width / 8] >> (index * width % 8) & ((1 << width) - 1)
}

/// The `width` bits of value `i` of group `g`, where each run of `run` bytes holds `run` values in
/// its lowest bits, the next `run` values in the bits above them, and so on.
fn dealt(bytes: &[u8], run: usize, width: usize, g: usize, i: usize) -> u8 {
    let layer = 16 * g / run;
    let layers = 8 / width;
    field(&bytes[layer / layers * run + 16 * g % run + i..], width, layer % layers)
}

/// An integer that is stored as `stored`, which is `bias` too large.
fn unbiased(stored: u8, bias: i16) -> f32 {
    f32::from(i16::from(stored) - bias)
}
