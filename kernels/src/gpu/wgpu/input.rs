//! Makes rows of activations ready for a product: norms, the rotation, and rounding to int8.

use tritpack_ternary::{Activations, Result};

use super::kernel::{Constant, Kernel, Launch, arguments, kernel};
use super::matrix::Operand;
use super::{Buffer, Handle, Matrix, Wgpu, dense, ternary};
use crate::gpu::{Input, Rotation, Transform, unsupported_shape};

const NORM: Kernel = kernel!("faults", "rows", "norm");
const ROTATE: Kernel = kernel!("faults", "rows", "rotate");
const ROUND: Kernel = kernel!("faults", "rows", "round");
const SPREAD: Kernel = kernel!("spread");

/// The columns that a workgroup norms, rounds or spreads.
const WORKGROUP_COLUMNS: usize = 1024;
/// A block of the rotation is kept in workgroup memory, of which this takes 16 KiB.
const LARGEST_BLOCK: usize = 4096;

/// Refuses a block that the kernel cannot take.
pub(super) fn check_rotation(block: usize) -> Result<()> {
    if block <= LARGEST_BLOCK {
        return Ok(());
    }
    let message = format!("--device wgpu rotates blocks of up to {LARGEST_BLOCK}, not {block}");
    Err(unsupported_shape(message))
}

/// An input as `rows.wgsl` reads it.
#[derive(Clone, Copy)]
struct Rows<'a> {
    input: Input<'a, Wgpu>,
    columns: usize,
    stride: usize,
    faults: &'a Buffer,
}

/// What one of the kernels that start with `rows.wgsl` adds to it.
struct Stage<'a> {
    kernel: &'a Kernel,
    constant: Option<Constant>,
    signs: Option<&'a Buffer>,
    writes: &'a [&'a Buffer],
    workgroup_columns: usize,
}

impl<'a> Rows<'a> {
    fn raw(self, activations: Activations) -> Prepared<'a> {
        let Input { values, norm, .. } = self.input;
        let is_per_token = activations == Activations::Token;
        Prepared {
            values,
            factors: norm.map_or(values, |norm| norm.weights),
            constants: [("NORMED", norm.is_some().into()), ("PER_TOKEN", is_per_token.into())],
            stride: self.stride,
            epsilon: norm.map_or(0.0, |norm| norm.epsilon),
        }
    }

    fn launch(self, handle: &Handle, stage: Stage) {
        let Input { values, rows, norm, .. } = self.input;
        let normed = ("NORMED", norm.is_some().into());
        let aligned = ("ALIGNED", self.columns.is_multiple_of(4).into());
        let constants = [Some(normed), Some(aligned), stage.constant];
        // Without a norm, any buffer may stand in for its weights.
        let reads = [Some(values), Some(norm.map_or(values, |norm| norm.weights)), stage.signs];
        handle.launch(Launch {
            kernel: stage.kernel,
            constants: &constants.into_iter().flatten().collect::<Vec<_>>(),
            arguments: arguments![self.columns, self.stride, norm.map_or(0.0, |own| own.epsilon)],
            reads: &reads.into_iter().flatten().collect::<Vec<_>>(),
            writes: &[stage.writes, &[self.faults]].concat(),
            grid: [self.columns.div_ceil(stage.workgroup_columns), rows, 1],
            work: 0,
        });
    }

    /// The rows that a stage has written to `values` from these.
    fn moved_to(self, values: &'a Buffer, stride: usize) -> Self {
        let input = Input::new(values, self.input.rows, None);
        Self { input, stride, ..self }
    }

    fn norm(self, handle: &Handle, out: &'a mut Buffer) -> Result<Self> {
        let stride = self.columns.next_multiple_of(dense::SEGMENT);
        out.reserve(self.input.rows * stride)?;
        let stage = Stage {
            kernel: &NORM,
            constant: None,
            signs: None,
            writes: &[out],
            workgroup_columns: WORKGROUP_COLUMNS,
        };
        self.launch(handle, stage);
        Ok(self.moved_to(out, stride))
    }

    fn rotate(
        self,
        handle: &Handle,
        rotation: Rotation<Wgpu>,
        out: &'a mut Buffer,
    ) -> Result<Self> {
        out.reserve(self.input.rows * self.columns)?;
        let stage = Stage {
            kernel: &ROTATE,
            constant: Some(("BLOCK", rotation.block)),
            signs: Some(&rotation.signs.device),
            writes: &[out],
            workgroup_columns: rotation.block,
        };
        self.launch(handle, stage);
        Ok(self.moved_to(out, self.columns))
    }

    fn round(self, handle: &Handle, activations: Activations, out: &mut Ready) -> Result<()> {
        let groups = self.input.rows * self.columns.div_ceil(ternary::SEGMENT);
        out.values.reserve(groups * ternary::SEGMENT / 4)?;
        out.scales.reserve(groups)?;
        let stage = Stage {
            kernel: &ROUND,
            constant: Some(("PER_TOKEN", (activations == Activations::Token).into())),
            signs: None,
            writes: &[&out.values, &out.scales],
            workgroup_columns: WORKGROUP_COLUMNS,
        };
        self.launch(handle, stage);
        Ok(())
    }
}

/// Activations as a product reads them: floats, or int8 codes with their scales.
struct Ready {
    values: Buffer,
    scales: Buffer,
}

impl Ready {
    fn new(handle: &Handle) -> Result<Self> {
        Ok(Self { values: handle.buffer(0)?, scales: handle.buffer(0)? })
    }

    fn prepared(&self) -> Prepared<'_> {
        let constants = [("NORMED", 0), ("PER_TOKEN", 0)];
        Prepared { values: &self.values, factors: &self.scales, constants, stride: 0, epsilon: 0.0 }
    }
}

/// What a product is given of its input. The last three fields matter only to a raw one.
pub(super) struct Prepared<'a> {
    pub values: &'a Buffer,
    /// The scales of ready codes, or the weights of a raw input's norm.
    pub factors: &'a Buffer,
    pub constants: [Constant; 2],
    pub stride: usize,
    pub epsilon: f32,
}

/// The memory that inputs are prepared in.
pub(super) struct Preparation {
    activations: Activations,
    transformed: Buffer,
    ready: Ready,
    spread: Ready,
}

impl Preparation {
    pub fn new(handle: &Handle, activations: Activations) -> Result<Self> {
        let transformed = handle.buffer(0)?;
        Ok(Self {
            activations,
            transformed,
            ready: Ready::new(handle)?,
            spread: Ready::new(handle)?,
        })
    }

    /// An input that `stays_raw` leaves its last norm and its rounding to the product.
    pub fn prepare<'a>(
        &'a mut self,
        handle: &Handle,
        faults: &'a Buffer,
        input: Input<'a, Wgpu>,
        transform: Option<Transform<'a, Wgpu>>,
        matrix: &Matrix,
        stays_raw: bool,
    ) -> Result<Prepared<'a>> {
        let mut rows = Rows { input, columns: matrix.columns, stride: matrix.columns, faults };
        match transform {
            Some(Transform::Norm(second)) => {
                if input.norm.is_some() {
                    rows = rows.norm(handle, &mut self.transformed)?;
                }
                rows.input.norm = Some(second);
            }
            Some(Transform::Rotation(rotation)) => {
                rows = rows.rotate(handle, rotation, &mut self.transformed)?;
            }
            None => {}
        }
        if stays_raw {
            return Ok(rows.raw(self.activations));
        }
        match &matrix.operand {
            Operand::Floats => rows.norm(handle, &mut self.ready.values).map(drop)?,
            _ => rows.round(handle, self.activations, &mut self.ready)?,
        }
        let Operand::SpreadCodes(table) = &matrix.operand else { return Ok(self.ready.prepared()) };

        let padded = matrix.segments * ternary::SEGMENT;
        let steps = padded / ternary::STEP;
        self.spread.values.reserve(input.rows * padded / 4)?;
        self.spread.scales.reserve(input.rows * steps)?;
        handle.launch(Launch {
            kernel: &SPREAD,
            constants: &[],
            arguments: arguments![matrix.columns.div_ceil(ternary::SEGMENT), steps],
            reads: &[table, &self.ready.values, &self.ready.scales],
            writes: &[&self.spread.values, &self.spread.scales],
            grid: [padded.div_ceil(WORKGROUP_COLUMNS), input.rows, 1],
            work: 0,
        });
        Ok(self.spread.prepared())
    }
}
