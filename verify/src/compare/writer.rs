//! Which program wrote a model's file, and so what the file was able to record.

use tritpack_ternary::{Metadata, Model};

const TOKENIZER_KEYS: &str = "tritpack.tokenizer.";
/// The names of the keys that a file was written with.
const RECORDED_KEYS: &str = "tritpack.digest.keys";

/// Whether some key starts with `prefix`, or did when tritpack wrote the file.
fn had_key(keys: &Metadata, prefix: &str) -> bool {
    let recorded = keys.get::<Vec<&str>>(RECORDED_KEYS).ok().flatten().unwrap_or_default();
    keys.iter().any(|(key, _)| key.starts_with(prefix))
        || recorded.iter().any(|key| key.starts_with(prefix))
}

/// Whether a release wrote the file that knew none of the `later` keys. Those releases all have one
/// version number, and all recorded their tensors' digests.
fn predates(model: &Model, later: &[&str]) -> bool {
    model.metadata.as_ref().is_some_and(|keys| {
        keys.get("tritpack.version").is_ok_and(|version| version == Some("0.1.0"))
            && had_key(keys, "tritpack.digest.xxh3")
            && !later.iter().any(|key| had_key(keys, key))
    })
}

/// Whether the file has no trace of tritpack.
pub(super) fn is_foreign(model: &Model) -> bool {
    model.metadata.as_ref().is_some_and(|keys| !had_key(keys, "tritpack."))
}

/// Whether tritpack's first release wrote the file.
pub(super) fn is_first_release(model: &Model) -> bool {
    let space_rule = "tritpack.tokenizer.prefix_before_space";
    predates(
        model,
        &[RECORDED_KEYS, "tritpack.digest.values", "tritpack.digest.shapes", space_rule],
    )
}

/// Whether a release wrote the file that took no activation scale from the rule of absmean. The
/// first one that did also gave every file a size label.
pub(super) fn predates_implied_activations(model: &Model) -> bool {
    predates(model, &["general.size_label"])
}

/// Whether another converter wrote the tokenizer, which `pack` then carries along as it is.
pub(super) fn has_foreign_tokenizer(model: &Model) -> bool {
    model.metadata.as_ref().is_some_and(|keys| {
        let is_packed = had_key(keys, RECORDED_KEYS) || is_first_release(model);
        (is_foreign(model) || is_packed) && !had_key(keys, TOKENIZER_KEYS)
    })
}
