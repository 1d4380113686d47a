//! The kernels for CPUs, each written once over a vector trait that each instruction set has.

pub mod exact;
pub mod floats;
pub mod probe;

mod attention;
mod delta_net;
mod dense;
mod isa;
mod kernel;
mod matrix;
mod memory;
mod pool;
mod q8;
mod ternary;

pub use attention::HeadCache;
pub use delta_net::{DeltaHead, DeltaToken, DeltaWeights};
pub use isa::PANEL;
pub use kernel::Kernel;
pub use matrix::{Input, Loader, Matrix, Products, Steps};
pub use memory::Arena;
pub use pool::{Area, Pool, Tile};
