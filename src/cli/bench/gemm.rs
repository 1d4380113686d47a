//! `tritpack bench gemm`: square products on every kernel, beside a plain scalar loop.

use std::hint::black_box;
use std::time::{Duration, Instant};

use serde::Serialize;
use tritpack_kernels::{Kernel, Pool};

use super::operands::{LAYOUTS, Operands};
use super::{hardware, table};
use crate::cli::console::Outcome;
use crate::cli::decoding::DeviceName;
use crate::{Context, Result};

/// Square int8 x ternary products, on every kernel and in both layouts
#[derive(clap::Args)]
pub(in crate::cli) struct Arguments {
    /// The sides to try
    #[arg(long, value_name = "N,..", value_delimiter = ',', default_value = "128,256,512,1024,2048,4096",
        value_parser = clap::value_parser!(u16).range(1..=16384))]
    sizes: Vec<u16>,
    /// Only this CPU kernel
    #[arg(long, value_name = "NAME")]
    kernel: Option<String>,
    /// Where to multiply
    #[arg(long, value_enum, ignore_case = true, default_value = "cpu")]
    device: DeviceName,
}

/// A multiply and an add count as two operations.
#[derive(Serialize)]
struct Point {
    size: usize,
    kernel: &'static str,
    layout: &'static str,
    seconds: f64,
    operations_per_second: f64,
    /// Over the scalar loop on one core.
    speedup: f64,
}

#[derive(Serialize)]
struct Report {
    hardware: String,
    scalar_loop_operations_per_second: f64,
    points: Vec<Point>,
}

/// The speed of the textbook loop, one multiply-add at a time, on one core.
fn scalar_loop() -> f64 {
    const SIDE: usize = 512;
    let (weights, tokens) =
        (black_box(vec![1_i8; SIDE * SIDE]), black_box(vec![3_i8; SIDE * SIDE]));
    // A stride that the compiler cannot see keeps it from vectorizing, and adds no work.
    let stride = black_box(1);
    let times = (0..3).map(|_| {
        let start = Instant::now();
        for (token, row) in
            tokens.chunks(SIDE).flat_map(|t| weights.chunks(SIDE).map(move |row| (t, row)))
        {
            let (mut sum, mut k) = (0, 0);
            while k < row.len().min(token.len()) {
                sum += i32::from(row[k]) * i32::from(token[k]);
                k += stride;
            }
            black_box(sum);
        }
        start.elapsed()
    });
    2.0 * SIDE.pow(3) as f64 / times.min().unwrap_or_default().as_secs_f64()
}

impl Arguments {
    pub fn run(self, context: &Context) -> Result<Outcome> {
        if self.device == DeviceName::Cuda {
            return super::cuda::gemm(&self.sizes, context);
        }
        let kernels = self
            .kernel
            .as_deref()
            .map_or(Ok(Kernel::detected()), |name| Kernel::named(name).map(|k| vec![k]))?;
        let (baseline, mut pool, mut points) =
            (scalar_loop(), Pool::new(context.thread_count())?, Vec::new());
        context.progress.begin("multiplying", (self.sizes.len() * kernels.len()) as u64);
        for size in self.sizes.into_iter().map(usize::from) {
            let operands = Operands::new([size; 3], 0.4, size)?;
            for &kernel in &kernels {
                let times = operands.time(&mut pool, kernel, Duration::from_millis(200))?;
                points.extend(LAYOUTS.iter().zip(times).map(|(layout, seconds)| {
                    let (kernel, speed) = (kernel.name(), 2.0 * (size as f64).powi(3) / seconds);
                    Point {
                        size,
                        kernel,
                        layout: layout.name(),
                        seconds,
                        operations_per_second: speed,
                        speedup: speed / baseline,
                    }
                }));
                context.progress.advance(1)?;
            }
        }
        let rows = points.iter().map(|point| {
            let figures = [1e3 * point.seconds, point.operations_per_second / 1e9, point.speedup];
            let start = [point.size.to_string(), point.kernel.into(), point.layout.into()];
            start.into_iter().chain(figures.map(|figure| format!("{figure:.2}"))).collect()
        });
        let table = table(&["size", "kernel", "layout", "ms", "G ops/s", "x scalar loop"], rows);
        let report = Report {
            hardware: hardware(context),
            scalar_loop_operations_per_second: baseline,
            points,
        };
        let text = format!(
            "{}\nscalar loop on one core: {:.2} G ops/s\n{table}",
            report.hardware,
            baseline / 1e9
        );
        Ok(Outcome::new(&report, text))
    }
}
