//! Safetensors: a little-endian u64, that many bytes of JSON, then the tensors back to back.

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use tritpack_ternary::{Code, Encoding, Error, Extent, ReadAt, Result, Shape, limits};

use super::trainer_state::is_trainer_state;
use super::{Contents, Element, Stored};
use crate::json::Census;

/// The one key of a header that is no tensor.
const NOTES: &[u8] = b"\"__metadata__\"";

pub(super) fn read(file: &Extent) -> Result<Contents> {
    let mut length = [0; 8];
    file.slice(0, 8)?.read_at(0, &mut length)?;
    let length = u64::from_le_bytes(length);
    let size = limits::HEADER_BYTES.check(length)?;
    let mut header = vec![0; size];
    file.slice(8, length)?.read_at(0, &mut header)?;
    let census = Census::of(&header)?;
    let has_notes = header.windows(NOTES.len()).any(|text| text == NOTES);
    limits::TENSORS.check(census.outer_keys.saturating_sub(has_notes.into()))?;
    // This checks that each tensor has the size of its shape, and starts where the last one ended.
    let metadata: Metadata = serde_json::from_slice(&header).map_err(|cause| {
        Error::damaged(Code::InvalidSafetensors, format!("invalid safetensors header: {cause}"))
    })?;
    let data = file.slice(8 + length, metadata.data_len() as u64)?;
    if let extra @ 1.. = file.size() - 8 - length - data.size() {
        let message = format!("{extra} bytes follow the last tensor");
        return Err(Error::damaged(Code::InvalidSafetensors, message));
    }
    let mut tensors: Vec<_> = metadata.tensors().into_iter().collect();
    tensors.sort_unstable_by(|a, b| a.0.cmp(&b.0));
    let is_state = |name: &str| is_trainer_state(name, |other| metadata.info(other).is_some());
    // A moving average alone is the model.
    let has_model = tensors.iter().any(|(name, _)| !is_state(name));
    let state = tensors.extract_if(.., |(name, _)| has_model && is_state(name));
    let mut left_out: Vec<String> =
        state.filter_map(|(name, _)| name.split('.').next().map(str::to_owned)).collect();
    left_out.dedup();
    let tensors = tensors.into_iter().map(|(name, info)| {
        let stored = stored(info, &data).map_err(|e| e.in_tensor(&name))?;
        Ok((name, stored))
    });
    let format = metadata.metadata().as_ref().and_then(|notes| notes.get("format"));
    let saved_by_mlx = format.is_some_and(|format| format == "mlx");
    Ok(Contents { tensors: tensors.collect::<Result<_>>()?, left_out, saved_by_mlx })
}

fn stored(info: &TensorInfo, data: &Extent) -> Result<Stored> {
    let element = match info.dtype {
        Dtype::F16 => Element::Plain(Encoding::F16),
        Dtype::BF16 => Element::Plain(Encoding::BF16),
        Dtype::F32 => Element::Plain(Encoding::F32),
        Dtype::F64 => Element::Plain(Encoding::F64),
        Dtype::I8 | Dtype::BOOL => Element::Plain(Encoding::I8),
        Dtype::I16 => Element::Plain(Encoding::I16),
        Dtype::I32 => Element::Plain(Encoding::I32),
        Dtype::I64 => Element::Plain(Encoding::I64),
        Dtype::U8 => Element::U8,
        Dtype::U32 => Element::U32,
        _ => Element::Other,
    };
    let (start, end) = info.data_offsets;
    let bytes = data.slice(start as u64, (end - start) as u64)?;
    Ok(Stored { element, shape: Shape::of(&info.shape)?, bytes })
}
