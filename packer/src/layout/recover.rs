//! Finds trits in the block types that were made for dense weights.
//!
//! A tensor is ternary if each sixteen of its values are zeros and one magnitude, exactly. Unlike
//! floats, one that is not still runs, so every row is read before it is called ternary. An
//! ordinary dense tensor is given up in its first row.

use std::ops::Range;

use tritpack_ternary::recover::{Evidence, if_ternary};
use tritpack_ternary::{Band, Code, Encoding, Error, Extent, Result, Tensor, TritRows};

use super::blocks::Blocks;
use super::{Packed, q2_k, q4_0};

/// The values that share a scale and an offset in every decoded type.
const GROUP: usize = 16;

/// How we write trits in the dense type with this id, if we do.
pub(crate) fn as_written(type_id: u32) -> Option<&'static Blocks> {
    [&q4_0::Q4_0.blocks, &q2_k::Q2_K.blocks].into_iter().find(|blocks| blocks.label().id == type_id)
}

/// The ternary reading of `tensor`, whose blocks of `encoding` are `bytes`, if it has one.
pub(crate) fn from_blocks(
    tensor: &Tensor,
    encoding: Encoding,
    bytes: &Extent,
) -> Result<Option<Tensor>> {
    if encoding.check_decodable().is_err() {
        return Ok(None);
    }
    let as_written = as_written(encoding.id);
    let recovered = Recovered { bytes: bytes.clone(), encoding, as_written };
    let cost = as_written.and_then(|blocks| blocks.cost(&tensor.shape).ok()).unwrap_or(tensor.cost);
    if_ternary(&Tensor { cost, ..tensor.clone() }, recovered, bytes, Evidence::Whole)
}

struct Recovered {
    bytes: Extent,
    encoding: Encoding,
    /// A row in this form is unpacked without being decoded.
    as_written: Option<&'static Blocks>,
}

impl Recovered {
    /// Fills in the trits of a row and a scale for each [`GROUP`], if the row is ternary.
    fn decode(&self, row: &[u8], trits: &mut [i8], scales: &mut Vec<f32>) -> Result<bool> {
        scales.clear();
        let mut is_ternary = true;
        let groups = trits.as_chunks_mut::<GROUP>().0;
        self.encoding.for_groups(row, |group| {
            let values = group.codes.map(|code| f32::from(code) * group.scale - group.offset);
            let scale = values.iter().fold(0.0, |largest: f32, value| largest.max(value.abs()));
            is_ternary &= values.iter().all(|&value| value == 0.0 || value.abs() == scale);
            groups[scales.len()] =
                values.map(|value| i8::from(value > 0.0) - i8::from(value < 0.0));
            scales.push(scale);
        })?;
        Ok(is_ternary)
    }
}

impl TritRows for Recovered {
    fn read(&self, rows: Range<usize>, band: &mut Band) -> Result<()> {
        let columns = band.columns();
        let mut unpacker = self.as_written.map(|blocks| blocks.unpacker(columns));
        let mut scales = Vec::new();
        self.bytes.for_rows(rows, self.encoding.bytes(columns), |row, bytes| {
            if let Some(unpacker) = &mut unpacker
                && unpacker.unpack(bytes, band.open_row()).is_ok()
            {
                return unpacker.close(band);
            }
            if self.decode(bytes, band.open_row(), &mut scales)? {
                return band.close_row(GROUP, &scales);
            }
            let message = format!("row {row} is not ternary");
            Err(Error::refused(Code::NotTernary, message, "the file has changed: open it again"))
        })
    }
}
