//! Square products on the CPU's kernels, beside a plain scalar loop.

use std::hint::black_box;
use std::time::{Duration, Instant};

use serde::Serialize;
use tritpack_kernels::{Kernel, Pool};
use tritpack_ternary::{Progress, Result};

use crate::machine;
use crate::operands::{LAYOUTS, Operands, USUAL_ZERO_DENSITY};

/// How long each kernel is timed at each size. It is short because a default run has up to 30 such
/// pairs. A product that takes longer than this is timed once.
const BUDGET: Duration = Duration::from_millis(200);

/// One kernel and layout at one size.
#[derive(Debug, Serialize)]
pub struct Point {
    /// The number of tokens, of rows and of columns.
    pub size: usize,
    /// The kernel's name.
    pub kernel: &'static str,
    /// The layout's name.
    pub layout: &'static str,
    /// The best time of one product.
    pub seconds: f64,
    /// A multiply and an add count as two operations.
    pub operations_per_second: f64,
    /// How many times as fast this is as the scalar loop on one core.
    pub speedup: f64,
}

/// Square products on a CPU.
#[derive(Debug, Serialize)]
pub struct Report {
    /// The processor, and the number of threads.
    pub hardware: String,
    /// The speed of the textbook loop on one core.
    pub scalar_loop_operations_per_second: f64,
    /// One for each size, kernel and layout.
    pub points: Vec<Point>,
}

/// Times each of `kernels` in both layouts at each of `sizes`.
pub fn measure(
    sizes: &[usize],
    kernels: &[Kernel],
    threads: usize,
    progress: &Progress,
) -> Result<Report> {
    let baseline = scalar_loop();
    let mut pool = Pool::new(threads)?;
    let mut points = Vec::new();
    progress.begin("multiplying", (sizes.len() * kernels.len()) as u64);
    for &size in sizes {
        let operands = Operands::new([size; 3], USUAL_ZERO_DENSITY, size)?;
        for &kernel in kernels {
            let times = operands.time(&mut pool, kernel, BUDGET)?;
            for (layout, seconds) in LAYOUTS.into_iter().zip(times) {
                let speed = operations_per_second(size, seconds);
                points.push(Point {
                    size,
                    kernel: kernel.name(),
                    layout: layout.name(),
                    seconds,
                    operations_per_second: speed,
                    speedup: speed / baseline,
                });
            }
            progress.advance(1)?;
        }
    }
    let hardware = machine::hardware(threads);
    Ok(Report { hardware, scalar_loop_operations_per_second: baseline, points })
}

/// The speed of a square product that took `seconds`.
pub(crate) fn operations_per_second(size: usize, seconds: f64) -> f64 {
    2.0 * (size as f64).powi(3) / seconds
}

/// The speed of the textbook loop, one multiply-add at a time, on one core.
fn scalar_loop() -> f64 {
    /// The size that the kernels' speed-up is quoted at. A run takes 70 ms at the 3.9 G ops/s
    /// measured on Zen 5.
    const SIDE: usize = 512;
    /// The best of a few runs leaves out cold caches and interruptions.
    const RUNS: usize = 3;
    let weights = black_box(vec![1_i8; SIDE * SIDE]);
    let tokens = black_box(vec![3_i8; SIDE * SIDE]);
    // A stride that the compiler cannot see keeps it from vectorizing, and adds no work.
    let stride = black_box(1);
    let times = (0..RUNS).map(|_| {
        let start = Instant::now();
        for (token, row) in
            tokens.chunks(SIDE).flat_map(|t| weights.chunks(SIDE).map(move |row| (t, row)))
        {
            let mut sum = 0;
            let mut k = 0;
            while k < row.len().min(token.len()) {
                sum += i32::from(row[k]) * i32::from(token[k]);
                k += stride;
            }
            black_box(sum);
        }
        start.elapsed()
    });
    operations_per_second(SIDE, times.min().unwrap_or_default().as_secs_f64())
}
