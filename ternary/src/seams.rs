//! The places where a tensor's scale changes, and so the grids that can hold it.

use std::collections::BTreeMap;

/// Between two neighbouring runs a grid must draw a line. A group size fits if it draws one in
/// every such gap.
///
/// Of the gaps that end at one place only the narrowest matters, so seams take no more room than
/// one row, however many rows they sum up.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Seams {
    /// From where a run starts to the latest end of a run before it.
    gaps: BTreeMap<u32, u32>,
}

impl Seams {
    /// Notes that one scale reaches `last` and another starts at `first`.
    pub fn add(&mut self, last: u32, first: u32) {
        let latest = self.gaps.entry(first).or_insert(last);
        *latest = last.max(*latest);
    }

    /// Each gap as `(last, first)`.
    pub fn gaps(&self) -> impl Iterator<Item = (u32, u32)> {
        self.gaps.iter().map(|(&first, &last)| (last, first))
    }

    /// Whether groups of `size` each hold one scale.
    pub fn fit(&self, size: usize) -> bool {
        self.gaps().all(|(last, first)| last as usize / size < first as usize / size)
    }

    /// The largest group size that fits along `length` weights.
    ///
    /// Zeros leave slack around a seam, so that 129 may fit where the model was made with 128.
    /// Equal shards and multiples of 64 are therefore tried before all the rest.
    pub fn widest(&self, length: usize) -> usize {
        let bound = self.gaps.keys().next().map_or(length, |&first| first as usize);
        let natural = |size: &usize| length.is_multiple_of(*size) || size.is_multiple_of(64);
        let sizes = || (2..=bound).rev();
        let fitting = |size: &usize| self.fit(*size);
        let widest = sizes().filter(natural).find(fitting).unwrap_or(1);
        if widest >= 32 { widest } else { sizes().find(fitting).unwrap_or(1) }
    }
}

impl Extend<(u32, u32)> for Seams {
    fn extend<I: IntoIterator<Item = (u32, u32)>>(&mut self, gaps: I) {
        gaps.into_iter().for_each(|(last, first)| self.add(last, first));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seams(gaps: &[(u32, u32)]) -> Seams {
        let mut seams = Seams::default();
        seams.extend(gaps.iter().copied());
        seams
    }

    #[test]
    fn shards_of_896_fit_128_but_not_256() {
        let seams = seams(&[(895, 896), (890, 899)]);
        assert_eq!((seams.widest(1792), seams.fit(128), seams.fit(256)), (896, true, false));
    }

    #[test]
    fn slack_does_not_hide_a_natural_grid_and_odd_grids_are_still_found() {
        assert_eq!(seams(&[]).widest(200), 200);
        assert_eq!(seams(&[(126, 131)]).widest(200), 128);
        assert_eq!(seams(&[(36, 37), (73, 74)]).widest(100), 37);
    }
}
