//! Where and how a model is run.

use tritpack_kernels::{Kernel, Layout};
use tritpack_ternary::Activations;

use crate::Ranks;

/// Where the forward pass runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// The CPU's vector units.
    #[default]
    Cpu,
    /// The first NVIDIA GPU.
    Cuda,
}

/// How to load and run a model. What is `None` is chosen for the model and the machine.
#[derive(Clone, Debug)]
pub struct Settings {
    /// Where to run.
    pub device: Device,
    /// How to keep ternary weights.
    pub layout: Option<Layout>,
    /// The CPU kernel.
    pub kernel: Option<Kernel>,
    /// How to round activations.
    pub activations: Option<Activations>,
    /// CPU threads.
    pub threads: usize,
    /// The processes that share the work.
    pub ranks: Ranks,
}
