//! Random operands for the kernel benchmarks, and their timing on a CPU.

use std::time::{Duration, Instant};

use tritpack_kernels::{ComputeLayout, Input, Kernel, Matrix, Pool, Products, exact, probe};
use tritpack_ternary::{Activations, Result, Shape, Tensor};

use crate::check::check_products;

/// The share of zeros where a benchmark does not sweep it. Published models have 30% to 51%.
pub const USUAL_ZERO_DENSITY: f64 = 0.4;

/// The columns that share a weight scale in a GEMV, as in the BITCOS paper's sweep.
pub(crate) const GEMV_GROUP: usize = 128;

/// The layouts, in the order of every pair of results.
pub(crate) const LAYOUTS: [ComputeLayout; 2] = [ComputeLayout::TwoBit, ComputeLayout::Bitcos];

/// A random matrix in both [`LAYOUTS`], and int8 tokens to multiply it with.
pub(crate) struct Operands {
    tensor: Tensor,
    matrices: [Matrix; 2],
    tokens: Vec<Vec<i8>>,
    inputs: Vec<Input>,
}

impl Operands {
    /// Makes the same operands on every run. `group` columns share a weight scale.
    pub fn new(
        [tokens, rows, columns]: [usize; 3],
        zero_density: f64,
        group: usize,
    ) -> Result<Self> {
        let shape = Shape::of(&[rows, columns])?;
        let tensor = probe::random_tensor("weights", shape, zero_density, group)?;
        let load = |layout| exact::load(&tensor, layout, Activations::Token);
        let (two_bit, bitcos) =
            rayon::join(|| load(ComputeLayout::TwoBit), || load(ComputeLayout::Bitcos));
        let matrices = [two_bit?, bitcos?];
        let mut random = fastrand::Rng::with_seed(0);
        let tokens: Vec<Vec<i8>> =
            (0..tokens).map(|_| (0..columns).map(|_| random.i8(..)).collect()).collect();
        let inputs = tokens.iter().map(|token| Input::from_int8(&matrices[0], token)).collect();
        Ok(Self { tensor, matrices, tokens, inputs })
    }

    /// The size of the matrix in each layout.
    pub fn bytes(&self) -> [u64; 2] {
        self.matrices.each_ref().map(Matrix::bytes)
    }

    /// The best time in seconds for each layout, from runs that alternate for about `budget`. Each
    /// layout is checked first, and is timed at least once.
    pub fn time(&self, pool: &mut Pool, kernel: Kernel, budget: Duration) -> Result<[f64; 2]> {
        let inputs: Vec<&Input> = self.inputs.iter().collect();
        self.matrices.iter().try_for_each(|matrix| self.check(kernel, matrix, &inputs))?;
        let start = Instant::now();
        let mut best = [Duration::MAX; 2];
        while best[0] == Duration::MAX || start.elapsed() < budget {
            for (best, matrix) in best.iter_mut().zip(&self.matrices) {
                *best = probe::time_product(pool, kernel, matrix, &inputs).min(*best);
            }
        }
        Ok(best.map(|time| time.as_secs_f64()))
    }

    /// Checks the products of the first token and of the last.
    fn check(&self, kernel: Kernel, matrix: &Matrix, inputs: &[&Input]) -> Result<()> {
        let mut products = Products::default();
        matrix.multiply(kernel, 0..matrix.rows(), inputs, &mut products);
        [0, inputs.len() - 1].into_iter().try_for_each(|token| {
            check_products(kernel.name(), &self.tensor, &self.tokens[token], products.of(token))
        })
    }
}
