//! The plain floating-point types, and their values as bytes.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::{Code, Error, Result, simd};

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
        if self == Self::F32 { 4 } else { 2 }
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

    /// The value of this type that is nearest to `value`.
    pub fn round(self, value: f32) -> f32 {
        self.value(self.bits(value))
    }

    /// The value with these bits.
    #[inline(always)]
    pub fn value(self, bits: u32) -> f32 {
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
    Error::refused(Code::NonFinite, "a weight is NaN or infinite", hint)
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
    let sign = u32::from(bits & 0x8000) << 16;
    let magnitude = u32::from(bits & 0x7fff);
    let value = match magnitude {
        0..0x400 => (magnitude as f32 / 16_777_216.0).to_bits(),
        0x400..0x7c00 => (magnitude << 13) + (112 << 23),
        _ => magnitude << 13 | 0x7f80_0000,
    };
    f32::from_bits(sign | value)
}
