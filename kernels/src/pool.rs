//! Threads for work that takes microseconds.
//!
//! A token is hundreds of small products, and waking a sleeping thread takes as long as one of
//! them, so idle workers spin. They soon yield, and in the end sleep, in case the cores are wanted
//! elsewhere. The caller works too and waits only for tasks that were claimed, never for a worker
//! to turn up, so a descheduled worker holds nobody back.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use tritpack_ternary::{Error, Result};

/// Longer than the serial work between two products.
const SPINS: u32 = 1000;
/// Longer than the time between two tokens.
const PATIENCE: Duration = Duration::from_millis(3);

struct Batch<'a> {
    count: usize,
    task: &'a (dyn Fn(usize) + Sync),
}

#[derive(Default)]
struct Shared {
    batch: AtomicPtr<Batch<'static>>,
    unclaimed: AtomicUsize,
    unfinished: AtomicUsize,
    panicked: AtomicBool,
    sleepers: AtomicUsize,
    closed: AtomicBool,
}

impl Shared {
    fn drain(&self) {
        while let Ok(left) = self.unclaimed.fetch_update(AcqRel, Acquire, |n| n.checked_sub(1)) {
            // SAFETY: `Pool::run` stored the batch before it offered this task, and keeps it alive
            // until the task counts as finished.
            let batch = unsafe { &*self.batch.load(Relaxed) };
            if catch_unwind(AssertUnwindSafe(|| (batch.task)(batch.count - left))).is_err() {
                self.panicked.store(true, Relaxed);
            }
            self.unfinished.fetch_sub(1, Release);
        }
    }

    fn serve(&self) {
        let wanted = || self.unclaimed.load(SeqCst) > 0 || self.closed.load(SeqCst);
        while !self.closed.load(Relaxed) {
            if !wait_for(wanted) {
                self.sleepers.fetch_add(1, SeqCst);
                while !wanted() {
                    thread::park();
                }
                self.sleepers.fetch_sub(1, SeqCst);
            }
            self.drain();
        }
    }
}

/// Spins and then yields until `ready`, and says whether that came in time.
fn wait_for(ready: impl Fn() -> bool) -> bool {
    for _ in 0..SPINS {
        if ready() {
            return true;
        }
        std::hint::spin_loop();
    }
    let start = Instant::now();
    while !ready() && start.elapsed() < PATIENCE {
        thread::yield_now();
    }
    ready()
}

/// The calling thread and some workers.
pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
}

impl Pool {
    /// A pool of `threads`, the caller included.
    pub fn new(threads: usize) -> Result<Self> {
        let mut pool = Self { shared: Arc::default(), workers: Vec::new() };
        for _ in 1..threads {
            let shared = pool.shared.clone();
            pool.workers.push(thread::Builder::new().spawn(move || shared.serve()).map_err(
                |e| {
                    Error::fault(
                        "threads",
                        format!("cannot start a thread: {e}"),
                        "lower --threads",
                    )
                },
            )?);
        }
        Ok(pool)
    }

    /// The number of threads, the caller included.
    pub fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    /// Calls `task` once with each index below `count`, lowest first, and waits for them all.
    pub fn run(&mut self, count: usize, task: impl Fn(usize) + Sync) {
        if count < 2 || self.workers.is_empty() {
            return (0..count).for_each(task);
        }
        let (shared, batch) = (&self.shared, Batch { count, task: &task });
        shared.batch.store((&raw const batch).cast_mut().cast(), Relaxed);
        shared.unfinished.store(count, Relaxed);
        shared.unclaimed.store(count, SeqCst);
        if shared.sleepers.load(SeqCst) > 0 {
            self.workers.iter().for_each(|worker| worker.thread().unpark());
        }
        shared.drain();
        while !wait_for(|| shared.unfinished.load(Acquire) == 0) {}
        assert!(!shared.panicked.swap(false, Relaxed), "a task panicked");
    }

    /// Calls `task` with each item and its index.
    pub fn for_each<T: Send>(&mut self, items: &mut [T], task: impl Fn(usize, &mut T) + Sync) {
        let first = AtomicPtr::new(items.as_mut_ptr());
        // SAFETY: each index is in bounds and given to one task, while `items` is borrowed here.
        self.run(items.len(), |i| task(i, unsafe { &mut *first.load(Relaxed).add(i) }));
    }

    /// Calls `task` with each of `tiles` of `out`, a row-major matrix `width` wide. The tiles must
    /// be those of a grid: each starts below all before it, or to the right of the last in the
    /// same rows.
    pub fn for_tiles(
        &mut self,
        out: &mut [f32],
        width: usize,
        tiles: &[Area],
        task: impl Fn(usize, Tile<'_>) + Sync,
    ) {
        let follows = |a: &Area, b: &Area| {
            a.rows.end <= b.rows.start || (a.rows == b.rows && a.columns.end <= b.columns.start)
        };
        let inside = |tile: &Area| {
            let ordered =
                tile.rows.start <= tile.rows.end && tile.columns.start <= tile.columns.end;
            ordered && tile.columns.end <= width && tile.rows.end * width <= out.len()
        };
        assert!(tiles.iter().all(inside) && tiles.is_sorted_by(follows), "tiles must be disjoint");
        let first = AtomicPtr::new(out.as_mut_ptr());
        self.run(tiles.len(), |i| {
            task(i, Tile { first: first.load(Relaxed), width, area: &tiles[i], _out: PhantomData })
        });
    }

    /// Cuts `0..count` into multiples of `step` that shrink towards the end, so that threads work
    /// in long stretches and still finish together. `later` more will follow in the same run.
    pub fn shares(
        &self,
        count: usize,
        later: usize,
        step: usize,
    ) -> impl Iterator<Item = Range<usize>> + use<> {
        let (mut start, parts) = (0, 2 * self.threads() - 1);
        std::iter::from_fn(move || {
            let share = start
                ..count.min(start + (count + later - start).div_ceil(parts).next_multiple_of(step));
            start = share.end;
            (!share.is_empty()).then_some(share)
        })
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.closed.store(true, SeqCst);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            // Tasks' panics are caught and raised in `run`, so there is none to pass on.
            let _ = worker.join();
        }
    }
}

/// A rectangle in a matrix.
#[derive(Clone, Debug)]
pub struct Area {
    /// Its rows.
    pub rows: Range<usize>,
    /// Its columns.
    pub columns: Range<usize>,
}

/// The part of a matrix that one task may write.
pub struct Tile<'a> {
    first: *mut f32,
    width: usize,
    area: &'a Area,
    _out: PhantomData<&'a mut [f32]>,
}

impl<'a> Tile<'a> {
    /// Where the tile lies.
    pub fn area(&self) -> &'a Area {
        self.area
    }

    /// The tile's part of a row of the matrix.
    #[inline]
    pub fn row(&mut self, row: usize) -> &mut [f32] {
        assert!(self.area.rows.contains(&row));
        let Area { columns, .. } = self.area;
        // SAFETY: `for_tiles` checked that the area is inside the matrix and overlaps no other.
        unsafe {
            let start = self.first.add(row * self.width + columns.start);
            std::slice::from_raw_parts_mut(start, columns.len())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_with_more_threads_than_cores_and_after_a_sleep() {
        let (mut pool, mut counts) = (Pool::new(16).unwrap(), vec![0; 37]);
        for round in 0..300 {
            if round == 150 {
                thread::sleep(5 * PATIENCE);
            }
            pool.for_each(&mut counts, |_, count| *count += 1);
        }
        assert_eq!(counts, [300; 37]);
    }

    #[test]
    #[should_panic(expected = "tiles must be disjoint")]
    fn overlapping_tiles_are_refused() {
        let tiles = [0..3, 2..4].map(|columns| Area { rows: 0..1, columns });
        Pool::new(1).unwrap().for_tiles(&mut [0.0; 4], 4, &tiles, |_, _| ());
    }
}
