//! The pool's own `workers.rs`, under loom.
//!
//! Loom runs a test once for each way that its threads can interleave and each value that the
//! memory model lets a load return. It fails on a data race, a deadlock or a wait that never ends.
//! Such a failure can abort the process, and then only `--nocapture` shows what loom found.
//!
//! ```sh
//! cargo test --workspace --features tritpack-kernels/loom --test loom
//! ```
#![allow(unsafe_code)]

#[path = "../src/cpu/pool/workers.rs"]
mod workers;

/// Takes the place of `src/cpu/pool/sync.rs`.
mod sync {
    pub use loom::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, fence};
    pub use loom::thread;

    /// Loom has no clock, and one turn of a spin loop is as good as a thousand. It tries both the
    /// wait that succeeds and the wait that gives up.
    pub fn wait_for(ready: impl Fn() -> bool) -> bool {
        let is_ready = ready();
        if !is_ready {
            thread::yield_now();
        }
        is_ready
    }
}

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::Relaxed;

use loom::cell::UnsafeCell;
use sync::{AtomicBool, thread};
use workers::Workers;

/// Runs `test` in every schedule that interrupts a running thread at most `preemptions` times.
/// Each one more multiplies the number of schedules, so tests with more threads allow fewer.
/// `LOOM_MAX_PREEMPTIONS` overrides the number.
fn explore(preemptions: usize, test: fn()) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound.get_or_insert(preemptions);
    model.check(test);
}

/// Plain memory. Loom fails a test in which two threads use it with no ordering between them.
#[derive(Default)]
struct Counter(UnsafeCell<usize>);

// SAFETY: loom runs one thread at a time, and panics before an access that would be a race.
unsafe impl Sync for Counter {}

impl Counter {
    /// Adds one, and returns the count from before.
    fn bump(&self) -> usize {
        // SAFETY: the pointer is valid, and loom has checked that this access is the only one.
        self.0.with_mut(|count| unsafe { count.replace(*count + 1) })
    }
}

/// In each round the caller bumps every counter, and then a task for each does.
fn run_rounds(workers: usize, tasks: usize, rounds: usize) {
    let mut pool = Workers::start(workers).unwrap();
    assert_eq!(pool.threads(), workers + 1);
    let counters: Vec<Counter> = (0..tasks).map(|_| Counter::default()).collect();
    for round in 0..rounds {
        counters.iter().for_each(|counter| assert_eq!(counter.bump(), 2 * round));
        pool.run(tasks, |task| assert_eq!(counters[task].bump(), 2 * round + 1));
    }
    counters.iter().for_each(|counter| assert_eq!(counter.bump(), 2 * rounds));
}

#[test]
fn each_task_runs_once_and_its_writes_are_ordered_with_the_callers_over_two_runs() {
    explore(3, || run_rounds(1, 2, 2));
}

#[test]
fn two_workers_never_claim_the_same_task() {
    explore(1, || run_rounds(2, 3, 1));
}

/// The caller would otherwise hide a lost wake-up by doing every task itself.
#[test]
fn a_worker_that_is_falling_asleep_is_woken_by_an_offer() {
    explore(4, || {
        let mut pool = Workers::start(1).unwrap();
        let second_has_run = AtomicBool::new(false);
        pool.run(2, |task| {
            if task == 1 {
                second_has_run.store(true, Relaxed);
            }
            while !second_has_run.load(Relaxed) {
                thread::yield_now();
            }
        });
    });
}

#[test]
fn a_panic_reaches_the_caller_after_the_other_tasks_and_spares_the_next_run() {
    explore(2, || {
        let mut pool = Workers::start(1).unwrap();
        let counter = Counter::default();
        let task = |task| match task {
            0 => _ = counter.bump(),
            _ => resume_unwind(Box::new("on purpose")),
        };
        assert!(catch_unwind(AssertUnwindSafe(|| pool.run(2, task))).is_err());
        assert_eq!(counter.bump(), 1);
        pool.run(2, |_| ());
    });
}

#[test]
fn dropping_the_pool_ends_its_workers_awake_or_asleep() {
    explore(4, || drop(Workers::start(2).unwrap()));
}
