//! Where generation stops, and what else `generation_config.json` asks of it.

use std::collections::HashSet;
use std::path::Path;

use serde_json::json;
use tritpack_ternary::limits::SETTINGS_BYTES;
use tritpack_ternary::{Code, Result, Texts, Warning, text};

use super::keys;
use crate::json::{Document, Node};

/// How many lost stops one warning names.
const SHOWN: usize = 20;

/// The tokenizer's `own` stop tokens, then those of `generation_config.json` and `config.json`.
pub(super) fn stops(
    folder: &Path,
    config: Node,
    own: impl Iterator<Item = u32>,
    tokens: &Texts,
    warnings: &mut Vec<Warning>,
) -> Result<Vec<u32>> {
    let generation = Document::read(folder, "generation_config.json", SETTINGS_BYTES)?;
    let generation = generation.root();
    keys::GENERATION.review(generation, warnings)?;
    warnings.extend(rules_left_out(generation));

    let mut stops: Vec<u32> = own.collect();
    for ids in [generation, config].map(|file| file.at("eos_token_id")) {
        let mut lost = Vec::new();
        for item in ids.items() {
            match token_id(item, tokens) {
                Some(id) => stops.push(id),
                None => lost.push(item),
            }
        }
        let reason = format!("the vocabulary has only the ids below {}", tokens.len());
        warnings.extend(lost_stops(&lost, &reason));
    }
    let mut seen = HashSet::new();
    stops.retain(|&id| seen.insert(id));

    let stop_texts: HashSet<&str> =
        stops.iter().filter_map(|&id| tokens.get(id as usize)).collect();
    let is_stop = |string: &Node| string.value.as_str().is_some_and(|s| stop_texts.contains(s));
    let strings = generation.at("stop_strings").items();
    let lost: Vec<Node> = strings.filter(|string| !is_stop(string)).collect();
    let reason = "GGUF holds stop tokens, not strings; if it is one token, list its id under \
                  `eos_token_id`";
    warnings.extend(lost_stops(&lost, reason));
    Ok(stops)
}

/// The value as the id of one of `tokens`, if it is that.
pub(super) fn token_id(value: Node, tokens: &Texts) -> Option<u32> {
    value.require::<u32>().ok().filter(|&id| (id as usize) < tokens.len())
}

/// Names values of one setting at which generation should stop and will not.
pub(super) fn lost_stops(lost: &[Node], reason: &str) -> Option<Warning> {
    let Node { key, file, .. } = lost.first()?;
    let shown = lost.iter().take(SHOWN).map(|stop| format!("{:.100}", stop.value.to_string()));
    let more = (lost.len() > SHOWN).then(|| format!("{} more", lost.len() - SHOWN));
    let stops = text::list(shown.chain(more), "and");
    let message = format!("generation will not stop at {stops} (`{key}` in `{file}`): {reason}");
    Some(Warning::new(Code::StopTokenLost, message))
}

fn rules_left_out(generation: Node) -> Option<Warning> {
    let neutral = [json!(false), json!([]), json!({})];
    let rules = keys::TOKEN_RULES.iter().map(|key| generation.at(key));
    let rules = rules.filter(|rule| rule.is_set() && !neutral.contains(rule.value));
    let names = text::list(rules.map(|rule| format!("`{}`", rule.key)), "and");
    let message = format!(
        "`{}` forbids or forces tokens with {names}, which only an export keeps: no engine \
         applies that to a GGUF",
        generation.file
    );
    (!names.is_empty()).then(|| Warning::new(Code::SettingIgnored, message))
}
