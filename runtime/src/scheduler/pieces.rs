//! How many tokens each running job adds to the next pass.

use std::collections::HashMap;

use super::run::Run;

/// While any job generates, prompts get this part of a full batch, which is 32 tokens on a CPU.
/// Its tokens then come an eighth of a full pass apart, however long a prompt is.
const PART_FOR_PROMPTS: usize = 8;

/// A length for each of `runs`, which may be zero. Together they fit a batch of `batch_size`, of which
/// prompts get at most `piece`. Each of `depth` passes in flight has its share of the generating runs.
pub(super) fn lengths(runs: &[Run], batch_size: usize, piece: usize, depth: usize) -> Vec<usize> {
    let suspect = runs.iter().position(Run::is_suspect);
    let mut places_left = runs.iter().filter(|run| run.is_generating()).count().div_ceil(depth);
    let mut lengths = vec![0; runs.len()];
    let mut prompts = Vec::new();
    // The tokens that each request's older prompts have ready.
    let mut ahead = HashMap::<u64, usize>::new();
    for (place, run) in runs.iter().enumerate().filter(|(_, run)| run.pending() > 0) {
        match suspect {
            Some(suspect) if suspect != place => {}
            None if run.is_generating() && run.pending() == 1 => {
                lengths[place] = places_left.min(1);
                places_left -= lengths[place];
            }
            _ => {
                // Prompts that ended together would leave nothing in flight, so they take turns.
                let ahead = ahead.entry(run.job.choice.request).or_default();
                if depth == 1 || *ahead < piece {
                    prompts.push(place);
                }
                *ahead += run.pending();
            }
        }
    }
    let mut left = match lengths.iter().sum() {
        0 => piece,
        generating => piece.min(batch_size / PART_FOR_PROMPTS).min(batch_size - generating),
    };
    // The short ones go first, so that the long ones get what those leave of their even shares.
    prompts.sort_by_key(|&place| runs[place].pending());
    for (served, &place) in prompts.iter().enumerate() {
        lengths[place] = runs[place].pending().min(left.div_ceil(prompts.len() - served));
        left -= lengths[place];
    }
    lengths
}
