//! How many of a node's cores are each rank's own.
//!
//! Launchers differ in what they tell a rank, so the ranks compare what the system tells them: the
//! cores that each may run on. A core counts in equal parts for all who may use it.

use serde::{Deserialize, Serialize};

/// Where a rank may run.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Placement {
    node: String,
    cores: Vec<usize>,
}

impl Placement {
    /// That of this process, which runs on `node`.
    pub fn here(node: String) -> Self {
        let list = crate::system::field("/proc/self/status", "Cpus_allowed_list");
        // Only Linux has that file. Elsewhere, all ranks of a node count as having the same cores.
        let cores = list.as_deref().and_then(parse_list).unwrap_or_else(|| vec![0]);
        Self { node, cores }
    }

    /// The part of its cores that falls to this rank, from 0 to 1. It is one of `all`.
    pub fn share_among(&self, all: &[Self]) -> f64 {
        let neighbours: Vec<&Self> = all.iter().filter(|other| other.node == self.node).collect();
        let users = |core| neighbours.iter().filter(|other| other.cores.contains(core)).count();
        let own: f64 = self.cores.iter().map(|core| 1.0 / users(core) as f64).sum();
        own / self.cores.len() as f64
    }
}

/// Reads a list such as `0-3,8`.
fn parse_list(list: &str) -> Option<Vec<usize>> {
    let mut cores = Vec::new();
    for range in list.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        cores.extend(first.parse::<usize>().ok()?..=last.parse().ok()?);
    }
    Some(cores)
}

/// The whole cores in a `share` of `cores`, and at least one.
pub(super) fn whole(share: f64, cores: usize) -> usize {
    // Three thirds may add up to a hair less than one.
    const ROUNDING: f64 = 1e-6;
    ((share * cores as f64 + ROUNDING) as usize).max(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn threads(ranks: &[(&str, &str)]) -> Vec<usize> {
        let place = |&(node, list): &(&str, &str)| Placement {
            node: node.into(),
            cores: parse_list(list).unwrap(),
        };
        let all: Vec<Placement> = ranks.iter().map(place).collect();
        all.iter().map(|rank| whole(rank.share_among(&all), rank.cores.len())).collect()
    }

    #[test]
    fn bound_ranks_keep_their_cores_and_unbound_ones_share_their_node_s() {
        assert_eq!(threads(&[("a", "0-7"), ("a", "8-11,24-27")]), [8, 8]);
        assert_eq!(threads(&[("a", "0-47"); 3]), [16; 3]);
        assert_eq!(threads(&[("a", "0-15"), ("b", "0-15"), ("b", "0-15")]), [16, 8, 8]);
        // Two ranks are bound to one socket, and a third has the other.
        assert_eq!(threads(&[("a", "0-7"), ("a", "0-7"), ("a", "8-15")]), [4, 4, 8]);
        assert_eq!(threads(&[("a", "5"); 4]), [1; 4]);
    }
}
