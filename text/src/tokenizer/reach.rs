//! The tokens that may occur in some words. No others play a part in encoding those.

use super::words::Word;

/// A bit for each run of one, two or three bytes, set if it occurs in some words.
pub(super) struct Reach(Vec<u64>);

impl Reach {
    const RUN: usize = 3;

    pub fn of<'a>(words: impl IntoIterator<Item = &'a Word>) -> Self {
        let mut bits = vec![0; (2 << (8 * Self::RUN)) / 64];
        for word in words {
            let Word::Text(text) = word else { continue };
            let runs = (1..=Self::RUN).flat_map(|length| text.as_bytes().windows(length));
            runs.map(Self::place).for_each(|place| bits[place / 64] |= 1 << (place % 64));
        }
        Self(bits)
    }

    /// The bytes of `run` as a number, behind a 1 that keeps runs of different lengths apart.
    fn place(run: &[u8]) -> usize {
        run.iter().fold(1, |place, &byte| (place << 8) | usize::from(byte))
    }

    /// True for every part of the words, and for few other tokens.
    pub fn may_hold(&self, token: &str) -> bool {
        let runs = token.as_bytes().windows(token.len().clamp(1, Self::RUN));
        runs.map(Self::place).all(|place| self.0[place / 64] & (1 << (place % 64)) != 0)
    }
}
