//! A projection: a norm, rounding, the product with a matrix, and what becomes of the result.

use tritpack_ternary::{Activations, Result};

use super::abi::{self, FUSED_BLOCK, WORKERS};
use super::matrix::{Kind, Matrix};
use super::pass::FEW_TOKENS;
use super::product::{Product, Projector, Routes, output};
use super::step::{self, Step};
use super::{Buffer, Cuda};
use crate::gpu::{Branch, Finish, Input, Transform};

impl Projector {
    pub fn project(
        &mut self,
        branches: &[Branch<Cuda>],
        input: Input<Cuda>,
        finish: Finish,
        out: &mut Buffer<f32>,
    ) -> Result<()> {
        let tokens = input.rows;
        let width = branches.iter().map(|branch| branch.matrix.outputs).sum();
        match (branches, finish) {
            ([only], _) => {
                self.side_by_side(branches, input, only.matrix.output(finish, out, tokens)?)
            }
            ([gate, _], Finish::Gate(_)) => {
                let products = output(Finish::Store(1.0), &mut self.ungated, tokens, width)?;
                self.side_by_side(branches, input, products)?;
                let out = output(finish, out, tokens, gate.matrix.outputs)?;
                let grid = [tokens, gate.matrix.outputs.div_ceil(WORKERS)];
                let argument = abi::Gating { products: products.values, out };
                self.handle.launch(Step::new(step::Kind::GateRows, grid, &argument));
                Ok(())
            }
            _ => self.side_by_side(branches, input, output(finish, out, tokens, width)?),
        }
    }

    fn side_by_side(
        &mut self,
        branches: &[Branch<Cuda>],
        input: Input<Cuda>,
        out: abi::Output,
    ) -> Result<()> {
        let tokens = input.rows;
        // A delta-net's small dense matrix is its last branch. In a pass it goes first, to run beside
        // a transform. In a large batch it stays last, to run beside the GEMM.
        let mut order: Vec<_> = branches.iter().enumerate().collect();
        if tokens <= FEW_TOKENS {
            order.reverse();
        }
        for (index, &branch) in order {
            let earlier: usize = branches[..index].iter().map(|own| own.matrix.outputs).sum();
            let out = abi::Output {
                values: out.values + (earlier * size_of::<f32>()) as abi::Address,
                width: branch.matrix.outputs as u32,
                ..out
            };
            let input = self.input(branch.matrix, input, 1);
            let product = Product { input, out, tokens, jobs: tokens, routes: Routes::default() };
            let follows_gemm = branches[..index].last().is_some_and(
                |last| matches!(&last.matrix.kind, Kind::Ternary(own) if own.needs_gemm(tokens)),
            );
            match (&branch.matrix.kind, branch.transform) {
                (Kind::Dense(matrix), None) => matrix.multiply(self, &product, follows_gemm)?,
                _ => self.multiply(branch, product)?,
            }
            let uses_scratch =
                branch.transform.is_some() || matches!(branch.matrix.kind, Kind::Ternary(_));
            if tokens <= FEW_TOKENS && index > 0 && !uses_scratch {
                self.handle.let_next_overlap();
            }
        }
        Ok(())
    }

    /// An input of `matrix` as the kernels take it.
    pub(super) fn input(
        &self,
        matrix: &Matrix,
        input: Input<Cuda>,
        jobs_per_row: usize,
    ) -> abi::Input {
        let Input { values, first_row, rows, norm } = input;
        let columns = matrix.columns;
        abi::Input {
            values: values.span(first_row * columns, rows * columns),
            norm: norm.map_or(0, |norm| norm.weights.span(0, columns)),
            columns: columns as u32,
            epsilon: norm.map_or(0.0, |norm| norm.epsilon),
            per_token: (self.activations == Activations::Token).into(),
            jobs_per_row: jobs_per_row.into(),
            padding: 0,
        }
    }

    /// Takes the product's input through the branch's transform, and multiplies it.
    pub(super) fn multiply(&mut self, branch: Branch<Cuda>, mut product: Product) -> Result<()> {
        if let (Some(Transform::Rotation(rotation)), Kind::Ternary(matrix)) =
            (branch.transform, &branch.matrix.kind)
            && rotation.block == FUSED_BLOCK
            && matrix.has_whole_groups(&product)
            && matrix.needs_gemm(product.tokens)
        {
            let signs = rotation.signs.device.span(0, branch.matrix.columns);
            let rounded = matrix.round_by_group(self, &product, Some(signs))?;
            return matrix.gemm(self, &product, rounded);
        }
        if let Some(transform) = branch.transform {
            product.input = self.transform(product.input, product.rows(), transform)?;
        }
        match &branch.matrix.kind {
            Kind::Ternary(matrix) => matrix.multiply(self, &product),
            Kind::Dense(matrix) => matrix.multiply(self, &product, false),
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
        output(finish, out, jobs, self.outputs)
    }
}
