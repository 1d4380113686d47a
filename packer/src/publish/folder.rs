//! An output that is a folder of files.
//!
//! A new folder gets its name in one step. One that exists may be a repository with other things
//! in it, so there only the model's own files change.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use tritpack_ternary::{Code, Error, Progress, Result};

use super::claim::Claim;
use super::commit::{Change, commit};
use super::disk::{is_among, names_in, sync_names, unless_missing};

/// What a new model may do to the folder that it goes into.
pub struct Replacement<'a> {
    /// The file that readers start from.
    pub entry_point: &'a str,
    /// The old model's files, as paths from the folder. Those that the new one lacks are removed.
    pub old_files: &'a [PathBuf],
    /// The files that the new model is read from, which never change.
    pub inputs: &'a [PathBuf],
    /// Whether any file may be replaced or removed.
    pub force: bool,
}

/// A folder under its hidden name. Dropping it removes whatever was not published.
pub struct StagedFolder {
    destination: PathBuf,
    hidden: PathBuf,
    /// Inside the destination if that exists, for it may be all that is writable, or its own disk.
    inside: Option<Claim>,
    beside: Option<Claim>,
}

impl StagedFolder {
    /// Waits its turn to write the folder `destination`.
    pub fn new(destination: &Path, progress: &Progress) -> Result<Self> {
        let destination = destination.to_owned();
        let mut staged = Self { destination, hidden: PathBuf::new(), inside: None, beside: None };
        if staged.exists()? {
            Claim::remove_litter(&staged.destination, progress);
        } else {
            staged.beside = Some(Claim::beside(&staged.destination, progress)?);
        }
        staged.hidden = staged.claim(progress)?.folder().join("new");
        fs::create_dir(&staged.hidden).map_err(|cause| staged.unwritable(&cause))?;
        Ok(staged)
    }

    fn unwritable(&self, cause: &std::io::Error) -> Error {
        Error::io("write", &self.destination, cause)
    }

    fn exists(&self) -> Result<bool> {
        let found = unless_missing(self.destination.metadata()).map_err(|e| self.unwritable(&e))?;
        if found.as_ref().is_some_and(|found| !found.is_dir()) {
            let message = format!("`{}` exists and is not a folder", self.destination.display());
            return Err(Error::refused(Code::InvalidPath, message, "name a folder"));
        }
        Ok(found.is_some())
    }

    /// The claim that covers the destination, which may have appeared since the last call.
    fn claim(&mut self, progress: &Progress) -> Result<&Claim> {
        if self.inside.is_none() && (self.beside.is_none() || self.exists()?) {
            self.inside = Some(Claim::beside(&self.destination.join("model"), progress)?);
        }
        Ok(self.inside.as_ref().or(self.beside.as_ref()).expect("one of the two is held"))
    }

    /// Where the files are to be written for now.
    pub fn path(&self) -> &Path {
        &self.hidden
    }

    /// Whether the destination lacks the staged file `name`, or has other bytes under that name.
    pub fn differs(&self, name: &str, progress: &Progress) -> Result<bool> {
        let change = Change::new(&self.destination.join(name), Some(&self.hidden.join(name)))?;
        Ok(!change.is_needless(progress)?)
    }

    /// Refuses what [`publish`](Self::publish) would, to judge by the files that are staged so far.
    /// The file `pending` is yet to be written.
    pub fn check(&self, rules: &Replacement, pending: &str, progress: &Progress) -> Result<()> {
        self.changes(rules, Some(pending), progress).map(drop)
    }

    fn changes(
        &self,
        rules: &Replacement,
        pending: Option<&str>,
        progress: &Progress,
    ) -> Result<Vec<Change>> {
        let staged: Vec<PathBuf> = names_in(&self.hidden)?.into_iter().map(Into::into).collect();
        let mut names: Vec<&PathBuf> = staged.iter().chain(rules.old_files).collect();
        names.sort_by_key(|name| (name.as_os_str() != rules.entry_point, *name));
        names.dedup();
        let mut changes = Vec::new();
        for name in names {
            let new = staged.contains(name).then(|| self.hidden.join(name));
            let change = Change::new(&self.destination.join(name), new.as_deref())?;
            if is_among(&change.path, rules.inputs)? {
                let message =
                    format!("the output `{}` holds the input", self.destination.display());
                let hint = "write elsewhere with -o";
                return Err(Error::refused(Code::OutputIsInput, message, hint));
            }
            let is_pending = pending.is_some_and(|pending| name.as_os_str() == pending);
            match change.replaces() {
                false if new.is_none() => {}
                true if !rules.force && !is_pending => {
                    if !change.is_needless(progress)? {
                        return Err(change.refusal());
                    }
                }
                _ => changes.push(change),
            }
        }
        Ok(changes)
    }

    /// Gives the files their place, and returns their size.
    pub fn publish(mut self, rules: &Replacement, progress: &Progress) -> Result<u64> {
        progress.begin("syncing", 0);
        let mut bytes = 0;
        for name in names_in(&self.hidden)? {
            let file = File::options().write(true).open(self.hidden.join(name));
            let about = file.and_then(|file| file.sync_all().and_then(|()| file.metadata()));
            bytes += about.map_err(|cause| self.unwritable(&cause))?.len();
        }
        sync_names(&self.hidden).map_err(|cause| self.unwritable(&cause))?;
        self.claim(progress)?;
        let (claim, changes) = match &self.inside {
            Some(inside) => (inside, self.changes(rules, None, progress)?),
            None => {
                let beside = self.beside.as_ref().expect("one of the two is held");
                (beside, vec![Change::addition(&self.destination, &self.hidden)])
            }
        };
        commit(claim, &changes, progress)?;
        Ok(bytes)
    }
}
