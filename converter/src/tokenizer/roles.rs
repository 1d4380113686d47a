//! The tokens that `tokenizer_config.json` and `special_tokens_map.json` give a role.

use std::path::Path;

use tritpack_ternary::limits::SETTINGS_BYTES;
use tritpack_ternary::{Code, Result, Warning, text};

use super::table::{Added, Table};
use super::{generation, keys};
use crate::json::{Document, Node};

/// The roles that GGUF has a key for.
pub(super) const KEYED: [&str; 4] = ["bos_token", "eos_token", "unk_token", "pad_token"];
/// Lists of tokens that are special without a role. The last two may also be objects.
const UNNAMED: [&str; 3] =
    ["additional_special_tokens", "extra_special_tokens", "model_specific_special_tokens"];
/// How many missing tokens the warning names.
const SHOWN: usize = 20;

/// Makes added tokens of all that have a role, and returns the ids of the start, end, unknown and
/// padding tokens. Each is that of `defaults` if no file names one.
pub(super) fn assign(
    folder: &Path,
    settings: Node,
    defaults: [Option<u32>; 4],
    table: &mut Table,
    warnings: &mut Vec<Warning>,
) -> Result<[Option<u32>; 4]> {
    let map = Document::read(folder, "special_tokens_map.json", SETTINGS_BYTES)?;
    let map = map.root();
    keys::review_beside_roles(&keys::ROLES, map, warnings)?;
    // The older file wins in transformers, unless the newer one lists the added tokens.
    let files = if settings.at("added_tokens_decoder").is_set() {
        [settings, map]
    } else {
        [map, settings]
    };
    let named = |key| files[0].at(key).or(files[1].at(key));

    // Listed tokens and those with a key are control tokens. The rest only become added tokens.
    let mut controls: Vec<Node> = KEYED.map(named).into_iter().filter(|n| n.is_set()).collect();
    let mut others: Vec<Node> = files.into_iter().flat_map(Node::members).collect();
    others.retain(|setting| keys::is_role(setting) && !KEYED.contains(&setting.key));
    for key in UNNAMED {
        let list = settings.at(key).or(map.at(key));
        if list.value.is_object() {
            others.extend(list.members());
        } else {
            controls.extend(list.items());
        }
    }

    let texts = controls.iter().chain(&others).map(|&token| text_of(token));
    let ids = table.ids_of(&texts.collect::<Result<Vec<_>>>()?);
    let mut keyed = defaults;
    let mut missing = Vec::new();
    for (place, (&token, id)) in controls.iter().chain(&others).zip(ids).enumerate() {
        let Some(id) = id else {
            // Some configs write an empty text for a role that the model does not have.
            missing.extend((!text_of(token)?.is_empty()).then_some(token));
            continue;
        };
        let added = match token.value.as_str() {
            Some(text) => Added::plain(id as usize, text),
            None => Added::read(id as usize, token, warnings)?,
        };
        table.add_role(&added, place < controls.len());
        if let Some(role) = KEYED.iter().position(|&key| key == token.key) {
            keyed[role] = Some(id);
        }
    }
    let (stops, missing): (Vec<_>, Vec<_>) = missing.into_iter().partition(|t| t.key == KEYED[1]);
    warnings.extend(generation::lost_stops(&stops, "it is no token of the vocabulary"));
    warnings.extend(missing_tokens(&missing, table)?);
    Ok(keyed)
}

/// A token is named by its text, or by an object that has the text as its `content`.
fn text_of(token: Node<'_>) -> Result<&str> {
    let text = token.value.get("content").unwrap_or(token.value);
    text.as_str().ok_or_else(|| token.invalid("the text of a token"))
}

/// transformers would give each of these a new id, whose row was never trained.
fn missing_tokens(missing: &[Node], table: &Table) -> Result<Option<Warning>> {
    let mut names = Vec::new();
    for &token in missing {
        let text = text_of(token)?;
        if names.len() < SHOWN && !table.lacks_row_for(text) {
            names.push(format!("`{text:.100}` (`{}` in `{}`)", token.key, token.file));
        }
    }
    let message = format!("the vocabulary has no token for {}", text::list(&names, "or"));
    Ok((!names.is_empty()).then(|| Warning::new(Code::SpecialTokenMissing, message)))
}
