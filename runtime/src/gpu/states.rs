//! What a sequence keeps on the device between passes: its KV caches, or its recurrent states.

use std::fmt::Display;

use tritpack_kernels::gpu::{Gpu, LayerState, StateShape};
use tritpack_ternary::{Architecture, Result};

use crate::batch::State;

/// For each layer, the size of its state if it has one.
type Shapes = Vec<Option<StateShape>>;
type Layers<G> = Vec<Option<LayerState<G>>>;

pub(super) fn cache_shapes<G: Gpu>(architecture: &Architecture, tokens: usize) -> Shapes {
    architecture
        .layers
        .iter()
        .map(|layer| Some(G::cache_shape(layer.attention()?, tokens)))
        .collect()
}

pub(super) fn recurrent_shapes<G: Gpu>(architecture: &Architecture) -> Shapes {
    architecture.layers.iter().map(|layer| layer.delta_net().map(G::state_shape)).collect()
}

pub(super) fn new<G: Gpu>(gpu: &G, what: impl Display, shapes: Shapes) -> Result<State> {
    let bytes = shapes.iter().flatten().map(|shape| shape.bytes()).fold(0, u64::saturating_add);
    gpu.require(what, bytes)?;
    let layers = shapes.into_iter().map(|shape| shape.map(|shape| LayerState::new(gpu, shape)));
    Ok(State::new(layers.map(Option::transpose).collect::<Result<Layers<G>>>()?, bytes))
}

/// Copies as much of each layer as `shapes` has.
pub(super) fn copy<G: Gpu>(gpu: &G, from: &State, to: &mut State, shapes: Shapes) -> Result<()> {
    let layers = to
        .get_mut::<Layers<G>>()
        .iter_mut()
        .flatten()
        .zip(from.get::<Layers<G>>().iter().flatten());
    for ((to, from), shape) in layers.zip(shapes.into_iter().flatten()) {
        to.copy_from(from, shape)?;
    }
    gpu.end_copies()
}

pub(super) fn of_layer<G: Gpu>(state: &State, layer: usize) -> &LayerState<G> {
    state.get::<Layers<G>>()[layer].as_ref().expect("the layer has a mixer of this kind")
}
