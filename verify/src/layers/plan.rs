//! Which passes an engine is given, and which of their tokens are compared.
//!
//! A back end picks its kernels by the tokens in a pass:
//!
//! | Tokens | CPU | CUDA | wgpu |
//! |---|---|---|---|
//! | 1 | streamed weights | GEMV; attention split along the context | its own product and attention |
//! | 2 to 8 | streamed for 2, 4, 6 or 8 | GEMV for eight, or one by one up to 4 | tokens share a workgroup |
//! | 9 to 16 | eight at a time, or tiles | GEMM of 16, or experts one by one | several workgroups |
//! | 17 and more | the same; from 24 on, AVX2's tables of 32 | GEMMs of 32, 64 or 128 | from 24 on, GEMM; from 512 queries on, attention for many at once; from 65 on, a delta-net in pieces |

use std::ops::Range;

use crate::reference::Text;

/// Some neighbouring tokens that the engine takes together.
#[derive(Clone, Debug)]
pub(super) struct Pass {
    pub positions: Range<usize>,
    /// Every so many tokens are compared, counting back from the last.
    stride: usize,
}

/// How an engine is taken through one text.
#[derive(Clone, Debug, Default)]
pub(super) struct Plan {
    /// The tokens of another text, which the sequence holds before it is restarted for this one.
    pub earlier_tokens: usize,
    /// In rising order. The positions between two are skipped.
    pub passes: Vec<Pass>,
}

impl Plan {
    /// For every layer of a model. Its 16 compared tokens fill one panel of the reference. A GPU
    /// plans its kernels for the first single token, and uses that plan again for the others.
    pub fn short() -> Self {
        let passes = [(25, 3), (11, 6), (3, 2), (1, 1), (1, 1), (1, 1)];
        Self { earlier_tokens: 4, ..Self::default() }.then(&passes)
    }

    /// A new sequence with every size of pass, that goes past position 512 without a gap. Tokens
    /// cost less to compare early on, and a stride of 17 meets each place of a tile in turn.
    pub fn long() -> Self {
        let early = [33, 17, 12, 8, 4, 2, 1].map(|tokens| (tokens, 1));
        Self::default().then(&early).then(&[(256, 17), (177, 17), (4, 1), (1, 1), (1, 1)])
    }

    /// A sequence that held a longer text, and starts anew with a single token.
    pub fn restarted() -> Self {
        Self { earlier_tokens: 20, ..Self::default() }.then(&[(1, 1), (1, 1), (5, 1), (1, 1)])
    }

    /// Crosses each of the rising `boundaries` in a batch, and goes on with single tokens. The
    /// text starts at position zero, so that those tokens have distant ones to attend to, and a
    /// window has some to leave behind.
    pub fn across(boundaries: &[usize]) -> Self {
        const BEFORE: usize = 4;
        let mut plan = Self::default().then(&[(16, 16)]);
        for boundary in boundaries {
            let start = boundary.saturating_sub(BEFORE).max(plan.length());
            plan.passes.push(Pass { positions: start..start + 2 * BEFORE + 1, stride: 1 });
            plan = plan.then(&[(1, 1), (1, 1)]);
        }
        plan
    }

    /// Adds passes, each given by its tokens and its stride.
    fn then(mut self, passes: &[(usize, usize)]) -> Self {
        for &(tokens, stride) in passes {
            let start = self.length();
            self.passes.push(Pass { positions: start..start + tokens, stride });
        }
        self
    }

    /// The position after the last token.
    pub fn length(&self) -> usize {
        self.passes.last().map_or(0, |pass| pass.positions.end)
    }

    /// The same plan as far as `context` goes, in passes of at most `batch_size` tokens.
    pub fn within(self, context: usize, batch_size: usize) -> Self {
        let pieces = |Pass { positions, stride }| {
            let end = positions.end.min(context);
            let piece = move |start| Pass { positions: start..end.min(start + batch_size), stride };
            (positions.start..end).step_by(batch_size).map(piece)
        };
        Self {
            earlier_tokens: self.earlier_tokens.min(context).min(batch_size),
            passes: self.passes.into_iter().flat_map(pieces).collect(),
        }
    }

    /// The text, with `tokens` repeated as often as it takes.
    pub fn text(&self, tokens: &[u32]) -> Text {
        let mut text = Text::default();
        for pass in &self.passes {
            text.computed.extend(pass.compared().map(|row| text.positions.len() + row));
            text.positions.extend(pass.positions.clone());
        }
        text.tokens = tokens.iter().copied().cycle().take(text.positions.len()).collect();
        text
    }

    /// Says how the engine took the token at `position`.
    pub fn describe(&self, position: usize) -> String {
        let pass = self.passes.iter().find(|pass| pass.positions.contains(&position));
        let how = match pass.expect("each token is in a pass").positions.len() {
            1 => "alone".to_owned(),
            tokens => format!("in a batch of {tokens}"),
        };
        let reuse = if self.earlier_tokens > 0 { " of a restarted sequence" } else { "" };
        format!("at position {position}{reuse}, {how}")
    }
}

impl Pass {
    /// The rows of the pass that are compared, in rising order.
    pub fn compared(&self) -> impl Iterator<Item = usize> + use<> {
        let tokens = self.positions.len();
        ((tokens - 1) % self.stride..tokens).step_by(self.stride)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_short_plan_fills_one_panel_of_the_reference() {
        assert_eq!(Plan::short().text(&[0]).computed.len(), 16);
    }

    #[test]
    fn a_small_batch_size_or_context_cuts_a_plan_and_leaves_no_gap() {
        for (context, batch_size) in [(1, 1), (30, 7), (1000, 100)] {
            let plan = Plan::long().within(context, batch_size);
            assert!(plan.passes.iter().all(|pass| pass.positions.len() <= batch_size));
            let text = plan.text(&[0]);
            assert!(text.positions.iter().copied().eq(0..Plan::long().length().min(context)));
            assert_eq!(text.computed.last(), text.positions.last());
        }
    }

    #[test]
    fn boundaries_that_lie_close_together_are_all_crossed() {
        let text = Plan::across(&[1000, 1001, 1012, 5000]).text(&[0]);
        assert!(text.positions.is_sorted_by(|a, b| a < b));
        for position in [999, 1000, 1001, 1011, 1012, 4999, 5000] {
            assert!(text.computed.iter().any(|&own| text.positions[own] == position), "{position}");
        }
    }
}
