//! The tokens that `tokenizer_config.json` and `special_tokens_map.json` give a role.

use std::collections::BTreeMap;

use tritpack_ternary::{Code, Result, Warning, text};

use super::keys;
use super::table::{Added, Table};
use crate::json::Node;

/// The roles that GGUF has a key for.
pub(super) const KEYED: [&str; 4] = ["bos_token", "eos_token", "unk_token", "pad_token"];
/// The roles that every tokenizer has, in the order in which transformers adds their tokens.
const STANDARD: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];
/// How many missing tokens the warning names.
const SHOWN: usize = 20;

/// The tokens that have a role.
pub(super) struct Roles {
    /// The ids of the start, end, unknown and padding tokens.
    pub(super) keyed: [Option<u32>; 4],
    /// The text of each role's token, which transformers hands to a chat template.
    pub(super) variables: BTreeMap<String, String>,
}

/// Makes added tokens of all that have a role.
///
/// A role is what `map` says, or else `settings`, or else `defaults`. A null takes the role away.
pub(super) fn assign(
    [defaults, settings, map]: [Node; 3],
    table: &mut Table,
    warnings: &mut Vec<Warning>,
) -> Result<Roles> {
    let deciding = |key: &str| {
        [map, settings].into_iter().find(|file| file.value.get(key).is_some()).unwrap_or(defaults)
    };
    let mut named: Vec<Node> = STANDARD.map(|key| deciding(key).at(key)).into();
    let mut custom: BTreeMap<&str, Node> = model_specific(settings, map).collect();
    for role in &mut named {
        *role = custom.remove(role.key).unwrap_or(*role);
    }
    named.retain(|role| role.is_set());
    named.extend(custom.into_values());
    let lists = ["extra_special_tokens", "additional_special_tokens"];
    let lists = lists.into_iter().flat_map(|key| [settings.at(key), map.at(key)]);
    let listed = lists.filter(|list| !list.value.is_object()).flat_map(Node::items);
    let tokens: Vec<Node> = named.iter().copied().chain(listed).collect();
    let texts = tokens.iter().map(|&token| text_of(token)).collect::<Result<Vec<_>>>()?;

    let variables = named.iter().zip(&texts).map(|(role, &text)| (role.key.into(), text.into()));
    let mut roles = Roles { keyed: [None; 4], variables: variables.collect() };
    let mut missing = Vec::new();
    for (place, id) in table.ids_of(&texts).into_iter().enumerate() {
        let (token, text) = (tokens[place], texts[place]);
        // Some configs write an empty text for a role that the model does not have.
        if text.is_empty() {
            continue;
        }
        let is_default = token.file == defaults.file;
        let id = id.unwrap_or_else(|| {
            missing.extend((!is_default).then_some((token, text)));
            table.append(text)
        });
        let added = match token.value.as_str() {
            Some(text) => Added::plain(id, text),
            None => Added::read(id, token, warnings)?,
        };
        let role = KEYED.iter().position(|&key| key == token.key);
        table.add_role(&added, role.is_some() || place >= named.len())?;
        // Engines need no unknown or padding token, so a class's default for those gets no key.
        if let Some(role) = role.filter(|&role| table.has_row(id) && (role < 2 || !is_default)) {
            roles.keyed[role] = Some(id as u32);
        }
    }
    warnings.extend(missing_tokens(&missing));
    Ok(roles)
}

/// The roles that a model has made up, such as `image_token`. Of two with one name, the last wins.
fn model_specific<'a>(
    settings: Node<'a>,
    map: Node<'a>,
) -> impl Iterator<Item = (&'a str, Node<'a>)> {
    let own_keys = |file: Node<'a>| {
        file.members().filter(|setting| keys::is_role(setting) && !STANDARD.contains(&setting.key))
    };
    let roles = own_keys(map)
        .chain(settings.at("model_specific_special_tokens").members())
        .chain(own_keys(settings))
        .chain(settings.at("extra_special_tokens").members())
        .chain(map.at("extra_special_tokens").members());
    roles.map(|role| (role.key, role))
}

/// A token is named by its text, or by an object that has the text as its `content`.
fn text_of(token: Node<'_>) -> Result<&str> {
    let text = token.value.get("content").unwrap_or(token.value);
    text.as_str().ok_or_else(|| token.invalid("the text of a token"))
}

fn missing_tokens(missing: &[(Node, &str)]) -> Option<Warning> {
    let names = missing.iter().take(SHOWN);
    let names =
        names.map(|(role, text)| format!("`{text:.100}` (`{}` in `{}`)", role.key, role.file));
    let message = format!(
        "the vocabulary has no token for {}; as in transformers, each gets the next free id, which \
         the model may never have been trained on",
        text::list(names, "or")
    );
    (!missing.is_empty()).then(|| Warning::new(Code::SpecialTokenMissing, message))
}
