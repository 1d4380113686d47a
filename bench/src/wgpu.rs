//! The benchmarks' measurements on any GPU.

use tritpack_kernels::gpu::gemv::Gemv;
use tritpack_kernels::gpu::wgpu::{Handle, Wgpu, probe};
use tritpack_kernels::probe::random_tensor;
use tritpack_ternary::{Activations, Progress, Result, Shape};

use crate::check::check_products;
use crate::cuda::activations::random_activations;
use crate::gemv::{Point, Report, Sweep, Timing};
use crate::operands::{GEMV_GROUP, LAYOUTS};

/// The bytes that the chosen adapter reads in a second.
pub(crate) fn read_bandwidth() -> Result<f64> {
    probe::read_bandwidth(&Handle::open()?)
}

/// Checks and times the decoder's own GEMV, in both layouts, at each zero density of `sweep`.
pub fn gemv(sweep: Sweep, progress: &Progress) -> Result<Report> {
    let Sweep { rows, columns, zero_densities } = sweep;
    let handle = Handle::open()?;
    let mut gpu = Wgpu::new(&handle, Activations::Token)?;
    let shape = Shape::of(&[rows, columns])?;
    let token = random_activations(columns);
    let values: Vec<f32> = token.iter().copied().map(f32::from).collect();
    progress.begin("multiplying", zero_densities.len() as u64);
    let mut points = Vec::new();
    for &zero_density in zero_densities {
        let tensor = random_tensor("weights", shape.clone(), zero_density, GEMV_GROUP)?;
        let [two_bit, bitcos] = LAYOUTS.map(|layout| -> Result<Timing> {
            let mut gemv = Gemv::new(&mut gpu, &tensor, layout, &values)?;
            check_products("wgpu", &tensor, &token, &gemv.products()?)?;
            Ok(Timing::new(
                gemv.bytes(),
                gemv.seconds(|work| probe::median_seconds(&handle, work))?,
            ))
        });
        points.push(Point::new(zero_density, two_bit?, bitcos?));
        progress.advance(1)?;
    }
    Ok(Report {
        hardware: handle.adapter().name(),
        kernel: "wgpu",
        rows,
        columns,
        read_bytes_per_second: probe::read_bandwidth(&handle)?,
        points,
    })
}
