//! The special tokens that a chat template reads as variables.
//!
//! transformers hands a template the token of every role, and leaves the other roles undefined.
//! GGUF engines hand it `bos_token` and `eos_token`, always, and nothing else. Where that would
//! give another prompt, a line in front of the template sets the variable.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::json;
use tritpack_ternary::Vocabulary;

/// A name that no engine defines. Jinja has no literal for the undefined value.
const UNDEFINED: &str = "undefined";

/// Makes the templates of `vocabulary` see the tokens of `roles` in every engine.
pub(super) fn define(vocabulary: &mut Vocabulary, roles: &BTreeMap<String, String>) {
    let text = |id: Option<u32>| vocabulary.tokens.get(id? as usize);
    let mut values: BTreeMap<&str, String> =
        roles.iter().map(|(name, token)| (name.as_str(), json!(token).to_string())).collect();
    let eos = vocabulary.stops.first().copied();
    // llama.cpp takes a default id for either of these if the file has none.
    for (name, id) in [("bos_token", vocabulary.bos), ("eos_token", eos)] {
        match roles.get(name).map(String::as_str) {
            None => values.insert(name, UNDEFINED.into()),
            token if token == text(id) => values.remove(name),
            _ => None,
        };
    }
    // tritpack itself also hands a template these two.
    for (name, id) in [("unk_token", vocabulary.unknown), ("pad_token", vocabulary.padding)] {
        if id.is_some() {
            values.entry(name).or_insert(UNDEFINED.into());
        }
    }
    for (_, template) in &mut vocabulary.templates {
        // The line break after a tag is not rendered.
        let line = |name| Some(format!("{{% set {name} = {} %}}\n", values.get(name)?));
        let lines: String = names_to_define(template).into_iter().filter_map(line).collect();
        template.insert_str(0, &lines);
    }
}

/// The words of `template` that may be variables, less those that its first lines set already.
pub(super) fn names_to_define(template: &str) -> BTreeSet<&str> {
    let words = template.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    let mut names: BTreeSet<&str> =
        words.filter(|word| word.starts_with(|c: char| !c.is_ascii_digit())).collect();
    for line in template.lines() {
        match line.strip_prefix("{% set ").and_then(|rest| rest.split_once(" = ")) {
            Some((name, value)) if value.starts_with('"') || value.starts_with(UNDEFINED) => {
                names.remove(name)
            }
            _ => break,
        };
    }
    names
}
