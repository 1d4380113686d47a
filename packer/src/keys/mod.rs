//! A model's description as GGUF metadata, both ways.

pub(crate) mod architecture;
pub(crate) mod digests;
pub(crate) mod provenance;
pub(crate) mod set;
pub(crate) mod split;
mod tokenizer_classes;
pub(crate) mod vocabulary;

use tritpack_ternary::{Metadata, Model, Value, general};

use crate::header::{ALIGNMENT, ALIGNMENT_KEY};

pub(crate) const FILE_TYPE: &str = "general.file_type";

/// The metadata of a file of `model`, short of the keys that tell how its tensors are stored.
///
/// A GGUF source's keys are kept in their order, whether they are understood or not. Only a
/// pre-tokenizer's name that engines cannot use is replaced.
pub(crate) fn describe(model: &Model, source_keys: &Metadata, file_type: Option<u32>) -> Metadata {
    let mut metadata = architecture::carry(source_keys, model.architecture.as_ref().ok());
    if let Ok(vocabulary) = &model.vocabulary {
        vocabulary::name_pre_tokenizer(vocabulary, &mut metadata);
    }
    metadata.retain(|key| {
        !["split.", "bitcos.", digests::PREFIX].iter().any(|prefix| key.starts_with(prefix))
    });
    match file_type {
        // A vision tower keeps the types that it has.
        _ if model.is_mmproj() => {}
        Some(file_type) => metadata.set_count(FILE_TYPE, file_type as usize),
        None => metadata.retain(|key| key != FILE_TYPE),
    }
    if metadata.value(ALIGNMENT_KEY).is_some() {
        metadata.set_count(ALIGNMENT_KEY, ALIGNMENT as usize);
    }
    metadata.set_count("general.quantization_version", 2);
    provenance::write(model, &mut metadata);
    metadata
}

/// A GGUF source's keys, or those that say what a checkpoint says.
pub(crate) fn source_keys(model: &Model) -> Metadata {
    if let Some(metadata) = &model.metadata {
        return Metadata::clone(metadata);
    }
    let mut metadata = Metadata::default();
    if let Ok(architecture) = &model.architecture {
        architecture::write(architecture, &mut metadata);
    }
    metadata.set_text(general::NAME, &model.name);
    for (key, value) in model.card.iter() {
        metadata.set(key, value.clone());
    }
    if let Ok(vocabulary) = &model.vocabulary {
        vocabulary::write(vocabulary, &mut metadata);
    }
    metadata
}

/// A value with its type, as a file has it. Unlike values, these are equal for a NaN.
pub(crate) fn value_bytes(value: &Value) -> Vec<u8> {
    let mut bytes = vec![value.value_type() as u8];
    value.encode(&mut bytes);
    bytes
}
