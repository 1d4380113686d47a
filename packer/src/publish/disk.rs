//! Questions to the file system in which a failure is never taken for an answer.

use std::ffi::OsString;
use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use tempfile::TempPath;
use tritpack_ternary::{Error, Extent, Progress, ReadAt, Result};

pub(crate) fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

pub(super) fn unless_missing<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// What has the name `path`, be it a broken link.
pub(super) fn entry(path: &Path) -> io::Result<Option<Metadata>> {
    unless_missing(path.symlink_metadata())
}

/// The names in `folder`, of which there are none if it is missing.
pub(crate) fn names_in(folder: &Path) -> Result<Vec<OsString>> {
    let list = || fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name())).collect();
    let names = unless_missing(list()).map_err(|cause| Error::io("write", folder, &cause))?;
    Ok(names.unwrap_or_default())
}

/// Whether `path` leads to one of `files`.
pub(crate) fn is_among(path: &Path, files: &[PathBuf]) -> Result<bool> {
    // Comparing opens the file, which for a pipe would wait.
    let found = unless_missing(path.metadata()).map_err(|cause| Error::io("read", path, &cause))?;
    if !found.is_some_and(|found| found.is_file()) {
        return Ok(false);
    }
    for file in files {
        let is_same = unless_missing(same_file::is_same_file(file, path));
        if is_same.map_err(|cause| Error::io("read", path, &cause))? == Some(true) {
            return Ok(true);
        }
    }
    Ok(false)
}

pub(crate) fn same_bytes(old: &Extent, new: &Extent, progress: &Progress) -> Result<bool> {
    /// Both pieces fit in the L2 cache together.
    const PIECE: usize = 128 << 10;
    if old.size() != new.size() {
        return Ok(false);
    }
    let mut buffer = vec![0; PIECE];
    for start in (0..new.size()).step_by(PIECE) {
        let end = new.size().min(start + PIECE as u64);
        let piece = &mut buffer[..(end - start) as usize];
        old.read_at(start, piece)?;
        if !new.with(start..end, |bytes| Ok(bytes == piece))? {
            return Ok(false);
        }
        progress.advance(end - start)?;
    }
    Ok(true)
}

/// Renames `from`, unless `to` exists.
pub(super) fn rename_new(from: &Path, to: &Path) -> io::Result<()> {
    let mut source = TempPath::try_from_path(from)?;
    source.disable_cleanup(true);
    match source.persist_noclobber(to) {
        Ok(()) => Ok(()),
        Err(_) if entry(to)?.is_some() => Err(ErrorKind::AlreadyExists.into()),
        // Some mounts, such as those of object stores, have only the plain rename.
        Err(_) => fs::rename(from, to),
    }
}

/// Makes the names in `folder` last. Only Unix needs, and allows, a sync for that.
pub(super) fn sync_names(folder: &Path) -> io::Result<()> {
    if !cfg!(unix) {
        return Ok(());
    }
    File::open(folder)?.sync_all().or_else(|error| match error.kind() {
        ErrorKind::InvalidInput | ErrorKind::Unsupported => Ok(()),
        _ => Err(error),
    })
}
