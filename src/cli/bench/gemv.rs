//! `tritpack bench gemv`.

use tritpack_bench::gemv::{self, Point, Report, Timing};
use tritpack_bench::{cuda, wgpu};
use tritpack_runtime::check_device;

use super::render::{cell, no_cublas, save_chart, table};
use super::sweep::SweepArguments;
use crate::cli::console::Outcome;
use crate::cli::decoding::DeviceName;
use crate::{Context, Device, Layout, Result};

/// One token times a matrix in memory, in both layouts, over zero densities from 0 to 0.95
#[derive(clap::Args)]
pub(in crate::cli) struct Arguments {
    #[command(flatten)]
    shared: SweepArguments,
    /// Where to multiply
    #[arg(long, value_enum, ignore_case = true, default_value = "cpu")]
    device: DeviceName,
}

impl Arguments {
    pub fn run(self, context: &Context) -> Result<Outcome> {
        match self.device {
            DeviceName::Cpu => self.on_cpu(context),
            DeviceName::Cuda => self.on_cuda(context),
            DeviceName::Wgpu => self.on_wgpu(context),
        }
    }

    fn on_cpu(&self, context: &Context) -> Result<Outcome> {
        let kernel = self.shared.kernel()?;
        let threads = context.thread_count();
        let report = gemv::measure(self.shared.sweep(), kernel, threads, &context.progress)?;
        let Report { hardware, kernel, rows, columns, points, .. } = &report;
        let title = format!("GEMV {rows} x {columns} from memory: {hardware}, {kernel} kernel");
        self.draw(context, &title, points.iter())?;
        let bandwidth = report.read_bytes_per_second / 1e9;
        let text = format!("{title}\nread bandwidth {bandwidth:.1} GB/s\n{}", cpu_table(points));
        Ok(Outcome::new(&report, text))
    }

    fn on_cuda(&self, context: &Context) -> Result<Outcome> {
        let report = cuda::gemv::measure(self.shared.sweep(), &context.progress)?;
        let cuda::gemv::Report { hardware, rows, columns, points, .. } = &report;
        let title = format!("GEMV {rows} x {columns} from memory: {hardware}");
        self.draw(context, &title, points.iter().map(|point| &point.layouts))?;
        let text = format!(
            "{title}\nread bandwidth {:.0} GB/s; cuBLAS F16 {} us\n{}",
            report.read_bytes_per_second / 1e9,
            cell(report.cublas_f16_seconds.map(|seconds| 1e6 * seconds), 1),
            cuda_table(&report)
        );
        let mut outcome = Outcome::new(&report, text);
        outcome.warnings.extend(report.cublas_f16_seconds.is_none().then(no_cublas));
        Ok(outcome)
    }

    fn on_wgpu(&self, context: &Context) -> Result<Outcome> {
        let warning = check_device(Device::Wgpu)?;
        let report = wgpu::gemv(self.shared.sweep(), &context.progress)?;
        let Report { hardware, rows, columns, points, .. } = &report;
        let title = format!("GEMV {rows} x {columns} from memory: {hardware}");
        self.draw(context, &title, points.iter())?;
        let bandwidth = report.read_bytes_per_second / 1e9;
        let text = format!("{title}\nread bandwidth {bandwidth:.0} GB/s\n{}", wgpu_table(&report));
        let mut outcome = Outcome::new(&report, text);
        outcome.warnings.extend(warning);
        Ok(outcome)
    }

    /// Saves the chart of both layouts' times, if one was asked for.
    fn draw<'a>(
        &self,
        context: &Context,
        title: &str,
        points: impl Iterator<Item = &'a Point> + Clone,
    ) -> Result<()> {
        let Some(path) = &self.shared.svg else { return Ok(()) };
        let line = |layout: Layout, seconds: fn(&Point) -> f64| {
            let line = points.clone().map(|point| (point.zero_density, 1e3 * seconds(point)));
            (layout.name().to_owned(), line.collect())
        };
        let series = [
            line(Layout::TwoBit, |point| point.two_bit.seconds),
            line(Layout::Bitcos, |point| point.bitcos.seconds),
        ];
        save_chart(path, title, "milliseconds", &series, &context.progress)
    }
}

fn cpu_table(points: &[Point]) -> String {
    let rows = points.iter().map(|point| {
        let mut cells = vec![format!("{:.2}", point.zero_density)];
        for timing in [&point.two_bit, &point.bitcos] {
            cells.push(format!("{:.3}", 1e3 * timing.seconds));
            cells.push(format!("{:.1}", timing.bytes_per_second / 1e9));
        }
        cells.push(format!("{:.2}", point.speedup));
        cells
    });
    table(&["zeros", "2-bit ms", "GB/s", "BITCOS ms", "GB/s", "speed-up"], rows)
}

fn wgpu_table(report: &Report) -> String {
    let rows = report.points.iter().map(|point| {
        let mut cells = vec![format!("{:.2}", point.zero_density)];
        for timing in [&point.two_bit, &point.bitcos] {
            let share = timing.bytes_per_second / report.read_bytes_per_second;
            cells.push(format!("{:.1}", 1e6 * timing.seconds));
            cells.push(format!("{:.0}%", 100.0 * share));
        }
        cells.push(format!("{:.2}", point.speedup));
        cells
    });
    table(&["zeros", "2-bit us", "of read", "BITCOS us", "of read", "speed-up"], rows)
}

fn cuda_table(report: &cuda::gemv::Report) -> String {
    let bandwidth = report.read_bytes_per_second;
    let microseconds = |timing: &Timing| format!("{:.1}", 1e6 * timing.seconds);
    let rows = report.points.iter().map(|point| {
        let layouts = &point.layouts;
        let mut cells = vec![format!("{:.2}", layouts.zero_density)];
        for timing in [&layouts.two_bit, &layouts.bitcos] {
            cells.push(microseconds(timing));
            cells.push(format!("{:.0}%", 100.0 * timing.bytes_per_second / bandwidth));
            cells.push(cell(report.cublas_f16_seconds.map(|cublas| cublas / timing.seconds), 2));
        }
        cells.push(format!("{:.2}", layouts.speedup));
        cells.push(microseconds(&point.bitcos_one_table));
        cells.push(microseconds(&point.bitcos_no_table));
        cells
    });
    let headings = [
        "zeros",
        "2-bit us",
        "of read",
        "x cuBLAS",
        "BITCOS us",
        "of read",
        "x cuBLAS",
        "speed-up",
        "one table us",
        "no table us",
    ];
    table(&headings, rows)
}
