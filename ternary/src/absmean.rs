//! The rules that turn master weights into trits.
//!
//! Absmean follows transformers' BitNet to the bit: the mean magnitude has a floor of 1e-5, weights
//! are multiplied by its reciprocal, and ties round to even, so exactly one half gives zero. The
//! mean is summed in f64 in a fixed order, so the trits do not depend on the machine.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;
use std::sync::{Arc, OnceLock};

use half::bf16;

use crate::encoding::non_finite;
use crate::{Band, Data, Error, Extent, Float, Result, Shape, Tensor, TritRows, simd};

const FLOOR: f32 = 1e-5;

/// The weights that absmean averages over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Absmean {
    /// The whole tensor, or each expert: BitNet's rule.
    Tensor,
    /// The same with every step rounded to BF16: Falcon-E's rule.
    TensorBf16,
    /// Each row: BitCPM's rule.
    Row,
    /// So many neighbours in a row.
    Group(std::num::NonZeroU32),
}

impl fmt::Display for Absmean {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tensor => f.write_str("tensor"),
            Self::TensorBf16 => f.write_str("tensor-bf16"),
            Self::Row => f.write_str("row"),
            Self::Group(width) => width.fmt(f),
        }
    }
}

impl FromStr for Absmean {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.to_ascii_lowercase().as_str() {
            "tensor" => Ok(Self::Tensor),
            "tensor-bf16" => Ok(Self::TensorBf16),
            "row" => Ok(Self::Row),
            width => width.parse().map(Self::Group).map_err(|_| {
                let hint = "use tensor, tensor-bf16, row, or a group size such as 128";
                Error::usage(format!("`{text}` is no absmean rule"), hint)
            }),
        }
    }
}

/// `tensor`, whose floats are `bytes`, as absmean makes it.
pub fn quantize(tensor: &Tensor, bytes: &Extent, float: Float, rule: Absmean) -> Tensor {
    let matrices = tensor.shape.rows() / tensor.shape.matrix_rows();
    let means = (0..matrices).map(|_| OnceLock::new()).collect();
    let masters = Masters { bytes: bytes.clone(), float, shape: tensor.shape.clone() };
    tensor.with_data(Data::Ternary(Arc::new(Averaged { masters, rule, means })))
}

/// `tensor` as ParetoQ's quantizer makes it from a learned clip value per row.
pub fn clip(tensor: &Tensor, bytes: &Extent, float: Float, clips: Vec<f32>) -> Tensor {
    let masters = Masters { bytes: bytes.clone(), float, shape: tensor.shape.clone() };
    tensor.with_data(Data::Ternary(Arc::new(Clipped { masters, clips })))
}

struct Masters {
    bytes: Extent,
    float: Float,
    shape: Shape,
}

impl Masters {
    fn for_rows(
        &self,
        rows: Range<usize>,
        mut work: impl FnMut(usize, &[f32]) -> Result<()>,
    ) -> Result<()> {
        let mut values = vec![0.0; self.shape.columns()];
        self.bytes.for_rows(rows, values.len() * self.float.bytes(), |row, bytes| {
            self.float.decode(bytes, &mut values);
            work(row, &values)
        })
    }
}

/// The sum of the magnitudes: sixteen strided sums, added up in order.
fn magnitude_sum(values: &[f32]) -> Result<f64> {
    let sum: f64 = simd::dispatch(
        #[inline(always)]
        || {
            let (mut lanes, (whole, rest)) = ([0.0; 16], values.as_chunks::<16>());
            for values in whole {
                for lane in 0..16 {
                    lanes[lane] += f64::from(values[lane].abs());
                }
            }
            lanes.into_iter().chain(rest.iter().map(|value| f64::from(value.abs()))).sum()
        },
    );
    if sum.is_finite() { Ok(sum) } else { Err(non_finite()) }
}

/// Rounds `stretch(value)` to the nearest trit, ties to zero.
fn round(values: &[f32], trits: &mut [i8], stretch: impl Fn(f32) -> f32) {
    simd::dispatch(
        #[inline(always)]
        || {
            for (trit, &value) in trits.iter_mut().zip(values) {
                let value = stretch(value);
                *trit = i8::from(value > 0.5) - i8::from(value < -0.5);
            }
        },
    );
}

fn to_bf16(value: f32) -> f32 {
    bf16::from_f32(value).to_f32()
}

struct Averaged {
    masters: Masters,
    rule: Absmean,
    /// Of each expert, found when it is first read.
    means: Vec<OnceLock<Result<f32>>>,
}

impl Averaged {
    fn matrix_mean(&self, row: usize) -> Result<f32> {
        let (height, width) = (self.masters.shape.matrix_rows(), self.masters.shape.columns());
        let mean = self.means[row / height].get_or_init(|| {
            let (first, mut sum) = (row / height * height, 0.0);
            self.masters.for_rows(first..first + height, |_, values| {
                magnitude_sum(values).map(|row_sum| sum += row_sum)
            })?;
            Ok((sum / (height * width) as f64) as f32)
        });
        mean.clone()
    }

    /// Fills the trits of one group and returns its scale.
    fn group(&self, row: usize, values: &[f32], trits: &mut [i8]) -> Result<f32> {
        let mean = match self.rule {
            Absmean::Tensor | Absmean::TensorBf16 => self.matrix_mean(row)?,
            _ => (magnitude_sum(values)? / values.len() as f64) as f32,
        };
        if self.rule == Absmean::TensorBf16 {
            let reciprocal = to_bf16(1.0 / to_bf16(to_bf16(mean).max(FLOOR)));
            round(values, trits, |value| to_bf16(to_bf16(value) * reciprocal));
            return Ok(1.0 / reciprocal);
        }
        let reciprocal = 1.0 / mean.max(FLOOR);
        round(values, trits, |value| value * reciprocal);
        Ok(1.0 / reciprocal)
    }
}

impl TritRows for Averaged {
    fn read(&self, rows: Range<usize>, band: &mut Band) -> Result<()> {
        let width = match self.rule {
            Absmean::Group(width) => band.columns().min(width.get() as usize),
            _ => band.columns(),
        };
        let mut scales = Vec::new();
        self.masters.for_rows(rows, |row, values| {
            scales.clear();
            for (values, trits) in values.chunks(width).zip(band.open_row().chunks_mut(width)) {
                scales.push(self.group(row, values, trits)?);
            }
            band.close_row(width, &scales)
        })
    }
}

struct Clipped {
    masters: Masters,
    clips: Vec<f32>,
}

impl TritRows for Clipped {
    fn read(&self, rows: Range<usize>, band: &mut Band) -> Result<()> {
        self.masters.for_rows(rows, |row, values| {
            magnitude_sum(values)?;
            // The rule also clamps to 0.99, which only keeps the rounding from reaching 2.
            let clip = self.clips[row].max(FLOOR);
            round(values, band.open_row(), |value| value / clip * 1.5);
            band.close_row(values.len(), &[1.0 / 1.5 * clip])
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn quantized(dimensions: &[usize], values: &[f32]) -> Result<Vec<f32>> {
        let tensor = Tensor::from_values("w", Shape::of(dimensions)?, values);
        let bytes = Extent::whole(values.iter().flat_map(|v| v.to_le_bytes()).collect::<Vec<_>>());
        quantize(&tensor, &bytes, Float::F32, Absmean::Tensor).values()
    }

    #[test]
    fn exactly_half_the_mean_rounds_to_zero() {
        assert_eq!(quantized(&[1, 4], &[0.5, -0.5, 0.75, -2.25]).unwrap(), [0.0, 0.0, 1.0, -1.0]);
    }

    #[test]
    fn each_expert_has_its_own_mean_and_an_empty_one_divides_by_nothing() {
        let values = quantized(&[3, 1, 2], &[1.0, -3.0, 0.0, 0.0, 8.0, 8.0]).unwrap();
        assert_eq!(values, [0.0, -2.0, 0.0, 0.0, 8.0, 8.0]);
    }

    #[test]
    fn a_nan_is_refused() {
        assert_eq!(quantized(&[1, 2], &[1.0, f32::NAN]).unwrap_err().code(), "non_finite");
    }
}
