//! One token times a ternary matrix, as the decoder does it: with the rounding of its input.

use tritpack_ternary::{Progress, Result, Survey, Tensor};

use super::{Branch, Finish, Gpu, Input, Stack};
use crate::ComputeLayout;

/// The operands of such a product, ready to be checked and timed.
pub struct Gemv<'a, G: Gpu> {
    gpu: &'a mut G,
    /// They are multiplied alternately, so that neither is read from the cache.
    pub copies: [G::Matrix; 2],
    rows: usize,
    token: G::Buffer,
    out: G::Buffer,
}

impl<'a, G: Gpu> Gemv<'a, G> {
    /// Puts `tensor` on the device in `layout`, with a `token` to multiply it by.
    pub fn new(
        gpu: &'a mut G,
        tensor: &Tensor,
        layout: ComputeLayout,
        token: &[f32],
    ) -> Result<Self> {
        let progress = Progress::default();
        let survey = Survey::of(tensor, &progress)?;
        let stack = Stack { tensors: &[(tensor, Some(&survey))], is_gated: false };
        let load = || gpu.load_matrix(stack, layout, &progress);
        let copies = [load()?, load()?];
        let rows = tensor.shape.rows();
        Ok(Self { copies, rows, token: gpu.upload(token)?, out: gpu.upload(&[])?, gpu })
    }

    /// The memory that a product reads.
    pub fn bytes(&self) -> u64 {
        G::matrix_bytes(&self.copies[0])
    }

    fn multiply_copies(&mut self) -> Result<()> {
        let input = Input::new(&self.token, 1, None);
        self.copies.iter().try_for_each(|matrix| {
            self.gpu.project(&[Branch::plain(matrix)], input, Finish::Store(1.0), &mut self.out)
        })
    }

    /// The product with each row.
    pub fn products(&mut self) -> Result<Vec<f32>> {
        self.multiply_copies()?;
        let mut products = vec![0.0; self.rows];
        self.gpu.read(&self.out, &mut products).map(|()| products)
    }

    /// The seconds of one product, given what measures those of one call of some work.
    pub fn seconds(
        &mut self,
        time: impl FnOnce(&mut dyn FnMut() -> Result<()>) -> Result<f64>,
    ) -> Result<f64> {
        Ok(time(&mut || self.multiply_copies())? / self.copies.len() as f64)
    }
}
