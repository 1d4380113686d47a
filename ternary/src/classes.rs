//! The class of every key in a file of settings.
//!
//! A list of bad keys fails open: the next new key gives a silently wrong model. So each kind of
//! file has one table of all the keys that are known, and any other key is reported by name.

use crate::{Code, Error, Result, Warning};

/// What becomes of a key.
#[derive(Clone, Copy)]
pub enum Class {
    /// It is read, and carried into the output and into decoding.
    Honoured,
    /// It cannot change the model, for the reason given.
    Harmless(&'static str),
    /// It changes the model in a way that is not supported, unless it has its neutral value.
    RefusedUnless(Neutral),
    /// The programs that we follow pass over it, but its author may not have meant them to. It is
    /// warned of like a key that was never seen, unless it has its neutral value.
    DoubtfulUnless(Neutral),
}

/// The value at which a setting does nothing.
#[derive(Clone, Copy)]
pub enum Neutral {
    /// Whatever Python takes for false: `false`, zero, or an empty string, list or object.
    Off,
    /// `true`.
    On,
    /// This number.
    Number(f64),
    /// This text.
    Text(&'static str),
}

/// As much of a value as its class depends on.
#[derive(Clone, Copy, PartialEq)]
pub enum Plain<'a> {
    /// True or false.
    Flag(bool),
    /// A number of any type.
    Number(f64),
    /// A string.
    Text(&'a str),
    /// A list or an object with so many members.
    Collection(usize),
}

impl Neutral {
    fn is(self, value: Plain) -> bool {
        use Plain::{Collection, Flag, Number, Text};
        match self {
            Self::Off => [Flag(false), Number(0.0), Text(""), Collection(0)].contains(&value),
            Self::On => value == Flag(true),
            Self::Number(number) => value == Number(number),
            Self::Text(text) => value == Text(text),
        }
    }
}

/// Some settings of a file, in whatever format.
pub trait Section {
    /// Where they are, in words that follow "in".
    fn place(&self) -> String;
    /// Each key with its value.
    fn settings(&self) -> impl Iterator<Item = (&str, Plain<'_>)>;
    /// The error that says that the value of `key` is not supported.
    fn refusal(&self, key: &str, code: Code) -> Error;
}

/// The known keys of one kind of section.
pub struct KeyTable {
    /// The code of the error for a refused key.
    pub refusal: Code,
    /// Keys with their class. The first row that has a key decides. A key that ends in a full
    /// stop stands for all that start with it.
    pub rows: &'static [(Class, &'static [&'static str])],
}

impl KeyTable {
    /// The class of `key`, if it is known.
    pub fn class_of(&self, key: &str) -> Option<Class> {
        let covers =
            |known: &&str| *known == key || (known.ends_with('.') && key.starts_with(known));
        self.rows.iter().find(|(_, keys)| keys.iter().any(covers)).map(|&(class, _)| class)
    }

    /// Refuses the first key of `section` that is not supported, and warns of those never seen.
    pub fn review(&self, section: impl Section, warnings: &mut Vec<Warning>) -> Result<()> {
        self.review_all_but(section, |_| false, warnings)
    }

    /// As [`Self::review`], but passes over the keys that the caller has dealt with itself.
    pub fn review_all_but(
        &self,
        section: impl Section,
        is_dealt_with: impl Fn(&str) -> bool,
        warnings: &mut Vec<Warning>,
    ) -> Result<()> {
        let unknown = self.unknown_keys(&section, is_dealt_with)?;
        warnings.extend(Warning::unknown_settings(&unknown, section.place()));
        Ok(())
    }

    /// Refuses the first key of `section` that is not supported, and returns those never seen.
    pub fn unknown_keys<'a>(
        &self,
        section: &'a impl Section,
        is_dealt_with: impl Fn(&str) -> bool,
    ) -> Result<Vec<&'a str>> {
        let mut unknown = Vec::new();
        for (key, value) in section.settings().filter(|(key, _)| !is_dealt_with(key)) {
            match self.class_of(key) {
                Some(Class::RefusedUnless(neutral)) if !neutral.is(value) => {
                    return Err(section.refusal(key, self.refusal));
                }
                Some(Class::DoubtfulUnless(neutral)) if !neutral.is(value) => unknown.push(key),
                Some(_) => {}
                None => unknown.push(key),
            }
        }
        Ok(unknown)
    }
}
