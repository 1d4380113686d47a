//! Facts about the machine and this process, from Linux's `/proc`. Other systems go without them.

/// The processor's name, and the number of threads in use.
pub(crate) fn hardware(threads: usize) -> String {
    let name = tritpack_runtime::processor_name().unwrap_or(std::env::consts::ARCH.into());
    format!("{name}, --threads {threads}")
}

/// The most memory that this process has had resident.
pub(crate) fn peak_memory_bytes() -> Option<u64> {
    peak_memory_of("self")
}

/// The same for the process with this `id`.
pub(crate) fn peak_memory_of(id: impl std::fmt::Display) -> Option<u64> {
    let status = std::fs::read_to_string(format!("/proc/{id}/status")).ok()?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
    let kibibytes: u64 = peak.trim().strip_suffix(" kB")?.parse().ok()?;
    Some(kibibytes << 10)
}
