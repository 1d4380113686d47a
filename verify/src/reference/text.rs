//! The tokens that the reference is given, and those among them that it computes.

/// A text, which may have gaps. Attention finds keys and values of zero at a skipped position, and
/// a delta-net passes over it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Text {
    pub tokens: Vec<u32>,
    /// Of each token, in rising order.
    pub positions: Vec<usize>,
    /// The indices of the tokens that get a row in each step, in rising order. If there are others,
    /// the witness must know what they give each mixer.
    pub computed: Vec<usize>,
}

impl Text {
    /// A text without gaps, of which every token is computed.
    pub fn whole(tokens: &[u32]) -> Self {
        let all: Vec<usize> = (0..tokens.len()).collect();
        Self { tokens: tokens.to_vec(), positions: all.clone(), computed: all }
    }

    /// The position after the last token.
    pub fn length(&self) -> usize {
        self.positions.last().map_or(0, |last| last + 1)
    }
}
