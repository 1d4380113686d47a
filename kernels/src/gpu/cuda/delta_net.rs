//! The state of a gated delta-net on the device, and the step that takes tokens through it.

use tritpack_ternary::{DeltaNet as Spec, HeadOrder, Result};

use super::abi::{self, DELTA_SIZE, DELTA_STATE, MOST_SEQUENCES, MOST_TAPS, WORKER_WARPS};
use super::mailbox::{Accesses, floats};
use super::step::{Kind, Step};
use super::{Cuda, Handle};
use crate::gpu::{Chunk, DeltaNet, LayerState, MixerIo, StateShape, unsupported_shape};

/// Each warp prepares a token: its query, key and value, and four factors.
const SCRATCH_BYTES: usize = WORKER_WARPS * (3 * DELTA_SIZE + 4) * size_of::<f32>();

/// The first buffer has all of it, head by head.
pub(super) fn state_shape(spec: &Spec) -> StateShape {
    StateShape { planes: 1, plane_words: [spec.value_heads * DELTA_STATE, 0] }
}

/// Refuses heads that the kernel has no room for.
pub(super) fn check(spec: &Spec) -> Result<()> {
    if spec.key_size.max(spec.value_size) <= DELTA_SIZE && spec.taps <= MOST_TAPS {
        return Ok(());
    }
    let message = format!(
        "the CUDA kernels take delta-nets with heads of up to {DELTA_SIZE} and a convolution \
             over up to {MOST_TAPS} tokens"
    );
    Err(unsupported_shape(message))
}

pub(super) fn recur(handle: &Handle, net: &DeltaNet<Cuda>, io: MixerIo<Cuda>) -> Result<()> {
    let spec = net.spec;
    let rows = io.rows();
    let MixerIo { sequences, projected, out } = io;
    assert_eq!(spec.order, HeadOrder::Tiled, "the model is in a GGUF's order");
    let mut argument = abi::DeltaNet {
        projected: projected.span(0, rows * spec.projected()),
        out: out.reserve(rows * spec.values())?,
        convolution: net.convolution.span(0, spec.taps * spec.channels()),
        norm: net.norm.weights.span(0, spec.value_size),
        decay_biases: net.decay_biases.span(0, spec.value_heads),
        decay_factors: net.decay_factors.span(0, spec.value_heads),
        key_heads: spec.key_heads.into(),
        value_heads: spec.value_heads as u32,
        key_size: spec.key_size as u32,
        value_size: spec.value_size as u32,
        taps: spec.taps as u32,
        grouped_output: (spec.output_order == HeadOrder::Grouped).into(),
        epsilon: net.norm.epsilon,
        length_epsilon: Spec::LENGTH_EPSILON,
        padding: 0,
        sequences: Default::default(),
    };
    let describe = |(chunk, state): &(Chunk<Cuda>, &LayerState<Cuda>)| abi::DeltaSequence {
        state: state.buffers[0].span(0, spec.value_heads * DELTA_STATE),
        is_empty: (chunk.position == 0).into(),
        first_row: chunk.rows.start as u32,
        tokens: chunk.rows.len() as u32,
        padding: 0,
    };
    let sequences: Vec<_> = sequences.iter().map(describe).collect();
    for sequences in sequences.chunks(MOST_SEQUENCES) {
        argument.sequences[..sequences.len()].copy_from_slice(sequences);
        // Its input comes from two steps, and so not from the mailbox.
        let accesses = Accesses {
            input: floats(argument.projected, rows * spec.projected()),
            receives: false,
            output: floats(argument.out, rows * spec.values()),
            posts: sequences.len() == rows,
        };
        let step = Step::new(Kind::DeltaNet, [spec.value_heads, sequences.len()], &argument)
            .with_accesses(accesses)
            .with_scratch(SCRATCH_BYTES)
            .with_unused((MOST_SEQUENCES - sequences.len()) * size_of::<abi::DeltaSequence>());
        // A pass has registers for one token of each sequence, and no more.
        if sequences.iter().all(|sequence| sequence.tokens == 1) {
            handle.launch(step);
        } else {
            handle.launch(step.alone().expect("a delta-net has a kernel"));
        }
    }
    Ok(())
}
