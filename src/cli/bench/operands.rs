//! Random operands for the kernel benchmarks, and the check that precedes every timing.

use std::time::{Duration, Instant};

use tritpack_kernels::{Input, Kernel, Matrix, Pool, Products, exact, probe};
use tritpack_ternary::{Activations, Shape, Tensor};

use crate::{Error, Layout, Result};

pub(super) const LAYOUTS: [Layout; 2] = [Layout::TwoBit, Layout::Bitcos];

/// Compares a token's products, at both ends and in between, with plain sums over the weights.
pub(super) fn check_products(
    kernel: &str,
    tensor: &Tensor,
    token: &[i8],
    products: &[f32],
) -> Result<()> {
    let (rows, mut weights) = (tensor.shape.rows(), vec![0.0; tensor.shape.columns()]);
    for row in (0..rows).filter(|&row| row < 32 || row + 32 >= rows || row % 251 == 0) {
        tensor.read_values(row..row + 1, &mut weights)?;
        let terms = weights.iter().zip(token).map(|(&w, &x)| f64::from(w) * f64::from(x));
        let (sum, size) =
            terms.fold((0.0, 0.0), |(sum, size), term| (sum + term, size + term.abs()));
        // The integer sums are exact, and only their scaled total is rounded, in f32.
        let is_right = (f64::from(products[row]) - sum).abs() <= 1e-6 * size;
        if !is_right {
            let message = format!("the {kernel} kernel gives a wrong sum in row {row}");
            return Err(Error::fault("kernel", message, "use another --kernel or --device"));
        }
    }
    Ok(())
}

/// A random matrix in both layouts, and int8 tokens to multiply it with.
pub(super) struct Operands {
    tensor: Tensor,
    matrices: Vec<Matrix>,
    tokens: Vec<Vec<i8>>,
    inputs: Vec<Input>,
}

impl Operands {
    /// `group` columns share a weight scale.
    pub fn new(
        [tokens, rows, columns]: [usize; 3],
        zero_density: f64,
        group: usize,
    ) -> Result<Self> {
        let tensor =
            probe::random_tensor("weights", Shape::of(&[rows, columns])?, zero_density, group)?;
        let load = |layout| exact::load(&tensor, layout, Activations::Token);
        let (two_bit, bitcos) = rayon::join(|| load(LAYOUTS[0]), || load(LAYOUTS[1]));
        let (matrices, mut random) = (vec![two_bit?, bitcos?], fastrand::Rng::with_seed(0));
        let tokens: Vec<Vec<i8>> =
            (0..tokens).map(|_| (0..columns).map(|_| random.i8(..)).collect()).collect();
        let inputs = tokens.iter().map(|token| Input::from_int8(&matrices[0], token)).collect();
        Ok(Self { tensor, matrices, tokens, inputs })
    }

    /// The matrix in one of the [`LAYOUTS`].
    pub fn matrix(&self, layout: usize) -> &Matrix {
        &self.matrices[layout]
    }

    fn check(&self, kernel: Kernel, layout: usize, inputs: &[&Input]) -> Result<()> {
        let (matrix, mut products) = (self.matrix(layout), Products::default());
        matrix.multiply(kernel, 0..matrix.rows(), inputs, &mut products);
        [0, inputs.len() - 1].into_iter().try_for_each(|token| {
            check_products(kernel.name(), &self.tensor, &self.tokens[token], products.of(token))
        })
    }

    /// The best time in seconds for each layout, from alternating runs over about `budget`.
    pub fn time(&self, pool: &mut Pool, kernel: Kernel, budget: Duration) -> Result<[f64; 2]> {
        let inputs: Vec<&Input> = self.inputs.iter().collect();
        (0..2).try_for_each(|layout| self.check(kernel, layout, &inputs))?;
        let (start, mut best) = (Instant::now(), [Duration::MAX; 2]);
        while best[0] == Duration::MAX || start.elapsed() < budget {
            for (best, matrix) in best.iter_mut().zip(&self.matrices) {
                *best = probe::time_product(pool, kernel, matrix, &inputs).min(*best);
            }
        }
        Ok(best.map(|time| time.as_secs_f64()))
    }
}
