//! A Hadamard rotation, which most engines load without applying it.

use tritpack_ternary::{Code, Model, Warning};

/// The first build of llama.cpp that applies one.
pub(super) const FIRST_BUILD: u32 = 11556;

/// Whether matrices are stored behind one. A GGUF's keys say so even if the rest of it is not
/// understood.
pub(super) fn is_rotated(model: &Model) -> bool {
    let mut keys = model.metadata.iter().flat_map(|metadata| metadata.iter());
    model.architecture.as_ref().is_ok_and(|architecture| architecture.hadamard.is_some())
        || keys.any(|(key, _)| key.starts_with("prism.hadamard."))
}

/// What is said of a rotated model wherever its file is planned, audited or verified. A file
/// outlives the build that it was made for, so it does not matter which engine was asked for.
pub fn rotation_warning(model: &Model) -> Option<Warning> {
    let message = format!(
        "the weights are stored behind a Hadamard rotation, which llama.cpp applies only from \
         b{FIRST_BUILD} on; older builds, and other engines than Prism's fork, may load such a \
         model without a word, and emit nonsense"
    );
    is_rotated(model).then(|| Warning::new(Code::EnginesIgnoreRotation, message))
}
