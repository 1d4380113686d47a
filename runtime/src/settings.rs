//! Where and how a model is run.

use serde::{Deserialize, Serialize};
use tritpack_kernels::gpu::{self, Gpu};
use tritpack_kernels::{ComputeLayout, Kernel};
use tritpack_ternary::{Activations, Result, Warning};

use crate::division::{Split, Task};
use crate::ranks::Ranks;

/// Where the forward pass runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Device {
    /// The CPU's vector units.
    #[default]
    Cpu,
    /// An NVIDIA GPU: the first, or under MPI a node's next.
    Cuda,
    /// Any GPU, through Vulkan, Metal or DirectX 12. It needs the cargo feature `wgpu`.
    Wgpu,
}

/// Fails at once if a device is not there, and otherwise gives any warning about it.
pub fn check_device(device: Device) -> Result<Option<Warning>> {
    match device {
        Device::Cpu => Ok(None),
        Device::Cuda => gpu::cuda::Cuda::check(),
        #[cfg(feature = "wgpu")]
        Device::Wgpu => gpu::wgpu::Wgpu::check(),
        #[cfg(not(feature = "wgpu"))]
        Device::Wgpu => Err(gpu::without_wgpu()),
    }
}

/// How to load and run a model. What is `None` is chosen for the model and the machine.
#[derive(Clone, Debug)]
pub struct Settings {
    /// Where to run.
    pub device: Device,
    /// How to keep ternary weights.
    pub layout: Option<ComputeLayout>,
    /// The CPU kernel.
    pub kernel: Option<Kernel>,
    /// How to round activations.
    pub activations: Option<Activations>,
    /// CPU threads.
    pub threads: usize,
    /// The processes that share the work.
    pub ranks: Ranks,
    /// How they divide the model.
    pub split: Option<Split>,
    /// What it is loaded for.
    pub task: Task,
}

impl Settings {
    /// For one process on the CPU, with as many threads as rayon's current pool.
    pub fn on_cpu() -> Self {
        Self {
            device: Device::Cpu,
            layout: None,
            kernel: None,
            activations: None,
            threads: rayon::current_num_threads(),
            ranks: Ranks::default(),
            split: None,
            task: Task::default(),
        }
    }

    /// The layout, unless a trial has to tell. BITCOS can be the faster only for single tokens.
    pub(crate) fn known_layout(&self) -> Option<ComputeLayout> {
        self.layout.or((!self.task.is_mostly_single_tokens()).then_some(ComputeLayout::TwoBit))
    }

    /// The same settings, for steps that this rank takes without the others.
    pub(crate) fn alone(&self) -> Self {
        Self { ranks: Ranks::default(), ..self.clone() }
    }

    /// What there is to say about the device, such as that it is only software.
    pub fn warning(&self) -> Option<Warning> {
        check_device(self.device).ok().flatten()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_one_stream_that_generates_at_length_is_worth_a_trial_of_the_layouts() {
        let known = |task, layout| Settings { task, layout, ..Settings::on_cpu() }.known_layout();
        assert_eq!(known(Task::default(), None), None);
        assert_eq!(known(Task::generating(1, 64, 64), None), None);
        let others = [(1, 2, 1), (1, 4096, 64), (4, 16, 512)]
            .map(|(streams, prompt, tokens)| Task::generating(streams, prompt, tokens));
        for task in others.into_iter().chain([Task::scoring(4096, 512), Task::verifying()]) {
            assert_eq!(known(task, None), Some(ComputeLayout::TwoBit), "{task:?}");
            assert_eq!(known(task, Some(ComputeLayout::Bitcos)), Some(ComputeLayout::Bitcos));
        }
    }
}
