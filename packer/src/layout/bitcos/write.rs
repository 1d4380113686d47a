//! Fills the presence, sign and scale streams, a band of rows at a time.

use tritpack_ternary::{Band, Float, Grid, Result, bits};

use super::{Packer, row_bytes};

pub(super) struct Writer {
    grid: Grid,
    float: Float,
    /// The signs that do not fill a word yet, and how many they are.
    pending: (u64, u32),
    has_signs: bool,
    /// The scales of the current row of groups, as far as its rows have shown them.
    groups: Vec<f32>,
    rows_in_groups: usize,
    row_scales: Vec<f32>,
}

impl Writer {
    pub(super) fn new(grid: Grid, float: Float) -> Self {
        let groups = Vec::new();
        let row_scales = Vec::new();
        Self {
            grid,
            float,
            pending: (0, 0),
            has_signs: false,
            groups,
            rows_in_groups: 0,
            row_scales,
        }
    }

    fn pack_bits(&mut self, band: &Band, presence: &mut Vec<u8>, signs: &mut Vec<u8>) {
        let presence_start = presence.len();
        let signs_start = signs.len();
        let bytes = band.rows() * row_bytes(band.columns());
        presence.resize(presence_start + bytes, 0);
        signs.resize(signs_start + bytes, 0);
        let sign_words = signs[signs_start..].as_chunks_mut().0;
        let rows = presence[presence_start..].chunks_exact_mut(row_bytes(band.columns()));
        let ((mut pending, mut count), mut full) = (self.pending, 0);
        for (row, presence) in rows.enumerate() {
            let mut presence = presence.as_chunks_mut().0.iter_mut();
            bits::encode(band.row(row), |word| {
                *presence.next().expect("a word for each 64 weights") = word.presence.to_le_bytes();
                // A word fills at no predictable step, so it is stored every time, with no branch.
                let joined = pending | word.signs << count;
                let spilt = word.signs >> 1 >> (63 - count);
                sign_words[full] = joined.to_le_bytes();
                let total = count + word.presence.count_ones();
                pending = std::hint::select_unpredictable(total >= 64, spilt, joined);
                (count, full) = (total % 64, full + total as usize / 64);
            });
        }
        self.pending = (pending, count);
        signs.truncate(signs_start + 8 * full);
        self.has_signs |= full > 0;
    }

    fn pack_scales(&mut self, band: &Band, out: &mut Vec<u8>) -> Result<()> {
        for row in 0..band.rows() {
            if self.rows_in_groups == 0 {
                band.group_scales(row, self.grid.columns, &mut self.groups)?;
            } else {
                band.group_scales(row, self.grid.columns, &mut self.row_scales)?;
                for (group, &scale) in self.groups.iter_mut().zip(&self.row_scales) {
                    if *group == 0.0 {
                        *group = scale;
                    } else if scale != 0.0 && scale != *group {
                        return Err(Band::changed());
                    }
                }
            }
            self.rows_in_groups = (self.rows_in_groups + 1) % self.grid.rows;
            if self.rows_in_groups == 0 {
                self.float.encode(&self.groups, out);
            }
        }
        Ok(())
    }
}

impl Packer for Writer {
    fn pack(&mut self, band: &Band, out: &mut [Vec<u8>]) -> Result<()> {
        let [presence, signs, scales] = out else { unreachable!("BITCOS has three pieces") };
        self.pack_bits(band, presence, signs);
        self.pack_scales(band, scales)
    }

    fn finish(&mut self, out: &mut [Vec<u8>]) {
        let (pending, count) = self.pending;
        if count > 0 || !self.has_signs {
            out[1].extend(pending.to_le_bytes());
        }
        if self.rows_in_groups > 0 {
            self.float.encode(&self.groups, &mut out[2]);
        }
    }
}
