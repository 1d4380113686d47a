//! What a sequence keeps on the device between passes: its KV caches, or its recurrent states.

use tritpack_ternary::Result;

use crate::batch::State;

/// A `T` for each layer that has one.
pub(super) struct PerLayer<T>(Vec<Option<T>>);

impl<T: 'static> PerLayer<T> {
    /// Calls `make` for each layer that has a spec.
    pub fn new<S>(
        specs: impl Iterator<Item = Option<S>>,
        make: impl Fn(S) -> Result<T>,
    ) -> Result<Self> {
        specs.map(|spec| spec.map(&make).transpose()).collect::<Result<_>>().map(Self)
    }

    pub fn of(state: &State, layer: usize) -> &T {
        state.get::<Self>().0[layer].as_ref().expect("the layer has a mixer of this kind")
    }

    /// What two sequences keep, layer by layer.
    pub fn pairs<'a>(
        from: &'a State,
        to: &'a mut State,
    ) -> impl Iterator<Item = (&'a T, &'a mut T)> {
        from.get::<Self>().0.iter().flatten().zip(to.get_mut::<Self>().0.iter_mut().flatten())
    }
}
