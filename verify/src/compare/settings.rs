//! Settings that two models do not agree on.

use std::fmt::{Debug, Display};

use serde::Serialize;
use tritpack_ternary::{Model, Value};

/// The most characters of a value that are shown.
const SHOWN: usize = 200;

/// A setting, a token or a template that differs between two models.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Setting {
    /// What it is, in words.
    pub name: String,
    /// Its value in the first model.
    pub a: String,
    /// Its value in the second.
    pub b: String,
}

impl Setting {
    pub(crate) fn new(name: impl Display, a: impl Display, b: impl Display) -> Self {
        let shown = |value: String| value.chars().take(SHOWN).collect();
        Self { name: name.to_string(), a: shown(a.to_string()), b: shown(b.to_string()) }
    }

    /// The sentence for a file, which is the first model, and its source.
    pub(crate) fn in_file_and_source(&self) -> String {
        format!("{} is {} in the file and {} in the source", self.name, self.a, self.b)
    }
}

/// What a comparison found.
#[derive(Debug, Default)]
pub(crate) struct Findings {
    /// What makes the two models different ones.
    pub differences: Vec<Setting>,
    /// What does not.
    pub notes: Vec<Setting>,
}

/// Whether an input could reveal that a setting differs.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Weight {
    Matters,
    Note,
}

impl Weight {
    pub fn only_if(matters: bool) -> Self {
        if matters { Self::Matters } else { Self::Note }
    }
}

impl Findings {
    pub(super) fn add(&mut self, weight: Weight, setting: Setting) {
        match weight {
            Weight::Matters => self.differences.push(setting),
            Weight::Note => self.notes.push(setting),
        }
    }

    /// Records a setting unless `a` and `b` are equal.
    pub(super) fn compare<T>(&mut self, weight: Weight, name: impl Display, a: T, b: T)
    where
        T: PartialEq + Debug,
    {
        if a != b {
            self.add(weight, Setting::new(name, format!("{a:?}"), format!("{b:?}")));
        }
    }

    /// For two GGUFs that are not understood: compares the `wanted` keys as they stand.
    pub(super) fn of_keys(a: &Model, b: &Model, wanted: impl Fn(&str) -> bool) -> Option<Self> {
        let a = a.metadata.as_ref()?;
        let b = b.metadata.as_ref()?;
        let only_in_b = b.iter().filter(|(key, _)| a.value(key).is_none());
        let shown = |value: Option<&Value>| value.map_or("missing".into(), |v| format!("{v:?}"));
        let mut findings = Self::default();
        for (key, _) in a.iter().chain(only_in_b).filter(|(key, _)| wanted(key)) {
            if a.value(key) != b.value(key) {
                let setting =
                    Setting::new(format!("`{key}`"), shown(a.value(key)), shown(b.value(key)));
                findings.add(Weight::Matters, setting);
            }
        }
        Some(findings)
    }

    /// For a part that is understood in one model and not in the other.
    pub(super) fn half_understood<T>(
        name: &str,
        a: &tritpack_ternary::Result<T>,
        b: &tritpack_ternary::Result<T>,
    ) -> Self {
        let state = |part: &tritpack_ternary::Result<T>| match part {
            Ok(_) => "understood".to_owned(),
            Err(error) => format!("not understood ({error})"),
        };
        Self { differences: vec![Setting::new(name, state(a), state(b))], notes: Vec::new() }
    }
}
