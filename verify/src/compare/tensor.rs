//! Compares two tensors weight by weight, a band of rows at a time.

use std::ops::Range;

use bytemuck::cast_slice;
use half::{bf16, f16};
use tritpack_packer::SCALE_TOLERANCE;
use tritpack_ternary::{
    Band, Data, Encoding, Float, Progress, ReadAt, Result, Survey, Tensor, bands, simd,
};

use super::pairs::Pair;

fn is_near(exact: f32, rounded: f32) -> bool {
    (rounded / exact - 1.0).abs() <= SCALE_TOLERANCE || rounded == exact
}

/// Whose scales a format may have rounded to F16, which is the one change that a format may make.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ScaleRounding {
    /// The first tensor's, which was made from the second.
    InA,
    /// Either one's.
    InEither,
}

impl ScaleRounding {
    fn is_same(self, a: f32, b: f32) -> bool {
        let is_rounded =
            |from: f32, to: f32| to == f16::from_f32(from).to_f32() && is_near(from, to);
        a == b || is_rounded(b, a) || (self == Self::InEither && is_rounded(a, b))
    }
}

/// A weight that differs.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Example {
    pub row: usize,
    pub column: usize,
    pub a: f32,
    pub b: f32,
}

/// How the second tensor of a pair differs from the first.
#[derive(Clone, Debug, Default)]
pub(crate) struct Changes {
    /// Where both are ternary, the trits that differ, by their values in the two, each plus one.
    pub flips: [[u64; 3]; 3],
    /// The other weights that differ. Where both are ternary, they differ in their scale alone.
    pub changed: u64,
    /// The largest change of a scale, as a share of the first one.
    pub scale_change: f32,
    /// The first weight that differs.
    pub first: Option<Example>,
    /// Whether some row differs by more than storing it in its type can explain.
    pub is_beyond_type: bool,
}

impl Changes {
    /// Reads both tensors, and advances `progress` by the weights of one.
    pub fn between(pair: &Pair, rounding: ScaleRounding, progress: &Progress) -> Result<Self> {
        let shape = &pair.a.shape;
        let columns = shape.columns();
        let is_vector = shape.dimensions().len() == 1;
        let step = if is_vector { 1 } else { pair.row_step() };
        let mut changes = Self::default();
        if pair.row_step() == 1 && are_stored_alike(pair.a, &pair.b, progress)? {
            // Equal bytes may still be damaged.
            return Survey::of(pair.a, progress).map(|_| changes);
        }
        let mut bytes = [Vec::new(), Vec::new()];
        let mut both = [Band::new(columns), Band::new(columns)];
        let mut start = 0;
        for band in bands(0..shape.rows(), columns) {
            // A band ends with a whole head, whose rows may be in another order on each side.
            let rows = start..band.end / step * step;
            start = rows.end;
            if rows.is_empty() {
                continue;
            }
            if pair.a.is_ternary() && pair.b.is_ternary() && !is_vector {
                pair.a.read_band(rows.clone(), &mut both[0])?;
                pair.b.read_band(rows.clone(), &mut both[1])?;
                changes.add_trits(pair, rows.clone(), &both, rounding);
            } else if !have_equal_bytes(pair, rows.clone(), &mut bytes)? {
                changes.add_values(pair, rows.clone(), rounding)?;
            }
            progress.advance((rows.len() * columns) as u64)?;
        }
        Ok(changes)
    }

    /// The trits that differ.
    pub fn flipped(&self) -> u64 {
        self.flips.as_flattened().iter().sum()
    }

    fn add_trits(
        &mut self,
        pair: &Pair,
        rows: Range<usize>,
        both: &[Band; 2],
        rounding: ScaleRounding,
    ) {
        let [a, b] = both;
        for row in rows.clone() {
            let in_a = row - rows.start;
            let in_b = pair.row_in_b(row) - rows.start;
            let trits = (a.row(in_a), b.row(in_b));
            let before = self.flipped() + self.changed;
            if trits.0 != trits.1 {
                self.count_flips(trits.0, trits.1);
            }
            // Both lists of runs go from left to right, so one walk meets every overlap.
            let mut a_runs = a.runs(in_a);
            let mut b_runs = b.runs(in_b);
            if cast_slice::<_, u8>(a_runs) == cast_slice::<_, u8>(b_runs) {
                a_runs = &[];
            }
            while let ([first, a_rest @ ..], [second, b_rest @ ..]) = (a_runs, b_runs) {
                let shared = first.first.max(second.first) as usize
                    ..first.last.min(second.last) as usize + 1;
                if !shared.is_empty() && !rounding.is_same(first.scale, second.scale) {
                    let count = count_kept(&trits.0[shared.clone()], &trits.1[shared]);
                    if count > 0 {
                        self.changed += u64::from(count);
                        let change = (second.scale / first.scale - 1.0).abs();
                        self.scale_change = self.scale_change.max(change);
                    }
                }
                if first.last <= second.last { a_runs = a_rest } else { b_runs = b_rest }
            }
            if self.first.is_none() && self.flipped() + self.changed > before {
                let mut values = [vec![0.0; a.columns()], vec![0.0; a.columns()]];
                a.values(in_a, &mut values[0]);
                b.values(in_b, &mut values[1]);
                self.first =
                    unequal(row, &values[0], &values[1], |a, b| rounding.is_same(a, b)).next();
                self.is_beyond_type = true;
            }
        }
    }

    fn count_flips(&mut self, a: &[i8], b: &[i8]) {
        const FLIPS: [(i8, i8); 6] = [(-1, 0), (-1, 1), (0, -1), (0, 1), (1, -1), (1, 0)];
        simd::dispatch(
            #[inline(always)]
            || {
                for (from, to) in FLIPS {
                    let flips = count_pairs(a, b, |a, b| (a == from) & (b == to));
                    self.flips[(from + 1) as usize][(to + 1) as usize] += u64::from(flips);
                }
            },
        );
    }

    fn add_values(
        &mut self,
        pair: &Pair,
        rows: Range<usize>,
        rounding: ScaleRounding,
    ) -> Result<()> {
        let columns = pair.a.shape.columns();
        let mut a = vec![0.0; rows.len() * columns];
        let mut b = a.clone();
        pair.a.read_values(rows.clone(), &mut a)?;
        pair.b.read_values(rows.clone(), &mut b)?;
        let is_vector = pair.a.shape.dimensions().len() == 1;
        if is_vector {
            b = (0..columns).map(|place| b[pair.row_in_b(place)]).collect();
        }
        // Floats that spell out trits have their scale rounded like any other format's.
        let has_scales =
            pair.b.is_ternary() || (rounding == ScaleRounding::InEither && pair.a.is_ternary());
        let slack = if pair.is_computed { 2.0 * f32::EPSILON } else { 0.0 };
        let is_same = |a: f32, b: f32| {
            (a - b).abs() <= slack * a.abs() || (has_scales && rounding.is_same(a, b))
        };
        for (row, a) in rows.clone().zip(a.chunks(columns)) {
            let in_b = if is_vector { 0 } else { pair.row_in_b(row) - rows.start };
            let b = &b[in_b * columns..][..columns];
            let count = a.iter().zip(b).filter(|&(&a, &b)| !is_same(a, b)).count();
            if count > 0 {
                self.changed += count as u64;
                self.first = self.first.or_else(|| unequal(row, a, b, is_same).next());
                let is_explained = explains(pair.a, &pair.b, a, b)
                    || (rounding == ScaleRounding::InEither && explains(&pair.b, pair.a, b, a));
                self.is_beyond_type |= !is_explained;
            }
        }
        Ok(())
    }
}

/// The places at which two rows of trits pass `test`.
#[inline(always)]
fn count_pairs(a: &[i8], b: &[i8], test: impl Fn(i8, i8) -> bool) -> u32 {
    const LANES: usize = 64;
    let (a_whole, a_rest) = a.as_chunks::<LANES>();
    let (b_whole, b_rest) = b.as_chunks::<LANES>();
    let mut count = a_rest.iter().zip(b_rest).map(|(&a, &b)| u32::from(test(a, b))).sum();
    // Counters of a byte each fill a vector, and are emptied before they overflow.
    for (a, b) in a_whole.chunks(255).zip(b_whole.chunks(255)) {
        let mut counters = [0_u8; LANES];
        for (a, b) in a.iter().zip(b) {
            for lane in 0..LANES {
                counters[lane] = counters[lane].wrapping_add(test(a[lane], b[lane]).into());
            }
        }
        count += counters.iter().map(|&own| u32::from(own)).sum::<u32>();
    }
    count
}

/// The trits that are the same in both, and not zero.
fn count_kept(a: &[i8], b: &[i8]) -> u32 {
    simd::dispatch(
        #[inline(always)]
        || count_pairs(a, b, |a, b| (a != 0) & (a == b)),
    )
}

fn unequal<'a>(
    row: usize,
    a: &'a [f32],
    b: &'a [f32],
    is_same: impl Fn(f32, f32) -> bool + 'a,
) -> impl Iterator<Item = Example> + 'a {
    let all =
        a.iter().zip(b).enumerate().map(move |(column, (&a, &b))| Example { row, column, a, b });
    all.filter(move |example| !is_same(example.a, example.b))
}

/// Whether two ternary tensors have the same bytes in one format, which spares unpacking them.
fn are_stored_alike(a: &Tensor, b: &Tensor, progress: &Progress) -> Result<bool> {
    /// Two such pieces stay in the L2 cache.
    const PIECE: usize = 128 << 10;
    let (Data::Ternary(a), Data::Ternary(b)) = (&a.data, &b.data) else { return Ok(false) };
    let Some((a, b)) = a.stored().zip(b.stored()).filter(|(a, b)| a.0 == b.0) else {
        return Ok(false);
    };
    let mut piece = Vec::new();
    for (a, b) in a.1.into_iter().zip(b.1) {
        if a.size() != b.size() {
            return Ok(false);
        }
        for start in (0..a.size()).step_by(PIECE) {
            piece.resize((a.size() - start).min(PIECE as u64) as usize, 0);
            a.read_at(start, &mut piece)?;
            if b.with(start..start + piece.len() as u64, |other| Ok(other != piece))? {
                return Ok(false);
            }
            progress.advance(0)?;
        }
    }
    Ok(true)
}

/// Whether two dense tensors have the same bytes in the same order, which spares decoding them.
fn have_equal_bytes(pair: &Pair, rows: Range<usize>, [a, b]: &mut [Vec<u8>; 2]) -> Result<bool> {
    let encoding = pair.a.encoding().filter(|&own| Some(own) == pair.b.encoding());
    let Some(encoding) = encoding.filter(|_| pair.row_step() == 1) else { return Ok(false) };
    pair.a.read_bytes(rows.clone(), a)?;
    pair.b.read_bytes(rows, b)?;
    // Decoding names the tensor that has a value which is not finite.
    Ok(a == b && encoding.check_finite(a, pair.a.shape.columns()).is_ok())
}

/// Whether the type of the tensor `stored` explains why its row is not that of `exact`. A row that
/// is in a type of block already stays as it is.
fn explains(stored: &Tensor, exact: &Tensor, stored_row: &[f32], exact_row: &[f32]) -> bool {
    let may_change = |own: &Encoding| own.float().is_some() || exact.encoding() != Some(*own);
    let own = stored.encoding().filter(may_change);
    let keeps_scales = || exact_row.iter().zip(stored_row).all(|(&from, &to)| is_near(from, to));
    own.is_some_and(|own| {
        let spells_out_trits = exact.is_ternary() && own.float().is_some();
        is_within_error(own, stored_row, exact_row) && (!spells_out_trits || keeps_scales())
    })
}

/// Whether `stored` can be what a quantizer made of the row `exact` in `encoding`.
///
/// A block of `n`-bit codes spans its largest magnitude in
/// `2^(n-1)` steps, and rounding to those errs by 0.29 steps in the root mean square. Quantizers
/// also clip, space their levels unevenly and round their scales, so 0.75 steps are allowed.
fn is_within_error(encoding: Encoding, stored: &[f32], exact: &[f32]) -> bool {
    const ALLOWED_STEPS: f64 = 0.75;
    // A scale below F16's range is lost, and so is a block whose codes it would multiply.
    const LEAST_STEP: f64 = 64.0 * f16::MIN_POSITIVE_SUBNORMAL.to_f64_const();
    // With two or three bits, those steps would allow a row of zeros. No type loses this much.
    const LARGEST_LOST_SHARE: f64 = 0.6;
    if let Some(float) = encoding.float() {
        return is_rounded(float, stored, exact);
    }
    let code_bits = (8 * encoding.block_bytes / encoding.block).min(8) as i32;
    let allowed = |block: &[f32]| {
        let largest = block.iter().fold(0.0_f32, |largest, value| largest.max(value.abs()));
        let step = (f64::from(largest) * 2_f64.powi(1 - code_bits)).max(LEAST_STEP);
        (ALLOWED_STEPS * step).powi(2) * block.len() as f64
    };
    let square = |value: f32| f64::from(value).powi(2);
    let error: f64 = stored.iter().zip(exact).map(|(stored, exact)| square(stored - exact)).sum();
    let whole: f64 = exact.iter().copied().map(square).sum();
    let lost = LARGEST_LOST_SHARE * whole + LEAST_STEP.powi(2) * exact.len() as f64;
    error <= exact.chunks(encoding.block).map(allowed).sum::<f64>().min(lost)
}

/// Whether `stored` is the row `exact` in `float`. It may have come through a file of 16-bit floats.
fn is_rounded(float: Float, stored: &[f32], exact: &[f32]) -> bool {
    let round = |float: Float, value: f32| match float {
        Float::F32 => value,
        Float::F16 => f16::from_f32(value).to_f32(),
        Float::Bf16 => bf16::from_f32(value).to_f32(),
    };
    let came_through = |earlier: Float| {
        stored
            .iter()
            .zip(exact)
            .all(|(&stored, &exact)| stored == round(float, round(earlier, exact)))
    };
    [Float::F32, Float::F16, Float::Bf16].into_iter().any(came_through)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_scale_may_be_rounded_to_f16_only_within_a_hundredth() {
        let is_same = |exact: f32| ScaleRounding::InA.is_same(f16::from_f32(exact).to_f32(), exact);
        assert!([0.3, 1e-5, 6e-8].into_iter().all(is_same));
        assert!(![3.1e-8, 8e-8, 1e-6, 1e-9, 1e5].into_iter().any(is_same));
    }

    #[test]
    fn no_type_s_error_explains_a_row_of_zeros() {
        // One weight of the block is large, which makes the steps wide.
        let row: Vec<f32> = (0..256).map(|i| if i == 0 { 4.0 } else { 1.0 }).collect();
        let q2_k = Encoding::from_id(10).unwrap();
        assert!(!is_within_error(q2_k, &[0.0; 256], &row));
        assert!(is_within_error(q2_k, &row.iter().map(|w| w + 0.3).collect::<Vec<_>>(), &row));
    }

    #[test]
    fn a_float_may_have_come_through_f16_and_may_not_change_otherwise() {
        let exact = [2e-6, 0.25];
        let through_f16 = exact.map(|value| f16::from_f32(value).to_f32());
        assert!(is_rounded(Float::F32, &through_f16, &exact));
        assert!(!is_rounded(Float::F32, &[2e-6, 0.25_f32.next_up()], &exact));
    }
}
