//! Who hears of each step that the reference takes, and says what it goes on from.

use tritpack_runtime::Output;

use super::rows::{Estimate, Rows};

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

    /// Gives the values that the next step is to take.
    fn settle(&mut self, place: Place, estimate: Estimate) -> Rows;

    /// Gives the `used` experts of each token, given its router's `scores`.
    fn choose(&mut self, layer: usize, scores: &Rows, used: usize) -> Vec<usize>;
}

/// Nobody: the reference goes on from its own results, and is a decoder.
pub(crate) struct Alone;

impl Witness for Alone {
    const IS_BOUNDED: bool = false;

    fn settle(&mut self, _: Place, estimate: Estimate) -> Rows {
        estimate.rows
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
