//! `tritpack bench roofline`: the BITCOS paper's model of a GEMV, against what is measured.
//!
//! A product takes the longer of two times: that to read its bytes at the memory's bandwidth, and
//! that to unpack and multiply its weights when they are in the cache already.

use std::time::{Duration, Instant};

use serde::Serialize;
use tritpack_kernels::{Pool, probe};
use tritpack_ternary::Activations;

use super::gemv::Sweep;
use super::operands::{LAYOUTS, Operands};
use super::{save_chart, table};
use crate::cli::console::Outcome;
use crate::{Context, Result};

const USUAL_ZEROS: f64 = 0.4;

/// Predict each layout's speed from bandwidth and unpacking cost, and measure it
#[derive(clap::Args)]
pub(in crate::cli) struct Arguments {
    #[command(flatten)]
    sweep: Sweep,
}

/// Speeds are in weights a second, over all threads.
#[derive(Serialize)]
struct Point {
    layout: &'static str,
    zero_density: f64,
    memory_bound: f64,
    compute_bound: f64,
    predicted: f64,
    measured: f64,
}

#[derive(Serialize)]
struct Report {
    hardware: String,
    kernel: &'static str,
    read_bytes_per_second: f64,
    points: Vec<Point>,
    /// What `--layout auto` takes at [`USUAL_ZEROS`], and its time to decide.
    auto_layout: &'static str,
    auto_seconds: f64,
}

impl Arguments {
    pub fn run(self, context: &Context) -> Result<Outcome> {
        // A quarter of a megabyte a thread, which any L2 cache holds.
        let cached = [1, 256 * context.thread_count(), 4096];
        let (kernel, mut pool) = (self.sweep.kernel()?, Pool::new(1)?);
        let one_thread = Operands::new([1, 256, cached[2]], USUAL_ZEROS, 128)?.time(
            &mut pool,
            kernel,
            Duration::from_millis(200),
        )?;
        let (sweep, weights) = (
            self.sweep.measure(context)?,
            self.sweep.rows.get() as f64 * self.sweep.columns.get() as f64,
        );
        let mut points = Vec::new();
        for (layout, name) in LAYOUTS.map(|layout| layout.name()).into_iter().enumerate() {
            let compute_bound = (cached[1] * cached[2]) as f64 / one_thread[layout];
            points.extend(sweep.points.iter().map(|point| {
                let timing = [&point.two_bit, &point.bitcos][layout];
                let memory_bound = weights * sweep.read_bytes_per_second / timing.bytes as f64;
                let (predicted, measured) =
                    (memory_bound.min(compute_bound), weights / timing.seconds);
                Point {
                    layout: name,
                    zero_density: point.zero_density,
                    memory_bound,
                    compute_bound,
                    predicted,
                    measured,
                }
            }));
        }

        let (mut pool, start) = (Pool::new(context.thread_count())?, Instant::now());
        let auto_layout =
            probe::faster_layout(&mut pool, kernel, USUAL_ZEROS, Activations::Token)?.name();
        let auto_seconds = start.elapsed().as_secs_f64();

        let title = format!("GEMV roofline: {}, {} kernel", sweep.hardware, sweep.kernel);
        if let Some(path) = &self.sweep.svg {
            let series = points.chunk_by(|a, b| a.layout == b.layout).flat_map(|points| {
                let line = |what: &str, speed: fn(&Point) -> f64| {
                    let line = points.iter().map(|point| (point.zero_density, speed(point) / 1e9));
                    (format!("{}, {what}", points[0].layout), line.collect())
                };
                [
                    line("predicted", |point| point.predicted),
                    line("measured", |point| point.measured),
                ]
            });
            let series: Vec<_> = series.collect();
            save_chart(
                path,
                &tritpack_inspect::line_chart(&title, "zero density", "G weights/s", &series),
            )?;
        }
        let rows = points.iter().map(|point| {
            let speeds = [point.memory_bound, point.compute_bound, point.predicted, point.measured];
            let start = [point.layout.to_owned(), format!("{:.2}", point.zero_density)];
            start.into_iter().chain(speeds.map(|speed| format!("{:.0}", speed / 1e9))).collect()
        });
        let table = table(
            &["layout", "zeros", "memory bound", "compute bound", "predicted", "measured"],
            rows,
        );
        let bandwidth = sweep.read_bytes_per_second;
        let text = format!(
            "{title}\nread bandwidth {:.1} GB/s; speeds in G weights/s\n{table}\n\
             --layout auto takes {auto_layout} at {USUAL_ZEROS} zeros, and decides in {:.0} ms",
            bandwidth / 1e9,
            1e3 * auto_seconds
        );
        let report = Report {
            hardware: sweep.hardware,
            kernel: sweep.kernel,
            read_bytes_per_second: bandwidth,
            points,
            auto_layout,
            auto_seconds,
        };
        Ok(Outcome::new(&report, text))
    }
}
