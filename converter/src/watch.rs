//! Notices that a source is no longer what it was when the work began.
//!
//! An open file refuses to be read once it has changed. That leaves the files that are read at
//! different moments: a config that is saved anew after it was parsed, or one shard that is replaced
//! before the next is opened. So all of a source's files are looked at before any is read.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use tritpack_ternary::{ErrorKind, Result, Stamp};

use crate::Location;
use crate::container::{holds_weights, is_index};
use crate::files::{TEMPLATES, is_setting, names_in, same_model};

/// The files of a source, as they once were.
pub struct Watch {
    location: Location,
    /// The files that hold the model's weights, once they are known.
    weights: Option<BTreeSet<PathBuf>>,
    stamps: BTreeMap<PathBuf, Stamp>,
}

impl Watch {
    /// Looks at every file that may belong to the model at `location`.
    pub fn start(location: Location) -> Self {
        let mut watch = Self { location, weights: None, stamps: BTreeMap::new() };
        watch.stamps = watch.look();
        watch
    }

    /// What is watched.
    pub fn location(&self) -> &Location {
        &self.location
    }

    /// Stops watching weights other than `files`, such as the state that an optimizer is saving.
    pub fn narrow_to(&mut self, files: &[PathBuf]) {
        if !self.location.is_gguf {
            self.weights = Some(files.iter().cloned().collect());
        }
    }

    /// Fails if a file has changed, gone or appeared.
    pub fn check(&self) -> Result<()> {
        let now = self.look();
        let is_intact = |path: &PathBuf| match (self.stamps.get(path), now.get(path)) {
            (Some(before), Some(now)) => before.has_content_of(now),
            _ => false,
        };
        let mut files = self.stamps.keys().chain(now.keys());
        match files.find(|path| !self.is_unused(path) && !is_intact(path)) {
            Some(path) => Err(Stamp::changed(path)),
            None => Ok(()),
        }
    }

    /// Passes `outcome` on, unless it is a refusal that a change to the source may have caused.
    pub fn prefer_source_changed_error<T>(&self, outcome: Result<T>) -> Result<T> {
        if outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Refused) {
            self.check()?;
        }
        outcome
    }

    fn is_unused(&self, path: &Path) -> bool {
        holds_weights(path) && self.weights.as_ref().is_some_and(|used| !used.contains(path))
    }

    fn look(&self) -> BTreeMap<PathBuf, Stamp> {
        let (folder, named) = self.location.folder_and_file();
        let mut files = names_in(folder);
        if self.location.is_gguf {
            let named = named.and_then(Path::file_name).unwrap_or_default().to_string_lossy();
            files.retain(|file| same_model(&named, file));
        } else {
            let templates = names_in(&folder.join(TEMPLATES));
            files.extend(templates.iter().map(|file| format!("{TEMPLATES}/{file}")));
            files.retain(|file| {
                is_setting(file) || holds_weights(Path::new(file)) || is_index(Path::new(file))
            });
        }
        let stamp = |path: PathBuf| Some((path.clone(), Stamp::of(&path.metadata().ok()?)));
        files.iter().map(|file| folder.join(file)).filter_map(stamp).collect()
    }
}
