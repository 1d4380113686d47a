//! Launches `product.wgsl`: for each piece of a matrix, on as many jobs as a watchdog allows.

use tritpack_ternary::{Activations, Nonlinearity, Result};

use super::input::{Preparation, Prepared};
use super::kernel::{Launch, arguments};
use super::pack::TILE;
use super::sharing::Sharing;
use super::{Buffer, Gpu, Input, Matrix, Transform};

/// What becomes of the products.
#[derive(Clone, Copy, Debug)]
pub enum Finish {
    /// They are stored, times this.
    Store(f32),
    /// They are added to what is there, times this.
    Add(f32),
    /// Those of the gate go through this, and multiply the others.
    Gate(Nonlinearity),
}

/// A matrix, and what is done to its input first.
#[derive(Clone, Copy)]
pub struct Branch<'a> {
    /// What follows the input's norm.
    pub transform: Option<Transform<'a>>,
    /// The weights.
    pub matrix: &'a Matrix,
}

/// The experts that the rows of an input are multiplied with.
#[derive(Clone, Copy)]
pub(super) struct Routes<'a> {
    /// One for each job.
    pub experts: &'a Buffer,
    pub jobs_per_row: usize,
}

/// A product whose input is prepared.
struct Product<'a> {
    matrix: &'a Matrix,
    sharing: Sharing,
    input: Prepared<'a>,
    jobs: usize,
    routes: Option<Routes<'a>>,
    finish: Finish,
    faults: &'a Buffer,
    out: &'a Buffer,
    /// The length of a row of `out`, and where in it these products start.
    out_stride: usize,
    out_column: usize,
}

impl Product<'_> {
    /// The fields `finish`, `nonlinearity` and `amount` of the kernel's arguments.
    fn epilogue(&self) -> (usize, usize, f32) {
        let gating = if self.matrix.is_gated { 2 } else { 3 };
        match self.finish {
            Finish::Store(factor) => (0, 0, factor),
            Finish::Add(factor) => (1, 0, factor),
            Finish::Gate(Nonlinearity::Silu) => (gating, 0, 0.0),
            Finish::Gate(Nonlinearity::ClampedSilu(limit)) => (gating, 1, limit),
            Finish::Gate(Nonlinearity::SquaredRelu) => (gating, 2, 0.0),
        }
    }

    fn launch(&self, gpu: &Gpu) {
        let Self { matrix, sharing, ref input, jobs, routes, .. } = *self;
        let together = sharing.together;
        let jobs_per_row = routes.map_or(1, |routes| routes.jobs_per_row);
        let routed = [("ROUTED", routes.is_some().into())];
        let shared = [&sharing.constants()[..], &input.constants, &routed].concat();
        // Any buffer may stand in for one that is not read.
        let experts = routes.map_or(input.values, |routes| routes.experts);
        let (finish, nonlinearity, amount) = self.epilogue();
        for piece in &matrix.pieces {
            let raw = piece.kernels.raw.as_ref().filter(|_| sharing.rounds_input());
            let tiles = matrix.expert_tiles.min(piece.tiles.len());
            let job_work = tiles * TILE * matrix.columns;
            let most = gpu.items_per_dispatch(together * job_work) * together;
            for first_job in (0..jobs).step_by(most) {
                let count = most.min(jobs - first_job);
                gpu.launch(Launch {
                    kernel: raw.unwrap_or(&piece.kernels.ready),
                    constants: &[&piece.constants[..], &shared].concat(),
                    arguments: arguments![
                        matrix.segments,
                        piece.tiles.start,
                        piece.tiles.len(),
                        matrix.expert_tiles,
                        piece.headers,
                        first_job,
                        first_job + count - 1,
                        jobs_per_row,
                        matrix.outputs,
                        self.out_stride,
                        self.out_column,
                        finish,
                        nonlinearity,
                        amount,
                        matrix.columns,
                        input.stride,
                        input.epsilon,
                    ],
                    reads: &[&piece.units, &piece.extras, input.values, input.factors, experts],
                    writes: &[self.out, self.faults][..1 + usize::from(raw.is_some())],
                    grid: [count.div_ceil(together), tiles.div_ceil(sharing.teams), 1],
                    work: count * job_work,
                });
            }
        }
    }
}

/// The memory that products use again and again.
pub struct Workspace {
    gpu: Gpu,
    preparation: Preparation,
    /// What `faults.wgsl` reports of the pass.
    pub faults: Buffer,
}

impl Workspace {
    /// Inputs of ternary matrices will be rounded as `activations` says.
    pub fn new(gpu: &Gpu, activations: Activations) -> Result<Self> {
        let preparation = Preparation::new(gpu, activations)?;
        Ok(Self { gpu: gpu.clone(), preparation, faults: gpu.buffer(2)? })
    }

    /// Forgets the faults of the pass before.
    pub fn begin(&mut self) {
        self.faults.clear();
    }

    /// Fills `bytes` from a buffer. With the same wait it learns whether an activation of this pass
    /// was not finite, and the first layer that met a value too large for its cache.
    pub fn read(&self, buffer: &Buffer, bytes: &mut [u8]) -> Result<(bool, Option<usize>)> {
        let mut words = [0_u32; 2];
        self.gpu
            .read(&mut [(buffer, bytes), (&self.faults, bytemuck::bytes_of_mut(&mut words))])?;
        Ok((words[0] != 0, (words[1] != 0).then_some(!words[1] as usize)))
    }

    /// Multiplies `input` by each branch. Their products stand side by side in `out`, or else the
    /// first branch gates the second.
    pub fn project(
        &mut self,
        branches: &[Branch],
        input: Input,
        finish: Finish,
        out: &mut Buffer,
    ) -> Result<()> {
        self.project_by(branches, input, None, finish, out)
    }

    /// With `routes`, `out` gets a row for each job.
    pub(super) fn project_by(
        &mut self,
        branches: &[Branch],
        input: Input,
        routes: Option<Routes>,
        finish: Finish,
        out: &mut Buffer,
    ) -> Result<()> {
        let is_gated = matches!(finish, Finish::Gate(_));
        let side_by_side = if is_gated { &branches[..1] } else { branches };
        let out_stride = side_by_side.iter().map(|branch| branch.matrix.outputs).sum();
        let jobs = input.rows * routes.map_or(1, |routes| routes.jobs_per_row);
        out.reserve(jobs * out_stride)?;
        let mut out_column = 0;
        for (index, &Branch { transform, matrix }) in branches.iter().enumerate() {
            // A gate that is a branch of its own waits in `out` for the other.
            let is_lone_gate = is_gated && index + 1 < branches.len();
            let finish = if is_lone_gate { Finish::Store(1.0) } else { finish };
            let sharing = Sharing::new(self.gpu.limits(), matrix, jobs, routes.is_some());
            let stays_raw = sharing.rounds_input();
            let faults = &self.faults;
            let input =
                self.preparation.prepare(&self.gpu, faults, input, transform, matrix, stays_raw)?;
            Product {
                matrix,
                sharing,
                input,
                jobs,
                routes,
                finish,
                faults,
                out,
                out_stride,
                out_column,
            }
            .launch(&self.gpu);
            out_column += if is_gated { 0 } else { matrix.outputs };
        }
        Ok(())
    }
}
