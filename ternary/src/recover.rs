//! Finds the trits and scales in floats that are ternary already.
//!
//! Such floats must not be quantized again: absmean would keep their trits but shrink their scale
//! by the share of zeros. A trit is the sign, and a scale is the magnitude that the non-zero
//! weights of a group share. Magnitudes are compared as integers, which orders them as floats do.

use std::ops::Range;
use std::sync::Arc;

use crate::float::non_finite;
use crate::{
    Band, Blemishes, Code, Counts, Data, Error, Extent, Float, Progress, ReadAt, Result, Survey,
    Tally, Tensor, TritRows, bands, simd,
};

/// The group inside which nearly equal magnitudes may count as one, and how near they must be.
/// Ternary Bonsai has a few such groups.
const SNAP_WIDTH: usize = 128;
const SNAP_TOLERANCE: f32 = 0.01;

/// How much of a tensor to read before calling it ternary.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Evidence {
    /// Enough rows to rule out chance. A later row that is not ternary is then an error.
    Sample,
    /// Every row.
    Whole,
}

/// The ternary reading of `tensor`, whose floats are `bytes`, if it has one.
pub fn try_recover(tensor: &Tensor, bytes: &Extent, evidence: Evidence) -> Result<Option<Tensor>> {
    let Some(float) = tensor.encoding().and_then(|encoding| encoding.float()) else {
        return Ok(None);
    };
    let recovered = Recovered { bytes: bytes.clone(), float };
    if_ternary(tensor, recovered, bytes, evidence)
}

/// `tensor` with `rows`, which read its `bytes` as trits, if they are ternary.
pub fn if_ternary(
    tensor: &Tensor,
    rows: impl TritRows + 'static,
    bytes: &Extent,
    evidence: Evidence,
) -> Result<Option<Tensor>> {
    let rows: Arc<dyn TritRows> = Arc::new(rows);
    let candidate = tensor.with_data(Data::Ternary(rows.clone()));
    let mut band = Band::new(candidate.shape.columns());
    // The weights that are not zero in some rows, if those are ternary.
    let mut count_non_zero = |rows: Range<usize>| {
        let outcome = unless_not_ternary(candidate.read_band(rows, &mut band))?;
        Ok(outcome.map(|()| band.trits().iter().filter(|&&trit| trit != 0).count()))
    };
    if let Some(sampling) = bytes.sampling() {
        let is_whole = evidence == Evidence::Whole;
        let is_ternary =
            sampling.is_ternary(&candidate, is_whole, |row| count_non_zero(row..row + 1))?;
        return Ok(is_ternary.then_some(candidate));
    }
    // Few rows at first, since the first nearly always tells.
    let (height, mut seen, mut first, mut step) = (candidate.shape.rows(), 0, 0, 1);
    while first < height && seen < 256 {
        let Some(count) = count_non_zero(first..height.min(first + step))? else { return Ok(None) };
        (seen, first, step) = (seen + count, first + step, (2 * step).min(16));
    }
    if evidence == Evidence::Sample {
        return Ok(Some(candidate));
    }
    let survey = unless_not_ternary(Survey::of(&candidate, &Progress::default()))?;
    Ok(survey.map(|survey| tensor.with_data(Data::Ternary(Arc::new(Surveyed { rows, survey })))))
}

fn unless_not_ternary<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if matches!(error.id(), Code::NotTernary | Code::NonFinite) => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// Rows that were all read to tell that they are ternary, and need no second survey.
struct Surveyed {
    rows: Arc<dyn TritRows>,
    survey: Survey,
}

impl TritRows for Surveyed {
    fn read(&self, rows: Range<usize>, band: &mut Band) -> Result<()> {
        self.rows.read(rows, band)
    }

    fn tally(&self, rows: Range<usize>, tally: &mut Tally) -> Result<()> {
        self.rows.tally(rows, tally)
    }

    fn survey(&self) -> Option<&Survey> {
        Some(&self.survey)
    }
}

struct Recovered {
    bytes: Extent,
    float: Float,
}

impl Recovered {
    /// Adds `rows` to `band`, and returns the trits of those that are left out since `tally` needs
    /// only their counts.
    fn unpack(
        &self,
        rows: Range<usize>,
        band: &mut Band,
        mut tally: Option<&mut Tally>,
    ) -> Result<Counts> {
        let mut search = Search { float: self.float, width: band.columns(), scales: Vec::new() };
        let mut counts = Counts::default();
        self.bytes.for_rows(rows, band.columns() * self.float.bytes(), |row, bytes| {
            let tally = tally.as_deref_mut();
            let outcome = simd::dispatch(
                #[inline(always)]
                || match self.float {
                    Float::F32 => search.row::<[u8; 4]>(bytes.as_chunks().0, band, tally),
                    _ => search.row::<[u8; 2]>(bytes.as_chunks().0, band, tally),
                },
            );
            counts += outcome.map_err(|e| e.at(format_args!("row {row}")))?;
            Ok(())
        })?;
        Ok(counts)
    }
}

impl TritRows for Recovered {
    fn read(&self, rows: Range<usize>, band: &mut Band) -> Result<()> {
        self.unpack(rows, band, None).map(drop)
    }

    fn tally(&self, rows: Range<usize>, tally: &mut Tally) -> Result<()> {
        let mut band = Band::new(tally.columns());
        bands(rows, tally.columns()).try_for_each(|rows| {
            band.clear();
            let counts = self.unpack(rows, &mut band, Some(tally))?;
            tally.add_counts(counts)?;
            tally.add_band(&band)
        })
    }
}

/// The bytes of a float of either size.
pub(crate) trait Bits: Copy {
    /// The smallest and the largest magnitude that is not zero, or two zeros.
    fn magnitudes(values: &[Self]) -> (u32, u32);
    /// The magnitude that all values but the zeros have, if there is only one.
    fn only_magnitude(values: &[Self]) -> Option<u32>;
    fn counts(values: &[Self]) -> Counts;
    fn magnitude(self) -> u32;
    /// The sign, or zero for a magnitude of `limit` or less.
    fn trit(self, limit: u32) -> i8;
}

macro_rules! bits {
    ($bytes:literal, $unsigned:ty, $signed:ty) => {
        impl Bits for [u8; $bytes] {
            #[inline(always)]
            fn magnitudes(values: &[Self]) -> (u32, u32) {
                let mut below_min = <$unsigned>::MAX;
                let mut max = 0;
                for &value in values {
                    let magnitude = <$unsigned>::from_le_bytes(value) & <$signed>::MAX as $unsigned;
                    // Zero wraps round to the top, where the minimum ignores it.
                    below_min = below_min.min(magnitude.wrapping_sub(1));
                    max = max.max(magnitude);
                }
                (below_min.wrapping_add(1).into(), max.into())
            }

            #[inline(always)]
            fn only_magnitude(values: &[Self]) -> Option<u32> {
                let magnitudes = values.iter().map(|&value| value.magnitude() as $unsigned);
                let all = magnitudes.clone().fold(0, |all, magnitude| all | magnitude);
                // Of a magnitude and its difference from `all`, one must be zero.
                let odd = magnitudes.fold(0, |odd, magnitude| odd | magnitude.min(magnitude ^ all));
                (odd == 0).then_some(all.into())
            }

            #[inline(always)]
            fn counts(values: &[Self]) -> Counts {
                let mut counts = Counts::default();
                // Sums as narrow as the values fill whole vectors, and this many fit them.
                for values in values.chunks(1 << 15) {
                    let (mut positive, mut negative): ($unsigned, $unsigned) = (0, 0);
                    for &value in values {
                        let bits = <$signed>::from_le_bytes(value);
                        let flipped = bits ^ <$signed>::MIN;
                        positive = positive.wrapping_add(<$unsigned>::from(bits > 0));
                        negative = negative.wrapping_add(<$unsigned>::from(flipped > 0));
                    }
                    let (positive, negative) = (u64::from(positive), u64::from(negative));
                    let zero = values.len() as u64 - positive - negative;
                    counts += Counts { negative, zero, positive };
                }
                counts
            }

            #[inline(always)]
            fn magnitude(self) -> u32 {
                (<$signed>::from_le_bytes(self) & <$signed>::MAX) as u32
            }

            #[inline(always)]
            fn trit(self, limit: u32) -> i8 {
                let bits = <$signed>::from_le_bytes(self);
                let sign = (bits >> (<$signed>::BITS - 1)) as i8 | 1;
                if bits & <$signed>::MAX > limit as $signed { sign } else { 0 }
            }
        }
    };
}
bits!(2, u16, i16);
bits!(4, u32, i32);

struct Search {
    float: Float,
    /// The width that fitted the row before, which is tried first. Runs do not depend on it.
    width: usize,
    scales: Vec<f32>,
}

impl Search {
    /// Adds a row to `band`, or returns its counts if `tally` needs no more.
    #[inline(always)]
    fn row<B: Bits>(
        &mut self,
        values: &[B],
        band: &mut Band,
        tally: Option<&mut Tally>,
    ) -> Result<Counts> {
        let width = self.find_scales(values, &mut band.blemishes)?;
        if tally.is_some_and(|tally| tally.needs_only_counts(width, &self.scales)) {
            return Ok(B::counts(values));
        }
        for (trit, value) in band.open_row().iter_mut().zip(values) {
            *trit = value.trit(0);
        }
        band.close_row(width, &self.scales).map(|()| Counts::default())
    }

    /// Returns the width of the groups that the scales are for.
    #[inline(always)]
    fn find_scales<B: Bits>(&mut self, values: &[B], blemishes: &mut Blemishes) -> Result<usize> {
        let columns = values.len();
        let shards =
            (1..=8).filter(|&n| columns.is_multiple_of(n) && (n == 1 || columns >= 16 * n));
        for width in
            [self.width].into_iter().chain(shards.map(|n| columns / n)).chain([128, 64, 32])
        {
            if self.fits(values, width) {
                self.width = width;
                return Ok(width);
            }
        }
        self.snap(values, blemishes).map(|()| SNAP_WIDTH)
    }

    #[inline(always)]
    fn fits<B: Bits>(&mut self, values: &[B], width: usize) -> bool {
        self.scales.clear();
        for group in values.chunks(width) {
            // A known length spares the commonest small group its loop.
            let magnitude = match group.as_array::<128>() {
                Some(group) => B::only_magnitude(group),
                None => B::only_magnitude(group),
            };
            match magnitude {
                Some(bits) if bits < self.float.infinity() => {
                    self.scales.push(self.float.value(bits))
                }
                _ => return false,
            }
        }
        true
    }

    #[cold]
    fn snap<B: Bits>(&mut self, values: &[B], blemishes: &mut Blemishes) -> Result<()> {
        if B::magnitudes(values).1 >= self.float.infinity() {
            return Err(non_finite());
        }
        self.scales.clear();
        for (index, group) in values.chunks(SNAP_WIDTH).enumerate() {
            let mut sorted: Vec<u32> =
                group.iter().map(|value| value.magnitude()).filter(|&m| m != 0).collect();
            sorted.sort_unstable();
            let commonest = sorted.chunk_by(|a, b| a == b).max_by_key(|equal| equal.len());
            let scale = commonest.map_or(0.0, |equal| self.float.value(equal[0]));
            let (min, max) = B::magnitudes(group);
            let min = self.float.value(min);
            let max = self.float.value(max);
            if min != max {
                let error = (max - scale).max(scale - min) / scale;
                if error > SNAP_TOLERANCE {
                    let first = index * SNAP_WIDTH;
                    return Err(Error::refused(
                        Code::NotTernary,
                        format!(
                            "not ternary: columns {first} to {} hold magnitudes from {min:e} to {max:e}",
                            first + group.len() - 1
                        ),
                        "export the model again, or pass --absmean if these are master weights",
                    ));
                }
                blemishes.merge(Blemishes { snapped_groups: 1, snap_error: error, zero_scales: 0 });
            }
            self.scales.push(scale);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Grid, Shape};

    fn recovered(columns: usize, values: &[f32]) -> Option<Tensor> {
        let mut bytes = Vec::new();
        Float::F16.encode(values, &mut bytes);
        let bytes = Extent::whole(bytes);
        let shape = Shape::of(&[values.len() / columns, columns]);
        let tensor = Tensor::dense("w", shape.unwrap(), Float::F16.encoding(), bytes.clone());
        try_recover(&tensor, &bytes, Evidence::Whole).unwrap()
    }

    fn pattern(count: usize, scale: impl Fn(usize) -> f32) -> Vec<f32> {
        (0..count).map(|i| [1.0, -0.0, -1.0, 0.0, 1.0][i % 5] * scale(i)).collect()
    }

    fn survey(tensor: &Tensor) -> Survey {
        Survey::of(tensor, &Progress::default()).unwrap()
    }

    #[test]
    fn each_published_grid_is_found_and_negative_zero_is_zero() {
        type GroupOf = fn(usize) -> usize;
        let scale_of: [(GroupOf, usize, usize); 5] = [
            (|_| 0, 10, 768),
            (|i| i / (5 * 768), 5, 768),
            (|i| i % 768 / 256, 10, 256),
            (|i| i / 768, 1, 768),
            (|i| i / 128, 1, 128),
        ];
        for (group, rows, columns) in scale_of {
            let values = pattern(10 * 768, |i| 0.5 + group(i) as f32 / 4.0);
            let tensor = recovered(768, &values).unwrap();
            assert_eq!(tensor.values().unwrap(), values);
            assert_eq!(survey(&tensor).grid, Grid { rows, columns });
            assert_eq!(survey(&tensor).counts.zero, 10 * 768 * 2 / 5);
        }
    }

    #[test]
    fn a_last_row_that_is_not_ternary_is_found_and_a_kept_survey_is_that_of_the_rows() {
        let mut values = pattern(300 * 256, |i| 0.5 + (i / 128 % 7) as f32 / 4.0);
        let tensor = recovered(256, &values).unwrap();
        let in_halves = Survey::of_rows(&tensor, [0..150, 150..300], &Progress::default());
        assert_eq!(survey(&tensor), in_halves.unwrap());
        for stray in [0.3, f32::NAN] {
            values[300 * 256 - 1] = stray;
            assert!(recovered(256, &values).is_none());
        }
    }

    #[test]
    fn an_empty_row_constrains_no_grid() {
        let values = pattern(3 * 100, |i| if i < 100 { 0.0 } else { 0.25 });
        assert_eq!(survey(&recovered(100, &values).unwrap()).grid, Grid { rows: 3, columns: 100 });
    }

    #[test]
    fn magnitudes_within_one_percent_snap_to_the_commonest_and_others_do_not() {
        let with_outlier = |outlier| pattern(256, |i| if i == 135 { outlier } else { 1.0 });
        let tensor = recovered(256, &with_outlier(1.0078125)).unwrap();
        assert_eq!(tensor.values().unwrap(), with_outlier(1.0));
        let Blemishes { snapped_groups, snap_error, .. } = survey(&tensor).blemishes;
        assert_eq!((snapped_groups, snap_error), (1, 0.0078125));
        assert!(recovered(256, &with_outlier(1.015625)).is_none());
    }

    #[test]
    fn close_scales_on_an_exact_grid_stay_apart() {
        let values = pattern(256, |i| 1.0 + (i / 128) as f32 / 1024.0);
        assert_eq!(recovered(256, &values).unwrap().values().unwrap(), values);
    }
}
