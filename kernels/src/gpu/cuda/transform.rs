//! What some models do to a row between its norm and its product.

use tritpack_ternary::Result;

use super::Cuda;
use super::abi::{self, Address};
use super::mailbox::{Accesses, floats};
use super::product::Projector;
use super::step::{Kind, Step};
use crate::gpu::{Norm, Rotation, Transform, unsupported_shape};

/// The largest block of a rotation. It takes 64 kB of shared memory, which every card has.
const LARGEST_BLOCK: usize = 16 << 10;

/// Refuses a block that the kernel has no room for.
pub(super) fn check(block: usize) -> Result<()> {
    if (4..=LARGEST_BLOCK).contains(&block) {
        return Ok(());
    }
    let message = format!("the CUDA kernels rotate blocks of 4 to {LARGEST_BLOCK}, not {block}");
    Err(unsupported_shape(message))
}

fn rotate(
    rotation: Rotation<Cuda>,
    input: abi::Input,
    rows: usize,
    out: Address,
    signs_last: bool,
) -> Step {
    let columns = input.columns as usize;
    let argument = abi::Transform {
        input,
        out,
        weights: rotation.signs.device.span(0, columns),
        block: rotation.block as u32,
        signs_last: signs_last.into(),
        ..Default::default()
    };
    let [from, to] = [input.values, out].map(|first| floats(first, rows * columns));
    Step::new(Kind::RotateRows, [rows, columns / rotation.block], &argument)
        .with_accesses(Accesses::new(from, to))
        .with_scratch(rotation.block.max(128) * size_of::<f32>())
}

/// The step that undoes a rotation of the rows at `values`, in place.
pub(super) fn unrotate(
    rotation: Rotation<Cuda>,
    values: Address,
    rows: usize,
    columns: usize,
) -> Step {
    let input = abi::Input { values, columns: columns as u32, ..Default::default() };
    rotate(rotation, input, rows, values, true)
}

impl Projector {
    /// Takes `rows` of an input through its norm and `transform`, and gives the result as an input.
    pub(super) fn transform(
        &mut self,
        input: abi::Input,
        rows: usize,
        transform: Transform<Cuda>,
    ) -> Result<abi::Input> {
        let columns = input.columns as usize;
        let out = self.transformed.reserve(rows * columns)?;
        self.handle.launch(match transform {
            Transform::Rotation(rotation) => rotate(rotation, input, rows, out, false),
            Transform::Norm(Norm { weights, epsilon }) => {
                let weights = weights.span(0, columns);
                let argument =
                    abi::Transform { input, out, weights, epsilon, ..Default::default() };
                Step::new(Kind::NormTwice, [rows, 1], &argument)
            }
        });
        Ok(abi::Input { values: out, norm: 0, ..input })
    }
}
