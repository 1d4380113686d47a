//! The state of a gated delta-net, and its three kernels.

use tritpack_ternary::{DeltaNet as Spec, HeadOrder, Result};

use super::driver::WORD;
use super::kernel::{Constant, Kernel, Launch, arguments, kernel};
use super::{Buffer, Handle, Wgpu};
use crate::gpu::descriptors::batch_rows;
use crate::gpu::{Chunk, DeltaNet};

const CONVOLVE: Kernel = kernel!("delta_net", "convolve");
const RECUR: Kernel = kernel!("delta_net", "recur");
const GATE_OUTPUTS: Kernel = kernel!("delta_net", "gate_outputs");

const THREADS: usize = 256;
/// The columns of a head's matrix that one workgroup updates.
const STRIP: usize = 32;
/// The tokens of one dispatch. They follow each other, so no number of cores makes it short.
const MOST_TOKENS: usize = 64;
/// The multiply-adds that a token costs for each entry of the matrices, with its loads.
const ENTRY_WORK: usize = 16;

fn matrix_words(spec: &Spec) -> usize {
    let rows = spec.key_size.next_multiple_of(THREADS / STRIP);
    spec.value_heads * rows * spec.value_size.next_multiple_of(STRIP)
}

fn window_words(spec: &Spec) -> usize {
    (spec.taps - 1) * spec.channels()
}

/// What one layer remembers of one sequence.
pub struct DeltaState {
    spec: Spec,
    matrices: Buffer,
    window: Buffer,
}

impl DeltaState {
    /// Room for the state of such a layer.
    pub fn new(handle: &Handle, spec: &Spec) -> Result<Self> {
        let matrices = handle.buffer(matrix_words(spec))?;
        Ok(Self { spec: *spec, matrices, window: handle.buffer(window_words(spec))? })
    }

    /// The memory that a state takes.
    pub fn bytes(spec: &Spec) -> u64 {
        ((matrix_words(spec) + window_words(spec)) * WORD) as u64
    }

    /// Takes the state of another sequence in the same layer.
    pub fn copy_from(&mut self, other: &Self) {
        self.matrices.copy_from(&other.matrices, 0..matrix_words(&self.spec), 0);
        self.window.copy_from(&other.window, 0..window_words(&self.spec), 0);
    }
}

fn constants(spec: &Spec) -> [Constant; 7] {
    [
        ("KEY_HEADS", spec.key_heads),
        ("VALUE_HEADS", spec.value_heads),
        ("KEY_SIZE", spec.key_size),
        ("VALUE_SIZE", spec.value_size),
        ("TAPS", spec.taps),
        ("TILED", (spec.order == HeadOrder::Tiled).into()),
        ("TILED_OUTPUT", (spec.output_order == HeadOrder::Tiled).into()),
    ]
}

/// The memory that delta-nets use again from layer to layer.
pub(super) struct DeltaScratch {
    handle: Handle,
    convolved: Buffer,
    outputs: Buffer,
}

impl DeltaScratch {
    pub fn new(handle: &Handle) -> Result<Self> {
        Ok(Self {
            handle: handle.clone(),
            convolved: handle.buffer(0)?,
            outputs: handle.buffer(0)?,
        })
    }

    pub fn recur(
        &mut self,
        net: &DeltaNet<Wgpu>,
        sequences: &[(Chunk<Wgpu>, &DeltaState)],
        projected: &Buffer,
        mixed: &mut Buffer,
    ) -> Result<()> {
        let spec = net.spec;
        let rows = batch_rows(sequences);
        self.convolved.reserve(rows * spec.channels())?;
        self.outputs.reserve(rows * spec.values())?;
        mixed.reserve(rows * spec.values())?;
        let most = self.handle.items_per_dispatch(ENTRY_WORK * matrix_words(spec)).min(MOST_TOKENS);
        for (chunk, state) in sequences {
            chunk.split(most).for_each(|tokens| self.take(net, &tokens, state, projected));
        }
        self.handle.launch(Launch {
            kernel: &GATE_OUTPUTS,
            constants: &constants(spec),
            arguments: arguments![0, rows, false, net.norm.epsilon],
            reads: &[projected, &self.outputs, net.norm.weights],
            writes: &[mixed],
            grid: [spec.value_heads, rows, 1],
            work: 0,
        });
        Ok(())
    }

    fn take(
        &self,
        net: &DeltaNet<Wgpu>,
        tokens: &Chunk<Wgpu>,
        state: &DeltaState,
        projected: &Buffer,
    ) {
        let spec = net.spec;
        let count = tokens.rows.len();
        let arguments =
            arguments![tokens.rows.start, count, tokens.position == 0, Spec::LENGTH_EPSILON];
        self.handle.launch(Launch {
            kernel: &CONVOLVE,
            constants: &constants(spec),
            arguments,
            reads: &[projected, net.convolution],
            writes: &[&state.window, &self.convolved],
            grid: [spec.channels().div_ceil(THREADS), 1, 1],
            work: 0,
        });
        self.handle.launch(Launch {
            kernel: &RECUR,
            constants: &constants(spec),
            arguments,
            reads: &[projected, &self.convolved, net.decay_biases, net.decay_factors],
            writes: &[&state.matrices, &self.outputs],
            grid: [spec.value_size.div_ceil(STRIP), spec.value_heads, 1],
            work: count * ENTRY_WORK * matrix_words(spec),
        });
    }
}
