//! The sweep over zero density, with the decoder's own GEMV.

use serde::Serialize;
use tritpack_kernels::Layout;
use tritpack_kernels::cuda::Unpacking::{self, NoTable, OneTable, TablePerLane};
use tritpack_kernels::cuda::peers::{self, Precision, median_seconds};
use tritpack_kernels::cuda::{Finish, Gpu, Input, Matrix, Stack, Workspace};
use tritpack_kernels::probe::random_tensor;
use tritpack_ternary::{Activations, Progress, Result, Shape, Survey, Tensor};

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
    let gpu = Gpu::open()?;
    let shape = Shape::of(&[rows, columns])?;
    gpu.require("the matrix in F16", 2 * shape.weights())?;
    progress.begin("multiplying", zero_densities.len() as u64);
    let mut points = Vec::new();
    for &zero_density in zero_densities {
        let tensor = random_tensor("weights", shape.clone(), zero_density, GEMV_GROUP)?;
        let survey = Survey::of(&tensor, &Progress::default())?;
        let [two_bit] = time(&gpu, &tensor, &survey, Layout::TwoBit, [TablePerLane])?;
        let [bitcos, bitcos_one_table, bitcos_no_table] =
            time(&gpu, &tensor, &survey, Layout::Bitcos, [TablePerLane, OneTable, NoTable])?;
        let layouts = gemv::Point::new(zero_density, two_bit, bitcos);
        points.push(Point { layouts, bitcos_one_table, bitcos_no_table });
        progress.advance(1)?;
    }
    Ok(Report {
        hardware: gpu.card().name.clone(),
        kernel: "cuda",
        rows,
        columns,
        read_bytes_per_second: peers::read_bandwidth(&gpu)?,
        cublas_f16_seconds: peers::cublas_seconds(&gpu, Precision::F16, [1, rows, columns])?,
        points,
    })
}

/// Checks and times the GEMV with each of `unpackings`. The time includes rounding the input.
fn time<const N: usize>(
    gpu: &Gpu,
    tensor: &Tensor,
    survey: &Survey,
    layout: Layout,
    unpackings: [Unpacking; N],
) -> Result<[Timing; N]> {
    let activations = random_activations(tensor.shape.columns());
    let values = gpu.upload(&activations.iter().copied().map(f32::from).collect::<Vec<_>>())?;
    let load =
        || Matrix::load(gpu, Stack::Rows(&[(tensor, Some(survey))]), layout, &Progress::default());
    // Two copies take turns, so that neither is in the cache when its turn comes.
    let mut copies = [load()?, load()?];
    let mut space = Workspace::new(gpu, Activations::Token, 0.0);
    let mut seconds = [0.0; N];
    for (seconds, unpacking) in seconds.iter_mut().zip(unpackings) {
        copies.iter_mut().for_each(|matrix| matrix.unpack_with(unpacking));
        let mut multiply = |matrix, out: &mut _| {
            let input = Input { values: &values, tokens: 0..1, norm: None };
            space.project(matrix, input, Finish::Store(1.0), out)
        };
        let mut out = gpu.buffer();
        multiply(&copies[0], &mut out)?;
        let mut products = vec![0.0; tensor.shape.rows()];
        out.read(&mut products)?;
        check_products("cuda", tensor, &activations, &products)?;
        let multiply_copies = || copies.iter().try_for_each(|matrix| multiply(matrix, &mut out));
        *seconds = median_seconds(gpu, multiply_copies)? / copies.len() as f64;
    }
    Ok(seconds.map(|seconds| Timing::new(copies[0].bytes(), seconds)))
}
