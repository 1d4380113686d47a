//! The BITCOS paper's model of a GEMV, against what is measured.
//!
//! A product takes the longer of two times: the time to read its bytes at the memory's bandwidth,
//! and the time to unpack and multiply its weights when they are in the cache already.

use std::time::{Duration, Instant};

use serde::Serialize;
use tritpack_kernels::{Kernel, Pool, probe};
use tritpack_ternary::{Activations, Progress, Result};

use crate::gemv::{self, Sweep};
use crate::operands::{GEMV_GROUP, LAYOUTS, Operands, USUAL_ZERO_DENSITY};

/// The rows and columns of the matrix that unpacking is timed on. It takes a quarter of a megabyte
/// in 2-bit, so that it stays in a core's L2 cache.
const CACHED_SHAPE: [usize; 2] = [256, 4096];

/// How long that matrix is timed. A product takes 4 to 8 microseconds at the 270 and 135 G
/// weights/s measured on Zen 5, so the best is taken from thousands of runs.
const CACHED_BUDGET: Duration = Duration::from_millis(200);

/// One layout at one zero density. Speeds are in weights a second, over all threads.
#[derive(Debug, Serialize)]
pub struct Point {
    /// The layout's name.
    pub layout: &'static str,
    /// The share of zeros.
    pub zero_density: f64,
    /// The speed at which memory delivers the weights.
    pub memory_bound: f64,
    /// The speed at which the cores unpack and multiply them.
    pub compute_bound: f64,
    /// The lesser of the two bounds.
    pub predicted: f64,
    /// The speed of the real product.
    pub measured: f64,
}

/// Predicted and measured speeds on a CPU.
#[derive(Debug, Serialize)]
pub struct Report {
    /// The processor, and the number of threads.
    pub hardware: String,
    /// The kernel's name.
    pub kernel: &'static str,
    /// How fast the same threads read memory when they do nothing else.
    pub read_bytes_per_second: f64,
    /// Every zero density in the 2-bit layout, and then in BITCOS.
    pub points: Vec<Point>,
    /// The layout that `--layout auto` takes at [`USUAL_ZERO_DENSITY`].
    pub auto_layout: &'static str,
    /// The time that it takes to decide.
    pub auto_seconds: f64,
}

/// Predicts and measures both layouts at each zero density of `sweep`.
pub fn measure(
    sweep: Sweep,
    kernel: Kernel,
    threads: usize,
    progress: &Progress,
) -> Result<Report> {
    let compute_bounds = compute_bounds(kernel, threads)?;
    let measured = gemv::measure(sweep, kernel, threads, progress)?;
    let weights = sweep.rows as f64 * sweep.columns as f64;
    let mut points = Vec::new();
    for (layout, compute_bound) in compute_bounds.into_iter().enumerate() {
        for point in &measured.points {
            let timing = [&point.two_bit, &point.bitcos][layout];
            let memory_bound = weights * measured.read_bytes_per_second / timing.bytes as f64;
            points.push(Point {
                layout: LAYOUTS[layout].name(),
                zero_density: point.zero_density,
                memory_bound,
                compute_bound,
                predicted: memory_bound.min(compute_bound),
                measured: weights / timing.seconds,
            });
        }
    }

    let mut pool = Pool::new(threads)?;
    let start = Instant::now();
    let auto = probe::faster_layout(&mut pool, kernel, USUAL_ZERO_DENSITY, Activations::Token)?;
    let auto_seconds = start.elapsed().as_secs_f64();

    Ok(Report {
        hardware: measured.hardware,
        kernel: measured.kernel,
        read_bytes_per_second: measured.read_bytes_per_second,
        points,
        auto_layout: auto.name(),
        auto_seconds,
    })
}

/// For each layout, the weights a second that `threads` cores multiply from their caches. One core
/// is timed, and the others are taken to be as fast.
fn compute_bounds(kernel: Kernel, threads: usize) -> Result<[f64; 2]> {
    let [rows, columns] = CACHED_SHAPE;
    let operands = Operands::new([1, rows, columns], USUAL_ZERO_DENSITY, GEMV_GROUP)?;
    let times = operands.time(&mut Pool::new(1)?, kernel, CACHED_BUDGET)?;
    Ok(times.map(|seconds| (threads * rows * columns) as f64 / seconds))
}
