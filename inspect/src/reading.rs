//! The one pass over a model's weights. A tensor that cannot be read does not end it.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rayon::prelude::*;
use tritpack_ternary::{Error, ErrorKind, Model, Progress, Result, Survey, Tensor, bands};

/// What reading one tensor showed.
pub(crate) enum Reading {
    Ternary(Survey),
    /// Floats that all have this value.
    Constant(f32),
    /// Any other dense content.
    Dense,
    /// An invalid code, a value that is not finite, or floats that stop being ternary.
    Damaged(Error),
}

impl Reading {
    pub(crate) fn survey(&self) -> Option<&Survey> {
        if let Self::Ternary(survey) = self { Some(survey) } else { None }
    }

    pub(crate) fn damage(&self) -> Option<&Error> {
        if let Self::Damaged(error) = self { Some(error) } else { None }
    }
}

/// Reads each tensor. Only a fault or an interruption is an error, since those say nothing about
/// the model.
pub(crate) fn read(model: &Model, progress: &Progress) -> Result<Vec<Reading>> {
    let surveys = tritpack_packer::survey(model, progress);
    let dense = model.tensors.iter().filter(|tensor| !tensor.is_ternary());
    progress.begin("checking the dense tensors", dense.map(|t| t.shape.weights()).sum());
    let readings = model.tensors.par_iter().zip(surveys).map(|(tensor, survey)| {
        let reading = match survey {
            Some(survey) => survey.map(Reading::Ternary),
            None => read_dense(tensor, progress),
        };
        reading.or_else(|error| match error.kind() {
            ErrorKind::Refused => Ok(Reading::Damaged(error)),
            _ => Err(error),
        })
    });
    readings.collect()
}

fn is_float(tensor: &Tensor) -> bool {
    tensor.encoding().is_some_and(|encoding| encoding.float().is_some())
}

/// Divides the rows among the threads, because one embedding can be most of a model.
fn read_dense(tensor: &Tensor, progress: &Progress) -> Result<Reading> {
    const BANDS_PER_TASK: usize = 16;
    let columns = tensor.shape.columns();
    let mut first_row = vec![0.0; columns];
    let mut first_bytes = Vec::new();
    if is_float(tensor) {
        tensor.read_values(0..1, &mut first_row)?;
    }
    tensor.for_bytes(0..1, |_, bytes| {
        first_bytes = bytes.to_vec();
        Ok(())
    })?;
    let is_level = first_row.iter().all(|&value| value == first_row[0]);
    let constant = AtomicBool::new(is_float(tensor) && is_level);
    let bands: Vec<_> = bands(0..tensor.shape.rows(), columns).collect();
    bands.par_chunks(BANDS_PER_TASK).try_for_each(|bands| {
        tensor.for_bytes(bands[0].start..bands[bands.len() - 1].end, |rows, bytes| {
            if constant.load(Relaxed) && bytes.chunks(first_bytes.len()).any(|r| r != first_bytes) {
                constant.store(false, Relaxed);
            }
            progress.advance((rows.len() * columns) as u64)
        })
    })?;
    Ok(if constant.into_inner() { Reading::Constant(first_row[0]) } else { Reading::Dense })
}
