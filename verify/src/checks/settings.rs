//! The checks of everything but the weights: the tokenizer alone, and all against the source.

use tritpack_runtime::Tokenizer;
use tritpack_ternary::{Error, Model, Result};

use super::weights::is_damage;
use crate::compare::{self, Findings, Setting};
use crate::{Check, text};

/// The tokenizer can be built, and gives a text back.
pub(crate) fn tokenizer(tokenizer: &Result<Tokenizer>) -> Check {
    let round_trip = |tokenizer: &Tokenizer| tokenizer.decode(&tokenizer.encode(text::BUILT_IN)?);
    match tokenizer.as_ref().map_err(Error::clone).and_then(round_trip) {
        Ok(text) if text.trim_start() == text::BUILT_IN => {
            Check::passed("tokenizer", "a text comes back unchanged from its tokens")
        }
        Ok(text) => {
            Check::failed("tokenizer", format!("a text comes back from its tokens as {text:?}"))
        }
        Err(error) if is_damage(&error) => Check::failed("tokenizer", error),
        Err(error) => Check::skipped("tokenizer", error),
    }
}

/// The checks `hyperparameters`, `vocabulary` and `template`.
pub(crate) fn against(file: &Model, source: &Model) -> Result<[Check; 3]> {
    let tokens = file.vocabulary().map_or(0, |vocabulary| vocabulary.tokens.len());
    let has_template = file.vocabulary().is_ok_and(|vocabulary| !vocabulary.templates.is_empty());
    Ok([
        check("hyperparameters", compare::hyperparameters(file, source)?, "all equal the source's"),
        check(
            "vocabulary",
            compare::vocabularies(file, source),
            &match tokens {
                0 => "all its keys equal the source's".to_owned(),
                tokens => format!("all {tokens} tokens and their rules equal the source's"),
            },
        ),
        check(
            "template",
            compare::templates(file, source),
            if has_template {
                "the chat template equals the source's"
            } else {
                "no chat template differs"
            },
        ),
    ])
}

fn check(name: &'static str, findings: Option<Findings>, detail: &str) -> Check {
    let Some(Findings { differences, notes }) = findings else {
        return Check::skipped(name, "it is understood in neither the file nor the source");
    };
    let differences = differences.iter().map(Setting::in_file_and_source).collect();
    Check::of(name, differences, detail).with_notes(notes.iter().map(Setting::in_file_and_source))
}
