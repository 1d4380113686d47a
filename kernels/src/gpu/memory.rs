//! Memory that is made of any device's buffers.

use tritpack_ternary::Result;

use super::Gpu;

/// A small table that the host and the device both have.
pub struct Mirrored<G: Gpu> {
    /// The values.
    pub host: Vec<f32>,
    /// Their copy.
    pub device: G::Buffer,
}

impl<G: Gpu> Mirrored<G> {
    /// Uploads `values`.
    pub fn new(gpu: &G, values: &[f32]) -> Result<Self> {
        Ok(Self { host: values.to_vec(), device: gpu.upload(values)? })
    }
}

/// The size of a [`LayerState`], or of the start of one.
#[derive(Clone, Copy)]
pub struct StateShape {
    /// How many planes each buffer has, one after the other.
    pub(super) planes: usize,
    /// For each buffer, the words of a plane.
    pub(super) plane_words: [usize; 2],
}

impl StateShape {
    fn words(self) -> [usize; 2] {
        self.plane_words.map(|words| words.saturating_mul(self.planes))
    }

    /// The memory that such a state takes.
    pub fn bytes(self) -> u64 {
        self.words().into_iter().fold(0, usize::saturating_add).saturating_mul(4) as u64
    }
}

/// What one layer remembers of one sequence: its keys and its values, or a delta-net's state.
pub struct LayerState<G: Gpu> {
    pub(super) buffers: [G::Buffer; 2],
    pub(super) shape: StateShape,
}

impl<G: Gpu> LayerState<G> {
    /// An empty state.
    pub fn new(gpu: &G, shape: StateShape) -> Result<Self> {
        let mut buffers = [gpu.upload(&[])?, gpu.upload(&[])?];
        for (buffer, words) in buffers.iter_mut().zip(shape.words()) {
            G::reserve(buffer, words)?;
        }
        Ok(Self { buffers, shape })
    }

    /// Takes as much of the start of each of `other`'s planes as `start` has.
    pub fn copy_from(&mut self, other: &Self, start: StateShape) -> Result<()> {
        for (index, buffer) in self.buffers.iter_mut().enumerate() {
            for plane in 0..start.planes {
                let [from, to] =
                    [other.shape, self.shape].map(|own| plane * own.plane_words[index]);
                G::copy(&other.buffers[index], from..from + start.plane_words[index], buffer, to)?;
            }
        }
        Ok(())
    }
}
