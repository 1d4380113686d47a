//! Puts a model's weights on the device.
//!
//! Matrices that take the same input are packed as one, and only the graph knows which those are.
//! So loading merely notes each tensor, and one walk of the graph with an [`Uploader`] packs them.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tritpack_kernels::Layout;
use tritpack_kernels::cuda::{self, Gpu, Matrix, Part, Stack};
use tritpack_ternary::{Experts, Progress, Result, Role, Survey, Tensor};

use crate::backend::{Backend, Buffer, Mixture, Projection, Weights};

pub(super) type Vector = cuda::Buffer<f32>;

pub(super) struct OnDevice {
    pub gpu: Gpu,
    pub vector_bytes: AtomicU64,
}

/// A tensor of the graph. The first of those that are packed together holds them all.
pub(super) struct Noted {
    tensor: Tensor,
    survey: Option<Survey>,
    packed: OnceLock<Matrix>,
}

impl Noted {
    pub fn new(tensor: &Tensor, survey: Option<&Survey>) -> Self {
        Self { tensor: tensor.clone(), survey: survey.cloned(), packed: OnceLock::new() }
    }

    pub fn packed(&self) -> &Matrix {
        self.packed.get().expect("the uploader has walked the graph")
    }

    fn part(&self) -> Part<'_> {
        (&self.tensor, self.survey.as_ref())
    }
}

impl Weights for OnDevice {
    type Vector = Vector;
    type Matrix = Noted;
    type Stack = Noted;

    fn vector(&self, values: Vec<f32>) -> Result<Vector> {
        self.vector_bytes.fetch_add(size_of_val(&values[..]) as u64, Relaxed);
        self.gpu.upload(&values)
    }

    /// There is one rank, so the rows are all of them.
    fn matrix(&self, tensor: &Tensor, _: Range<usize>, survey: Option<&Survey>) -> Result<Noted> {
        Ok(Noted::new(tensor, survey))
    }

    fn stack(&self, tensor: &Tensor, _: Range<usize>, survey: Option<&Survey>) -> Result<Noted> {
        Ok(Noted::new(tensor, survey))
    }
}

/// The layout of a tensor. The vocabulary's rows are looked up, which BITCOS does not allow.
pub(super) fn layout_of(role: Role, wanted: Layout) -> Layout {
    if role.is_vocabulary() { Layout::TwoBit } else { wanted }
}

pub(super) struct Uploader<'a> {
    pub gpu: &'a Gpu,
    pub layout: Layout,
    pub experts: Option<Experts>,
    pub progress: &'a Progress,
    pub bytes: u64,
    pub bytes_per_token: u64,
}

impl Uploader<'_> {
    fn pack(&mut self, first: &Noted, stack: Stack) -> Result<()> {
        let role = first.tensor.role();
        let matrix = Matrix::load(self.gpu, stack, layout_of(role, self.layout), self.progress)?;
        let bytes = first.packed.get_or_init(|| matrix).bytes();
        self.bytes += bytes;
        self.bytes_per_token += match (role, self.experts) {
            (Role::Experts, Some(Experts { count, used })) => bytes * used as u64 / count as u64,
            _ => bytes,
        };
        Ok(())
    }

    pub fn pack_alone(&mut self, matrix: &Noted) -> Result<()> {
        self.pack(matrix, Stack::Rows(&[matrix.part()]))
    }
}

impl Backend<OnDevice> for Uploader<'_> {
    fn project(
        &mut self,
        _: Buffer,
        _: Option<&Vector>,
        projection: Projection<'_, Noted>,
    ) -> Result<()> {
        match projection {
            Projection::Qkv(all) => {
                self.pack(&all[0], Stack::Rows(&all.each_ref().map(Noted::part)))
            }
            Projection::Gated([gate, up]) => {
                self.pack(gate, Stack::Gated(&[gate.part(), up.part()]))
            }
            Projection::Residual(matrix) | Projection::Head(matrix) => self.pack_alone(matrix),
        }
    }

    fn attend(&mut self, _: usize, _: Option<&[Vector; 2]>) -> Result<()> {
        Ok(())
    }

    fn experts(&mut self, _: &Vector, mixture: &Mixture<OnDevice>) -> Result<()> {
        let Mixture { router, experts: [gate, up, down] } = mixture;
        self.pack_alone(router)?;
        self.pack(gate, Stack::Gated(&[gate.part(), up.part()]))?;
        self.pack_alone(down)
    }
}
