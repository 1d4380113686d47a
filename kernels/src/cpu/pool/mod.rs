//! Threads for work that takes microseconds.
//!
//! A token is hundreds of small products, and waking a sleeping thread takes as long as one of
//! them. So an idle worker spins at first. It then yields, and in the end sleeps, in case its core
//! is wanted elsewhere.
//!
//! The caller runs tasks too, and waits only for those that a worker has already started. A worker
//! that the system has descheduled between tasks therefore delays nothing.
#![allow(unsafe_code)]

mod sync;
mod workers;

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use tritpack_ternary::{Code, Error, Result};

use self::workers::Workers;

/// The calling thread and some workers.
pub struct Pool(Workers);

impl Pool {
    /// A pool of `threads`, the caller included.
    pub fn new(threads: usize) -> Result<Self> {
        Workers::start(threads.saturating_sub(1)).map(Self).map_err(|cause| {
            Error::fault(
                Code::Threads,
                format!("cannot start a thread: {cause}"),
                "lower --threads",
            )
        })
    }

    /// The number of threads, the caller included.
    pub fn threads(&self) -> usize {
        self.0.threads()
    }

    /// Calls `task` once with each index below `count`, lowest first, and waits for them all.
    pub fn run(&mut self, count: usize, task: impl Fn(usize) + Sync) {
        self.0.run(count, task);
    }

    /// Calls `task` with each item and its index.
    pub fn for_each<T: Send>(&mut self, items: &mut [T], task: impl Fn(usize, &mut T) + Sync) {
        // The pointer never changes. It is atomic only because threads cannot share a raw one.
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
    /// in long stretches and still finish together. `later` is the amount of other work that will
    /// follow these shares in the same run.
    pub fn shares(
        &self,
        count: usize,
        later: usize,
        step: usize,
    ) -> impl Iterator<Item = Range<usize>> + use<> {
        // Each share is about half of a thread's part of what is left, so the others can make up
        // for a slow thread. A thread that is alone takes everything at once.
        let parts = 2 * self.threads() - 1;
        let mut start = 0;
        std::iter::from_fn(move || {
            let left = count + later - start;
            let size = left.div_ceil(parts).next_multiple_of(step);
            let share = start..count.min(start + size);
            start = share.end;
            (!share.is_empty()).then_some(share)
        })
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
        let mut pool = Pool::new(16).unwrap();
        let mut counts = vec![0; 37];
        for round in 0..300 {
            if round == 150 {
                std::thread::sleep(5 * sync::YIELD_TIMEOUT);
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
