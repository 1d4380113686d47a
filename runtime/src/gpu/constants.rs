//! What many steps share: the embedding, the ropes, the rotation and the norms' epsilon.

use std::collections::HashMap;
use std::sync::Arc;

use tritpack_kernels::gpu::{self, Chunk, Embedding, Gpu, Mirrored, Norm, RopeTable, Rotation};
use tritpack_ternary::{Model, Result, Slot, Tensor, TensorId, Transform};

use crate::batch::Entry;
use crate::rope::{ByRope, Frequencies, RopeClass};
use crate::shard::Shard;
use crate::steps::{Branch, Program};

pub(super) struct Constants<G: Gpu> {
    embedding: Tensor,
    embedding_matrix: Option<Arc<G::Matrix>>,
    /// What the layers' norms add to the mean square.
    pub epsilon: f32,
    /// The program's ropes, for each [`RopeClass`].
    ropes: [Vec<RopeTable<G>>; 2],
    /// For each length of a row, the signs and the block of its Hadamard rotation.
    rotations: HashMap<usize, (Mirrored<G>, usize)>,
}

impl<G: Gpu> Constants<G> {
    pub fn load(
        gpu: &G,
        model: &Model,
        program: &Program,
        shard: &Shard,
        embedding_matrix: Option<Arc<G::Matrix>>,
    ) -> Result<Self> {
        let architecture = shard.architecture;
        let frequencies = ByRope::load(model, &program.ropes, Ok)?;
        let table = |rope, class| {
            let Frequencies { of_pairs, magnitude } = frequencies.get(rope, class);
            Ok(RopeTable { frequencies: Mirrored::new(gpu, of_pairs)?, magnitude: *magnitude })
        };
        let ropes_of =
            |class| (0..frequencies.count()).map(|rope| table(rope, class)).collect::<Result<_>>();
        let ropes = [ropes_of(RopeClass::Short)?, ropes_of(RopeClass::Long)?];
        let mut rotations = HashMap::new();
        if let Some(hadamard) = &architecture.hadamard {
            for (&columns, signs) in &hadamard.signs {
                rotations.insert(columns, (Mirrored::new(gpu, signs)?, hadamard.block));
            }
        }
        let embedding = shard.tensor(TensorId::outer(Slot::Embedding)).clone();
        Ok(Self {
            embedding,
            embedding_matrix,
            epsilon: architecture.settings.norm_epsilon,
            ropes,
            rotations,
        })
    }

    fn rotation(&self, columns: usize) -> Rotation<'_, G> {
        let (signs, block) = &self.rotations[&columns];
        Rotation { signs, block: *block }
    }

    pub fn embedding(&self, factor: f32, is_rotated: bool) -> Embedding<'_, G> {
        let rotation = is_rotated.then(|| self.rotation(self.embedding.shape.columns()));
        Embedding {
            tensor: &self.embedding,
            matrix: self.embedding_matrix.as_deref(),
            rotation,
            factor,
        }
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
            Transform::Hadamard => gpu::Transform::Rotation(self.rotation(columns)),
        });
        gpu::Branch { transform, matrix: &*branch.matrices }
    }
}
