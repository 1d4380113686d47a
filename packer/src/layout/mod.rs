//! How trits and scales become bytes, one file per layout.
//!
//! A type that a GGUF may hold is a [`Packed`] with a row in [`TYPES`]. A format that we write is
//! an [`Encoder`] with a row in the table of formats. Q4_0 and Q2_K may hold dense weights too, so
//! they are read through [`recover`].

pub(crate) mod bitcos;
pub(crate) mod floats;
pub(crate) mod i2_s;
pub(crate) mod iq1_bn;
pub(crate) mod iq2_bn;
pub(crate) mod prism;
pub(crate) mod q1_0;
pub(crate) mod q2_0;
pub(crate) mod q2_k;
pub(crate) mod q4_0;
pub(crate) mod recover;
pub(crate) mod tq1_0;
pub(crate) mod tq2_0;

mod blocks;
mod codes;
mod counting;
mod iq2_bn_r4;

use tritpack_ternary::{Band, Cost, Extent, Result, Shape, Span, Survey, Ternary};

/// The largest share by which F16 may move a scale. Normal values move by 0.05% at most, and this
/// lets absmean's floor of 1e-5 through as well.
pub const SCALE_TOLERANCE: f32 = 0.01;

/// The ternary types that are read. Where two share an id, the first is the one that we write.
pub(crate) static TYPES: &[&dyn Packed] = &[
    &tq1_0::TQ1_0.blocks,
    &tq2_0::TQ2_0.blocks,
    &q2_0::Q2_0.blocks,
    &iq1_bn::IQ1_BN.blocks,
    &iq2_bn::IQ2_BN.blocks,
    &i2_s::I2_S.blocks,
    &iq2_bn_r4::Iq2BnR4,
    &q1_0::Q1_0.blocks,
    &prism::Q2_0_G128,
    &prism::PQ2_0.blocks,
    &prism::PTQ1_0.blocks,
];

/// What a GGUF calls a type.
#[derive(Clone, Copy)]
pub(crate) struct Label {
    pub name: &'static str,
    pub id: u32,
    /// The values of `general.file_type` that stand for it. The first is written.
    pub file_types: &'static [u32],
}

/// A ternary ggml type, for reading.
pub(crate) trait Packed: Sync {
    fn label(&self) -> Label;
    /// What a tensor takes up, or why the type cannot have its shape.
    fn cost(&self, shape: &Shape) -> Result<Cost, String>;
    /// The rows of a tensor whose `bytes` are as many as [`Self::cost`] says.
    fn open(&'static self, bytes: Extent) -> Ternary;
}

/// A format, for writing.
pub(crate) trait Encoder: Sync {
    fn name(&self) -> &'static str;
    /// The value of `general.file_type`.
    fn file_type(&self) -> Option<u32>;
    /// How a tensor would be stored, or why it cannot be.
    fn fit(&self, shape: &Shape, survey: &Survey) -> Result<Fit, Misfit>;
    /// Starts on a tensor that fits.
    fn packer(&'static self, survey: &Survey) -> Box<dyn Packer>;
    /// Whether the format's engine can look up the rows of an embedding in it.
    fn holds_embeddings(&self) -> bool {
        true
    }
}

/// Packs one tensor, top to bottom. `out` has a buffer for each [`Piece`], to append to.
pub(crate) trait Packer {
    fn pack(&mut self, band: &Band, out: &mut [Vec<u8>]) -> Result<()>;
    fn finish(&mut self, _out: &mut [Vec<u8>]) {}
}

/// One of the GGUF tensors that store a model's tensor.
#[derive(Clone, Debug)]
pub(crate) struct Piece {
    pub suffix: &'static str,
    pub type_id: u32,
    /// Outermost first.
    pub dimensions: Vec<usize>,
    pub bytes: u64,
}

/// How a tensor is stored.
#[derive(Clone, Debug)]
pub(crate) struct Fit {
    pub pieces: Vec<Piece>,
    pub cost: Cost,
    /// The largest relative change that rounding makes to a scale.
    pub scale_error: f32,
}

impl Fit {
    /// As one tensor under its own name.
    pub(crate) fn whole(type_id: u32, shape: &Shape, cost: Cost, scale_error: f32) -> Self {
        let dimensions = shape.dimensions().to_vec();
        let pieces = vec![Piece { suffix: "", type_id, dimensions, bytes: cost.bytes() }];
        Self { pieces, cost, scale_error }
    }
}

/// Why a tensor cannot be stored.
#[derive(Debug)]
pub(crate) struct Misfit {
    pub reason: String,
    /// The weights whose scales would have to be merged, if that is all that is wrong.
    pub merge: Option<Span>,
}

impl From<String> for Misfit {
    fn from(reason: String) -> Self {
        Self { reason, merge: None }
    }
}

/// The error of rounding a tensor's scales to F16, unless that would be more than rounding.
fn f16_error(survey: &Survey) -> Result<f32, Misfit> {
    let scales = survey.scales;
    if scales.f16_error <= SCALE_TOLERANCE {
        return Ok(scales.f16_error);
    }
    let (size, scale) =
        if scales.f16_error.is_finite() { ("small", scales.min) } else { ("large", scales.max) };
    Err(format!("its scale {scale:e} is too {size} for F16").into())
}
