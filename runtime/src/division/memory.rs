//! How much memory a rank may take. Only Linux and CUDA tell, and elsewhere there is no limit.

use std::path::Path;

use tritpack_ternary::Result;

use crate::backend::Backend;
use crate::ranks::Ranks;
use crate::settings::Device;
use crate::system::number;

/// Of each limit, one part in so many is left for activations and for the rest of the process.
const HEADROOM_DIVISOR: u64 = 8;

/// Something that limits memory, by a name that is the same for all on a node who share it, and its
/// free bytes.
type Limit = (String, u64);

/// The bytes that this rank has for weights and caches. Ranks that share a limit get equal parts.
pub(super) fn own_share(ranks: &Ranks, device: Device, backend: &dyn Backend) -> Result<u64> {
    let limits: Vec<Limit> = match device {
        Device::Cpu => system().into_iter().chain(address_space()).chain(cgroups()).collect(),
        _ => backend.free_memory()?.map(card).into_iter().collect(),
    };
    let node = ranks.node();
    let all = ranks.all((node.clone(), limits.clone()))?;
    let neighbours = all.iter().filter(|other| other.0 == node).flat_map(|other| &other.1);
    let sharers = |name: &String| neighbours.clone().filter(|other| other.0 == *name).count();
    let shares = limits.iter().map(|(name, bytes)| bytes / sharers(name) as u64);
    Ok(shares.min().map_or(u64::MAX, |bytes| bytes - bytes / HEADROOM_DIVISOR))
}

/// A launcher may show each rank only its own card, which then has the number zero.
fn card((number, bytes): (usize, u64)) -> Limit {
    let visible = std::env::var("CUDA_VISIBLE_DEVICES").unwrap_or_default();
    (format!("card {number} of {visible}"), bytes)
}

fn system() -> Option<Limit> {
    Some(("system".into(), number("/proc/meminfo", "MemAvailable")? << 10))
}

/// That of `ulimit -v`.
fn address_space() -> Option<Limit> {
    let limit = number("/proc/self/limits", "Max address space")?;
    let used = number("/proc/self/status", "VmSize")? << 10;
    Some((format!("process {}", std::process::id()), limit.saturating_sub(used)))
}

/// Those of this process's control group and its ancestors, which Slurm and containers set.
fn cgroups() -> Vec<Limit> {
    let groups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let mut limits = Vec::new();
    for line in groups.lines() {
        let (root, file, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => ("/sys/fs/cgroup", "memory.max", group),
            [_, "memory", group] => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", group),
            _ => continue,
        };
        for group in Path::new(group).ancestors() {
            let path = format!("{root}{}/{file}", group.display());
            limits.extend(number(&path, "").map(|bytes| (path, bytes)));
        }
    }
    limits
}
