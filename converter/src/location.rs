//! A model's place on this machine, and the name that it gets from there.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use tritpack_ternary::{Code, Error, Result};

use crate::container::holds_weights;
use crate::files::{gguf_stem, has_gguf_name};
use crate::json::is_present;

/// A source that is on this machine.
#[derive(Clone, Debug)]
pub struct Location {
    /// A GGUF file, a checkpoint's folder, or a file in that folder.
    pub path: PathBuf,
    /// Whether it is a GGUF, plain, split or compressed.
    pub is_gguf: bool,
    /// The model's name.
    pub name: String,
    /// The Hub id and commit, or the folder's or file's name.
    pub origin: String,
}

impl Location {
    pub(crate) fn of(path: &Path) -> Result<Self> {
        let unreadable = |cause| Error::io("open", path, &cause);
        let metadata = path.metadata().map_err(|cause| match unreadable(cause) {
            error if error.id() == Code::NotFound => {
                error.with_hint("check the path; a model on the Hub is written `hf:owner/name`")
            }
            error => error,
        })?;
        if !metadata.is_dir() && !metadata.is_file() {
            let message = "it is a pipe or a device, and weights are not read in order";
            return Err(
                Error::refused(Code::InvalidPath, message, "save it as a file").in_file(path)
            );
        }
        let is_gguf = metadata.is_file() && is_gguf(path).map_err(unreadable)?;
        let mut location =
            Self { path: path.into(), is_gguf, name: String::new(), origin: String::new() };
        let folder = location.folder_and_file().0.canonicalize().map_err(unreadable)?;
        let is_lone =
            holds_weights(path) && path.is_file() && !is_present(&folder.join("config.json"));
        (location.name, location.origin) = match (is_gguf || is_lone, snapshot(&folder)) {
            (false, Some((id, commit))) => (file_name(Path::new(&id)), format!("{id}@{commit}")),
            (false, None) => (file_name(&folder), file_name(&folder)),
            (true, snapshot) => {
                let file = file_name(path);
                let repository = snapshot.map(|(id, commit)| format!("{id}@{commit}/"));
                let stem =
                    if is_lone { file.rsplit_once('.').unwrap_or_default().0 } else { &file };
                (gguf_stem(stem).to_owned(), repository.unwrap_or_default() + &file)
            }
        };
        Ok(location)
    }

    /// The folder, and the file in it if one was named. A link is not followed to the file, since
    /// the Hub's cache keeps that in another folder.
    pub fn folder_and_file(&self) -> (&Path, Option<&Path>) {
        if self.path.is_dir() {
            return (&self.path, None);
        }
        let parent = self.path.parent().filter(|parent| !parent.as_os_str().is_empty());
        (parent.unwrap_or(Path::new(".")), Some(&self.path))
    }
}

fn file_name(path: &Path) -> String {
    path.file_name().map_or("model".into(), |name| name.to_string_lossy().into_owned())
}

/// By its name, so that a damaged one is reported as such, or else by its first bytes.
fn is_gguf(path: &Path) -> std::io::Result<bool> {
    let mut magic = Vec::new();
    File::open(path)?.take(4).read_to_end(&mut magic)?;
    Ok(has_gguf_name(&file_name(path)) || matches!(&magic[..], b"GGUF" | b"\x28\xb5\x2f\xfd"))
}

/// The repository and commit of a folder in the Hub's cache, `models--OWNER--NAME/snapshots/COMMIT`.
fn snapshot(folder: &Path) -> Option<(String, String)> {
    folder.ancestors().find_map(|commit| {
        let snapshots = commit.parent().filter(|parent| parent.ends_with("snapshots"))?;
        let id = snapshots.parent()?.file_name()?.to_str()?.strip_prefix("models--")?;
        Some((id.replacen("--", "/", 1), file_name(commit)))
    })
}
