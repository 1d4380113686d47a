//! The one place where a lack of memory or threads ends the command: with exit code 3, and with its
//! unfinished outputs removed.
//!
//! Any allocation can fail, in a parser or a library as well as here. So nothing estimates what it
//! will need, and the process's allocator calls [`out_of_memory`]. The standard library panics where
//! it cannot start a thread, and a panic hook sends that the same way.

use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

pub use tritpack_kernels::Allocator;
use tritpack_ternary::Code;

use super::console::{self, FAULT};
use crate::Error;

/// For the `#[global_allocator]` of every program that runs the command.
pub const ALLOCATOR: Allocator = Allocator(out_of_memory);

/// Address space that is held back untouched, so that cleaning up has some.
static RESERVE: Mutex<Vec<u8>> = Mutex::new(Vec::new());
const RESERVE_BYTES: usize = 1 << 20;

/// How long a second thread that fails waits for the first to clean up.
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(2);

/// What goes to stdout and stderr, written while there is memory to write it.
type Report = [String; 2];
static NO_MEMORY: OnceLock<Report> = OnceLock::new();
static NO_THREADS: OnceLock<Report> = OnceLock::new();

/// Prepares for a lack of either. With `json`, it is reported on stdout too.
pub(super) fn prepare(json: bool) {
    let hint = "allow the process more, or pass a smaller --threads";
    for (report, code, resource) in
        [(&NO_MEMORY, Code::OutOfMemory, "memory"), (&NO_THREADS, Code::Threads, "a thread")]
    {
        let error = Error::fault(code, format!("the system refused {resource}"), hint);
        report.get_or_init(|| console::render_failure(&error, json));
    }
    // Stdout allocates its buffer when it is first used.
    drop(io::stdout());
    if let Ok(mut reserve) = RESERVE.lock() {
        reserve.reserve(RESERVE_BYTES);
    }

    // Without it, such an abort only stays one.
    let _ = ALLOCATOR.catch_aborts();
    let usual = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        // These are the C library's words for ENOMEM and EAGAIN.
        match panic.payload_as_str().unwrap_or_default() {
            message if message.contains("Cannot allocate memory") => end(&NO_MEMORY),
            message if message.contains("Resource temporarily unavailable") => end(&NO_THREADS),
            _ => usual(panic),
        }
    }));
}

fn out_of_memory() -> ! {
    end(&NO_MEMORY)
}

fn end(report: &OnceLock<Report>) -> ! {
    static IS_ENDING: AtomicBool = AtomicBool::new(false);
    if IS_ENDING.swap(true, SeqCst) {
        std::thread::sleep(CLEANUP_TIMEOUT);
    } else {
        let [stdout, stderr] = report
            .get()
            .map_or(["", "error: out of memory\n"], |report| report.each_ref().map(String::as_str));
        // With either closed there is no one left to tell.
        let _ = io::stderr().write_all(stderr.as_bytes());
        if !stdout.is_empty() {
            let _ = io::stdout().write_all(stdout.as_bytes());
        }
        if let Ok(mut reserve) = RESERVE.try_lock() {
            *reserve = Vec::new();
        }
        tritpack_packer::remove_live_staging();
    }
    // Other threads are still at work, so nothing of the process may be torn down first.
    signal_hook::low_level::exit(FAULT.into())
}
