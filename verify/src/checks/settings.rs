//! The checks of everything but the weights: the tokenizer alone, and all against the source.

use tritpack_ternary::text::list;
use tritpack_ternary::{Change, Error, Model, Result};
use tritpack_text::Tokenizer;

use super::weights::is_damage;
use crate::compare::{self, Findings, Setting};
use crate::{Check, text};

/// The tokenizer can be built, and gives a text back.
pub(crate) fn tokenizer(tokenizer: &Result<Tokenizer>) -> Check {
    let round_trip =
        |tokenizer: &Tokenizer| Ok(tokenizer.decode(&tokenizer.encode(text::BUILT_IN)?));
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

/// The checks `hyperparameters`, `vocabulary` and `template`. A value that `--set` gave a key is
/// expected in place of the source's, and noted. Both must give the same tokens for `text`.
pub(crate) fn against(file: &Model, source: &Model, text: &str) -> Result<[Check; 3]> {
    let expected = tritpack_packer::with_requested_keys(source, file);
    let requests = file.provenance.requests_since(&source.provenance).into_iter();
    let keys = requests.filter_map(|change| match change {
        Change::Set { key, .. } => Some(key),
        _ => None,
    });
    let (templates, others): (Vec<String>, Vec<String>) =
        keys.partition(|key| key.starts_with(compare::TEMPLATE_KEYS));

    let same_tokens = match file.vocabulary() {
        Ok(words) => {
            format!("all {} tokens and their rules equal the source's", words.tokens.len())
        }
        Err(_) => "all its keys equal the source's".to_owned(),
    };
    let same_template = match file.vocabulary().is_ok_and(|words| !words.templates.is_empty()) {
        true => "the chat template equals the source's",
        false => "no chat template differs",
    };
    let mut vocabularies = compare::vocabularies(file, &expected);
    if let Some(findings) = vocabularies.as_mut().filter(|found| found.differences.is_empty())
        && !findings.notes.is_empty()
    {
        findings.differences.extend(first_other_token(file, &expected, text));
    }
    Ok([
        hyperparameters(file, source)?,
        check("vocabulary", vocabularies, &but_for(&others, &same_tokens)),
        check("template", compare::templates(file, &expected), &but_for(&templates, same_template)),
    ])
}

pub(crate) fn hyperparameters(file: &Model, source: &Model) -> Result<Check> {
    Ok(check("hyperparameters", compare::hyperparameters(file, source)?, "all equal the source's"))
}

/// A rule that a file's writer could not record is only a note, until it shows in the text.
fn first_other_token(file: &Model, source: &Model, text: &str) -> Option<Setting> {
    let encode = |model| Tokenizer::new(model).and_then(|own| own.encode(text)).ok();
    let (a, b) = rayon::join(|| encode(file), || encode(source));
    let (a, b) = a.zip(b)?;
    let place = (0..a.len().max(b.len())).find(|&place| a.get(place) != b.get(place))?;
    let [a, b] = [a, b].map(|tokens| tokens.get(place).map_or("missing".into(), u32::to_string));
    Some(Setting::new(format!("token {place} of the text"), a, b))
}

/// `detail`, with the `keys` that were set on request.
fn but_for(keys: &[String], detail: &str) -> String {
    let names = list(keys.iter().map(|key| format!("`{key:.100}`")), "and");
    if keys.is_empty() {
        detail.to_owned()
    } else {
        format!("as the source's, but for {names}, set on request")
    }
}

fn check(name: &'static str, findings: Option<Findings>, detail: &str) -> Check {
    let Some(Findings { differences, notes }) = findings else {
        return Check::skipped(name, "it is understood in neither the file nor the source");
    };
    let differences = differences.iter().map(Setting::in_file_and_source).collect();
    Check::of(name, differences, detail).with_notes(notes.iter().map(Setting::in_file_and_source))
}
