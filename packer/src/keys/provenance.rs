//! The `tritpack.*` keys: how a file was made, and the digests of its tensors.

use std::collections::HashMap;

use gguf_rs_lib::format::GGUFValueType;
use tritpack_ternary::{Activations, Family, Metadata, Model, Provenance, Result, Value};

use crate::header::{Entry, invalid};

const RULE: &str = "tritpack.rule";
const CHANGES: &str = "tritpack.changes";
const ACTIVATIONS: &str = "tritpack.activations";
const DIGEST_NAMES: &str = "tritpack.digest.tensors";
const DIGEST_TYPES: &str = "tritpack.digest.types";
const DIGESTS: &str = "tritpack.digest.xxh3";

pub(crate) fn write(model: &Model, metadata: &mut Metadata) {
    let Provenance { source, rule, changes } = &model.provenance;
    metadata.set_text("tritpack.version", env!("CARGO_PKG_VERSION"));
    metadata.set_text("tritpack.source", source);
    metadata.set_text(RULE, rule);
    metadata.set_text(ACTIVATIONS, model.activations.name());
    // gguf-py cannot write an empty array, so its tools could not edit a file that had one.
    if !changes.is_empty() {
        metadata.set_texts(CHANGES, changes);
    }
}

/// What a file says of its past. One that says nothing got its trits by `rule`.
pub(crate) fn read(metadata: &Metadata, source: String, rule: &str) -> Result<Provenance> {
    let changes = metadata.get::<Vec<&str>>(CHANGES)?.unwrap_or_default();
    Ok(Provenance {
        source,
        rule: metadata.get(RULE)?.unwrap_or(rule).to_owned(),
        changes: changes.into_iter().map(str::to_owned).collect(),
    })
}

pub(crate) fn read_activations(
    metadata: &Metadata,
    family: Option<&Family>,
) -> Result<Activations> {
    match metadata.get::<&str>(ACTIVATIONS)? {
        Some(name) => name.parse().map_err(|_| invalid(format!("`{ACTIVATIONS}` is `{name:.40}`"))),
        None => Ok(family.map_or(Activations::Group128, |family| family.activations)),
    }
}

/// The keys that record a digest for each of `entries`.
pub(crate) fn digest_keys(entries: &[&Entry], digests: impl Iterator<Item = u64>) -> Metadata {
    let mut metadata = Metadata::default();
    metadata.set_texts(DIGEST_NAMES, entries.iter().map(|entry| &entry.name));
    metadata.set_counts(DIGEST_TYPES, entries.iter().map(|entry| entry.type_id as usize));
    metadata.set_array(DIGESTS, GGUFValueType::U64, digests.map(Value::U64));
    metadata
}

/// What was recorded of a stored tensor.
#[derive(Clone, Copy)]
pub(crate) struct Recorded {
    pub digest: u64,
    /// A quantizer copies our keys into its output, where only a changed type shows them stale.
    pub type_id: Option<u32>,
}

pub(crate) fn read_digests(metadata: &Metadata) -> Result<HashMap<&str, Recorded>> {
    let names: Vec<&str> = metadata.get(DIGEST_NAMES)?.unwrap_or_default();
    let digests: Vec<u64> = metadata.get(DIGESTS)?.unwrap_or_default();
    let types: Vec<u32> = metadata.get(DIGEST_TYPES)?.unwrap_or_default();
    if names.len() != digests.len() {
        return Err(invalid(format!("`{DIGEST_NAMES}` and `{DIGESTS}` differ in length")));
    }
    let recorded = |i: usize| Recorded { digest: digests[i], type_id: types.get(i).copied() };
    Ok(names.iter().enumerate().map(|(i, &name)| (name, recorded(i))).collect())
}
