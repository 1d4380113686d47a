//! Chat templates, from each of the places where transformers has kept them.

use std::collections::BTreeMap;
use std::path::Path;

use tritpack_ternary::limits::SETTINGS_BYTES;
use tritpack_ternary::{Result, text};

use crate::json::{Document, Node, is_present};

/// The templates by name, the default first. Newer places win over older ones.
pub(super) fn read(folder: &Path, settings: Node) -> Result<Vec<(String, String)>> {
    let mut templates = BTreeMap::new();
    let json = Document::read(folder, "chat_template.json", SETTINGS_BYTES)?;
    for entry in json.root().at("chat_template").or(settings.at("chat_template")).items() {
        let name = entry.at("name").get_or("default")?;
        templates
            .insert(name.to_owned(), entry.at("template").or(entry).require::<&str>()?.to_owned());
    }
    let extras =
        folder.join("additional_chat_templates").read_dir().into_iter().flatten().flatten();
    let extras = extras.filter_map(|file| {
        Some((file.file_name().to_str()?.strip_suffix(".jinja")?.to_owned(), file.path()))
    });
    for (name, path) in extras.chain([("default".to_owned(), folder.join("chat_template.jinja"))]) {
        if is_present(&path) {
            templates.insert(name, text::read(&path, SETTINGS_BYTES)?);
        }
    }
    let default = templates.remove_entry("default");
    Ok(default.into_iter().chain(templates).collect())
}
