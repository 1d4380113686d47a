//! Downloads from the Hugging Face Hub, into the cache that its other clients use.

mod client;
mod selection;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use tritpack_ternary::{Error, ErrorKind, Progress, Result};

use crate::address::Address;
use client::Client;
use selection::Snapshot;

/// The place of `address` in the cache, with everything there that reading it takes.
pub(crate) fn download(address: &Address, progress: &Progress) -> Result<PathBuf> {
    let Address { owner, name, .. } = address;
    let cache = hf_hub::resolve_cache_dir().join(format!("models--{owner}--{name}"));
    let outcome = if is_offline() {
        cached(address, &cache).ok_or_else(|| {
            let message = "it is not in the cache, and HF_HUB_OFFLINE is set";
            Error::refused("not_cached", message, "unset HF_HUB_OFFLINE, or check HF_HOME")
        })
    } else {
        // Like the Hub's own client, we make do with the cache when the Hub cannot be reached.
        fetch(address, &cache, progress).or_else(|error| match error.code() {
            client::UNREACHABLE => cached(address, &cache).ok_or(error),
            _ => Err(error),
        })
    };
    outcome.map_err(|error| match error.kind() {
        ErrorKind::Interrupted => error,
        _ => error.at(format_args!("`hf:{owner}/{name}`")),
    })
}

fn is_offline() -> bool {
    let value = std::env::var("HF_HUB_OFFLINE").unwrap_or_default();
    ["1", "on", "yes", "true"].iter().any(|yes| value.eq_ignore_ascii_case(yes))
}

fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && revision.bytes().all(|digit| digit.is_ascii_hexdigit())
}

fn fetch(address: &Address, cache: &Path, progress: &Progress) -> Result<PathBuf> {
    let client = Client::new(address, progress)?;
    // Every file comes from this commit, even if the branch moves meanwhile.
    let (commit, files) = client.list()?;
    let folder = cache.join("snapshots").join(&commit);
    let snapshot = Snapshot { folder, files, fetch: |file: &str| client.fetch(&commit, file) };
    let path = snapshot.gather(&address.path)?;
    // The revision points at the commit only now, so that offline use never finds half a model.
    let reference = cache.join("refs").join(&address.revision);
    if commit != address.revision && fs::read_to_string(&reference).ok().as_ref() != Some(&commit) {
        fs::create_dir_all(reference.parent().unwrap_or(cache))
            .and_then(|()| fs::write(&reference, commit))
            .map_err(|cause| Error::io("write", &reference, &cause))?;
    }
    Ok(path)
}

fn cached(address: &Address, cache: &Path) -> Option<PathBuf> {
    let reference = fs::read_to_string(cache.join("refs").join(&address.revision));
    let commit = reference.as_deref().map_or(address.revision.as_str(), str::trim);
    let folder = cache.join("snapshots").join(Some(commit).filter(|commit| is_commit(commit))?);
    let mut files = BTreeSet::new();
    list_files(&folder, "", &mut files);
    Snapshot { folder, files, fetch: |_: &str| Ok(()) }.gather(&address.path).ok()
}

fn list_files(folder: &Path, prefix: &str, files: &mut BTreeSet<String>) {
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        let name = format!("{prefix}{}", entry.file_name().to_string_lossy());
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            list_files(&entry.path(), &format!("{name}/"), files);
        } else {
            files.insert(name);
        }
    }
}
