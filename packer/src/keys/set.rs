//! `--set`: keys that the user gives a value, each checked against its type.
//!
//! A key either describes the model, or changes how it is prompted and where it stops. A change of
//! the second kind is recorded with a digest of its value, so that verification can accept just
//! that value. Keys that the weights depend on cannot be set.

use std::sync::Arc;

use tritpack_ternary::general::{self, Type};
use tritpack_ternary::{
    Change, Code, Error, Family, Metadata, Model, Result, Value, Vocabulary, Warning,
};
use twox_hash::XxHash3_64;

use super::vocabulary::{self, ADD_BOS, ADD_EOS, PRE, TEMPLATE, TEMPLATE_NAMES, TOKENS};

/// The keys that say how a file is stored or how it was made. One that ends in a full stop stands
/// for all that start with it.
const OF_THE_FILE: [&str; 10] = [
    "general.type",
    "general.alignment",
    "general.file_type",
    "general.quantization_version",
    "general.tensor_extra.",
    "adapter.",
    "bitcos.",
    "quantize.",
    "split.",
    "tritpack.",
];

/// Gives each key its value. From then on `model` has the metadata of its file, so its rows must
/// be in GGUF order already.
pub fn set_keys(model: &mut Model, keys: &[(String, String)]) -> Result<Vec<Warning>> {
    let mut metadata = super::source_keys(model);
    let mut warnings = Vec::new();
    let mut changes_tokenizer = false;
    for (key, text) in keys {
        check_settable(key, &metadata)?;
        if !key.starts_with("tokenizer.") {
            warnings.extend(set_description(&mut metadata, key, text)?);
            continue;
        }
        let value = tokenizer_value(key, text, &metadata, model.vocabulary.as_deref().ok())?;
        if metadata.value(key) != Some(&value) {
            let change = Change::Set { key: key.clone(), digest: digest(&value) };
            model.provenance.record(&change, note(key, &value, metadata.value(key)));
            set_in_tokenizer(&mut metadata, key, value);
            changes_tokenizer = true;
        }
    }
    if changes_tokenizer {
        match vocabulary::read(&metadata, &mut Vec::new()) {
            Ok(changed) => model.vocabulary = Ok(Arc::new(changed)),
            // `pack` carries along a tokenizer that it did not understand before either.
            Err(_) if model.vocabulary.is_err() => {}
            Err(error) => {
                let hint = "correct --set; docs/tokenizers.md lists the values of `pre`";
                return Err(Error::usage(error.to_string(), hint));
            }
        }
    }
    model.metadata = Some(Arc::new(metadata));
    Ok(warnings)
}

/// `source` with each value that `file` has on request. A value that is no longer the recorded one
/// is not taken over, and so shows as a difference.
pub fn with_requested_keys(source: &Model, file: &Model) -> Model {
    let mut model = source.clone();
    let requested = |change| {
        let Change::Set { key, digest: recorded } = change else { return None };
        let value = file.metadata.as_ref()?.value(&key)?;
        (key.starts_with("tokenizer.") && digest(value) == recorded).then(|| (key, value.clone()))
    };
    let changes = file.provenance.requests_since(&source.provenance);
    let values: Vec<(String, Value)> = changes.into_iter().filter_map(requested).collect();
    if !values.is_empty() {
        let mut metadata = super::source_keys(source);
        values.into_iter().for_each(|(key, value)| set_in_tokenizer(&mut metadata, &key, value));
        model.vocabulary = vocabulary::read(&metadata, &mut Vec::new()).map(Arc::new);
        model.metadata = Some(Arc::new(metadata));
    }
    model
}

fn digest(value: &Value) -> u64 {
    XxHash3_64::oneshot(&super::value_bytes(value))
}

/// The words for a change in the file's record.
fn note(key: &str, new: &Value, old: Option<&Value>) -> String {
    match old {
        None if is_template(key) => "the source has no such template".to_owned(),
        Some(_) if is_template(key) => "it replaces the source's template".to_owned(),
        None => format!("it is {new}, and the source has none"),
        Some(old) => format!("it is {new}, and was {old}"),
    }
}

fn refusal(key: &str, reason: &str, hint: &str) -> Error {
    Error::usage(format!("`{key:.100}` cannot be set: {reason}"), hint)
}

fn check_settable(key: &str, metadata: &Metadata) -> Result<()> {
    /// The specification's limit.
    const MAX_KEY_BYTES: usize = 65535;
    const SETTABLE: &str = "docs/publishing.md lists the keys that can be set";
    let is_word = |word: &str| {
        let is_allowed = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_' | b'-');
        !word.is_empty() && word.bytes().all(is_allowed)
    };
    if !key.contains('.') || !key.split('.').all(is_word) || key.len() > MAX_KEY_BYTES {
        let reason = "a key is words in lower case, joined by full stops";
        return Err(refusal(key, reason, "write it like `general.license`"));
    }
    let is_under = |name: &str| key.strip_prefix(name).is_some_and(|rest| rest.starts_with('.'));
    let own = metadata.value("general.architecture").and_then(Value::as_str);
    let families = Family::ALL.iter().flat_map(|f| f.aliases.iter().copied().chain([f.name]));
    if key == "general.architecture" || families.chain(own).chain(["prism"]).any(is_under) {
        let reason = "it belongs to the architecture, so the file would be another model";
        return Err(refusal(key, reason, "change `config.json` in a checkpoint, and convert that"));
    }
    let covers = |name: &&str| key == *name || (name.ends_with('.') && key.starts_with(name));
    if OF_THE_FILE.iter().any(covers) {
        return Err(refusal(key, "it says how the file is stored or was made", SETTABLE));
    }
    Ok(())
}

fn mistyped(key: &str, text: &str, expected: &str) -> Error {
    let message = format!("`{key:.100}` is set to `{text:.100}`, but must be {expected}");
    Error::usage(message, "correct --set; docs/publishing.md gives each key's type")
}

/// A text, a flag or a number.
fn scalar(key: &str, text: &str, holds: Type) -> Result<Value> {
    let value = match holds {
        Type::Text => Some(Value::String(text.to_owned())),
        Type::Flag => text.parse().ok().map(Value::Bool),
        _ => text.parse().ok().and_then(|number| holds.number(number)),
    };
    value.ok_or_else(|| mistyped(key, text, &holds.expected()))
}

/// Sets a key that changes nothing in the model. One that the specification lacks keeps the type
/// that it has in the source, and is otherwise a text.
fn set_description(metadata: &mut Metadata, key: &str, text: &str) -> Result<Option<Warning>> {
    let known = match general::type_of(key) {
        Some(holds) => Some(holds),
        None => metadata.value(key).map(|value| type_of_value(key, value)).transpose()?,
    };
    let holds = known.unwrap_or(Type::Text);
    if text.is_empty() && matches!(holds, Type::Text | Type::Texts) {
        metadata.retain(|other| other != key);
        return Ok(None);
    }
    match holds {
        Type::Texts => metadata.set_texts(key, list(key, text)?),
        _ => _ = metadata.set(key, scalar(key, text, holds)?),
    }
    // Readers look no further than the count.
    if let Some((list, place, _)) = general::related_work(key) {
        let count = format!("{list}.count");
        let listed: usize = metadata.get(&count)?.unwrap_or(0);
        metadata.set_count(count, listed.max(usize::from(place) + 1));
    }
    let message = format!("the GGUF specification has no `{key:.100}`, so it is written as a text");
    Ok(known.is_none().then(|| Warning::new(Code::UnknownKey, message)))
}

fn type_of_value(key: &str, value: &Value) -> Result<Type> {
    match value {
        Value::String(_) => Ok(Type::Text),
        Value::Bool(_) => Ok(Type::Flag),
        Value::U32(_) => Ok(Type::Count),
        Value::I32(_) => Ok(Type::Integer(i32::MIN)),
        Value::F32(_) => Ok(Type::Real(f32::MAX)),
        Value::Texts(_) => Ok(Type::Texts),
        _ => {
            let reason = "the source has it in a type that --set does not write";
            Err(refusal(key, reason, "edit the file with gguf-py"))
        }
    }
}

/// The items of a JSON list, or else of a text with commas between them. gguf-py cannot edit a file
/// with an empty array, so there is at least one.
fn list(key: &str, text: &str) -> Result<Vec<String>> {
    let items: Vec<String> = match text.trim_start().starts_with('[') {
        true => serde_json::from_str(text).unwrap_or_default(),
        false => text.split(',').map(|item| item.trim().to_owned()).collect(),
    };
    if items.is_empty() || items.iter().any(String::is_empty) {
        return Err(mistyped(key, text, "a list of texts, such as `a,b` or `[\"a\", \"b\"]`"));
    }
    Ok(items)
}

fn template_name(key: &str) -> Option<&str> {
    key.strip_prefix(TEMPLATE)?.strip_prefix('.')
}

fn is_template(key: &str) -> bool {
    key == TEMPLATE || template_name(key).is_some_and(|name| name != "default")
}

fn tokenizer_value(
    key: &str,
    text: &str,
    metadata: &Metadata,
    vocabulary: Option<&Vocabulary>,
) -> Result<Value> {
    match key {
        ADD_BOS | ADD_EOS => scalar(key, text, Type::Flag),
        _ if is_template(key) && !text.contains('{') => {
            let message =
                format!("`{key:.100}` is set to `{text:.100}`, which is no Jinja template");
            let hint = format!("for the template in a file, write `--set {key:.100}=@FILE`");
            Err(Error::usage(message, hint))
        }
        _ if key == PRE || is_template(key) => scalar(key, text, Type::Text),
        _ if key.starts_with("tokenizer.ggml.") && key.ends_with("_token_id") => {
            let count = metadata.get::<Vec<&str>>(TOKENS)?.map_or(0, |tokens| tokens.len());
            let by_text = || {
                let vocabulary = vocabulary?;
                vocabulary.id_of(text).filter(|&id| vocabulary.kinds[id as usize].is_added())
            };
            let id = text.parse().ok().or_else(by_text).filter(|&id| (id as usize) < count);
            let expected = format!("an id below {count}, or the text of a special token");
            id.map(Value::U32).ok_or_else(|| mistyped(key, text, &expected))
        }
        _ => {
            let hint = "of the tokenizer's keys, set the chat template, a `*_token_id`, \
                        `add_bos_token`, `add_eos_token` or `pre`";
            Err(refusal(key, "the weights were trained with this tokenizer", hint))
        }
    }
}

fn set_in_tokenizer(metadata: &mut Metadata, key: &str, value: Value) {
    let is_new = metadata.set(key, value).is_none();
    if is_new && template_name(key).is_some() {
        let names = metadata.iter().filter_map(|(key, _)| template_name(key).map(str::to_owned));
        let names: Vec<String> = names.collect();
        metadata.set_texts(TEMPLATE_NAMES, names);
    }
}
