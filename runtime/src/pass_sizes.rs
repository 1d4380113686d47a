//! How many tokens a pass may have, and how many it best has where ranks hand passes on.

use std::cmp::Ordering;

use serde::{Deserialize, Serialize};

/// What a back end, or those of all ranks together, makes of a pass.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct PassSizes {
    /// The most tokens that it may have.
    pub most_tokens: usize,
    /// Reading and unpacking the weights adds the time of about so many tokens.
    pub overhead_tokens: usize,
}

impl PassSizes {
    /// For a back end whose overhead is the usual part of its largest pass.
    pub fn up_to(most_tokens: usize) -> Self {
        const PART_FOR_OVERHEAD: usize = 64;
        Self { most_tokens, overhead_tokens: most_tokens.div_ceil(PART_FOR_OVERHEAD) }
    }

    /// What suits both.
    pub fn and(self, other: Self) -> Self {
        Self {
            most_tokens: self.most_tokens.min(other.most_tokens),
            // The back end with the smaller passes is the slower, and sets the pace.
            overhead_tokens: match self.most_tokens.cmp(&other.most_tokens) {
                Ordering::Less => self.overhead_tokens,
                Ordering::Equal => self.overhead_tokens.max(other.overhead_tokens),
                Ordering::Greater => other.overhead_tokens,
            },
        }
    }

    /// The best size for the passes over so many `tokens` of prompts, through `depth` ranks.
    ///
    /// Small passes each pay an overhead of `k` tokens. Large ones leave ranks idle while the first
    /// goes in and the last comes out. Passes of `n` take `(tokens / n + depth - 1) (n + k)` in all,
    /// which is least where `n² = tokens k / (depth - 1)`. Kernels have their best sizes at powers of
    /// two, from eight on.
    pub fn piece_length(self, tokens: usize, depth: usize) -> usize {
        const FEWEST_TOKENS: usize = 8;
        if depth == 1 {
            return self.most_tokens;
        }
        let best = (tokens.saturating_mul(self.overhead_tokens) / (depth - 1)).isqrt();
        self.most_tokens.min(1 << best.max(2 * self.overhead_tokens).max(FEWEST_TOKENS).ilog2())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_follow_the_overhead_of_the_slowest_back_end() {
        let (card, narrow) = (PassSizes::up_to(2048), PassSizes::up_to(256));
        let wide = PassSizes { overhead_tokens: 1, ..narrow };
        let pieces = [card, narrow, wide, card.and(wide), wide.and(card), wide.and(narrow)];
        assert_eq!(pieces.map(|sizes| sizes.piece_length(512, 2)), [128, 32, 16, 16, 16, 32]);
        assert_eq!([wide.piece_length(512, 1), wide.piece_length(3, 64)], [256, 8]);
    }
}
