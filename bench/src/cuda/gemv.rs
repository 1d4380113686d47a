//! The sweep over zero density, with the decoder's own GEMV.

use serde::Serialize;
use tritpack_kernels::ComputeLayout;
use tritpack_kernels::gpu::cuda::Unpacking::{self, NoTable, OneTable, TablePerLane};
use tritpack_kernels::gpu::cuda::baselines::{self, Precision, median_seconds};
use tritpack_kernels::gpu::cuda::{Cuda, Handle};
use tritpack_kernels::gpu::gemv::Gemv;
use tritpack_kernels::probe::random_tensor;
use tritpack_ternary::{Activations, Progress, Result, Shape, Tensor};

use super::activations::random_activations;
use crate::check::check_products;
use crate::gemv::{self, Sweep, Timing};
use crate::operands::GEMV_GROUP;

/// Every way to multiply at one zero density.
#[derive(Debug, Serialize)]
pub struct Point {
    /// Both layouts, as the decoder multiplies them.
    #[serde(flatten)]
    pub layouts: gemv::Point,
    /// BITCOS unpacked through one table that all lanes share.
    pub bitcos_one_table: Timing,
    /// BITCOS unpacked by arithmetic.
    pub bitcos_no_table: Timing,
}

/// A sweep on a card.
#[derive(Debug, Serialize)]
pub struct Report {
    /// The card's name.
    pub hardware: String,
    /// Always `cuda`.
    pub kernel: &'static str,
    /// Rows of each matrix.
    pub rows: usize,
    /// Columns of each matrix.
    pub columns: usize,
    /// How fast the card reads its memory when it does nothing else.
    pub read_bytes_per_second: f64,
    /// The time of cuBLAS for the same shape in F16.
    pub cublas_f16_seconds: Option<f64>,
    /// One for each zero density.
    pub points: Vec<Point>,
}

/// Times both layouts at each zero density of `sweep`.
pub fn measure(sweep: Sweep, progress: &Progress) -> Result<Report> {
    let Sweep { rows, columns, zero_densities } = sweep;
    let handle = Handle::open()?;
    let shape = Shape::of(&[rows, columns])?;
    handle.require("the matrix in F16", 2 * shape.weights())?;
    progress.begin("multiplying", zero_densities.len() as u64);
    let mut points = Vec::new();
    for &zero_density in zero_densities {
        let tensor = random_tensor("weights", shape.clone(), zero_density, GEMV_GROUP)?;
        let [two_bit] = time(&handle, &tensor, ComputeLayout::TwoBit, [TablePerLane])?;
        let [bitcos, bitcos_one_table, bitcos_no_table] =
            time(&handle, &tensor, ComputeLayout::Bitcos, [TablePerLane, OneTable, NoTable])?;
        let layouts = gemv::Point::new(zero_density, two_bit, bitcos);
        points.push(Point { layouts, bitcos_one_table, bitcos_no_table });
        progress.advance(1)?;
    }
    Ok(Report {
        hardware: handle.card().name.clone(),
        kernel: "cuda",
        rows,
        columns,
        read_bytes_per_second: baselines::read_bandwidth(&handle)?,
        cublas_f16_seconds: baselines::cublas_seconds(&handle, Precision::F16, [1, rows, columns])?,
        points,
    })
}

/// Checks and times the GEMV with each of `unpackings`. The time includes rounding the input.
fn time<const N: usize>(
    handle: &Handle,
    tensor: &Tensor,
    layout: ComputeLayout,
    unpackings: [Unpacking; N],
) -> Result<[Timing; N]> {
    let activations = random_activations(tensor.shape.columns());
    let values: Vec<f32> = activations.iter().copied().map(f32::from).collect();
    let mut gpu = Cuda::new(handle, Activations::Token);
    let mut gemv = Gemv::new(&mut gpu, tensor, layout, &values)?;
    let mut seconds = [0.0; N];
    for (seconds, unpacking) in seconds.iter_mut().zip(unpackings) {
        gemv.copies.iter_mut().for_each(|matrix| matrix.unpack_with(unpacking));
        check_products("cuda", tensor, &activations, &gemv.products()?)?;
        *seconds = gemv.seconds(|work| median_seconds(handle, work))?;
    }
    Ok(seconds.map(|seconds| Timing::new(gemv.bytes(), seconds)))
}
