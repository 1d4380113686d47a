//! Observes each step of the reference, and supplies the next step's input.

use tritpack_runtime::Output;

use super::rows::{Estimate, ROUNDING, Rows};

/// The result of one step.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Place {
    pub layer: Option<usize>,
    pub output: Output,
    /// The step, in words.
    pub step: &'static str,
}

pub(crate) trait Witness {
    /// Whether estimates need their bounds.
    const IS_BOUNDED: bool;

    /// Gives the values that the next step is to take. A mixer takes a row for every token of the
    /// text, and other steps for the computed ones.
    fn settle(&mut self, place: Place, estimate: Estimate) -> Rows;

    /// Gives the `used` experts of each token, given its router's `scores`.
    fn choose(&mut self, layer: usize, scores: &Rows, used: usize) -> Vec<usize>;
}

/// The reference goes on from its own results, and so is a decoder.
pub(crate) struct Alone {
    /// Moves each result by a few roundings, as another order of summing would.
    pub jitter: Option<fastrand::Rng>,
}

impl Witness for Alone {
    const IS_BOUNDED: bool = false;

    fn settle(&mut self, _: Place, estimate: Estimate) -> Rows {
        const ROUNDINGS: f32 = 16.0;
        let mut rows = estimate.rows;
        if let Some(random) = &mut self.jitter {
            for value in &mut rows.values {
                *value += *value * ROUNDINGS * ROUNDING * (2.0 * random.f32() - 1.0);
            }
        }
        rows
    }

    fn choose(&mut self, _: usize, scores: &Rows, used: usize) -> Vec<usize> {
        let best = |scores: &[f32]| {
            let mut experts: Vec<usize> = (0..scores.len()).collect();
            experts.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
            experts.into_iter().take(used)
        };
        scores.iter().flat_map(best).collect()
    }
}
