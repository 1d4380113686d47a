//! The `general.*` keys, which tell people and the Hub about a model and change nothing that it
//! computes. Their names and types are those of the GGUF specification and of gguf-py.

use crate::Value;

/// The model's name.
pub const NAME: &str = "general.name";
/// Its licence.
pub const LICENSE: &str = "general.license";
/// Its size class, such as `2.4B`.
pub const SIZE_LABEL: &str = "general.size_label";

/// What a key holds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Type {
    /// A string.
    Text,
    /// An array of strings.
    Texts,
    /// A bool.
    Flag,
    /// A u32.
    Count,
    /// An i32 that is at least this.
    Integer(i32),
    /// An f32 from zero up to this.
    Real(f32),
}

impl Type {
    /// The values of the type, in words.
    pub fn expected(self) -> String {
        match self {
            Self::Text => "a text".to_owned(),
            Self::Texts => "a list of texts".to_owned(),
            Self::Flag => "true or false".to_owned(),
            Self::Count => "a whole number from 0".to_owned(),
            Self::Integer(least) => format!("a whole number from {least}"),
            Self::Real(f32::MAX) => "a number from 0".to_owned(),
            Self::Real(most) => format!("a number from 0 to {most}"),
        }
    }

    /// `number` as a value of this type, if it is one.
    pub fn number(self, number: f64) -> Option<Value> {
        match self {
            Self::Count if f64::from(number as u32) == number => Some(Value::U32(number as u32)),
            Self::Integer(least) if f64::from((number as i32).max(least)) == number => {
                Some(Value::I32(number as i32))
            }
            Self::Real(most) if (0.0..=most.into()).contains(&number) => {
                Some(Value::F32(number as f32))
            }
            _ => None,
        }
    }
}

/// A default for the sampler.
pub struct Sampling {
    /// Its key.
    pub key: &'static str,
    /// Its name in `generation_config.json`, if transformers has it.
    pub setting: Option<&'static str>,
    /// Its type.
    pub holds: Type,
}

const fn sampling(key: &'static str, setting: Option<&'static str>, holds: Type) -> Sampling {
    Sampling { key, setting, holds }
}

const SHARE: Type = Type::Real(1.0);
const FACTOR: Type = Type::Real(f32::MAX);

/// The defaults that llama.cpp's sampler takes from a file.
pub const SAMPLING: &[Sampling] = &[
    sampling("general.sampling.temp", Some("temperature"), FACTOR),
    sampling("general.sampling.top_k", Some("top_k"), Type::Integer(-1)),
    sampling("general.sampling.top_p", Some("top_p"), SHARE),
    sampling("general.sampling.min_p", Some("min_p"), SHARE),
    sampling("general.sampling.penalty_repeat", Some("repetition_penalty"), FACTOR),
    sampling("general.sampling.penalty_last_n", None, Type::Integer(-1)),
    sampling("general.sampling.sequence", None, Type::Text),
    sampling("general.sampling.xtc_probability", None, SHARE),
    sampling("general.sampling.xtc_threshold", None, SHARE),
    sampling("general.sampling.mirostat", None, Type::Integer(0)),
    sampling("general.sampling.mirostat_tau", None, FACTOR),
    sampling("general.sampling.mirostat_eta", None, FACTOR),
];

/// The texts that a model has, and so does each of its base models and data sets.
const OF_ANY_WORK: [&str; 9] =
    ["name", "author", "version", "organization", "description", "url", "doi", "uuid", "repo_url"];

/// The texts that only the model itself has.
const OF_THE_MODEL: [&str; 11] = [
    "basename",
    "finetune",
    "quantized_by",
    "size_label",
    "license",
    "license.name",
    "license.link",
    "source.url",
    "source.doi",
    "source.uuid",
    "source.repo_url",
];

/// The type of `key`, if the specification has it.
pub fn type_of(key: &str) -> Option<Type> {
    if let Some(sampling) = SAMPLING.iter().find(|sampling| sampling.key == key) {
        return Some(sampling.holds);
    }
    if let Some((_, _, field)) = related_work(key) {
        return OF_ANY_WORK.contains(&field).then_some(Type::Text);
    }
    match key.strip_prefix("general.")? {
        "tags" | "languages" | "datasets" => Some(Type::Texts),
        "base_model.count" | "dataset.count" => Some(Type::Count),
        name => (OF_ANY_WORK.contains(&name) || OF_THE_MODEL.contains(&name)).then_some(Type::Text),
    }
}

/// Takes a key such as `general.base_model.0.name` apart: the list, the place in it and the field.
pub fn related_work(key: &str) -> Option<(&'static str, u16, &str)> {
    ["general.base_model", "general.dataset"].into_iter().find_map(|list| {
        let (place, field) = key.strip_prefix(list)?.strip_prefix('.')?.split_once('.')?;
        Some((list, place.parse().ok()?, field))
    })
}
