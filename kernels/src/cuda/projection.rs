//! A projection: a norm, rounding, the product with a matrix, and what becomes of the result.

use tritpack_ternary::{Activations, Result};

use super::matrix::{Kind, Matrix};
use super::product::{Finish, Input, Product, Routes, Workspace};
use super::{Buffer, abi};

impl Workspace {
    /// Queues a product, whose rows go to the start of `out`.
    pub fn project(
        &mut self,
        matrix: &Matrix,
        input: Input,
        finish: Finish,
        out: &mut Buffer<f32>,
    ) -> Result<()> {
        let tokens = input.tokens.len();
        let out = matrix.output(finish, out, tokens)?;
        let input = self.input(matrix, input, 1);
        self.multiply(
            matrix,
            &Product { input, out, tokens, jobs: tokens, routes: Routes::default() },
        )
    }

    pub(super) fn input(&self, matrix: &Matrix, input: Input, jobs_per_row: usize) -> abi::Input {
        let Input { values, tokens, norm } = input;
        let columns = matrix.columns;
        abi::Input {
            values: values.span(tokens.start * columns, tokens.len() * columns),
            norm: norm.map_or(0, |norm| norm.span(0, columns)),
            columns: columns as u32,
            epsilon: self.epsilon,
            per_token: (self.activations == Activations::Token).into(),
            jobs_per_row: jobs_per_row as u32,
        }
    }

    pub(super) fn multiply(&mut self, matrix: &Matrix, product: &Product) -> Result<()> {
        match &matrix.kind {
            Kind::Ternary(matrix) => matrix.multiply(self, product),
            Kind::Dense(matrix) => matrix.multiply(self, product),
        }
    }
}

impl Matrix {
    pub(super) fn output(
        &self,
        finish: Finish,
        out: &mut Buffer<f32>,
        jobs: usize,
    ) -> Result<abi::Output> {
        assert_eq!(
            self.gated,
            matches!(finish, Finish::Gate(_)),
            "a gate needs its interleaved rows"
        );
        finish.output(out, jobs, self.outputs)
    }
}
