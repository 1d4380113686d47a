//! Finds a model in the cache alone, and does not take a part of it for the whole.

use std::collections::BTreeSet;
use std::path::PathBuf;

use tritpack_ternary::{Code, Error, Result, text};

use super::cache::Cache;
use super::selection::Snapshot;
use crate::Needed;
use crate::files::has_gguf_name;

/// Every checkpoint with a tokenizer has this file, so a cache without it is incomplete.
const EXPECTED: &str = "tokenizer_config.json";
/// Files that change a model where they exist, and that many checkpoints do without.
const OPTIONAL: [&str; 5] = [
    "added_tokens.json",
    "chat_template.jinja",
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
];

fn not_cached(what: &str) -> Error {
    let hint =
        "run the command once with the Hub in reach and HF_HUB_OFFLINE unset, or check HF_HOME";
    Error::refused(Code::NotCached, format!("{what} is not in the cache"), hint)
}

/// The place of the model at `path` in the cached revision.
pub(super) fn find(cache: &Cache, path: &str, needed: Needed) -> Result<PathBuf> {
    let commit = cache.commit().ok_or_else(|| not_cached("it"))?;
    let folder = cache.snapshot(&commit);
    let require = |file: &str| match folder.join(file).exists() {
        true => Ok(()),
        false => Err(not_cached(&format!("`{file}`"))),
    };
    let snapshot = |files| Snapshot { folder: folder.clone(), files, fetch: require };
    if let Some(files) = cache.listing(&commit) {
        return snapshot(files).gather(path, needed);
    }

    // Without a listing, whatever seems wrong with the repository may be a gap in the cache.
    let present = cache.present(&commit);
    let place = snapshot(present.clone()).gather(path, needed).map_err(|_| not_cached("it"))?;
    if place.is_file() && has_gguf_name(&place.to_string_lossy()) {
        return Ok(place);
    }
    let known: BTreeSet<PathBuf> =
        present.union(&cache.absent(&commit)).map(|file| folder.join(file)).collect();
    let checkpoint = if place.is_dir() { &place } else { place.parent().unwrap_or(&folder) };
    let is_unknown = |file: &&str| !known.contains(&checkpoint.join(file));
    if is_unknown(&EXPECTED) {
        return Err(not_cached(&format!("`{EXPECTED}`")));
    }
    let unknown: Vec<_> = OPTIONAL.into_iter().filter(is_unknown).collect();
    if !unknown.is_empty() {
        let files = text::list(unknown.iter().map(|file| format!("`{file}`")), "or");
        let message = format!("the cache does not say whether the repository has {files}");
        let hint = format!(
            "run the command once with the Hub in reach, or, if the cached model is whole, name \
             `{}` itself",
            place.display()
        );
        return Err(Error::refused(Code::NotCached, message, hint));
    }
    Ok(place)
}
