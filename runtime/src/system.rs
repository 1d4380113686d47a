//! What Linux tells of the machine and the process. Elsewhere there are no answers.

use std::path::Path;

/// The rest of the first line of a file that begins with `label`.
pub(crate) fn field(path: impl AsRef<Path>, label: &str) -> Option<String> {
    let text = std::fs::read_to_string(path).ok()?;
    let rest = text.lines().find_map(|line| line.strip_prefix(label))?;
    Some(rest.trim_start_matches([':', ' ', '\t']).trim_end().to_owned())
}

/// The number that such a field begins with.
pub(crate) fn number(path: impl AsRef<Path>, label: &str) -> Option<u64> {
    field(path, label)?.split_whitespace().next()?.parse().ok()
}

/// The CPU's model.
pub fn processor_name() -> Option<String> {
    field("/proc/cpuinfo", "model name")
}
