//! From a checkpoint's tokenizer files to a [`Vocabulary`].
//!
//! As in transformers, `tokenizer.json` wins over `tokenizer.model`, and the files beside them add
//! tokens and give them their roles.

mod pieces;
mod pipeline;
mod table;
mod templates;

use std::collections::HashSet;
use std::path::Path;

use tritpack_ternary::limits::{SETTINGS_BYTES, TEXT_BYTES};
use tritpack_ternary::{Error, Result, Segmenter, TokenKind, Vocabulary, Warning};

use crate::json::{Document, Node, is_present};
use table::{Added, Table};

const UNSUPPORTED: &str = "unsupported_tokenizer";

/// What one of the two tokenizer files holds.
struct Core {
    table: Table,
    segmenter: Segmenter,
    /// The tokens that encoding puts before and after a text, if the file settles that.
    wrapping: Option<[Option<u32>; 2]>,
    /// The file's own start, end and unknown tokens.
    defaults: [Option<u32>; 3],
}

/// Reads the tokenizer in `folder`, for an embedding of `rows` rows where that is known.
pub(crate) fn read(
    folder: &Path,
    config: Node,
    rows: Option<usize>,
    warnings: &mut Vec<Warning>,
) -> Result<Vocabulary> {
    let settings = Document::read(folder, "tokenizer_config.json", SETTINGS_BYTES)?;
    let settings = settings.root();
    let Core { mut table, mut segmenter, wrapping, defaults } =
        core(folder, settings, rows, warnings)?;
    for token in Document::read(folder, "added_tokens.json", SETTINGS_BYTES)?.root().members() {
        table.add(&Added {
            id: token.require()?,
            text: token.key,
            special: false,
            strips: [false; 2],
        })?;
    }
    for token in settings.at("added_tokens_decoder").members() {
        let id = token.key.parse().map_err(|_| token.invalid("listed under its id"))?;
        table.add(&Added::read(id, token)?)?;
    }

    let old_roles = Document::read(folder, "special_tokens_map.json", SETTINGS_BYTES)?;
    let named = |key| settings.at(key).or(old_roles.root().at(key));
    let extras = ["additional_special_tokens", "extra_special_tokens"].map(named);
    let roles = ["bos_token", "eos_token", "unk_token", "pad_token"].map(named);
    let ids = table.mark_special(roles.into_iter().chain(extras.into_iter().flat_map(Node::items)));
    let (tokens, mut kinds, strips) = table.finish(warnings);

    // An id outside the vocabulary is a config class's default, which the model cannot produce.
    let listed = |ids: Node| -> Vec<u32> {
        let ids = ids.items().filter_map(|id| id.require::<u32>().ok());
        ids.filter(|&id| (id as usize) < tokens.len()).collect()
    };
    let [first, last] = wrapping.unwrap_or_default();
    let bos = first.or(ids[0]).or(defaults[0]).or(listed(config.at("bos_token_id")).pop());
    let generation = Document::read(folder, "generation_config.json", SETTINGS_BYTES)?;
    let mut stops: Vec<u32> = [last, ids[1].or(defaults[1])].into_iter().flatten().collect();
    stops
        .extend([generation.root(), config].into_iter().flat_map(|c| listed(c.at("eos_token_id"))));
    let mut seen = HashSet::new();
    stops.retain(|&id| seen.insert(id));

    let unknown = ids[2].or(defaults[2]);
    if let Segmenter::Pieces { scores, .. } = &mut segmenter {
        scores.resize(tokens.len(), pieces::ADDED_SCORE);
        if let Some(kind) = unknown.and_then(|id| kinds.get_mut(id as usize)) {
            *kind = TokenKind::Unknown;
        }
    }
    let (add_bos, add_eos) = match wrapping {
        Some(_) => (first.is_some(), last.is_some()),
        None => declared_wrapping(settings, warnings)?,
    };
    let (padding, templates) = (ids[3], templates::read(folder, settings)?);
    Vocabulary {
        tokens,
        kinds,
        segmenter,
        bos,
        stops,
        unknown,
        padding,
        add_bos,
        add_eos,
        strips,
        templates,
    }
    .validate()
}

fn core(
    folder: &Path,
    settings: Node,
    rows: Option<usize>,
    warnings: &mut Vec<Warning>,
) -> Result<Core> {
    let pipeline = Document::read(folder, "tokenizer.json", TEXT_BYTES)?;
    let model = folder.join("tokenizer.model");
    if pipeline.exists() {
        pipeline::read(pipeline.root(), settings, rows, warnings)
    } else if is_present(&model) {
        pieces::read(&model, settings, rows, warnings)
    } else {
        let message = "it holds neither `tokenizer.json` nor `tokenizer.model`";
        let hint = "save the model's tokenizer there with `save_pretrained`";
        Err(Error::refused("missing_tokenizer", message, hint).in_file(folder))
    }
}

/// Whether the settings ask for the start token before a text, and for the end token after it.
fn declared_wrapping(settings: Node, warnings: &mut Vec<Warning>) -> Result<(bool, bool)> {
    let add_bos = settings.at("add_bos_token").get()?;
    if add_bos.is_none() {
        let message = "`tokenizer_config.json` does not set `add_bos_token`, so texts get no start \
                       token, as in transformers 5; set it if the model was trained with one";
        warnings.push(Warning::new("start_token_unstated", message));
    }
    Ok((add_bos.unwrap_or(false), settings.at("add_eos_token").get_or(false)?))
}
