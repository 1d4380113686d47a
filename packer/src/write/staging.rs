//! Outputs that are complete before they have their names.
//!
//! `model.gguf` is built in the folder `.model.gguf.partial` beside it, under a lock on a file in
//! there. The system drops the lock however its holder ends. So a second conversion to the same
//! output waits its turn, and whoever holds the lock knows that anything else in the folder is a
//! killed run's litter.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::Duration;

use same_file::Handle;
use tritpack_ternary::{Error, Extent, InputFile, Progress, ReadAt, Result, Warning};

use super::destination::{Destination, exists};
use super::earlier::{self, Stale};
use super::output::OutputFile;
use crate::{Plan, names};

const LOCK: &str = "lock";

/// An output under its hidden name. Dropping it removes whatever was not published.
pub struct Staged {
    folder: PathBuf,
    /// Each part's hidden and final path.
    parts: Vec<(PathBuf, PathBuf)>,
    destination: Destination,
    /// The files that the model was read from.
    inputs: Vec<PathBuf>,
    _lock: File,
}

fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// The lock of `folder`, unless another process has it or has just given it up.
fn try_lock(folder: &Path) -> io::Result<Option<File>> {
    match fs::create_dir(folder) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
        _ => {}
    }
    let attempt = || {
        // The folder gets emptied, which must not happen to what a link points at.
        if !folder.symlink_metadata()?.is_dir() {
            return Err(ErrorKind::NotADirectory.into());
        }
        let path = folder.join(LOCK);
        let lock = File::options().create(true).truncate(false).write(true).open(&path)?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => return Ok(None),
            Err(TryLockError::Error(error)) if error.kind() != ErrorKind::Unsupported => {
                return Err(error);
            }
            _ => {}
        }
        // The last holder removes the file, and a lock on a removed file keeps nobody out.
        let is_current = Handle::from_file(lock.try_clone()?)? == Handle::from_path(&path)?;
        Ok(is_current.then_some(lock))
    };
    attempt().or_else(|e| if e.kind() == ErrorKind::NotFound { Ok(None) } else { Err(e) })
}

/// Claims every output, in an order that all processes agree on, so that none wait in a circle.
pub(super) fn claim_all(
    outputs: &[(&Plan, Destination)],
    progress: &Progress,
) -> Result<Vec<Staged>> {
    let mut order: Vec<usize> = (0..outputs.len()).collect();
    order.sort_by_key(|&index| outputs[index].1.path.file_name());
    let mut staged = Vec::new();
    for index in order {
        let (plan, destination) = &outputs[index];
        staged.push((index, Staged::claim(plan, destination, progress)?));
    }
    staged.sort_by_key(|&(index, _)| index);
    Ok(staged.into_iter().map(|(_, staged)| staged).collect())
}

impl Staged {
    fn claim(plan: &Plan, destination: &Destination, progress: &Progress) -> Result<Self> {
        let path = &destination.path;
        let unwritable = |cause| Error::io("write", path, &cause);
        fs::create_dir_all(parent(path)).map_err(unwritable)?;
        let folder = path.with_file_name(format!(".{}.partial", names::file_name(path)));
        let lock = loop {
            if let Some(lock) = try_lock(&folder).map_err(unwritable)? {
                break lock;
            }
            progress.begin("waiting for another conversion to this output", 0);
            progress.advance(0)?;
            std::thread::sleep(Duration::from_millis(20));
        };
        let parts = destination.parts(plan).into_iter();
        let parts = parts.map(|part| (folder.join(names::file_name(&part)), part)).collect();
        let staged = Self {
            folder,
            parts,
            destination: destination.clone(),
            inputs: plan.model.files.clone(),
            _lock: lock,
        };
        staged.sweep().map_err(unwritable)?;
        Ok(staged)
    }

    /// Removes everything in the folder but the lock.
    fn sweep(&self) -> io::Result<()> {
        fs::read_dir(&self.folder)?.try_for_each(|entry| match entry? {
            entry if entry.file_name() == LOCK => Ok(()),
            entry => fs::remove_file(entry.path()),
        })
    }

    pub(super) fn folder(&self) -> &Path {
        &self.folder
    }

    /// Creates the parts, with these sizes.
    pub(super) fn create(&self, sizes: impl Iterator<Item = u64>) -> Result<Vec<OutputFile>> {
        let parts = self.parts.iter().zip(sizes);
        parts.map(|((hidden, path), bytes)| OutputFile::create(hidden, path, bytes)).collect()
    }

    /// Where the file, or its first part, can be opened for now.
    pub fn path(&self) -> &Path {
        &self.parts[0].0
    }

    /// The size of all parts.
    pub fn bytes(&self) -> Result<u64> {
        self.parts.iter().map(|(hidden, _)| Ok(InputFile::open(hidden)?.size())).sum()
    }

    /// Whether publishing changes a file. Unasked, it may change only how the same model is told.
    fn check_replacement(&self, progress: &Progress) -> Result<bool> {
        if self.destination.force {
            return Ok(true);
        }
        for (hidden, path) in self.parts.iter().filter(|(_, path)| path.exists()) {
            let old = File::open(path).map_err(|cause| Error::io("read", path, &cause))?;
            let old = Extent::whole(InputFile::new(old, path)?);
            let new = Extent::whole(InputFile::open(hidden)?);
            progress.begin("comparing with the existing file", new.size());
            if !earlier::same_bytes(&old, &new, progress)? {
                let (new, old): (Vec<&Path>, Vec<&Path>) =
                    self.parts.iter().map(|(new, old)| (new.as_path(), old.as_path())).unzip();
                let is_same = earlier::same_meaning(&old, &new, progress)?;
                return if is_same { Ok(true) } else { Err(exists(path)) };
            }
        }
        Ok(false)
    }

    /// Removes, or warns of, each output of the same name in another number of parts.
    fn clear_stale(&self) -> Vec<Warning> {
        let Destination { path, force, .. } = &self.destination;
        let stale = Stale::find(path, parent(path), self.parts.len());
        stale.iter().filter_map(|stale| stale.clear(*force, &self.inputs)).collect()
    }

    fn rename(&self, changes_files: bool) -> io::Result<()> {
        // Readers start from the first part, so it must never lead them to a mix of two outputs.
        let first = &self.parts[0].1;
        if changes_files && self.parts.len() > 1 && first.exists() {
            fs::remove_file(first)?;
        }
        self.parts.iter().rev().try_for_each(|(hidden, path)| fs::rename(hidden, path))?;
        // Only Unix keeps a name in a folder that needs, and allows, a sync of its own.
        if cfg!(unix) {
            File::open(parent(first))?.sync_all().or_else(|error| match error.kind() {
                ErrorKind::InvalidInput | ErrorKind::Unsupported => Ok(()),
                _ => Err(error),
            })?;
        }
        Ok(())
    }
}

/// Gives all outputs their names, or none if one of them may not have it.
pub fn publish(outputs: Vec<Staged>, progress: &Progress) -> Result<Vec<Warning>> {
    let changes = outputs.iter().map(|staged| staged.check_replacement(progress));
    let changes = changes.collect::<Result<Vec<_>>>()?;
    progress.advance(0)?;
    for (staged, changes_files) in outputs.iter().zip(changes) {
        let renamed = staged.rename(changes_files);
        renamed.map_err(|cause| Error::io("write", &staged.parts[0].1, &cause))?;
    }
    Ok(outputs.iter().flat_map(Staged::clear_stale).collect())
}

impl Drop for Staged {
    fn drop(&mut self) {
        // Whatever cannot be removed now is swept up by the next run.
        let _ = self.sweep();
        let _ = fs::remove_file(self.folder.join(LOCK));
        let _ = fs::remove_dir(&self.folder);
    }
}
