//! What many steps share: the embedding, the ropes, the rotation and the norms' epsilon.

use std::collections::HashMap;
use std::sync::Arc;

use tritpack_kernels::gpu::{self, Chunk, Gpu, Norm, Rotation};
use tritpack_ternary::{Model, Result, Transform};

use crate::batch::Entry;
use crate::rope::{ByRope, RopeClass};
use crate::steps::{Branch, Program};

pub(super) struct Constants<G: Gpu> {
    pub embedding: G::Embedding,
    /// What the layers' norms add to the mean square.
    pub epsilon: f32,
    /// The program's ropes, for each [`RopeClass`].
    ropes: [Vec<G::Rope>; 2],
    /// For each length of a row, the signs and the block of its Hadamard rotation.
    rotations: HashMap<usize, (G::Buffer, usize)>,
}

impl<G: Gpu> Constants<G> {
    pub fn load(
        gpu: &G,
        model: &Model,
        program: &Program,
        embedding: G::Embedding,
    ) -> Result<Self> {
        let architecture = model.architecture()?;
        let frequencies = ByRope::load(model, &program.ropes, Ok)?;
        let ropes_of = |class| {
            let ropes = (0..frequencies.count()).map(|rope| frequencies.get(rope, class));
            ropes.map(|own| gpu.load_rope(&own.of_pairs, own.magnitude)).collect::<Result<_>>()
        };
        let ropes = [ropes_of(RopeClass::Short)?, ropes_of(RopeClass::Long)?];
        let mut rotations = HashMap::new();
        if let Some(hadamard) = &architecture.hadamard {
            for (&columns, signs) in &hadamard.signs {
                rotations.insert(columns, (gpu.upload(signs)?, hadamard.block));
            }
        }
        Ok(Self { embedding, epsilon: architecture.norm_epsilon, ropes, rotations })
    }

    /// One sequence's tokens, as the device takes them.
    pub fn chunk(&self, entry: &Entry) -> Chunk<'_, G> {
        let ropes = &self.ropes[entry.sequence.rope_class as usize];
        Chunk { rows: entry.rows.clone(), position: entry.sequence.position(), ropes }
    }

    /// One of the layers' own norms.
    pub fn norm<'a>(&self, weights: &'a G::Buffer) -> Norm<'a, G> {
        Norm { weights, epsilon: self.epsilon }
    }

    /// A branch whose input has rows of `columns`, as the device takes it.
    pub fn branch<'a>(
        &'a self,
        branch: &'a Branch<G::Buffer, Arc<G::Matrix>>,
        columns: usize,
    ) -> gpu::Branch<'a, G> {
        let transform = branch.transform.as_ref().map(|transform| match transform {
            &Transform::Norm { ref weights, epsilon } => {
                gpu::Transform::Norm(Norm { weights, epsilon })
            }
            Transform::Hadamard => {
                let (signs, block) = &self.rotations[&columns];
                gpu::Transform::Rotation(Rotation { signs, block: *block })
            }
        });
        gpu::Branch { transform, matrix: &*branch.matrices }
    }
}
