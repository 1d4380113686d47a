//! An NVIDIA card as a [`Gpu`](super::Gpu).
//!
//! The kernels are in `kernels/cuda/`, and their PTX is embedded, so only a driver is needed. Work
//! is held back until a result is read, so that the steps of a few tokens can be joined into one
//! persistent kernel.

pub mod baselines;
pub mod exact;

mod abi;
mod attend_each;
mod attention;
mod batch;
mod chunks;
mod delta_net;
mod dense;
mod device;
mod driver;
mod experts;
mod gemm;
mod gemm_plan;
mod gemv;
mod mailbox;
mod matrix;
mod pack;
mod parts;
mod pass;
mod product;
mod projection;
mod ptx;
mod queue;
mod rounding;
mod step;
mod ternary;
mod transform;

pub use device::Cuda;
pub use driver::{Buffer, Card, Handle, find_card};
pub use matrix::Matrix;
pub use ternary::Unpacking;
