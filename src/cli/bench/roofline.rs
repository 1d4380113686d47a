//! `tritpack bench roofline`.

use tritpack_bench::USUAL_ZERO_DENSITY;
use tritpack_bench::roofline::{self, Point, Report};

use super::render::{Series, save_chart, table};
use super::sweep::SweepArguments;
use crate::cli::console::Outcome;
use crate::{Context, Result};

/// Predict each layout's speed from bandwidth and unpacking cost, and measure it
#[derive(clap::Args)]
pub(in crate::cli) struct Arguments {
    #[command(flatten)]
    shared: SweepArguments,
}

impl Arguments {
    pub fn run(self, context: &Context) -> Result<Outcome> {
        let kernel = self.shared.kernel()?;
        let threads = context.thread_count();
        let report = roofline::measure(self.shared.sweep(), kernel, threads, &context.progress)?;
        let title = format!("GEMV roofline: {}, {} kernel", report.hardware, report.kernel);
        if let Some(path) = &self.shared.svg {
            save_chart(path, &title, "G weights/s", &series(&report.points), &context.progress)?;
        }
        Ok(Outcome::new(&report, text(&title, &report)))
    }
}

/// A predicted and a measured line for each layout.
fn series(points: &[Point]) -> Vec<Series> {
    let mut series = Vec::new();
    for points in points.chunk_by(|a, b| a.layout == b.layout) {
        let line = |what: &str, speed: fn(&Point) -> f64| {
            let line = points.iter().map(|point| (point.zero_density, speed(point) / 1e9));
            (format!("{}, {what}", points[0].layout), line.collect())
        };
        series.push(line("predicted", |point| point.predicted));
        series.push(line("measured", |point| point.measured));
    }
    series
}

fn text(title: &str, report: &Report) -> String {
    let rows = report.points.iter().map(|point| {
        let speeds = [point.memory_bound, point.compute_bound, point.predicted, point.measured];
        let mut cells = vec![point.layout.to_owned(), format!("{:.2}", point.zero_density)];
        cells.extend(speeds.map(|speed| format!("{:.0}", speed / 1e9)));
        cells
    });
    let headings = ["layout", "zeros", "memory bound", "compute bound", "predicted", "measured"];
    format!(
        "{title}\nread bandwidth {:.1} GB/s; speeds in G weights/s\n{}\n\
         --layout auto takes {} at {USUAL_ZERO_DENSITY} zeros, and decides in {:.0} ms",
        report.read_bytes_per_second / 1e9,
        table(&headings, rows),
        report.auto_layout,
        1e3 * report.auto_seconds
    )
}
