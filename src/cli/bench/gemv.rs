//! `tritpack bench gemv`: the BITCOS paper's sweep over zero density.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use serde::Serialize;
use tritpack_kernels::{Kernel, Pool, probe};

use super::operands::{LAYOUTS, Operands};
use super::{hardware, save_chart, table};
use crate::cli::console::Outcome;
use crate::cli::decoding::DeviceName;
use crate::{Context, Result};

/// One token times a matrix in memory, in both layouts, over zero densities from 0 to 0.95
#[derive(clap::Args)]
pub(in crate::cli) struct Arguments {
    #[command(flatten)]
    pub(super) sweep: Sweep,
    /// Where to multiply
    #[arg(long, value_enum, ignore_case = true, default_value = "cpu")]
    device: DeviceName,
}

#[derive(clap::Args)]
pub(super) struct Sweep {
    /// Rows of the matrix, which has a scale for each 128 weights
    #[arg(long, value_name = "N", default_value = "32768")]
    pub rows: NonZeroUsize,
    /// Columns of the matrix
    #[arg(long, value_name = "N", default_value = "16384")]
    pub columns: NonZeroUsize,
    /// The shares of zeros to try
    #[arg(long, value_name = "Z,..", value_delimiter = ',', value_parser = share,
        default_value = "0,0.1,0.2,0.3,0.4,0.5,0.6,0.7,0.8,0.9,0.95")]
    pub zero_densities: Vec<f64>,
    /// The CPU kernel [default: the fastest]
    #[arg(long, value_name = "NAME")]
    kernel: Option<String>,
    /// Also draw the results as a chart
    #[arg(long, value_name = "FILE")]
    pub svg: Option<PathBuf>,
}

fn share(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|z| (0.0..=1.0).contains(z)).ok_or("a share is from 0 to 1")
}

/// One layout at one zero density.
#[derive(Serialize)]
pub(super) struct Timing {
    pub bytes: u64,
    pub seconds: f64,
    pub bytes_per_second: f64,
}

#[derive(Serialize)]
pub(super) struct Point {
    pub zero_density: f64,
    pub two_bit: Timing,
    pub bitcos: Timing,
    /// Of BITCOS over the 2-bit layout.
    pub speedup: f64,
}

#[derive(Serialize)]
pub(super) struct Report {
    pub hardware: String,
    pub kernel: &'static str,
    rows: usize,
    columns: usize,
    pub read_bytes_per_second: f64,
    pub points: Vec<Point>,
}

impl Sweep {
    pub fn kernel(&self) -> Result<Kernel> {
        self.kernel.as_deref().map_or(Ok(Kernel::best()), Kernel::named)
    }

    /// Saves the chart of both layouts' times, if one was asked for.
    pub fn draw<'a>(
        &self,
        title: &str,
        points: impl Iterator<Item = &'a Point> + Clone,
    ) -> Result<()> {
        let Some(path) = &self.svg else { return Ok(()) };
        let line = |layout: usize| {
            let point = |p: &Point| (p.zero_density, 1e3 * [&p.two_bit, &p.bitcos][layout].seconds);
            points.clone().map(point).collect()
        };
        let series = [0, 1].map(|layout| (LAYOUTS[layout].name().to_owned(), line(layout)));
        let chart = tritpack_inspect::line_chart(title, "zero density", "milliseconds", &series);
        save_chart(path, &chart)
    }

    pub fn measure(&self, context: &Context) -> Result<Report> {
        let (kernel, mut pool) = (self.kernel()?, Pool::new(context.thread_count())?);
        let (rows, columns, mut points) = (self.rows.get(), self.columns.get(), Vec::new());
        context.progress.begin("multiplying", self.zero_densities.len() as u64);
        for &zero_density in &self.zero_densities {
            let operands = Operands::new([1, rows, columns], zero_density, 128)?;
            let times = operands.time(&mut pool, kernel, Duration::from_millis(300))?;
            let [two_bit, bitcos] = [0, 1].map(|layout| {
                let (bytes, seconds) = (operands.matrix(layout).bytes(), times[layout]);
                Timing { bytes, seconds, bytes_per_second: bytes as f64 / seconds }
            });
            points.push(Point { zero_density, two_bit, bitcos, speedup: times[0] / times[1] });
            context.progress.advance(1)?;
        }
        let read_bytes_per_second = probe::read_bandwidth(&mut pool, 1 << 30)?;
        Ok(Report {
            hardware: hardware(context),
            kernel: kernel.name(),
            rows,
            columns,
            read_bytes_per_second,
            points,
        })
    }
}

impl Arguments {
    pub fn run(self, context: &Context) -> Result<Outcome> {
        if self.device == DeviceName::Cuda {
            return super::cuda::gemv(&self.sweep, context);
        }
        let report = self.sweep.measure(context)?;
        let Report { hardware, kernel, rows, columns, points, .. } = &report;
        let title = format!("GEMV {rows} x {columns} from memory: {hardware}, {kernel} kernel");
        self.sweep.draw(&title, points.iter())?;
        let lines = points.iter().map(|point| {
            let cells = |t: &Timing| {
                [format!("{:.3}", 1e3 * t.seconds), format!("{:.1}", t.bytes_per_second / 1e9)]
            };
            let ends = [format!("{:.2}", point.zero_density), format!("{:.2}", point.speedup)];
            [&ends[..1], &cells(&point.two_bit), &cells(&point.bitcos), &ends[1..]].concat()
        });
        let table = table(&["zeros", "2-bit ms", "GB/s", "BITCOS ms", "GB/s", "speed-up"], lines);
        let bandwidth = report.read_bytes_per_second / 1e9;
        Ok(Outcome::new(&report, format!("{title}\nread bandwidth {bandwidth:.1} GB/s\n{table}")))
    }
}
