//! Chat templates, from each of the places where transformers has kept them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use tritpack_ternary::limits::SETTINGS_BYTES;
use tritpack_ternary::{Code, Error, Result, Warning, text};

use super::keys;
use crate::json::{Document, Node, is_present};

const DEFAULT: &str = "default";

/// The templates by name, the default first.
///
/// As in transformers, the `.jinja` files together replace all that `tokenizer_config.json` has.
/// Only processors read `chat_template.json`, so it counts if nothing else has a template.
pub(super) fn read(
    folder: &Path,
    settings: Node,
    warnings: &mut Vec<Warning>,
) -> Result<Vec<(String, String)>> {
    let json = Document::read(folder, "chat_template.json", SETTINGS_BYTES)?;
    keys::TEMPLATE_FILE.review(json.root(), warnings)?;
    let in_json = json.root().at("chat_template");
    if json.exists() && !in_json.is_set() {
        let message = "`chat_template.json` has no `chat_template`, and is passed over";
        warnings.push(Warning::new(Code::SettingIgnored, message));
    }
    let in_settings = settings.at("chat_template");
    let older = listed(in_settings.or(in_json))?;

    let mut templates = BTreeMap::new();
    let mut files = vec![(DEFAULT.to_owned(), folder.join("chat_template.jinja"))];
    files.extend(named_files(&folder.join("additional_chat_templates"))?);
    for (name, path) in files.into_iter().filter(|(_, path)| is_present(path)) {
        let template = text::read(&path, SETTINGS_BYTES)?;
        text::refuse_placeholder(template.as_bytes()).map_err(|e| e.in_file(&path))?;
        if template.trim().is_empty() {
            let message = format!("`{}` is empty, and so is the template", path.display());
            warnings.push(Warning::new(Code::InvalidChatTemplate, message));
        }
        templates.insert(name, template);
    }
    if templates.is_empty() {
        templates = older;
    } else if let Some(name) = older.keys().find(|name| !templates.contains_key(*name)) {
        let message = format!(
            "the chat template `{name:.100}` in `{}` is passed over, as in transformers, since the \
             folder has `.jinja` templates",
            in_settings.or(in_json).file
        );
        warnings.push(Warning::new(Code::SettingIgnored, message));
    }
    let default = templates.remove_entry(DEFAULT);
    Ok(default.into_iter().chain(templates).collect())
}

/// A setting is one template, a list of names with templates, or an object of templates by name.
fn listed(setting: Node) -> Result<BTreeMap<String, String>> {
    let owned = |name: &str, text: Node| Ok((name.to_owned(), text.require::<&str>()?.to_owned()));
    if setting.value.is_object() && !setting.at("template").is_set() {
        return setting.members().map(|entry| owned(entry.key, entry)).collect();
    }
    let entries = setting.items().map(|entry| {
        let template = if entry.value.is_object() { entry.at("template") } else { entry };
        owned(entry.at("name").get_or(DEFAULT)?, template)
    });
    entries.collect()
}

/// The `.jinja` files in `folder`, with their names.
fn named_files(folder: &Path) -> Result<Vec<(String, PathBuf)>> {
    let mut files = Vec::new();
    if !is_present(folder) {
        return Ok(files);
    }
    let unreadable = |cause| Error::io("list", folder, &cause);
    for entry in folder.read_dir().map_err(unreadable)? {
        let entry = entry.map_err(unreadable)?;
        if let Some(name) = entry.file_name().to_string_lossy().strip_suffix(".jinja") {
            files.push((name.to_owned(), entry.path()));
        }
    }
    Ok(files)
}
