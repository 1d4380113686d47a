//! Work on many tensors, which threads and ranks divide among themselves.

use std::cmp::Reverse;

use rayon::prelude::*;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tritpack_runtime::Ranks;
use tritpack_ternary::{Progress, Result};

pub(super) struct Task<'a> {
    pub stage: &'a str,
    /// Ranks that name the same copy divide the work on it, and each copy is checked whole.
    pub copy: &'a str,
    pub ranks: &'a Ranks,
    pub progress: &'a Progress,
}

impl Task<'_> {
    /// Puts `check` to each item, and gives every rank all the findings in the items' order, each
    /// with the words that name the rank that made it.
    pub fn findings<T: Sync, F: Serialize + DeserializeOwned + Send>(
        &self,
        items: &[T],
        size: impl Fn(&T) -> u64,
        check: impl Fn(&T) -> Result<Option<F>> + Sync,
    ) -> Result<Vec<(F, String)>> {
        let copies = self.ranks.all(self.copy.to_owned())?;
        let sharers = |copies: &[String]| copies.iter().filter(|copy| *copy == self.copy).count();
        let place = sharers(&copies[..self.ranks.rank()]);
        // The largest start first, so that no thread is left alone with one at the end.
        let mut order: Vec<usize> = (0..items.len()).collect();
        order.sort_by_key(|&index| Reverse(size(&items[index])));
        let own: Vec<usize> = order.into_iter().skip(place).step_by(sharers(&copies)).collect();
        self.progress.begin(self.stage, own.iter().map(|&index| size(&items[index])).sum());
        let found = own.into_iter().par_bridge().filter_map(|index| {
            check(&items[index]).map(|finding| finding.map(|finding| (index, finding))).transpose()
        });
        let found: Vec<(usize, F)> = found.collect::<Result<_>>()?;

        let mut all = Vec::new();
        for (rank, found) in self.ranks.all(found)?.into_iter().enumerate() {
            let finder =
                if self.ranks.count() > 1 { format!(" (on rank {rank})") } else { "".into() };
            all.extend(found.into_iter().map(|(index, finding)| (index, finding, finder.clone())));
        }
        all.sort_by_key(|&(index, ..)| index);
        Ok(all.into_iter().map(|(_, finding, finder)| (finding, finder)).collect())
    }
}
