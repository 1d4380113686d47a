//! How a model generates, from `generation_config.json` to keys and back.
//!
//! `general.sampling.*` has five of transformers' settings, and not the one that says whether to
//! sample at all. So a file also keeps all those that choose tokens, as JSON under one key.

use std::path::Path;

use serde_json::{Map, Value, json};
use tritpack_ternary::general::{SAMPLING, Sampling, Type};
use tritpack_ternary::limits::SETTINGS_BYTES;
use tritpack_ternary::{Code, Metadata, Result, Warning};

use crate::json::{Document, Node};

const RECORD: &str = "tritpack.generation_config";

/// The settings that decide which tokens are generated, and how many. Token ids are the
/// vocabulary's, and an unknown setting could hold anything.
#[rustfmt::skip]
const SETTINGS: &[&str] = &[
    "do_sample", "temperature", "top_k", "top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff",
    "eta_cutoff", "repetition_penalty", "encoder_repetition_penalty", "presence_penalty",
    "frequency_penalty", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size",
    "renormalize_logits", "remove_invalid_values", "guidance_scale", "watermarking_config",
    "penalty_alpha", "dola_layers", "num_beams", "num_beam_groups", "diversity_penalty",
    "early_stopping", "length_penalty", "exponential_decay_length_penalty", "num_return_sequences",
    "max_length", "max_new_tokens", "min_length", "min_new_tokens", "max_time", "stop_strings",
    "bad_words_ids", "begin_suppress_tokens", "suppress_tokens", "force_words_ids",
    "forced_bos_token_id", "forced_eos_token_id", "sequence_bias", "token_healing",
];

const ONLY_FOR_SAMPLING: [&str; 4] = ["temperature", "top_k", "top_p", "min_p"];

fn value_of(sampling: &Sampling, settings: Node) -> Option<tritpack_ternary::Value> {
    sampling.holds.number(settings.at(sampling.setting?).value.as_f64()?)
}

fn known(settings: Node) -> Map<String, Value> {
    let known = settings.members().filter(|setting| SETTINGS.contains(&setting.key));
    known.map(|setting| (setting.key.to_owned(), setting.value.clone())).collect()
}

/// The settings that transformers takes from a config that has no `generation_config.json` beside
/// it. No other program reads them there, so those that it does not act on are left out.
fn of_config(config: Node) -> Map<String, Value> {
    let mut settings = known(config);
    if config.at("do_sample").value != true && !config.at("penalty_alpha").is_set() {
        settings.retain(|name, _| !ONLY_FOR_SAMPLING.contains(&name.as_str()));
    }
    settings
}

/// Adds the keys of the checkpoint in `folder`.
pub(super) fn read(folder: &Path, keys: &mut Metadata, warnings: &mut Vec<Warning>) -> Result<()> {
    let generation = Document::read(folder, "generation_config.json", SETTINGS_BYTES)?;
    let mut record = match generation.exists() {
        true => known(generation.root()),
        false => of_config(Document::read(folder, "config.json", SETTINGS_BYTES)?.root()),
    };
    for sampling in SAMPLING {
        let setting = sampling.setting.map(|name| generation.root().at(name));
        let Some(setting) = setting.filter(|setting| setting.is_set()) else { continue };
        if let Some(value) = value_of(sampling, generation.root()) {
            keys.set(sampling.key, value);
        } else {
            let cause = setting.invalid(&sampling.holds.expected());
            warnings.push(Warning::new(Code::SettingIgnored, format!("{cause}; it is left out")));
            record.remove(setting.key);
        }
    }
    if !record.is_empty() {
        keys.set_text(RECORD, Value::Object(record).to_string());
    }
    Ok(())
}

/// The settings of a model with these keys: those that it came with, under the `general.sampling.*`
/// keys that say otherwise because they were set later or by another program.
pub fn settings(keys: &Metadata, decimal: fn(f32) -> f64) -> Result<Value> {
    let record = Document::parse(RECORD, keys.get(RECORD)?.unwrap_or("{}"));
    let record = record.map_err(|error| error.at(format_args!("`{RECORD}`")))?;
    let mut settings = known(record.root());
    let mut asks_to_sample = false;
    for sampling in SAMPLING {
        let (Some(name), Some(value)) = (sampling.setting, keys.value(sampling.key)) else {
            continue;
        };
        if value_of(sampling, record.root()).as_ref() == Some(value) {
            continue;
        }
        let number = match sampling.holds {
            // llama.cpp turns top-k off with any number below one, and transformers with zero.
            Type::Integer(_) => value.as_integer().map(|whole| json!(whole.max(0) as u64)),
            _ => value.as_float().map(|real| json!(decimal(real as f32))),
        };
        settings.extend(number.map(|number| (name.to_owned(), number)));
        asks_to_sample |= name != "repetition_penalty";
    }
    if asks_to_sample {
        // llama.cpp is greedy at a temperature of zero or less, which transformers refuses.
        let is_greedy =
            settings.get("temperature").and_then(Value::as_f64).is_some_and(|t| t <= 0.0);
        if is_greedy {
            settings.retain(|name, _| !ONLY_FOR_SAMPLING.contains(&name.as_str()));
        }
        settings.insert("do_sample".to_owned(), json!(!is_greedy));
    }
    Ok(settings.into())
}
