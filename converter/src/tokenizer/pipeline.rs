//! `tokenizer.json`, recognised by the structure of its pipeline.
//!
//! llama.cpp's converter looks up a hash of some encoded text, and so fails on any new vocabulary.
//! The steps themselves say what the tokenizer does.

use std::collections::HashMap;

use tritpack_ternary::{Result, SPLITS, Segmenter, Split, Step, TokenKind, Warning, limits};

use super::table::{Added, Table};
use super::{Core, UNSUPPORTED, pieces};
use crate::json::Node;

pub(super) fn read(
    file: Node,
    settings: Node,
    rows: Option<usize>,
    warnings: &mut Vec<Warning>,
) -> Result<Core> {
    let model = file.at("model");
    if model.at("type").get_or("BPE")? != "BPE" {
        return Err(model.at("type").unsupported(UNSUPPORTED));
    }
    for affix in ["continuing_subword_prefix", "end_of_word_suffix"].map(|key| model.at(key)) {
        if !affix.get_or("")?.is_empty() {
            return Err(affix.unsupported(UNSUPPORTED));
        }
    }
    let vocabulary = model.at("vocab");
    if vocabulary.members().next().is_none() {
        return Err(vocabulary.invalid("the id of each token"));
    }
    let is_pieces = model.at("byte_fallback").get_or(false)?
        && !stages(file.at("pre_tokenizer")).iter().any(|stage| kind(*stage) == "ByteLevel");
    let mut table = Table::new(rows);
    for token in vocabulary.members() {
        let is_byte = is_pieces && pieces::is_byte(token.key);
        table.set(
            token.require()?,
            token.key,
            if is_byte { TokenKind::Byte } else { TokenKind::Normal },
        )?;
    }
    for token in file.at("added_tokens").items() {
        table.add(&Added::read(token.at("id").require()?, token)?)?;
    }
    let segmenter = if is_pieces {
        scored_pieces(file, settings, warnings)?
    } else {
        byte_pairs(file, warnings)?
    };
    let unknown = model.at("unk_token").get::<&str>()?.map(|text| vocabulary.at(text).get());
    let defaults = [None, None, unknown.transpose()?.flatten()];
    Ok(Core { table, segmenter, wrapping: Some(wrapping(file.at("post_processor"))?), defaults })
}

fn kind(stage: Node<'_>) -> &str {
    stage.value["type"].as_str().unwrap_or_default()
}

/// The stages of a normalizer, pre-tokenizer or post-processor, with sequences laid flat.
fn stages(stage: Node) -> Vec<Node> {
    if kind(stage) != "Sequence" {
        return Vec::from_iter(stage.is_set().then_some(stage));
    }
    let list = stage.at("normalizers").or(stage.at("pretokenizers")).or(stage.at("processors"));
    list.items().flat_map(stages).collect()
}

/// The two sides of each merge, in rank order. Old files join them with a space.
fn merges(model: Node<'_>) -> impl Iterator<Item = Result<(&str, &str)>> {
    model.at("merges").items().map(|merge| {
        let pair = match merge.value.as_array().map(Vec::as_slice) {
            Some([left, right]) => left.as_str().zip(right.as_str()),
            _ => merge.value.as_str().and_then(|joined| joined.split_once(' ')),
        };
        pair.ok_or_else(|| merge.invalid("a pair of tokens"))
    })
}

fn byte_pairs(file: Node, warnings: &mut Vec<Warning>) -> Result<Segmenter> {
    let normalizers = stages(file.at("normalizer"));
    if let Some(other) = normalizers.iter().find(|stage| kind(**stage) != "NFC") {
        return Err(other.unsupported(UNSUPPORTED));
    }
    let cutter = file.at("pre_tokenizer");
    let steps: Option<Vec<Step>> = stages(cutter).into_iter().map(step).collect();
    let split = SPLITS.iter().find(|split| Some(split.steps) == steps.as_deref());
    let split = split.ok_or_else(|| cutter.unsupported(UNSUPPORTED))?;
    warnings.extend(engine_difference(split));
    let merges =
        merges(file.at("model")).map(|pair| pair.map(|(left, right)| [left, right].join(" ")));
    Ok(Segmenter::BytePairs {
        split,
        merges: merges.collect::<Result<_>>()?,
        ignore_merges: file.at("model").at("ignore_merges").get_or(false)?,
        nfc: !normalizers.is_empty(),
    })
}

fn step(stage: Node<'_>) -> Option<Step<'_>> {
    let flag = |key, default| stage.at(key).get_or(default).ok();
    match (kind(stage), stage.value["behavior"].as_str()) {
        ("Split", Some("Isolated")) if !flag("invert", false)? => {
            stage.value["pattern"]["Regex"].as_str().map(Step::Pattern)
        }
        ("Punctuation", Some("Contiguous")) => Some(Step::Punctuation),
        ("Digits", _) => Some(Step::Digits { individual: flag("individual_digits", false)? }),
        ("ByteLevel", _) if !flag("add_prefix_space", true)? => {
            Some(Step::ByteLevel { pattern: flag("use_regex", true)? })
        }
        _ => None,
    }
}

/// Says so if the name that engines will be given means another split to them.
fn engine_difference(split: &Split) -> Option<Warning> {
    let name = split.engine_names[0];
    let meant = SPLITS.iter().find(|other| other.engine_names.contains(&name))?;
    (meant != split).then(|| {
        let message = format!(
            "other engines lack the `{}` pre-tokenizer and will use the nearest, `{name}`, so a \
             few texts may get other tokens there",
            split.name
        );
        Warning::new("tokenizer_approximated", message)
    })
}

/// A SentencePiece model that was saved as merges. A token scores by its earliest merge.
fn scored_pieces(file: Node, settings: Node, warnings: &mut Vec<Warning>) -> Result<Segmenter> {
    let [space_prefix, prefix_after_added] = match settings.at("tokenizer_class").get_or("")? {
        // transformers builds this class's pipeline from its settings, whatever the file says.
        "LlamaTokenizer" | "LlamaTokenizerFast" => pieces::prefixes(settings, prefixes(file)?[0])?,
        _ => prefixes(file)?,
    };
    let ids = file.at("model").at("vocab").members().map(|token| Ok((token.key, token.require()?)));
    let ids: HashMap<&str, usize> = ids.collect::<Result<_>>()?;
    let count = limits::TOKENS.check(ids.values().max().map_or(0, |&id| id as u64 + 1))?;
    let (mut scores, mut merge_count) = (vec![0.0; count], 0);
    for pair in merges(file.at("model")) {
        let (left, right) = pair?;
        merge_count += 1;
        if let Some(&id) = ids.get([left, right].concat().as_str())
            && scores[id] == 0.0
        {
            scores[id] = -(merge_count as f32);
        }
    }
    // Scores join any two tokens that make a third, where merges join only the pairs they list.
    let short = ids.keys().filter(|token| token.len() <= 64);
    let cuts =
        short.flat_map(|token| token.char_indices().skip(1).map(|(at, _)| token.split_at(at)));
    if cuts.filter(|(l, r)| ids.contains_key(l) && ids.contains_key(r)).count() > merge_count {
        let message = "GGUF has scores in place of this tokenizer's merges, so a few texts may \
                       get other tokens";
        warnings.push(Warning::new("tokenizer_approximated", message));
    }
    Ok(Segmenter::Pieces { scores, space_prefix, prefix_after_added })
}

/// Whether the pipeline puts a space before the text, and after each added token.
fn prefixes(file: Node) -> Result<[bool; 2]> {
    let mut prefixes = [false; 2];
    for stage in [stages(file.at("normalizer")), stages(file.at("pre_tokenizer"))].concat() {
        let (value, mark) = (stage.value, "\u{2581}");
        match kind(stage) {
            "Prepend" if value["prepend"] == mark => prefixes = [true; 2],
            "Replace" if value["pattern"]["String"] == " " && value["content"] == mark => {}
            "Metaspace" if value["replacement"] == mark && value["split"] == false => {
                let scheme = stage.at("prepend_scheme").get_or("always")?;
                prefixes = [scheme != "never", scheme == "always"];
            }
            _ => return Err(stage.unsupported(UNSUPPORTED)),
        }
    }
    Ok(prefixes)
}

/// The token that the post-processor puts before a text, and the one after it.
fn wrapping(processor: Node) -> Result<[Option<u32>; 2]> {
    let mut wrapping = [None; 2];
    for stage in stages(processor).into_iter().filter(|stage| kind(*stage) != "ByteLevel") {
        if kind(stage) != "TemplateProcessing" {
            return Err(stage.unsupported(UNSUPPORTED));
        }
        let mut side = 0;
        for piece in stage.at("single").items() {
            let Some(name) = piece.at("SpecialToken").at("id").get::<&str>()? else {
                side = 1;
                continue;
            };
            for id in stage.at("special_tokens").at(name).at("ids").items() {
                if wrapping[side].replace(id.require()?).is_some() {
                    return Err(stage.at("single").unsupported(UNSUPPORTED));
                }
            }
        }
    }
    Ok(wrapping)
}
