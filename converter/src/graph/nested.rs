//! The config of a decoder that was saved beside a vision tower, and so has its settings in
//! `text_config`.

use serde_json::Value;
use tritpack_ternary::{Code, Result};

use super::{class, keys};
use crate::json::{Document, Node};

/// The honoured keys that are read outside `text_config`. transformers passes over the others there.
const OF_THE_WHOLE: [&str; 7] = [
    "architectures",
    "model_type",
    "quantization_config",
    "quantization",
    "transformers_weights",
    "bos_token_id",
    "eos_token_id",
];

/// The same settings in one object. Any other config stays as it is.
pub(crate) fn flatten(document: Document) -> Result<Document> {
    let outer = document.root();
    let text = outer.at("text_config");
    let decoder_types = class::of(outer).map_or(&[][..], |class| class.decoder_types);
    if !text.is_set() || decoder_types.is_empty() {
        return Ok(document);
    }
    let mut flat = text.value.as_object().ok_or_else(|| text.invalid("an object"))?.clone();
    let inner_type = text.at("model_type");
    if inner_type.get()?.is_some_and(|name| !decoder_types.contains(&name)) {
        return Err(inner_type.unsupported(Code::UnsupportedArchitecture));
    }
    flat.remove("model_type");
    flat.remove("architectures");
    let is_lifted = |setting: &Node| {
        setting.key != text.key
            && (OF_THE_WHOLE.contains(&setting.key) || !keys::is_honoured(setting.key))
    };
    for setting in outer.members().filter(is_lifted) {
        if flat.get(setting.key).is_none_or(Value::is_null) {
            flat.insert(setting.key.to_owned(), setting.value.clone());
        }
    }
    // A stored head that differs from the embedding unties the two again.
    let tied = outer.at("tie_word_embeddings");
    if tied.get_or(false)? {
        flat.insert(tied.key.to_owned(), true.into());
    }
    Ok(Document::of(outer.file, flat))
}
