//! The values in a checkpoint's JSON files, as Python reads them: a null is a missing key, and `1e6`
//! is a whole number.

use serde_json::Value;

use crate::classes::{Plain, Section};
use crate::{Code, Error, Result};

/// A number that JSON cannot hold is an object with this one key, as transformers 5 saves it.
pub const NON_FINITE_TAG: &str = "__float__";

/// A value that knows where it is from, so that its errors can say so.
#[derive(Clone, Copy)]
pub struct Node<'a> {
    /// The name of its file.
    pub file: &'a str,
    /// Its key, or that of the list that it is in.
    pub key: &'a str,
    /// The value, which is null for a missing key.
    pub value: &'a Value,
}

impl<'a> Node<'a> {
    /// The whole content of `file`.
    pub fn root(file: &'a str, value: &'a Value) -> Self {
        Self { file, key: "", value }
    }

    /// The member `key`, which is null if there is none.
    pub fn at(self, key: &'a str) -> Self {
        Self { key, value: &self.value[key], ..self }
    }

    /// Whether it is there, and not null.
    pub fn is_set(self) -> bool {
        !self.value.is_null()
    }

    /// This value, or `other` if it is null.
    pub fn or(self, other: Self) -> Self {
        if self.is_set() || !other.is_set() { self } else { other }
    }

    /// The members of an object that are not null.
    pub fn members(self) -> impl Iterator<Item = Self> {
        let members = self.value.as_object().into_iter().flatten();
        members.map(move |(key, value)| Self { key, value, ..self }).filter(|node| node.is_set())
    }

    /// The items of a list that are not null. Any other value is a list of itself.
    pub fn items(self) -> impl Iterator<Item = Self> {
        let items = self.value.as_array().map_or(std::slice::from_ref(self.value), Vec::as_slice);
        items.iter().map(move |value| Self { value, ..self }).filter(|node| node.is_set())
    }

    /// The value as a `T`, if it is set.
    pub fn get<T: FromJson<'a>>(self) -> Result<Option<T>> {
        self.is_set().then(|| self.require()).transpose()
    }

    /// The value as a `T`, or `default` if it is not set.
    pub fn get_or<T: FromJson<'a>>(self, default: T) -> Result<T> {
        Ok(self.get()?.unwrap_or(default))
    }

    /// The value as a `T`.
    pub fn require<T: FromJson<'a>>(self) -> Result<T> {
        T::from_json(self.value).ok_or_else(|| self.invalid(T::EXPECTED))
    }

    /// The error for a value that is not `expected`.
    pub fn invalid(self, expected: &str) -> Error {
        let message = format!("{}, but must be {expected}", self.statement());
        let hint = format!("correct `{}`, or download it again", self.file);
        Error::refused(Code::InvalidConfig, message, hint)
    }

    /// The error for a valid setting that asks for what we do not compute.
    pub fn unsupported(self, code: Code) -> Error {
        Error::unsupported(code, format!("{}, which is not supported", self.statement()))
    }

    /// The key, the file and the value, as the start of a message.
    pub fn statement(self) -> String {
        const SHOWN: usize = 200;
        let mut value = match self.value.get(NON_FINITE_TAG).and_then(Value::as_str) {
            Some(name) => name.to_owned(),
            None if self.is_set() => self.value.to_string(),
            None => "missing".into(),
        };
        if value.len() > SHOWN {
            value.replace_range(value.floor_char_boundary(SHOWN).., "...");
        }
        format!("`{}` in `{}` is {value}", self.key, self.file)
    }
}

/// A type that a value can be read as.
pub trait FromJson<'a>: Sized {
    /// What such a value is, in words that follow "must be".
    const EXPECTED: &'static str;
    /// `None` for a value of another type.
    fn from_json(value: &'a Value) -> Option<Self>;
}

impl<'a> FromJson<'a> for &'a str {
    const EXPECTED: &'static str = "a string";
    fn from_json(value: &'a Value) -> Option<Self> {
        value.as_str()
    }
}

impl FromJson<'_> for bool {
    const EXPECTED: &'static str = "true or false";
    fn from_json(value: &Value) -> Option<Self> {
        value.as_bool()
    }
}

impl FromJson<'_> for f64 {
    const EXPECTED: &'static str = "a finite number";
    fn from_json(value: &Value) -> Option<Self> {
        value.as_f64()
    }
}

impl FromJson<'_> for u32 {
    const EXPECTED: &'static str = "a whole number from 0 to 4294967295";
    fn from_json(value: &Value) -> Option<Self> {
        let number = value.as_f64()?;
        (f64::from(number as u32) == number).then_some(number as u32)
    }
}

impl FromJson<'_> for usize {
    const EXPECTED: &'static str = u32::EXPECTED;
    fn from_json(value: &Value) -> Option<Self> {
        u32::from_json(value).map(|count| count as usize)
    }
}

/// The shortest decimal that reads back as `value`.
pub fn decimal(value: f32) -> f64 {
    value.to_string().parse().unwrap_or(value.into())
}

fn plain(value: &Value) -> Plain<'_> {
    match value {
        Value::Null => Plain::Flag(false),
        Value::Bool(flag) => Plain::Flag(*flag),
        Value::Number(number) => Plain::Number(number.as_f64().unwrap_or(f64::NAN)),
        Value::String(text) => Plain::Text(text),
        Value::Array(items) => Plain::Collection(items.len()),
        Value::Object(members) => Plain::Collection(members.len()),
    }
}

impl Section for Node<'_> {
    fn place(&self) -> String {
        format!("`{}`", self.file)
    }

    fn settings(&self) -> impl Iterator<Item = (&str, Plain<'_>)> {
        self.members().map(|setting| (setting.key, plain(setting.value)))
    }

    fn refusal(&self, key: &str, code: Code) -> Error {
        self.at(key).unsupported(code)
    }
}
