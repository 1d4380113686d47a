//! How the caller hands numbered tasks to the workers, and learns that they are finished.
//!
//! All of the pool's synchronization is here, and `tests/loom.rs` checks it. It makes three promises:
//!
//! 1. A task sees all that the caller wrote before the run. The caller offers tasks with a release
//!    store to `unclaimed`, and a thread claims one with an acquire.
//! 2. After the run, the caller sees all that the tasks wrote. Each task ends with a release on
//!    `unfinished`, and the caller waits on it with an acquire.
//! 3. No worker sleeps through an offer. A worker counts itself in `sleepers` and then looks for
//!    tasks, while the caller offers tasks and then looks for sleepers. Each has a fence between its
//!    two steps, so at least one of them sees the other.
#![allow(unsafe_code)]

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use super::sync::{AtomicBool, AtomicPtr, AtomicUsize, fence, thread, wait_for};

/// The tasks of one run. It lives on the caller's stack.
struct Tasks<'a> {
    count: usize,
    task: &'a (dyn Fn(usize) + Sync),
}

#[derive(Default)]
struct Shared {
    /// It is valid only for a thread that holds a task that is not finished.
    batch: AtomicPtr<Tasks<'static>>,
    /// Tasks that no thread has started.
    unclaimed: AtomicUsize,
    /// Tasks that have not ended, started or not.
    unfinished: AtomicUsize,
    /// Whether a task of this run has panicked.
    panicked: AtomicBool,
    /// Workers that are asleep, or about to be.
    sleepers: AtomicUsize,
    /// Whether the workers should end.
    closed: AtomicBool,
}

impl Shared {
    /// Claims and runs tasks until none is left to claim.
    fn drain(&self) {
        while let Ok(left) = self.unclaimed.fetch_update(Acquire, Relaxed, |n| n.checked_sub(1)) {
            // SAFETY: `Workers::run` stored the batch before it offered this task, and keeps it alive
            // until the task counts as finished.
            let batch = unsafe { &*self.batch.load(Relaxed) };
            if catch_unwind(AssertUnwindSafe(|| (batch.task)(batch.count - left))).is_err() {
                self.panicked.store(true, Relaxed);
            }
            self.unfinished.fetch_sub(1, Release);
        }
    }

    /// The whole life of a worker.
    fn serve(&self) {
        let is_wanted = || self.unclaimed.load(Relaxed) > 0 || self.closed.load(Relaxed);
        while !self.closed.load(Relaxed) {
            if !wait_for(is_wanted) {
                self.sleepers.fetch_add(1, Relaxed);
                fence(SeqCst);
                while !is_wanted() {
                    thread::park();
                }
                self.sleepers.fetch_sub(1, Relaxed);
            }
            self.drain();
        }
    }
}

/// Worker threads, which help whoever calls [`Self::run`].
pub(super) struct Workers {
    shared: Arc<Shared>,
    handles: Vec<thread::JoinHandle<()>>,
}

impl Workers {
    /// Starts `workers` threads. If one cannot start, those before it are ended again.
    pub fn start(workers: usize) -> io::Result<Self> {
        let mut pool = Self { shared: Arc::default(), handles: Vec::new() };
        for _ in 0..workers {
            let shared = pool.shared.clone();
            pool.handles.push(thread::Builder::new().spawn(move || shared.serve())?);
        }
        Ok(pool)
    }

    /// The number of threads, the caller included.
    pub fn threads(&self) -> usize {
        self.handles.len() + 1
    }

    /// Calls `task` once with each index below `count`, lowest first, and waits for them all.
    pub fn run(&mut self, count: usize, task: impl Fn(usize) + Sync) {
        if count < 2 || self.handles.is_empty() {
            return (0..count).for_each(task);
        }
        let shared = &self.shared;
        let batch = Tasks { count, task: &task };
        shared.batch.store((&raw const batch).cast_mut().cast(), Relaxed);
        shared.unfinished.store(count, Relaxed);
        shared.unclaimed.store(count, Release);
        fence(SeqCst);
        if shared.sleepers.load(Relaxed) > 0 {
            self.handles.iter().for_each(|worker| worker.thread().unpark());
        }
        shared.drain();
        while !wait_for(|| shared.unfinished.load(Acquire) == 0) {}
        assert!(!shared.panicked.swap(false, Relaxed), "a task panicked");
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        // `unpark` makes this store visible to the worker that it wakes.
        self.shared.closed.store(true, Relaxed);
        for worker in self.handles.drain(..) {
            worker.thread().unpark();
            // Tasks' panics are caught and raised in `run`, so there is none to pass on.
            let _ = worker.join();
        }
    }
}
