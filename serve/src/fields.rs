//! A JSON object whose keys are taken one by one, so that none can be ignored.

use std::fmt::Display;
use std::ops::RangeInclusive;

use hyper::StatusCode;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::failure::{Failure, Outcome};

/// The keys of an object that have not been taken yet. A key that is `null` counts as left out.
pub(crate) struct Fields {
    /// What goes before a key in its full name, such as `messages[0].`.
    path: String,
    values: Map<String, Value>,
}

impl Fields {
    /// Those of a request's body.
    pub fn parse(body: &[u8]) -> Outcome<Self> {
        let values = serde_json::from_slice(body).map_err(|cause| {
            let message = format!("the body is not a JSON object: {:.200}", cause.to_string());
            Failure::new(StatusCode::BAD_REQUEST, "invalid_json", message)
        })?;
        Ok(Self { path: String::new(), values })
    }

    /// Those of the parameter with this full `name`.
    pub fn of(name: &str, value: Value) -> Outcome<Self> {
        match value {
            Value::Object(values) => Ok(Self { path: format!("{name}."), values }),
            _ => Err(Failure::invalid(name, "must be an object")),
        }
    }

    /// The full name of a key.
    pub fn name(&self, key: &str) -> String {
        format!("{}{key:.100}", self.path)
    }

    pub fn value(&mut self, key: &str) -> Option<Value> {
        self.values.remove(key).filter(|value| !value.is_null())
    }

    /// Takes a key, whose type is described by `expected`.
    pub fn optional<T: DeserializeOwned>(
        &mut self,
        key: &str,
        expected: &str,
    ) -> Outcome<Option<T>> {
        let value = self.value(key).map(serde_json::from_value).transpose();
        value.map_err(|_| Failure::invalid(&self.name(key), format_args!("must be {expected}")))
    }

    pub fn required<T: DeserializeOwned>(&mut self, key: &str, expected: &str) -> Outcome<T> {
        let value = self.optional(key, expected)?;
        let rule = format_args!("is missing, and must be {expected}");
        value.ok_or_else(|| Failure::invalid(&self.name(key), rule))
    }

    pub fn flag(&mut self, key: &str) -> Outcome<Option<bool>> {
        self.optional(key, "true or false")
    }

    pub fn number(&mut self, key: &str, range: RangeInclusive<f32>) -> Outcome<Option<f32>> {
        self.within(key, "a number", range)
    }

    pub fn count(&mut self, key: &str, range: RangeInclusive<usize>) -> Outcome<Option<usize>> {
        self.within(key, "a whole number", range)
    }

    fn within<T: DeserializeOwned + Display + PartialOrd>(
        &mut self,
        key: &str,
        kind: &str,
        range: RangeInclusive<T>,
    ) -> Outcome<Option<T>> {
        let expected = format!("{kind} from {} to {}", range.start(), range.end());
        match self.optional(key, &expected)? {
            Some(value) if !range.contains(&value) => {
                Err(Failure::invalid(&self.name(key), format_args!("must be {expected}")))
            }
            value => Ok(value),
        }
    }

    /// Takes a key that is not supported, if it has the value at which it asks for nothing.
    pub fn only(&mut self, key: &str, neutral: impl Into<Value>) -> Outcome<()> {
        let neutral = neutral.into();
        if self.value(key).is_some_and(|value| value != neutral) {
            let rule = format_args!("is supported only as {neutral}");
            return Err(Failure::unsupported(&self.name(key), rule));
        }
        Ok(())
    }

    /// Refuses a key that has not been taken.
    pub fn finish(self) -> Outcome<()> {
        match self.values.iter().find(|(_, value)| !value.is_null()) {
            Some((key, _)) => Err(Failure::unsupported(&self.name(key), "is not supported")),
            None => Ok(()),
        }
    }
}
