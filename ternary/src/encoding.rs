//! The ggml types that are not ternary: their sizes, and the values of those that models use.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::{Error, Result, simd};

/// A plain floating-point type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Float {
    /// IEEE half precision.
    F16,
    /// The upper half of an `F32`.
    Bf16,
    /// IEEE single precision.
    F32,
}

impl Float {
    /// The size of one value.
    pub fn bytes(self) -> usize {
        self.encoding().block_bytes
    }

    /// The ggml type.
    pub fn encoding(self) -> Encoding {
        match self {
            Self::F16 => Encoding::F16,
            Self::Bf16 => Encoding::BF16,
            Self::F32 => Encoding::F32,
        }
    }

    /// Reads little-endian values, which need not be aligned.
    pub fn decode(self, bytes: &[u8], out: &mut [f32]) {
        simd::dispatch(
            #[inline(always)]
            || match self {
                Self::F16 => map(bytes, out, |bytes| widen_f16(u16::from_le_bytes(bytes))),
                Self::Bf16 => map(bytes, out, |[low, high]| f32::from_le_bytes([0, 0, low, high])),
                Self::F32 => map(bytes, out, f32::from_le_bytes),
            },
        );
    }

    /// Appends `values`, each rounded to the nearest of this type.
    pub fn encode(self, values: &[f32], out: &mut Vec<u8>) {
        match self {
            Self::F16 => values.chunks(512).for_each(|values| {
                let halves = &mut [f16::ZERO; 512][..values.len()];
                halves.convert_from_f32_slice(values);
                out.extend(halves.iter().flat_map(|half| half.to_le_bytes()));
            }),
            Self::Bf16 => out.extend(values.iter().flat_map(|&v| bf16::from_f32(v).to_le_bytes())),
            Self::F32 => out.extend(values.iter().flat_map(|v| v.to_le_bytes())),
        }
    }

    /// The value with these bits.
    #[inline(always)]
    pub(crate) fn value(self, bits: u32) -> f32 {
        match self {
            Self::F16 => widen_f16(bits as u16),
            Self::Bf16 => f32::from_bits(bits << 16),
            Self::F32 => f32::from_bits(bits),
        }
    }

    /// The bits of the value nearest to `value`.
    pub(crate) fn bits(self, value: f32) -> u32 {
        match self {
            Self::F16 => f16::from_f32(value).to_bits().into(),
            Self::Bf16 => bf16::from_f32(value).to_bits().into(),
            Self::F32 => value.to_bits(),
        }
    }

    /// The bits of infinity. Larger magnitudes are NaNs.
    pub(crate) fn infinity(self) -> u32 {
        match self {
            Self::F16 => 0x7c00,
            Self::Bf16 => 0x7f80,
            Self::F32 => 0x7f80_0000,
        }
    }

    /// Refuses values that include a NaN or an infinity.
    pub fn check_finite(self, bytes: &[u8]) -> Result<()> {
        let largest = simd::dispatch(
            #[inline(always)]
            || match self {
                Self::F32 => {
                    let values = bytes.as_chunks().0.iter();
                    values.fold(0, |max, &v| max.max(u32::from_le_bytes(v) & 0x7fff_ffff))
                }
                _ => {
                    let values = bytes.as_chunks().0.iter();
                    values.fold(0, |max, &v| max.max(u16::from_le_bytes(v) & 0x7fff)).into()
                }
            },
        );
        if largest < self.infinity() { Ok(()) } else { Err(non_finite()) }
    }
}

pub(crate) fn non_finite() -> Error {
    let hint = "the training run diverged or the file is damaged: export or download it again";
    Error::refused("non_finite", "a weight is NaN or infinite", hint)
}

#[inline(always)]
fn map<const N: usize>(bytes: &[u8], out: &mut [f32], value: impl Fn([u8; N]) -> f32) {
    for (out, &bytes) in out.iter_mut().zip(bytes.as_chunks().0) {
        *out = value(bytes);
    }
}

/// `f16::to_f32` without a branch, so that loops over it vectorize.
#[inline(always)]
pub(crate) fn widen_f16(bits: u16) -> f32 {
    let (sign, magnitude) = (u32::from(bits & 0x8000) << 16, u32::from(bits & 0x7fff));
    let value = match magnitude {
        0..0x400 => (magnitude as f32 / 16_777_216.0).to_bits(),
        0x400..0x7c00 => (magnitude << 13) + (112 << 23),
        _ => magnitude << 13 | 0x7f80_0000,
    };
    f32::from_bits(sign | value)
}

/// A ggml tensor type: blocks of so many values in so many bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Encoding {
    /// The type's id in a GGUF tensor directory.
    pub id: u32,
    /// The name that ggml gives it.
    pub name: &'static str,
    /// Values in a block.
    pub block: usize,
    /// Bytes in a block.
    pub block_bytes: usize,
}

const fn ggml(id: u32, name: &'static str, block: usize, block_bytes: usize) -> Encoding {
    Encoding { id, name, block, block_bytes }
}

#[expect(missing_docs, reason = "the constants are ggml's types, under ggml's names")]
impl Encoding {
    pub const F32: Self = ggml(0, "F32", 1, 4);
    pub const F16: Self = ggml(1, "F16", 1, 2);
    pub const Q8_0: Self = ggml(8, "Q8_0", 32, 34);
    pub const Q4_K: Self = ggml(12, "Q4_K", 256, 144);
    pub const Q6_K: Self = ggml(14, "Q6_K", 256, 210);
    pub const I8: Self = ggml(24, "I8", 1, 1);
    pub const I16: Self = ggml(25, "I16", 1, 2);
    pub const I32: Self = ggml(26, "I32", 1, 4);
    pub const I64: Self = ggml(27, "I64", 1, 8);
    pub const F64: Self = ggml(28, "F64", 1, 8);
    pub const BF16: Self = ggml(30, "BF16", 1, 2);
}

/// From `ggml-common.h` of llama.cpp and, for ids above 100, of ik_llama.cpp.
#[rustfmt::skip]
const KNOWN: &[Encoding] = &[
    Encoding::F32, Encoding::F16, Encoding::BF16, Encoding::F64,
    Encoding::I8, Encoding::I16, Encoding::I32, Encoding::I64,
    Encoding::Q8_0, Encoding::Q4_K, Encoding::Q6_K,
    ggml(2, "Q4_0", 32, 18), ggml(3, "Q4_1", 32, 20), ggml(6, "Q5_0", 32, 22),
    ggml(7, "Q5_1", 32, 24), ggml(10, "Q2_K", 256, 84), ggml(11, "Q3_K", 256, 110),
    ggml(13, "Q5_K", 256, 176), ggml(15, "Q8_K", 256, 292), ggml(16, "IQ2_XXS", 256, 66),
    ggml(17, "IQ2_XS", 256, 74), ggml(18, "IQ3_XXS", 256, 98), ggml(19, "IQ1_S", 256, 50),
    ggml(20, "IQ4_NL", 32, 18), ggml(21, "IQ3_S", 256, 110), ggml(22, "IQ2_S", 256, 82),
    ggml(23, "IQ4_XS", 256, 136), ggml(29, "IQ1_M", 256, 56), ggml(39, "MXFP4", 32, 17),
    ggml(40, "NVFP4", 64, 36), ggml(133, "Q6_0", 32, 26), ggml(137, "IQ2_K", 256, 76),
    ggml(138, "IQ3_K", 256, 110), ggml(139, "IQ4_K", 256, 144), ggml(140, "IQ5_K", 256, 176),
    ggml(141, "IQ6_K", 256, 212),
];

impl Encoding {
    /// The type with this id, if it is known.
    pub fn from_id(id: u32) -> Option<Self> {
        KNOWN.iter().copied().find(|known| known.id == id)
    }

    /// The plain float type that this is, if any.
    pub fn float(self) -> Option<Float> {
        [Float::F16, Float::Bf16, Float::F32].into_iter().find(|float| float.encoding() == self)
    }

    /// The size of `values` values, a multiple of the block.
    pub fn bytes(self, values: usize) -> usize {
        values / self.block * self.block_bytes
    }

    /// Writes the values that `bytes` stand for.
    pub fn decode(self, bytes: &[u8], out: &mut [f32]) -> Result<()> {
        if let Some(float) = self.float() {
            float.decode(bytes, out);
            return Ok(());
        }
        let mut out = out.as_chunks_mut::<16>().0.iter_mut();
        self.for_groups(bytes, |group| {
            if let Some(out) = out.next() {
                *out = group.codes.map(|code| f32::from(code) * group.scale - group.offset);
            }
        })
    }
}
