//! The atomics, the threads and the way of waiting that the workers are built on.
//!
//! `tests/loom.rs` compiles `workers.rs` beside a module with the same names, taken from loom.

pub(super) use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, fence};
pub(super) use std::thread;
use std::time::{Duration, Instant};

/// How often a waiting thread spins before it starts to yield. This is meant to outlast the serial
/// work between two products, so that no system call delays the next one.
const SPINS: u32 = 1000;

/// How long a waiting thread yields before it gives up. This is meant to outlast the pause between
/// two tokens, so that workers stay awake while a text is generated and sleep once it has ended.
pub(super) const YIELD_TIMEOUT: Duration = Duration::from_millis(3);

/// Spins and then yields until `ready`, and says whether that came in time.
pub(super) fn wait_for(ready: impl Fn() -> bool) -> bool {
    for _ in 0..SPINS {
        if ready() {
            return true;
        }
        std::hint::spin_loop();
    }
    let start = Instant::now();
    while !ready() && start.elapsed() < YIELD_TIMEOUT {
        thread::yield_now();
    }
    ready()
}
