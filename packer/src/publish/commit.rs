//! Changes a set of names together.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use tritpack_ternary::{Code, Error, Extent, InputFile, Progress, ReadAt, Result, Stamp};

use super::claim::Claim;
use super::disk::{entry, parent, rename_new, same_bytes, sync_names, unless_missing};
use super::switch;

/// A name that is to get a new file, or to go.
pub(crate) struct Change {
    pub path: PathBuf,
    /// The staged file, unless the name is to go.
    pub new: Option<PathBuf>,
    /// What had the name when this change was decided on.
    old: Option<Stamp>,
}

impl Change {
    /// Looks at what is at `path` now. Nothing else is replaced by this change.
    pub(crate) fn new(path: &Path, new: Option<&Path>) -> Result<Self> {
        let unwritable = |cause| Error::io("write", path, &cause);
        let old = entry(path).map_err(unwritable)?.as_ref().map(Stamp::of);
        if unless_missing(path.metadata()).map_err(unwritable)?.is_some_and(|old| !old.is_file()) {
            let message = format!("`{}` exists and is not a file", path.display());
            return Err(Error::refused(Code::InvalidPath, message, "write elsewhere with -o"));
        }
        Ok(Self { path: path.to_owned(), new: new.map(Path::to_owned), old })
    }

    /// Gives the file or folder `new` a name that nothing may have.
    pub(super) fn addition(path: &Path, new: &Path) -> Self {
        Self { path: path.to_owned(), new: Some(new.to_owned()), old: None }
    }

    /// Whether something has the name already.
    pub(crate) fn replaces(&self) -> bool {
        self.old.is_some()
    }

    /// Whether the file that is there has the bytes of the new one.
    pub(crate) fn is_needless(&self, progress: &Progress) -> Result<bool> {
        let Some(new) = &self.new else { return Ok(!self.replaces()) };
        let open = |path: &Path| {
            let file = unless_missing(File::open(path)).map_err(|e| Error::io("read", path, &e))?;
            file.map(|file| InputFile::new(file, path).map(Extent::whole)).transpose()
        };
        let (Some(old), Some(new)) = (open(&self.path)?, open(new)?) else { return Ok(false) };
        progress.begin("comparing with the existing file", new.size());
        same_bytes(&old, &new, progress)
    }

    /// The refusal to make this change without `--force`.
    pub(crate) fn refusal(&self) -> Error {
        let path = self.path.display();
        let (message, verb) = match self.new {
            None => {
                (format!("`{path}` is of another model, and would be taken for this"), "remove")
            }
            _ => (format!("`{path}` exists, and is not what this command would write"), "replace"),
        };
        let hint = format!("pass --force to {verb} it, or write elsewhere with -o");
        Error::refused(Code::OutputExists, message, hint)
    }

    pub(super) fn failure(&self, cause: &io::Error) -> Error {
        if cause.kind() != ErrorKind::AlreadyExists {
            return Error::io("write", &self.path, cause);
        }
        let message = format!("another program wrote `{}` during this run", self.path.display());
        Error::refused(Code::OutputExists, message, "it was kept; write under another name")
    }

    fn check_unchanged(&self) -> io::Result<()> {
        match (&self.old, entry(&self.path)?) {
            (_, None) => Ok(()),
            (Some(old), Some(now)) if old.has_content_of(&Stamp::of(&now)) => Ok(()),
            _ => Err(ErrorKind::AlreadyExists.into()),
        }
    }

    fn apply(&self) -> io::Result<()> {
        match &self.new {
            Some(new) if self.replaces() => fs::rename(new, &self.path),
            Some(new) => rename_new(new, &self.path),
            None => fs::remove_file(&self.path),
        }
    }
}

/// Makes all of `changes` or none. Their names lie beside the folder of `claim`, or below.
///
/// The file that readers start from must come before the others of its model.
pub(crate) fn commit(claim: &Claim, changes: &[Change], progress: &Progress) -> Result<()> {
    progress.advance(0)?;
    for change in changes {
        change.check_unchanged().map_err(|cause| change.failure(&cause))?;
    }
    if changes.len() > 1 && changes.iter().any(Change::replaces) {
        claim.keep_on_exit();
        return switch::run(claim.folder(), changes);
    }
    // This is one step, or there is no old model and the new one opens only after the last step.
    for (place, change) in changes.iter().enumerate().rev() {
        if let Err(cause) = change.apply() {
            // What cannot be taken back is complete, and a rerun accepts it.
            changes[place + 1..].iter().for_each(|added| _ = fs::remove_file(&added.path));
            return Err(change.failure(&cause));
        }
    }
    let folder = parent(claim.folder());
    sync_names(folder).map_err(|cause| Error::io("write", folder, &cause))
}
