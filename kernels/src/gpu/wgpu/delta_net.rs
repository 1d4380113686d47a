//! The state of a gated delta-net, and its three kernels.

use tritpack_ternary::{DeltaNet as Spec, HeadOrder, Result};

use super::kernel::{Constant, Kernel, Launch, arguments, kernel};
use super::{Buffer, Handle, Wgpu};
use crate::gpu::{Chunk, DeltaNet, LayerState, MixerIo, StateShape};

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

/// The heads' matrices, and the channels of the tokens that the convolution still sees.
pub(super) fn state_shape(spec: &Spec) -> StateShape {
    StateShape { planes: 1, plane_words: [matrix_words(spec), (spec.taps - 1) * spec.channels()] }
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

    pub fn recur(&mut self, net: &DeltaNet<Wgpu>, io: MixerIo<Wgpu>) -> Result<()> {
        let spec = net.spec;
        let rows = io.rows();
        let MixerIo { sequences, projected, out } = io;
        self.convolved.reserve(rows * spec.channels())?;
        self.outputs.reserve(rows * spec.values())?;
        out.reserve(rows * spec.values())?;
        let most = self.handle.items_per_dispatch(ENTRY_WORK * matrix_words(spec)).min(MOST_TOKENS);
        for (chunk, state) in sequences {
            chunk.split(most).for_each(|tokens| self.take(net, &tokens, state, projected));
        }
        self.handle.launch(Launch {
            kernel: &GATE_OUTPUTS,
            constants: &constants(spec),
            arguments: arguments![0, rows, false, net.norm.epsilon],
            reads: &[projected, &self.outputs, net.norm.weights],
            writes: &[out],
            grid: [spec.value_heads, rows, 1],
            work: 0,
        });
        Ok(())
    }

    fn take(
        &self,
        net: &DeltaNet<Wgpu>,
        tokens: &Chunk<Wgpu>,
        state: &LayerState<Wgpu>,
        projected: &Buffer,
    ) {
        let spec = net.spec;
        let [matrices, window] = &state.buffers;
        let count = tokens.rows.len();
        let arguments =
            arguments![tokens.rows.start, count, tokens.position == 0, Spec::LENGTH_EPSILON];
        self.handle.launch(Launch {
            kernel: &CONVOLVE,
            constants: &constants(spec),
            arguments,
            reads: &[projected, net.convolution],
            writes: &[window, &self.convolved],
            grid: [spec.channels().div_ceil(THREADS), 1, 1],
            work: 0,
        });
        self.handle.launch(Launch {
            kernel: &RECUR,
            constants: &constants(spec),
            arguments,
            reads: &[projected, &self.convolved, net.decay_biases, net.decay_factors],
            writes: &[matrices, &self.outputs],
            grid: [spec.value_size.div_ceil(STRIP), spec.value_heads, 1],
            work: count * ENTRY_WORK * matrix_words(spec),
        });
    }
}
