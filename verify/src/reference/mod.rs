//! The plain decoder that the engine is held against.
//!
//! It works in f32 on a model's own rows, and holds one band of weights at a time. It walks the
//! layers' specs and not the engine's steps, and shares no arithmetic with the engine.

mod attention;
mod delta_net;
mod forward;
mod hadamard;
mod product;
mod rope;
mod rows;
mod tables;
mod text;
mod tiles;
mod witness;

use tritpack_runtime::{Ranks, Rounding};
use tritpack_ternary::{Activations, Change, Model, Progress, Result};

pub(crate) use self::forward::Reference;
pub(crate) use self::rope::Frequencies;
pub(crate) use self::rows::{Estimate, Rows};
pub(crate) use self::text::Text;
pub(crate) use self::witness::{Place, Witness};

/// The logits after each of `tokens`, as the model's authors computed them.
pub(crate) fn logits(
    model: &Model,
    tokens: &[u32],
    ranks: &Ranks,
    progress: &Progress,
) -> Result<Rows> {
    let rounding = authors_rounding(model)?;
    let mut witness = witness::Alone { jitter: None };
    Reference::new(model, &Text::whole(tokens), &rounding, &mut witness, ranks, progress)?.logits()
}

/// The logits that a correct engine with this `rounding` could give. Engines sum in different
/// orders, and each `seed` stands for one.
pub(crate) fn noisy_logits(
    model: &Model,
    tokens: &[u32],
    rounding: &Rounding,
    seed: u64,
    ranks: &Ranks,
    progress: &Progress,
) -> Result<Rows> {
    let model = model.in_gguf_order();
    let mut witness = witness::Alone { jitter: Some(fastrand::Rng::with_seed(seed)) };
    Reference::new(&model, &Text::whole(tokens), rounding, &mut witness, ranks, progress)?.logits()
}

/// The weights that one pass reads, which is what it advances its progress by.
pub(crate) fn weights_read(model: &Model, ranks: &Ranks) -> u64 {
    model.tensors.iter().map(|tensor| tensor.shape.weights()).sum::<u64>() / ranks.count() as u64
}

/// Rounds the projections' inputs if the model was trained so, and otherwise nothing.
///
/// A model that is ternary only because of a rule has no authors, and may be so unstable that
/// any rounding changes it. It is rounded as the engine rounds it, and that counts as part of the
/// change that was asked for.
fn authors_rounding(model: &Model) -> Result<Rounding> {
    let changes = model.provenance.requests_since(&Default::default());
    let was_made_ternary = changes.iter().any(|change| matches!(change, Change::Rounded(_)));
    let mut rounding = Rounding { cache_in_f16: was_made_ternary, ..Rounding::default() };
    if was_made_ternary || model.activations == Activations::Token {
        for (id, tensor) in model.tensors_by_id()? {
            if tensor.is_ternary() && id.layer.is_some() {
                rounding.int8_groups.insert(id, model.activations.group(tensor.shape.columns()));
            }
        }
    }
    Ok(rounding)
}
