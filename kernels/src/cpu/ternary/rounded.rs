//! A token's activations as int8, laid out to match a matrix's segments.

use tritpack_ternary::simd;

use super::{BLOCK, Segments, Widths};

/// The least that a group's largest magnitude is taken to be, as in BitNet's training code. It keeps
/// a group of zeros from dividing by zero.
const MIN_MAGNITUDE: f32 = 1e-5;

/// This is 1.5 x 2^23, where f32 values are one apart. Adding it rounds a small value to the nearest
/// integer, ties to even, and leaves that integer in the low bits of the sum.
const ROUNDER: f32 = 12_582_912.0;

/// What turns a segment's sum of codes into its share of the result.
#[derive(Clone, Copy)]
pub(crate) struct Correction {
    /// Codes are trits plus one, so the sum of the activations has to come off again.
    pub offset: i32,
    /// What one step of the int8 activations stands for.
    pub scale: f32,
}

/// One token's activations in blocks, with a correction for each segment.
#[derive(Default)]
pub(crate) struct Rounded {
    widths: Widths,
    pub(crate) blocks: Vec<[[i8; 4]; 8]>,
    pub(crate) corrections: Vec<Correction>,
}

impl Rounded {
    /// Whether these were laid out for a matrix that is cut into `segments`.
    pub(crate) fn matches(&self, segments: &Segments) -> bool {
        self.widths == segments.widths
    }

    /// Rounds as BitNet was trained to: the largest magnitude of a group becomes 127.
    pub(crate) fn round(&mut self, segments: &Segments, values: &[f32]) {
        let group = segments.widths.activation_group;
        let mut factor = 0.0;
        simd::dispatch(
            #[inline(always)]
            || {
                self.fill(
                    segments,
                    #[inline(always)]
                    |start, out| {
                        if start % group == 0 {
                            let group = &values[start..values.len().min(start + group)];
                            factor = 127.0 / largest_magnitude(group).max(MIN_MAGNITUDE);
                        }
                        for (out, &value) in out.iter_mut().zip(&values[start..]) {
                            *out = (value * factor + ROUNDER).to_bits() as i8;
                        }
                        // The factor is zero if a value was not finite. Int8 cannot show that,
                        // so the scale becomes NaN and carries it into the result.
                        if factor > 0.0 { 1.0 / factor } else { f32::NAN }
                    },
                );
            },
        );
    }

    /// Takes activations that are int8 already, with a scale of one.
    pub(crate) fn copy(&mut self, segments: &Segments, values: &[i8]) {
        self.fill(segments, |start, out| {
            out.copy_from_slice(&values[start..][..out.len()]);
            1.0
        });
    }

    /// Lays the activations out. `segment` is given each segment's first column, writes its
    /// activations, and returns their scale.
    #[inline(always)]
    fn fill(&mut self, segments: &Segments, mut segment: impl FnMut(usize, &mut [i8]) -> f32) {
        self.widths = segments.widths;
        self.blocks.resize(segments.blocks, [[0; 4]; 8]);
        self.corrections.clear();
        let all = self.blocks.as_flattened_mut().as_flattened_mut();
        for part in &segments.list {
            let padded = &mut all[part.blocks.start * BLOCK..part.blocks.end * BLOCK];
            let (out, padding) = padded.split_at_mut(part.columns.len());
            padding.fill(0);
            let scale = segment(part.columns.start, out);
            let offset = -out.iter().map(|&value| i32::from(value)).sum::<i32>();
            self.corrections.push(Correction { offset, scale });
        }
    }
}

/// The largest magnitude among `values`, or infinity if any is not finite.
#[inline(always)]
fn largest_magnitude(values: &[f32]) -> f32 {
    // Magnitudes are ordered as their bits are, with NaN above infinity.
    let bits = values.iter().fold(0, |max, value| value.abs().to_bits().max(max));
    f32::from_bits(bits.min(f32::INFINITY.to_bits()))
}
