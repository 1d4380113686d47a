//! How many tokens each running job adds to the next pass.

use super::run::Run;

/// While any job generates, prompts get this part of a full batch, which is 32 tokens on a CPU.
/// Its tokens then come an eighth of a full pass apart, however long a prompt is.
const PART_FOR_PROMPTS: usize = 8;

/// The most tokens that are scored in one pass. With Llama 3's vocabulary their logits take 33 MB.
const SCORED_ROWS: usize = 64;

/// Tokens that some jobs divide among themselves.
struct Budget {
    tokens: usize,
    takers: usize,
}

impl Budget {
    /// The next taker's even share of what is left.
    fn share(&self) -> usize {
        self.tokens.div_ceil(self.takers)
    }

    fn spend(&mut self, tokens: usize) {
        self.tokens -= tokens;
        self.takers -= 1;
    }
}

/// A length for each of `runs`, which may be zero. Together they fit a batch of `batch_size`.
pub(super) fn lengths(runs: &[Run], batch_size: usize) -> Vec<usize> {
    let suspect = runs.iter().position(Run::is_suspect);
    let mut lengths = vec![0; runs.len()];
    let mut prompts = Vec::new();
    for (place, run) in runs.iter().enumerate() {
        match suspect {
            Some(suspect) if suspect != place => {}
            None if run.is_generating() && run.pending() == 1 => lengths[place] = 1,
            _ => prompts.push(place),
        }
    }
    let tokens = match lengths.iter().sum() {
        0 => batch_size,
        generating => (batch_size / PART_FOR_PROMPTS).min(batch_size - generating),
    };
    let mut all = Budget { tokens, takers: prompts.len() };
    let scoring = prompts.iter().filter(|&&place| runs[place].is_scoring()).count();
    let mut scored = Budget { tokens: SCORED_ROWS, takers: scoring };
    // The short ones go first, so that the long ones get what those leave of their shares.
    prompts.sort_by_key(|&place| runs[place].pending());
    for place in prompts {
        let mut length = runs[place].pending().min(all.share());
        if runs[place].is_scoring() {
            length = length.min(scored.share());
            scored.spend(length);
        }
        all.spend(length);
        lengths[place] = length;
    }
    lengths
}
