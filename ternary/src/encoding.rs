//! The ggml types that are not ternary: their sizes, and the values of those that models use.

use half::f16;

use crate::float::non_finite;
use crate::quants::encode::{encode_q4_0, encode_q4_1, encode_q6_k, encode_q8_0, extreme};
use crate::quants::{Decoder, Group, ik_llama_cpp as ik, llama_cpp as llama, trellis};
use crate::{Code, Error, Float, Result, simd};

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
    /// The scale that each row starts with, if it has one.
    pub row_scale: Option<Float>,
}

const fn ggml(id: u32, name: &'static str, block: usize, block_bytes: usize) -> Encoding {
    Encoding { id, name, block, block_bytes, row_scale: None }
}

const fn row_scaled(id: u32, name: &'static str, block_bytes: usize, scale: Float) -> Encoding {
    Encoding { id, name, block: 256, block_bytes, row_scale: Some(scale) }
}

#[expect(missing_docs, reason = "the constants are ggml's types, under ggml's names")]
impl Encoding {
    pub const F32: Self = ggml(0, "F32", 1, 4);
    pub const F16: Self = ggml(1, "F16", 1, 2);
    pub const Q4_0: Self = ggml(2, "Q4_0", 32, 18);
    pub const Q4_1: Self = ggml(3, "Q4_1", 32, 20);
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

impl Float {
    /// The ggml type.
    pub fn encoding(self) -> Encoding {
        match self {
            Self::F16 => Encoding::F16,
            Self::Bf16 => Encoding::BF16,
            Self::F32 => Encoding::F32,
        }
    }
}

/// Where a block has the numbers that can be NaN or infinite.
#[derive(Clone, Copy)]
enum Scales {
    /// Nowhere, or it is a plain float.
    None,
    /// F16 values at these offsets.
    Halves(&'static [usize]),
    /// Where this test looks, which is true of a finite block.
    Other(fn(&[u8]) -> bool),
}

const HALF_INFINITY: u16 = 0x7c00;
const FIRST: Scales = Scales::Halves(&[0]);
const FIRST_TWO: Scales = Scales::Halves(&[0, 2]);
/// An F16 in the top four bits of the last four pairs of bytes.
const IQ1_M_SCALE: Scales = Scales::Other(|block| block[55] & 0x70 != 0x70 || block[53] < 0xc0);

/// From `ggml-common.h` of llama.cpp and, for ids above 100, of ik_llama.cpp. The types without a
/// decoder are those that no quantizer picks for an embedding or a head.
#[rustfmt::skip]
const KNOWN: &[(Encoding, Scales, Option<Decoder>)] = &[
    (Encoding::F32, Scales::None, None),
    (Encoding::F16, Scales::None, None),
    (Encoding::BF16, Scales::None, None),
    (Encoding::F64, Scales::Other(|value| value[7] & 0x7f != 0x7f || value[6] < 0xf0), None),
    (Encoding::I8, Scales::None, None),
    (Encoding::I16, Scales::None, None),
    (Encoding::I32, Scales::None, None),
    (Encoding::I64, Scales::None, None),
    (Encoding::Q4_0, FIRST, Some(llama::q4_0)),
    (Encoding::Q4_1, FIRST_TWO, Some(llama::q4_1)),
    (ggml(6, "Q5_0", 32, 22), FIRST, Some(llama::q5_0)),
    (ggml(7, "Q5_1", 32, 24), FIRST_TWO, Some(llama::q5_1)),
    (Encoding::Q8_0, FIRST, Some(llama::q8_0)),
    (ggml(10, "Q2_K", 256, 84), Scales::Halves(&[80, 82]), Some(llama::q2_k)),
    (ggml(11, "Q3_K", 256, 110), Scales::Halves(&[108]), Some(llama::q3_k)),
    (Encoding::Q4_K, FIRST_TWO, Some(llama::q4_k)),
    (ggml(13, "Q5_K", 256, 176), FIRST_TWO, Some(llama::q5_k)),
    (Encoding::Q6_K, Scales::Halves(&[208]), Some(llama::q6_k)),
    (ggml(15, "Q8_K", 256, 292), Scales::Other(|block| Float::F32.check_finite(&block[..4]).is_ok()), None),
    (ggml(16, "IQ2_XXS", 256, 66), FIRST, None),
    (ggml(17, "IQ2_XS", 256, 74), FIRST, None),
    (ggml(18, "IQ3_XXS", 256, 98), FIRST, None),
    (ggml(19, "IQ1_S", 256, 50), FIRST, None),
    (ggml(20, "IQ4_NL", 32, 18), FIRST, Some(llama::iq4_nl)),
    (ggml(21, "IQ3_S", 256, 110), FIRST, Some(llama::iq3_s)),
    (ggml(22, "IQ2_S", 256, 82), FIRST, None),
    (ggml(23, "IQ4_XS", 256, 136), FIRST, Some(llama::iq4_xs)),
    (ggml(29, "IQ1_M", 256, 56), IQ1_M_SCALE, None),
    (ggml(39, "MXFP4", 32, 17), Scales::Other(|block| block[0] != 0xff), Some(llama::mxfp4)),
    (ggml(40, "NVFP4", 64, 36), Scales::Other(|block| !block[..4].contains(&0x7f)), Some(llama::nvfp4)),
    (ggml(133, "Q6_0", 32, 26), FIRST, Some(ik::q6_0)),
    (ggml(137, "IQ2_K", 256, 76), FIRST, Some(ik::iq2_k)),
    (ggml(138, "IQ3_K", 256, 110), FIRST, Some(ik::iq3_k)),
    (ggml(139, "IQ4_K", 256, 144), FIRST, Some(ik::iq4_k)),
    (ggml(140, "IQ5_K", 256, 176), FIRST, Some(ik::iq5_k)),
    (ggml(141, "IQ6_K", 256, 212), FIRST, Some(ik::iq6_k)),
    (row_scaled(144, "IQ4_KS", 136, Float::F32), Scales::None, Some(ik::iq4_ks)),
    (row_scaled(145, "IQ2_KS", 70, Float::F16), Scales::None, Some(ik::iq2_ks)),
    (row_scaled(146, "IQ4_KSS", 128, Float::F32), Scales::None, Some(ik::iq4_kss)),
    (row_scaled(152, "IQ5_KS", 168, Float::F32), Scales::None, Some(ik::iq5_ks)),
    (row_scaled(153, "IQ2_KT", 68, Float::F32), Scales::None, Some(trellis::iq2_kt)),
    (row_scaled(154, "IQ3_KT", 100, Float::F32), Scales::None, Some(trellis::iq3_kt)),
    (row_scaled(155, "IQ4_KT", 128, Float::F32), Scales::None, Some(trellis::iq4_kt)),
    (row_scaled(156, "IQ3_KS", 102, Float::F16), Scales::None, Some(ik::iq3_ks)),
    (row_scaled(157, "IQ2_KL", 86, Float::F16), Scales::None, Some(ik::iq2_kl)),
    (row_scaled(158, "IQ1_KT", 56, Float::F32), Scales::None, Some(trellis::iq1_kt)),
];

impl Encoding {
    /// The types that `--embeddings` offers.
    pub const FOR_EMBEDDINGS: [Self; 5] =
        [Self::F16, Self::Q8_0, Self::Q6_K, Self::Q4_1, Self::Q4_0];

    /// The type with this id, if it is known.
    pub fn from_id(id: u32) -> Option<Self> {
        KNOWN.iter().map(|row| row.0).find(|known| known.id == id)
    }

    fn row(self) -> &'static (Self, Scales, Option<Decoder>) {
        KNOWN.iter().find(|row| row.0.id == self.id).expect("every encoding has a row")
    }

    /// The plain float type that this is, if any.
    pub fn float(self) -> Option<Float> {
        [Float::F16, Float::Bf16, Float::F32].into_iter().find(|float| float.encoding() == self)
    }

    /// The size of a row of `columns` values, a multiple of the block.
    pub fn bytes(self, columns: usize) -> usize {
        self.row_scale.map_or(0, Float::bytes) + columns / self.block * self.block_bytes
    }

    /// Refuses a type whose values cannot be computed.
    pub fn check_decodable(self) -> Result<()> {
        if self.float().is_some() { Ok(()) } else { self.decoder().map(drop) }
    }

    fn decoder(self) -> Result<Decoder> {
        self.row().2.ok_or_else(|| {
            let message =
                format!("values of type {} can be carried along, but not decoded", self.name);
            let hint =
                "use a file that has this tensor in a type that docs/formats.md lists as decoded";
            Error::refused(Code::UnsupportedType, message, hint)
        })
    }

    /// Refuses rows of `columns` values that have a NaN or an infinity, be it a value or a scale.
    pub fn check_finite(self, rows: &[u8], columns: usize) -> Result<()> {
        if let Some(float) = self.float() {
            return float.check_finite(rows);
        }
        if let Some(float) = self.row_scale {
            let mut rows = rows.chunks_exact(self.bytes(columns));
            return rows.try_for_each(|row| float.check_finite(&row[..float.bytes()]));
        }
        let mut blocks = rows.chunks_exact(self.block_bytes);
        let is_finite = match self.row().1 {
            Scales::None => true,
            // The exponent is all in a half's second byte.
            Scales::Halves(offsets) => offsets.iter().all(|&offset| {
                let exponent = |block: &[u8]| u16::from(block[offset + 1]) << 8 & HALF_INFINITY;
                blocks.clone().map(exponent).max() != Some(HALF_INFINITY)
            }),
            Scales::Other(is_finite) => blocks.all(is_finite),
        };
        if is_finite { Ok(()) } else { Err(non_finite()) }
    }

    /// Calls `take` with each sixteen values of a row of a block type.
    pub fn for_groups(self, row: &[u8], mut take: impl FnMut(Group)) -> Result<()> {
        let decoder = self.decoder()?;
        let (scale_bytes, blocks) = row.split_at(self.bytes(0));
        let mut row_scale = [1.0];
        if let Some(float) = self.row_scale {
            float.decode(scale_bytes, &mut row_scale);
        }
        for block in blocks.chunks_exact(self.block_bytes) {
            for group in (0..self.block / 16).map(|g| decoder(block, g)) {
                take(Group { scale: row_scale[0] * group.scale, ..group });
            }
        }
        Ok(())
    }

    /// Writes the values of a row.
    pub fn decode(self, row: &[u8], out: &mut [f32]) -> Result<()> {
        if let Some(float) = self.float() {
            float.decode(row, out);
            return Ok(());
        }
        let mut out = out.as_chunks_mut::<16>().0.iter_mut();
        self.for_groups(row, |group| {
            if let Some(out) = out.next() {
                *out = group.codes.map(|code| f32::from(code) * group.scale - group.offset);
            }
        })
    }

    /// Where the first block of `values` starts that means something and is zeros as `encoded`.
    pub(crate) fn first_wiped(self, values: &[f32], encoded: &[u8]) -> Option<usize> {
        // Weight decay leaves the rows of unused tokens far below this, and no type keeps those.
        const MEANINGFUL: f32 = 1e-15;
        // A block is zeros if these halves are. Plain floats are taken 32 at a time.
        let (length, halves) = match self {
            Self::Q8_0 | Self::Q4_0 => (32, 0..1),
            Self::Q4_1 => (32, 0..2),
            Self::Q6_K => (256, 104..105),
            Self::F16 => (32, 0..32),
            _ => return None,
        };
        let mut blocks = values.chunks_exact(length).zip(encoded.chunks_exact(self.bytes(length)));
        let block = blocks.position(|(values, block)| {
            let mut halves = block.as_chunks().0[halves.clone()].iter();
            halves.all(|&half| f16::from_le_bytes(half) == f16::ZERO)
                && extreme(values).abs() >= MEANINGFUL
        });
        block.map(|block| block * length)
    }

    /// Appends whole blocks of `values`, as a float type or one of [`Self::FOR_EMBEDDINGS`].
    pub fn encode(self, values: &[f32], out: &mut Vec<u8>) {
        if let Some(float) = self.float() {
            return float.encode(values, out);
        }
        macro_rules! blocks {
            ($encode:ident) => {
                simd::dispatch(
                    #[inline(always)]
                    || {
                        for values in values.as_chunks().0 {
                            out.extend_from_slice(&$encode(values));
                        }
                    },
                )
            };
        }
        match self {
            Self::Q8_0 => blocks!(encode_q8_0),
            Self::Q6_K => blocks!(encode_q6_k),
            Self::Q4_1 => blocks!(encode_q4_1),
            Self::Q4_0 => blocks!(encode_q4_0),
            _ => unreachable!("{} is never written", self.name),
        }
    }
}
