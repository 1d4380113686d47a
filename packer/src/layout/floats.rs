//! Ternary weights spelled out as floats: the F16 format, and the last resort for an embedding.

use tritpack_ternary::{Band, Cost, Float, Result, Shape, Survey, simd};

use super::{Encoder, Fit, Misfit, Packer, f16_error};

pub(crate) struct Floats {
    float: Float,
    file_type: u32,
}

pub(crate) static F16: Floats = Floats { float: Float::F16, file_type: 1 };
static BF16: Floats = Floats { float: Float::Bf16, file_type: 32 };
static F32: Floats = Floats { float: Float::F32, file_type: 0 };
pub(crate) static ALL: [&Floats; 3] = [&F16, &BF16, &F32];

pub(crate) fn of(float: Float) -> &'static Floats {
    ALL.into_iter().find(|floats| floats.float == float).expect("every float is listed")
}

impl Encoder for Floats {
    fn name(&self) -> &'static str {
        self.float.encoding().name
    }

    fn file_type(&self) -> Option<u32> {
        Some(self.file_type)
    }

    fn fit(&self, shape: &Shape, survey: &Survey) -> Result<Fit, Misfit> {
        // The other two are only ever chosen because they are exact.
        let scale_error = if self.float == Float::F16 { f16_error(survey)? } else { 0.0 };
        let cost = Cost::symbols(shape.weights() * self.float.bytes() as u64);
        Ok(Fit::whole(self.float.encoding().id, shape, cost, scale_error))
    }

    fn packer(&'static self, _: &Survey) -> Box<dyn Packer> {
        Box::new(Writer { float: self.float, values: Vec::new() })
    }
}

struct Writer {
    float: Float,
    values: Vec<f32>,
}

impl Packer for Writer {
    fn pack(&mut self, band: &Band, out: &mut [Vec<u8>]) -> Result<()> {
        self.values.resize(band.columns(), 0.0);
        for row in 0..band.rows() {
            simd::dispatch(
                #[inline(always)]
                || band.values(row, &mut self.values),
            );
            self.float.encode(&self.values, &mut out[0]);
        }
        Ok(())
    }
}
