//! The class of every key in a settings file.
//!
//! A list of bad keys fails open: the next new key gives a silently wrong model. So each kind of
//! file has one table of all the keys that are known, and any other key gets a warning by name.

use serde_json::Value;
use tritpack_ternary::{Result, Warning};

use crate::json::Node;

/// What becomes of a key.
#[derive(Clone, Copy)]
pub(crate) enum Class {
    /// It is read, and carried into the output and into decoding.
    Honoured,
    /// It cannot change the model, for the reason given.
    Harmless(#[expect(dead_code, reason = "the reason is for the table's reader")] &'static str),
    /// It changes the model in a way that is not supported, unless it has its neutral value.
    RefusedUnless(Neutral),
}

/// The value at which a setting does nothing.
#[derive(Clone, Copy)]
pub(crate) enum Neutral {
    /// Whatever Python takes for false: `false`, zero, or an empty string, list or object.
    Off,
    /// `true`.
    On,
    Number(f64),
    Text(&'static str),
}

impl Neutral {
    fn is(self, value: &Value) -> bool {
        match (self, value) {
            (Self::Off, Value::Bool(flag)) => !flag,
            (Self::Off, Value::String(text)) => text.is_empty(),
            (Self::Off, Value::Array(items)) => items.is_empty(),
            (Self::Off, Value::Object(members)) => members.is_empty(),
            (Self::Off, _) => value.as_f64() == Some(0.0),
            (Self::On, _) => value.as_bool() == Some(true),
            (Self::Number(number), _) => value.as_f64() == Some(number),
            (Self::Text(text), _) => value.as_str() == Some(text),
        }
    }
}

/// The known keys of one kind of JSON object.
pub(crate) struct KeyTable {
    /// The code of the error for a refused key.
    pub(crate) refusal: &'static str,
    /// Keys with their class. The first row that has a key decides.
    pub(crate) rows: &'static [(Class, &'static [&'static str])],
}

impl KeyTable {
    fn class_of(&self, key: &str) -> Option<Class> {
        self.rows.iter().find(|(_, keys)| keys.contains(&key)).map(|&(class, _)| class)
    }

    /// Refuses the first key of `object` that is not supported, and warns of those never seen.
    pub(crate) fn review(&self, object: Node, warnings: &mut Vec<Warning>) -> Result<()> {
        let mut unknown = Vec::new();
        for setting in object.members() {
            match self.class_of(setting.key) {
                Some(Class::RefusedUnless(neutral)) if !neutral.is(setting.value) => {
                    return Err(setting.unsupported(self.refusal));
                }
                Some(_) => {}
                None => unknown.push(setting.key),
            }
        }
        warnings.extend(Warning::unknown_settings(&unknown, format_args!("`{}`", object.file)));
        Ok(())
    }
}
