//! The `tritpack.digest.*` keys: what a file records of its tensors and of its other keys.

use std::collections::HashMap;
use std::hash::Hasher;

use tritpack_ternary::{Metadata, Result, Value, ValueType};
use twox_hash::XxHash3_64;

use crate::header::{ALIGNMENT_KEY, Encoded, Entry, KeyDigest, invalid};

pub(crate) const PREFIX: &str = "tritpack.digest.";
const TENSOR_NAMES: &str = "tritpack.digest.tensors";
const TENSOR_TYPES: &str = "tritpack.digest.types";
const TENSOR_DIGESTS: &str = "tritpack.digest.xxh3";
const SHAPES: &str = "tritpack.digest.shapes";
const KEY_NAMES: &str = "tritpack.digest.keys";
const KEY_DIGESTS: &str = "tritpack.digest.values";

/// Whether `key` has a digest. Splitting, merging and aligning a file change no model, and a digest
/// cannot cover itself.
fn is_covered(key: &str) -> bool {
    !key.starts_with("split.") && ![ALIGNMENT_KEY, KEY_NAMES, KEY_DIGESTS].contains(&key)
}

/// The digest of the tensors' names and dimensions, in whatever order they come.
fn digest_of_shapes<'a>(entries: impl Iterator<Item = &'a Entry>) -> u64 {
    let digests = entries.map(|entry| {
        let mut hasher = XxHash3_64::new();
        hasher.write(entry.name.as_bytes());
        // ggml drops outer dimensions of one when it rewrites a file.
        let dimensions = entry.dimensions.iter().skip_while(|&&length| length == 1);
        dimensions.for_each(|length| hasher.write(&length.to_le_bytes()));
        hasher.finish()
    });
    digests.fold(0, u64::wrapping_add)
}

/// The keys that record `description`, and each of `entries` with its digest.
pub(crate) fn write(
    description: &Encoded,
    entries: &[&Entry],
    digests: impl Iterator<Item = u64>,
) -> Metadata {
    let mut metadata = Metadata::default();
    metadata.set_texts(TENSOR_NAMES, entries.iter().map(|entry| &entry.name));
    metadata.set_counts(TENSOR_TYPES, entries.iter().map(|entry| entry.type_id as usize));
    metadata.set_array(TENSOR_DIGESTS, ValueType::U64, digests.map(Value::U64));
    metadata.set(SHAPES, Value::U64(digest_of_shapes(entries.iter().copied())));

    let of_tensors = Encoded::new(&metadata);
    let keys = description.digests().iter().chain(of_tensors.digests());
    let keys = keys.filter(|key| is_covered(&key.name));
    metadata.set_texts(KEY_NAMES, keys.clone().map(|key| &key.name));
    metadata.set_array(KEY_DIGESTS, ValueType::U64, keys.map(|key| Value::U64(key.digest)));
    metadata
}

/// What was recorded of a stored tensor.
#[derive(Clone, Copy)]
pub(crate) struct Recorded {
    pub digest: u64,
    /// A quantizer copies our keys into its output, where only a changed type shows them stale.
    pub type_id: Option<u32>,
}

pub(crate) fn read_tensors(metadata: &Metadata) -> Result<HashMap<&str, Recorded>> {
    let names: Vec<&str> = metadata.get(TENSOR_NAMES)?.unwrap_or_default();
    let digests: Vec<u64> = metadata.get(TENSOR_DIGESTS)?.unwrap_or_default();
    let types: Vec<u32> = metadata.get(TENSOR_TYPES)?.unwrap_or_default();
    if names.len() != digests.len() {
        return Err(invalid(format!("`{TENSOR_NAMES}` and `{TENSOR_DIGESTS}` differ in length")));
    }
    let recorded = |i: usize| Recorded { digest: digests[i], type_id: types.get(i).copied() };
    Ok(names.iter().enumerate().map(|(i, &name)| (name, recorded(i))).collect())
}

/// How a header differs from the one that tritpack wrote.
#[derive(Clone, Debug)]
pub struct Edits {
    /// The keys that were changed, added or removed.
    pub keys: Vec<String>,
    /// Whether a tensor was added, removed, renamed or given other dimensions.
    pub shapes_changed: bool,
}

impl Edits {
    /// Compares a header with its record, if it has one. `found` are the digests of its keys.
    pub(crate) fn find<'a>(
        metadata: &Metadata,
        found: &[KeyDigest],
        entries: impl Iterator<Item = &'a Entry>,
    ) -> Result<Option<Self>> {
        let names: Option<Vec<&str>> = metadata.get(KEY_NAMES)?;
        let digests: Option<Vec<u64>> = metadata.get(KEY_DIGESTS)?;
        let (names, digests) = match (names, digests) {
            (None, None) => return Ok(None),
            (Some(names), Some(digests)) if names.len() == digests.len() => (names, digests),
            _ => {
                return Err(invalid(format!("`{KEY_NAMES}` and `{KEY_DIGESTS}` differ in length")));
            }
        };
        let recorded: HashMap<&str, u64> = names.iter().copied().zip(digests).collect();
        let is_changed = |key: &&KeyDigest| {
            is_covered(&key.name) && recorded.get(key.name.as_str()) != Some(&key.digest)
        };
        let changed = found.iter().filter(is_changed).map(|key| key.name.as_str());
        let removed = names.iter().copied().filter(|name| metadata.value(name).is_none());
        Ok(Some(Self {
            keys: changed.chain(removed).map(str::to_owned).collect(),
            shapes_changed: metadata.get(SHAPES)? != Some(digest_of_shapes(entries)),
        }))
    }

    /// Whether `key` is part of the record itself, which no tool has a reason to edit.
    pub fn is_to_record(key: &str) -> bool {
        key.starts_with(PREFIX)
    }
}
