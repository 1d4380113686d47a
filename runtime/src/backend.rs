//! What a device must do to run a [`Program`].

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tritpack_kernels::ComputeLayout;
pub(crate) use tritpack_kernels::faults::{cache_overflow, check_finite};
use tritpack_kernels::gpu::{self, cuda::Cuda};
use tritpack_kernels::sample::{Answer, Query};
use tritpack_ternary::{Architecture, Axis, Model, Progress, Result, TensorId};

use crate::batch::{Batch, State};
use crate::cpu::Cpu;
use crate::gpu::GpuBackend;
use crate::pass_sizes::PassSizes;
use crate::settings::{Device, Settings};
use crate::steps::Program;
use crate::trace::{Output, Rounding};

/// Puts the weights of `program` on the device of `settings`. A GPU is card number `card`.
pub(crate) fn load(
    model: &Model,
    program: &Program,
    settings: &Settings,
    card: usize,
    progress: &Progress,
) -> Result<Box<dyn Backend>> {
    Ok(match settings.device {
        Device::Cpu => Box::new(Cpu::load(model, program, settings, progress)?),
        Device::Cuda => {
            Box::new(GpuBackend::<Cuda>::load(model, program, settings, card, progress)?)
        }
        #[cfg(feature = "wgpu")]
        Device::Wgpu => {
            Box::new(GpuBackend::<gpu::wgpu::Wgpu>::load(model, program, settings, card, progress)?)
        }
        #[cfg(not(feature = "wgpu"))]
        Device::Wgpu => return Err(gpu::without_wgpu()),
    })
}

/// A model's weights on a device, with the activations of the batch in flight.
pub(crate) trait Backend: Send {
    /// What the weights cost.
    fn footprint(&self) -> &Footprint;

    /// Where it computes with fewer bits.
    fn rounding(&self) -> &Rounding;

    /// Whether it runs a whole pass in another way than one step after another.
    fn overlaps_steps(&self) -> bool;

    /// The passes that it takes.
    fn pass_sizes(&self) -> PassSizes;

    /// The number of its card and the bytes that are free there, if it knows them.
    fn free_memory(&self) -> Result<Option<(usize, u64)>> {
        Ok(None)
    }

    /// KV caches for `capacity` tokens. They hold zeros, on which `Sequence::skip_to` relies.
    fn new_caches(&self, capacity: usize) -> Result<State>;

    /// Copies the keys and values of the first `tokens` positions.
    fn copy_caches(&self, from: &State, to: &mut State, tokens: usize) -> Result<()>;

    /// Room for the state of the recurrent layers.
    fn new_recurrent(&self) -> Result<State>;

    /// Copies such a state.
    fn copy_recurrent(&self, from: &State, to: &mut State) -> Result<()>;

    /// Begins a pass from the `residual` stream, for a program that has no embedding.
    fn resume(&mut self, batch: &Batch, residual: &[f32]) -> Result<()>;

    /// Runs some of the program's steps, right after those before them. A device may only queue
    /// them, and report a failure when a result is read.
    fn run(&mut self, steps: Range<usize>, batch: &mut Batch) -> Result<()>;

    /// Has the device begin whatever [`Self::run`] has only queued.
    fn start(&mut self) -> Result<()> {
        Ok(())
    }

    /// Right after a step, one of its outputs, whose rows hold `width` values.
    fn read(&mut self, step: usize, output: Output, width: usize) -> Result<Vec<f32>>;

    /// After the last step, the wanted logits, row by row.
    fn logits(&mut self, batch: &Batch) -> Result<&[f32]>;

    /// The most rows of logits that [`Self::sample`] takes at once.
    fn logit_rows(&self) -> usize;

    /// After all steps but the head, runs that for some of the wanted `rows`, and answers a query
    /// about each where its logits are.
    fn sample(
        &mut self,
        batch: &Batch,
        rows: Range<usize>,
        queries: &[Query],
    ) -> Result<Vec<Answer>>;
}

/// What a loaded model costs, and how it is computed.
#[derive(Clone, Debug)]
pub struct Footprint {
    /// The kernel's name.
    pub kernel: &'static str,
    /// The name of wgpu's adapter, if that is what computes.
    pub adapter: Option<String>,
    /// The layout of the ternary weights.
    pub layout: ComputeLayout,
    /// The weights in their compute layout, on this rank.
    pub weight_bytes: u64,
    /// The part of them that one token reads.
    pub bytes_per_token: u64,
    /// The KV cache of the text in hand, when it is full.
    pub cache_bytes: u64,
}

/// Adds up the weights' memory while several threads load them.
#[derive(Default)]
pub(crate) struct Tally {
    bytes: AtomicU64,
    bytes_per_token: AtomicU64,
}

impl Tally {
    /// Counts a tensor that every token reads, or of which it reads its own experts.
    pub fn add(&self, architecture: &Architecture, id: TensorId, bytes: u64) {
        let is_of_experts = matches!(id.slot.axes(), [Axis::Experts, _, _]);
        let layer = id.layer.filter(|_| is_of_experts).map(|layer| &architecture.layers[layer]);
        let read = match layer.and_then(|layer| layer.feed_forward.routing()) {
            Some(routing) => bytes * routing.used as u64 / routing.count as u64,
            None => bytes,
        };
        self.bytes.fetch_add(bytes, Relaxed);
        self.bytes_per_token.fetch_add(read, Relaxed);
    }

    pub fn footprint(&self, kernel: &'static str, layout: ComputeLayout) -> Footprint {
        Footprint {
            kernel,
            adapter: None,
            layout,
            weight_bytes: self.bytes.load(Relaxed),
            bytes_per_token: self.bytes_per_token.load(Relaxed),
            cache_bytes: 0,
        }
    }
}
