//! One pass over a ternary tensor that keeps only counts and a summary of its scales.
//!
//! After the first few rows, most add nothing to that summary: their scales are in the known range,
//! and change only at known places. Readers count the trits of such rows without unpacking them.

use std::ops::{AddAssign, Range, RangeInclusive};

use half::{bf16, f16};
use serde::Serialize;

use crate::{
    Band, Blemishes, Data, Float, Progress, Result, Run, Seams, Shape, Tensor, TritRows, bands,
    simd,
};

/// How many weights there are of each sign.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// Weights below zero.
    pub negative: u64,
    /// Weights equal to zero.
    pub zero: u64,
    /// Weights above zero.
    pub positive: u64,
}

impl Counts {
    /// Counts `trits`.
    pub fn of(trits: &[i8]) -> Self {
        // Bit 0 of a trit is set unless it is zero, and bit 1 if it is negative. Words of eight are
        // summed as eight byte-wide counters, which are emptied before they can overflow. Unlike
        // arrays of counters, such plain sums stay in vector registers.
        const LOW_BITS: u64 = 0x0101_0101_0101_0101;
        let (whole, rest) = bytemuck::cast_slice::<_, u8>(trits).as_chunks::<8>();
        let mut last = [0; 8];
        last[..rest.len()].copy_from_slice(rest);
        let mut present = 0;
        let mut negative = 0;
        simd::dispatch(
            #[inline(always)]
            || {
                for words in whole.chunks(224).chain([&[last][..]]) {
                    let mut odd = 0_u64;
                    let mut below = 0_u64;
                    for word in words.iter().map(|&bytes| u64::from_le_bytes(bytes)) {
                        odd = odd.wrapping_add(word & LOW_BITS);
                        below = below.wrapping_add(word >> 1 & LOW_BITS);
                    }
                    present += odd.to_le_bytes().map(u64::from).iter().sum::<u64>();
                    negative += below.to_le_bytes().map(u64::from).iter().sum::<u64>();
                }
            },
        );
        Self { negative, zero: trits.len() as u64 - present, positive: present - negative }
    }

    /// The `total` trits in `words` of two-bit codes, each a trit plus one, unless a code is 3. Bits
    /// that hold no code must be clear. It is for inlining into [`simd::dispatch`].
    #[inline(always)]
    pub fn of_codes(words: impl Iterator<Item = u64>, total: u64) -> Option<Self> {
        const LOW_BITS: u64 = u64::MAX / 3;
        let (zero, positive, both_bits) = words.fold((0, 0, 0), |(zero, positive, both), codes| {
            (
                zero + u64::from((codes & LOW_BITS).count_ones()),
                positive + u64::from((codes & !LOW_BITS).count_ones()),
                both | codes & codes >> 1,
            )
        });
        (both_bits & LOW_BITS == 0).then(|| Self {
            negative: total - zero - positive,
            zero,
            positive,
        })
    }

    /// The same for bytes that hold four such codes each.
    pub fn of_code_bytes(bytes: &[u8]) -> Option<Self> {
        let (words, rest) = bytes.as_chunks();
        simd::dispatch(
            #[inline(always)]
            || {
                let words = words.iter().map(|&word| u64::from_le_bytes(word));
                let words = words.chain(rest.iter().map(|&byte| byte.into()));
                Self::of_codes(words, 4 * bytes.len() as u64)
            },
        )
    }

    /// All weights.
    pub fn total(self) -> u64 {
        self.zero + self.non_zero()
    }

    /// The weights that are not zero.
    pub fn non_zero(self) -> u64 {
        self.negative + self.positive
    }
}

impl AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        self.negative += other.negative;
        self.zero += other.zero;
        self.positive += other.positive;
    }
}

/// The weights that share a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Grid {
    /// The height of a group.
    pub rows: usize,
    /// The width of a group.
    pub columns: usize,
}

impl Grid {
    /// A group of a tensor of `shape`, in words that follow "a scale per".
    pub fn describe(self, shape: &Shape) -> String {
        match (self.rows, self.columns == shape.columns()) {
            (rows, true) if rows == shape.rows() => "tensor".into(),
            (1, true) => "row".into(),
            (rows, true) if rows == shape.matrix_rows() => "expert".into(),
            (1, false) => format!("{} weights", self.columns),
            _ => "shard".into(),
        }
    }
}

/// The range of a tensor's scales, and what narrower types would do to them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Scales {
    /// The smallest, or infinity if all weights are zero.
    pub min: f32,
    /// The largest, or 0 if all weights are zero.
    pub max: f32,
    /// The largest relative error of rounding one to F16: 1 on underflow, infinite on overflow.
    pub f16_error: f32,
    exact_in_bf16: bool,
}

/// Below 2^-14 F16 loses bits; above 65504 it ends.
const NORMAL_IN_F16: RangeInclusive<f32> = 6.2e-5..=65504.0;

impl Scales {
    const NONE: Self = Self { min: f32::INFINITY, max: 0.0, f16_error: 0.0, exact_in_bf16: true };

    #[inline]
    fn add(&mut self, scale: f32) {
        if scale == self.max {
            return;
        }
        let plainly_exact = scale.to_bits() & 0x1fff == 0 && NORMAL_IN_F16.contains(&scale);
        if !plainly_exact {
            let error = (f16::from_f32(scale).to_f32() - scale).abs() / scale;
            self.f16_error = self.f16_error.max(error);
        }
        self.exact_in_bf16 &= bf16::from_bits((scale.to_bits() >> 16) as u16).to_f32() == scale;
        self.min = self.min.min(scale);
        self.max = self.max.max(scale);
    }

    /// Whether adding `scales` is sure to change nothing. They are then above zero and finite.
    #[inline(always)]
    fn include(&self, scales: &[f32]) -> bool {
        let least = self.min.max(*NORMAL_IN_F16.start());
        let most = self.max.min(*NORMAL_IN_F16.end());
        let spare_bits = if self.exact_in_bf16 { 0xffff } else { 0 };
        scales.iter().fold(true, |all, &scale| {
            let bits = scale.to_bits();
            // F16 drops 13 bits. Which way a tie goes does not change its error.
            let error = (f32::from_bits(bits.wrapping_add(0x1000) & !0x1fff) - scale).abs() / scale;
            let is_in_range = (scale >= least) & (scale <= most);
            all & is_in_range & (error <= self.f16_error) & (bits & spare_bits == 0)
        })
    }

    /// Whether the whole tensor has at most one scale.
    pub fn is_uniform(&self) -> bool {
        self.min >= self.max
    }

    /// Whether `float` holds every scale exactly.
    pub fn fit(&self, float: Float) -> bool {
        match float {
            Float::F16 => self.f16_error == 0.0,
            Float::Bf16 => self.exact_in_bf16,
            Float::F32 => true,
        }
    }

    /// The first of F16, BF16 and F32 that holds every scale exactly.
    pub fn narrowest(&self) -> Float {
        [Float::F16, Float::Bf16].into_iter().find(|&float| self.fit(float)).unwrap_or(Float::F32)
    }
}

/// All that planning, auditing and loading need to know about a ternary tensor in advance.
#[derive(Clone, Debug, PartialEq)]
pub struct Survey {
    /// The trits.
    pub counts: Counts,
    /// Where the scale changes along rows.
    pub seams: Seams,
    /// The coarsest grid found that holds the scales.
    pub grid: Grid,
    /// The scales.
    pub scales: Scales,
    /// What the reader overlooked.
    pub blemishes: Blemishes,
}

impl Survey {
    /// Surveys all of a ternary tensor.
    pub fn of(tensor: &Tensor, progress: &Progress) -> Result<Self> {
        Self::of_rows(tensor, std::iter::once(0..tensor.shape.rows()), progress)
    }

    /// Surveys some rows of a ternary tensor, as if they were all of it.
    pub fn of_rows(
        tensor: &Tensor,
        rows: impl IntoIterator<Item = Range<usize>>,
        progress: &Progress,
    ) -> Result<Self> {
        let Data::Ternary(source) = &tensor.data else { unreachable!("{} is dense", tensor.name) };
        let mut tally = Tally::new(tensor.shape.columns(), progress);
        for rows in rows {
            if let Some(known) = source.survey().filter(|_| rows.len() == tensor.shape.rows()) {
                return progress.advance(tensor.shape.weights()).map(|()| known.clone());
            }
            source.tally(rows, &mut tally).map_err(|e| e.in_tensor(&tensor.name))?;
        }
        Ok(tally.finish())
    }
}

/// Rows with more runs than this are taken to have scales of their own, which bounds the memory.
const MAX_SHARDS: usize = 8;

/// A survey in the making. It takes rows from top to bottom.
pub struct Tally<'a> {
    progress: &'a Progress,
    columns: usize,
    rows: usize,
    counts: Counts,
    scales: Scales,
    blemishes: Blemishes,
    /// By the column where a run starts, one past the latest end of the run before it.
    previous_ends: Vec<u32>,
    /// Each run with its row, while rows may yet turn out to share scales.
    runs: Option<Vec<(u32, Run)>>,
    /// A width of groups, and for each group after the first, whether a run has started in its
    /// first column right behind another. The width is zero when this is out of date.
    exact_seams: (usize, Vec<bool>),
    band: Band,
}

impl<'a> Tally<'a> {
    fn new(columns: usize, progress: &'a Progress) -> Self {
        Self {
            progress,
            columns,
            rows: 0,
            counts: Counts::default(),
            scales: Scales::NONE,
            blemishes: Blemishes::default(),
            previous_ends: vec![0; columns],
            runs: Some(Vec::new()),
            exact_seams: (0, Vec::new()),
            band: Band::new(columns),
        }
    }

    /// The length of a row.
    pub fn columns(&self) -> usize {
        self.columns
    }

    /// Adds `rows` of `source` by unpacking them.
    pub fn add_unpacked(
        &mut self,
        source: &(impl TritRows + ?Sized),
        rows: Range<usize>,
    ) -> Result<()> {
        let mut band = std::mem::take(&mut self.band);
        for rows in bands(rows, self.columns) {
            band.clear();
            source.read(rows, &mut band)?;
            self.add_band(&band)?;
        }
        self.band = band;
        Ok(())
    }

    /// Adds rows that are unpacked already.
    pub fn add_band(&mut self, band: &Band) -> Result<()> {
        self.blemishes.merge(band.blemishes);
        (0..band.rows()).for_each(|row| self.add_runs(band.runs(row)));
        self.add_counts(Counts::of(band.trits()))
    }

    /// Adds `rows` of `source`, which have one of `scales` for each `width` columns, row after row.
    ///
    /// Those that need only their counts go to `count`, numbered from the first of `rows`. It gives
    /// `None` if they hold something that only unpacking can correct or report.
    pub fn add_grouped(
        &mut self,
        source: &impl TritRows,
        rows: Range<usize>,
        (width, scales): (usize, &[f32]),
        mut count: impl FnMut(Range<usize>) -> Option<Counts>,
    ) -> Result<()> {
        /// The fewest rows that are unpacked at a time, since each time costs a read.
        const FEWEST: usize = 8;
        let per_row = self.columns.div_ceil(width);
        let mut first = 0;
        let mut unpacked = FEWEST;
        while first < rows.len() {
            let later = scales[first * per_row..].chunks(per_row);
            let end = first + later.take_while(|row| self.needs_only_counts(width, row)).count();
            if let Some(counts) = (end > first).then(|| count(first..end)).flatten() {
                self.add_counts(counts)?;
                (first, unpacked) = (end, FEWEST);
            } else {
                let end = rows.len().min(end.max(first + unpacked));
                self.add_unpacked(source, rows.start + first..rows.start + end)?;
                (first, unpacked) = (end, 2 * unpacked);
            }
        }
        Ok(())
    }

    /// Whether a row with one of `scales` for each `width` columns can add nothing but its counts,
    /// whatever its trits are.
    pub fn needs_only_counts(&mut self, width: usize, scales: &[f32]) -> bool {
        if self.runs.is_some() {
            return false;
        }
        let (known_width, is_exact) = &mut self.exact_seams;
        if *known_width != width {
            let starts = (width..self.columns).step_by(width);
            is_exact.clear();
            is_exact.extend(starts.map(|start| self.previous_ends[start] as usize == start));
            *known_width = width;
        }
        simd::dispatch(
            #[inline(always)]
            || {
                // A gap around an exact seam rules out no grid that the seam itself allows.
                let seams = scales.iter().zip(&scales[1..]).zip(&*is_exact);
                let are_known = seams.fold(true, |all, ((a, b), &exact)| all & (exact | (a == b)));
                are_known && self.scales.include(scales)
            },
        )
    }

    /// Adds the trits of rows whose runs go to [`Self::add_runs`], or are not needed.
    pub fn add_counts(&mut self, counts: Counts) -> Result<()> {
        self.counts += counts;
        self.progress.advance(counts.total())
    }

    /// Adds the runs of the next row, which are those that a [`Band`] would have.
    #[inline]
    pub fn add_runs(&mut self, runs: &[Run]) {
        runs.iter().for_each(|run| self.scales.add(run.scale));
        for pair in runs.windows(2) {
            let end = &mut self.previous_ends[pair[1].first as usize];
            *end = (pair[0].last + 1).max(*end);
        }
        self.exact_seams.0 = 0;
        match &mut self.runs {
            Some(kept) if runs.len() <= MAX_SHARDS && !(self.rows == 1 && differ(kept, runs)) => {
                kept.extend(runs.iter().map(|&run| (self.rows as u32, run)));
            }
            _ => self.runs = None,
        }
        self.rows += 1;
    }

    fn finish(self) -> Survey {
        // A gap that holds another says nothing more, and only some ways of reading see it.
        let mut seams = Seams::default();
        let mut latest = 0;
        for (&end, first) in self.previous_ends.iter().zip(0..) {
            if end > latest {
                seams.add(end - 1, first);
                latest = end;
            }
        }
        let columns = seams.widest(self.columns);
        let grid = Grid { rows: self.group_rows(columns), columns };
        Survey { counts: self.counts, seams, grid, scales: self.scales, blemishes: self.blemishes }
    }

    /// The same search as along rows, down each column of groups.
    fn group_rows(&self, width: usize) -> usize {
        let Some(runs) = &self.runs else { return 1 };
        if self.scales.is_uniform() {
            return self.rows.max(1);
        }
        let mut seams = Seams::default();
        let mut above: Vec<Option<(u32, f32)>> = vec![None; self.columns.div_ceil(width)];
        for &(row, run) in runs {
            for above in &mut above[run.first as usize / width..=run.last as usize / width] {
                match above.replace((row, run.scale)) {
                    // No group of two or more rows can part rows 0 and 1.
                    Some((_, scale)) if scale != run.scale && row == 1 => return 1,
                    Some((last, scale)) if scale != run.scale => seams.add(last, row),
                    _ => {}
                }
            }
        }
        seams.widest(self.rows.max(1))
    }
}

/// Whether the first two rows have different scales in some column, so that no group has two rows.
fn differ(first: &[(u32, Run)], second: &[Run]) -> bool {
    let clash = |a: &Run, b: &Run| a.scale != b.scale && a.first <= b.last && b.first <= a.last;
    first.iter().any(|(_, a)| second.iter().any(|b| clash(a, b)))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    use super::*;

    /// Rows with the scales that they were made with, and the number that were only counted.
    struct Grouped(Band, (usize, Vec<f32>), Arc<AtomicUsize>);

    impl TritRows for Grouped {
        fn read(&self, rows: Range<usize>, band: &mut Band) -> Result<()> {
            self.0.read(rows, band)
        }

        fn tally(&self, rows: Range<usize>, tally: &mut Tally) -> Result<()> {
            let Self(band, (width, scales), counted) = self;
            tally.add_grouped(self, rows, (*width, scales), |rows| {
                counted.fetch_add(rows.len(), Relaxed);
                Some(Counts::of(
                    &band.trits()[rows.start * band.columns()..rows.end * band.columns()],
                ))
            })
        }
    }

    #[test]
    fn rows_that_are_only_counted_give_the_survey_that_unpacking_does() {
        const ROWS: usize = 200;
        const ODD_SCALES: [f32; 8] = [0.0, -1.0, 1e-7, 1e-4, 7e4, 1.001, 1.0 + 1.0 / 1024.0, 9.0];
        let mut random = fastrand::Rng::with_seed(0);
        let counted = Arc::new(AtomicUsize::new(0));
        for _ in 0..150 {
            let (columns, width) = (random.usize(20..120), random.usize(2..24));
            let (zeros, repeats) = (random.f64(), random.usize(1..4));
            let mut band = Band::new(columns);
            let mut scales: Vec<f32> = Vec::new();
            for _ in 0..ROWS {
                let mut group = 0;
                let scale = |random: &mut fastrand::Rng| {
                    scales.push(match random.u16(..500) {
                        0 => random.choice(ODD_SCALES).unwrap(),
                        _ if group % repeats > 0 => scales[scales.len() - 1],
                        _ => f32::from(random.u8(1..6)),
                    });
                    group += 1;
                    scales[scales.len() - 1]
                };
                band.push_random(&mut random, zeros, width, scale).unwrap();
            }
            let shape = Shape::of(&[ROWS, columns]).unwrap();
            let unpacked = Tensor::from_trits("w", shape.clone(), band.clone());
            let grouped =
                Tensor::from_trits("w", shape, Grouped(band, (width, scales), counted.clone()));
            let survey = |tensor| Survey::of(tensor, &Progress::default()).unwrap();
            assert_eq!(survey(&grouped), survey(&unpacked));
        }
        assert!(counted.load(Relaxed) > 150 * ROWS / 4, "{counted:?}");
    }
}
