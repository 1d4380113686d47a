//! What a device must do for the one forward pass in [`Graph`](crate::graph::Graph) to run on it.
//!
//! The operations are coarse, so that a device can fuse each into one kernel or one parallel
//! region. A backend owns the activations of the current batch, and the KV cache.

use std::ops::Range;

use tritpack_kernels::floats;
use tritpack_ternary::{Error, Result, Survey, Tensor};

/// The activations that a projection reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Buffer {
    /// The residual stream.
    Residual,
    /// What [`Backend::attend`] gave.
    Attended,
    /// What [`Projection::Gated`] gave.
    Hidden,
}

/// Matrices, and what becomes of their products.
pub(crate) enum Projection<'a, M> {
    /// Queries, keys and values, for [`Backend::attend`].
    Qkv(&'a [M; 3]),
    /// Gate and up: `activation(gate) * up` becomes [`Buffer::Hidden`].
    Gated(&'a [M; 2]),
    /// Added to the residual stream, times the architecture's residual multiplier.
    Residual(&'a M),
    /// The logits of the tokens that want them, over the architecture's logit divisor.
    Head(&'a M),
}

/// A layer's experts.
pub(crate) struct Mixture<W: Weights> {
    /// Scores every expert.
    pub router: W::Matrix,
    /// Gate, up and down.
    pub experts: [W::Stack; 3],
}

/// Puts weights on a device. It is called from several threads at once.
pub(crate) trait Weights: Sync {
    type Vector: Send;
    type Matrix: Send;
    /// One matrix for each expert.
    type Stack: Send;

    fn vector(&self, values: Vec<f32>) -> Result<Self::Vector>;
    /// `rows` of a tensor, which has a survey if it is ternary.
    fn matrix(
        &self,
        tensor: &Tensor,
        rows: Range<usize>,
        survey: Option<&Survey>,
    ) -> Result<Self::Matrix>;
    /// `rows` of each expert of a tensor.
    fn stack(
        &self,
        tensor: &Tensor,
        rows: Range<usize>,
        survey: Option<&Survey>,
    ) -> Result<Self::Stack>;
}

/// The steps of a forward pass over the current batch.
pub(crate) trait Backend<W: Weights> {
    /// Applies an RMS norm if there is one, rounds to int8 for ternary matrices, and multiplies.
    fn project(
        &mut self,
        input: Buffer,
        norm: Option<&W::Vector>,
        projection: Projection<'_, W::Matrix>,
    ) -> Result<()>;

    /// Norms each query and key head, rotates them, extends the layer's cache and attends.
    fn attend(&mut self, layer: usize, head_norms: Option<&[W::Vector; 2]>) -> Result<()>;

    /// Says that no later step feeds the cache, so tokens whose logits are not wanted may be dropped.
    fn narrow(&mut self) {}

    /// Norms the residual stream, routes each token, and adds its experts' weighted outputs.
    fn experts(&mut self, norm: &W::Vector, mixture: &Mixture<W>) -> Result<()>;
}

/// The tokens of a batch whose logits are wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Logits {
    None,
    Last,
    All,
}

/// What a loaded model costs, and how it is computed.
#[derive(Clone, Debug)]
pub struct Footprint {
    /// The kernel's name.
    pub kernel: &'static str,
    /// The layout of the ternary weights.
    pub layout: tritpack_kernels::Layout,
    /// The weights in their compute layout, on this rank.
    pub weight_bytes: u64,
    /// The part of them that one token reads.
    pub bytes_per_token: u64,
    /// The KV cache, when full.
    pub cache_bytes: u64,
}

/// A model on a device: it embeds a batch, and runs the graph over it.
pub(crate) trait Engine: Send {
    /// Empties the KV cache, and makes room in it for `capacity` tokens.
    fn start(&mut self, capacity: usize) -> Result<()>;

    /// The most tokens that one call may be given.
    fn batch_size(&self) -> usize;

    /// Takes `tokens`, which follow `position` others, and returns the wanted logits row by row.
    fn forward(&mut self, tokens: &[u32], position: usize, wanted: Logits) -> Result<&[f32]>;

    /// As [`Self::forward`], but returns only the first of the likeliest next tokens.
    fn greedy(&mut self, tokens: &[u32], position: usize) -> Result<u32> {
        let logits = self.forward(tokens, position, Logits::Last)?;
        let best = floats::argmax(logits);
        check_finite(&logits[best..=best]).map(|()| best as u32)
    }

    fn footprint(&self) -> Footprint;
}

/// Refuses logits that are not numbers.
pub(crate) fn check_finite(logits: &[f32]) -> Result<()> {
    if logits.iter().fold(true, |finite, logit| finite & logit.is_finite()) {
        return Ok(());
    }
    let hint = "the weights are probably damaged: run `tritpack inspect` on them";
    Err(Error::refused("non_finite", "the model's logits are NaN or infinite", hint))
}
