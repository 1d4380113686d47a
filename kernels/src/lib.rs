//! Compute layouts and their products, for each instruction set, for CUDA and for wgpu.
//!
//! This crate is internal. The supported interface is the `tritpack` crate.
// Register tiles are arrays indexed by constants, which the compiler keeps in registers only when
// the loops are this plain.
#![allow(clippy::needless_range_loop)]

pub mod cuda;
pub mod exact;
pub mod faults;
pub mod floats;
pub mod probe;
#[cfg(feature = "wgpu")]
pub mod wgpu;

mod attention;
mod delta_net;
mod dense;
mod isa;
mod kernel;
mod matrix;
mod memory;
mod no_wgpu;
mod pool;
mod q8;
mod ternary;

pub use attention::HeadCache;
pub use delta_net::{DeltaHead, DeltaToken, DeltaWeights};
pub use isa::PANEL;
pub use kernel::Kernel;
pub use matrix::{Input, Loader, Matrix, Products, Steps};
pub use memory::Arena;
pub use no_wgpu::without_wgpu;
pub use pool::{Area, Pool, Tile};
pub use ternary::Layout;
