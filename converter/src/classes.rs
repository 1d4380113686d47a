//! A JSON object as a section of settings, whose keys a table can class.

use serde_json::Value;
pub(crate) use tritpack_ternary::classes::{Class, KeyTable, Neutral};
use tritpack_ternary::classes::{Plain, Section};
use tritpack_ternary::{Code, Error};

use crate::json::Node;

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
