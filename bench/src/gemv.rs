//! One token times a matrix in memory, over a range of zero densities: the BITCOS paper's sweep.

use std::time::Duration;

use serde::Serialize;
use tritpack_kernels::{Kernel, Pool, probe};
use tritpack_ternary::{Progress, Result};

use crate::machine;
use crate::operands::{GEMV_GROUP, Operands};

/// How long each zero density is timed. The default matrix is 143 MB in 2-bit, which takes 2 to
/// 6 ms at the 24 to 77 GB/s measured on two Zen 5 cores, so each layout gets dozens of runs.
const BUDGET: Duration = Duration::from_millis(300);

/// The memory that the read bandwidth is measured on, which must be far larger than the caches.
const BANDWIDTH_BYTES: usize = 1 << 30;

/// The matrices to try.
#[derive(Clone, Copy, Debug)]
pub struct Sweep<'a> {
    /// Rows of each matrix.
    pub rows: usize,
    /// Columns of each matrix.
    pub columns: usize,
    /// The share of zeros in each.
    pub zero_densities: &'a [f64],
}

/// One layout at one zero density.
#[derive(Debug, Serialize)]
pub struct Timing {
    /// The size of the matrix.
    pub bytes: u64,
    /// The time of one product.
    pub seconds: f64,
    /// How fast the product reads the matrix.
    pub bytes_per_second: f64,
}

impl Timing {
    pub(crate) fn new(bytes: u64, seconds: f64) -> Self {
        Self { bytes, seconds, bytes_per_second: bytes as f64 / seconds }
    }
}

/// Both layouts at one zero density.
#[derive(Debug, Serialize)]
pub struct Point {
    /// The share of zeros.
    pub zero_density: f64,
    /// The 2-bit layout.
    pub two_bit: Timing,
    /// The BITCOS layout.
    pub bitcos: Timing,
    /// How many times as fast BITCOS is as the 2-bit layout.
    pub speedup: f64,
}

impl Point {
    pub(crate) fn new(zero_density: f64, two_bit: Timing, bitcos: Timing) -> Self {
        let speedup = two_bit.seconds / bitcos.seconds;
        Self { zero_density, two_bit, bitcos, speedup }
    }
}

/// A sweep on a CPU.
#[derive(Debug, Serialize)]
pub struct Report {
    /// The processor, and the number of threads.
    pub hardware: String,
    /// The kernel's name.
    pub kernel: &'static str,
    /// Rows of each matrix.
    pub rows: usize,
    /// Columns of each matrix.
    pub columns: usize,
    /// How fast the same threads read memory when they do nothing else.
    pub read_bytes_per_second: f64,
    /// One for each zero density.
    pub points: Vec<Point>,
}

/// Times both layouts at each zero density of `sweep`.
pub fn measure(
    sweep: Sweep,
    kernel: Kernel,
    threads: usize,
    progress: &Progress,
) -> Result<Report> {
    let Sweep { rows, columns, zero_densities } = sweep;
    let mut pool = Pool::new(threads)?;
    let mut points = Vec::new();
    progress.begin("multiplying", zero_densities.len() as u64);
    for &zero_density in zero_densities {
        let operands = Operands::new([1, rows, columns], zero_density, GEMV_GROUP)?;
        let bytes = operands.bytes();
        let seconds = operands.time(&mut pool, kernel, BUDGET)?;
        let [two_bit, bitcos] = [0, 1].map(|layout| Timing::new(bytes[layout], seconds[layout]));
        points.push(Point::new(zero_density, two_bit, bitcos));
        progress.advance(1)?;
    }
    Ok(Report {
        hardware: machine::hardware(threads),
        kernel: kernel.name(),
        rows,
        columns,
        read_bytes_per_second: probe::read_bandwidth(&mut pool, BANDWIDTH_BYTES)?,
        points,
    })
}
