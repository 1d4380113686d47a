//! Square products. They start from int8 activations, as those of cuBLAS do.

use serde::Serialize;
use tritpack_kernels::ComputeLayout;
use tritpack_kernels::gpu::cuda::baselines::{self, Precision, median_seconds};
use tritpack_kernels::gpu::cuda::{Handle, exact};
use tritpack_kernels::probe::random_tensor;
use tritpack_ternary::{Progress, Result, Shape, Tensor};

use super::activations::random_activations;
use crate::check::check_products;
use crate::gemm::operations_per_second;
use crate::operands::{LAYOUTS, USUAL_ZERO_DENSITY};

/// One token in this many is checked, counting from the last. A prime step lands on a different
/// place in each tile.
const TOKEN_STEP: usize = 127;

/// One layout at one size.
#[derive(Debug, Serialize)]
pub struct Point {
    /// The number of tokens, of rows and of columns.
    pub size: usize,
    /// Always `cuda`.
    pub kernel: &'static str,
    /// The layout's name.
    pub layout: &'static str,
    /// The median time of one product.
    pub seconds: f64,
    /// A multiply and an add count as two operations.
    pub operations_per_second: f64,
    /// The speed of cuBLAS for the same shape in int8.
    pub cublas_int8_operations_per_second: Option<f64>,
}

/// Square products on a card.
#[derive(Debug, Serialize)]
pub struct Report {
    /// The card's name.
    pub hardware: String,
    /// One for each size and layout.
    pub points: Vec<Point>,
}

/// Times both layouts at each of `sizes`.
pub fn measure(sizes: &[usize], progress: &Progress) -> Result<Report> {
    let handle = Handle::open()?;
    let mut points = Vec::new();
    progress.begin("multiplying", sizes.len() as u64);
    for &size in sizes {
        let tensor = random_tensor("weights", Shape::of(&[size, size])?, USUAL_ZERO_DENSITY, size)?;
        let activations = random_activations(size * size);
        let speed = |seconds| operations_per_second(size, seconds);
        let cublas = baselines::cublas_seconds(&handle, Precision::Int8, [size; 3])?;
        for layout in LAYOUTS {
            let seconds = time(&handle, &tensor, layout, &activations)?;
            points.push(Point {
                size,
                kernel: "cuda",
                layout: layout.name(),
                seconds,
                operations_per_second: speed(seconds),
                cublas_int8_operations_per_second: cublas.map(speed),
            });
        }
        progress.advance(1)?;
    }
    Ok(Report { hardware: handle.card().name.clone(), points })
}

/// Checks the product of `tensor` with `activations`, and returns the seconds that it takes.
fn time(
    handle: &Handle,
    tensor: &Tensor,
    layout: ComputeLayout,
    activations: &[i8],
) -> Result<f64> {
    let matrix = exact::load(handle, tensor, layout)?;
    let mut operands = exact::Operands::new(handle, &matrix, activations)?;
    operands.multiply()?;
    let products = operands.products()?;
    let tokens = activations.chunks(tensor.shape.columns());
    let results = products.chunks(tensor.shape.rows());
    for (token, products) in tokens.zip(results).rev().step_by(TOKEN_STEP) {
        check_products("cuda", tensor, token, products)?;
    }
    median_seconds(handle, || operands.multiply())
}
