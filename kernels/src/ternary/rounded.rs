//! A token's activations as int8, laid out to match a matrix's segments.

use tritpack_ternary::simd;

use super::{BLOCK, Segments};

/// What turns a segment's sum of codes into its share of the result.
#[derive(Clone, Copy)]
pub(crate) struct Correction {
    /// Codes are trits plus one, so the sum of the activations has to come off again.
    pub offset: i32,
    pub scale: f32,
}

#[derive(Default)]
pub(crate) struct Rounded {
    widths: [usize; 3],
    pub(crate) blocks: Vec<[[i8; 4]; 8]>,
    pub(crate) corrections: Vec<Correction>,
}

impl Rounded {
    pub(crate) fn matches(&self, segments: &Segments) -> bool {
        self.widths == segments.widths
    }

    /// Rounds as BitNet was trained to: the largest magnitude of a group becomes 127.
    pub(crate) fn round(&mut self, segments: &Segments, values: &[f32]) {
        let (group, mut factor) = (segments.widths[2], 0.0);
        simd::dispatch(
            #[inline(always)]
            || {
                self.fill(
                    segments,
                    #[inline(always)]
                    |start, out| {
                        if start % group == 0 {
                            let group = &values[start..values.len().min(start + group)];
                            factor = 127.0 / largest_magnitude(group).max(1e-5);
                        }
                        for (out, &value) in out.iter_mut().zip(&values[start..]) {
                            // Adding 1.5 x 2^23 rounds ties to even, into the low bits.
                            *out = (value * factor + 12_582_912.0).to_bits() as i8;
                        }
                        // A NaN was the largest magnitude, and must not vanish in the rounding.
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

    /// `segment` writes the activations from a column on, and returns their scale.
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

/// Infinite if any value is not finite.
#[inline(always)]
fn largest_magnitude(values: &[f32]) -> f32 {
    let bits = values.iter().fold(0, |max, value| value.abs().to_bits().max(max));
    f32::from_bits(bits.min(f32::INFINITY.to_bits()))
}
