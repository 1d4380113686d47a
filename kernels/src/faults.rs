//! The errors for values that a forward pass cannot compute with.

use tritpack_ternary::{Code, Error, Result};

/// Refuses logits that are NaN or infinite.
pub fn check_finite(logits: &[f32]) -> Result<()> {
    // Without an early exit, the loop is vectorized.
    let are_finite = logits.iter().fold(true, |finite, logit| finite & logit.is_finite());
    are_finite.then_some(()).ok_or_else(non_finite)
}

/// The error for a pass whose logits are not finite, or follow from activations out of range.
pub(crate) fn non_finite() -> Error {
    let hint = "the weights are probably damaged: run `tritpack inspect` on them";
    Error::refused(Code::NonFinite, "the model's logits are NaN or infinite", hint)
}

/// The error for a key or a value that the F16 cache cannot hold.
pub fn cache_overflow(layer: usize) -> Error {
    let message = format!(
        "in layer {layer}, attention meets a value above 65504, which its F16 KV cache cannot hold"
    );
    let hint = "scale that layer's value projection down and its output projection up, or run \
                the model with a BF16 or F32 cache in another engine";
    Error::refused(Code::ActivationOverflow, message, hint)
}
