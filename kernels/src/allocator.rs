//! The system's allocator, with a handler for the allocation that fails. Stable Rust has no hook for
//! that, and aborts.
#![expect(unsafe_code, reason = "an allocator is an unsafe trait")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::io;

use signal_hook::consts::SIGABRT;

/// Allocates as [`System`] does, and calls its function, which must not unwind, where that fails.
pub struct Allocator(pub fn() -> !);

impl Allocator {
    /// Also calls its function where the C library aborts for want of memory, as glibc does if a new
    /// thread cannot register its destructors.
    pub fn catch_aborts(&self) -> io::Result<()> {
        let handler = self.0;
        let action = move || {
            if io::Error::last_os_error().kind() == io::ErrorKind::OutOfMemory {
                handler()
            }
        };
        // SAFETY: `abort` raises the signal on its own thread, just after an allocation has failed. So
        // the function runs where it would have run if that allocation had been ours.
        unsafe { signal_hook::low_level::register(SIGABRT, action) }.map(drop)
    }

    fn checked(&self, block: *mut u8) -> *mut u8 {
        if block.is_null() { self.0() } else { block }
    }
}

// SAFETY: every block comes from `System` and goes back to it, under the caller's own guarantees.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        self.checked(unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        self.checked(unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: as above.
        self.checked(unsafe { System.realloc(block, layout, size) })
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(block, layout) }
    }
}
