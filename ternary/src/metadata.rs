//! GGUF metadata: typed values under keys, in the order they were written.

use std::sync::Arc;

use indexmap::IndexMap;

use crate::{Code, Error, Result, Texts, Value, ValueType};

/// Keys and values. Getters give `None` for a missing key and an error for a wrong type.
///
/// Clones share the values, of which a vocabulary has hundreds of thousands.
#[derive(Clone, Debug, Default)]
pub struct Metadata(IndexMap<String, Arc<Value>>);

impl Metadata {
    /// Sets `key`, in its old place if it has one, and returns what it held.
    pub fn set(&mut self, key: impl Into<String>, value: Value) -> Option<Arc<Value>> {
        self.0.insert(key.into(), Arc::new(value))
    }

    /// Sets a string.
    pub fn set_text(&mut self, key: impl Into<String>, text: impl Into<String>) {
        self.set(key, Value::String(text.into()));
    }

    /// Sets a count, as the u32 that engines insist on.
    pub fn set_count(&mut self, key: impl Into<String>, count: usize) {
        self.set(key, Value::U32(count as u32));
    }

    /// Sets an array of strings.
    pub fn set_texts(&mut self, key: &str, texts: impl IntoIterator<Item = impl AsRef<str>>) {
        self.set(key, Value::Texts(texts.into_iter().collect()));
    }

    /// Sets an array of u32.
    pub fn set_counts(&mut self, key: &str, counts: impl IntoIterator<Item = usize>) {
        self.set_array(key, ValueType::U32, counts.into_iter().map(|n| Value::U32(n as u32)));
    }

    /// Sets an array whose `values` are all of `element_type`, and are no strings.
    pub fn set_array(
        &mut self,
        key: &str,
        element_type: ValueType,
        values: impl Iterator<Item = Value>,
    ) {
        self.set(key, Value::Array(element_type, values.collect()));
    }

    /// Drops the keys that `keep` rejects.
    pub fn retain(&mut self, keep: impl Fn(&str) -> bool) {
        self.0.retain(|key, _| keep(key));
    }

    /// Every key and value, in order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Value)> {
        self.0.iter().map(|(key, value)| (key.as_str(), &**value))
    }

    /// The value of `key`, whatever its type.
    pub fn value(&self, key: &str) -> Option<&Value> {
        self.0.get(key).map(Arc::as_ref)
    }

    /// The value of `key` as a `T`.
    pub fn get<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<Option<T>> {
        let wrong = || Error::damaged(Code::InvalidMetadata, format!("`{key}` has the wrong type"));
        self.value(key).map(|value| T::from_value(value).ok_or_else(wrong)).transpose()
    }

    /// The value of a key that must be there.
    pub fn require<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<T> {
        let missing = || Error::damaged(Code::InvalidMetadata, format!("`{key}` is missing"));
        self.get(key)?.ok_or_else(missing)
    }
}

/// A type that a metadata value can be read as.
pub trait FromValue<'a>: Sized {
    /// The value, if it is of a matching type.
    fn from_value(value: &'a Value) -> Option<Self>;

    /// The same for an element of an array of strings.
    fn from_text(_text: &'a str) -> Option<Self> {
        None
    }
}

impl<'a> FromValue<'a> for &'a str {
    fn from_value(value: &'a Value) -> Option<Self> {
        value.as_str()
    }

    fn from_text(text: &'a str) -> Option<Self> {
        Some(text)
    }
}

impl FromValue<'_> for bool {
    fn from_value(value: &Value) -> Option<Self> {
        if let Value::Bool(flag) = *value { Some(flag) } else { None }
    }
}

impl FromValue<'_> for f32 {
    fn from_value(value: &Value) -> Option<Self> {
        value.as_float().map(|real| real as f32)
    }
}

impl FromValue<'_> for u64 {
    fn from_value(value: &Value) -> Option<Self> {
        value.as_integer()?.try_into().ok()
    }
}

impl FromValue<'_> for i64 {
    fn from_value(value: &Value) -> Option<Self> {
        value.as_integer()?.try_into().ok()
    }
}

impl FromValue<'_> for u32 {
    fn from_value(value: &Value) -> Option<Self> {
        value.as_integer()?.try_into().ok()
    }
}

impl FromValue<'_> for usize {
    fn from_value(value: &Value) -> Option<Self> {
        u32::from_value(value).map(|count| count as usize)
    }
}

/// An empty array is one of any type.
impl FromValue<'_> for Texts {
    fn from_value(value: &Value) -> Option<Self> {
        match value {
            Value::Texts(texts) => Some(texts.clone()),
            _ => (value.array_length()? == 0).then(Self::default),
        }
    }
}

impl<'a, T: FromValue<'a>> FromValue<'a> for Vec<T> {
    fn from_value(value: &'a Value) -> Option<Self> {
        match value {
            Value::Array(_, values) => values.iter().map(T::from_value).collect(),
            Value::Texts(texts) => texts.iter().map(T::from_text).collect(),
            _ => None,
        }
    }
}
