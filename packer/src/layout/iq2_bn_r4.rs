//! IQ2_BN_R4, ik_llama.cpp's IQ2_BN with four rows interleaved, which is only read.
//!
//! Four F32 scales are followed by 64 bytes for each 64 columns. Weight `e` of row `r` is in byte
//! `16 (e / 16) + 4r + e mod 4` at bit `2 ((e mod 16) / 4)`.

use std::ops::Range;
use std::sync::Arc;

use tritpack_ternary::{Band, Cost, Extent, Result, Shape, Ternary, TritRows};

use super::blocks::{Unpack, unpack_row};
use super::codes::{LOW_FIRST, unpack_strided};
use super::iq2_bn::IQ2_BN;
use super::{Label, Packed};

pub(super) struct Iq2BnR4;

impl Packed for Iq2BnR4 {
    fn label(&self) -> Label {
        Label { name: "IQ2_BN_R4", id: 335, file_types: &[337, 137] }
    }

    fn cost(&self, shape: &Shape) -> Result<Cost, String> {
        match shape.matrix_rows() {
            rows if rows.is_multiple_of(4) => IQ2_BN.blocks.cost(shape),
            rows => Err(format!("it has {rows} rows, not a multiple of 4")),
        }
    }

    fn open(&'static self, bytes: Extent) -> Ternary {
        Arc::new(Reader(bytes))
    }
}

struct Reader(Extent);

impl TritRows for Reader {
    fn read(&self, rows: Range<usize>, band: &mut Band) -> Result<()> {
        let columns = band.columns();
        self.0.for_rows(rows.start / 4..rows.end.div_ceil(4), 16 + columns, |four, bytes| {
            for r in (0..4).filter(|r| rows.contains(&(4 * four + r))) {
                unpack_row::<Iq2BnR4, 16, 4>(&bytes[16 + 4 * r..], 16, band.open_row())?;
                band.close_row(columns, &[f32::from_le_bytes(bytes.as_chunks().0[r])])?;
            }
            Ok(())
        })
    }
}

impl Unpack<16, 4> for Iq2BnR4 {
    #[inline(always)]
    fn unpack(bytes: [u8; 4], trits: &mut [i8; 16]) {
        unpack_strided(bytes, LOW_FIRST, trits);
    }
}
